-- The fair keys with the most tasks that are pending, or blocked by a limit or a uniqueness key. request: {limit}.
-- Returns {whether the blocked ones are estimated, then {key, pending, blocked, the longest wait} for each}, where the
-- empty key stands for the tasks with none. Its work does not grow with the queue.

local index = require('inspect/index')
local lists = require('inspect/lists')
local pending_search = require('lifecycle/pending_search')
local place = require('lifecycle/place')
local try = require('inspect/try')
local turns = require('fairness/turns')

local ENTRIES = turns.ENTRIES
local first_score = tonumber(call('ZRANGE', turns.SCHEDULED, 0, 0, 'WITHSCORES')[2])
local has_turns = first_score and first_score < 0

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
  local count, longest, id_of = 0, 0, index.of_fair_key(key).id_of
  if key == '' then count, longest = lists.length(Q .. 'pending'), waited(pending_search.range(0, 1)[1]) end
  local entry = has_turns and first_entry('ZRANGEBYLEX', '[' .. key .. '\n', '(' .. key .. '\v')
  while entry do
    local order = string.sub(entry, 1, #key + 4)
    local back, front = turns.entries_of('', order, first_score)
    local starts, ends = '[' .. order, '(' .. order .. ':'
    back, front = '[' .. back, '(' .. front .. '\255'
    count = count + call('ZLEXCOUNT', ENTRIES, back, ends) + call('ZLEXCOUNT', ENTRIES, starts, front)
    local at_back, at_front = first_entry('ZRANGEBYLEX', back, ends), first_entry('ZREVRANGEBYLEX', front, starts)
    longest = math.max(longest, waited(at_back and id_of(at_back)), waited(at_front and id_of(at_front)))
    entry = first_entry('ZRANGEBYLEX', ends, '(' .. key .. '\v')
  end
  return count, longest
end

-- By key, how many tasks are blocked and the longest wait, from evenly spaced entries of lifecycle/wait_index.lua.
local function sample_blocked()
  local counts, longest = {}, {}
  local size = call('ZCOUNT', Q .. 'waits', '-inf', '(' .. place.wait_score('workflow', 0))
  local probes = math.min(size, MAX_BATCH)
  for probe = 0, probes - 1 do
    local position = int_string(probe * size / probes)
    local id, score = unpack(call('ZRANGE', Q .. 'waits', position, position, 'WITHSCORES'))
    local state, order = unpack(try('HMGET', TASK .. id, 'state', 'order') or {})
    if state == 'scheduled' then
      local key = order and string.sub(order, 1, -5) or ''
      counts[key] = (counts[key] or 0) + size / probes
      longest[key] = math.max(longest[key] or 0, now - score % place.WAIT_BAND)
    end
  end
  return counts, longest, probes < size
end

local blocked, blocked_for, is_estimate = sample_blocked()
local keys, sizes = {}, { [''] = 0 }
local function consider(key)
  if sizes[key] then return end
  sizes[key] = index.of_fair_key(key).count() + (blocked[key] or 0)
  append(keys, key)
end
for _, key in ipairs(has_turns and candidates() or {}) do consider(key) end
for key in pairs(blocked) do consider(key) end
table.sort(keys, function(a, b) return sizes[a] > sizes[b] end)

local reply = { is_estimate and 1 or 0 }
for rank = #keys > 0 and 0 or 1, math.min(#keys, request.limit) do
  local key = keys[rank] or ''
  local pending, longest = measure(key)
  append(reply, { key, pending, math.floor((blocked[key] or 0) + 0.5), math.max(longest, blocked_for[key] or 0) })
end
return reply
