-- Gives a task the payload ARGV[2], and moves it to the key that goes with that. request: {id, rule and old_name
-- (as the caller saw them), name, canonical, label}. ARGV[3] is added to the message: a header, or nothing.
-- Returns {} or {reason...}; "changed" means that the caller looks again.

local actions = require('inspect/actions')
local admit = require('lifecycle/admit')
local locks = require('unique/locks')
local message = require('runtime/message')
local receipt = require('runtime/receipt')
local release = require('unique/release')
local tasks = require('lifecycle/tasks')

-- Takes the new key for a task that is waiting. Returns a refusal, or whether it has to be admitted anew.
local function move_key(task, new_task)
  local refused, record = admit.examine_key(new_task, task.id)
  if refused then return refused end
  -- Looking at the key may have repaired other tasks, but never this one.
  if record or actions.waits_for_key(task) then return nil, true end
  new_task.lock_for = actions.lock_left(task) or nil
  release.for_task(task)
  admit.take_key(new_task, 0)
end

local function rename_key(task, new_task, lock)
  local hash = TASK .. task.id
  if task.lock then call('HSET', hash, 'unique_key', lock) end
  if task.name then call('HSET', hash, 'key', new_task.name) end
  if new_task.canonical then
    call('HSET', hash, 'canonical', new_task.canonical)
  else
    call('HDEL', hash, 'canonical')
  end
  if new_task.label then call('HSET', hash, 'label', new_task.label) else call('HDEL', hash, 'label') end
end

ignore_maxmemory()
return receipt.once(function()
  local task = tasks.load(request.id)
  if not task then return { 'missing', request.id, false } end
  if task.state == 'active' or task.state == 'completed' then return admit.conflict('state', task.id) end
  if actions.is_being_aggregated(task) then return admit.conflict('aggregated', task.id) end
  local hash = TASK .. task.id
  local rule = call('HGET', hash, 'rule') or nil
  if rule ~= request.rule or (task.name and task.name ~= request.old_name) then
    return admit.conflict('changed', task.id)
  end

  local fields, values = message.open(task.id)
  local readmits = false
  local new_task = {
    id = task.id, stored = true, rule = rule, label = request.label,
    name = request.name, canonical = request.canonical,
  }
  if request.name ~= request.old_name then
    local lock, refused = locks.PREFIX .. request.name, nil
    if tasks.LIVE[task.state] then refused, readmits = move_key(task, new_task) else release.for_task(task) end
    if refused then return refused end
    if values[message.LOCK] then fields[message.LOCK] = message.text_field(message.LOCK, lock) end
    rename_key(task, new_task, lock)
  end
  fields[message.PAYLOAD] = message.text_field(message.PAYLOAD, ARGV[2])
  local msg = table.concat(fields) .. ARGV[3]
  call('HSET', hash, 'msg', msg)
  if readmits then
    new_task.at = actions.due_now(task)
    actions.unlist(task)
    release.key(task.id, task.name, false)
    call('HDEL', hash, 'parked', 'pending_since')
    admit.task(new_task, msg)
  else
    require('limits/hooks').ask_again(task.id, task.state, now)
  end
  return {}
end)
