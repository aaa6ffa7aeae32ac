-- Pending tasks: every way in, and removal by id. pending_head.lua takes them in order.
-- Most are in a list, which ids enter on the left and leave on the right.
-- Those with a fair key, a priority or tags wait for their turn instead: see fairness/turns.lua.
-- The inspector's searches, which no worker or client should pay for, are in pending_search.lua.

local KEY = Q .. 'pending'
local arrivals, fronts, goes_ahead, now_ns, turns

local function flush_fronts()
  local reversed = {}
  for index = #fronts, 1, -1 do reversed[#reversed + 1] = fronts[index] end
  if call('RPUSH', KEY, unpack(reversed)) == #reversed then require('lifecycle/pending_head').announce() end
  fronts = nil
end

local function flush()
  if fronts then flush_fronts() end
  if not arrivals then return end
  if call('LPUSH', KEY, unpack(arrivals)) == #arrivals then require('lifecycle/pending_head').announce() end
  arrivals = nil
end

-- For a task that is known to have no `order`. `...` are further fields for its hash.
local function add_to_list(id, ...)
  if arrivals then
    arrivals[#arrivals + 1] = id
  else
    arrivals, now_ns = { id }, now_ns or string.format('%d000', now_us)
    on_commit(flush)
  end
  call('HSET', TASK .. id, 'state', 'pending', 'pending_since', now_ns, ...)
end

-- `place` is 'back', 'first' or 'ahead'.
local function add_to_turns(id, order, place, ...)
  now_ns = now_ns or string.format('%d000', now_us)
  if arrivals then
    flush()
    -- With no fair key it merges with the list by this time, which must be later than that of the tasks before it.
    now_ns = string.format('%d%03d', now_us, math.min(string.sub(now_ns, -3) + 1, 999))
  end
  turns = turns or require('fairness/turns')
  if place == 'ahead' then turns.add_ahead(id, order) else turns.add(id, order, place == 'first') end
  call('HSET', TASK .. id, 'state', 'scheduled', 'pending_since', now_ns, ...)
end

-- Puts a task at the front. Unlike those of add_first(), the tasks of one call keep their order.
local function add_ahead(id, order, ...)
  if order then return add_to_turns(id, order, 'ahead', ...) end
  if fronts then
    fronts[#fronts + 1] = id
  else
    fronts, now_ns = { id }, now_ns or string.format('%d000', now_us)
    on_commit(flush)
  end
  call('HSET', TASK .. id, 'state', 'pending', 'pending_since', now_ns, 'returned', now_ns, ...)
end

-- While this is set, add() puts tasks ahead.
local function set_ahead(ahead)
  goes_ahead = ahead
end

-- Makes a task pending, at the back. `...` are further fields for its hash. For a new task they start with
-- `order` if it has one, and otherwise with `msg`.
local function add(id, ...)
  local field, value = ...
  if field == 'msg' and not goes_ahead then return add_to_list(id, ...) end
  local order = field == 'order' and value or call('HGET', TASK .. id, 'order')
  if goes_ahead then return add_ahead(id, order, ...) end
  if order then add_to_turns(id, order, 'back', ...) else add_to_list(id, ...) end
end

-- Makes a task pending, as the first of those with its fair key and priority.
local function add_first(id)
  local order = call('HGET', TASK .. id, 'order')
  if order then return add_to_turns(id, order, 'first') end
  flush()
  local since = string.format('%d000', now_us)
  call('HSET', TASK .. id, 'state', 'pending', 'pending_since', since, 'returned', since)
  if call('RPUSH', KEY, id) == 1 then require('lifecycle/pending_head').announce() end
end

local function flush_all()
  flush()
  if turns then turns.flush() end
end

-- Returns whether the id was there. This takes time in proportion to its distance from the front, or the back.
local function remove_from_list(id, from_back)
  flush()
  return call('LREM', KEY, from_back and 1 or -1, id) == 1
end

local function remove(id)
  return require('fairness/turns').remove(id) or remove_from_list(id)
end

return {
  KEY = KEY,
  flush = flush_all,
  add = add,
  add_to_list = add_to_list,
  add_to_turns = add_to_turns,
  add_first = add_first,
  add_ahead = add_ahead,
  set_ahead = set_ahead,
  remove = remove,
  remove_from_list = remove_from_list,
}
