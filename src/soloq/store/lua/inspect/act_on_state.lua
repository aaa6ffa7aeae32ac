-- One batch of an action on every task of a state. request: what inspect/walk takes, and {action, filter,
-- token (of the whole action), needed (only the steps that it has so far left to their runs),
-- only (the key that inspect/select filled)}.
-- Returns {the cursor or false at the end, looked at, done, asked to stop, then {id, reason...}
-- for each that was refused}.

local actions = require('inspect/actions')
local fingerprint = require('inspect/fingerprint')
local receipt = require('runtime/receipt')
local tasks = require('lifecycle/tasks')
local try = require('inspect/try')
local walk = require('inspect/walk')

local ENDS_TASKS = { archive = true, cancel = true, delete = true }
local state, group = request.state, request.group
local reply = { false, 0, 0, 0 }

-- Returns whether the id stays in its place.
local function visit(id, take_out)
  take_out = take_out or actions.unlist
  local hash = TASK .. id
  local counted = request.only and call('HGET', request.only, id)
  if request.only and not (counted and counted == fingerprint(id)) then return true end
  if request.filter and not require('inspect/filter').matches(id, request.filter) then return true end
  local exists = try('HEXISTS', hash, 'msg')
  if exists == 1 and state then call('HSETNX', hash, 'state', state) end
  local task = exists and tasks.load(id)
  if not task or task.state ~= (state or task.state) or (group and (task.group or group) ~= group) then
    take_out({ id = id, state = state, group = group })
    return false
  end
  if group and not task.group then task.group = group end
  if not ENDS_TASKS[request.action] then
    -- The walk can meet a task again that was moved, or was run and failed at once.
    if call('HGET', hash, 'run_by') == request.token then return true end
    call('HSET', hash, 'run_by', request.token)
  end
  if request.needed and call('HGET', hash, 'run_by') ~= request.token then return true end
  -- A cancelled run lives on to clean up, and may be met again in its next state.
  local cancels_run = task.run and (request.action == 'cancel' or request.action == 'archive')
  if cancels_run and call('HGET', hash, 'run_by') == 'done ' .. request.token then return true end
  local refused, stays = actions.needed_by_run(task), false
  if not refused then refused, stays = actions.apply(task, take_out) end
  if cancels_run and not refused then call('HSET', hash, 'run_by', 'done ' .. request.token) end
  if refused then append(reply, { id, unpack(refused, 1, 3) }) else reply[3] = reply[3] + 1 end
  if not refused and task.ends_later then reply[4] = reply[4] + 1 end
  return refused ~= nil or stays == true
end

ignore_maxmemory()
return receipt.once(function()
  reply[1], reply[2] = walk.next_batch(visit)
  return reply
end)
