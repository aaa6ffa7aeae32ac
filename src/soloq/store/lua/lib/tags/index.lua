-- The index of tags: one sorted set of "TAG\nSTAMP" and id, sorted as text. So a tag's tasks are one range, oldest
-- first, in whatever state. A task's field `tags` has its STAMP (microseconds) and then its tags, a line for each.
-- An entry is stale once no task has that id and stamp, as when Go has ended it.

local KEY = Q .. 'tags'
local STAMP_SIZE = 16

local added, dropped, stamps_given = nil, nil, 0

-- Returns the entry's id, or false if it is stale.
local function id_of(entry)
  local line_end = string.find(entry, '\n', 1, true) or 0
  local id = string.sub(entry, line_end + STAMP_SIZE + 1)
  local field = redis.pcall('HGET', TASK .. id, 'tags')
  return type(field) == 'string'
    and string.sub(field, 1, STAMP_SIZE) == string.sub(entry, line_end + 1, line_end + STAMP_SIZE) and id
end

-- Returns how many of these were stale.
local function remove_stale(entries)
  local stale = {}
  for _, entry in ipairs(entries) do
    if not id_of(entry) then append(stale, entry) end
  end
  return #stale > 0 and call('ZREM', KEY, unpack(stale)) or 0
end

-- A queue that only Go serves has no maintenance, so whoever adds entries checks some older ones. It goes on
-- while a quarter of those are stale, and can remove many more than it adds.
local function sample_and_repair(adding)
  local size, left = 2 + math.floor(adding / 16), MAX_BATCH + 2 * adding
  while left > 0 do
    local sample = call('ZRANDMEMBER', KEY, size)
    if #sample == 0 or remove_stale(sample) * 4 < #sample then return end
    left, size = left - size, math.min(2 * size, 100)
  end
end

local function flush()
  if added then
    sample_and_repair(#added / 2)
    call('ZADD', KEY, unpack(added))
  end
  if dropped then call('ZREM', KEY, unpack(dropped)) end
  added, dropped = nil, nil
end

local function entries_of(id, field)
  local entries, suffix = {}, '\n' .. string.sub(field, 1, STAMP_SIZE) .. id
  for tag in string.gmatch(field, '\n([^\n]+)') do entries[#entries + 1] = tag .. suffix end
  return entries
end

-- `tags` has one on each line. Returns what the caller stores in the task's field `tags`.
local function add(id, tags)
  stamps_given = stamps_given + 1
  local field = string.format('%016d\n', now_us + stamps_given) .. tags
  if added and #added > 4 * MAX_BATCH then flush() end
  if not added then on_commit(flush) end
  added = added or {}
  for _, entry in ipairs(entries_of(id, field)) do added[#added + 1], added[#added + 2] = '0', entry end
  return field
end

local function remove(id, field)
  if dropped and #dropped > 4 * MAX_BATCH then flush() end
  if not dropped then on_commit(flush) end
  dropped = dropped or {}
  if string.find(field, '\n', STAMP_SIZE + 2, true) then
    for _, entry in ipairs(entries_of(id, field)) do dropped[#dropped + 1] = entry end
  else
    -- With one tag, as is usual, this builds half as many strings.
    dropped[#dropped + 1] = string.sub(field, STAMP_SIZE + 2) .. '\n' .. string.sub(field, 1, STAMP_SIZE) .. id
  end
end

-- The tags in a task's field, as add() takes them.
local function tags_in(field)
  return field and string.sub(field, STAMP_SIZE + 2) or false
end

-- Gives an existing task these tags, or with false, none.
local function replace(id, tags)
  local field = call('HGET', TASK .. id, 'tags')
  if tags_in(field) == tags then return end
  if field then remove(id, field) end
  if not tags then return call('HDEL', TASK .. id, 'tags') end
  call('HSET', TASK .. id, 'tags', add(id, tags))
  require('lifecycle/fast_path').disable(id)
end

return {
  KEY = KEY,
  id_of = id_of,
  remove_stale = remove_stale,
  entries_of = entries_of,
  tags_in = tags_in,
  add = add,
  remove = remove,
  replace = replace,
}
