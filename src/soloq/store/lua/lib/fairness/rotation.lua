-- Takes out the next tasks: one for each fair key in turn. See turns.lua for what is stored.
-- A `reader` goes through the tasks of one fair key. Nothing is removed until all are chosen.

local turns = require('fairness/turns')

local PENDING, ENTRIES = Q .. 'pending', turns.ENTRIES
-- From the end of an entry's fair key to its id.
local BEFORE_ID = #'\n100' + 16 + 1
local NONE = {}

local has_stale_entries, removed, stale_left, number

local function without_stale(entries)
  local ids, expected, fresh = {}, {}, {}
  for index, entry in ipairs(entries) do
    local id, score = turns.read_entry(entry)
    ids[index], expected[index] = id or '', score or 0
  end
  for index, score in ipairs(call('ZMSCORE', turns.SCHEDULED, unpack(ids))) do
    append(tonumber(score) == expected[index] and fresh or removed, entries[index])
  end
  stale_left = stale_left - (#entries - #fresh)
  return fresh
end

-- The reader's next entry. With none, `ended` says whether that is for good, or this call has skipped enough.
local function peek(reader, size)
  local entry = reader.entries[reader.at]
  while not entry and not reader.ended and stale_left > 0 do
    local entries = call('ZRANGEBYLEX', ENTRIES, reader.from, '(' .. reader.key .. '\v', 'LIMIT', '0', size)
    reader.ended = #entries < tonumber(size)
    if not reader.ended then reader.from = '(' .. entries[#entries] end
    if has_stale_entries and #entries > 0 then entries, size = without_stale(entries), '100' end
    reader.entries, reader.at, entry = entries, 1, entries[1]
  end
  return entry
end

-- The same for the pending list, which only the empty fair key reads.
local function peek_list(reader, size)
  if not reader.list or (#reader.list == 0 and not reader.list_ended) then
    reader.list = call('LRANGE', PENDING, int_string(-reader.taken - size), int_string(-reader.taken - 1))
    reader.list_ended = #reader.list < tonumber(size)
  end
  return reader.list[#reader.list]
end

-- Whether an entry with no fair key goes before this task of the pending list.
local function goes_first(entry, listed_id)
  local rank = tonumber(string.sub(entry, 2, 4))
  if rank ~= 100 then return rank < 100 end
  local listed_since, returned = unpack(call('HMGET', TASK .. listed_id, 'pending_since', 'returned'))
  if not listed_since or listed_since == returned then return false end
  -- A place that starts so is at the front.
  if string.sub(entry, 5, 5) == '4' then return true end
  -- Nanoseconds are too large for a Lua number, and all have the same length.
  return (call('HGET', TASK .. string.sub(entry, BEFORE_ID), 'pending_since') or '') <= listed_since
end

-- Both ways of choosing fill in a table of these lists: `ids`, the `scheduled` ones among them, the keys that have
-- `finished`, and those that go `to_back`. `entry_of` has the entries by id, and `from_list` counts the others.
local function take(chosen, key, entry)
  local id, ids, scheduled = string.sub(entry, #key + BEFORE_ID), chosen.ids, chosen.scheduled
  ids[#ids + 1], scheduled[#scheduled + 1], removed[#removed + 1], chosen.entry_of[id] = id, id, entry, entry
end

local function choose_in_rounds(keys, wanted, chosen)
  local readers, ids = {}, chosen.ids
  for index, key in ipairs(keys) do
    readers[index] = { key = key, from = '[' .. key .. '\n', entries = NONE, at = 1, ended = false, taken = 0 }
  end
  -- One more than its share tells whether a fair key has tasks left.
  local size = int_string(math.ceil(wanted / math.max(#keys, 1)) + 1)
  -- If the ring has more keys than were read, these must not come round again before the others.
  local last_turn, turn = #keys == wanted and wanted or math.huge, 0
  while #ids < wanted and turn < #readers and turn < last_turn do
    local reader = readers[turn + 1]
    local has_list = reader.key == ''
    local entry, listed_id = peek(reader, size), has_list and peek_list(reader, size)
    if not entry and not reader.ended then break end
    turn = turn + 1
    if listed_id and not (entry and goes_first(entry, listed_id)) then
      ids[#ids + 1], reader.list[#reader.list], reader.taken = listed_id, nil, reader.taken + 1
      chosen.from_list = reader.taken
    elseif entry then
      take(chosen, reader.key, entry)
      reader.at = reader.at + 1
    end
    if peek(reader, size) or not reader.ended or (has_list and peek_list(reader, size)) then
      readers[#readers + 1] = reader
    else
      append(chosen.finished, reader.key)
    end
  end
  for index = math.max(turn, #keys) + 1, #readers do append(chosen.to_back, readers[index].key) end
end

-- The same with no readers, for when there are many fair keys and each gets one turn.
local function choose_one_each(keys, chosen)
  for index = 1, #keys do
    local key = keys[index]
    local entries = call('ZRANGEBYLEX', ENTRIES, '[' .. key .. '\n', '(' .. key .. '\v', 'LIMIT', '0', '2')
    if entries[1] then take(chosen, key, entries[1]) end
    append(entries[2] and chosen.to_back or chosen.finished, key)
  end
end

local function remove_chosen(chosen, waiting)
  local scheduled, finished, scores = chosen.scheduled, chosen.finished, {}
  if chosen.from_list > 0 then call('LTRIM', PENDING, '0', int_string(-chosen.from_list - 1)) end
  if #scheduled > 0 then call('ZREM', turns.SCHEDULED, unpack(scheduled)) end
  if #scheduled == waiting then return turns.clear() end
  if #removed > 0 then call('ZREM', ENTRIES, unpack(removed)) end
  if #finished > 0 then call('ZREM', turns.RING, unpack(finished)) end
  for index, key in ipairs(chosen.to_back) do
    scores[2 * index - 1], scores[2 * index] = string.format('%d', number + index), key
  end
  if #scores > 0 then call('ZADD', turns.RING, unpack(scores)) end
  call('SET', turns.COUNTER, int_string(number + #chosen.to_back))
end

-- Returns the ids in the order in which to run them, and by id the entries of those that were not in the list.
local function pop(wanted)
  turns.flush()
  local waiting = turns.count()
  if waiting == 0 then
    turns.clear()
    return call('RPOP', PENDING, int_string(wanted))
  end
  has_stale_entries, removed, stale_left = call('ZCARD', ENTRIES) ~= waiting, {}, MAX_BATCH
  number = (tonumber(call('GET', turns.COUNTER)) or 0) + 1
  -- A key counts as often as it is named, so one command answers both.
  local existing = call('EXISTS', PENDING, turns.HOLDS, turns.HOLDS)
  local has_list, has_holds = existing % 2 == 1, existing > 1
  if has_list then call('ZADD', turns.RING, 'NX', int_string(number), '') end

  local keys = call('ZRANGE', turns.RING, '0', int_string(wanted - 1))
  local chosen = { ids = {}, scheduled = {}, finished = {}, to_back = {}, entry_of = {}, from_list = 0 }
  if #keys == wanted and not has_list and not has_stale_entries then
    choose_one_each(keys, chosen)
  else
    choose_in_rounds(keys, wanted, chosen)
  end
  remove_chosen(chosen, waiting)
  if not has_holds then return chosen.ids, chosen.entry_of end
  -- The action follows the entries in order, so those that are put back must not come before its cursor.
  turns.number_after(number)
  return require('fairness/holds').filter(chosen.ids, chosen.entry_of), chosen.entry_of
end

-- Undoes pop() for ids[first] and those after it: they get their places back, and their fair keys their turns.
local function unpop(ids, first, entry_of)
  turns.flush()
  local front = tonumber(call('ZRANGE', turns.RING, 0, 0, 'WITHSCORES')[2]) or 0
  for index = #ids, first, -1 do
    local id, entry = ids[index], entry_of[ids[index]]
    if entry then
      call('ZADD', turns.SCHEDULED, int_string(select(2, turns.read_entry(entry))), id)
      call('ZADD', ENTRIES, '0', entry)
    else
      call('RPUSH', PENDING, id)
    end
    front = front - 1
    call('ZADD', turns.RING, int_string(front), string.match(entry or '', '^[^\n]*'))
  end
  call('SET', turns.COUNTER, int_string(math.max(number, tonumber(call('GET', turns.COUNTER)) or 0)))
  if turns.count() == 0 then turns.clear() end
end

return { pop = pop, unpop = unpop }
