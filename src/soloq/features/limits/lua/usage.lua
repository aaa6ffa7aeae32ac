-- Reads how much of a limit some of its values use. request: {concurrent, rate, per, digests, waiters}.
-- Returns a row for each: see LimitValueInfo in values.py. It ends with up to `waiters` of the value's waiters.

local keys = require('limits/keys')
local lines = require('limits/lines')
local values = require('limits/values')

local rows = {}
for _, digest in ipairs(request.digests) do
  local value = values.load(digest)
  local _, expired = values.expired_costs(value)
  append(rows, {
    value.label or call('HGET', keys.OVERRIDES, 'label:' .. digest),
    value.concurrent or false, value.rate or false,
    value.running, value.starts + value.extra_cost - expired, lines.length(value),
    request.waiters > 0 and lines.list(value, request.waiters) or {},
  })
end
return rows
