-- The inspector's side of turns.lua: reading the tasks of one fair key that wait for their turn.

local budget = require('inspect/budget')
local turns = require('fairness/turns')

local ENTRIES = turns.ENTRIES

-- All of the key's entries, or those that follow `after`. Stale ones count too.
local function count(fair_key, after)
  return call('ZLEXCOUNT', ENTRIES, after and '(' .. after or '[' .. fair_key .. '\n', '(' .. fair_key .. '\v')
end

local function has_stale_entries()
  return call('ZCARD', ENTRIES) ~= turns.count()
end

-- The entry's id, or false if it is stale.
local function id_of(entry)
  local id, score = turns.read_entry(entry)
  return id ~= nil and turns.waits(id) == score and id
end

-- What id_of() gives for `size` entries from position `start`, in the order in which they will run.
local function range(fair_key, start, size)
  local first, ids = call('ZLEXCOUNT', ENTRIES, '-', '(' .. fair_key .. '\n') + start, {}
  size = math.min(size, count(fair_key) - start)
  if size <= 0 then return ids end
  for position, entry in ipairs(call('ZRANGE', ENTRIES, int_string(first), int_string(first + size - 1))) do
    ids[position] = id_of(entry)
  end
  return ids
end

-- One batch of inspect/walk. Returns whether the walk has ended.
local function next_batch(fair_key, cursor, visit)
  local from = cursor.entry and '(' .. cursor.entry or '[' .. fair_key .. '\n'
  local entries = call('ZRANGEBYLEX', ENTRIES, from, '(' .. fair_key .. '\v', 'LIMIT', 0, MAX_BATCH)
  for _, entry in ipairs(entries) do
    if budget.is_spent() then return false end
    cursor.entry = entry
    local id = id_of(entry)
    if id then visit(id) end
  end
  return #entries < MAX_BATCH
end

return { count = count, has_stale_entries = has_stale_entries, id_of = id_of, range = range, next_batch = next_batch }
