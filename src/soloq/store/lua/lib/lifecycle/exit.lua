-- Ends tasks and deletes their records. Most successes skip it, through fast_path.lua or completed.keep_quickly().
-- To act whenever a task ends, see exit_hooks.lua.

local tasks = require('lifecycle/tasks')

-- For each outcome, the state that keeps the task's record. With false the record is deleted.
local STATE_AFTER = {
  succeeded = 'completed', -- only if it has a retention
  failed = 'archived', -- it has no retry left
  archived = 'archived', -- by an operator, or because it cannot run
  cancelled = 'archived',
  revoked = false, -- by its handler
  deleted = false, -- by an operator, or for a new task that reuses its id
  absorbed = false, -- a follow-up, whose message the key's holder took over
  aggregated = false, -- a member of a group
  expired = false, -- a completed or archived record that is past its time
  lost = false, -- its message is missing
}

local CANCELLED = 'soloq: task cancelled'

local leave

-- Deletes the given members of `archived` or `completed`, and their tasks. Returns how many had a task.
local function expire(state, ids)
  if #ids == 0 then return 0 end
  local count = 0
  for _, id in ipairs(ids) do
    local task = tasks.load(id)
    if task and task.state == state then
      leave(task, 'expired')
      count = count + 1
    end
  end
  if state == 'archived' then
    require('lifecycle/archive').remove(unpack(ids))
  else
    call('ZREM', Q .. state, unpack(ids))
  end
  return count
end

-- Go's tools show only the error, so it tells of the cancel, unless that would overwrite a real one.
local function note_cancel(id)
  local message = require('runtime/message')
  local last = message.read_text(call('HGET', TASK .. id, 'msg') or '', message.ERROR)
  if last == '' or last == CANCELLED then message.note_error(id, CANCELLED) end
end

local function keep_record(task, state, retention, outcome)
  local id = task.id
  local hash = TASK .. id
  local completed = require('lifecycle/completed')
  if state == 'archived' then
    completed.clear_live_fields(hash)
    -- Go may archive the task again, so `ended` counts only while its second is the task's score in the archive.
    call('HSET', hash, 'state', state, 'ended', outcome .. ' ' .. int_string(now_s))
    return require('lifecycle/archive').add(id, outcome == 'cancelled', task.run)
  end
  call('ZADD', Q .. state, completed.write(hash, call('HGET', hash, 'msg'), retention), id)
end

-- `task` is from tasks.load(), and the caller takes it out of its list or set. A task whose record is kept comes
-- here again when that is deleted: `task.state` is then 'completed' or 'archived'.
-- `details` has `retention` (seconds) for 'succeeded', and `successor` (an id) for 'absorbed' and 'aggregated'.
function leave(task, outcome, details)
  local state, retention = STATE_AFTER[outcome], details and details.retention
  if state == nil then error('unknown outcome ' .. tostring(outcome)) end
  if outcome == 'cancelled' then note_cancel(task.id) end

  -- As in Go, a timed lock outlasts a failure. A follow-up has left its line before it is absorbed.
  local keeps_timed_lock = outcome == 'failed' or outcome == 'archived'
  if outcome ~= 'absorbed' and (task.name or (task.lock and not keeps_timed_lock)) then
    require('unique/release').for_task(task, outcome == 'succeeded')
  end

  if task.watched or task.run or (retention and retention >= constants.PIN) then
    retention = require('workflows/hooks').leave(task, outcome, details, state)
  end
  local is_kept = state == 'archived' or (state and retention)
  if task.exit_hooks then require('lifecycle/exit_hooks').run(task, outcome, is_kept and state) end

  if is_kept then
    keep_record(task, state, retention, outcome)
  else
    if task.tags then require('tags/index').remove(task.id, task.tags) end
    -- A long run's hash has many fields.
    call('UNLINK', TASK .. task.id)
  end
  if task.awaited then publish('finished', task.id) end
end

-- For an id whose hash has no message, if it has a hash at all.
local function discard(id)
  leave(tasks.load(id) or { id = id }, 'lost')
end

return {
  leave = leave,
  expire = expire,
  discard = discard,
}
