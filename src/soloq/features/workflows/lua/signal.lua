-- Journals a signal whose value is ARGV[2], and wakes the run if it waits for that name.
-- request: {id, name, crc (of the name), signal_id, version}.
-- Returns {the run's state or false, then 'stored', or why not: 'seen', 'ended', 'moved' or 'full'}.

local journal = require('workflows/journal')
local receipt = require('runtime/receipt')
local signals = require('workflows/signals')
local tasks = require('lifecycle/tasks')

local function store(task)
  local is_live, id, version = tasks.LIVE[task.state], request.signal_id, request.version
  local run = journal.load(task.id, is_live)
  if run and id and signals.has_had(run, id) then return 'seen' end
  if not is_live then return 'ended' end
  if version and version ~= tostring(run.signals) and version ~= run.signals .. '-' .. run.next then return 'moved' end
  if not signals.has_room(run, ARGV[2]) then return 'full' end
  signals.add(run, request.name, request.crc, ARGV[2], id)
  return 'stored'
end

return receipt.once(function()
  local task = tasks.find(request.id)
  return task and { task.state, store(task) } or { false, false }
end)
