-- One batch of a listing. request: {state, group, filter, start, look (at most so many), want (so many)}.
-- If ARGV[2...] are ids, it lists those.
-- Returns {now, the state's count (or the tag's), how many were looked at, descriptions, the places among those of the
-- ones that lack their message and result}.

local budget = require('inspect/budget')
local contents = require('inspect/contents')
local describe = require('lifecycle/describe')
local states = require('inspect/states')

-- Bytes cost Redis three times as much through a script, so the caller fetches large tasks itself.
local LARGE = 16384

local state, found, large, seen = request.state, {}, {}, 0
local tag, fair_key = request.filter and request.filter.tag, request.filter and request.filter.fair_key

-- Those of the fair key that wait for their turn, and then the list, to which Go may have moved some.
local function pending_with_fair_key(start, size)
  local index, lists = require('inspect/index').of_fair_key(fair_key), require('inspect/lists')
  local count, list = index.count(), states.key_of('pending')
  local ids = start < count and index.range(start, size) or lists.range(list, start - count, size)
  return ids, count + lists.length(list)
end

local function newest_archived(start, size)
  local total, ids = states.count('archived'), {}
  size = math.min(size, total - start)
  local oldest_first = size > 0 and states.range('archived', nil, total - start - size, size) or {}
  for index = #oldest_first, 1, -1 do append(ids, oldest_first[index]) end
  return ids, total
end

local ids, total
if ARGV[2] then
  ids, total = { unpack(ARGV, 2) }, #ARGV - 1
elseif tag then
  local index = require('inspect/index').of_tag(tag)
  ids, total = index.range(request.start, request.look), index.count()
elseif fair_key and state == 'pending' then
  ids, total = pending_with_fair_key(request.start, request.look)
elseif state == 'archived' then
  ids, total = newest_archived(request.start, request.look)
else
  ids, total = states.range(state, request.group, request.start, request.look), states.count(state, request.group)
end
for _, id in ipairs(ids) do
  if budget.is_spent() or #found == request.want then break end
  seen = seen + 1
  local matches = id and (not request.filter or require('inspect/filter').matches(id, request.filter))
  local size = matches and contents.size_of(id)
  if size then
    budget.spend(0.5)
    -- The caller's fetch holds Redis too, if for less time.
    budget.spend_on_bytes(size > LARGE and size / 4 or size)
    append(found, describe.task(id, size > LARGE))
    if size > LARGE then append(large, #found) end
  end
end
return { math.floor(now), total, seen, found, large }
