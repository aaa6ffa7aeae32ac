-- Under `latest` and `debounce`, a newer request replaces the message of a task that is waiting.

local keys = require('unique/keys')
local message = require('runtime/message')
local tasks = require('lifecycle/tasks')

local ALIAS_KEPT = 7 * 86400
-- The least of Asynq's first back-off. It stands in where Go ran the first attempt.
local DEFAULT_FIRST_BACK_OFF = 15000

-- Gives a waiting task another's message, under its own id, and forgets its past attempts.
local function overwrite(id, msg, rule, order, tags)
  tasks.set_tenancy(id, order, tags)
  call('HSET', TASK .. id, 'msg', msg .. message.text_field(message.ID, id), 'rule', rule)
  call('HDEL', TASK .. id, 'result', 'progress', 'traceback', 'failures', 'crashes', 'unhandled_since',
    'cancel', 'sole')
  if call('HEXISTS', TASK .. id, 'watched') == 1 then require('workflows/hooks').pin(id) end
end

-- A workflow that has started counts as running, even while it waits.
local function is_started_run(id)
  return call('HEXISTS', TASK .. id, 'run') == 1
end

-- A holder that is not running takes over its follow-up. Returns the earliest time to run, if it had one.
local function absorb(name, record)
  local id = record.policy.replaces and keys.first_in_line(name, record)
  if not id or is_started_run(record.holder) then return end
  keys.leave_line(name, record, id)
  keys.save_record(name, record)
  local task = tasks.load(id)
  if not task or not tasks.LIVE[task.state] or task.state == 'active' then return end
  local msg, rule, order = unpack(call('HMGET', TASK .. id, 'msg', 'rule', 'order'))
  require('runtime/bytes').add(#msg)
  require('lifecycle/place').unlist(id, task.state)
  require('lifecycle/exit').leave(task, 'absorbed', { successor = record.holder })
  overwrite(record.holder, msg, rule, order, task.tags and require('tags/index').tags_in(task.tags))
  local _, values = message.split(msg)
  local retention = values and values[message.RETENTION] or 0
  if task.watched then retention = require('workflows/hooks').own_retention(retention) end
  call('SET', Q .. 'alias:' .. id, record.holder, 'EX', int_string(ALIAS_KEPT + retention))
  return math.max(tonumber(task.parked) or 0, record.period_ends)
end

-- Only a worker knows the app's retry_delay, so a task remembers how long its first retry had to wait.
-- Call it before the failure is counted in the message.
local function note_back_off(id, name, delay)
  local record = keys.record_of(name)
  if record and record.policy.replaces and (select(2, message.open(id))[message.RETRIED] or 0) == 0 then
    call('HSET', TASK .. id, 'first_back_off', int_string(delay))
  end
end

-- New arguments have not failed yet, so they do not inherit a long back-off. Returns the latest time for them.
local function first_retry_time(id)
  return now + (tonumber(call('HGET', TASK .. id, 'first_back_off')) or DEFAULT_FIRST_BACK_OFF)
end

-- For a task in `retry` that has just taken new arguments, which may not start before `earliest`.
local function shorten_back_off(id, earliest)
  local place = require('lifecycle/place')
  local due = math.max(first_retry_time(id), earliest)
  if due < place.due_of(id, 'retry') then
    place.unlist(id, 'retry')
    place.set_due(id, 'retry', due)
  end
end

return {
  overwrite = overwrite,
  absorb = absorb,
  is_started_run = is_started_run,
  note_back_off = note_back_off,
  first_retry_time = first_retry_time,
  shorten_back_off = shorten_back_off,
}
