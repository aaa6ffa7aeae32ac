-- The list of schedules from code: see listing.py. request has `action`, and what that action names.

local actions = {}

local function keep_at_least(key, ttl)
  if call('PTTL', key) < ttl then call('PEXPIRE', key, int_string(ttl)) end
end

-- A row is {name, queue, state, family, due, ttl}. ARGV[2 * index] is its entry in Asynq's format, and its definition
-- follows. Asynq's inspector reads a list for each process. With a list for each schedule, it shows each once.
function actions.list()
  local longest_ttl = 0
  for index, row in ipairs(request.rows) do
    local entry, listing = Q .. 'entry:' .. row.name, Q .. 'listing:' .. row.name
    if call('HEXISTS', Q .. 'stored', row.name) == 0 then
      call('LPUSH', entry, ARGV[2 * index])
      call('LTRIM', entry, 0, 0)
      call('EXPIRE', entry, request.entry_seconds)
      call(
        'HSET', listing, 'entry', ARGV[2 * index], 'definition', ARGV[2 * index + 1], 'queue', row.queue,
        'state', row.state, 'family', row.family, 'due', int_string(row.due), 'app', request.app
      )
      call('PEXPIRE', listing, int_string(row.ttl))
      call('ZADD', Q .. 'listed', int_string(now), row.name)
      if row.family ~= '' then keep_at_least(Q .. 'family:' .. row.family, row.ttl) end
      longest_ttl = math.max(longest_ttl, row.ttl)
    end
  end
  if longest_ttl > 0 then keep_at_least(Q .. 'listed', longest_ttl) end
end

-- Deletes the listings of `names` that no process has renewed since `cutoff`. Returns how many.
function actions.unlist()
  local count = 0
  for _, name in ipairs(request.names) do
    local renewed, listing = tonumber(call('ZSCORE', Q .. 'listed', name)), Q .. 'listing:' .. name
    if renewed and renewed <= request.cutoff then
      call('ZREM', Q .. 'listed', name)
      call('HDEL', Q .. 'family:' .. (call('HGET', listing, 'family') or ''), name)
      count = count + call('DEL', listing)
    end
  end
  return count
end

-- Records the states of a family's unnamed schedules. Returns 0 if the family has changed since `version`.
function actions.assign()
  local key = Q .. 'family:' .. request.family
  if (tonumber(call('HGET', key, '')) or 0) ~= request.version then return 0 end
  call('HSET', key, '', int_string(request.version + 1), unpack(request.fields))
  keep_at_least(key, request.ttl)
  return 1
end

return actions[request.action]()
