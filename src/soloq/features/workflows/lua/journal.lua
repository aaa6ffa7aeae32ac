-- A run's journal: records that are only ever appended, as journal.py reads them. It is kept in the run's own
-- hash, so that it goes when the run does, whichever tool deletes it. The field `journal` has a header and the newest
-- records, and `journal:1`... have the older ones. Changes are buffered, so that a fan-out's results cost one write.

local pending = require('lifecycle/pending')
local place = require('lifecycle/place')

local HEADER = '>c16I4I4I4I4I4I4I4I4I4I4I4BB'
local NOT_STARTED = '                '
local BLANK = NOT_STARTED .. string.rep('\0', 46)
local CHUNK_BYTES = 4096
local AT = math.floor(now)
-- The values of `suspended`. TIMED means that the run has an exact due time.
local AWAKE, UNTIMED, TIMED = 0, 1, 2

local by_id, in_order

local function fields_of(run, ...)
  local added = run.added
  local tail = not added and run.tail or run.tail .. (added[2] and table.concat(added) or added[1])
  if #tail > CHUNK_BYTES then
    run.chunks = run.chunks + 1
    call('HSET', TASK .. run.id, 'journal:' .. run.chunks, tail)
    tail = ''
  end
  local header = struct.pack(HEADER, run.token, run.chunks, run.records, run.size, run.limit, run.signals,
    run.cancels, run.next, run.floor, run.open, run.total, run.signal, run.suspended, run.live)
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

local function flush()
  place.flush()
  for _, run in ipairs(in_order) do
    if by_id[run.id] == run and run.added then
      -- Only the sorted set can tell whether an operator has moved the run since it was suspended.
      local wakes = run.wakes and run.suspended ~= AWAKE and not (run.order and require('fairness/turns').waits(run.id))
      if wakes and call('ZREM', Q .. 'scheduled', run.id) == 1 then
        if run.suspended == TIMED then call('ZREM', Q .. 'due', run.id) end
        call('ZREM', Q .. 'waits', run.id)
        resume(run)
      else
        save(run)
      end
    end
  end
  by_id, in_order = nil, nil
end

-- Returns nothing if the task has no journal, unless `creates`.
--   tail: the newest records that are stored. added: a list of those that are not yet.
--   token: names the run in its watches. limit: the most bytes. signals, cancels: how many came.
--   next: the next step's number. open: how many steps it waits for, all numbered from `floor`. total: its tasks.
--   signal: the CRC of the name that it waits for. live: whether it has started and not ended.
local function load(id, creates)
  if by_id and by_id[id] then return by_id[id] end
  local stored, order = unpack(call('HMGET', TASK .. id, 'journal', 'order'))
  if not stored then
    if not creates then return end
    stored = BLANK
    -- It makes a claim look for the journal, which thus costs other tasks nothing.
    call('HSETNX', TASK .. id, 'full_exit', 'journal')
  end
  local token, chunks, records, size, limit, signals, cancels, next, floor, open, total, signal, suspended, live, at =
    struct.unpack(HEADER, stored)
  local run = {
    tail = string.sub(stored, at), added = false, wakes = false,
    id = id, token = token, chunks = chunks, records = records, size = size, limit = limit, signals = signals,
    cancels = cancels, next = next, floor = floor, open = open, total = total, signal = signal,
    suspended = suspended, live = live, order = order,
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

local function add_signal(run, name, value)
  add(run, '\148' .. cmsgpack.pack('signal', AT, name) .. binary(value))
end

local function add_event(run, tag, detail)
  add(run, cmsgpack.pack({ tag, AT, detail }))
end

-- Journals how an open step ended, and wakes the run after the last one. `id` is '' for the step's default id.
local function add_outcome(run, number, status, id, data)
  if status == 'ok' then
    if run.size + #data > run.limit then status, data = 'too_large', '' end
  elseif run.size > run.limit / 16 then
    -- The tracebacks of a fan-out that fails as a whole would fill the journal. The archive has them.
    data = string.match(string.sub(data, 1, 100), '^%Z*')
  end
  add(run, '\150\164done' .. cmsgpack.pack(number, status, AT, id) .. binary(data))
  run.open = run.open - 1
  if run.open == 0 then run.wakes = true end
end

-- The run, if it still waits for this step.
local function waiting(id, token, number)
  local run = load(id)
  return run and run.token == token and number >= run.floor and run.open > 0 and run
end

return {
  NOT_STARTED = NOT_STARTED,
  AWAKE = AWAKE,
  UNTIMED = UNTIMED,
  TIMED = TIMED,
  load = load,
  waiting = waiting,
  save = save,
  resume = resume,
  forget = forget,
  add = add,
  add_signal = add_signal,
  add_event = add_event,
  add_outcome = add_outcome,
}
