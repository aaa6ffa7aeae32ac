-- The order of a value's waiters. Queues take turns, a queue's lanes take turns, and a lane is in order of
-- priority and then of arrival. A lane has the tasks with one fair key that need the same further limits.
--
-- The lane '' has the tasks with neither, and at its front those that have had their turn. While it is the only
-- lane, no turns among lanes are kept, which makes the usual case quick.

local keys = require('limits/keys')
local values = require('limits/values')

-- Scores in a lane. With priority 0 the score is a ticket: the time of arrival in microseconds.
-- Each other priority has a range of BAND scores, below the tickets if it is higher and above them if it is lower.
local BAND, LOW_PRIORITIES, FRONT = 1e13, 6e15, -6e15
local LATE_QUEUE_DELAY_US = 60e6

local function line_key(value, queue, lane)
  if lane == '' then return keys.of('line', value.digest .. ':' .. queue) end
  return keys.of('lane', value.digest .. ':' .. lane .. ':' .. queue)
end

local function lanes_key(value, queue)
  return keys.of('lanes', value.digest .. ':' .. queue)
end

local function ticket()
  return int_string(keys.next_ticket())
end

local function load(value)
  value.turns = keys.of('turns', value.digest)
  value.has_line = call('EXISTS', value.turns) == 1
  -- Its lanes have expired.
  if value.lane_waiters > 0 and not value.has_line and value.aside == 0 then
    values.count(value, 'lane_waiters', -value.lane_waiters)
  end
end

local function give_turns(value, queue, lane)
  value.has_line = true
  keys.write('ZADD', value.turns, 'NX', ticket(), queue)
  if lane ~= '' then keys.write('ZADD', lanes_key(value, queue), 'NX', ticket(), lane) end
end

local function blocked_field(queue, lane)
  return 'blocked:' .. lane .. ':' .. queue
end

-- A lane takes no turns while one of its tasks waits for a later limit, because its other tasks need that limit too.
local function is_blocked(value, queue, lane)
  return value.aside > 0 and call('HEXISTS', value.hash, blocked_field(queue, lane)) == 1
end

local function block(value, queue, lane)
  call('HINCRBY', value.hash, blocked_field(queue, lane), 1)
  call('ZREM', lanes_key(value, queue), lane)
end

local function unblock(value, queue, lane)
  if call('HINCRBY', value.hash, blocked_field(queue, lane), -1) > 0 then return end
  call('HDEL', value.hash, blocked_field(queue, lane))
  if call('EXISTS', line_key(value, queue, lane)) == 1 then give_turns(value, queue, lane) end
end

local function score_for(line, priority)
  if priority == 0 then return ticket() end
  local band = priority > 0 and (100 - priority) * BAND or LOW_PRIORITIES - priority * BAND
  local highest = int_string(band + BAND - 1)
  local last = call('ZREVRANGEBYSCORE', line, highest, int_string(band), 'WITHSCORES', 'LIMIT', 0, 1)
  return int_string((last[2] or band) + 1)
end

-- Returns the task's position and its lane. A task that is there already keeps its place.
-- One that has had its turn goes before all of its queue's lanes.
local function join(value, queue, id, lane, priority, had_turn)
  if had_turn or (lane ~= '' and call('ZSCORE', line_key(value, queue, ''), id)) then lane = '' end
  local line = line_key(value, queue, lane)
  local score = had_turn and int_string(FRONT + keys.next_ticket()) or score_for(line, priority)
  if keys.write('ZADD', line, 'NX', score, id) == 1 and lane ~= '' then values.count(value, 'lane_waiters', 1) end
  if not is_blocked(value, queue, lane) then give_turns(value, queue, lane) end
  return call('ZRANK', line, id) + 1, lane
end

local function remove(value, queue, lane, id)
  if call('ZREM', line_key(value, queue, lane), id) == 1 and lane ~= '' then values.count(value, 'lane_waiters', -1) end
end

