-- A task as clients and the inspector see it.

local SINCE, ENDED = 10, 11

-- What operations/tasks.py makes a TaskInfo of: id, the moment that goes with its state, these hash fields,
-- and why it waits. With `lightly`, the message and the result are left out. The second value is the task's state.
local function describe(id, lightly)
  local fields = call(
    'HMGET', TASK .. id, 'state', lightly and '' or 'msg', lightly and '' or 'result',
    'progress', 'traceback', 'traceback_of', 'key', 'cancel', 'failures', 'pending_since', 'ended'
  )
  if fields[1] == 'scheduled' then fields[1] = require('lifecycle/tasks').state_of(id, fields[1]) end
  local state, moment, waits_for = fields[1], 0, false
  if state == 'scheduled' or state == 'retry' then
    moment = require('lifecycle/place').due_of(id, state)
    waits_for = require('lifecycle/waits').reason_of(id, state, moment)
    local score = waits_for and call('ZSCORE', Q .. 'waits', id)
    fields[SINCE] = score and int_string(score % require('lifecycle/place').WAIT_BAND) .. '000000'
  elseif state == 'active' then
    moment = (tonumber(call('ZSCORE', Q .. 'lease', id)) or 0) * 1000
  elseif state == 'archived' then
    local archive = require('lifecycle/archive')
    local second = archive.time_of(id)
    moment = (second or 0) * 1000
    fields[ENDED] = archive.was_cancelled(id, second) and 'cancelled'
      or string.match(fields[ENDED] or '', '^(%a+) ' .. int_string(second or 0) .. '$') or false
  end
  append(fields, waits_for)
  return { id, math.floor(moment), unpack(fields) }, state
end

return { task = describe }
