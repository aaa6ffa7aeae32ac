-- The queue's side of a change to a schedule: see changes.py. request has `action`, `name` and `version`.
-- Each action is safe to repeat, and does nothing once a later version has been here.

local states = require('schedules/state')

local state, history = states.load(request.name), states.history_of(request.name)
local key, version, actions = state.key, request.version, {}

local function set_due(moment)
  states.note_time()
  call('ZADD', states.DUE, int_string(moment), request.name)
  -- Workers look more often than this by themselves.
  if moment < now + 10000 then redis.pcall('PUBLISH', request.channel, '') end
end

-- Stops the ticks here. Returns {created, version, the packed state and history} for the schedule's next queue.
function actions.retire()
  if (state.version or 0) >= version then return false end
  ignore_maxmemory()
  call('ZREM', states.DUE, request.name)
  if request.deletes then call('DEL', key, history) end
  call('HSET', key, 'retired', int_string(math.max(version, state.retired or 0)))
  call('PEXPIRE', key, states.RETENTION)
  call('PEXPIRE', history, states.RETENTION)
  local created, installed = unpack(call('HMGET', key, 'created', 'version'))
  return created and { created, installed, cmsgpack.pack(call('HGETALL', key), call('LRANGE', history, 0, -1)) }
end

local function take_over(packed)
  local fields, events = cmsgpack.unpack(packed)
  call('DEL', key, history)
  call('HSET', key, unpack(fields))
  if #events > 0 then call('RPUSH', history, unpack(events)) end
end

-- ARGV[2] is the definition, and ARGV[3] what `retire` packed in another queue, as of the version `moved`.
-- `next` is the first tick after the time `at`.
function actions.install()
  if (state.version or 0) >= version or (state.retired or 0) > version then return end
  ignore_maxmemory()
  local created, installed = unpack(call('HMGET', key, 'created', 'version'))
  if tonumber(created) ~= request.created then
    call('DEL', key, history)
    installed = 0
  end
  if request.moved > tonumber(installed) then take_over(ARGV[3]) end
  call('HDEL', key, 'retired')
  state = states.load(request.name)
  local next = tonumber(call('HGET', key, 'next'))
  if state.spec ~= request.spec then
    states.follow_pause(state)
    if state.spec and not state.paused and not state.owed_to and (next or 0) <= now then
      state.owed_to = math.floor(now)
      local earlier = call('HGET', key, 'definition')
      call('HSET', key, 'owed', earlier, 'owed_from', int_string(state.last), 'owed_to', int_string(request.at))
    end
    states.restart_at(state, math.max(state.last or 0, request.at))
    next = request.next
    call('HSET', key, 'spec', request.spec, 'next', int_string(next))
  end
  call('HSET', key, 'definition', ARGV[2], 'version', int_string(version), 'created', int_string(request.created))
  call('PERSIST', key)
  call('PERSIST', history)
  set_due(state.paused or (next and not state.owed_to and next + request.offset) or now)
end

-- `ends` is as for states.set_pause(). Returns 0 if the stored schedule is no longer at that version.
function actions.pause()
  if state.version ~= version then return 0 end
  ignore_maxmemory()
  if not version then
    states.adopt_pause(state, request.pause_version, request.ends)
    if call('PTTL', key) == -1 then call('PEXPIRE', key, states.RETENTION) end
  elseif request.ends > 0 then
    states.set_pause(state, request.ends)
    set_due(request.ends)
  elseif state.paused and state.paused > now then
    states.set_pause(state, request.ends)
    call('HSET', key, 'next', int_string(request.next))
    set_due(request.next + request.offset)
  end
  return 1
end

return actions[request.action]()
