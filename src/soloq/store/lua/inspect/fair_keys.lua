-- The fair keys with the most pending tasks. request: {limit}. Returns {key, tasks, the longest wait} for each, where
-- the empty key stands for the tasks with none. It reads a few tasks for each, however many wait.

local lists = require('inspect/lists')
local pending_search = require('lifecycle/pending_search')
local search = require('fairness/search')
local turns = require('fairness/turns')

local ENTRIES = turns.ENTRIES
local first_score = tonumber(call('ZRANGE', turns.SCHEDULED, 0, 0, 'WITHSCORES')[2])
if not first_score or first_score >= 0 then return {} end

-- Entries are sorted by key, so evenly spaced ones include every key that has more than that share of them.
local function candidates()
  if call('ZCARD', turns.RING) <= MAX_BATCH then return call('ZRANGE', turns.RING, 0, -1) end
  local keys, size = {}, call('ZCARD', ENTRIES)
  for probe = 0, MAX_BATCH - 1 do
    local position = int_string(probe * size / MAX_BATCH)
    local key = string.match(call('ZRANGE', ENTRIES, position, position)[1] or '', '^[^\n]*')
    if key ~= keys[#keys] then append(keys, key) end
  end
  return keys
end

local function first_entry(command, from, to)
  return call(command, ENTRIES, from, to, 'LIMIT', 0, 1)[1]
end

local function waited(id)
  local since_ns = id and tonumber(call('HGET', TASK .. id, 'pending_since'))
  return since_ns and math.floor(now - since_ns / 1e6) or 0
end

-- Go moves the oldest tasks first, so the entries from before `first_score` are stale. Each priority has two ranges of
-- later ones: those that arrived at the back, and those that returned to the front.
local function measure(key)
  local count, longest = 0, 0
  if key == '' then count, longest = lists.length(Q .. 'pending'), waited(pending_search.range(0, 1)[1]) end
  local entry = first_entry('ZRANGEBYLEX', '[' .. key .. '\n', '(' .. key .. '\v')
  while entry do
    local order = string.sub(entry, 1, #key + 4)
    local back, front = turns.entries_of('', order, first_score)
    local starts, ends = '[' .. order, '(' .. order .. ':'
    back, front = '[' .. back, '(' .. front .. '\255'
    count = count + call('ZLEXCOUNT', ENTRIES, back, ends) + call('ZLEXCOUNT', ENTRIES, starts, front)
    local at_back, at_front = first_entry('ZRANGEBYLEX', back, ends), first_entry('ZREVRANGEBYLEX', front, starts)
    longest = math.max(longest, waited(at_back and search.id_of(at_back)), waited(at_front and search.id_of(at_front)))
    entry = first_entry('ZRANGEBYLEX', ends, '(' .. key .. '\v')
  end
  return { key, count, longest }
end

local keys, sizes = {}, {}
for _, key in ipairs(candidates()) do
  sizes[key] = search.count(key)
  if key ~= '' then append(keys, key) end
end
if #keys == 0 then return {} end
table.sort(keys, function(a, b) return sizes[a] > sizes[b] end)
local rows = { measure('') }
for index = 1, math.min(#keys, request.limit) do append(rows, measure(keys[index])) end
return rows
