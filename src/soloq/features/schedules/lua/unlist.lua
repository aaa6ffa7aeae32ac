-- Deletes the listings that no process has renewed since `cutoff`. request: {names, cutoff}.
-- Returns how many it deleted.

local count = 0
for _, name in ipairs(request.names) do
  local renewed, listing = tonumber(call('ZSCORE', Q .. 'listed', name)), Q .. 'listing:' .. name
  if renewed and renewed <= request.cutoff then
    call('ZREM', Q .. 'listed', name)
    call('HDEL', Q .. 'family:' .. (call('HGET', listing, 'family') or ''), name)
    count = count + call('DEL', listing)
  end
end
return count
