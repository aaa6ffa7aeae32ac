-- Adds the events of running attempts. request: the worker; for each attempt its token, how many events it had
-- emitted before these, and how many these are; and whether more data could make Redis evict.
-- ARGV[2...] has each attempt's id, followed by its events.
-- The task's field `emitted` has the last attempt's token and count, so a call that is sent again adds nothing.

local lease = require('lifecycle/lease')
local log = require('streams/log')
local routing = require('streams/routing')

local MOST_PARCELS = 5000
local worker, batches, would_evict = unpack(request)
-- A full Redis still learns of gaps, since those free memory.
local has_room = not would_evict and not redis.pcall('SET', KEYS[1], '', 'XX')
ignore_maxmemory()

local function write(id, token, first, count, at)
  if not lease.is_held(worker, id, token, call('ZSCORE', Q .. 'lease', id)) then return 'lost' end
  if count > 0 and not has_room then return 'full' end
  local target, queue, step = routing.destination(id)
  if not target then return 'stored' end
  if queue ~= '' and call('LLEN', Q .. 'relay:' .. queue) >= MOST_PARCELS then
    routing.note_relay(queue)
    return 'later'
  end
  local emitter, entries = (target ~= id or queue ~= '') and id or '', {}
  local last_token, stored = cmsgpack.unpack(call('HGET', TASK .. id, 'emitted') or '')
  if last_token ~= token then stored = 0 end
  if first > stored then append(entries, log.GAP) end
  if last_token and last_token ~= token then append(entries, log.entry('r', emitter, '')) end
  local start = log.entry('d', emitter, '')
  for index = math.max(stored - first, 0) + 1, count do append(entries, start .. ARGV[at + index]) end
  if #entries > 0 then
    call('HSET', TASK .. id, 'emitted', cmsgpack.pack(token, first + count))
    routing.send(entries, target, queue, step)
  end
  return 'stored'
end

local verdicts, at = {}, 2
for index, batch in ipairs(batches) do
  verdicts[index] = write(ARGV[at], batch[1], batch[2], batch[3], at)
  at = at + 1 + batch[3]
end
return { verdicts, routing.relayed_to }
