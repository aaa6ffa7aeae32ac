-- Archives a waiting task as cancelled, or tells a running one to stop.
-- request: {id, go_channel, force (end a workflow's run with no clean-up)}.
-- Returns {the state that it was in or false, whether it is or will be cancelled}.

local exit = require('lifecycle/exit')
local place = require('lifecycle/place')
local receipt = require('runtime/receipt')
local stop = require('lifecycle/stop')
local tasks = require('lifecycle/tasks')

ignore_maxmemory()
return receipt.once(function()
  local task = tasks.find(request.id)
  if not task or not tasks.LIVE[task.state] then return { task and task.state or false, 0 } end
  if task.run and require('workflows/hooks').before_action(task, 'cancel') then return { task.state, 1 } end
  if task.state == 'active' then
    stop.ask(task.id, request.go_channel)
    return { task.state, 1 }
  end
  -- A Go aggregator takes members out of their group while it works on them.
  if not place.unlist(task.id, task.state, task.group) and task.state == 'aggregating' then return { task.state, 0 } end
  exit.leave(task, 'cancelled')
  return { task.state, 1 }
end)
