-- A schedule's state in its queue's slot: the hash `schedule:<name>`, which docs/stored-format.md describes.

local NEVER = constants.LAST_PRINTABLE_TIME * 1000
local RETENTION = 30 * 86400 * 1000
-- A smaller step back of the clock is waited out.
local CLOCK_TOLERANCE = 5000
local HISTORY_SIZE = 30
local DUE, CLOCK = Q .. 'schedules:due', Q .. 'schedules:clock'

local function key_of(name)
  return Q .. 'schedule:' .. name
end

local function history_of(name)
  return Q .. 'schedules:history:' .. name
end

-- `version` is that of a stored schedule, unless it has been deleted or has left this queue.
local function load(name)
  local key = key_of(name)
  local row = call(
    'HMGET', key, 'last', 'enqueued', 'reserved', 'spec', 'since', 'done', 'paused', 'version', 'retired', 'owed_to'
  )
  return {
    name = name, key = key, last = tonumber(row[1]), enqueued = tonumber(row[2]) or 0, reserved = tonumber(row[3]) or 0,
    spec = row[4], since = row[5] and tonumber(row[5]), done = row[6] and cmsgpack.unpack(row[6]),
    paused = row[7] and tonumber(row[7]), version = not row[9] and tonumber(row[8]) or nil,
    retired = row[9] and tonumber(row[9]), owed_to = row[10] and tonumber(row[10]),
  }
end

local function restart_at(state, moment)
  state.last, state.since = math.floor(moment), nil
  call('HSET', state.key, 'last', int_string(state.last))
  call('HDEL', state.key, 'since', 'next')
end

local function forget_owed(state)
  state.owed_to = nil
  call('HDEL', state.key, 'owed', 'owed_from', 'owed_to')
end

local function resume(state, moment)
  if not state.paused then return end
  restart_at(state, math.max(state.last or 0, math.min(moment, state.paused - 1)))
  state.paused = nil
  call('HDEL', state.key, 'paused')
end

-- Passes over the ticks of a pause, so that they are neither enqueued nor counted as skipped.
local function follow_pause(state)
  if not state.paused then return end
  if state.paused <= now then return resume(state, now) end
  restart_at(state, math.max(state.last or 0, now))
end

-- `ends` is the end of a pause or, negated, the time of a resume.
local function set_pause(state, ends)
  if ends < 0 then return resume(state, math.min(-ends, now)) end
  state.paused = ends
  call('HSET', state.key, 'paused', int_string(ends))
  forget_owed(state)
end

-- For a schedule from code. Operators and workers both bring its pause here, so only a newer one counts.
local function adopt_pause(state, version, ends)
  if version <= (tonumber(call('HGET', state.key, 'pause_version')) or 0) then return end
  call('HSET', state.key, 'pause_version', int_string(version))
  set_pause(state, ends)
end

-- After a step back of the clock, every stored schedule's due time may be too late, so all are made due.
local function note_time()
  local seen = tonumber(call('GET', CLOCK))
  if seen and seen > now + CLOCK_TOLERANCE then call('ZUNIONSTORE', DUE, 1, DUE, 'WEIGHTS', 0) end
  call('SET', CLOCK, int_string(now), 'PX', RETENTION)
end

local function add_to_history(name, id)
  local history = history_of(name)
  if call('LPUSH', history, int_string(now) .. ' ' .. id) > HISTORY_SIZE then call('RPOP', history) end
end

return {
  NEVER = NEVER,
  RETENTION = RETENTION,
  CLOCK_TOLERANCE = CLOCK_TOLERANCE,
  DUE = DUE,
  history_of = history_of,
  load = load,
  restart_at = restart_at,
  forget_owed = forget_owed,
  follow_pause = follow_pause,
  set_pause = set_pause,
  adopt_pause = adopt_pause,
  note_time = note_time,
  add_to_history = add_to_history,
}
