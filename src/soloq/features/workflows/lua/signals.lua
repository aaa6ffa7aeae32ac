-- Signals, their ids, and the signals of `using(signal=)`, which start a run if none reads them.
--
-- The run's hash has `signal:ID` for each of the newest ids, and the ring `signal#N` that names them. The value is the
-- field `signal_era`, which rises when the run starts afresh.
-- A starter is a signal that met a run in place of starting one. The field `starter:N` has it until the run reads it,
-- and `starter` has the newest task that came with one. The header counts all, and those before the first unread.

local journal = require('workflows/journal')

local IDS_KEPT = 10000
-- A run's own limit is its workers' max_payload.
local LIMIT_BEFORE_START = 16 * 2 ^ 20

local function has_room(run, value)
  return run.size + #value <= (run.limit > 0 and run.limit or LIMIT_BEFORE_START)
end

local function has_had(run, id)
  local seen, era = unpack(call('HMGET', TASK .. run.id, 'signal:' .. id, 'signal_era'))
  return seen == (era or '0')
end

local function note_id(run, id)
  local hash = TASK .. run.id
  local slot = 'signal#' .. call('HINCRBY', hash, 'signal_ids', 1) % IDS_KEPT
  local oldest, era = unpack(call('HMGET', hash, slot, 'signal_era'))
  if oldest then call('HDEL', hash, 'signal:' .. oldest) end
  call('HSET', hash, slot, id, 'signal:' .. id, era or '0')
end

local function forget_ids(run)
  call('HINCRBY', TASK .. run.id, 'signal_era', 1)
end

-- The fields that give the newest ids of this run to one that replaces it.
local function ids_to_inherit(id)
  local count, era = unpack(call('HMGET', TASK .. id, 'signal_ids', 'signal_era'))
  if not count then return end
  local slots, names, fields = {}, {}, {}
  for number = math.max(1, count - MAX_BATCH + 1), count do append(slots, 'signal#' .. number % IDS_KEPT) end
  local ids = call('HMGET', TASK .. id, unpack(slots))
  for index = 1, #ids do names[index] = 'signal:' .. ids[index] end
  for index, seen in ipairs(call('HMGET', TASK .. id, unpack(names))) do
    if seen == (era or '0') then
      local at = #fields
      fields[at + 1], fields[at + 2] = 'signal#' .. at / 4 + 1, ids[index]
      fields[at + 3], fields[at + 4] = names[index], '0'
    end
  end
  return fields
end

local function add(run, name, crc, value, id, starter)
  if id then note_id(run, id) end
  local start = '\150' .. cmsgpack.pack('signal', journal.AT, name)
  journal.add(run, start .. journal.binary(value) .. cmsgpack.pack(id or '', starter or 0))
  run.signals = run.signals + 1
  run.wakes = run.wakes or run.signal == crc or run.signal == constants.ANY_SIGNAL
end

-- Returns the task that has the new one's id or key, though it may have ended, and whether it takes signals as it is.
local function holder_of(new_task)
  local admit, tasks = require('lifecycle/admit'), require('lifecycle/tasks')
  local same_id = new_task.chosen and tasks.load(new_task.id)
  local is_live = same_id and tasks.LIVE[same_id.state]
  if is_live or not new_task.name then return same_id, is_live end
  local conflict, record, state = admit.examine_key(new_task)
  local holder = (conflict or state) and tasks.load(conflict and conflict[2] or record.holder)
  -- Under `latest` and `debounce`, a holder that has not started takes the new arguments too.
  local is_replaced = not conflict and holder and record.policy.replaces and not holder.run and state ~= 'active'
  return holder or same_id, holder and tasks.LIVE[holder.state] and not is_replaced
end

-- For admit, with a task whose `signal` is {name, CRC, value, id or nil}. It returns as admit does.
-- A signal that is passed on has been with the run that ended, and is no repeat for that.
local function start_or_signal(new_task, msg, is_passed_on)
  local signal, holder, takes_signals = new_task.signal, holder_of(new_task)
  local name, crc, value, id = unpack(signal)
  local admit = require('lifecycle/admit')
  if id and holder and (takes_signals or not is_passed_on) and has_had(holder, id) then
    return { 'already_signalled', holder.id, holder.state, -1 }
  end
  if takes_signals then
    local run = journal.load(holder.id, true)
    if not has_room(run, value) then return admit.conflict('journal_full', holder.id) end
    run.starters = run.starters + 1
    if not holder.run then require('lifecycle/exit_hooks').subscribe(holder.id, 'signals') end
    call('HSET', TASK .. run.id, 'starter', cmsgpack.pack(new_task, msg))
    call('HSET', TASK .. run.id, 'starter:' .. run.starters, cmsgpack.pack(signal))
    add(run, name, crc, value, id, run.starters)
    return { 'signalled', holder.id, holder.state, -1 }
  end
  -- A run that has completed does not keep its id from the next.
  local reuse = new_task.reuse
  new_task.signal = nil
  new_task.reuse = reuse or (new_task.chosen and call('HGET', TASK .. new_task.id, 'state') == 'completed')
  local inherited = new_task.reuse and new_task.chosen and ids_to_inherit(new_task.id)
  local met = admit.task(new_task, msg)
  new_task.signal, new_task.reuse = signal, reuse
  if inherited and not met then call('HSET', TASK .. new_task.id, 'signal_ids', #inherited / 4, unpack(inherited)) end
  if not met or met[1] == 'replaced' then
    local run = journal.load(met and met[2] or new_task.id, true)
    add(run, name, crc, value, id)
    journal.save(run)
  end
  return met
end

local function note_read(run, numbers)
  local hash = TASK .. run.id
  for _, number in ipairs(numbers) do call('HDEL', hash, 'starter:' .. number) end
  while run.starters_read < run.starters and call('HEXISTS', hash, 'starter:' .. run.starters_read + 1) == 0 do
    run.starters_read = run.starters_read + 1
  end
  if run.starters_read == run.starters then call('HDEL', hash, 'starter') end
end

-- For a run that ends with unread starters. Returns whether a new run gets them.
local function pass_on(run, outcome, state)
  local hash = TASK .. run.id
  local new_task, msg = cmsgpack.unpack(call('HGET', hash, 'starter'))
  -- A failed run keeps its id and its timed lock from a new one, and reads them itself when it is run again.
  local is_in_the_way = state == 'archived' and (new_task.chosen and new_task.id == run.id and not new_task.reuse
    or new_task.lock_for and call('GET', require('unique/locks').PREFIX .. new_task.name) == run.id)
  if outcome == 'deleted' or outcome == 'expired' or is_in_the_way then return false end
  local signals, numbers = {}, {}
  for number = run.starters_read + 1, run.starters do
    local signal = call('HGET', hash, 'starter:' .. number)
    if signal then signals[#signals + 1], numbers[#numbers + 1] = cmsgpack.unpack(signal), number end
  end
  note_read(run, numbers)
  -- A run that replaces this one would inherit their ids, and take them for repeats.
  for _, signal in ipairs(new_task.id == run.id and signals or {}) do
    if signal[4] then call('HDEL', hash, 'signal:' .. signal[4]) end
  end
  -- Once this run has left.
  on_commit(function()
    for _, signal in ipairs(signals) do
      new_task.signal = signal
      start_or_signal(new_task, msg, true)
      require('unique/key_prefetch').flush()
    end
  end)
  return true
end

return {
  has_room = has_room,
  has_had = has_had,
  forget_ids = forget_ids,
  add = add,
  start_or_signal = start_or_signal,
  note_read = note_read,
  pass_on = pass_on,
}
