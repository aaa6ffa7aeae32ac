-- How many tasks have a tag, by its index. request: {tag}. Returns false if only a walk can tell, since Go has left
-- stale entries, or if there are so few that one costs no more.

local index = require('tags/index')

local PROBES = 100

local count = require('tags/search').count(request.tag)
if count <= MAX_BATCH then return false end
local first = call('ZLEXCOUNT', index.KEY, '-', '(' .. request.tag .. '\n')
for probe = 0, PROBES do
  local position = int_string(first + probe * (count - 1) / PROBES)
  if not index.id_of(call('ZRANGE', index.KEY, position, position)[1]) then return false end
end
return count
