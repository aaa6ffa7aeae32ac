-- Which steps an action on a tag must leave alone. A step has the tags of the run that created it, but it may be shared
-- with other runs, or be the clean-up after that run's cancel. So it is left to its runs, which end it if they can.

local budget = require('inspect/budget')
local journal = require('workflows/journal')
local watches = require('workflows/watches')

local MOST_CHECKED = 100

local function has_own_tag(watch, tag)
  return watch.own_tags and string.find('\n' .. watch.own_tags .. '\n', '\n' .. tag .. '\n', 1, true)
end

local function wants(run_id, token, number)
  local run = journal.waiting(run_id, token, number)
  return run and (run.cancels == 0 or number >= (tonumber(call('HGET', TASK .. run_id, 'stopped_before')) or 0))
end

-- The id and queue ('' for this one) of a run that waits for the task, and did not itself give its step the tag.
local function by_run(task, tag)
  watches.flush()
  local watchers = { task.watched }
  if task.watched == watches.MANY then watchers = call('SRANDMEMBER', watches.set_of(task.id), MOST_CHECKED + 1) end
  for index, watcher in ipairs(watchers) do
    budget.spend(0.2)
    local token, queue, run_id, number = cmsgpack.unpack(watcher)
    if index > MOST_CHECKED then return run_id, queue end
    -- A run of another queue cannot be read from here. It waits until its watch is released.
    if queue ~= '' or wants(run_id, token, number) then
      local name = watches.name_of(token, number)
      local watch = watches.read(name, call('HGET', watches.INDEX, name) or watcher)
      if not has_own_tag(watch, tag) then return run_id, queue end
    end
  end
end

return { by_run = by_run }
