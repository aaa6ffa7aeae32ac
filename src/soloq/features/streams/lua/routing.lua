-- A step's events go to the run that created it, and on to any run that created that one.
--
-- A script cannot reach another queue, so events for a run there wait in the list `relay:RUN_QUEUE`. Each item is a
-- parcel: the MessagePack of a rising number, the run's id and the entries. See relay.lua.

local log = require('streams/log')

local relayed_to, is_relayed_to = {}, {}

-- The id and queue ('' for this one) of the task that gets the events of this one, as far as this queue knows.
local function destination(id)
  local run_id, queue = require('workflows/hooks').creator(id)
  if not run_id then return id, '' end
  if queue ~= '' then return run_id, queue end
  return destination(run_id)
end

local function note_relay(queue)
  if is_relayed_to[queue] then return end
  is_relayed_to[queue] = true
  append(relayed_to, queue)
end

local function send(id, queue, entries)
  if queue == '' then return log.add(id, entries) end
  -- By the clock, so that a failover which loses the last number does not bring an earlier one back.
  local number = math.max(now_us, (tonumber(call('GET', Q .. 'relay_number')) or 0) + 1)
  call('SET', Q .. 'relay_number', int_string(number), 'EX', constants.STREAM_KEPT_IDLE)
  call('RPUSH', Q .. 'relay:' .. queue, cmsgpack.pack(number, id, entries))
  call('EXPIRE', Q .. 'relay:' .. queue, constants.STREAM_KEPT_IDLE)
  note_relay(queue)
end

return { destination = destination, send = send, note_relay = note_relay, relayed_to = relayed_to }
