-- Grants and releases one limit's permits. Its keys have a slot of their own, so it knows tasks only by name:
-- the caller takes the permits that this returns to wake.lua, and releases those whose tasks are gone.
-- The request and the reply are PermitRequest and PermitReply in store.py.
--
-- A task that is refused joins the value's line (lines.lua). In its turn it gets a reservation, is woken, asks again
-- and is granted. "Room" is a free permit, and enough of the rate. Two kinds of task go first when they next ask:
--   late: it did not ask within RESERVED_FOR, and lost its reservation.
--   aside: it was granted here, and released the permit to wait for another of its limits.

local keys = require('limits/keys')
local receipt = require('runtime/receipt')
local values = require('limits/values')

local CHECK_EVERY, RESERVED_FOR = 2500, 5000
-- For each waiter that turns out to be gone, this many more of its lane are checked.
local LOOK_AHEAD = 16
local PLAIN = { lane = '', priority = 0, cost = 1 }

local time, stamp = keys.time, int_string(keys.time_us)
local next_check = int_string(time + CHECK_EVERY)
local places, to_check, overtaken, paused = {}, {}, {}, {}
local loaded, in_order, joining, gone, new_checks = {}, {}, {}, {}, {}
local reservations_left, soonest = MAX_BATCH, time + CHECK_EVERY

local has_waiters = call('EXISTS', keys.WAITERS) == 1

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
  -- If no task is in line, reserved, late or aside, a grant needs only the counts.
  value.is_contended = value.reserved + value.aside + value.lane_waiters > 0 or call('EXISTS', turns, late) > 0
  if value.is_contended then require('limits/lines').load(value) end
  return value
end

local function load_lines(value)
  if not value.is_contended then require('limits/lines').load(value) end
  value.is_contended = true
end

local function forget_cost(value, reservation)
  if value.has_costs then call('HDEL', value.hash, 'cost:' .. reservation) end
end

local function note_cost(value, reservation, cost)
  if cost == 1 then return forget_cost(value, reservation) end
  values.mark_has_costs(value)
  values.set(value, 'cost:' .. reservation, int_string(cost))
end

-- WAITERS says where each task waits, as "digest\nlane\npriority". The priority is 'turn' for one that has had its
-- turn, and 'aside' for one that is aside.
local function index_waiter(value, queue, id, lane, priority)
  has_waiters = true
  call('HSET', keys.WAITERS, queue .. '\n' .. id, value.digest .. '\n' .. lane .. '\n' .. priority)
end

local function find_waiter(queue, id)
  return string.match(has_waiters and call('HGET', keys.WAITERS, queue .. '\n' .. id) or '', '^(.*)\n(.*)\n(.*)$')
end

local function unindex_waiter(permit)
  local digest, queue, _, id = keys.split(permit)
  if find_waiter(queue, id) == digest then call('HDEL', keys.WAITERS, queue .. '\n' .. id) end
end

local function reserve(value, reservation, cost)
  if keys.write('SADD', keys.of('invited', value.digest), reservation) == 0 then return end
  value.reserved, value.reserved_cost = value.reserved + 1, value.reserved_cost + cost
end

-- Returns whether there was such a reservation.
local function unreserve(value, reservation)
  if value.reserved == 0 or call('SREM', keys.of('invited', value.digest), reservation) == 0 then return false end
  call('ZREM', keys.CHECKS, reservation)
  value.reserved, value.reserved_cost = value.reserved - 1, value.reserved_cost - values.cost_of(value, reservation)
  return true
end

-- The task loses its reservation, but goes first when it next asks.
local function mark_late(value, reservation)
  unreserve(value, reservation)
  forget_cost(value, reservation)
  unindex_waiter(reservation)
  keys.write('SADD', keys.of('late', value.digest), reservation)
end

-- Schedules a member's next check. The larger the set, the less often each is checked.
local function check_later(set, member)
  keys.write('ZADD', set, int_string(time + math.max(CHECK_EVERY, call('ZCARD', set))), member)
end

-- Returns whether the task was aside.
local function end_aside(value, queue, reservation)
  local lane = value.aside > 0 and call('HGET', value.hash, 'aside:' .. reservation)
  if not lane then return false end
  call('HDEL', value.hash, 'aside:' .. reservation)
  call('ZREM', keys.ASIDE, reservation)
  values.count(value, 'aside', -1)
  require('limits/lines').unblock(value, queue, lane)
  return true
end

-- A task returns a permit that it cannot use yet, and keeps its turn. With `lane`, it waits for a later limit.
local function give_back(permit, start, cost, lane, keeps_room)
  local digest, queue, _, id = keys.split(permit)
  local value, reservation = value_of(digest), keys.reservation(digest, queue, id)
  load_lines(value)
  if value.rate then values.refund_start(value, start, cost) end
  if not lane then return mark_late(value, reservation) end
  end_aside(value, queue, reservation)
  values.set(value, 'aside:' .. reservation, lane)
  values.count(value, 'aside', 1)
  require('limits/lines').block(value, queue, lane)
  index_waiter(value, queue, id, lane, 'aside')
  check_later(keys.ASIDE, reservation)
  if keeps_room then
    note_cost(value, reservation, cost)
    reserve(value, reservation, cost)
  end
