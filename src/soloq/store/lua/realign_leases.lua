-- One page of a scan that moves soloq's leases after Redis's clock has stepped, so that each ends when it would have.
-- request: {cursor, step: ClockStep in operations/leases.py, or nothing}. docs/stored-format.md describes `clock`.
-- Returns the next cursor, and the total by which the queue's leases have been moved.

local lease = require('lifecycle/lease')
local lease_length = require('lifecycle/lease_length')

local CLOCK, SMALLEST_STEP = Q .. 'clock', constants.SMALLEST_CLOCK_STEP
-- A host whose own clock is wrong suspects a step at each start. The leases move for it once in this time at most.
local SAME_SUSPICION_WITHIN = 60
-- A smaller step ends no receipt that is still needed.
local SMALLEST_LEAP = 60
local step, seconds = request.step, now / 1000
local moved, suspected, suspected_at = unpack(call('HMGET', CLOCK, 'moved', 'suspected', 'suspected_at'))
moved = tonumber(moved) or 0

-- Every worker notices a step. Returns the least and the most of it that no other has applied.
local function unapplied()
  if not step then return 0, 0 end
  local age = seconds - (suspected_at or 0)
  local is_recent = step.lead and age >= 0 and age <= SAME_SUSPICION_WITHIN
  if is_recent and math.abs(step.lead - suspected) < 1 then return 0, 0 end
  local applied = moved - (step.moved or moved)
  return step.least - applied, step.most - applied
end

local least, most = unapplied()

-- Where a lease that was last written at `written` should now count from, if that has changed.
local function realigned(written)
  if written > seconds then
    local by_this_step = most < -SMALLEST_STEP and written <= seconds - least
    return by_this_step and math.min(written + most, seconds) or seconds
  end
  -- Even a lease that seems younger than the step: this worker may have missed several steps. Moving a lease too
  -- far only delays a recovery.
  if most > SMALLEST_STEP then return math.min(written + most, seconds) end
end

-- Only once the scan is over, so that another worker does it again if this one dies.
local function record_step()
  if step.moved and math.abs(least) > SMALLEST_STEP and least * step.least > 0 then moved = moved + least end
  call('HSET', CLOCK, 'moved', string.format('%.3f', moved))
  if most > SMALLEST_STEP and step.lead then
    call('HSET', CLOCK, 'suspected', step.lead, 'suspected_at', int_string(seconds))
  end
  if most > SMALLEST_LEAP then
    local real_now = now - clock_offset_us / 1000
    call('HSET', CLOCK, 'leapt_from', int_string(real_now - most * 1000), 'leapt_to', int_string(real_now))
  end
  call('EXPIRE', CLOCK, constants.CLOCK_KEPT)
end

ignore_maxmemory()
local cursor, page = unpack(call('ZSCAN', Q .. 'lease', request.cursor, 'COUNT', MAX_BATCH / 2))
for index = 1, #page, 2 do
  local id, score = page[index], tonumber(page[index + 1])
  if lease.is_ours(score) then
    local length = lease_length.read(id)
    local from = realigned(score - length)
    if from then call('ZADD', Q .. 'lease', lease.score_in(from - seconds + length), id) end
  end
end
if step and cursor == '0' then record_step() end
return { cursor, string.format('%.3f', moved) }
