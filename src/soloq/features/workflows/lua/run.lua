-- A live run: it asks for steps, suspends and restarts. An update is RunUpdate in features/workflows/store.py,
-- and `blob` is the index in ARGV of the first of its bytes.

local journal = require('workflows/journal')
local pending = require('lifecycle/pending')
local watches = require('workflows/watches')

local STEP_QUEUES_KEPT = 7 * 86400
local LISTS = { Q .. 'runs:live', Q .. 'runs:failed', Q .. 'runs:completed' }
-- Some of the live runs, and some of the failed ones.
local HELD, UNDO_FAILED = Q .. 'runs:held', Q .. 'runs:undo_failed'
local NONE = {}

local function start(run, token)
  if run.token ~= journal.NOT_STARTED then
    call('ZREM', LISTS[2], run.id)
    call('ZREM', LISTS[3], run.id)
    call('ZREM', UNDO_FAILED, run.id)
    call('HDEL', TASK .. run.id, 'needs_choice', 'chosen')
  end
  run.token, run.live = token, 1
  call('HSET', TASK .. run.id, 'run', token)
  call('ZADD', LISTS[1], int_string(now), run.id)
end

local function clear_error(id)
  local message = require('runtime/message')
  local fields = message.open(id)
  fields[message.ERROR], fields[message.FAILED_AT] = '', ''
  call('HSET', TASK .. id, 'msg', table.concat(fields))
  call('ZREM', HELD, id)
end

-- Returns whether a cycle may have been closed.
local function attach_steps(run, blob, numbers, params, ahead)
  local token, may_cycle = run.token, false
  local head = cmsgpack.pack(token, '', run.id)
  for index = 1, #numbers do
    local number, new_task = numbers[index], params and params[index]
    local name, watcher = watches.name_of(token, number), head .. cmsgpack.pack(number)
    if not new_task then
      if ahead then
        pending.add_ahead(name, false, 'msg', ARGV[blob + index], 'watched', watcher, 'sole', token)
      else
        pending.add_to_list(name, 'msg', ARGV[blob + index], 'watched', watcher, 'sole', token)
      end
      watches.index(name, watcher)
    else
      pending.set_ahead(ahead and not new_task.detached)
      local id, how, cycles =
        require('workflows/attach').step(token, run.id, name, watcher, new_task, ARGV[blob + index])
      pending.set_ahead(false)
      if id ~= name then journal.add(run, cmsgpack.pack({ 'attached', number, how, id })) end
      may_cycle = may_cycle or cycles
    end
  end
  return may_cycle
end

-- The field `open:NUMBER` lets only the first delivery of another queue's outcome count.
local function expect_remote(run, numbers, queues)
  local fields = { 'step_queues', cmsgpack.pack(queues) }
  for index, number in ipairs(numbers) do fields[2 * index + 1], fields[2 * index + 2] = 'open:' .. number, '' end
  call('HSET', TASK .. run.id, unpack(fields))
  for _, queue in ipairs(queues) do call('ZADD', Q .. 'step_queues', int_string(now), queue) end
  call('EXPIRE', Q .. 'step_queues', STEP_QUEUES_KEPT)
end

local function emit(run, first, count)
  local values = {}
  for index = 1, count do values[index] = ARGV[first + index - 1] end
  local queue = require('streams/hooks').emit(run.id, values)
  if queue then require('workflows/jobs').announce(queue) end
end

