-- One batch of counting tasks for a later action: adds their ids to the set `selected:TOKEN`.
-- request: what inspect/walk takes, and {filter, token, kept (seconds)}.
-- Returns {the cursor or false at the end, looked at, the size of the set}.

local walk = require('inspect/walk')

local LATEST, KEY = Q .. 'selected', Q .. 'selected:' .. request.token
local SMALL = 10000

-- Deleting tasks is how an operator frees a full Redis.
ignore_maxmemory()
local ids = {}
local cursor, looked_at = walk.next_batch(function(id)
  if not request.filter or require('inspect/filter').matches(id, request.filter) then append(ids, id) end
  return true
end)
if #ids > 0 then call('SADD', KEY, unpack(ids)) end
call('EXPIRE', KEY, request.kept)

local size = call('SCARD', KEY)
if size > SMALL and not cursor then
  -- Questions that nobody answers must not pile up, so a queue keeps one large set that is not in use.
  local earlier = call('SET', LATEST, KEY, 'EX', request.kept, 'GET')
  if earlier and earlier ~= KEY then call('UNLINK', earlier) end
end
return { cursor, looked_at, size }
