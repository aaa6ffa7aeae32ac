-- What an operator can do to one task. An action returns nothing, or why it was refused:
-- {reason, the id of the task in the way, that task's state}. `take_out` unlists the task.

local admit = require('lifecycle/admit')
local budget = require('inspect/budget')
local contents = require('inspect/contents')
local exit = require('lifecycle/exit')
local keys = require('unique/keys')
local message = require('runtime/message')
local pending = require('lifecycle/pending')
local pending_search = require('lifecycle/pending_search')
local place = require('lifecycle/place')
local states = require('inspect/states')
local stop = require('lifecycle/stop')
local tasks = require('lifecycle/tasks')

local STEP_ID = '^' .. string.rep('%x', 16) .. '%-%d+$'
local STEP_RESULT_KEPT = 7 * 86400

local by_name = {}

local function unlist(task)
  if task.state == 'pending' and not task.waits_for_turn then return pending_search.remove(task.id) end
  place.unlist(task.id, task.state, task.group)
end

local function waits_for_key(task)
  return task.parked and task.state == 'scheduled'
end

local function run_again(task, take_out)
  local hash = TASK .. task.id
  call('HDEL', hash, 'parked')
  local refused = admit.again(task)
  if refused then return refused end
  take_out(task)
  local msg, resets = call('HGET', hash, 'msg') or '', ''
  if message.read_number(msg, message.RETRIED) > 0 then resets = message.number_field(message.RETRIED, 0) end
  if task.state == 'completed' then
    resets = resets .. message.number_field(message.COMPLETED_AT, 0)
    call('HDEL', hash, 'result', 'progress')
  end
  -- Its failed run may be run again later, and would do the step a second time if it found no result.
  if string.find(task.id, STEP_ID) and message.read_number(msg, message.RETENTION) < STEP_RESULT_KEPT then
    resets = resets .. message.number_field(message.RETENTION, STEP_RESULT_KEPT)
  end
  if resets ~= '' then call('HSET', hash, 'msg', msg .. resets) end
end

local function is_past_deadline(id)
  local deadline = message.read_number(call('HGET', TASK .. id, 'msg') or '', message.DEADLINE)
  return deadline > 0 and deadline <= now_s
end

function by_name.run(task, take_out)
  -- A worker would archive it unstarted, and overwrite its error. Tasks that a worker releases must still get there.
  if not request.waits_for and is_past_deadline(task.id) then return admit.conflict('expired', task.id) end
  if waits_for_key(task) then
    local record, state = keys.load_and_repair(task.name)
    if record and record.holder ~= task.id then return admit.conflict('parked', record.holder) end
    task = tasks.load(task.id)
    if not task or state == 'pending' then return end
  end
  if states.FINISHED[task.state] then
    local refused = run_again(task, take_out)
    if refused then return refused end
  else
    take_out(task)
    pending.add(task.id)
  end
  -- Out of its group for good, or a retry would take it back there. Go names its lock only in the message.
  if task.group and task.lock then call('HSET', TASK .. task.id, 'unique_key', task.lock) end
  call('HDEL', TASK .. task.id, 'group', 'joined', 'cancel')
end

function by_name.archive(task, take_out)
  take_out(task)
  exit.leave(task, 'archived')
end

function by_name.delete(task, take_out)
  take_out(task)
  exit.leave(task, 'deleted')
end

function by_name.cancel(task, take_out)
  if task.state == 'active' then
    stop.ask(task.id, request.go_channel)
    return
  end
  -- Noting the error copies the message several times.
  budget.spend(1)
  budget.spend_on_bytes(contents.size_of(task.id))
  take_out(task)
  exit.leave(task, 'cancelled')
end

local function due_now(task)
  if waits_for_key(task) then return math.max(now, tonumber(task.parked) or 0) end
  if task.state ~= 'scheduled' and task.state ~= 'retry' then return now end
  return math.max(now, place.due_of(task.id, task.state))
end

-- How long the task's timed lock still lasts, if it holds one.
local function lock_left(task)
  local left = task.lock and call('GET', task.lock) == task.id and call('PTTL', task.lock)
  return left and left > 0 and left
end

function by_name.reschedule(task, take_out)
  local due = request.at or now + request.delay
  if waits_for_key(task) then
    call('HSET', TASK .. task.id, 'parked', int_string(math.ceil(due)))
    return
  end
  if task.state == 'pending' and due <= now then return end
  -- A timed lock counts from the due time.
  local left, later_by = lock_left(task), due - due_now(task)
  if left and later_by > 0 then call('PEXPIRE', task.lock, int_string(left + later_by)) end
  take_out(task)
  call('HDEL', TASK .. task.id, 'pending_since')
  if task.group and due <= now then return place.join_group(task.id, task.group) end
  place.at(task.id, due, task.state == 'retry' and 'retry' or 'scheduled')
end

-- An aggregator takes members out of their group while it works on them.
local function is_being_aggregated(task)
  return task.state == 'aggregating' and not call('ZSCORE', states.key_of('aggregating', task.group or ''), task.id)
end

-- Returns the refusal, if the task is a step that an action on a tag or a fair key leaves to its runs.
local function needed_by_run(task)
  local filter = task.watched and request.action ~= 'run' and request.filter
  local tag = filter and (filter.tag or (filter.fair_key and ''))
  if not tag or not tasks.LIVE[task.state] then return end
  local run_id, queue = require('workflows/hooks').run_that_needs(task, tag)
  if not run_id then return end
  call('HSET', TASK .. task.id, 'run_by', request.token)
  return { 'needed', run_id, queue }
end

-- request: {action, allowed (the states that allow it), go_channel, force}.
-- Returns the refusal, or nil and whether the task stays in its place.
-- Sets `task.ends_later` if the task was only asked to stop.
local function apply(task, take_out)
  budget.spend(task.name and 2 or 1)
  budget.spend_on_bytes(contents.size_of(task.id))
  if not request.allowed[task.state] then return admit.conflict('state', task.id) end
  if is_being_aggregated(task) then return admit.conflict('aggregated', task.id) end
  local answer, run_id
  if task.run or request.action == 'run' then
    answer, run_id = require('workflows/hooks').before_action(task, request.action)
  end
  task.ends_later = request.action ~= 'run' and (answer == true or task.state == 'active')
  if answer and answer ~= true then return admit.conflict(answer, run_id or task.id) end
  local is_taken_out = false
  local function take_out_and_note(taken)
    is_taken_out = true
    return (take_out or unlist)(taken)
  end
  local refused = not answer and by_name[request.action](task, take_out_and_note)
  if refused then return refused end
  return nil, not is_taken_out and tasks.state_of(task.id) == task.state
end

return {
  unlist = unlist,
  waits_for_key = waits_for_key,
  due_now = due_now,
  lock_left = lock_left,
  is_being_aggregated = is_being_aggregated,
  needed_by_run = needed_by_run,
  apply = apply,
}
