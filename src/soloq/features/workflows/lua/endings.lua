-- How a run ends. One that has not succeeded first stops its steps, waits for them, and runs its undos.

local journal = require('workflows/journal')
local runs = require('workflows/run')

-- What exit.leave() calls each kind of outcome that ends a task without success.
local ENDINGS = { archive = 'failed', cancel = 'cancelled', revoke = 'revoked' }
-- Only its body can clean up, or make an undo from a result. So a crash, a timeout or an error in middleware ends
-- a run only after it has come this many more times in a row, whatever the run's `max_retry`.
local MOST_CUT_SHORT = 5
local REWOUND_AFTER_CLEAN_UP = '2'

-- `kind` is 'stop', or 'release' if the run will not be there for the outcomes.
local function stop_open_steps(run, kind)
  if run.open == 0 then return end
  local release, token, first, stop = require('workflows/release'), run.token, run.floor, run.next
  local queues = call('HGET', TASK .. run.id, 'step_queues')
  for _, queue in ipairs(queues and cmsgpack.unpack(queues) or {}) do release.start(kind, token, first, stop, queue) end
  -- Last, as the caller may be walking a list.
  on_commit(function() release.start(kind, token, first, stop, '') end)
end

local function stop(run, reason, at)
  local spares = run.phase == constants.SHIELDED
  run.cancels, run.stamp = 1, 0
  journal.add(run, cmsgpack.pack({ 'stop', at, reason, spares }))
  -- For needed.lua: the steps before this number are no longer wanted, and later ones clean up.
  call('HSET', TASK .. run.id, 'stopped_before', spares and 0 or run.next)
  if not spares then stop_open_steps(run, 'stop') end
end

-- Whether a run that waits to be run again may owe undos, or its body's clean-up. One that had succeeded starts
-- afresh, unless it was rewound. One that was rewound after its clean-up would do that a second time.
local function is_owing(run)
  local chosen, was_archived = unpack(call('HMGET', TASK .. run.id, 'chosen', 'ended'))
  if not chosen and not was_archived then return false end
  return run.owes > 0 or (run.total > 0 and chosen ~= REWOUND_AFTER_CLEAN_UP)
end

-- Returns whether the run will clean up and end itself. If not, the caller ends it as any other task.
local function cancel(task, reason)
  local run = journal.load(task.id)
  if not run or (run.live == 0 and not is_owing(run)) then return false end
  if run.cancels > 0 or run.phase == constants.UNDOING then return true end
  stop(run, reason, journal.AT)
  if task.state == 'retry' or (task.state == 'scheduled' and not task.parked) then
    require('lifecycle/place').unlist(task.id, task.state)
    journal.resume(run)
  end
  return true
end

-- The run waits for code that can replay it: soon at first, for a rolling deploy, and then up to ten minutes apart.
local function hold(task, run, outcome)
  call('ZADD', runs.HELD, 'NX', int_string(now), task.id)
  local waited = now - call('ZSCORE', runs.HELD, task.id)
  require('runtime/message').note_error(task.id, outcome.error or 'soloq: the attempt was interrupted')
  run.suspended = journal.AWAKE
  journal.save(run)
  require('lifecycle/outcomes').wait_again(task, now + (outcome.delay or 5000) + math.min(waited / 10, 600000), 'retry')
end

local function start_undoing(task, run, ending, text)
  if text then require('runtime/message').note_error(task.id, text) end
  call('HDEL', TASK .. task.id, 'pending_since', 'owner')
  call('ZREM', runs.HELD, task.id)
  journal.add(run, cmsgpack.pack({ 'failing', journal.AT, ending, text or '' }))
  stop_open_steps(run, 'stop')
  run.phase = constants.UNDOING
  journal.resume(run)
end

local function finish(task, ending, text)
  if text == '' then runs.clear_error(task.id) elseif text then require('runtime/message').note_error(task.id, text) end
  require('lifecycle/exit').leave(task, ending)
  require('runtime/counters').add(1, ending == 'revoked' and 0 or 1)
  return ending ~= 'revoked'
end

-- For hooks.settle(), with an attempt of a run that does not suspend it. A crash has no update.
local function settle(task, outcome, kind, blob, update)
  local run = journal.load(task.id, update)
  if not run then return kind end
  local was_cancelled = update and runs.is_void(run, update)
  if update and outcome.kind ~= 'unhandled' then
    runs.apply(run, blob, update)
    task.run = run.token
    if update.needs_choice then call('HSET', TASK .. task.id, 'needs_choice', '1') end
  end
  if kind == 'complete' then return kind end
  local is_cut_short = not update and kind == 'archive' and run.live == 1 and run.phase ~= constants.UNDOING
  if is_cut_short and call('HINCRBY', TASK .. task.id, 'cut_short', 1) <= MOST_CUT_SHORT then
    outcome.delay = 1000
    return 'retry'
  end
  update = update or {}
  local ending = not task.cancel and (update.ends or ENDINGS[kind])
  if kind == 'unhandled' and task.run and run.live == 0 then runs.start(run, run.token) end
  if run.live == 1 and not task.cancel then
    if kind == 'unhandled' and was_cancelled then kind = 'requeue' end
    if kind == 'unhandled' or (ending and run.phase == constants.UNDOING and not update.is_final) then
      return hold(task, run, outcome)
    elseif ending and not update.is_final and (run.owes > 0 or run.open > 0) then
      return start_undoing(task, run, ending, ending == 'failed' and outcome.error or nil)
    elseif kind == 'retry' and was_cancelled then
      outcome.delay = nil
    end
  end
  journal.save(run)
  if ending and update.ends then return nil, finish(task, ending, update.error) end
  return kind
