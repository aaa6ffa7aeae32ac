-- The short form of exit.leave(task, 'succeeded'), for many tasks at once and with no read of their hashes.
--
-- A task whose hash has the field `full_exit` must not take it. Finding those costs the others nothing: such a
-- task's lease never keeps its first score, and a changed score makes settling read the hash anyway.
-- With the value 'tags' the hash is read, but only to take the task out of the index of tags.

local new_list = require('runtime/new_list')

local last_score, last_nudged, last_token, last_owner

-- One microsecond away, and never a whole second, which would mean a Go server's lease.
local function nudged(score)
  if score ~= last_score then
    local step = string.sub(score, -6) == '999999' and -1e-6 or 1e-6
    last_score, last_nudged = score, string.format('%.6f', score + step)
  end
  return last_nudged
end

-- For an attempt whose lease's `score` is not its token. Returns whether it is still held, as lease.is_held() does,
-- whether a success must go through exit.leave(), and the task's field `tags`.
local function examine(worker, id, token, score)
  if not score or score % 1 == 0 then return false end
  if token ~= last_token then last_token, last_owner = token, string.format('%s:%.6f', worker, token) end
  local fields = call('HMGET', TASK .. id, 'owner', 'full_exit', 'tags')
  return fields[1] == last_owner, fields[2] and fields[2] ~= 'tags', fields[3]
end

-- Sends every end of this task through exit.leave(), even if it is running now. The task must exist.
-- A task that is being created can be given the field along with its others instead.
local function disable(id)
  call('HSET', TASK .. id, 'full_exit', '1')
  local token = string.match(call('HGET', TASK .. id, 'owner') or '', '[%d.]+$')
  if token and tonumber(token) == tonumber(call('ZSCORE', Q .. 'lease', id)) then
    call('ZADD', Q .. 'lease', nudged(token), id)
  end
end

-- `indexes` are those of attempts, whose ids are at ARGV[index + 1]. By the same index, `names` may have a
-- task's uniqueness key, or `timed_locks` its lock.
local function leave_all(indexes, names, timed_locks)
  local hashes, key_holders, key_names, lock_holders, lock_names = new_list(#indexes), nil, nil, nil, nil
  for position = 1, #indexes do
    local index = indexes[position]
    local id = ARGV[index + 1]
    hashes[position] = TASK .. id
    if names[index] then
      if not key_names then key_holders, key_names = new_list(#indexes), new_list(#indexes) end
      key_holders[#key_names + 1], key_names[#key_names + 1] = id, names[index]
    elseif timed_locks[index] then
      if not lock_names then lock_holders, lock_names = {}, {} end
      lock_holders[#lock_names + 1], lock_names[#lock_names + 1] = id, timed_locks[index]
    end
  end
  if lock_names then require('unique/locks').unlock_all(lock_names, lock_holders) end
  if key_names then require('unique/release').all(key_holders, key_names, true) end
  -- Last, since a key that starts to cool reads its task's payload.
  call('DEL', unpack(hashes))
end

return { nudged = nudged, examine = examine, disable = disable, leave_all = leave_all }
