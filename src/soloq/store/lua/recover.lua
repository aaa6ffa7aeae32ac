--#include lib/once
--#include lib/settle
-- Ends one step of attempts whose leases have run out. A crash spends a retry, as in Go.
-- Returns how many, the ids that had no active task behind them, and {id, message} for each one archived.

local GO_GRACE_SECONDS = 30
local LEASE_EXPIRED = 'asynq: task lease expired'

local function expired_leases()
  local lease, graced = Q .. 'lease', whole(now_s - GO_GRACE_SECONDS)
  local ids = call('ZRANGEBYSCORE', lease, '-inf', graced, 'LIMIT', 0, STEP / 2)
  local recent = call('ZRANGEBYSCORE', lease, '(' .. graced, lease_score(0), 'WITHSCORES', 'LIMIT', 0, STEP / 2)
  for index = 1, #recent, 2 do
    if is_ours(tonumber(recent[index + 1])) then append(ids, recent[index]) end
  end
  return ids
end

-- The first rerun is immediate. Later ones are scattered, so that a task that kills its process
-- stops meeting the same neighbours.
local function rerun_delay(id)
  local crashes = call('HINCRBY', TASK .. id, 'crashes', 1)
  if crashes == 1 then return nil end
  local chance = tonumber(string.sub(redis.sha1hex(id .. whole(now_us)), 1, 4), 16) / 65536
  return 1000 + chance * 1000 * math.min(2 ^ (crashes + 1), 600)
end

ignore_maxmemory()
return once(function()
  local ids, ghosts, archived = expired_leases(), {}, {}
  -- From the last, since each rerun goes to the front of the queue.
  for index = #ids, 1, -1 do
    local id = ids[index]
    call('ZREM', Q .. 'lease', id)
    call('LREM', Q .. 'active', 0, id)
    local task = load_task(id)
    if task and task.state == 'active' then
      local _, values = open_message(id)
      local ending = { kind = 'archive', error = LEASE_EXPIRED }
      if (values[RETRIED] or 0) < (values[MAX_RETRY] or 0) then
        ending.kind, ending.spends_retry, ending.delay = 'retry', true, rerun_delay(id)
      end
      if end_attempt(task, ending) then append(archived, { id, call('HGET', TASK .. id, 'msg') }) end
    else
      append(ghosts, id)
    end
  end
  close_settlements()
  return { #ids, ghosts, archived }
end)
