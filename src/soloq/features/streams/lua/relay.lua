-- Moves the parcels of routing.lua from a step's queue to its run's. request: an action and its arguments.

local routing = require('streams/routing')

local actions = {}

local function number_of(parcel)
  return parcel and select(2, cmsgpack.unpack_one(parcel)) or math.huge
end

-- Deletes those that were delivered, and returns the next ones up to the number `last`. By default that is the
-- newest, so that the caller gets to an end.
function actions.collect(run_queue, delivered, last)
  local list, parcels, size = Q .. 'relay:' .. run_queue, {}, 0
  while number_of(call('LINDEX', list, 0)) <= delivered do call('LPOP', list) end
  last = last or tonumber(call('GET', Q .. 'relay_number')) or 0
  while #parcels < MAX_BATCH and size < constants.MAX_BATCH_BYTES / 16 do
    local parcel = call('LINDEX', list, #parcels)
    if number_of(parcel) > last then break end
    append(parcels, parcel)
    size = size + #parcel
  end
  return { parcels, last }
end

-- Takes those at ARGV[2...], each once. Returns the last one's number, and the queues to which some must go on.
function actions.deliver(from_queue)
  local taken = tonumber(call('HGET', Q .. 'relayed', from_queue)) or 0
  for index = 2, #ARGV do
    local number, run_id, entries, step = cmsgpack.unpack(ARGV[index])
    if number > taken then
      routing.send(entries, routing.destination(run_id, step))
      taken = number
    end
  end
  call('HSET', Q .. 'relayed', from_queue, int_string(taken))
  call('EXPIRE', Q .. 'relayed', constants.STREAM_KEPT_IDLE)
  return { number_of(ARGV[#ARGV]), routing.relayed_to }
end

-- The events are stored already, and a step's outcome waits behind them.
ignore_maxmemory()
return actions[request[1]](unpack(request, 2, 4))
