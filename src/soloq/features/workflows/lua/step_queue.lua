-- What the workers of a run's queue ask of a queue that has its steps. request: {action, ...}.
-- `run_queue` is '' if it is this one.

local receipt = require('runtime/receipt')
local watches = require('workflows/watches')

local TURN_MS = 2000
local UNDELIVERED = watches.undelivered(request.run_queue or '')
-- The lease of the run's attempt cannot be checked from here. So an attempt that finds steps missing notes that they
-- are its own to start, and a frozen one before it cannot start them again when they have ended.
local TAKEN_OVER, TAKEN_OVER_KEPT = Q .. 'taken_over:' .. (request.token or ''), 7 * 86400
local actions = {}

local function is_attached(name)
  return call('HEXISTS', watches.INDEX, name) == 1 or call('HEXISTS', UNDELIVERED, name) == 1
end

-- Starts the steps `numbers`, whose messages are ARGV[2...], unless they have been.
-- Returns whether a cycle may have been closed, then {number, how, id} for each whose task has an id of its own.
function actions.attach()
  return receipt.once(function()
    respect_maxmemory()
    local token, reply = request.token, { 0 }
    local has_takeovers = call('EXISTS', TAKEN_OVER) == 1
    for index, number in ipairs(request.numbers) do
      local name, taker = watches.name_of(token, number), has_takeovers and call('HGET', TAKEN_OVER, number)
      if not is_attached(name) and (not taker or taker == request.attempt) then
        local watcher = cmsgpack.pack(token, request.run_queue, request.run_id, number)
        local new_task = request.params[index] or {}
        local id, how, cycles = require('workflows/attach').step(token, false, name, watcher, new_task, ARGV[index + 1])
        if id ~= name then append(reply, { number, how, id }) end
        if cycles then reply[1] = 1 end
      end
    end
    require('workflows/jobs').announce(request.run_queue, 'poll')
    return reply
  end)
end

-- Returns those of `numbers` that are neither watched nor waiting to be delivered, and takes them over.
function actions.missing()
  local missing = {}
  for _, number in ipairs(request.numbers) do
    if not is_attached(watches.name_of(request.token, number)) then
      append(missing, number)
      call('HSET', TAKEN_OVER, number, request.attempt)
    end
  end
  if #missing > 0 then call('EXPIRE', TAKEN_OVER, TAKEN_OVER_KEPT) end
  return missing
end

-- One worker at a time carries them. The turn only saves work: a second delivery changes nothing.
local function read_undelivered()
  local turn, found, size = Q .. 'carrier:' .. request.run_queue, {}, 0
  if (call('GET', turn) or request.worker) ~= request.worker and not request.at_once then return found end
  for _, name in ipairs(call('HRANDFIELD', UNDELIVERED, MAX_BATCH / 2)) do
    if size > 2 ^ 20 then break end
    local outcome = call('HGET', UNDELIVERED, name)
    found[#found + 1], found[#found + 2], size = name, outcome, size + #outcome
  end
  if #found == 0 then call('DEL', turn) elseif request.worker then call('SET', turn, request.worker, 'PX', TURN_MS) end
  return found
end

-- Drops the outcomes ARGV[2...], which were delivered. Returns whether it found tasks that had ended,
-- whether any task is watched, names and outcomes in turn, and whether events wait for the runs' streams.
function actions.collect()
  if #ARGV > 1 then call('HDEL', UNDELIVERED, unpack(ARGV, 2)) end
  local found = require('workflows/collect').all(request.at_once)
  local outcomes = request.run_queue ~= '' and read_undelivered() or {}
  local has_events = call('EXISTS', Q .. 'relay:' .. request.run_queue)
  return { found and 1 or 0, call('EXISTS', watches.INDEX), outcomes, has_events }
end

-- Returns the number to go on from.
function actions.release()
  return require('workflows/release').range(request.kind, request.token, request.first, request.stop)
end

-- See hooks.before_action().
function actions.bar()
  for _, id in ipairs(request.ids) do
    if call('HGET', TASK .. id, 'state') == 'archived' or watches.owes_undo(id) then
      call('HSET', TASK .. id, 'barred_by', request.run_id)
    end
  end
  return 0
end

-- Ends the watch `name`, and with `error` fails its step.
function actions.drop()
  local entry = call('HGET', watches.INDEX, request.name)
  if not entry then return 0 end
  local watch = watches.read(request.name, entry)
  require('workflows/release').one(watch)
  if request.error then watches.tell(watch.watcher, 'failed', watch.id, request.error) end
  return 1
end

ignore_maxmemory()
return actions[request.action]()
