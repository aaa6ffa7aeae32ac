-- Enqueues a schedule's tasks for an operator. request: {name, is_stored, is_backfill, tasks (AdmitParams)}.
-- Their messages are ARGV[2...]. Returns each task's conflict, or an empty list. Returns 0 if the schedule is gone.

local admit = require('lifecycle/admit')
local receipt = require('runtime/receipt')
local states = require('schedules/state')

return receipt.once(function()
  respect_maxmemory()
  if request.is_stored and not states.load(request.name).version then return 0 end
  -- A backfill's tasks line up for their key. A holder with another policy would refuse or merge them.
  local key = request.is_backfill and request.tasks[1].name
  local record = key and require('unique/keys').load_and_repair(key)
  if record and record.policy.name ~= 'serial' then return { admit.conflict('duplicate', record.holder) } end
  local conflicts = {}
  for index, task in ipairs(request.tasks) do
    local conflict = admit.task(task, ARGV[index + 1])
    if request.is_stored and (not conflict or conflict[1] == 'replaced') then
      states.add_to_history(request.name, conflict and conflict[2] or task.id)
    end
    conflicts[index] = conflict or {}
  end
  return conflicts
end)
