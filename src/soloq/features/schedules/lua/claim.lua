-- Gives a worker a batch of the stored schedules that are due. Others get them only if it has not come back in time.
-- Returns now, when the next is due, and rows of {name, version, definition, last, [owed, owed_from, owed_to]}.

local states = require('schedules/state')

local CLAIMED_FOR = 5000

ignore_maxmemory()
states.note_time()
local rows, claimed, size, ends = {}, {}, 0, int_string(now + CLAIMED_FOR)
for _, name in ipairs(call('ZRANGEBYSCORE', states.DUE, '-inf', int_string(now), 'LIMIT', 0, MAX_BATCH)) do
  if size >= constants.MAX_BATCH_BYTES then break end
  local state = states.load(name)
  if state.version then
    states.follow_pause(state)
    local row = { name, state.version, call('HGET', state.key, 'definition'), state.last }
    if state.owed_to then
      row[5], row[6], row[7] = unpack(call('HMGET', state.key, 'owed', 'owed_from', 'owed_to'))
    end
    size = size + #(row[3] or '')
    append(rows, row)
    claimed[#claimed + 1], claimed[#claimed + 2] = ends, name
  else
    call('ZREM', states.DUE, name)
  end
end
if #claimed > 0 then call('ZADD', states.DUE, unpack(claimed)) end
return { math.floor(now), tonumber(call('ZRANGE', states.DUE, 0, 0, 'WITHSCORES')[2]) or states.NEVER, rows }
