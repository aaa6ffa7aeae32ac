-- Tells a counted task from a later request that has taken its id, as under Unique.latest.

local budget = require('inspect/budget')
local message = require('runtime/message')
local try = require('inspect/try')

return function(id)
  local first_digest, msg = unpack(try('HMGET', TASK .. id, 'first_digest', 'msg') or {})
  budget.spend_on_bytes(#(msg or ''))
  return first_digest or message.payload_digest(msg or '')
end
