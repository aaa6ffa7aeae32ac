-- All that the core's Lua asks of workflows. A task that is a run has `task.run`, and a step has `task.watched`.

local hooks = {}

-- For exit.leave(). Returns the task's own retention, without its pin. A run or a step never takes the fast path,
-- since its worker always sends an outcome.
function hooks.leave(task, outcome, details, state)
  local retention = details and details.retention
  if task.run and state == 'archived' then require('workflows/endings').note_clean_up(task) end
  if task.watched or (retention and retention >= constants.PIN) then
    retention = require('workflows/watches').leave(task, outcome, details, state)
  end
  local is_kept = state == 'archived' or (state and retention)
  if task.run then require('workflows/endings').ended(task, outcome, is_kept and state) end
  return retention
end

-- For outcomes.apply(), with a run or a step. Returns the kind of outcome to apply. If it has dealt with the outcome
-- itself, it returns nothing, and then whether it archived the task.
function hooks.settle(task, outcome, kind)
  local blob, update = unpack(outcome.run or {})
  if update and update.continues then
    require('workflows/run').continue(task, blob, update)
    return kind
  end
  if kind == 'suspend' then return nil, require('workflows/run').suspend(task, blob, update) end
  -- A step that waits again shows no other trace of this attempt, and its undo depends on that.
  if task.watched and (kind == 'retry' or kind == 'snooze' or kind == 'requeue') then
    call('HSET', TASK .. task.id, 'began', '1')
  end
  -- A forced cancel has overruled the wait.
  if outcome.kind == 'suspend' then update = nil end
  if update or task.run then return require('workflows/endings').settle(task, outcome, kind, blob, update) end
  return kind
end

-- For an operator's action on a run, or for running any task. Returns nothing to leave the action to the caller,
-- true if it is done or the run will clean up and end itself, or why it is refused and perhaps a run's id.
function hooks.before_action(task, action)
  -- A step that its run has stopped, or cleaned up after, would have an effect that nothing undoes.
  local run_id = action == 'run' and task.state == 'archived' and call('HGET', TASK .. task.id, 'barred_by')
  if run_id and not hooks.owes_undo(task.id) then return 'barred', run_id end
  if task.run then return require('workflows/endings').before_action(task, action, request.force) end
end

-- Whether an archived run's undoing is not finished. Nothing but force may then remove it.
function hooks.owes_undo(id)
  return require('workflows/watches').owes_undo(id)
end

-- For admit, with a task that has `using(signal=)`.
function hooks.start_or_signal(new_task, msg)
  return require('workflows/signals').start_or_signal(new_task, msg)
end

-- The exit hook of a run that got a signal of `using(signal=)` before it had started.
function hooks.pass_on_signals(task, outcome, kept_as)
  local journal = require('workflows/journal')
  local run = not task.run and journal.load(task.id)
  if not run or run.starters == run.starters_read then return end
  local passed_on = require('workflows/signals').pass_on(run, outcome, kept_as)
  if not kept_as then return journal.forget(run) end
  journal.add(run, cmsgpack.pack({ 'ended', journal.AT, outcome, true, passed_on }))
  journal.save(run)
end

-- How many runs the archive has.
function hooks.count_archived()
  return call('ZCARD', Q .. 'runs:failed')
end

-- Whether an archived task is a run. If so, the second value is its own retention.
function hooks.is_run(id)
  if call('HEXISTS', TASK .. id, 'run') == 0 then return false end
  if hooks.owes_undo(id) then return true, constants.PIN end
  local message = require('runtime/message')
  return true, message.read_number(call('HGET', TASK .. id, 'msg') or '', message.RETENTION)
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

-- The id and queue ('' for this one) of the run that created this step, while it waits for it. Then its watch.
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
    if token == sole or (entry and watches.read(name, entry).how == 'created') then
      return run_id, queue, { token, number }
    end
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
