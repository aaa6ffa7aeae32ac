-- Keeps the archive within its limits. They are in the hash `archive`, so that every process applies the same ones.

local archive = require('lifecycle/archive')
local bytes = require('runtime/bytes')
local exit = require('lifecycle/exit')
local workflows = require('workflows/hooks')

local SETTINGS, UNLOGGED = Q .. 'archive', Q .. 'archive:unlogged'
local UNLOGGED_KEPT = 7 * 86400
-- Go drops what is past 9,999 tasks or 90 days in `archived`. These leave it room between rounds of maintenance.
local SHARED_SIZE, SHARED_AGE, GO_MAX_AGE = constants.ARCHIVE_SHARED_SIZE, 60 * 86400, 90 * 86400

-- max_age is in seconds. max_count is nil if there is none.
local function read()
  local age, count, cancelled = unpack(call('HMGET', SETTINGS, 'max_age', 'max_count', 'max_cancelled'))
  return {
    max_age = tonumber(age) or constants.ARCHIVE_MAX_AGE,
    max_count = tonumber(count),
    max_cancelled = tonumber(cancelled) or constants.ARCHIVE_MAX_CANCELLED,
  }
end

local function drop(ids, reason)
  local dropped = exit.expire('archived', ids)
  if dropped == 0 then return end
  call('HINCRBY', SETTINGS, 'dropped:' .. reason, dropped)
  call('HINCRBY', UNLOGGED, reason, dropped)
  call('EXPIRE', UNLOGGED, UNLOGGED_KEPT)
end

-- Each function below takes at most MAX_BATCH tasks, and returns whether it has more to do.

local function drop_aged(limits)
  local oldest_kept = now_s - limits.max_age + 1
  local ids = bytes.first_to_delete(archive.ids_before(oldest_kept, MAX_BATCH))
  if #ids == 0 then return false end
  local aged = {}
  for _, id in ipairs(ids) do
    local is_run, retention = workflows.is_run(id)
    local second = is_run and archive.time_of(id)
    -- A run whose own retention is longer gets another `max_age`.
    if second and (tonumber(call('HGET', TASK .. id, 'kept_until')) or second + retention) > now_s then
      local was_cancelled = archive.was_cancelled(id, second)
      call('HSETNX', TASK .. id, 'kept_until', int_string(second + retention))
      archive.remove(id)
      archive.add(id, was_cancelled, true)
    else
      append(aged, id)
    end
  end
  drop(aged, 'age')
  return archive.count_before(oldest_kept) > 0
end

local function drop_cancelled(limits)
  if call('EXISTS', archive.CANCELLED) == 0 then return false end
  local indexed = call('ZCOUNT', archive.CANCELLED, '-inf', '(' .. int_string(archive.RUN_BAND))
  -- Entries that are left over from tasks that other tools removed go too, once they are the oldest.
  local _, oldest = archive.range(0, 1)
  local runs_from = oldest[1] and '(' .. int_string(archive.RUN_BAND + oldest[1]) or '+inf'
  call('ZREMRANGEBYSCORE', archive.CANCELLED, int_string(archive.RUN_BAND), runs_from)
  local stale = oldest[1] and call('ZCOUNT', archive.CANCELLED, '-inf', '(' .. int_string(oldest[1])) or indexed
  local excess = math.max(stale, indexed - limits.max_cancelled)
  if excess == 0 then return false end
  local ids = bytes.first_to_delete(call('ZRANGE', archive.CANCELLED, 0, math.min(excess, MAX_BATCH) - 1))
  local cancelled = {}
  for _, id in ipairs(ids) do
    if archive.was_cancelled(id, archive.time_of(id)) and not workflows.is_run(id) then append(cancelled, id) end
  end
  call('ZREM', archive.CANCELLED, unpack(ids))
  drop(cancelled, 'cancelled')
  return excess > #ids
end

-- The field `skip` is the last of the cancelled tasks and runs that come before the oldest failure.
local function drop_surplus(limits)
  if not limits.max_count then return false end
  local cancelled = call('ZCOUNT', archive.CANCELLED, '-inf', '(' .. int_string(archive.RUN_BAND))
  local excess = archive.size() - cancelled - workflows.count_archived() - limits.max_count
  if excess <= 0 then return false end
  local skip = call('HGET', SETTINGS, 'skip')
  local start = skip and tonumber(call('HGET', SETTINGS, 'skip_time')) == archive.time_of(skip)
    and archive.position_of(skip) or -1
  -- Mostly the first tasks are failures, and there is no need to read further.
  local ids, times = archive.range(start + 1, math.min(excess + MAX_BATCH / 10, MAX_BATCH))
  ids = bytes.first_to_delete(ids)
  local failures, passed = {}, nil
  for index, id in ipairs(ids) do
    if #failures == excess then break end
    if archive.was_cancelled(id, times[index]) or workflows.is_run(id) then passed = index else append(failures, id) end
  end
  if passed then call('HSET', SETTINGS, 'skip', ids[passed], 'skip_time', int_string(times[passed])) end
  -- Within one second, a failure can have been added before the skipped tasks.
  if #ids == 0 then call('HDEL', SETTINGS, 'skip', 'skip_time') end
  drop(failures, 'count')
  return #failures < excess and (#ids > 0 or start >= 0)
end

local function protect_from_go(limits)
  local excess = call('ZCARD', archive.NEWEST) - SHARED_SIZE
  if limits.max_age > GO_MAX_AGE then
    excess = math.max(excess, call('ZCOUNT', archive.NEWEST, '-inf', int_string(now_s - SHARED_AGE)))
  end
  -- Twice what one script can add, so that an excess that others left shrinks too.
  if excess > 0 then archive.move_to_older(math.min(excess, 2 * MAX_BATCH)) end
  return excess > 2 * MAX_BATCH
end

-- One batch. Returns whether there is more to do.
local function enforce()
  local limits = read()
  local more = drop_aged(limits) or drop_cancelled(limits) or drop_surplus(limits)
  return protect_from_go(limits) or more
end

return { SETTINGS = SETTINGS, UNLOGGED = UNLOGGED, read = read, enforce = enforce }
