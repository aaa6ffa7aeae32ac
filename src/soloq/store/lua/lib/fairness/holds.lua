-- While an operator removes all tasks of a tag or a fair key, no claim starts one of them. A hold is the member
-- "TAG\nFAIR KEY\nTOKEN" of a sorted set, scored by its end. It is renewed batch by batch, so it ends soon after an
-- action that was interrupted.

local turns = require('fairness/turns')

local LASTS = 5000

local function renew(hold)
  call('ZADD', turns.HOLDS, int_string(now + LASTS), hold)
  call('PEXPIRE', turns.HOLDS, LASTS)
end

local function is_held(holds, order, tags)
  for _, hold in ipairs(holds) do
    local tag, fair_key = string.match(hold, '^(.-)\n(.-)\n')
    local has_tag = tag == '' or (tags and string.find(tags .. '\n', '\n' .. tag .. '\n', 1, true))
    if has_tag and (fair_key == '' or fair_key == string.sub(order, 1, -5)) then return true end
  end
end

-- Takes what rotation.pop() chose, and returns the ids that may start. The others stay pending, at the back.
local function filter(ids, entry_of)
  local holds, free = call('ZRANGEBYSCORE', turns.HOLDS, int_string(now), '+inf'), {}
  for _, id in ipairs(ids) do
    local order, tags = unpack(entry_of[id] and call('HMGET', TASK .. id, 'order', 'tags') or {})
    if order and is_held(holds, order, tags) then turns.add(id, order) else append(free, id) end
  end
  return free
end

return { renew = renew, filter = filter }
