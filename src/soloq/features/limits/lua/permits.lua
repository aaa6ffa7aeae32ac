-- Grants and releases one limit's permits. Its keys have a slot of their own, so it knows tasks only by name:
-- the caller takes the permits that this returns to wake.lua, and releases those whose tasks are gone.
-- The request and the reply are PermitRequest and PermitReply in store.py.

local keys = require('limits/keys')
local receipt = require('runtime/receipt')
local values = require('limits/values')

local CHECK_EVERY, INVITED_FOR = 2500, 5000
-- For each waiter that turns out to be gone, this many more of its lane are checked.
local LOOK_AHEAD = 16
local GRANTED, STAYS, STAYS_INVITED, TOO_COSTLY = 0, -1, -2, -3
local MAY_STAY_IF_INVITED, MAY_STAY = 1, 2
local PLAIN = { lane = '', priority = 0, cost = 1 }

local time, stamp = keys.time, int_string(keys.time_us)
local next_check = int_string(time + CHECK_EVERY)
local places, to_check, overtaken, paused = {}, {}, {}, {}
local loaded, in_order, joining, gone, new_checks = {}, {}, {}, {}, {}
local invitations_left, soonest = MAX_BATCH, time + CHECK_EVERY

local function value_of(digest)
  local value = loaded[digest]
  if value then return value end
  value = values.load(digest)
  loaded[digest] = value
  append(in_order, value)
  values.update_costs(value)
  local declared = request.values[digest]
  if declared then values.declare(value, declared[1], declared[2], declared[3]) end
  local turns, late = keys.of('turns', digest), keys.of('late', digest)
  -- With nobody in line, on its way or aside, a permit is only a matter of counting.
  value.is_contended = value.invited + value.aside + value.lane_waiters > 0 or call('EXISTS', turns, late) > 0
  if value.is_contended then require('limits/lines').load(value) end
  return value
end

local function load_lines(value)
  if not value.is_contended then require('limits/lines').load(value) end
  value.is_contended = true
end

local function note_cost(value, invitation, cost)
  if cost == 1 then return end
  values.mark_has_costs(value)
  values.set(value, 'cost:' .. invitation, int_string(cost))
end

local function forget_cost(value, invitation)
  if value.has_costs then call('HDEL', value.hash, 'cost:' .. invitation) end
end

local function invite(value, invitation, cost)
  if keys.write('SADD', keys.of('invited', value.digest), invitation) == 0 then return end
  value.invited, value.invited_cost = value.invited + 1, value.invited_cost + cost
end

-- Returns whether there was such an invitation.
local function withdraw(value, invitation)
  if value.invited == 0 or call('SREM', keys.of('invited', value.digest), invitation) == 0 then return false end
  call('ZREM', keys.CHECKS, invitation)
  value.invited, value.invited_cost = value.invited - 1, value.invited_cost - values.cost_of(value, invitation)
  return true
end

-- The task keeps its turn, but no room.
local function mark_late(value, invitation)
  withdraw(value, invitation)
  forget_cost(value, invitation)
  keys.write('SADD', keys.of('late', value.digest), invitation)
end

-- There may be very many of these, so each is checked less often as they grow.
local function check_later(set, member)
  keys.write('ZADD', set, int_string(time + math.max(CHECK_EVERY, call('ZCARD', set))), member)
end

-- Returns whether the task had stood aside.
local function end_aside(value, queue, invitation)
  local lane = value.aside > 0 and call('HGET', value.hash, 'aside:' .. invitation)
  if not lane then return false end
  call('HDEL', value.hash, 'aside:' .. invitation)
  call('ZREM', keys.ASIDE, invitation)
  values.count(value, 'aside', -1)
  require('limits/lines').unblock(value, queue, lane)
  return true
end

-- A task gives back a grant that it cannot use, and keeps its turn. With `lane`, it waits for a further limit.
local function give_back(permit, start, cost, lane, keeps_room)
  local digest, queue, _, id = keys.split(permit)
  local value, invitation = value_of(digest), keys.invitation(digest, queue, id)
  load_lines(value)
  if value.rate then values.refund_start(value, start, cost) end
  if not lane then return mark_late(value, invitation) end
  end_aside(value, queue, invitation)
  values.set(value, 'aside:' .. invitation, lane)
  values.count(value, 'aside', 1)
  require('limits/lines').block(value, queue, lane)
  check_later(keys.ASIDE, invitation)
  if keeps_room then
    note_cost(value, invitation, cost)
    invite(value, invitation, cost)
  end
end

-- The task waits for an earlier limit, so it cannot use an invitation to this one.
local function decline(permit)
  local digest, queue, _, id = keys.split(permit)
  local value, invitation = value_of(digest), keys.invitation(digest, queue, id)
  local was_invited = withdraw(value, invitation)
  if end_aside(value, queue, invitation) or was_invited then mark_late(value, invitation) end
end

