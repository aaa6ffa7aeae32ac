-- One page of a scan that extends, or ends, every lease of one worker.
-- request: {worker, ends, cursor, cause, name, outcomes (an outcome for some ids)}.
-- Returns the next cursor, and for each attempt its id, token, lease length, age and whether it was cancelled.

local lease = require('lifecycle/lease')
local lease_length = require('lifecycle/lease_length')

ignore_maxmemory()
local page = call('ZSCAN', Q .. 'lease', request.cursor, 'COUNT', MAX_BATCH / 2)
local prefix = request.worker .. ':'
local found, crash = {}, { error = request.cause, worker = request.name }
for index = 1, #page[2], 2 do
  local id = page[2][index]
  local length, owner, cancel = lease_length.read(id)
  if owner and lease.is_ours(tonumber(page[2][index + 1])) and string.sub(owner, 1, #prefix) == prefix then
    call('ZADD', Q .. 'lease', lease.score_in(request.ends and -1 or length), id)
    if request.ends then
      -- For recover.lua. It names the owner, so that it cannot be taken for a later attempt's.
      call('HSET', TASK .. id, 'verdict', cmsgpack.pack(owner, request.outcomes[id] or crash))
    end
    local token = string.sub(owner, #prefix + 1)
    append(found, { id, token, length * 1000, now - (token - length) * 1000, cancel and 1 or 0 })
  end
end
if request.ends and #found > 0 then publish('events', 'expired') end
return { page[1], found }