end

-- Forgets a task at one value: its place in `lane`, its reservation and its turn.
local function remove_waiter(value, queue, lane, id)
  local reservation = keys.reservation(value.digest, queue, id)
  load_lines(value)
  if lane then require('limits/lines').remove(value, queue, lane, id) end
  unreserve(value, reservation)
  end_aside(value, queue, reservation)
  unindex_waiter(reservation)
  call('ZREM', keys.ASIDE, reservation)
  call('SREM', keys.of('late', value.digest), reservation)
  call('HDEL', value.hash, 'cost:' .. reservation, 'overtaken:' .. reservation)
end

-- A waiting task's arguments can be replaced. It then leaves the old value, or with `task`, its old lane or priority.
local function leave_outdated_place(permit, task)
  local digest, queue, _, id = keys.split(permit)
  local old_digest, lane, priority = find_waiter(queue, id)
  if old_digest and old_digest ~= digest then
    remove_waiter(value_of(old_digest), queue, lane, id)
  elseif task and tonumber(priority) and (lane ~= task.lane or tonumber(priority) ~= task.priority) then
    require('limits/lines').remove(value_of(digest), queue, lane, id)
  end
end

-- The task waits for an earlier limit, so it cannot use a reservation at this one.
local function cancel(permit)
  leave_outdated_place(permit)
  local digest, queue, _, id = keys.split(permit)
  local value, reservation = value_of(digest), keys.reservation(digest, queue, id)
  local was_reserved = unreserve(value, reservation)
  if end_aside(value, queue, reservation) or was_reserved then mark_late(value, reservation) end
end

-- The caller has found that a waiter, or a task with a reservation, no longer waits.
local function drop(permit)
  local digest, queue, attempt, id = keys.split(permit)
  local value, lane = value_of(digest), attempt ~= '' and string.sub(attempt, 2)
  remove_waiter(value, queue, lane, id)
  local name = digest .. '\n' .. queue .. '\n' .. attempt
  gone[name] = gone[name] or { value = value, queue = queue, lane = lane, count = 0 }
  gone[name].count = gone[name].count + 1
end

-- Tasks are cancelled in bulk. Waking them one by one would take two round trips for each.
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
  places[index] = constants.GRANTED
  if has_waiters and value.is_contended then unindex_waiter(request.acquire[index]) end
  if value.rate then values.add_start(value, stamp .. ':' .. index, cost) end
  if not value.concurrent then return end
  value.running, value.new_permits = value.running + 1, value.new_permits or {}
  append(value.new_permits, request.acquire[index])
  append(new_checks, next_check)
  append(new_checks, request.acquire[index])
end

local function may_wait_locally(value, index, level, cost)
  return (request.local_wait[index] or 0) >= level and not value.paused_until and values.rate_allows(value, cost)
end

local function wait_locally(value, index)
  places[index], value.local_waiters = constants.WAIT_LOCALLY, value.local_waiters or {}
  append(value.local_waiters, index)
end

local function join_line(value, index, had_turn)
  local digest, queue, _, id = keys.split(request.acquire[index])
  local reservation, task = keys.reservation(digest, queue, id), request.tasks[index] or PLAIN
  local place, lane = require('limits/lines').join(value, queue, id, task.lane, task.priority, had_turn)
  note_cost(value, reservation, task.cost)
  index_waiter(value, queue, id, lane, (had_turn or lane ~= task.lane) and 'turn' or task.priority)
  places[index], joining[reservation] = place, index
end

local function acquire_contended(value, index, task)
  local digest, queue, _, id = keys.split(request.acquire[index])
  local reservation, cost = keys.reservation(digest, queue, id), task.cost
  if value.concurrent and value.running >= value.concurrent and value.reserved > 0
    and may_wait_locally(value, index, constants.LOCAL_WAIT_IF_RESERVED, 0)
    and call('SISMEMBER', keys.of('invited', digest), reservation) == 1 then
    places[index] = constants.WAIT_LOCALLY_RESERVED
    return
  end
  local was_reserved = unreserve(value, reservation)
  local was_aside = end_aside(value, queue, reservation)
  local had_turn = was_reserved or call('SREM', keys.of('late', digest), reservation) == 1 or was_aside
  if had_turn then require('limits/lines').stop_passing_over(value, queue) end
  local is_first = not value.has_line and not require('limits/lines').is_blocked(value, queue, task.lane)
  if (had_turn or is_first) and values.has_room(value, cost, was_reserved and 0 or value.reserved) then
    forget_cost(value, reservation)
    local was_overtaken = task.lane ~= '' and call('HDEL', value.hash, 'overtaken:' .. reservation) == 1
    if was_overtaken or (was_aside and was_reserved) then append(overtaken, index) end
    return grant(value, index, cost)
  end
  if is_first and not had_turn and value.reserved == 0
    and may_wait_locally(value, index, constants.LOCAL_WAIT_IF_FIRST, cost) then
    return wait_locally(value, index)
  end
  if was_aside then values.set(value, 'overtaken:' .. reservation, '1') end
  -- Tasks that this call has told to wait in their worker came first, so they join the line first.
  for _, earlier in ipairs(value.local_waiters or {}) do join_line(value, earlier, false) end
  value.local_waiters = nil
  join_line(value, index, had_turn)
