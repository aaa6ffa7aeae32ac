-- Pending tasks that wait for their turn: those with the field `order`, which is "FAIR KEY\nRANK". The rank is
-- 100 minus the priority, in three digits. The pending list belongs to the empty fair key, at the rank 100.
--
-- Such a task is stored as scheduled, with a negative score that rises by arrival. To Go it is long overdue, so Go
-- runs it with no help. That score alone says that a task waits. Two more sets say which goes next:
--   RING     the fair keys that have tasks, by whose turn comes first
--   ENTRIES  ORDER, PLACE and id of each task, sorted as text. It is stale once Go has moved the task.
-- COUNTER numbers the arrivals and the turns. All three go when no task waits.

local SCHEDULED, RING, ENTRIES, COUNTER = Q .. 'scheduled', Q .. 'turns', Q .. 'turns:tasks', Q .. 'turns:count'
-- See holds.lua.
local HOLDS = Q .. 'turns:holds'
-- Go can print times back to the year 1.
local SCORES = 6e10
-- A PLACE is this plus the task's number, or for the front, minus. It always has 16 digits.
local FIRST_AT_BACK = 5e15
local format = string.format

local number, scores, entries, ring, in_ring, starts_empty, ahead, add
local first_number = 0

local function count()
  return call('ZCOUNT', SCHEDULED, '-inf', '(0')
end

local function clear()
  call('UNLINK', RING, ENTRIES, COUNTER)
end

local function score_of(its_number)
  return its_number % SCORES - SCORES
end

-- Of those that return to the front, the last goes first.
local function place_of(its_number, at_front)
  return format('%d', at_front and FIRST_AT_BACK - its_number or FIRST_AT_BACK + its_number)
end

-- Returns the id, and the score that the task has unless the entry is stale.
local function read_entry(entry)
  local place, id = string.match(entry, '\n%d%d%d(' .. string.rep('%d', 16) .. ')(.*)$')
  return id, id and score_of(math.abs(place - FIRST_AT_BACK))
end

local function add_those_ahead()
  local tasks = ahead
  ahead = nil
  for index = #tasks, 1, -1 do add(tasks[index][1], tasks[index][2], true) end
end

local function flush()
  if ahead then add_those_ahead() end
  if not scores then return end
  call('ZADD', SCHEDULED, unpack(scores))
  call('ZADD', ENTRIES, unpack(entries))
  call('ZADD', RING, 'NX', unpack(ring))
  call('SET', COUNTER, int_string(number))
  -- Nothing else would wake a worker that blocks on the pending list.
  if starts_empty then publish('events', 'turns') end
  scores = nil
end

local function begin()
  scores, entries, ring, in_ring = {}, {}, {}, {}
  on_commit(flush)
  number = tonumber(call('GET', COUNTER))
  starts_empty = not number or count() == 0
  if not starts_empty then return end
  -- Where only Go serves the queue, this is what removes the entries of the tasks that it has taken.
  if number then clear() end
  number = first_number
  if call('EXISTS', Q .. 'pending') == 1 then ring = { '0', '' } end
end

-- If no task waits, numbering would start again. This makes it go on from `last` instead.
local function number_after(last)
  first_number = last
end

-- Lists a task behind the others of its order, or before them. The caller sets its state to 'scheduled'.
function add(id, order, at_front)
  if not scores then begin() end
  number = number + 1
  local size, place = #scores, place_of(number, at_front)
  scores[size + 1], scores[size + 2] = number % SCORES - SCORES, id
  entries[size + 1], entries[size + 2] = '0', order .. place .. id
  if not in_ring[order] then
    local last = #ring
    in_ring[order], ring[last + 1], ring[last + 2] = true, number, string.sub(order, 1, -5)
  end
  if size >= 2 * MAX_BATCH then flush() end
end

-- Lists a task before the others of its order, but behind those that this call has put there already.
local function add_ahead(id, order)
  if not ahead then
    ahead = {}
    on_commit(flush)
  end
  ahead[#ahead + 1], ahead[id] = { id, order }, true
end

-- The task's score, if it waits for its turn.
local function waits(id)
  flush()
  local score = tonumber(call('ZSCORE', SCHEDULED, id))
  return score ~= nil and score < 0 and score
end

-- Like waits(), but those that were put ahead stay together.
local function has(id)
  return (ahead and ahead[id]) or waits(id)
end

-- The two entries of which a waiting task has one.
local function entries_of(id, order, score)
  local last = tonumber(call('GET', COUNTER)) or 0
  local its_number = last - (last - score) % SCORES
  return order .. place_of(its_number) .. id, order .. place_of(its_number, true) .. id
end

-- After entries of this fair key were removed.
local function leave_ring_if_done(fair_key)
  if count() == 0 then return clear() end
  if call('ZLEXCOUNT', ENTRIES, '[' .. fair_key .. '\n', '(' .. fair_key .. '\v') > 0 then return end
  if fair_key ~= '' or call('EXISTS', Q .. 'pending') == 0 then call('ZREM', RING, fair_key) end
end

-- Returns whether the task waited for its turn.
local function remove(id)
  local score = waits(id)
  if not score then return false end
  local order = call('HGET', TASK .. id, 'order') or '\n100'
  call('ZREM', SCHEDULED, id)
  call('ZREM', ENTRIES, entries_of(id, order, score))
  leave_ring_if_done(string.sub(order, 1, -5))
  return true
end

return {
  SCHEDULED = SCHEDULED,
  RING = RING,
  ENTRIES = ENTRIES,
  COUNTER = COUNTER,
  HOLDS = HOLDS,
  count = count,
  clear = clear,
  read_entry = read_entry,
  entries_of = entries_of,
  flush = flush,
  number_after = number_after,
  add = add,
  add_ahead = add_ahead,
  waits = waits,
  has = has,
  leave_ring_if_done = leave_ring_if_done,
  remove = remove,
}
