-- The runs that wait for the tasks of this queue.
--
-- A watcher is the MessagePack of its run's token, queue ('' for this one) and id, and its step's number. A task's
-- field `watched` has its one watcher, or '*' if they are in the set `watchers:ID`. The hash `watches` has each
-- watcher under its name, TOKEN-NUMBER, and then the task's id and how it was attached, unless the step created it
-- under that name, and any tags of the step's own. So a watch outlasts a task that another tool deletes.
-- An outcome for a run of another queue waits under the same name in the hash undelivered(QUEUE).

local journal = require('workflows/journal')

local INDEX, MANY = Q .. 'watches', '*'
local tells_left = 300
local added, removed, announced

local function flush()
  if added then call('HSET', INDEX, unpack(added)) end
  if removed then call('HDEL', INDEX, unpack(removed)) end
  added, removed = nil, nil
end

-- The key has its name from format 1. It has nothing to do with the outbox of SQL rows.
local function undelivered(run_queue)
  return Q .. 'outbox:' .. run_queue
end

local function name_of(token, number)
  return string.format('%s-%d', token, number)
end

-- A name is never added again once it was removed, so the two buffers cannot conflict.
local function index(name, entry)
  if added and #added >= 2 * MAX_BATCH then flush() end
  if not added then
    added = {}
    on_commit(flush)
  end
  local count = #added
  added[count + 1], added[count + 2] = name, entry
end

