-- Work that a script leaves to the workers of a run's queue: see features/workflows/service.py.

local KEY = Q .. 'run_jobs'
local TAKEN_FOR = 10000
local PREFIX, QUEUE = string.match(Q, '^(.-){(.*)}:$')

-- Tells the workers of `run_queue` that this queue has something for them, or with 'poll' that it soon may.
local function announce(run_queue, kind)
  redis.pcall('PUBLISH', PREFIX .. 'workflows', cmsgpack.pack({ run_queue or QUEUE, QUEUE, kind or 'ready' }))
end

local function add(job)
  if call('ZADD', KEY, '0', cmsgpack.pack(job)) == 1 and call('ZCOUNT', KEY, '0', '0') == 1 then announce() end
end

-- A job stays until it is removed, so another worker takes it if this one dies. A burst cannot wait for that,
-- and takes them `at_once`: doing a job twice changes nothing.
local function take(count, at_once)
  local jobs = call('ZRANGEBYSCORE', KEY, '-inf', at_once and '+inf' or int_string(now), 'LIMIT', 0, count)
  for _, job in ipairs(jobs) do call('ZADD', KEY, int_string(now + TAKEN_FOR), job) end
  return jobs
end

return { PREFIX = PREFIX, announce = announce, add = add, take = take }
