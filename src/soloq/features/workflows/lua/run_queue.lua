-- What workers ask of the queue that has a run, outside an exchange. request: {action, ...}.

local journal = require('workflows/journal')
local receipt = require('runtime/receipt')

local STEP_QUEUE_IDLE = 2 * 3600 * 1000
local TIDY_EVERY = 1000
local actions = {}

local function holds_lease(id, token)
  local state, owner, cancelled = unpack(call('HMGET', TASK .. id, 'state', 'owner', 'cancel'))
  return state == 'active' and not cancelled and tonumber(string.match(owner or '', '[%d.]+$')) == token
end

-- Applies an update in the middle of an attempt. Returns whether it did, and whether a cycle may have been closed.
function actions.record()
  return receipt.once(function()
    if not holds_lease(request.id, request.lease) then return { 0, 0 } end
    local runs, run = require('workflows/run'), journal.load(request.id, true)
    local update = request.update
    if runs.is_void(run, update) then return { 0, 0 } end
    -- A leap of the clock can end a receipt. Applied twice, the update would leave the run waiting for ever.
    if update.records > 0 and run.stamp == update.stamp and run.next == update.next then return { 1, 1 } end
    return { 1, runs.apply(run, 2, update) and 1 or 0 }
  end)
end

-- Journals the outcomes ARGV[2...] of steps in another queue.
function actions.deliver()
  for index = 2, #ARGV do
    local run_id, token, number, status, id, data, failures, at = cmsgpack.unpack(ARGV[index])
    local run = journal.waiting(run_id, token, number)
    if run and call('HDEL', TASK .. run_id, 'open:' .. number) == 1 then
      journal.add_outcome(run, number, status, id, data, failures, at)
    end
  end
  return 0
end

-- Runs a run again with an operator's choice, the record ARGV[2]. Returns nothing, or why not.
function actions.run_again()
  return receipt.once(function()
    local tasks, message = require('lifecycle/tasks'), require('runtime/message')
    local task = tasks.load(request.id)
    local run = task and not tasks.LIVE[task.state] and journal.load(task.id)
    if not run or run.token ~= request.token or run.next ~= request.next then return { 'moved' } end
    local deadline = message.read_number(call('HGET', TASK .. task.id, 'msg'), message.DEADLINE)
    local is_undoing = run.phase == constants.UNDOING
    if deadline > 0 and deadline <= now_s and not is_undoing then return { 'expired' } end
    return require('workflows/endings').run_again(task, nil, not is_undoing and ARGV[2]) or {}
  end)
end

-- Other tools delete and move runs with no look at the lists of runs.
local function tidy_lists()
  local state, runs = Q .. 'collecting', require('workflows/run')
  local lists = runs.LISTS
  if not request.at_once and now < (tonumber(call('HGET', state, 'tidy')) or 0) then return end
  for index, list in ipairs(lists) do
    local page = call('ZSCAN', list, call('HGET', state, index) or '0', 'COUNT', 50)
    for position = 1, #page[2], 2 do
      local id = page[2][position]
      local its_state, token = unpack(call('HMGET', TASK .. id, 'state', 'run'))
      local belongs = token and (its_state == 'archived' and 2 or its_state == 'completed' and 3 or 1)
      if belongs ~= index then
        for _, each in ipairs({ list, runs.HELD, runs.UNDO_FAILED }) do call('ZREM', each, id) end
        if belongs then call('ZADD', lists[belongs], int_string(now), id) end
      end
    end
    call('HSET', state, index, page[1], 'tidy', int_string(now + TIDY_EVERY))
  end
  call('EXPIRE', state, 600)
end

-- Drops the jobs ARGV[2...], which are done. `in_use` are the step queues in which tasks are still watched.
-- Returns more jobs, and the queues in which this one's runs have lately had steps.
function actions.round()
  if #ARGV > 1 then call('ZREM', Q .. 'run_jobs', unpack(ARGV, 2)) end
  tidy_lists()
  local queues = Q .. 'step_queues'
  for _, queue in ipairs(request.in_use) do call('ZADD', queues, 'XX', int_string(now), queue) end
  local names = call('ZRANGE', queues, 0, -1)
  call('ZREMRANGEBYSCORE', queues, '-inf', int_string(now - STEP_QUEUE_IDLE))
  return { require('workflows/jobs').take(50, request.at_once), names }
end

ignore_maxmemory()
return actions[request.action]()