-- The caller has found that a waiter, or an invited task, is gone.
local function drop(permit)
  local digest, queue, attempt, id = keys.split(permit)
  local value, invitation = value_of(digest), keys.invitation(digest, queue, id)
  local lane = attempt ~= '' and string.sub(attempt, 2)
  load_lines(value)
  if lane then require('limits/lines').remove(value, queue, lane, id) end
  withdraw(value, invitation)
  end_aside(value, queue, invitation)
  call('ZREM', keys.ASIDE, invitation)
  call('SREM', keys.of('late', digest), invitation)
  call('HDEL', value.hash, 'cost:' .. invitation, 'overtaken:' .. invitation)
  local name = digest .. '\n' .. queue .. '\n' .. attempt
  gone[name] = gone[name] or { value = value, queue = queue, lane = lane, count = 0 }
  gone[name].count = gone[name].count + 1
end

-- Tasks are cancelled in bulk. Inviting them one by one would take two round trips for each.
local function check_lanes_of_gone_tasks()
  for _, each in pairs(gone) do
    local most = math.min(each.count * LOOK_AHEAD, MAX_BATCH - #to_check)
    if most <= 0 then return end
    local lane = each.lane or require('limits/lines').first_of(each.value, each.queue)
    for _, id in ipairs(require('limits/lines').first_ids(each.value, each.queue, lane, most)) do
      append(to_check, each.value.digest .. '\n' .. each.queue .. '\n?' .. lane .. '\n' .. id)
    end
  end
end

-- This comes before any value is loaded, so that their counts are right.
local function release(permits)
  if #permits == 0 then return end
  local by_digest = {}
  for index = 1, #permits do
    local digest = string.match(permits[index], '^[^\n]*')
    by_digest[digest] = by_digest[digest] or {}
    append(by_digest[digest], permits[index])
  end
  call('ZREM', keys.CHECKS, unpack(permits))
  for digest, its_permits in pairs(by_digest) do
    call('SREM', keys.of('held', digest), unpack(its_permits))
    value_of(digest)
  end
end

local function grant(value, index, cost)
  places[index] = GRANTED
  if value.rate then values.add_start(value, stamp .. ':' .. index, cost) end
  if not value.concurrent then return end
  value.running, value.new_permits = value.running + 1, value.new_permits or {}
  append(value.new_permits, request.acquire[index])
  append(new_checks, next_check)
  append(new_checks, request.acquire[index])
end

local function may_stay(value, index, level, cost)
  return (request.may_stay[index] or 0) >= level and not value.paused_until and values.rate_allows(value, cost)
end

local function acquire_contended(value, index, task)
  local digest, queue, _, id = keys.split(request.acquire[index])
  local invitation, cost = keys.invitation(digest, queue, id), task.cost
  if value.concurrent and value.running >= value.concurrent and may_stay(value, index, MAY_STAY_IF_INVITED, 0)
    and value.invited > 0 and call('SISMEMBER', keys.of('invited', digest), invitation) == 1 then
    places[index] = STAYS_INVITED
    return
  end
  local was_invited = withdraw(value, invitation)
  local was_aside = end_aside(value, queue, invitation)
  local had_turn = was_invited or call('SREM', keys.of('late', digest), invitation) == 1 or was_aside
  if had_turn then require('limits/lines').stop_passing_over(value, queue) end
  local is_first = not value.has_line and not require('limits/lines').is_blocked(value, queue, task.lane)
  if (had_turn or is_first) and values.has_room(value, cost, was_invited and 0 or value.invited) then
    forget_cost(value, invitation)
    local was_overtaken = task.lane ~= '' and call('HDEL', value.hash, 'overtaken:' .. invitation) == 1
    if was_overtaken or (was_aside and was_invited) then append(overtaken, index) end
    return grant(value, index, cost)
  end
  if is_first and not had_turn and value.invited == 0 and may_stay(value, index, MAY_STAY, cost) then
    places[index] = STAYS
    return
  end
  if was_aside then values.set(value, 'overtaken:' .. invitation, '1') end
  note_cost(value, invitation, cost)
  joining[invitation] = index
  places[index] = require('limits/lines').join(value, queue, id, task.lane, task.priority, had_turn)
end

local function acquire(index)
  local value, task = value_of(string.match(request.acquire[index], '^[^\n]*')), request.tasks[index] or PLAIN
  if value.rate and task.cost > value.highest_cost then
    places[index] = TOO_COSTLY
  elseif not value.is_contended and values.has_room(value, task.cost, 0) then
    grant(value, index, task.cost)
  elseif not value.is_contended and may_stay(value, index, MAY_STAY, task.cost) then
    places[index] = STAYS
  else
    load_lines(value)
    acquire_contended(value, index, task)
  end
end

-- Quick tasks are invited before their permits are free, and wait for them in a worker. They go in batches, since
-- each costs a call to wake them. Fair keys get none of this, so that a new one has the very next turn.
local function how_far_ahead(value)
  if not (request.invites_ahead and value.concurrent) or value.lane_waiters > 0 then return 0 end
  local most = math.min(8 * (value.concurrent - 1), MAX_BATCH)
  return value.invited <= most / 2 and most or 0
end

-- Lets waiters in, strictly in turn, so that small costs never pass a large one.
-- Returns the cost of the waiter that it stopped at, if any.
local function serve(value)
  local ahead = how_far_ahead(value)
  while value.has_line do
    local queue, lane, id, has_lanes = require('limits/lines').first(value)
    if not queue then return end
    local invitation = keys.invitation(value.digest, queue, id)
    local cost, index = values.cost_of(value, invitation), joining[invitation]
    if not values.has_room(value, cost, value.invited - (index and 0 or ahead)) then return cost end
    -- Each call adds up the costs of all invitations.
    if value.has_costs and value.invited >= MAX_BATCH then return cost end
    if invitations_left == 0 then
      value.is_unfinished = true
      return cost
    end
    invitations_left = invitations_left - 1
    require('limits/lines').take(value, queue, lane, id, has_lanes)
    if index then
      joining[invitation] = nil
      forget_cost(value, invitation)
      if call('HDEL', value.hash, 'overtaken:' .. invitation) == 1 then append(overtaken, index) end
      grant(value, index, cost)
    else
      invite(value, invitation, cost)
      append(new_checks, int_string(time + INVITED_FOR))
      append(new_checks, invitation)
      append(to_check, invitation)
    end
  end
end

local function save(value)
  local digest = value.digest
  if value.new_permits then keys.write_permits('SADD', keys.of('held', digest), unpack(value.new_permits)) end
  values.save_starts(value)
  if value.paused_until then append(paused, digest) end
  local again = value.is_unfinished and time or value.waiting_cost and values.next_room(value, value.waiting_cost)
  if again then
    keys.write('ZADD', keys.TIMERS, int_string(math.ceil(again)), digest)
    soonest = math.min(soonest, again)
  elseif value.is_contended or value.is_due then
    call('ZREM', keys.TIMERS, digest)
  end
  local in_use = value.running + value.invited + value.starts + value.aside + value.lane_waiters
  if in_use == 0 and not value.has_line and not value.has_own_pause then
    call('DEL', value.hash, keys.of('costs', digest), keys.of('lane_queues', digest))
    call('ZREM', keys.VALUES, digest)
  elseif value.is_changed or value.is_due or not value.label then
    call('PEXPIRE', value.hash, int_string(keys.TTL + request.per))
    check_later(keys.VALUES, digest)
  end
end

local function due_in(set)
  return call('ZRANGEBYSCORE', set, '-inf', int_string(time), 'LIMIT', 0, MAX_BATCH / 2)
end

local function check_what_is_due()
  for _, permit in ipairs(due_in(keys.CHECKS)) do
    local digest, queue, attempt = keys.split(permit)
    local value = value_of(digest)
    append(to_check, permit)
    if attempt ~= '' then
      call('ZADD', keys.CHECKS, next_check, permit)
      call('PEXPIRE', keys.of('held', digest), keys.PERMITS_TTL)
    else
      load_lines(value)
      call('ZREM', keys.CHECKS, permit)
      mark_late(value, permit)
      require('limits/lines').pass_over(value, queue)
    end
  end
  for _, invitation in ipairs(due_in(keys.ASIDE)) do
    local digest, queue, _, id = keys.split(invitation)
    append(to_check, digest .. '\n' .. queue .. '\n?\n' .. id)
    check_later(keys.ASIDE, invitation)
  end
  for _, set in ipairs({ keys.TIMERS, keys.VALUES }) do
    for _, digest in ipairs(due_in(set)) do value_of(digest).is_due = true end
  end
  call('ZREMRANGEBYSCORE', keys.PAUSES, '-inf', int_string(now))
end

local function find_soonest()
  for _, set in ipairs({ keys.CHECKS, keys.TIMERS, keys.VALUES, keys.ASIDE }) do
    call('PEXPIRE', set, set == keys.CHECKS and keys.PERMITS_TTL or keys.TTL)
    soonest = math.min(soonest, tonumber(call('ZRANGE', set, 0, 0, 'WITHSCORES')[2]) or soonest)
  end
end

ignore_maxmemory()
return receipt.once(function()
  for digest, length in pairs(request.pauses) do
    call('ZADD', keys.PAUSES, 'GT', int_string(now + length), digest)
    values.note_pause()
  end
  release(request.release)
  for _, permit in ipairs(request.gone) do drop(permit) end
  for _, row in ipairs(request.give_back) do give_back(unpack(row, 1, 5)) end
  for _, permit in ipairs(request.decline) do decline(permit) end
  for index = 1, #request.acquire do acquire(index) end
  if request.checks then check_what_is_due() end
  for _, value in ipairs(in_order) do value.waiting_cost = serve(value) end
  -- First, so that a call that fails leaves no permit that is never checked.
  if #new_checks > 0 then keys.write_permits('ZADD', keys.CHECKS, unpack(new_checks)) end
  for _, value in ipairs(in_order) do save(value) end
  check_lanes_of_gone_tasks()
  if request.checks then find_soonest() end
  keys.save_clock(request.rate or #new_checks > 0 or call('EXISTS', keys.CHECKS, keys.VALUES) > 0)
  return { places, to_check, math.max(0, math.ceil(soonest - time)), stamp, overtaken, paused }
end)
