-- Visits every task of a state, one batch per call. request: {state, group, parked (only those that wait for a key),
-- unparked (only the others), due_within (so many seconds), filter, unindexed, hold (see fairness/holds.lua)}.
-- ARGV[2] is the last cursor. With a tag in the filter it goes through that tag's tasks instead, unless `unindexed`,
-- and the state may be left out. With a fair key it leaves out the tasks that wait for the turn of another.
--
-- Tasks come and go between batches, so the cursor holds no bare position: `anchor` is the last task that was
-- passed over. `last` is where the state ended at the start, and `left` stops it if producers keep adding tasks.

local budget = require('inspect/budget')
local lists = require('inspect/lists')
local pending_search = require('lifecycle/pending_search')
local place = require('lifecycle/place')
local states = require('inspect/states')
local try = require('inspect/try')

local state, group, filter = request.state, request.group, request.filter or {}
local tag, fair_key, unread = not request.unindexed and filter.tag, filter.fair_key, 0

local function offset_in_list(cursor)
  local anchor, offset = cursor.anchor, cursor.offset
  if not anchor then return 0 end
  for _, reach in ipairs({ 1, lists.NEAR, 10 * lists.NEAR }) do
    local start = math.max(0, offset - reach)
    for index, id in ipairs(lists.range(states.key_of(state), start, reach + math.floor(reach / 10))) do
      if id == anchor then return start + index end
    end
    if try('HGET', TASK .. anchor, 'state') ~= state then break end
  end
  cursor.anchor = nil
  return 0
end

local function walk_list(cursor, visit)
  local key = states.key_of(state)
  local count = lists.length(key)
  cursor.last_id = cursor.last_id or call('LINDEX', key, 0)
  local offset, positions, ended = offset_in_list(cursor), {}, false
  local depth = math.min(offset, count - offset)
  local ids = lists.range(key, offset, MAX_BATCH)
  cursor.offset = offset
  for position, id in ipairs(ids) do
    if budget.is_spent() or ended then break end
    local function mark()
      append(positions, position)
      budget.spend(depth / 500000)
    end
    if visit(id, mark) then cursor.anchor, cursor.offset = id, cursor.offset + 1 end
    ended = id == cursor.last_id
  end
  pending_search.remove_at(offset, positions, depth)
  return ended or #ids == 0
end

-- Goes through the `count` tasks from position `first` of the sorted set of the state `stored_as`.
local function walk_set(cursor, visit, stored_as, first, count)
  local set, parked_score = states.by_score(stored_as, group), tonumber(place.PARKED_SCORE)
  cursor.last = cursor.last or (request.due_within and now_s + request.due_within + 1)
    or select(2, set.range(first + count - 1, 1))[1]
  cursor.score = cursor.score or (request.parked and parked_score or -math.huge)
  local anchored = cursor.anchor and set.score_of(cursor.anchor) == cursor.score
  local start = anchored and set.position_of(cursor.anchor) + 1 or set.count_before(cursor.score)
  start = math.max(start, first)
  local ids, scores = set.range(start, MAX_BATCH)
  for index, id in ipairs(ids) do
    local score = scores[index]
    if score > cursor.last or (request.unparked and score >= parked_score) then return true end
    if budget.is_spent() then return false end
    cursor.score = score
    if visit(id) then cursor.anchor = id end
  end
  return #ids < MAX_BATCH
end

-- Running tasks come and go too quickly for an anchor. The fleet's slots bound them, so the cursor holds them all.
local function walk_active(cursor, visit)
  local ids = cursor.ids or try('LRANGE', states.key_of(state), 0, -1) or {}
  while #ids > 0 and not budget.is_spent() do
    local id = table.remove(ids)
    if try('HGET', TASK .. id, 'state') == state then visit(id) end
  end
  cursor.ids = ids
  return #ids == 0
end

local function walk_turns(cursor, visit, may_skip)
  local waiting = pending_search.count_turns()
  if waiting == 0 then return true end
  if not fair_key then return walk_set(cursor, visit, 'scheduled', 0, waiting) end
  local index = require('inspect/index').of_fair_key(fair_key)
  local has_stale_entries = call('ZCARD', require('fairness/turns').ENTRIES) ~= waiting
  if not may_skip or has_stale_entries then return (index.next_batch(cursor, visit)) end
  unread = index.count(cursor.entry)
  return true
end

-- Those that wait for their turn go first, since Go moves them to the list.
local function walk_pending(cursor, visit, may_skip)
  if not cursor.in_list then
    if not walk_turns(cursor, visit, may_skip) then return false end
    cursor.in_list, cursor.anchor = true, nil
  end
  return walk_list(cursor, visit)
end

-- `visit(id, take_out)` returns whether the id stays in its place. Only tasks in a list come with a `take_out`, which
-- must then be used to unlist them. Returns the cursor or false at the end, and how many were visited.
-- With `may_skip`, the tasks that an index shows to have the fair key are only counted, in the third value.
local function next_batch(visit, may_skip)
  if request.hold then require('fairness/holds').renew(request.hold) end
  local tagged = tag and require('inspect/index').of_tag(tag)
  local count, visited = tagged and tagged.count() or states.count(state, group), 0
  if count == 0 then return false, 0, 0 end
  local cursor = ARGV[2] and cmsgpack.unpack(ARGV[2]) or { left = 2 * count + MAX_BATCH }
  local function count_and_visit(id, take_out)
    visited = visited + 1
    budget.spend(0.2)
    return visit(id, take_out)
  end
  local ended
  if tag then
    ended, visited = tagged.next_batch(cursor, visit)
  elseif states.IS_LIST[state] then
    ended = (state == 'pending' and walk_pending or walk_active)(cursor, count_and_visit, may_skip)
  else
    local first = state == 'scheduled' and pending_search.count_turns() or 0
    ended = walk_set(cursor, count_and_visit, state, first, count)
  end
  cursor.left = cursor.left - visited
  return not ended and cursor.left > 0 and cmsgpack.pack(cursor), visited, unread
end

return { next_batch = next_batch }
