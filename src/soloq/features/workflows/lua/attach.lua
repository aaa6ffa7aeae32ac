-- Starts a step: admits its task or finds the one that holds its key, and watches that.
-- The field `sole` of a task has the token of the run that created it, until another request meets it.

local admit = require('lifecycle/admit')
local pins = require('workflows/pins')
local tasks = require('lifecycle/tasks')
local watches = require('workflows/watches')

local FORGOTTEN = "the record of its child run is gone, so resuming would repeat that run's finished steps"
local RESUME = cmsgpack.pack({ 'choice' })

-- A step that is repeated runs its archived task again, so that a child workflow too keeps its successes.
-- One that failed has served its delay already. If a child needs a choice, its parent has been given one.
local function run_again(task, new_task)
  local archive = require('lifecycle/archive')
  local delay = new_task.delay and not task.run and archive.was_cancelled(task.id, archive.time_of(task.id))
  local choice = call('HEXISTS', TASK .. task.id, 'needs_choice') == 1 and RESUME
  return not require('workflows/endings').run_again(task, new_task.at or (delay and now + new_task.delay), choice)
end

-- Returns the task's id and how the step came by it, and the time that its key still cools, if it does.
local function find_task(new_task, msg)
  local own = not new_task.chosen and tasks.find(new_task.id)
  -- On a first try, an attempt that a failover has since undone made it.
  if own and not new_task.repeats then return own.id, 'created' end
  local earlier = new_task.repeats and tasks.find(new_task.repeats)
  if msg == '' and not (earlier and earlier.state == 'archived' and watches.owes_undo(earlier.id)) then
    -- It is only asked to finish its undoing, and someone has seen to that.
    return new_task.repeats, 'joined'
  end
  if new_task.resumes and not earlier then return new_task.repeats, 'forgotten' end
  earlier = earlier or own
  if earlier and (earlier.state ~= 'archived' or earlier.watched) then
    if earlier.watched then call('HDEL', TASK .. earlier.id, 'sole') end
    return earlier.id, earlier.id == new_task.id and not (earlier.watched or new_task.chosen) and 'created' or 'joined'
  end
  if earlier and run_again(earlier, new_task) then return earlier.id, 'created' end
  if msg == '' then return earlier.id, 'joined' end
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

-- Registers a watcher, so that the run is notified when the task ends, whoever runs it.
local function watch(task, name, watcher, how, own_tags)
  if not task.watched and how ~= 'fresh' then pins.add(task.id) end
  watches.link(task, watcher)
  if how ~= 'fresh' then require('lifecycle/fast_path').disable(task.id) end
  -- A server that is running it has read the message already, so a Go server may leave no trace of it.
  how = (how == 'fresh' and 'created') or (task.state == 'active' and 'unsure') or how
  watches.index(name, watcher .. cmsgpack.pack(task.id, how) .. (own_tags and cmsgpack.pack(own_tags) or ''))
end

-- `new_task` is as for admit, with a pinned message, and with the fields that AdmitParams has for steps.
-- Returns the task's id, how the step came by it, and whether that may have closed a cycle.
local function step(token, run_id, name, watcher, new_task, msg)
  new_task.id, new_task.run = new_task.id or name, not new_task.detached and token or nil
  local is_new = not new_task.repeats and call('EXISTS', TASK .. new_task.id) == 0
  local id, how, cools = find_task(new_task, msg)
  local task = tasks.load(id)
  if task and id == new_task.repeats then require('streams/hooks').repeated(id) end
  if how == 'forgotten' then
    watches.tell(watcher, how, id, FORGOTTEN)
    how = 'created'
  elseif new_task.detached then
    watches.tell(watcher, 'ok', id, '')
  elseif not task then
    watches.tell(watcher, cools and 'cooling' or 'lost', id, 'it was deleted')
  elseif not tasks.LIVE[task.state] then
    local status, data = watches.outcome_of(task)
    watches.tell(watcher, status, id, data, task.failures)
  else
    -- Unless it succeeds after all, the step then starts a task of its own.
    if how == 'joined' and msg ~= '' and watches.is_stopping(task) then how = 'after' end
    if how == 'created' then call('HSET', TASK .. id, 'sole', token) end
    watch(task, name, watcher, is_new and how == 'created' and 'fresh' or how, new_task.own_tags)
    return id, how, (how ~= 'created' or task.parked) and leads_to_run(task, run_id)
  end
  return id, how, false
end

return { step = step }
