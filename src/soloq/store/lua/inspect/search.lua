-- One batch of a search. request: that of inspect/walk, and {keep (so many ids), by_error}.
-- Returns {the cursor or false at the end, looked at, matched, the matches' ids,
-- {type, error pattern, count, latest failure, that task's id} for each error group}.

local budget = require('inspect/budget')
local contents = require('inspect/contents')
local filter = require('inspect/filter')
local message = require('runtime/message')
local walk = require('inspect/walk')

local count, ids, groups, group_by_name = 0, {}, {}, {}

local function add_to_group(id, msg)
  budget.spend(1)
  local task_type = contents.type_of(msg)
  local pattern = filter.group_of(id, msg)
  local failed_at, name = message.read_number(msg, message.FAILED_AT), pattern .. '\n' .. task_type
  local group = group_by_name[name]
  if not group then
    group = { task_type, pattern, 0, failed_at, id }
    group_by_name[name] = group
    append(groups, group)
  end
  group[3] = group[3] + 1
  if failed_at >= group[4] then group[4], group[5] = failed_at, id end
end

local function has_only_fair_key(conditions)
  for name in pairs(conditions) do
    if name ~= 'fair_key' then return false end
  end
  return true
end

local is_only_counting = request.keep == 0 and has_only_fair_key(request.filter or {})
local cursor, looked_at, unread = walk.next_batch(function(id)
  local msg = filter.matches(id, request.filter or {}, request.by_error)
  if msg then
    count = count + 1
    if #ids < request.keep then append(ids, id) end
    if request.by_error then add_to_group(id, msg) end
  end
  return true
end, is_only_counting)
return { cursor, looked_at + unread, count + unread, ids, groups }
