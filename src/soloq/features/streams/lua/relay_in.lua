-- Takes the parcels at ARGV[2...], each once. request: the queue that they come from.
-- Returns the last one's number, and the queues to which some must go on.

local routing = require('streams/routing')

-- They are stored already, and a step's outcome waits behind them.
ignore_maxmemory()
local taken = tonumber(call('HGET', Q .. 'relayed', request)) or 0
local number, run_id, entries
for index = 2, #ARGV do
  number, run_id, entries = cmsgpack.unpack(ARGV[index])
  if number > taken then
    local target, queue = routing.destination(run_id)
    routing.send(target, queue, entries)
  end
end
call('HSET', Q .. 'relayed', request, int_string(math.max(taken, number)))
call('EXPIRE', Q .. 'relayed', constants.STREAM_KEPT_IDLE)
return { number, routing.relayed_to }
