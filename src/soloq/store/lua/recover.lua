-- Ends one batch of attempts whose leases have run out. A crash spends a retry, as in Go.
-- request: {only_ended (leave the leases that no supervisor has ended), expired_by, own_clock}.
-- Returns how many, the ids that had no active task behind them, and {id, message, cause} for each one archived.

local bytes = require('runtime/bytes')
local lease = require('lifecycle/lease')
local message = require('runtime/message')
local outcomes = require('lifecycle/outcomes')
local receipt = require('runtime/receipt')
local tasks = require('lifecycle/tasks')

local GO_GRACE_SECONDS = 30
local LEASE_EXPIRED = 'asynq: task lease expired'

local function expired_leases()
  local cutoff = math.min(now / 1000, (request.expired_by or math.huge) + clock_offset_us / 1e6)
  -- Go writes its leases by its own clock, so a step of Redis's clock alone must not end them.
  local leases, graced = Q .. 'lease', int_string(math.min(cutoff, request.own_clock) - GO_GRACE_SECONDS)
  local ids = call('ZRANGEBYSCORE', leases, '-inf', graced, 'LIMIT', 0, MAX_BATCH / 2)
  local recent =
    call('ZRANGEBYSCORE', leases, '(' .. graced, string.format('%.6f', cutoff), 'WITHSCORES', 'LIMIT', 0, MAX_BATCH / 2)
  for index = 1, #recent, 2 do
    if lease.is_ours(tonumber(recent[index + 1])) then append(ids, recent[index]) end
  end
  return ids
end

-- The first rerun is immediate, unless it is the last. Others are scattered, so that a task that kills its process
-- stops meeting the same neighbours.
local function rerun_delay(id, is_last)
  local crashes = call('HINCRBY', TASK .. id, 'crashes', 1)
  if crashes == 1 and not is_last then return nil end
  local chance = tonumber(string.sub(redis.sha1hex(id .. int_string(now_us)), 1, 4), 16) / 65536
  return 1000 + chance * 1000 * math.min(2 ^ (crashes + 1), 600)
end

-- What a supervisor stored in the field `verdict` as it ended the lease: a whole outcome, or only an error.
local function stored_outcome_of(id)
  local owner, stored = unpack(call('HMGET', TASK .. id, 'owner', 'verdict'))
  if not stored then return end
  local its_owner, outcome = cmsgpack.unpack(stored)
  return its_owner == owner and outcome or nil
end

local function fill_in_outcome(id, outcome)
  outcome.error = outcome.error or LEASE_EXPIRED
  if outcome.kind then return outcome end
  local _, values = message.open(id)
  outcome.kind = 'archive'
  local retries_left = (values[message.MAX_RETRY] or 0) - (values[message.RETRIED] or 0)
  if retries_left > 0 then
    -- Most of the tasks that were claimed ahead have not begun. None is claimed so again, so this is free only once.
    local owner, ahead = unpack(call('HMGET', TASK .. id, 'owner', 'ahead'))
    outcome.kind, outcome.spends_retry = 'retry', not (ahead and ahead == owner)
    if not outcome.spends_retry then outcome.error = outcome.error .. '; the task may not have begun' end
    outcome.delay = rerun_delay(id, outcome.spends_retry and retries_left == 1)
  end
  return outcome
end

local function cause_of(task, stored_outcome)
  if task.cancel or stored_outcome.kind == 'cancel' then return 'cancel' end
  return stored_outcome.timed_out and 'timeout' or 'crash'
end

ignore_maxmemory()
return receipt.once(function()
  local ids, count, orphan_ids, archived = expired_leases(), 0, {}, {}
  -- From the last, since each rerun goes to the front of the queue.
  for index = #ids, 1, -1 do
    if bytes.fill_a_batch() then break end
    local id = ids[index]
    local stored_outcome = stored_outcome_of(id)
    if stored_outcome or not request.only_ended then
      count = count + 1
      call('ZREM', Q .. 'lease', id)
      call('LREM', Q .. 'active', 0, id)
      call('HDEL', TASK .. id, 'verdict')
      local task = tasks.load(id)
      if not task or task.state ~= 'active' then
        append(orphan_ids, id)
      elseif outcomes.apply(task, fill_in_outcome(id, stored_outcome or {})) then
        append(archived, { id, call('HGET', TASK .. id, 'msg'), cause_of(task, stored_outcome or {}) })
      end
    end
  end
  return { count, orphan_ids, archived }
end)
