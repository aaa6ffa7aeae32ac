-- Applies an attempt's outcome to its task. An outcome is AttemptOutcome in attempt_outcome.py: its kind, and
-- any of delay, error, traceback, worker, spends_retry, retention, progress, result (an index into ARGV) and a
-- workflow's run.

local counters = require('runtime/counters')
local exit = require('lifecycle/exit')
local pending = require('lifecycle/pending')
local place = require('lifecycle/place')

local UNHANDLED_FOR = 86400 * 1000
local IS_FAILURE = { retry = true, archive = true, unreadable = true }

-- After an attempt. `later` is the state to wait in; without one the task goes to the front of the queue.
local function wait_again(task, due, later)
  call('HDEL', TASK .. task.id, 'pending_since', 'owner', 'ahead')
  local record = task.name and require('unique/keys').record_of(task.name)
  local earliest = record and record.holder == task.id and require('unique/follow_up').absorb(task.name, record)
  if earliest then
    if later == 'retry' then due = math.min(due, require('unique/follow_up').first_retry_time(task.id)) end
    due = math.max(due, earliest)
  end
  if due <= now and not later then return pending.add_first(task.id) end
  place.at(task.id, due, later or 'scheduled')
end

local function fail_for_good(task, outcome)
  require('runtime/message').note_error(task.id, outcome.error)
  exit.leave(task, 'failed')
  counters.add(1, 1)
  return true
end

-- Each returns true if it archived the task.
local by_kind = { archive = fail_for_good }

function by_kind.complete(task, outcome)
  exit.leave(task, 'succeeded', outcome)
  counters.add(1, 0)
end

function by_kind.limited(task, outcome)
  require('limits/hooks').wait(task, outcome)
end

function by_kind.revoke(task)
  exit.leave(task, 'revoked')
  counters.add(1, 0)
end

function by_kind.cancel(task)
  exit.leave(task, 'cancelled')
  counters.add(1, 0)
  return true
end

function by_kind.retry(task, outcome)
  if task.name and outcome.delay then require('unique/follow_up').note_back_off(task.id, task.name, outcome.delay) end
  require('runtime/message').note_error(task.id, outcome.error, outcome.spends_retry)
  call('HDEL', TASK .. task.id, 'unhandled_since', 'limited_since')
  if outcome.spends_retry then counters.add(1, 1) end
  wait_again(task, now + (outcome.delay or 0), outcome.delay and 'retry')
end

function by_kind.snooze(task, outcome)
  call('HDEL', TASK .. task.id, 'unhandled_since', 'limited_since')
  wait_again(task, now + outcome.delay, 'scheduled')
end

function by_kind.requeue(task)
  wait_again(task, now)
end

function by_kind.unhandled(task, outcome)
  call('HSETNX', TASK .. task.id, 'unhandled_since', int_string(now))
  local waited = now - call('HGET', TASK .. task.id, 'unhandled_since')
  if waited >= UNHANDLED_FOR then return fail_for_good(task, outcome) end
  require('runtime/message').note_error(task.id, outcome.error)
  place.note_wait(task.id, 'handler', now - waited)
  -- Soon at first, for a rolling deploy, and then up to ten minutes apart.
  wait_again(task, now + outcome.delay + math.min(waited / 10, 600000), 'retry')
end

function by_kind.unreadable(task, outcome)
  local message = require('runtime/message')
  call('HSET', TASK .. task.id, 'msg', message.set_aside(task.id, call('HGET', TASK .. task.id, 'msg') or ''))
  return fail_for_good(task, outcome)
end

local function apply(task, outcome)
  local hash, kind = TASK .. task.id, outcome.kind
  -- A step that keeps no record gives its result only to its watchers.
  if outcome.result and outcome.retention ~= constants.PIN then call('HSET', hash, 'result', ARGV[outcome.result]) end
  if outcome.progress then call('HSET', hash, 'progress', outcome.progress) end
  -- A cancel is no error, so it leaves the last one as it is.
  if outcome.error and kind ~= 'cancel' then
    if IS_FAILURE[kind] then require('lifecycle/failures').add(task, outcome.error, outcome.worker) end
    if outcome.traceback then
      call('HSET', hash, 'traceback', outcome.traceback, 'traceback_of', string.sub(outcome.error, 1, 100))
    else
      call('HDEL', hash, 'traceback')
    end
  end
  if task.cancel and kind ~= 'complete' and kind ~= 'revoke' and kind ~= 'unreadable' then
    if IS_FAILURE[kind] then require('runtime/message').note_error(task.id, outcome.error) end
    kind = 'cancel'
  end
  if task.watched or task.run or outcome.run then
    local is_archived
    kind, is_archived = require('workflows/hooks').settle(task, outcome, kind)
    if not kind then return is_archived end
  end
  return by_kind[kind](task, outcome)
end

return { wait_again = wait_again, apply = apply }
