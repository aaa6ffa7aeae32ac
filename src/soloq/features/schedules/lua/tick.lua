-- Takes ticks of schedules. Recording a tick and admitting its task is one step, so any number of workers may try.
--
-- request: rows of TickRequest. The message of a row's task is ARGV[its index + 1].
-- Returns now, and for each row {last, enqueued, whether it got the tick, whether a pause passed one, any conflict...}.

local admit = require('lifecycle/admit')
local receipt = require('runtime/receipt')
local states = require('schedules/state')

local RESERVED_FOR = 5000
local MAX_DONE_RANGES = 8
-- Old and new workers alternate specs during a deploy, so a change must not drop a tick that is just due.
local SPEC_OVERLAP = 60000
local now_text = int_string(now)

-- The clock has stepped back. Go on from the new time, and remember the ticks that must not run again.
-- A frequent interval remembers only its last, or it would be silent for as long as the step.
local function rewind(state, row)
  state.done = state.done or {}
  append(state.done, { not row.is_frequent and state.since or state.last, state.last })
  if #state.done > MAX_DONE_RANGES then table.remove(state.done, 1) end
  call('HSET', state.key, 'done', cmsgpack.pack(state.done))
  states.restart_at(state, now)
end

local function is_done(state, tick)
  for _, range in ipairs(state.done or {}) do
    if range[1] <= tick and tick <= range[2] then return true end
  end
  return false
end

-- For a schedule from code. A new one, or a new spec, owes nothing for the time before it.
local function follow_code(state, row)
  if state.retired then
    call('DEL', state.key)
    state = states.load(row.name)
  end
  if not state.last or (row.restarts and state.last < now) then states.restart_at(state, now) end
  if state.spec ~= row.spec then
    if state.spec then states.restart_at(state, math.max(state.last, now - SPEC_OVERLAP - (row.offset or 0))) end
    call('HSET', state.key, 'spec', row.spec)
  end
  if row.pause then states.adopt_pause(state, unpack(row.pause)) end
  local wait = row.next < states.NEVER and math.max(row.next + (row.offset or 0) - now, 0) or 0
  call('PEXPIRE', state.key, int_string(states.RETENTION + wait))
  return state
end

local function count_skips(state, count, tick, reason)
  call('HINCRBY', state.key, 'skipped', int_string(count))
  call('HSET', state.key, 'skip_tick', int_string(tick), 'skip_reason', reason)
end

local function record_tick(state, row)
  local tick = int_string(row.tick)
  local since = not row.missed and state.since and int_string(state.since) or tick
  call(
    'HSET', state.key, 'last', tick, 'tick', tick, 'since', since, 'next', int_string(row.next), 'reserved', '0',
    'enqueued', int_string(state.enqueued)
  )
  state.last = row.tick
end

-- Enqueues the row's task, or counts its tick as skipped. Returns the conflict that the task met, if any.
local function enqueue(state, row, msg)
  local skip, conflict = row.skip, row.task and admit.task(row.task, msg)
  if conflict and conflict[1] ~= 'replaced' then skip = 'duplicate' end
  if row.missed then count_skips(state, row.missed, row.previous, 'missed') end
  if skip then
    count_skips(state, 1, row.tick, skip)
  else
    state.enqueued = math.floor(now)
    if row.has_rival then count_skips(state, 1, row.tick, 'shared') end
    if row.version then states.add_to_history(row.name, conflict and conflict[2] or row.task.id) end
  end
  return conflict
end

local function take_owed(state, row, msg)
  if not state.owed_to then return false end
  states.forget_owed(state)
  if not row.tick then return false end
  local conflict = enqueue(state, row, msg)
  call('HSET', state.key, 'tick', int_string(row.tick), 'enqueued', int_string(state.enqueued))
  return true, conflict
end

-- Returns whether the row got its tick, and the conflict that its task met, if any.
local function take(state, row, msg)
  if state.last > now + states.CLOCK_TOLERANCE then rewind(state, row) end
  states.follow_pause(state)
  if row.is_owed then return take_owed(state, row, msg) end
  if not row.tick or row.tick <= state.last or row.tick > now then return false end
  if is_done(state, row.tick) then
    record_tick(state, row)
    return false
  end
  -- The worker counted the missed ticks from a `last` that has changed since. It will count again.
  if row.missed and row.last ~= state.last then return false end
  if not row.task and not row.skip then
    if state.reserved > now and state.reserved <= now + RESERVED_FOR then return false end
    call('HSET', state.key, 'reserved', int_string(now + RESERVED_FOR))
    return true
  end
  local conflict = enqueue(state, row, msg)
  record_tick(state, row)
  return true, conflict
end

-- True for one request as a pause begins, and one after each tick that it passes over.
local function notes_paused_tick(state, row)
  if not state.paused or tonumber(call('HGET', state.key, 'paused_next')) == row.next then return false end
  call('HSET', state.key, 'paused_next', int_string(row.next))
  return true
end

-- When a worker must next look at a stored schedule: at once, if the row's `next` is out of date.
local function next_due(state, row)
  if state.paused then return int_string(state.paused) end
  if row.is_owed or state.last ~= (row.tick or row.last) then return now_text end
  if not row.tick then call('HSET', state.key, 'next', int_string(row.next)) end
  return int_string(row.next + (row.offset or 0))
end

return receipt.once(function()
  if ARGV[2] then respect_maxmemory() end
  local replies, due = {}, {}
  for index, row in ipairs(request) do
    local state = states.load(row.name)
    if state.version ~= row.version then
      -- The stored schedule has changed or gone since it was read, or has taken the name of one from code.
      replies[index] = { math.floor(now), 0, 0, 0 }
    else
      if not row.version then state = follow_code(state, row) end
      local accepted, conflict = take(state, row, ARGV[index + 1])
      local passed = notes_paused_tick(state, row)
      replies[index] = { state.last, state.enqueued, accepted and 1 or 0, passed and 1 or 0, unpack(conflict or {}) }
      if row.version then due[#due + 1], due[#due + 2] = next_due(state, row), row.name end
    end
  end
  if #due > 0 then call('ZADD', states.DUE, unpack(due)) end
  return { math.floor(now), replies }
end)
