-- All that the core's Lua asks of workflows. A task that is a run has `task.run`, and a step has `task.watched`.

local hooks = {}

-- For exit.leave(). Returns the task's own retention, without its pin. A run or a step never takes the fast path,
-- since its worker always sends an outcome.
function hooks.leave(task, outcome, details, state)
  local retention = details and details.retention
  if task.watched or (retention and retention >= constants.PIN) then
    retention = require('workflows/watches').leave(task, outcome, details, state)
  end
  local is_kept = state == 'archived' or (state and retention)
  if task.run then require('workflows/run').ended(task, outcome, is_kept and state) end
  return retention
end

-- Returns true if the run will clean up and end itself.
function hooks.cancel(task, never_final)
  return require('workflows/run').cancel(task, never_final)
end

-- For outcomes.apply(), with a run or a step. Returns the kind of outcome to apply. If it has dealt with the outcome
-- itself, it returns nothing, and then whether it archived the task.
function hooks.settle(task, outcome, kind)
  if kind == 'suspend' then return nil, require('workflows/run').suspend(task, unpack(outcome.run)) end
  if outcome.run and outcome.kind ~= 'suspend' then require('workflows/run').note(task, unpack(outcome.run)) end
  return kind
end

-- For an operator's action on a run. Returns nothing to leave the action to the caller, true if the run will
-- clean up and end itself, or the reason why the action is refused.
function hooks.before_action(task, action)
  if action == 'cancel' then return require('workflows/run').cancel(task, request.token ~= nil) or nil end
end

-- How many runs the archive has.
function hooks.count_archived()
  return call('ZCARD', Q .. 'runs:failed')
end

-- Whether an archived task is a run. If so, the second value is its own retention.
function hooks.is_run(id)
  if call('HEXISTS', TASK .. id, 'run') == 0 then return false end
  local message = require('runtime/message')
  return true, message.read_number(call('HGET', TASK .. id, 'msg') or '', message.RETENTION)
end

-- The attempt ended in a wait.
function hooks.suspend(task, ...)
  require('workflows/run').suspend(task, ...)
end

-- The attempt ended in any other way, and has records for the journal.
function hooks.save_progress(task, ...)
  require('workflows/run').note(task, ...)
end

-- A step's message was replaced, and must be pinned again.
function hooks.pin(id)
  require('workflows/pins').add(id)
end

function hooks.own_retention(retention)
  return require('workflows/pins').own_retention(retention)
end

-- The id and queue of a run that an action on this tag must leave the step to.
function hooks.run_that_needs(task, tag)
  return require('workflows/needed').by_run(task, tag)
end

-- The id and queue ('' for this one) of the run that created this step, while it waits for it.
function hooks.creator(id)
  local watched, sole = unpack(call('HMGET', TASK .. id, 'watched', 'sole'))
  if not watched then return end
  local watches = require('workflows/watches')
  watches.flush()
  local watchers = watched == watches.MANY and call('SRANDMEMBER', watches.set_of(id), 100) or { watched }
  append(watchers, call('HGET', watches.INDEX, id) or nil)
  for _, watcher in ipairs(watchers) do
    local token, queue, run_id, number = cmsgpack.unpack(watcher)
    local name = watches.name_of(token, number)
    local entry = token ~= sole and call('HGET', watches.INDEX, name)
    if token == sole or (entry and watches.read(name, entry).how == 'created') then return run_id, queue end
  end
end

-- For maintenance. Go can complete a step with its pin after the last run has stopped watching it.
function hooks.collect_completed()
  if call('ZCOUNT', Q .. 'completed', constants.PIN, '+inf') > 0 then require('workflows/collect').completed() end
end

-- For the doctor.
function hooks.check_pin(id)
  require('workflows/doctor').check_pin(id)
end

return hooks
