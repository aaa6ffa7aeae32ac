-- One page of a queue's groups. request: {cursor}. Returns {the next cursor, {name, size} for each}.
-- A key of the wrong type reads as empty.

local page = redis.pcall('SSCAN', Q .. 'groups', request.cursor, 'COUNT', MAX_BATCH)
if page.err then return { '0', {} } end
local groups = {}
for index, name in ipairs(page[2]) do
  groups[index] = { name, tonumber(redis.pcall('ZCARD', Q .. 'g:' .. name)) or 0 }
end
return { page[1], groups }
