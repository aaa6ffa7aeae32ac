-- The start of every script. Its locals are the only names that a module can use without a require.
--
-- KEYS[1] is a key that never exists: it routes the call and gives the prefix of all other keys. KEYS[2] is there if
-- an earlier copy of the call may have run. ARGV[1] is a run of MessagePack values. Bytes travel in the further ARGV,
-- because Redis's MessagePack reader has no binary type.
local call = redis.call
local Q = string.sub(KEYS[1], 1, -#'route' - 1)
local TASK = Q .. 't:'
local request, clock_offset_us, sender_id, call_number, receipt_ms, sent_at = cmsgpack.unpack(ARGV[1])

local redis_time = call('TIME')
local now_us = redis_time[1] * 1e6 + redis_time[2] + clock_offset_us
-- Times and durations are in milliseconds unless their names say otherwise.
local now = now_us / 1000
local now_s = math.floor(now / 1000)

local MAX_BATCH = constants.MAX_BATCH

-- Redis formats a Lua number slowly, and a large one with an exponent.
local function int_string(number)
  return string.format('%d', number)
end

local function append(list, value)
  list[#list + 1] = value
end

-- At maxmemory Redis lets a script write only if its first write could not have grown the data.
-- Work that frees memory in the end calls this first.
local function ignore_maxmemory()
  call('DEL', KEYS[1])
end

-- Work that adds data calls this first, so that a full Redis refuses all of it. It stores nothing.
local function respect_maxmemory()
  call('SET', KEYS[1], '', 'XX')
end

-- Errors are ignored: if an ACL forbids the channel, workers still find the work by polling.
local function publish(channel, message)
  redis.pcall('PUBLISH', Q .. channel, message)
end

local deferred

-- A module that buffers writes, to send many in one command, calls this when its buffer stops being empty.
-- It must also write the buffer before it reads the same keys.
local function on_commit(write)
  if deferred then deferred[#deferred + 1] = write else deferred = { write } end
end

-- Runs when the script returns. A write may defer further ones.
local function commit()
  while deferred do
    local writes = deferred
    deferred = nil
    for index = 1, #writes do writes[index]() end
  end
end
