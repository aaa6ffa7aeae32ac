-- One value of a limit: the numbers that apply to it, and how much of them is in use.
-- A limit without by= has one value, whose digest is empty. request has the limit's concurrent, rate and per.

local keys = require('limits/keys')

local time_text, window_start = int_string(keys.time_us), int_string(keys.time_us - request.per * 1000)
local has_settings = call('EXISTS', keys.OVERRIDES, keys.PAUSES) > 0

local function note_pause()
  has_settings = true
end

-- Writes fields of the value's hash.
local function set(value, ...)
  call('HSET', value.hash, ...)
  value.is_changed = true
end

local function count(value, field, change)
  value[field] = value[field] + change
  set(value, field, int_string(value[field]))
end

-- The first that is set: the value's override, its number in by_value=, the limit's override, the limit's own.
local function choose_numbers(value)
  local digest, override = value.digest, {}
  if has_settings then
    override = call('HMGET', keys.OVERRIDES, 'concurrent:' .. digest, 'concurrent:*', 'rate:' .. digest, 'rate:*')
    local own, all = unpack(call('ZMSCORE', keys.PAUSES, digest, keys.ALL))
    local ends = math.max(tonumber(own) or 0, tonumber(all) or 0)
    value.paused_until = ends > now and ends
    value.has_own_pause = (tonumber(own) or 0) > now
  end
  value.concurrent = request.concurrent
    and tonumber(override[1] or value.own_concurrent or override[2] or request.concurrent)
  value.rate = request.rate and tonumber(override[3] or value.own_rate or override[4] or request.rate)
  value.highest_cost = value.rate and math.max(value.rate, value.own_rate or request.rate)
end

-- Every start counts as 1 in `starts`. One of another cost is also in `costs`, as "start:cost", and the field
-- `extra_cost` sums what those add.
local function extra_of(entry)
  return string.match(entry, '%d+$') - 1
end

local function cost_of(value, reservation)
  return value.has_costs and tonumber(call('HGET', value.hash, 'cost:' .. reservation)) or 1
end

local function load(digest)
  local hash = keys.of('value', digest)
  local row = call('HMGET', hash, 'label', 'concurrent', 'rate', 'has_costs', 'extra_cost', 'lane_waiters', 'aside')
  local value = {
    digest = digest, hash = hash, label = row[1], own_concurrent = tonumber(row[2]), own_rate = tonumber(row[3]),
    has_costs = row[4], extra_cost = tonumber(row[5]) or 0, lane_waiters = tonumber(row[6]) or 0,
    aside = tonumber(row[7]) or 0, starts = 0,
    running = call('SCARD', keys.of('held', digest)), reserved = call('SCARD', keys.of('invited', digest)),
  }
  choose_numbers(value)
  if value.rate then value.starts = call('ZCOUNT', keys.of('starts', digest), '(' .. window_start, '+inf') end
  return value
end

local function expired_costs(value)
  if not value.has_costs then return {}, 0 end
  local entries = call('ZRANGEBYSCORE', keys.of('costs', value.digest), '-inf', window_start, 'LIMIT', 0, MAX_BATCH)
  local extra = 0
  for _, entry in ipairs(entries) do extra = extra + extra_of(entry) end
  return entries, extra
end

-- Drops the costs that have left the period, and adds up the reservations' costs.
local function update_costs(value)
  value.reserved_cost = value.reserved
  if not value.has_costs then return end
  local entries, extra = expired_costs(value)
  if #entries > 0 then
    call('ZREM', keys.of('costs', value.digest), unpack(entries))
    count(value, 'extra_cost', -extra)
  end
  value.has_expired_costs = #entries == MAX_BATCH
  for _, reservation in ipairs(call('SMEMBERS', keys.of('invited', value.digest))) do
    value.reserved_cost = value.reserved_cost + cost_of(value, reservation) - 1
  end
end

