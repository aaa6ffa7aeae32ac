-- Gives pending tasks to a worker, under a lease.

local lease = require('lifecycle/lease')
local new_list = require('runtime/new_list')
local pending_head = require('lifecycle/pending_head')

-- The callers know these fields by their places.
local function read_task(claims, hash)
  if not claims.with_waits then return call('HMGET', hash, 'msg', 'state', 'key', 'cancel', 'full_exit', 'crashes') end
  return call('HMGET', hash, 'msg', 'state', 'key', 'cancel', 'full_exit', 'crashes', 'pending_since')
end

-- An attempt that holds a uniqueness key or a permit is exclusive. It has a longer lease, and so another token.
-- With such attempts, claims also get `exclusive_token`, `fence`, and `limited` for those with only a permit.
local function new_claims(most, length, with_waits)
  return {
    length = length, token = lease.score_in(length), with_waits = with_waits,
    ids = new_list(most), msgs = new_list(most), names = {}, waits = {}, orphan_ids = {}, popped = false,
  }
end

local function add_claim(claims, id, fields)
  local msg, name, pending_since = fields[1], fields[3], fields[7]
  local count = #claims.ids + 1
  claims.ids[count], claims.msgs[count] = id, msg
  if pending_since ~= nil then claims.waits[count] = pending_since end
  if name then
    -- Only as long as it needs to be.
    for index = #claims.names + 1, count - 1 do claims.names[index] = false end
    claims.names[count] = name
  end
  local journal = fields[5] and call('HGET', TASK .. id, 'journal')
  if journal then
    local journals = claims.journals or {}
    for index = #journals + 1, count - 1 do journals[index] = false end
    claims.journals, journals[count] = journals, journal
  end
end

local function mark_exclusive(claims, id, name)
  claims.is_exclusive = claims.is_exclusive or {}
  claims.is_exclusive[id] = true
  if name then return end
  claims.limited = claims.limited or {}
  append(claims.limited, id)
end

local function lease_claims(claims, score, exclusive_score)
  local ids, is_exclusive, is_read = claims.ids, claims.is_exclusive, claims.is_read_at_exit
  if #ids == 1 and not is_read then
    return call('ZADD', Q .. 'lease', is_exclusive and exclusive_score or score, ids[1])
  end
  -- A small sorted set parses every score on each insertion. One long member turns it into a skip list.
  local long_member = #ids > 8 and string.rep('-', 65)
  local members, offset = new_list(2 * #ids + 2), long_member and 2 or 0
  if long_member then members[1], members[2] = '0', long_member end
  for index = 1, #ids do
    local id = ids[index]
    members[offset + 2 * index - 1] = is_exclusive and is_exclusive[id] and exclusive_score or score
    members[offset + 2 * index] = id
  end
  if is_read then
    local nudged = require('lifecycle/fast_path').nudged
    for at = offset + 1, #members, 2 do
      if is_read[members[at + 1]] then members[at] = nudged(members[at]) end
    end
  end
  call('ZADD', Q .. 'lease', unpack(members))
  if long_member then call('ZREM', Q .. 'lease', long_member) end
end

-- Adds up to `wanted` tasks to `claims`, and fewer if they are large.
-- `details` may have `limited_types`, the patterns of those that need a permit, and `quick_types` to claim ahead.
local function take(worker, wanted, claims, details)
  local popped, had_turn = pending_head.pop(wanted)
  if not popped then return end
  local limited_types, quick_types = details.limited_types, details.quick_types
  -- A call that has blocked may claim for a worker that has since died, so its task may never begin either.
  local may_take = quick_types and require('lifecycle/ahead').rule_for(quick_types)
    or details.blocked and require('lifecycle/ahead').survives_a_crash
  claims.popped = true
  local owner, size = worker .. ':' .. claims.token, 0
  local exclusive_length, exclusive_owner = claims.length * constants.EXCLUSIVE_LEASE_FACTOR, nil
  for index = 1, #popped do
    if size >= constants.MAX_BATCH_BYTES then
      pending_head.unpop(popped, index, had_turn)
      break
    end
    local id = popped[index]
    local hash = TASK .. id
    local fields = read_task(claims, hash)
    local msg, state, name, cancelled, full_exit = fields[1], fields[2], fields[3], fields[4], fields[5]
    if may_take and msg and not may_take(msg, id, name, fields[6]) then
      pending_head.unpop(popped, index, had_turn)
      break
    end
    local expected = had_turn and had_turn[id] and 'scheduled' or 'pending'
    local starts, changed = msg and (state == expected or not state), false
    if not starts then
      if not msg then require('lifecycle/exit').discard(id) end
      append(claims.orphan_ids, id)
    elseif cancelled or (name and not quick_types) then
      starts, changed = require('unique/start').is_allowed(id, name, cancelled)
    end
    if changed then fields = read_task(claims, hash) end
    if msg then size = size + #msg + (changed and #fields[1] or 0) end
    if starts then
      local its_owner, length = owner, claims.length
      if name or (limited_types and require('limits/hooks').needs_permit(limited_types, msg)) then
        if not exclusive_owner then
          claims.exclusive_token = lease.score_in(exclusive_length)
          exclusive_owner = worker .. ':' .. claims.exclusive_token
        end
        its_owner, length = exclusive_owner, exclusive_length
        mark_exclusive(claims, id, name)
      end
      if quick_types then
        call('HSET', hash, 'state', 'active', 'owner', its_owner, 'ahead', its_owner)
      else
        call('HSET', hash, 'state', 'active', 'owner', its_owner)
      end
      if claims.length ~= constants.LEASE_SECONDS or claims.limited then
        require('lifecycle/lease_length').write(id, its_owner, name, length)
      end
      add_claim(claims, id, fields)
      -- 'journal' only marks a task that has one. Its worker always sends an outcome.
      if full_exit and full_exit ~= 'journal' then
        claims.is_read_at_exit = claims.is_read_at_exit or {}
        claims.is_read_at_exit[id] = true
      end
    end
  end
  if #claims.ids == 0 then return end
  call('LPUSH', Q .. 'active', unpack(claims.ids))
  lease_claims(claims, claims.token, claims.exclusive_token)
  if exclusive_owner then claims.fence = require('lifecycle/fence')() end
end

-- For a call that is sent again: those of its claims that are still held, under a fresh lease.
local function reclaim(worker, ids, claims)
  for _, id in ipairs(ids) do
    local score = call('ZSCORE', Q .. 'lease', id)
    local is_exclusive = claims.exclusive_token and lease.is_held(worker, id, tonumber(claims.exclusive_token), score)
    if is_exclusive or lease.is_held(worker, id, tonumber(claims.token), score) then
      local fields = read_task(claims, TASK .. id)
      add_claim(claims, id, fields)
      if is_exclusive then mark_exclusive(claims, id, fields[3]) end
    end
  end
  if #claims.ids == 0 then return end
  lease_claims(claims, lease.score_in(claims.length), lease.score_in(claims.length * constants.EXCLUSIVE_LEASE_FACTOR))
end

return { new = new_claims, take = take, again = reclaim }
