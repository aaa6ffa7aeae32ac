--#include lib/lease
-- One step of a scan that extends, or ends, every lease of one worker. request: {worker, ends, cursor}.
-- Returns the next cursor, and the id and token of each attempt found.

ignore_maxmemory()
local page = call('ZSCAN', Q .. 'lease', request.cursor, 'COUNT', STEP / 2)
local prefix, score = request.worker .. ':', lease_score(request.ends and -1 or LEASE_SECONDS)
local found = {}
for index = 1, #page[2], 2 do
  local id = page[2][index]
  local owner = is_ours(tonumber(page[2][index + 1])) and call('HGET', TASK .. id, 'owner')
  if owner and string.sub(owner, 1, #prefix) == prefix then
    call('ZADD', Q .. 'lease', score, id)
    append(found, { id, string.sub(owner, #prefix + 1) })
  end
end
if request.ends and #found > 0 then publish('events', 'expired') end
return { page[1], found }
