-- Tells a counted task from a later request that has taken its id, as under Unique.latest.

local budget = require('inspect/budget')
local message = require('runtime/message')
local try = require('inspect/try')

local function of(id)
  local msg = try('HGET', TASK .. id, 'msg') or ''
  budget.spend_on_bytes(#msg)
  return string.sub(redis.sha1hex(message.read_text(msg, message.PAYLOAD)), 1, 12)
end

-- `selection` is the key of a hash of fingerprints by id.
local function is_in(selection, id)
  local counted = call('HGET', selection, id)
  -- A run that restarts has new arguments, but is the same run.
  return counted and (try('HEXISTS', TASK .. id, 'run') == 1 or counted == of(id))
end

return { of = of, is_in = is_in }
