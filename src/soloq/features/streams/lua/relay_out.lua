-- Deletes the parcels that a run's queue has taken, and returns the next ones. request: that queue, the last number
-- that it took, and the last that the caller wants. By default that is the newest, so that the caller gets to an end.

local list, delivered, last = Q .. 'relay:' .. request[1], request[2], request[3]

local function number_of(parcel)
  return parcel and select(2, cmsgpack.unpack_one(parcel)) or math.huge
end

ignore_maxmemory()
while number_of(call('LINDEX', list, 0)) <= delivered do call('LPOP', list) end
last = last or tonumber(call('GET', Q .. 'relay_number')) or 0
local parcels, size = {}, 0
while #parcels < MAX_BATCH and size < constants.MAX_BATCH_BYTES / 16 do
  local parcel = call('LINDEX', list, #parcels)
  if number_of(parcel) > last then break end
  append(parcels, parcel)
  size = size + #parcel
end
return { parcels, last }