-- Journals an update and starts its steps in this queue. Returns whether a cycle may have been closed.
local function apply(run, blob, update)
  local numbers, remote = update.numbers or NONE, update.remote or NONE
  if run.live == 0 then start(run, update.token) end
  journal.add(run, ARGV[blob], update.records)
  if run.open == 0 then run.floor = run.next end
  run.limit, run.next, run.total, run.stamp = update.limit, update.next, update.total, update.stamp
  run.open, run.phase, run.owes = run.open + #numbers + #remote, update.phase or 0, update.owes and 1 or 0
  if update.queues then expect_remote(run, remote, update.queues) end
  if update.recovers then clear_error(run.id) end
  if update.events then emit(run, blob + #numbers + 1, update.events) end
  if update.starters_read then require('workflows/signals').note_read(run, update.starters_read) end
  if update.forgets_signal_ids then require('workflows/signals').forget_ids(run) end
  local may_cycle = numbers[1] and attach_steps(run, blob, numbers, update.params, update.ahead)
  for _, range in ipairs(update.stops or NONE) do
    require('workflows/release').start('stop', run.token, unpack(range))
    if run.cancels == 0 then require('streams/hooks').mute(run.id, run.token, range[1], range[2]) end
  end
  return may_cycle or update.may_cycle
end

-- A cancel that came during the attempt voids what that asks for, and the next wake raises Cancelled.
local function is_void(run, update)
  return run.cancels ~= update.cancels
end

-- Notes what the run waits for. Returns whether that has come already.
local function set_wait(run, update, may_cycle)
  run.spare, run.signal = update.spare or 0, update.signal or 0
  if may_cycle then
    local key, watched = unpack(call('HMGET', TASK .. run.id, 'key', 'watched'))
    if key or watched then require('workflows/jobs').add({ 'cycle', run.token, 0, 0, run.id }) end
  end
  return run.open <= run.spare or (update.signal and (update.signals or 0) ~= run.signals) or update.due <= now
end

-- Gives the run a new token and journal, and perhaps new arguments. Signals that came during the attempt stay.
local function restart(run, blob, update)
  local size, count, has_payload = unpack(update.restart)
  local later_count = run.records - count
  local later = journal.clear(run, size)
  if not later then return end
  run.token = update.token
  call('HSET', TASK .. run.id, 'run', run.token)
  call('HDEL', TASK .. run.id, 'step_queues', 'stopped_before', 'failures', 'traceback')
  apply(run, blob, update)
  journal.add(run, later, later_count)
  if not has_payload then return end
  local message, at = require('runtime/message'), blob + 1 + (update.events or 0)
  local fields = message.open(run.id)
  -- To an operator who has counted it, it is still the same task.
  if call('HEXISTS', TASK .. run.id, 'first_digest') == 0 then
    call('HSET', TASK .. run.id, 'first_digest', message.payload_digest(fields[message.PAYLOAD]))
  end
  fields[message.PAYLOAD], fields[message.RETRIED] = message.text_field(message.PAYLOAD, ARGV[at]), ''
  fields[#fields] = ARGV[at + 1]
  call('HSET', TASK .. run.id, 'msg', table.concat(fields))
end

-- Ends an attempt whose body waits or restarts.
local function suspend(task, blob, update)
  local run = journal.load(task.id, true)
  call('HDEL', TASK .. task.id, 'pending_since', 'owner', 'ahead', 'unhandled_since', 'limited_since', 'crashes',
    'cut_short')
  if is_void(run, update) then return journal.resume(run) end
  if update.restart then
    restart(run, blob, update)
    return journal.resume(run)
  end
  -- With a deadline the body has not run, so its steps are still what they were.
  if update.deadline then update.phase = run.phase end
  local is_over = set_wait(run, update, apply(run, blob, update))
  if update.deadline then require('workflows/endings').stop(run, 'deadline', update.deadline) end
  if is_over or update.deadline then return journal.resume(run) end
  local place = require('lifecycle/place')
  run.suspended = update.due % 1000 ~= 0 and journal.TIMED or journal.UNTIMED
  journal.save(run, 'state', 'scheduled', 'suspended', int_string(update.due))
  place.set_due(task.id, 'scheduled', update.due)
  place.note_wait(task.id, 'workflow')
end

-- For a step whose worker has already resumed the run's body with its result. The update has the step's outcome, and
-- counts only if the run is as that worker left it. Without `due`, the rest is left to the run's next attempt.
local function continue(step, blob, update)
  local id, number, stamp, payload = unpack(update.continues)
  local run = step.watched == cmsgpack.pack(update.token, '', id, number) and journal.load(id)
  if not run or run.stamp ~= stamp or run.suspended == journal.AWAKE or run.wakes then return end
  local state, msg = unpack(call('HMGET', TASK .. id, 'state', 'msg'))
  if state ~= 'scheduled' or not string.find(msg, ARGV[blob + payload], 1, true) then return end
  watches.unindex(step.id)
  step.watched, run.open = nil, run.open - 1
  local may_cycle = apply(run, blob, update)
  run.wakes = not update.due or set_wait(run, update, may_cycle)
  -- Now, so that this exchange can claim it.
  if run.wakes then journal.write(run) end
end

return {
  LISTS = LISTS,
  HELD = HELD,
  UNDO_FAILED = UNDO_FAILED,
  start = start,
  clear_error = clear_error,
  apply = apply,
  is_void = is_void,
  suspend = suspend,
  continue = continue,
}
