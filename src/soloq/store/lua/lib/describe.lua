--#include lib/place

-- What store/tasks.py makes a TaskInfo of: id, when it is due or its lease ends, and these hash fields.
local function describe(id)
  local fields = call(
    'HMGET', TASK .. id, 'state', 'msg', 'result', 'progress', 'traceback', 'key', 'parked', 'cancel', 'limited'
  )
  -- A Go server replaces the error, and knows nothing of the traceback.
  local of_error = fields[5] and call('HGET', TASK .. id, 'traceback_of')
  if of_error and not string.find(fields[2] or '', of_error, 1, true) then fields[5] = false end
  local state, moment = fields[1], 0
  if state == 'scheduled' or state == 'retry' then
    moment = due_of(id, state)
  elseif state == 'active' then
    moment = (tonumber(call('ZSCORE', Q .. 'lease', id)) or 0) * 1000
  end
  return { id, math.floor(moment), unpack(fields) }
end
