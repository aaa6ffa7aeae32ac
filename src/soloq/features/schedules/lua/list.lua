-- Lists schedules from code. request: {rows, app, entry_seconds}. A row is {name, queue, state, family, due, ttl}.
-- Its entry in Asynq's format is ARGV[2 * index], and its definition follows that.
--
-- Asynq's inspector reads a list for each scheduler process. With a list for each schedule instead, it shows
-- each once, however many workers run it.

local function keep_at_least(key, ttl)
  if call('PTTL', key) < ttl then call('PEXPIRE', key, int_string(ttl)) end
end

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
