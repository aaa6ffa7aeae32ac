-- Reads an exchange's receipt, for a worker that cannot read the reply. request: {sender's id, call number}.
-- Returns {id, token} for each task that the call claimed, and that has not been claimed again since.

local stored = call('GET', Q .. 'receipt:' .. request[1])
if not stored then return {} end
local number, kept = cmsgpack.unpack(stored)
if number ~= request[2] then return {} end
local token, ids, _, _, _, _, exclusive_token = unpack(kept, 1, 7)
local claims = {}
for _, id in ipairs(ids) do
  local its_token = string.match(call('HGET', TASK .. id, 'owner') or '', '[%d.]+$')
  if its_token and (its_token == token or its_token == exclusive_token) then append(claims, { id, its_token }) end
end
return claims
