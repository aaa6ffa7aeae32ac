-- Releases uniqueness keys, and repairs the records that Go's tools have made stale.

local keys = require('unique/keys')
local locks = require('unique/locks')
local tasks = require('lifecycle/tasks')

-- Bounds the time that a script spends skipping tasks that were deleted out of lines.
local skips_left = MAX_BATCH

-- Makes the first live task of the line the holder. Returns false if there is none.
local function promote_next(name, record)
  while true do
    local id = keys.first_in_line(name, record)
    if not id then return false end
    keys.leave_line(name, record, id)
    local state, parked = unpack(call('HMGET', TASK .. id, 'state', 'parked'))
    if parked then call('HDEL', TASK .. id, 'parked') end
    if parked and state == 'scheduled' then
      require('lifecycle/place').unlist(id, state)
      require('lifecycle/place').at(id, math.max(tonumber(parked), record.period_ends), 'scheduled')
    end
    if not tasks.LIVE[state] then skips_left = skips_left - 1 end
    -- Out of skips, a dead task holds the key until the key is next repaired.
    if tasks.LIVE[state] or (skips_left <= 0 and record.tail > 0) then
      record.holder, record.since = id, math.floor(now)
      keys.save_record(name, record)
      return true
    end
  end
end

-- Returns whether the key is now free, in which case the caller deletes its record.
local function release_record(id, name, record, succeeded)
  if record.holder ~= id then
    if record.tail > 0 then
      keys.leave_line(name, record, id)
      keys.save_record(name, record)
    end
    return false
  end
  if record.tail > 0 and promote_next(name, record) then return false end
  if succeeded and record.policy.name == 'once_per' then
    record.period_ends = (succeeded == true and now or succeeded) + record.policy.period
  end
  if record.period_ends > now then
    local lasts = int_string(math.ceil(record.period_ends - now))
    -- A key of the whole payload has no label, and outlasts the task that would show what it stands for.
    local needs_preview = record.label == '' or #record.label >= constants.LONGEST_LABEL
    local msg = needs_preview and call('HGET', TASK .. id, 'msg')
    local preview = msg and cmsgpack.pack(keys.preview_of(msg)) or ''
    call('SET', Q .. 'cooling:' .. name, keys.pack_record(record) .. preview, 'PX', lasts)
  end
  return true
end

-- `succeeded` is true for a success just now, or the time of an earlier one.
local function release_all(ids, names, succeeded)
  local stored = call('HMGET', Q .. 'keys', unpack(names))
  local freed, lock_names, lockers = {}, {}, {}
  for index = 1, #ids do
    local id, name = ids[index], names[index]
    local policy = stored[index] and keys.policy_if_freed(stored[index], id)
    if not policy then
      local record = keys.read_record(stored[index])
      -- An earlier one of these may have changed it.
      if record and index > 1 and (record.holder ~= id or record.tail > 0) then record = keys.record_of(name) end
      policy = record and release_record(id, name, record, succeeded) and record.policy
    end
    if policy then
      freed[#freed + 1] = name
      if policy.name == 'unique' then
        lock_names[#lockers + 1], lockers[#lockers + 1] = locks.PREFIX .. name, id
      end
    end
  end
  if #freed > 0 then call('HDEL', Q .. 'keys', unpack(freed)) end
  if #lockers > 0 then locks.unlock_all(lock_names, lockers) end
end

local function release_key(id, name, succeeded)
  release_all({ id }, { name }, succeeded)
end

-- Gives up the task's key, or its place in the key's line, or its timed lock.
local function for_task(task, succeeded)
  if task.name then
    release_key(task.id, task.name, succeeded)
  elseif task.lock then
    locks.unlock_all({ task.lock }, { task.id })
  end
end

local function is_out_of_skips()
  return skips_left <= 0
end

-- For a holder that Go's tools have ended. Go notes a success only to the second, rounded down.
local function ended_elsewhere(name, record, state)
  if record.policy.name == 'unique' and call('PTTL', locks.PREFIX .. name) >= 0 then
    -- The lock has since been taken as a timed one, perhaps under the same id.
    return call('HDEL', Q .. 'keys', name)
  end
  local completed_s
  if state == 'completed' then
    local message = require('runtime/message')
    completed_s = select(2, message.open(record.holder))[message.COMPLETED_AT]
  end
  release_key(record.holder, name, completed_s and (completed_s + 1) * 1000)
end

return {
  all = release_all,
  key = release_key,
  for_task = for_task,
  is_out_of_skips = is_out_of_skips,
  ended_elsewhere = ended_elsewhere,
}
