-- What the core and workflows tell streams.

local log = require('streams/log')

local ENDINGS = { succeeded = 'succeeded', failed = 'failed', archived = 'failed', cancelled = 'cancelled' }

-- For exit.leave(), with a task that has a stream.
local function ended(task, outcome)
  if outcome == 'absorbed' then
    -- Its readers follow its alias.
    log.open(require('unique/keys').record_of(task.name).holder)
    publish('streams', task.id)
  elseif require('lifecycle/tasks').LIVE[task.state] then
    log.finish(task.id, ENDINGS[outcome] or 'deleted')
  end
end

-- Adds the JSON values that a run's body emitted. Returns the other queue to which they must be relayed, if any.
local function emit(run_id, values)
  local routing = require('streams/routing')
  local target, queue, step = routing.destination(run_id)
  local start, entries = log.entry('d', (target ~= run_id or queue ~= '') and run_id or '', ''), {}
  for index = 1, #values do entries[index] = start .. values[index] end
  routing.send(entries, target, queue, step)
  return queue ~= '' and queue
end

-- For a step that runs again. If the archive had dropped its record, nothing else shows that it may have emitted.
local function repeated(id)
  call('HSETNX', TASK .. id, 'emitted', cmsgpack.pack(0, 0))
end

-- The run goes on without its steps from `first` to before `stop`, so what they still emit is dropped.
local function mute(run_id, token, first, stop)
  require('streams/routing').mute(run_id, token, first, stop)
end

return { mute = mute, ended = ended, emit = emit, repeated = repeated }