-- Returns the lane and id of the queue's next waiter, and whether other lanes are in use.
local function first_of(value, queue)
  local id, score = unpack(call('ZRANGE', line_key(value, queue, ''), 0, 0, 'WITHSCORES'))
  if value.lane_waiters == 0 or (id and tonumber(score) < 0) then return '', id end
  local lanes = lanes_key(value, queue)
  if id then keys.write('ZADD', lanes, 'NX', ticket(), '') end
  while true do
    local lane = call('ZRANGE', lanes, 0, 0)[1]
    if not lane then return '' end
    id = call('ZRANGE', line_key(value, queue, lane), 0, 0)[1]
    if id then return lane, id, true end
    call('ZREM', lanes, lane)
  end
end

-- Returns the queue, lane and id of the waiter whose turn it is, or nothing.
local function first(value)
  while value.has_line do
    local queue, next_queue = unpack(call('ZRANGE', value.turns, 0, 1))
    value.has_one_queue = not next_queue
    if queue then
      local lane, id, has_lanes = first_of(value, queue)
      if id then return queue, lane, id, has_lanes end
      call('ZREM', value.turns, queue)
      call('DEL', lanes_key(value, queue))
    end
    value.has_line = queue ~= nil
  end
end

-- Moves a member behind the others, whose tickets may be ahead of this call's.
local function move_last(set, member)
  local last = call('ZRANGE', set, -1, -1, 'WITHSCORES')[2]
  local score = keys.next_ticket()
  if last and last - score < LATE_QUEUE_DELAY_US / 1000 then score = math.max(score, last + 1) end
  call('ZADD', set, 'XX', 'GT', int_string(score), member)
end

-- Takes out the waiter that first() gave, and ends its turn.
local function take(value, queue, lane, id, has_lanes)
  remove(value, queue, lane, id)
  if not value.has_one_queue then move_last(value.turns, queue) end
  if has_lanes then move_last(lanes_key(value, queue), lane) end
end

-- The queue is paused, or its workers are busy or gone. The others go first until one of its tasks comes.
local function pass_over(value, queue)
  call('ZADD', value.turns, 'XX', int_string(keys.time_us + LATE_QUEUE_DELAY_US), queue)
end

local function stop_passing_over(value, queue)
  if not value.has_line then return end
  local score = tonumber(call('ZSCORE', value.turns, queue))
  if score and score - keys.time_us > LATE_QUEUE_DELAY_US / 1000 then
    call('ZADD', value.turns, ticket(), queue)
  end
end

local function first_ids(value, queue, lane, count)
  return call('ZRANGE', line_key(value, queue, lane), 0, count - 1)
end

-- Up to `count` waiters as {queue, id}: the first of each lane that takes turns, then the second, and so on.
local function list(value, count)
  local lanes, found = {}, {}
  for _, queue in ipairs(call('ZRANGE', keys.of('turns', value.digest), 0, count - 1)) do
    append(lanes, { queue, first_ids(value, queue, '', count) })
    for _, lane in ipairs(#lanes < count and call('ZRANGE', lanes_key(value, queue), 0, count - 1) or {}) do
      if lane ~= '' then append(lanes, { queue, first_ids(value, queue, lane, count) }) end
    end
  end
  for rank = 1, count do
    for _, lane in ipairs(lanes) do
      if lane[2][rank] and #found < count then append(found, { lane[1], lane[2][rank] }) end
    end
  end
  return found
end

local function length(value)
  local total = value.lane_waiters
  for _, queue in ipairs(call('ZRANGE', keys.of('turns', value.digest), 0, -1)) do
    total = total + call('ZCARD', line_key(value, queue, ''))
  end
  return total
end

return {
  load = load,
  is_blocked = is_blocked,
  block = block,
  unblock = unblock,
  join = join,
  remove = remove,
  first_of = first_of,
  first = first,
  take = take,
  pass_over = pass_over,
  stop_passing_over = stop_passing_over,
  first_ids = first_ids,
  list = list,
  length = length,
}
