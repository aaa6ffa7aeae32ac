-- The archive as one sequence, oldest first, although it is stored in two sorted sets.
--
-- Go Asynq cuts `archived` to 9,999 tasks whenever it adds one, and its script fails halfway if
-- the excess is large. So only the newest tasks stay there, and the rest move to `archived:older`, which Go does not
-- know. A score there is the second times a million, plus a count that keeps the order within that second.
-- `archived:cancelled` names those of both sets that were cancelled, with the second as the score.

local NEWEST, OLDER, CANCELLED = Q .. 'archived', Q .. 'archived:older', Q .. 'archived:cancelled'
local PER_SECOND = 1e6
-- Added to a run's score in `archived:cancelled`. No bound on the count drops a run, whose journal says what is done.
local RUN_BAND = 1e10
-- A damaged score must not overflow when it is multiplied.
local LAST_SECOND = 9e9

local function size()
  return call('ZCARD', OLDER) + call('ZCARD', NEWEST)
end

-- The second at which the task was archived, if it is here.
local function time_of(id)
  local score = tonumber(call('ZSCORE', NEWEST, id))
  if score then return score end
  score = call('ZSCORE', OLDER, id)
  return score and math.floor(score / PER_SECOND) or nil
end

local function position_of(id)
  local rank = call('ZRANK', NEWEST, id)
  return rank and call('ZCARD', OLDER) + rank or call('ZRANK', OLDER, id)
end

local function count_before(second)
  second = math.max(0, math.min(second, LAST_SECOND))
  return call('ZCOUNT', OLDER, '-inf', '(' .. int_string(second * PER_SECOND))
    + call('ZCOUNT', NEWEST, '-inf', '(' .. int_string(second))
end

-- At most `count` of the ids that were archived before this second.
local function ids_before(second, count)
  local function read(key, score)
    return call('ZRANGEBYSCORE', key, '-inf', '(' .. int_string(score), 'LIMIT', 0, count)
  end
  local ids = read(OLDER, second * PER_SECOND)
  return #ids > 0 and ids or read(NEWEST, second)
end

-- At most `count` ids from the position `start`, and the seconds at which they were archived.
local function range(start, count)
  local ids, times = {}, {}
  local function read(key, first, unit)
    if #ids >= count then return end
    local found = call('ZRANGE', key, int_string(first), int_string(first + count - #ids - 1), 'WITHSCORES')
    for index = 1, #found, 2 do
      local score = tonumber(found[index + 1])
      ids[#ids + 1], times[#ids + 1] = found[index], unit and math.floor(score / unit) or score
    end
  end
  read(OLDER, start, PER_SECOND)
  read(NEWEST, math.max(0, start - call('ZCARD', OLDER)))
  return ids, times
end

-- Other tools do not update the index of cancelled tasks. If they archived the task again, the times differ.
local function was_cancelled(id, second)
  local score = second and tonumber(call('ZSCORE', CANCELLED, id))
  return score ~= nil and score % RUN_BAND == second
end

local trim_is_due = false

local function trim()
  trim_is_due = false
  require('lifecycle/archive_limits').enforce()
end

local function add(id, cancelled, is_run)
  local second = int_string(now_s)
  call('ZADD', NEWEST, second, id)
  if is_run then second = int_string(now_s + RUN_BAND) end
  if cancelled then call('ZADD', CANCELLED, second, id) else call('ZREM', CANCELLED, id) end
  if not trim_is_due then on_commit(trim) end
  trim_is_due = true
end

-- Returns whether any was there.
local function remove(...)
  call('ZREM', CANCELLED, ...)
  return call('ZREM', NEWEST, ...) + call('ZREM', OLDER, ...) > 0
end

local function last_score_within(second)
  local first = second * PER_SECOND
  local last = call('ZREVRANGEBYSCORE', OLDER, int_string(first + PER_SECOND - 1), int_string(first),
    'WITHSCORES', 'LIMIT', 0, 1)
  return tonumber(last[2]) or first - 1
end

-- Moves the first `count` tasks of `archived` to the end of `archived:older`, so that no position changes.
local function move_to_older(count)
  local moved, members, second, score = call('ZPOPMIN', NEWEST, count), {}, nil, nil
  for index = 1, #moved, 2 do
    local its_second = math.max(0, math.min(math.floor(moved[index + 1]), LAST_SECOND))
    if its_second ~= second then second, score = its_second, last_score_within(its_second) end
    score = score + 1
    members[index], members[index + 1] = int_string(score), moved[index]
  end
  call('ZADD', OLDER, unpack(members))
end

return {
  NEWEST = NEWEST,
  OLDER = OLDER,
  CANCELLED = CANCELLED,
  RUN_BAND = RUN_BAND,
  size = size,
  time_of = time_of,
  position_of = position_of,
  count_before = count_before,
  ids_before = ids_before,
  range = range,
  was_cancelled = was_cancelled,
  add = add,
  remove = remove,
  move_to_older = move_to_older,
}
