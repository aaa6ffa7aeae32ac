-- Acts on as many of the ids ARGV[2...] as one call allows. request: {action, at or delay, and
-- state, filter and only (the key of a set of ids) if only such tasks are meant}.
-- Returns {how many it took, how many running ones it asked to stop, then {id, reason...} for each that was refused}.

local actions = require('inspect/actions')
local budget = require('inspect/budget')
local receipt = require('runtime/receipt')
local tasks = require('lifecycle/tasks')
local try = require('inspect/try')

-- Why the task is not one that the caller saw, if it is not.
local function mismatch(id, task)
  if not task then return { 'missing', id, false } end
  if request.state and task.state ~= request.state then return { 'moved', task.id, task.state } end
  -- An id that was merged leads to another task.
  if request.state and task.id ~= id then return { 'missing', id, false } end
  if request.only and call('SISMEMBER', request.only, id) == 0 then return { 'missing', id, false } end
  if request.filter and not require('inspect/filter').matches(id, request.filter) then
    return { 'missing', id, false }
  end
end

ignore_maxmemory()
return receipt.once(function()
  local reply = { 0, 0 }
  for index = 2, #ARGV do
    if budget.is_spent() then break end
    local id = ARGV[index]
    local task = try('HLEN', TASK .. id) and tasks.find(id)
    local refused = mismatch(id, task) or actions.apply(task)
    if refused then
      append(reply, { id, unpack(refused, 1, 3) })
    elseif task.ends_later then
      reply[2] = reply[2] + 1
    end
    reply[1] = index - 1
  end
  return reply
end)
