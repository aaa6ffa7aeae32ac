-- Reading what a transition needs to know of a task.

local LIVE = { pending = true, active = true, scheduled = true, retry = true, aggregating = true }

-- A task that waits for its turn is stored as scheduled, and is pending. Give `stored` if you have read it.
local function state_of(id, stored)
  stored = stored or call('HGET', TASK .. id, 'state')
  return stored == 'scheduled' and require('fairness/turns').has(id) and 'pending' or stored
end

-- Returns nothing if there is no such task. `name` is that of its uniqueness key.
local function load(id)
  local stored, name, lock, group, awaited, cancel, parked, tags, watched, run, exit_hooks, failures = unpack(call(
    'HMGET', TASK .. id, 'state', 'key', 'unique_key', 'group', 'awaited', 'cancel', 'parked', 'tags', 'watched', 'run',
    'exit_hooks', 'failures'
  ))
  if not stored then return end
  local state = state_of(id, stored)
  if group and not lock then
    -- For a task that it enqueues into a group, Go names the lock only inside the message.
    lock = require('runtime/message').read_lock(id)
  end
  return {
    id = id, state = state, name = name, lock = lock, group = group,
    awaited = awaited, cancel = cancel, parked = parked, tags = tags, waits_for_turn = state ~= stored,
    watched = watched, run = run, exit_hooks = exit_hooks, failures = failures,
  }
end

-- A task that was merged into another lives on under that one's id.
local function find(id)
  local task = load(id)
  if task then return task end
  local survivor = call('GET', Q .. 'alias:' .. id)
  if survivor then return load(survivor) end
end

-- Gives an existing task the `order` and `tags` of AdmitParams. With a new order, a pending task goes to the back.
local function set_tenancy(id, order, tags)
  local old_order, old_tags = unpack(call('HMGET', TASK .. id, 'order', 'tags'))
  if tags or old_tags then require('tags/index').replace(id, tags or false) end
  if (order or false) == old_order then return end
  local was_pending = state_of(id) == 'pending' and require('lifecycle/pending').remove(id)
  if order then call('HSET', TASK .. id, 'order', order) else call('HDEL', TASK .. id, 'order') end
  if was_pending then require('lifecycle/pending').add(id) end
end

return { LIVE = LIVE, state_of = state_of, load = load, find = find, set_tenancy = set_tenancy }
