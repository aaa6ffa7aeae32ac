-- A limit's keys and its clock. docs/stored-format.md says what each key holds.
--
-- A permit is "digest\nqueue\nattempt\nid", where the digest stands for a value of by=. With no attempt, it is a
-- reservation: room that is kept for a task which has been woken and has not yet asked again. The set `invited` holds
-- those. With '?' and a lane in place of the attempt, it names a waiter.

-- Longer than any task waits before it asks again.
local TTL = 3 * 3600 * 1000
local TTL_TEXT = int_string(TTL)
-- Ten years, so that no jump of the clock expires a permit. A dead worker's permit is released when its lease ends.
local PERMITS_TTL = '315360000000'
local CLOCK = Q .. 'clock'

-- The limit's time never goes back: it is Redis's, plus all backward jumps. Starts in the future would block a rate.
local last_us, stepped_back_us = unpack(call('HMGET', CLOCK, 'last', 'offset'))
local time_us = math.max(now_us + (tonumber(stepped_back_us) or 0), (tonumber(last_us) or 0) + 1)
local ticket = time_us

local function of(kind, digest)
  return Q .. kind .. ':' .. digest
end

local function split(permit)
  return string.match(permit, '^([^\n]*)\n([^\n]*)\n([^\n]*)\n(.*)$')
end

local function reservation(digest, queue, id)
  return digest .. '\n' .. queue .. '\n\n' .. id
end

-- Runs a command that may create `key`.
local function write(command, key, ...)
  local reply = call(command, key, ...)
  call('PEXPIRE', key, TTL_TEXT)
  return reply
end

local function write_permits(command, key, ...)
  call(command, key, ...)
  call('PEXPIRE', key, PERMITS_TTL)
end

local function next_ticket()
  ticket = ticket + 1
  return ticket
end

local function save_clock(is_needed)
  if not is_needed then return call('DEL', CLOCK) end
  call('HSET', CLOCK, 'last', int_string(time_us), 'offset', int_string(time_us - now_us))
  call('PEXPIRE', CLOCK, int_string(TTL + request.per))
end

return {
  TTL = TTL,
  PERMITS_TTL = PERMITS_TTL,
  ALL = '*',
  CHECKS = Q .. 'checks',
  TIMERS = Q .. 'timers',
  VALUES = Q .. 'values',
  WAITERS = Q .. 'waiters',
  ASIDE = Q .. 'aside',
  PAUSES = Q .. 'pauses',
  OVERRIDES = Q .. 'overrides',
  time_us = time_us,
  time = time_us / 1000,
  of = of,
  split = split,
  reservation = reservation,
  write = write,
  write_permits = write_permits,
  next_ticket = next_ticket,
  save_clock = save_clock,
}
