-- Stops the steps that a run no longer wants.
--   'stop' cancels each task that only this run wants, and the run hears of its end as usual. A task that others
--   want too goes on, and the run is told at once.
--   'release' is for a run that is gone. It cancels the same tasks, and ends the watches.

local budget = require('inspect/budget')
local pins = require('workflows/pins')
local tasks = require('lifecycle/tasks')
local watches = require('workflows/watches')

local function cancel(task, run_id)
  -- See hooks.before_action().
  if run_id then call('HSET', TASK .. task.id, 'barred_by', run_id) end
  if task.run and require('workflows/endings').cancel(task, 'cancel') then return end
  if task.state == 'active' then
    return require('lifecycle/stop').ask(task.id, require('workflows/jobs').PREFIX .. 'cancel')
  end
  if task.state == 'pending' and not task.waits_for_turn then
    require('lifecycle/pending_search').remove(task.id)
  else
    require('lifecycle/place').unlist(task.id, task.state, task.group)
  end
  require('lifecycle/exit').leave(task, 'cancelled')
end

-- Restores the retention of a task that has no watcher. A completed one moves to where it would have been.
local function unpin(task)
  local retention, completed_at = pins.remove(task.id)
  if not retention or task.state ~= 'completed' then return end
  -- Its key may need the record, to know when the task succeeded.
  if task.name then require('unique/keys').load_and_repair(task.name) end
  if retention == 0 then return require('lifecycle/exit').expire('completed', { task.id }) end
  call('ZADD', Q .. 'completed', int_string((completed_at or now_s) + retention), task.id)
end

-- `watch` is from watches.read().
local function release(watch)
  budget.spend(1)
  watches.unindex(watch.name)
  local task = tasks.find(watch.id)
  if not task or not watches.is_linked(task, watch.watcher) then
    return call('SREM', watches.set_of(watch.id), watch.watcher)
  end
  if not watches.unlink(task, watch.watcher) then return end
  task.watched = nil
  local is_sole = call('HGET', TASK .. task.id, 'sole') == watch.token
  call('HDEL', TASK .. task.id, 'sole')
  unpin(task)
  if is_sole and tasks.LIVE[task.state] then cancel(task) end
end

local function stop(watch)
  budget.spend(1)
  local task = tasks.find(watch.id)
  -- If another tool has ended it, collect.lua tells the run how.
  if not task or not tasks.LIVE[task.state] or not watches.is_linked(task, watch.watcher) then return end
  if call('HGET', TASK .. task.id, 'sole') == watch.token then return cancel(task, watch.run_id) end
  -- Others may have come to wait for it since an earlier stop.
  if watch.how == 'created' and watches.is_stopping(task) then return end
  release(watch)
  watches.tell(watch.watcher, 'failed', task.id, 'the run stopped waiting for it, and others still do')
end

-- Does the steps numbered from `first` up to `last`, as far as one script may. Returns the next number.
local function range(kind, token, first, last)
  for number = first, last - 1 do
    if budget.is_spent() then return number end
    budget.spend(0.05)
    watches.flush()
    local name = watches.name_of(token, number)
    local entry = call('HGET', watches.INDEX, name)
    if entry then (kind == 'stop' and stop or release)(watches.read(name, entry)) end
  end
  return last
end

-- Leaves to the workers of this queue what this script cannot do. `queue` is that of the steps, or '' for this one.
local function start(kind, token, first, last, queue)
  if queue == '' then first = range(kind, token, first, last) end
  if first < last then require('workflows/jobs').add({ kind, token, first, last, queue }) end
end

return { unpin = unpin, one = release, range = range, start = start }