end

local function acquire(index)
  local value, task = value_of(string.match(request.acquire[index], '^[^\n]*')), request.tasks[index] or PLAIN
  if value.rate and task.cost > value.highest_cost then
    places[index] = constants.TOO_COSTLY
  elseif not value.is_contended and values.has_room(value, task.cost, 0) then
    grant(value, index, task.cost)
  elseif not value.is_contended and may_wait_locally(value, index, constants.LOCAL_WAIT_IF_FIRST, task.cost) then
    wait_locally(value, index)
  else
    load_lines(value)
    acquire_contended(value, index, task)
  end
end

-- How many reservations may exceed `concurrent`. Quick tasks are woken early and in batches, and wait in a worker,
-- since waking costs a call. With fair keys it is 0, so that a new key has the very next turn.
local function how_far_ahead(value)
  if not (request.reserves_ahead and value.concurrent) or value.lane_waiters > 0 then return 0 end
  local most = math.min(8 * (value.concurrent - 1), MAX_BATCH)
  return value.reserved <= most / 2 and most or 0
end

-- Gives reservations to waiters, strictly in order, so that cheap tasks never overtake a costly one.
-- Returns the cost of the waiter that it stopped at, if any.
local function serve(value)
  local ahead = how_far_ahead(value)
  while value.has_line do
    local queue, lane, id, has_lanes = require('limits/lines').first(value)
    if not queue then return end
    local reservation = keys.reservation(value.digest, queue, id)
    local cost, index = values.cost_of(value, reservation), joining[reservation]
    if not values.has_room(value, cost, value.reserved - (index and 0 or ahead)) then return cost end
    -- Each call adds up the costs of all reservations.
    if value.has_costs and value.reserved >= MAX_BATCH then return cost end
    if reservations_left == 0 then
      value.is_unfinished = true
      return cost
    end
    reservations_left = reservations_left - 1
    require('limits/lines').take(value, queue, lane, id, has_lanes)
    if index then
      joining[reservation] = nil
      forget_cost(value, reservation)
      if call('HDEL', value.hash, 'overtaken:' .. reservation) == 1 then append(overtaken, index) end
      grant(value, index, cost)
    else
      reserve(value, reservation, cost)
      append(new_checks, int_string(time + RESERVED_FOR))
      append(new_checks, reservation)
      append(to_check, reservation)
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
  local in_use = value.running + value.reserved + value.starts + value.aside + value.lane_waiters
  if in_use == 0 and not value.has_line and not value.has_own_pause then
    call('DEL', value.hash, keys.of('costs', digest))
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
  for _, reservation in ipairs(due_in(keys.ASIDE)) do
    local digest, queue, _, id = keys.split(reservation)
    append(to_check, digest .. '\n' .. queue .. '\n?\n' .. id)
    check_later(keys.ASIDE, reservation)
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
  for _, permit in ipairs(request.cancel) do cancel(permit) end
  for _, row in ipairs(request.costs) do values.correct_cost(value_of(row[1]), unpack(row, 2, 4)) end
  for index = 1, has_waiters and #request.acquire or 0 do
    leave_outdated_place(request.acquire[index], request.tasks[index] or PLAIN)
  end
  for index = 1, #request.acquire do acquire(index) end
  if request.checks then check_what_is_due() end
  for _, value in ipairs(in_order) do value.waiting_cost = serve(value) end
  -- First, so that a call that fails leaves no permit that is never checked.
  if #new_checks > 0 then keys.write_permits('ZADD', keys.CHECKS, unpack(new_checks)) end
  for _, value in ipairs(in_order) do save(value) end
  check_lanes_of_gone_tasks()
  if has_waiters then call('PEXPIRE', keys.WAITERS, keys.TTL) end
  if request.checks then find_soonest() end
  keys.save_clock(request.rate or #new_checks > 0 or call('EXISTS', keys.CHECKS, keys.VALUES) > 0)
  return { places, to_check, math.max(0, math.ceil(soonest - time)), stamp, overtaken, paused }
end)
