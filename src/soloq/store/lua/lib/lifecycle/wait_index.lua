-- The tasks that wait for something other than their due time, so that they are counted without a scan.
--
-- `waits` is a sorted set of ids. Each reason has a band of scores, in which a score is when the wait began.
-- place.note_wait() adds an entry, and it goes when the task leaves `scheduled` or `retry`.
-- Go moves tasks without updating it, so readers check the oldest entry and maintenance the rest.

local place = require('lifecycle/place')
local waits = require('lifecycle/waits')

local KEY, BAND, score = Q .. 'waits', place.WAIT_BAND, place.wait_score
-- In the order of their bands.
local REASONS = { 'key', 'limit', 'workflow', 'handler' }
local MOST_SKIPPED = 50

local function still_waits(id, reason)
  local state, unhandled = unpack(call('HMGET', TASK .. id, 'state', 'unhandled_since'))
  if reason == 'handler' then return state == 'retry' and unhandled end
  return waits.reason_of(id, state) == reason
end

-- Returns how many tasks wait for this reason, the longest wait in milliseconds, and that task's id.
local function measure(reason)
  local low, high = score(reason, 0), score(reason, BAND - 1)
  local count = call('ZCOUNT', KEY, low, high)
  local start = count > 0 and call('ZCOUNT', KEY, '-inf', '(' .. low)
  for skipped = 0, math.min(count, MOST_SKIPPED) - 1 do
    local id, stored = unpack(call('ZRANGE', KEY, start + skipped, start + skipped, 'WITHSCORES'))
    if still_waits(id, reason) then return count - skipped, math.max(now - stored % BAND, 0), id end
  end
  return math.max(count - MOST_SKIPPED, 0), 0, false
end

-- Checks a batch of entries from the rank `from`. Returns how many it removed, and the next rank or false.
local function remove_stale(from)
  local found, stale = call('ZRANGE', KEY, from, from + MAX_BATCH - 1, 'WITHSCORES'), {}
  for index = 1, #found, 2 do
    local reason = REASONS[math.floor(found[index + 1] / BAND)]
    if reason and not still_waits(found[index], reason) then append(stale, found[index]) end
  end
  if #stale > 0 then call('ZREM', KEY, unpack(stale)) end
  return #stale, #found == 2 * MAX_BATCH and from + MAX_BATCH - #stale
end

return { REASONS = REASONS, measure = measure, remove_stale = remove_stale }
