-- Tasks that are claimed ahead wait in their worker for a slot: which may, and how they come back.

local byte, sub = string.byte, string.sub
-- Protobuf's tags. runtime/message would read the same fields in three passes, and this runs for every task.
local TYPE, PAYLOAD, MAX_RETRY, RETRIED = 1 * 8 + 2, 2 * 8 + 2, 5 * 8, 6 * 8
-- Tasks of one kind have the same bytes before their payloads, so those are read once.
local head, head_type, head_max_retry, head_retried = '', nil, 0, 0

-- The type, and how many retries are left. Nothing for a message with a field of an unusual kind.
local function read(msg)
  local at, size, its_type, max_retry, retried = #head + 1, #msg, head_type, head_max_retry, head_retried
  local is_new = at == 1 or sub(msg, 1, at - 1) ~= head
  if is_new then at, its_type, max_retry, retried = 1, nil, 0, 0 end
  while at < size do
    local tag, value, high = byte(msg, at, at + 2)
    if is_new and tag == PAYLOAD then
      is_new, head, head_type, head_max_retry, head_retried = false, sub(msg, 1, at - 1), its_type, max_retry, retried
    end
    if value < 128 then
      at = at + 2
    elseif high and high < 128 then
      value, at = value - 128 + high * 128, at + 3
    else
      value, at = require('runtime/message').read_varint(msg, at + 1)
      if not value then return end
    end
    local wire = tag % 8
    if tag >= 128 or (wire ~= 0 and wire ~= 2) then return end
    if wire == 2 then
      if tag == TYPE then its_type = sub(msg, at, at + value - 1) end
      at = at + value
    elseif tag == MAX_RETRY then
      max_retry = value
    elseif tag == RETRIED then
      retried = value
    end
  end
  return its_type, max_retry - retried
end

-- A crash spends a retry, so a task that has none left could be archived without having begun.
local function survives_a_crash(msg)
  local _, retries_left = read(msg)
  return retries_left and retries_left > 0
end

-- Only quick tasks that may run again after a crash, and have been in none: see recover.lua. A claim that changes a
-- uniqueness key, as when a period begins, must also be the real start.
local function rule_for(quick_types)
  local is_quick = {}
  for index = 1, #quick_types do is_quick[quick_types[index]] = true end
  return function(msg, id, name, crashes)
    local its_type, retries_left = read(msg)
    return its_type and is_quick[its_type] and retries_left > 0 and not crashes
      and (not name or require('unique/keys').is_sole_holder(id, name))
  end
end

-- Puts a task that never began where it was: first in its queue, with its time of arrival, and next in turn.
-- Returns true if it archived the task, which was cancelled meanwhile.
local function give_back(task)
  local hash = TASK .. task.id
  local since, returned, order = unpack(call('HMGET', hash, 'pending_since', 'returned', 'order'))
  local archived = require('lifecycle/outcomes').apply(task, { kind = 'requeue' })
  if not since or call('HEXISTS', hash, 'pending_since') == 0 then return archived end
  call('HSET', hash, 'pending_since', since)
  if returned then call('HSET', hash, 'returned', returned) else call('HDEL', hash, 'returned') end
  require('lifecycle/pending').flush()
  local ring = require('fairness/turns').RING
  local front = call('ZRANGE', ring, 0, 0, 'WITHSCORES')[2]
  if front then call('ZADD', ring, int_string(front - 1), string.match(order or '', '^[^\n]*')) end
end

return { survives_a_crash = survives_a_crash, rule_for = rule_for, give_back = give_back }
