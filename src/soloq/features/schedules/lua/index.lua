-- The index's side of a change to a schedule: see changes.py. request has `action` and `name`.
--
-- `stored` has "VERSION CREATED DIGEST QUEUE" for each stored schedule. CREATED is the version that created it, and
-- DIGEST is '-' while it is being deleted. `changes` has, for each unfinished change, the queues to take the schedule
-- out of and its new definition.

local receipt = require('runtime/receipt')

local STORED, NAMES, CHANGES = Q .. 'stored', Q .. 'names', Q .. 'changes'
local RETENTION = 30 * 86400 * 1000
local name, actions = request.name, {}
local version, created, digest, queue = string.match(call('HGET', STORED, name) or '', '^(%d+) (%d+) (%S+) (.*)$')
local exists = version and digest ~= '-'

-- Versions rise even if the clock steps back.
local function next_version(after)
  local number = int_string(math.max(now_us, (call('GET', Q .. 'version') or 0) + 1, (after or 0) + 1))
  call('SET', Q .. 'version', number, 'PX', RETENTION)
  return number
end

local function unfinished()
  local packed = call('HGET', CHANGES, name)
  if packed then return cmsgpack.unpack(packed) end
end

local function reply(status)
  local old_queues, definition = unfinished()
  return { status, math.floor(now), version or 0, created or 0, queue or '', old_queues or false, definition or false }
end

local function begin(new_digest, new_queue, definition)
  local old_queues, earlier = {}, unfinished() or {}
  append(earlier, queue)
  for _, each in ipairs(earlier) do
    if each ~= new_queue or not definition then append(old_queues, each) end
  end
  version, digest, queue = next_version(version), new_digest, new_queue
  created = exists and created or version
  call('HSET', STORED, name, table.concat({ version, created, digest, queue }, ' '))
  call('HSET', CHANGES, name, cmsgpack.pack(old_queues, definition))
  return reply('changed')
end

function actions.read()
  return reply('same')
end

function actions.save()
  return receipt.once(function()
    if call('EXISTS', Q .. 'listing:' .. name) == 1 then return reply('declared') end
    if exists and not request.replaces then return reply('exists') end
    local new_digest = redis.sha1hex(ARGV[2])
    if new_digest == digest then return reply('same') end
    if request.version and (not exists or request.version ~= tonumber(version)) then return reply('outdated') end
    call('ZADD', NAMES, 0, name)
    return begin(new_digest, request.queue, ARGV[2])
  end)
end

function actions.delete()
  ignore_maxmemory()
  return receipt.once(function()
    if exists then return begin('-', queue, false) end
    return reply(call('EXISTS', Q .. 'listing:' .. name) == 1 and 'declared' or 'same')
  end)
end

function actions.finish()
  if tonumber(version) ~= request.version then return end
  call('HDEL', CHANGES, name)
  if exists then return end
  call('HDEL', STORED, name)
  call('ZREM', NAMES, name)
end

-- For a schedule from code. Kept here too, its pause outlasts a deploy that removes it or changes its queue.
-- Returns the pause's version, or nothing for a resume that ends no pause.
function actions.pause()
  local key = Q .. 'pause:' .. name
  local last, ends = string.match(call('GET', key) or '', '(%d+) (%S+)')
  if request.ends < 0 and (tonumber(ends) or 0) <= now then return end
  ignore_maxmemory()
  local number = next_version(last)
  call('SET', key, number .. ' ' .. int_string(request.ends))
  if request.ends < constants.LAST_PRINTABLE_TIME * 1000 then
    call('PEXPIRE', key, int_string(RETENTION + math.max(request.ends - now, 0)))
  end
  return tonumber(number)
end

return actions[request.action]()
