-- The inspector's side of index.lua: reading the tasks of one tag.

local budget = require('inspect/budget')
local index = require('tags/index')
local tasks = require('lifecycle/tasks')

local KEY = index.KEY

-- Stale entries count too.
local function count(tag)
  return call('ZLEXCOUNT', KEY, '[' .. tag .. '\n', '(' .. tag .. '\v')
end

-- Whether the task is in request.state, or one of request.states, and in request.group, where those are given.
-- With request.parked, also whether it waits for its key.
local function is_wanted(id)
  local task = tasks.load(id)
  return task and task.state == (request.state or task.state) and task.group == (request.group or task.group)
    and (not request.states or request.states[task.state]) and (not request.parked or task.parked)
end

-- For `size` entries from position `start`: the id if the task is wanted, and otherwise false.
local function range(tag, start, size)
  local first, ids = call('ZLEXCOUNT', KEY, '-', '(' .. tag .. '\n') + start, {}
  size = math.min(size, count(tag) - start)
  if size <= 0 then return ids end
  for position, entry in ipairs(call('ZRANGE', KEY, int_string(first), int_string(first + size - 1))) do
    local id = index.id_of(entry)
    ids[position] = id and is_wanted(id) and id or false
  end
  return ids
end

-- One batch of inspect/walk. An entry keeps its place whatever becomes of its task, so none is missed.
-- Returns whether the walk has ended, and how many entries it read.
local function next_batch(tag, cursor, visit)
  local from = cursor.entry and '(' .. cursor.entry or '[' .. tag .. '\n'
  local entries = call('ZRANGEBYLEX', KEY, from, '(' .. tag .. '\v', 'LIMIT', 0, MAX_BATCH)
  for position, entry in ipairs(entries) do
    if budget.is_spent() then return false, position - 1 end
    budget.spend(0.4)
    cursor.entry = entry
    local id = index.id_of(entry)
    if not id then
      -- A replica refuses this, and the search goes on.
      redis.pcall('ZREM', KEY, entry)
    elseif is_wanted(id) then
      visit(id)
    end
  end
  return #entries < MAX_BATCH, #entries
end

return { count = count, range = range, next_batch = next_batch }
