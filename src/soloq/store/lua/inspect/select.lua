-- One batch of counting tasks for a later action: adds them to the hash `selected:TOKEN`.
-- request: what inspect/walk takes, and {filter, token, kept (seconds)}.
-- Returns {the cursor or false at the end, looked at, how many so far}.

local fingerprint = require('inspect/fingerprint')
local walk = require('inspect/walk')

local LATEST, KEY = Q .. 'selected', Q .. 'selected:' .. request.token
local SMALL = 10000

-- Deleting tasks is how an operator frees a full Redis.
ignore_maxmemory()
local fields = {}
local cursor, looked_at = walk.next_batch(function(id)
  if not request.filter or require('inspect/filter').matches(id, request.filter) then
    append(fields, id)
    append(fields, fingerprint(id))
  end
  return true
end)
if #fields > 0 then call('HSET', KEY, unpack(fields)) end
call('EXPIRE', KEY, request.kept)

local size = call('HLEN', KEY)
if size > SMALL and not cursor then
  -- Questions that nobody answers must not pile up, so a queue keeps one large count that is not in use.
  local earlier = call('SET', LATEST, KEY, 'EX', request.kept, 'GET')
  if earlier and earlier ~= KEY then call('UNLINK', earlier) end
end
return { cursor, looked_at, size }
