-- The queue's side of permits.lua. request: rows of {id, action, worker, token}. The action is 'wake' for a
-- reservation, 'waits' for a waiter and 'runs' for a permit. Returns the rows whose task is gone.

local lease = require('lifecycle/lease')
local pending = require('lifecycle/pending')
local tasks = require('lifecycle/tasks')
local waits = require('lifecycle/waits')

local LAPSE_KEPT = 60000
local paused = call('EXISTS', Q .. 'paused') == 1

local function still_runs(id, worker, token)
  local score = call('ZSCORE', Q .. 'lease', id)
  if not lease.is_held(worker, id, token, score) then return false end
  if score * 1000 > now then return true end
  -- Only a worker of this queue can tell whether an outage or a step of the clock has ended the lease, and it then
  -- recovers the task. In case there is none, the permit lasts one more lease from when the expiry is first seen.
  local lapsed, length = Q .. 'lapsed:' .. score .. ':' .. id, 1000 * require('lifecycle/lease_length').read(id)
  call('SET', lapsed, int_string(now), 'NX', 'PX', int_string(length + LAPSE_KEPT))
  return math.abs(now - call('GET', lapsed)) < length
end

local function wake(id)
  local state = tasks.state_of(id)
  if state == 'active' then
    call('HSET', TASK .. id, 'invited', '1')
    return true
  end
  if waits.finish(id, state, 'limit') then
    if paused then pending.add(id) else pending.add_first(id) end
    return true
  end
  return state == 'pending'
end

local function still_waits(id)
  local state = tasks.state_of(id)
  return state == 'active' or state == 'pending' or waits.reason_of(id, state) == 'limit'
end

local actions = { wake = wake, waits = still_waits, runs = still_runs }

ignore_maxmemory()
local unused = {}
for position = 1, #request do
  -- Each goes to the front of the queue, so the first goes last.
  local index = paused and position or #request + 1 - position
  local id, action, worker, token = unpack(request[index])
  if not actions[action](id, worker, token) then append(unused, index) end
end
return unused
