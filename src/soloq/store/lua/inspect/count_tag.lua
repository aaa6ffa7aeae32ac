-- How many tasks have a tag, by its index. request: {tag}. Returns false if only a walk can tell, since Go has left
-- stale entries, or if there are so few that one costs no more.

local PROBES = 100

local index = require('inspect/index').of_tag(request.tag)
local count = index.count()
if count <= MAX_BATCH then return false end
for probe = 0, PROBES do
  if not index.range(math.floor(probe * (count - 1) / PROBES), 1)[1] then return false end
end
return count
