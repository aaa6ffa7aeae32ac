-- Checks that start from a task's hash: that it is whole, and listed where its state says.

local actions = require('inspect/actions')
local admit = require('lifecycle/admit')
local budget = require('inspect/budget')
local exit = require('lifecycle/exit')
local findings = require('doctor/findings')
local keys = require('unique/keys')
local lease = require('lifecycle/lease')
local message = require('runtime/message')
local pending = require('lifecycle/pending')
local place = require('lifecycle/place')
local states = require('inspect/states')
local tasks = require('lifecycle/tasks')
local try = require('inspect/try')

local function is_in_a_group(id, group)
  if call('ZSCORE', Q .. 'g:' .. group, id) then return true end
  local sets = call('ZRANGE', Q .. 'aggregation_sets', 0, MAX_BATCH)
  budget.spend(#sets / 10)
  for _, set in ipairs(sets) do
    if try('ZSCORE', set, id) then return true end
  end
  return #sets > MAX_BATCH
end

local function archive_with_note(id, note)
  message.note_error(id, 'soloq: ' .. note)
  local task = tasks.load(id)
  actions.unlist(task)
  exit.leave(task, 'archived')
end

local function relist(id, state, group, parked)
  if state == 'pending' then
    pending.add(id)
  elseif state == 'active' then
    call('LPUSH', Q .. 'active', id)
    call('ZADD', Q .. 'lease', 'NX', lease.score_in(-1), id)
  elseif state == 'aggregating' then
    place.join_group(id, group)
  elseif state == 'completed' then
    call('ZADD', Q .. state, int_string(now_s + math.min(select(2, message.open(id))[message.RETENTION] or 0, 1e9)), id)
  elseif state == 'archived' then
    -- Go's inspector trims the archive and leaves the records behind.
    require('lifecycle/archive').add(id)
  elseif state == 'scheduled' and parked then
    place.add_timed(state, place.PARKED_SCORE, id)
  else
    archive_with_note(id, 'its due time was lost')
  end
end

local function check_pending(id)
  if try('HGET', TASK .. id, 'state') == 'pending' and not states.contains(id, 'pending') then
    if findings.report('unlisted', id) then relist(id, 'pending') end
  end
end

local function check_parked(task)
  local readable, record = pcall(keys.record_of, task.name)
  if not readable or (record and record.holder == task.id) then return end
  if try('ZSCORE', Q .. 'line:' .. task.name, task.id) or not findings.report('stranded', task.id) then return end
  place.unlist(task.id, task.state)
  if admit.again(task) then archive_with_note(task.id, 'it lost its place behind its uniqueness key') end
end

-- The caller gets the message to judge, and whether the task should be in the pending list as it read that.
local function check_hash(id)
  local hash = TASK .. id
  if call('PTTL', hash) >= 0 and findings.report('expiring', id) then call('PERSIST', hash) end
  local msg, state, group, parked, since =
    unpack(call('HMGET', hash, 'msg', 'state', 'group', 'parked', 'pending_since'))
  if not msg then
    if not findings.report('no_message', id) then return end
    -- A record that cannot be read cannot be released either. Its own check repairs it.
    if not pcall(keys.record_of, call('HGET', hash, 'key') or '') then call('HDEL', hash, 'key') end
    exit.discard(id)
    return
  end
  budget.spend_on_bytes(#msg)
  append(findings.extras, { id, msg, state == 'pending' and (tonumber(since) or 0) / 1e6 <= request.began })
  if not tasks.LIVE[state] and not states.FINISHED[state] then
    if not findings.report('no_state', id) then return end
    call('HSET', hash, 'state', 'archived')
    return archive_with_note(id, 'its state was lost')
  end
  if state == 'aggregating' and not group then
    if findings.report('no_state', id) then archive_with_note(id, 'its group was lost') end
    return
  end
  local listed = state == 'pending' or (state == 'aggregating' and is_in_a_group(id, group))
    or (state ~= 'aggregating' and states.contains(id, state))
  if not listed and findings.report('unlisted', id) then relist(id, state, group, parked) end
  require('doctor/tenancy_checks').check_task(id)
  if message.read_number(msg, message.RETENTION) >= constants.PIN then require('workflows/hooks').check_pin(id) end
  local task = parked and state == 'scheduled' and tasks.load(id)
  if task and task.name then check_parked(task) end
end

-- request.digest is that of the message as the caller read it.
local function check_message(id)
  local msg = try('HGET', TASK .. id, 'msg')
  if not msg or redis.sha1hex(msg) ~= request.digest or not findings.report(request.code, id) then return end
  if request.code == 'misnamed' then
    local names = message.text_field(message.ID, id) .. message.text_field(message.QUEUE, request.queue)
    return call('HSET', TASK .. id, 'msg', msg .. names)
  end
  call('HSET', TASK .. id, 'msg', message.set_aside(id, msg))
  local state = call('HGET', TASK .. id, 'state')
  if (tasks.LIVE[state] and state ~= 'active') or state == 'completed' then
    archive_with_note(id, 'its message was unreadable')
  end
end

return {
  check_pending = check_pending,
  check_hash = check_hash,
  check_message = check_message,
}
