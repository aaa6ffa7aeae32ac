-- Deletes the keys ARGV[2...] of a queue that has no task, which makes them leftovers whatever they hold.
-- Returns whether it was empty.

local states = require('inspect/states')
local try = require('inspect/try')

-- Other expiring keys stay, since they are what makes a resent call, or a schedule's tick, happen once.
local EXPIRING = {
  unique = true, cooling = true, alias = true, processed = true, failed = true, fence = true, standby = true,
  collecting = true,
}

for _, state in ipairs(states.LISTED) do
  if states.count(state) > 0 then return 0 end
end
if call('EXISTS', Q .. 'aggregation_sets', Q .. 'schedules:due') > 0 then return 0 end
for _, group in ipairs(try('SRANDMEMBER', Q .. 'groups', MAX_BATCH) or {}) do
  if states.count('aggregating', group) > 0 then return 0 end
end

for index = 2, #ARGV do
  local key = ARGV[index]
  local kind = string.match(key, '^%l*', #Q + 1)
  -- `outbox:QUEUE` has step outcomes that are not yet delivered. It is not the outbox of SQL rows.
  -- An outbox_marker keeps its row from being sent again.
  if kind ~= 'outbox' and (EXPIRING[kind] or call('PTTL', key) == -1) then call('UNLINK', key) end
end
publish('events', 'look')
return 1
