-- Reads the tasks of one name from an index: of a tag (tags/index.lua), or of a fair key (fairness/turns.lua).
-- Both are sorted sets of text in which a name's entries start with it and a line break.

local budget = require('inspect/budget')

-- `id_of(entry)` returns the id, or false if the entry is stale or its task is not wanted.
local function reader(key, name, id_of)
  local index, first, last = { id_of = id_of }, '[' .. name .. '\n', '(' .. name .. '\v'

  -- All entries, or those that follow `after`. Stale ones count too.
  function index.count(after)
    return call('ZLEXCOUNT', key, after and '(' .. after or first, last)
  end

  function index.entries(start, size)
    size = math.min(size, index.count() - start)
    start = start + call('ZLEXCOUNT', key, '-', '(' .. name .. '\n')
    return size > 0 and call('ZRANGE', key, int_string(start), int_string(start + size - 1)) or {}
  end

  -- What id_of() gives for `size` entries from position `start`.
  function index.range(start, size)
    local ids = index.entries(start, size)
    for position, entry in ipairs(ids) do ids[position] = id_of(entry) end
    return ids
  end

  -- One batch of inspect/walk. Returns whether the walk has ended, and how many entries it read.
  function index.next_batch(cursor, visit)
    local entries = call('ZRANGEBYLEX', key, cursor.entry and '(' .. cursor.entry or first, last, 'LIMIT', 0, MAX_BATCH)
    for position, entry in ipairs(entries) do
      if budget.is_spent() then return false, position - 1 end
      budget.spend(0.2)
      cursor.entry = entry
      local id = id_of(entry, true)
      if id then visit(id) end
    end
    return #entries < MAX_BATCH, #entries
  end

  return index
end

-- Those of the tag's tasks that are in request.state, or one of request.states, and in request.group, where those are
-- given. With request.parked, only those that wait for their key. An entry stays whatever becomes of its task.
local function of_tag(tag)
  local tags = require('tags/index')
  return reader(tags.KEY, tag, function(entry, removes_stale)
    budget.spend(removes_stale and 0.2 or 0)
    local id = tags.id_of(entry)
    -- A replica refuses this, and the walk goes on.
    if not id and removes_stale then redis.pcall('ZREM', tags.KEY, entry) end
    local task = id and require('lifecycle/tasks').load(id)
    return task and task.state == (request.state or task.state) and task.group == (request.group or task.group)
      and (not request.states or request.states[task.state]) and (not request.parked or task.parked) and id or false
  end)
end

-- Those of the fair key's tasks that wait for their turn, in the order in which they will run.
local function of_fair_key(fair_key)
  local turns = require('fairness/turns')
  return reader(turns.ENTRIES, fair_key, function(entry)
    local id, score = turns.read_entry(entry)
    return id ~= nil and turns.waits(id) == score and id
  end)
end

return { of_tag = of_tag, of_fair_key = of_fair_key }