-- Stores the value's label and its numbers from by_value=, for later calls that bring none of its tasks.
local function declare(value, label, concurrent, rate)
  if label == value.label and concurrent == value.own_concurrent and rate == value.own_rate then return end
  set(value, 'label', label, 'concurrent', concurrent or '', 'rate', rate or '')
  value.label, value.own_concurrent, value.own_rate = label, concurrent, rate
  choose_numbers(value)
end

local function mark_has_costs(value)
  if not value.has_costs then set(value, 'has_costs', '1') end
  value.has_costs = true
end

-- A cost above a rate that an operator has lowered takes a whole period.
local function rate_allows(value, cost)
  return not value.rate
    or value.starts + value.extra_cost + value.reserved_cost + math.min(cost, value.rate) <= value.rate
end

-- `kept` is how many permits are kept for other tasks.
local function has_room(value, cost, kept)
  return not value.paused_until
    and (not value.concurrent or value.running + kept < value.concurrent)
    and rate_allows(value, cost)
end

local function add_cost(value, start, started, cost)
  if cost == 1 then return end
  mark_has_costs(value)
  local costs = keys.of('costs', value.digest)
  if call('ZADD', costs, started, start .. ':' .. int_string(cost)) == 1 then count(value, 'extra_cost', cost - 1) end
  call('PEXPIRE', costs, int_string(keys.TTL + request.per))
end

-- Returns whether the start had that cost.
local function remove_cost(value, start, cost)
  if call('ZREM', keys.of('costs', value.digest), start .. ':' .. int_string(cost)) == 0 then return false end
  count(value, 'extra_cost', 1 - cost)
  return true
end

local function add_start(value, start, cost)
  value.starts = value.starts + 1
  value.new_starts = value.new_starts or {}
  append(value.new_starts, time_text)
  append(value.new_starts, start)
  add_cost(value, start, time_text, cost)
end

local function save_starts(value)
  if not value.new_starts then return end
  local starts = keys.of('starts', value.digest)
  call('ZREMRANGEBYSCORE', starts, '-inf', window_start)
  call('ZADD', starts, unpack(value.new_starts))
  call('PEXPIRE', starts, int_string(request.per + 1000))
end

-- For a task that was granted a start and did not use it.
local function refund_start(value, start, cost)
  local starts = keys.of('starts', value.digest)
  if (tonumber(call('ZSCORE', starts, start)) or 0) > tonumber(window_start) then value.starts = value.starts - 1 end
  call('ZREM', starts, start)
  if cost ~= 1 then remove_cost(value, start, cost) end
end

-- A handler has reported that the start which was charged `charged` really cost `cost`.
local function correct_cost(value, start, charged, cost)
  local started = call('ZSCORE', keys.of('starts', value.digest), start)
  if (tonumber(started) or 0) <= tonumber(window_start) then
    -- Its period is over, so only an overrun is left to charge.
    if cost > charged then add_start(value, start .. '+' .. int_string(cost), cost - charged) end
  elseif charged == 1 or remove_cost(value, start, charged) then
    add_cost(value, start, started, cost)
  end
end

-- When the pause ends or the oldest start leaves the period, on the limit's clock. False if waiting frees nothing.
local function next_room(value, cost)
  if value.paused_until then return value.paused_until < math.huge and keys.time + value.paused_until - now end
  if rate_allows(value, cost) then return false end
  if value.has_expired_costs then return keys.time end
  local starts = keys.of('starts', value.digest)
  local oldest = call('ZRANGEBYSCORE', starts, '(' .. window_start, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
  return oldest and oldest / 1000 + request.per
end

return {
  load = load,
  note_pause = note_pause,
  set = set,
  count = count,
  declare = declare,
  cost_of = cost_of,
  expired_costs = expired_costs,
  update_costs = update_costs,
  mark_has_costs = mark_has_costs,
  rate_allows = rate_allows,
  has_room = has_room,
  add_start = add_start,
  save_starts = save_starts,
  refund_start = refund_start,
  correct_cost = correct_cost,
  next_room = next_room,
}