local function unindex(name)
  if removed and #removed >= 2 * MAX_BATCH then flush() end
  if not removed then
    removed = {}
    on_commit(flush)
  end
  removed[#removed + 1] = name
end

-- An entry of `watches` as a table.
local function read(name, entry)
  local token, queue, run_id, number, id, how, own_tags = cmsgpack.unpack(entry)
  return {
    name = name, watcher = cmsgpack.pack(token, queue, run_id, number), token = token, queue = queue,
    run_id = run_id, number = number, id = id or name, how = how or 'created', own_tags = own_tags,
  }
end

local function set_of(id)
  return Q .. 'watchers:' .. id
end

local function make_set(task)
  if task.watched and task.watched ~= MANY then call('SADD', set_of(task.id), task.watched) end
  call('HSET', TASK .. task.id, 'watched', MANY)
end

local function link(task, watcher)
  if not task.watched then return call('HSET', TASK .. task.id, 'watched', watcher) end
  if task.watched ~= MANY then make_set(task) end
  call('SADD', set_of(task.id), watcher)
end

local function is_linked(task, watcher)
  return task.watched == watcher or (task.watched == MANY and call('SISMEMBER', set_of(task.id), watcher) == 1)
end

-- Returns whether it was the task's last watcher.
local function unlink(task, watcher)
  if task.watched == MANY then
    call('SREM', set_of(task.id), watcher)
    if call('EXISTS', set_of(task.id)) == 1 then return false end
  end
  call('HDEL', TASK .. task.id, 'watched')
  return true
end

-- Whether a live task has been cancelled, or is a run that is being undone.
local function is_stopping(task)
  local run = task.run and journal.load(task.id)
  return task.cancel or (run and (run.cancels > 0 or run.phase == constants.UNDOING))
end

local function owes_undo(id)
  local run = journal.load(id)
  return run and run.phase == constants.UNDOING
end

-- Gives one watcher its step's outcome, which ends the watch. `failures` are the task's failed attempts.
local function tell(watcher, status, id, data, failures)
  local token, queue, run_id, number = cmsgpack.unpack(watcher)
  local name = name_of(token, number)
  if id == name then id = '' end
  unindex(name)
  if queue == '' then
    local run = journal.waiting(run_id, token, number)
    if run then journal.add_outcome(run, number, status, id, data, failures) end
    return
  end
  local outcome = cmsgpack.pack(run_id, token, number, status, id, data, failures or false, journal.AT)
  call('HSET', undelivered(queue), name, outcome)
  announced = announced or {}
  if not announced[queue] then require('workflows/jobs').announce(queue) end
  announced[queue] = true
end

-- Returns whether any are left in the set.
local function tell_some(set, status, id, data, failures)
  local cost = 1 + #data / 4096
  if tells_left <= 0 then return true end
  for _, watcher in ipairs(call('SPOP', set, math.ceil(tells_left / cost))) do
    tells_left = tells_left - cost
    tell(watcher, status, id, data, failures)
  end
  return call('EXISTS', set) == 1
end

-- Watchers that are too many for one script wait in the list `untold`, with their outcome.
local function tell_many(id, status, data, failures)
  local set = set_of(id)
  if not tell_some(set, status, id, data, failures) or call('EXISTS', set) == 0 then return end
  local rest = 'untold:' .. int_string(now_us) .. ':' .. id
  call('RENAME', set, Q .. rest)
  call('RPUSH', Q .. 'untold', cmsgpack.pack(rest, status, id, data))
  local _, queue = cmsgpack.unpack(call('SRANDMEMBER', Q .. rest))
  require('workflows/jobs').announce(queue ~= '' and queue)
end

-- Goes on with those. Returns whether there were any.
local function tell_untold()
  local first = call('LINDEX', Q .. 'untold', 0)
  if not first then return false end
  local rest, status, id, data = cmsgpack.unpack(first)
  if not tell_some(Q .. rest, status, id, data) then call('LPOP', Q .. 'untold') end
  return true
end

local function failure_of(id, outcome)
  local message = require('runtime/message')
  local msg, traceback, traceback_of = unpack(call('HMGET', TASK .. id, 'msg', 'traceback', 'traceback_of'))
  local text = message.read_text(msg or '', message.ERROR)
  text = text ~= '' and text
  -- A Go server replaces the error, and knows nothing of the traceback.
  local is_current = text and traceback and traceback_of and string.sub(text, 1, #traceback_of) == traceback_of
  if not text or outcome == 'archived' or (outcome == 'cancelled' and text ~= 'soloq: task cancelled') then
    text = 'it was ' .. (outcome == 'cancelled' and outcome or 'archived') .. (text and ' after: ' .. text or '')
  end
  return text .. '\0' .. (is_current and traceback or '')
end

-- Whether a task that leaves while it waits has had no attempt. Go leaves no `pending_since` when it puts one back.
local function never_began(task)
  if task.run or (task.state ~= 'pending' and task.state ~= 'scheduled') then return false end
  local began, since, msg = unpack(call('HMGET', TASK .. task.id, 'began', 'pending_since', 'msg'))
  local message = require('runtime/message')
  return not (began or task.failures) and (since or task.state == 'scheduled')
    and message.read_number(msg or '', message.RETRIED) == 0
end

local LOST = { lost = 'its message was lost', aggregated = 'it was aggregated with its group' }

-- The status and the data for a task's watchers. `outcome` and `details` are those of exit.leave().
local function outcome_of(task, outcome, details)
  -- A supervisor that settles for a dead process does not have the result.
  if outcome == 'succeeded' and not details.retention then return 'again', '' end
  if outcome == 'succeeded' or task.state == 'completed' then
    return 'ok', details and details.result and ARGV[details.result] or call('HGET', TASK .. task.id, 'result') or ''
  elseif task.state == 'archived' or outcome == 'failed' or outcome == 'cancelled' or outcome == 'archived' then
    local status = never_began(task) and 'unstarted' or 'failed'
    if task.run then status = call('HEXISTS', TASK .. task.id, 'needs_choice') == 1 and 'cleaned_up' or 'run_failed' end
    if task.run and owes_undo(task.id) then status = 'undo_failed' end
    return status, failure_of(task.id, outcome)
  end
  return never_began(task) and 'deleted' or 'lost', LOST[outcome] or 'it was ' .. outcome
end

-- Entries of `watches` still name the old task, and its alias leads on.
local function hand_over(task, successor)
  local heir = require('lifecycle/tasks').load(successor)
  if task.watched ~= MANY then return link(heir, task.watched) end
  make_set(heir)
  call('SUNIONSTORE', set_of(successor), set_of(successor), set_of(task.id))
  call('UNLINK', set_of(task.id))
end

-- For a watched task that has ended.
local function ended(task, outcome, details)
  if outcome == 'absorbed' then return hand_over(task, details.successor) end
  local status, data = outcome_of(task, outcome, details)
  if task.watched == MANY then return tell_many(task.id, status, data, task.failures) end
  tell(task.watched, status, task.id, data, task.failures)
end

-- For exit.leave(), with a task that is watched or pinned. Returns its own retention, if it has one.
local function leave(task, outcome, details, state)
  if task.watched then ended(task, outcome, details) end
  local retention = details and details.retention
  if retention == constants.PIN then return end
  local pins = require('workflows/pins')
  if state == 'archived' or retention then
    call('HDEL', TASK .. task.id, 'watched', 'sole')
    pins.remove(task.id)
  end
  return retention and pins.own_retention(retention)
end

return {
  INDEX = INDEX,
  MANY = MANY,
  flush = flush,
  undelivered = undelivered,
  name_of = name_of,
  is_stopping = is_stopping,
  owes_undo = owes_undo,
  index = index,
  unindex = unindex,
  read = read,
  set_of = set_of,
  link = link,
  is_linked = is_linked,
  unlink = unlink,
  tell = tell,
  tell_untold = tell_untold,
  outcome_of = outcome_of,
  ended = ended,
  leave = leave,
}
