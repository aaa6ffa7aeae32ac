-- A run's journal: records that are only ever appended, as records.py reads them. It is kept in the run's own hash,
-- so that it goes when the run does, whichever tool deletes it. The field `journal` has a header and the newest
-- records, and `journal:1`... have the older ones. Changes are buffered, so that a fan-out's results cost one write.

local pending = require('lifecycle/pending')
local place = require('lifecycle/place')

local HEADER, VERSION = '>Bc16I4I4I4I4I4I4I4I4I4I4I4BBI4i4I4I4BB', 2
local NOT_STARTED = '                '
local CHUNK_BYTES = 2048
local AT = math.floor(now)
-- The values of `suspended`. TIMED means that the run has an exact due time.
local AWAKE, UNTIMED, TIMED = 0, 1, 2

local by_id, in_order

local function tail_of(run)
  local added = run.added
  return not added and run.tail or run.tail .. (added[2] and table.concat(added) or added[1])
end

local function fields_of(run, ...)
  local tail = tail_of(run)
  if #tail > CHUNK_BYTES then
    run.chunks = run.chunks + 1
    call('HSET', TASK .. run.id, 'journal:' .. run.chunks, tail)
    tail = ''
  end
  local header = struct.pack(HEADER, VERSION, run.token, run.chunks, run.records, run.size, run.limit, run.signals,
    run.cancels, run.next, run.floor, run.open, run.total, run.signal, run.suspended, run.live, run.stamp, run.spare,
    run.starters, run.starters_read, run.phase, run.owes)
  local progress = string.format('{"done":%d,"total":%d}', math.max(0, run.total - run.open), run.total)
  return 'journal', header .. tail, 'progress', progress, ...
end

-- Drops the changes that are buffered for a run.
local function forget(run)
  by_id[run.id] = nil
end

-- Writes a run now. `...` are further fields for its hash.
local function save(run, ...)
  call('HSET', TASK .. run.id, fields_of(run, ...))
  forget(run)
end

-- Makes a run that is in no list pending, ahead of the tasks that have not started.
local function resume(run)
  run.suspended = AWAKE
  pending.add_ahead(run.id, run.order, fields_of(run))
  forget(run)
end

-- Writes a run now, and wakes it if what it waits for has come.
local function write(run)
  -- Only the sorted set can tell whether an operator has moved the run since it was suspended.
  local wakes = run.wakes and run.suspended ~= AWAKE
  if wakes then place.flush() end
  if not wakes or (run.order and require('fairness/turns').waits(run.id)) then return save(run) end
  if call('ZREM', Q .. 'scheduled', run.id) == 0 then return save(run) end
  if run.suspended == TIMED then call('ZREM', Q .. 'due', run.id) end
  call('ZREM', Q .. 'waits', run.id)
  resume(run)
end

local function flush()
  for _, run in ipairs(in_order) do
    if by_id[run.id] == run and run.added then write(run) end
  end
  by_id, in_order = nil, nil
end

-- Returns nothing if the task has no journal, unless `creates`.
--   tail: the newest records that are stored. added: a list of those that are not yet.
--   token: names the run in its watches. limit: the most bytes. signals, cancels: how many came.
--   next: the next step's number. open: how many tasks have not ended, all numbered from `floor`. total: its tasks.
--   spare: it wakes when no more than this many are open. signal: the CRC of the name that it waits for.
--   live: whether it has started and not ended. stamp: a checksum of the updates since the last cancel.
--   starters, starters_read: see signals.lua. owes: whether it has undos.
--   phase: SHIELDED while its open steps clean up, so that a cancel spares them. UNDOING once it has failed for good.
local function load(id, creates)
  if by_id and by_id[id] then return by_id[id] end
  local stored, order = unpack(call('HMGET', TASK .. id, 'journal', 'order'))
  if not stored then
    if not creates then return end
    stored = NOT_STARTED .. string.rep('\0', 46)
    -- It makes a claim look for the journal, which thus costs other tasks nothing.
    call('HSETNX', TASK .. id, 'full_exit', 'journal')
  end
  if string.byte(stored) ~= VERSION then
    -- Format 1 has no version, and its header ends at `live`.
    stored = '\2' .. string.sub(stored, 1, 62) .. string.rep('\0', 18) .. string.sub(stored, 63)
  end
  local _, token, chunks, records, size, limit, signals, cancels, next, floor, open, total, signal, suspended, live,
    stamp, spare, starters, starters_read, phase, owes, at = struct.unpack(HEADER, stored)
  local run = {
    tail = string.sub(stored, at), added = false, wakes = false,
    id = id, token = token, chunks = chunks, records = records, size = size, limit = limit, signals = signals,
    cancels = cancels, next = next, floor = floor, open = open, total = total, signal = signal,
    suspended = suspended, live = live, stamp = stamp, spare = spare, starters = starters,
    starters_read = starters_read, phase = phase, owes = owes, order = order,
  }
  if not by_id then
    by_id, in_order = {}, {}
    on_commit(flush)
  end
  by_id[id], in_order[#in_order + 1] = run, run
  return run
end

local function add(run, packed, count)
  local added = run.added
  if added then added[#added + 1] = packed else run.added = { packed } end
  run.records, run.size = run.records + (count or 1), run.size + #packed
end

-- Redis's MessagePack writer has no binary type.
local function binary(bytes)
  if #bytes < 256 then return string.char(0xc4, #bytes) .. bytes end
  return struct.pack('>BI4', 0xc6, #bytes) .. bytes
end

-- Empties the journal. Returns the records that came after its first `size` bytes, or nothing if they are too many.
local function clear(run, size)
  local tail, later = tail_of(run), run.size - size
  if later > #tail then return end
  for first = 1, run.chunks, MAX_BATCH do
    local names = {}
    for chunk = first, math.min(run.chunks, first + MAX_BATCH - 1) do append(names, 'journal:' .. chunk) end
    call('HDEL', TASK .. run.id, unpack(names))
  end
  run.tail, run.added, run.chunks, run.records, run.size, run.next = '', false, 0, 0, 0, 0
  return string.sub(tail, #tail - later + 1)
end

-- Journals how an open step ended. `id` is '' for the step's default id, and `at` is given if that was earlier.
local function add_outcome(run, number, status, id, data, failures, at)
  local has_room = run.size < run.limit / 16
  if status == 'ok' then
    if run.size + #data > run.limit then status, data = 'too_large', '' end
  elseif not has_room then
    -- The tracebacks of a fan-out that fails as a whole would fill the journal. The archive has them.
    data = string.match(string.sub(data, 1, 100), '^%Z*')
  end
  local fields = cmsgpack.pack(number, status, at or AT, id) .. binary(data)
  add(run, failures and has_room and '\151\164done' .. fields .. binary(failures) or '\150\164done' .. fields)
  run.open = run.open - 1
  if run.open <= run.spare then run.wakes = true end
end

-- The run, if it still waits for this step.
local function waiting(id, token, number)
  local run = load(id)
  return run and run.token == token and number >= run.floor and run.open > 0 and run
end

return {
  NOT_STARTED = NOT_STARTED,
  AT = AT,
  AWAKE = AWAKE,
  UNTIMED = UNTIMED,
  TIMED = TIMED,
  load = load,
  waiting = waiting,
  save = save,
  write = write,
  resume = resume,
  forget = forget,
  add = add,
  binary = binary,
  clear = clear,
  add_outcome = add_outcome,
}
