-- Starts a step: admits its task or finds the one that holds its key, and watches that.
-- The field `sole` of a task has the token of the run that created it, until another request meets it.

local admit = require('lifecycle/admit')
local message = require('runtime/message')
local pins = require('workflows/pins')
local place = require('lifecycle/place')
local tasks = require('lifecycle/tasks')
local watches = require('workflows/watches')

-- A step that is repeated runs its archived task again, so that a child workflow too keeps its successes.
-- One that failed has served its delay already.
local function run_again(task, new_task)
  local archive = require('lifecycle/archive')
  local delay = new_task.delay and archive.was_cancelled(task.id, archive.time_of(task.id)) and new_task.delay
  if admit.again(task, new_task.at or (delay and now + delay)) then return false end
  place.unlist(task.id, task.state)
  local hash = TASK .. task.id
  call('HSET', hash, 'msg', call('HGET', hash, 'msg') .. message.number_field(message.RETRIED, 0))
  return true
end

-- Returns the task's id and how the step came by it, and the time that its key still cools, if it does.
local function find_task(new_task, msg)
  -- A task that has the step's own id was made by an attempt that a failover has since undone.
  local own = not new_task.chosen and tasks.find(new_task.id)
  if own then return own.id, 'created' end
  local earlier = new_task.repeats and tasks.find(new_task.repeats)
  if earlier and earlier.state ~= 'archived' then return earlier.id, 'joined' end
  if earlier and not earlier.watched and run_again(earlier, new_task) then return earlier.id, 'created' end
  local met = admit.task(new_task, msg)
  if not met then return new_task.id, 'created' end
  local outcome, id, state, frees_in = unpack(met)
  if outcome == 'replaced' then return id, outcome end
  if state or outcome ~= 'duplicate' then return id, 'joined' end
  if new_task.rule and require('unique/keys').cooling_of(new_task.name) then return id, 'joined', frees_in end
  -- A timed lock whose task is gone leaves nothing to join. Had soloq deleted the task, the lock would be free.
  local lock = require('unique/locks').PREFIX .. new_task.name
  if call('GET', lock) ~= id then return id, 'joined', frees_in end
  call('DEL', lock)
  return find_task(new_task, msg)
end

-- Whether waiting for the task means waiting for a run, which may in turn wait for the caller.
local function leads_to_run(task, run_id)
  local record = task.parked and task.name and require('unique/keys').record_of(task.name)
  local holder = record and tasks.load(record.holder) or task
  return holder.run or holder.id == run_id
end

-- Makes sure that a live task's end is heard, whoever runs it.
local function watch(task, name, watcher, how, own_tags)
  if not task.watched and how ~= 'fresh' then pins.add(task.id) end
  watches.link(task, watcher)
  -- An old client can replace the message, and the pin with it.
  if how ~= 'fresh' or task.name then require('lifecycle/fast_path').disable(task.id) end
  -- A server that is running it has read the message already, so Go or soloq 0.1.0 may leave no trace of it.
  how = (how == 'fresh' and 'created') or (task.state == 'active' and 'unsure') or how
  watches.index(name, watcher .. cmsgpack.pack(task.id, how) .. (own_tags and cmsgpack.pack(own_tags) or ''))
end

-- `new_task` is as for admit, with a pinned message, and with the `repeats` and `own_tags` of AdmitParams.
-- Returns the task's id, how the step came by it, and whether that may have closed a cycle.
local function step(token, run_id, name, watcher, new_task, msg)
  new_task.id, new_task.run = new_task.id or name, token
  local is_new = not new_task.repeats and call('EXISTS', TASK .. new_task.id) == 0
  local id, how, cools = find_task(new_task, msg)
  local task = tasks.load(id)
  if not task then
    watches.tell(watcher, cools and 'cooling' or 'lost', id, 'it was deleted')
  elseif not tasks.LIVE[task.state] then
    local status, data = watches.outcome_of(task)
    watches.tell(watcher, status, id, data)
  else
    if how == 'created' then call('HSET', TASK .. id, 'sole', token) end
    watch(task, name, watcher, is_new and how == 'created' and 'fresh' or how, new_task.own_tags)
    return id, how, (how ~= 'created' or task.parked) and leads_to_run(task, run_id)
  end
  return id, how, false
end

return { step = step, watch = watch }
