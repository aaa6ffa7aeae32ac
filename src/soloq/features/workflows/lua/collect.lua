-- Finds the watched tasks that a Go server or Go's tools ended without notifying their runs.

local budget = require('inspect/budget')
local release = require('workflows/release')
local tasks = require('lifecycle/tasks')
local watches = require('workflows/watches')

local STATE = Q .. 'collecting'
local PAGE = 100
local SCAN_EVERY = 500
-- Go archives by its own clock.
local CLOCK_SLACK_SECONDS = 2

local function finish(task)
  budget.spend(2)
  budget.spend_on_bytes(call('HSTRLEN', TASK .. task.id, 'msg') + call('HSTRLEN', TASK .. task.id, 'result'))
  if task.watched then watches.ended(task) end
  call('HDEL', TASK .. task.id, 'watched', 'sole')
  release.unpin(task)
end

-- Returns how many pinned tasks had completed.
local function completed()
  local key, last = Q .. 'completed', int_string(now_s + constants.LONGEST_PIN + 86400)
  local ids = call('ZRANGEBYSCORE', key, int_string(now_s + constants.PIN - 1e9), last, 'LIMIT', 0, PAGE)
  local count = 0
  for _, id in ipairs(ids) do
    if budget.is_spent() then break end
    local task, score = tasks.load(id), call('ZSCORE', key, id)
    if task and task.state == 'completed' then finish(task) else call('ZREM', key, id) end
    if call('ZSCORE', key, id) ~= score then count = count + 1 end
  end
  return count
end

-- Reads the newest of the archive when that has changed. What this misses, the scan finds.
local function archived(seen, second, offset)
  local key = Q .. 'archived'
  local sign = call('ZCARD', key) .. ':' .. (call('GET', Q .. 'failed') or '')
  if sign == seen and offset == 0 then return 0 end
  local ids, count = call('ZRANGEBYSCORE', key, int_string(second), '+inf', 'LIMIT', offset, 2 * PAGE), 0
  for _, id in ipairs(ids) do
    if budget.is_spent() then break end
    offset = offset + 1
    local task = call('HEXISTS', TASK .. id, 'watched') == 1 and tasks.load(id)
    if task and task.state == 'archived' then
      finish(task)
      count = count + 1
    end
  end
  if #ids < 2 * PAGE and not budget.is_spent() then second, offset = now_s - CLOCK_SLACK_SECONDS, 0 end
  call('HSET', STATE, 'archive', sign, 'second', int_string(second), 'offset', offset)
  return count
end

-- Returns whether the watch needed anything.
local function check(watch)
  local task = tasks.find(watch.id)
  if task and not watches.is_linked(task, watch.watcher) then task = nil end
  if not task then
    call('SREM', watches.set_of(watch.id), watch.watcher)
    watches.tell(watch.watcher, watch.how == 'unsure' and 'again' or 'lost', watch.id, 'it was revoked or deleted')
  elseif not tasks.LIVE[task.state] then
    finish(task)
  else
    -- Go writes back the message that it read before the pin.
    if task.state ~= 'active' and watch.how == 'unsure' then
      budget.spend_on_bytes(call('HSTRLEN', TASK .. task.id, 'msg'))
      require('workflows/pins').add(task.id)
    end
    return false
  end
  return true
end

-- A page of `watches` at a time, so that the cost to Redis does not grow with their number.
local function scan(cursor)
  local page, count = call('HSCAN', watches.INDEX, cursor, 'COUNT', PAGE), 0
  local entries = page[2]
  for index = 1, #entries, 2 do
    -- An earlier one may have ended this watch too, or left it among the untold.
    watches.flush()
    if budget.is_spent() or call('EXISTS', Q .. 'untold') == 1 then return count end
    local name = entries[index]
    if (count == 0 or call('HEXISTS', watches.INDEX, name) == 1) and check(watches.read(name, entries[index + 1])) then
      count = count + 1
    end
  end
  call('HSET', STATE, 'cursor', page[1], 'next', int_string(count > 0 and 0 or now + SCAN_EVERY))
  return count
end

-- Returns whether it found anything. With `at_once`, the scan does not wait for its turn.
local function all(at_once)
  if watches.tell_untold() then return true end
  local count = completed()
  watches.flush()
  if call('EXISTS', watches.INDEX) == 0 then return count > 0 end
  local seen, second, offset, cursor, next =
    unpack(call('HMGET', STATE, 'archive', 'second', 'offset', 'cursor', 'next'))
  count = count + archived(seen, tonumber(second) or now_s - 60, tonumber(offset) or 0)
  if count == 0 and (at_once or now >= (tonumber(next) or 0)) then count = scan(cursor or '0') end
  call('EXPIRE', STATE, 600)
  return count > 0
end

return { completed = completed, all = all }
