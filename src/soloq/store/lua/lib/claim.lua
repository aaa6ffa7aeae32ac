--#include lib/admit
--#include lib/lease

local LARGEST_CLAIM = 32 * 1024 * 1024
-- A small sorted set parses every score on each insertion. One long member turns it into a skip list.
local LONG_MEMBER = string.rep('-', 65)

local function read_claim(id)
  return call('HMGET', TASK .. id, 'msg', 'state', 'key', 'cancel', 'pending_since')
end

-- Go's tools can make a task pending that does not hold its key. Returns whether it holds it after all.
local function seek_key(id, name)
  local record = holding(name)
  if record and record.holder == id then return true end
  local task = load_task(id)
  if not task then return false end
  if record and call('ZSCORE', Q .. 'line:' .. name, id) then
    park(id, tonumber(task.parked) or 0)
    return false
  end
  local refused = readmit(task)
  if refused then
    note_error(id, 'soloq: not run again, as its uniqueness key belongs to task ' .. refused[2])
    archive(task)
  end
  return false
end

-- Returns whether the task may start, and whether its message may have changed.
local function start_keyed(id, name)
  local record = record_of(name)
  if not record or record.holder ~= id then
    if not seek_key(id, name) then return false end
    record = record_of(name)
  end
  local absorbed = record.tail > 0 and absorb_follow_up(name, record)
  if record.policy.name == 'latest' and record.policy.period > 0 then
    record.rests = now + record.policy.period
    save_record(name, record)
  end
  return true, absorbed
end

local function new_claims()
  return { token = lease_score(LEASE_SECONDS), ids = {}, msgs = {}, names = {}, waits = {}, ghosts = {} }
end

local function add_claim(claims, id, found)
  local count = #claims.ids + 1
  claims.ids[count], claims.msgs[count], claims.names[count] = id, found[1], found[3]
  if request.waits then claims.waits[count] = found[5] end
end

local function lease_claims(claims, score)
  local padded = #claims.ids > 4
  local members = padded and { '0', LONG_MEMBER } or {}
  for _, id in ipairs(claims.ids) do
    members[#members + 1] = score
    members[#members + 1] = id
  end
  call('ZADD', Q .. 'lease', unpack(members))
  if padded then call('ZREM', Q .. 'lease', LONG_MEMBER) end
end

local function claim(worker, wanted, claims)
  local popped = call('RPOP', Q .. 'pending', whole(wanted))
  if not popped then return end
  local owner, size = worker .. ':' .. claims.token, 0
  for index = 1, #popped do
    if size > LARGEST_CLAIM then
      for back = #popped, index, -1 do call('RPUSH', Q .. 'pending', popped[back]) end
      break
    end
    local id = popped[index]
    local found = read_claim(id)
    local starts, changed = found[2] == 'pending' or not found[2], false
    if not found[1] or not starts then
      if not found[1] then call('DEL', TASK .. id) end
      append(claims.ghosts, id)
      starts = false
    elseif found[4] then
      archive_cancelled(load_task(id))
      starts = false
    elseif found[3] then
      starts, changed = start_keyed(id, found[3])
    end
    if starts then
      call('HSET', TASK .. id, 'state', 'active', 'owner', owner)
      add_claim(claims, id, changed and read_claim(id) or found)
      size = size + #found[1]
    end
  end
  flush()
  if #claims.ids > 0 then
    call('LPUSH', Q .. 'active', unpack(claims.ids))
    lease_claims(claims, claims.token)
  end
end

-- For a call that is sent again: those of its claims that are still held, under a fresh lease.
local function reclaim(worker, token, ids)
  local claims = new_claims()
  claims.token = token
  for _, id in ipairs(ids) do
    if holds(worker, id, tonumber(token), call('ZSCORE', Q .. 'lease', id)) then
      add_claim(claims, id, read_claim(id))
    end
  end
  if #claims.ids > 0 then lease_claims(claims, lease_score(LEASE_SECONDS)) end
  return claims
end
