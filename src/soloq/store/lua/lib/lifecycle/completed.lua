-- The record of a task that has ended, and in particular of one that has succeeded.

local bytes = require('runtime/bytes')
local message = require('runtime/message')

local COMPLETED_NOW = message.number_field(message.COMPLETED_AT, now_s)

-- Removes the fields that only a live task has.
local function clear_live_fields(hash)
  call('HDEL', hash, 'pending_since', 'owner', 'ahead', 'awaited', 'cancel', 'parked', 'crashes', 'unhandled_since',
    'limited_since')
end

local last_retention, last_score

-- Returns the task's score for the set `completed`. `...` are further fields for its hash.
local function write(hash, msg, retention, ...)
  if retention ~= last_retention then
    last_retention, last_score = retention, int_string(math.ceil(now / 1000) + retention)
  end
  bytes.add(#msg)
  clear_live_fields(hash)
  call('HSET', hash, 'state', 'completed', 'msg', msg .. COMPLETED_NOW, ...)
  return last_score
end

-- The short form of outcomes.apply(), for a success that only has to be kept. Returns false, with nothing changed,
-- if more must happen at this task's end.
local function keep_quickly(id, outcome)
  if outcome.run or outcome.progress or outcome.retention >= constants.PIN then return false end
  local hash = TASK .. id
  local msg, awaited, full_exit, name, lock, group, watched, run =
    unpack(call('HMGET', hash, 'msg', 'awaited', 'full_exit', 'key', 'unique_key', 'group', 'watched', 'run'))
  if not msg or (full_exit and full_exit ~= 'tags') or group or watched or run then return false end
  if name or lock then require('unique/release').for_task({ id = id, name = name, lock = lock }, true) end
  local score = outcome.result and write(hash, msg, outcome.retention, 'result', ARGV[outcome.result])
    or write(hash, msg, outcome.retention)
  require('lifecycle/place').add_timed('completed', score, id)
  require('runtime/counters').add(1, 0)
  if awaited then publish('finished', id) end
  return true
end

return { clear_live_fields = clear_live_fields, write = write, keep_quickly = keep_quickly }
