-- A step's events go to the run that created it, and on to any run that created that one.
--
-- A script cannot reach another queue, so events for a run there wait in the list `relay:RUN_QUEUE`. Each item is a
-- parcel: the MessagePack of a rising number, the run's id, the entries and the step. See relay.lua.

local log = require('streams/log')

local relayed_to, is_relayed_to = {}, {}

local MOST_MUTED = 64

-- The run's field `muted` has the newest ranges of steps that it has gone on without, such as the losers of races.
local function muted_ranges(run_id)
  return cmsgpack.unpack(call('HGET', TASK .. run_id, 'muted') or '') or {}
end

local function is_muted(run_id, token, number)
  for _, range in ipairs(muted_ranges(run_id)) do
    if range[1] == token and range[2] <= number and number < range[3] then return true end
  end
end

local function mute(run_id, token, first, stop)
  if stop == first + 1 and is_muted(run_id, token, first) then return end
  local ranges = { { token, first, stop }, unpack(muted_ranges(run_id)) }
  ranges[MOST_MUTED + 1] = nil
  call('HSET', TASK .. run_id, 'muted', cmsgpack.pack(ranges))
end

-- Where the events for this task go, as far as this queue knows: an id, a queue ('' for this one) and a step.
-- A step is the token and number by which a run knows it. Returns nothing if a run on the way has muted its step.
local function destination(id, step)
  if step and is_muted(id, unpack(step)) then return end
  local run_id, queue, own_step = require('workflows/hooks').creator(id)
  if not run_id then return id, '' end
  if queue ~= '' then return run_id, queue, own_step end
  return destination(run_id, own_step)
end

local function note_relay(queue)
  if is_relayed_to[queue] then return end
  is_relayed_to[queue] = true
  append(relayed_to, queue)
end

local function send(entries, id, queue, step)
  if not id then return end
  if queue == '' then return log.add(id, entries) end
  -- By the clock, so that a failover which loses the last number does not bring an earlier one back.
  local number = math.max(now_us, (tonumber(call('GET', Q .. 'relay_number')) or 0) + 1)
  call('SET', Q .. 'relay_number', int_string(number), 'EX', constants.STREAM_KEPT_IDLE)
  call('RPUSH', Q .. 'relay:' .. queue, cmsgpack.pack(number, id, entries, step))
  call('EXPIRE', Q .. 'relay:' .. queue, constants.STREAM_KEPT_IDLE)
  note_relay(queue)
end

return { mute = mute, destination = destination, send = send, note_relay = note_relay, relayed_to = relayed_to }
