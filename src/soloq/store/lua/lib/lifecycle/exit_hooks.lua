-- How a feature acts when a task ends. A hook runs only for the tasks that subscribed to it, and subscribing takes
-- a task off the fast path. So no success can skip a hook.

-- By name: function(task, outcome, the state that keeps its record or false). See exit.leave().
local HOOKS = {}

function HOOKS.stream(task, outcome)
  require('streams/hooks').ended(task, outcome)
end

function HOOKS.signals(...)
  require('workflows/hooks').pass_on_signals(...)
end

-- The task must exist, and may be running. Its hooks run again when a record that was kept is deleted.
local function subscribe(id, name)
  if not HOOKS[name] then error('lifecycle/exit_hooks.lua has no hook ' .. name) end
  local names = call('HGET', TASK .. id, 'exit_hooks') or ' '
  if string.find(names, ' ' .. name .. ' ', 1, true) then return end
  call('HSET', TASK .. id, 'exit_hooks', names .. name .. ' ')
  require('lifecycle/fast_path').disable(id)
end

local function run(task, outcome, kept_as)
  for name in string.gmatch(task.exit_hooks, '%S+') do HOOKS[name](task, outcome, kept_as) end
end

return { subscribe = subscribe, run = run }
