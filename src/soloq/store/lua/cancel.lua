-- Archives a waiting task as cancelled, or tells a running one to stop.
-- request: {id, go_channel, never_final, carried}.
-- Returns {the state that it was in or false, whether it is or will be cancelled}. Unless `carried`, a run with steps
-- in other queues is left as it is, and those queues follow in the reply: see workflows/step_delivery.py.

local exit = require('lifecycle/exit')
local place = require('lifecycle/place')
local receipt = require('runtime/receipt')
local stop = require('lifecycle/stop')
local tasks = require('lifecycle/tasks')

ignore_maxmemory()
return receipt.once(function()
  local task = tasks.find(request.id)
  if not task or not tasks.LIVE[task.state] then return { task and task.state or false, 0 } end
  local step_queues = task.run and not request.carried and call('HGET', TASK .. task.id, 'step_queues')
  if step_queues then return { task.state, 0, unpack((cmsgpack.unpack(step_queues))) } end
  if task.run and require('workflows/hooks').cancel(task, request.never_final) then return { task.state, 1 } end
  if task.state == 'active' then
    stop.ask(task.id, request.go_channel)
    return { task.state, 1 }
  end
  -- A Go aggregator takes members out of their group while it works on them.
  if not place.unlist(task.id, task.state, task.group) and task.state == 'aggregating' then return { task.state, 0 } end
  exit.leave(task, 'cancelled')
  return { task.state, 1 }
end)