end

-- For a run that is archived, before its parent is told. A forced end may have come during the body's clean-up.
local function note_clean_up(task)
  local run = journal.load(task.id)
  if run and run.live == 1 and run.phase == constants.SHIELDED and not call('ZSCORE', runs.HELD, task.id) then
    call('HSET', TASK .. task.id, 'needs_choice', '1')
  end
end

-- For exit.leave(). `state` is the one that keeps the run's record, or false.
local function ended(task, outcome, state)
  local id, run = task.id, journal.load(task.id)
  if not run then return end
  stop_open_steps(run, state and 'stop' or 'release')
  for index = 1, run.live == 1 and 1 or #runs.LISTS do call('ZREM', runs.LISTS[index], id) end
  if outcome ~= 'succeeded' then
    call('ZREM', runs.HELD, id)
    call('ZREM', runs.UNDO_FAILED, id)
    if state and run.phase == constants.UNDOING then call('ZADD', runs.UNDO_FAILED, int_string(now), id) end
  end
  local passed_on = run.starters > run.starters_read and require('workflows/signals').pass_on(run, outcome, state)
  if state then
    -- If it is archived, `ended` is written anew after this.
    call('HDEL', TASK .. id, 'cut_short', 'ended')
    journal.add(run, cmsgpack.pack({ 'ended', journal.AT, outcome, true, passed_on }))
    run.live, run.cancels, run.stamp, run.suspended = 0, 0, 0, journal.AWAKE
    journal.save(run)
    call('ZADD', runs.LISTS[state == 'archived' and 2 or 3], int_string(now), id)
  else
    journal.forget(run)
  end
end

-- Makes a task that has ended wait again, from `due` or now. `choice` is a record for its journal, if it is a run.
-- Returns the conflict, if its key is taken.
local function run_again(task, due, choice)
  local conflict = require('lifecycle/admit').again(task, due)
  if conflict then return conflict end
  require('lifecycle/place').unlist(task.id, task.state)
  local message, hash = require('runtime/message'), TASK .. task.id
  local fields = message.open(task.id)
  fields[message.RETRIED], fields[message.COMPLETED_AT] = '', ''
  call('HSET', hash, 'msg', table.concat(fields))
  if task.state == 'completed' then call('HDEL', hash, 'result') end
  -- A child that only finishes its undoing is still not to be run by hand after that.
  if not require('workflows/watches').owes_undo(task.id) then call('HDEL', hash, 'barred_by') end
  if not choice then return end
  local has_cleaned_up, is_rewind = call('HDEL', hash, 'needs_choice') == 1, cmsgpack.unpack(choice)[2]
  call('HSET', hash, 'chosen', has_cleaned_up and is_rewind and REWOUND_AFTER_CLEAN_UP or '1')
  local run = journal.load(task.id)
  journal.add(run, choice)
  journal.save(run)
end

-- For hooks.before_action().
local function before_action(task, action, is_forced)
  local is_live = require('lifecycle/tasks').LIVE[task.state]
  if is_forced and action ~= 'run' then return end
  if is_live and (action == 'cancel' or action == 'archive') then return cancel(task, action) or nil end
  local run = journal.load(task.id)
  if not run then return end
  if action == 'archive' and task.state == 'completed' then return 'succeeded' end
  if action == 'delete' and run.live == 0 and run.phase == constants.UNDOING then return 'owes_undo' end
  if action == 'delete' then return is_live and (run.live == 1 or run.total > 0) and 'live_run' or nil end
  if action ~= 'run' then return end
  if task.state == 'archived' and run.phase == constants.UNDOING then
    -- No deadline binds the undoing. Its key does: an undo could take back what a newer run is relying on.
    local conflict = run_again(task)
    return not conflict or 'undos_need_key', conflict and conflict[2]
  end
  return not is_live and call('HEXISTS', TASK .. task.id, 'needs_choice') == 1 and 'cleaned_up' or nil
end

return {
  stop = stop,
  cancel = cancel,
  settle = settle,
  note_clean_up = note_clean_up,
  ended = ended,
  run_again = run_again,
  before_action = before_action,
}
