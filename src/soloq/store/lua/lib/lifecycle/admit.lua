-- Lets a task into its queue, after checking its id and uniqueness key. The most common enqueues skip this
-- module: see enqueue.lua and unique/free_keys.lua. `new_task` is AdmitParams, a table of:
--   id; chosen (the user gave the id), reuse; delay or at; group; order, tags
--   name (of its key) with either lock_for (a timed lock) or rule and label (a policy)
--   canonical (the name that the keys of equal calls share, if it is not `name`)
--   run (the token of the workflow run whose step it is)
--   stored (its hash exists already, so it brings no new arguments)

local key_format = require('unique/key_format')
local key_prefetch = require('unique/key_prefetch')
local keys = require('unique/keys')
local locks = require('unique/locks')
local tasks = require('lifecycle/tasks')

local counts

local function save_counts()
  for field, count in pairs(counts) do call('HINCRBY', Q .. 'deduplicated', field, count) end
  counts = nil
end

local function count_duplicate(what, new_task)
  local field = what .. ':' .. (new_task.type or string.match(new_task.name, '^(.*):'))
  if not counts then
    counts = {}
    on_commit(save_counts)
  end
  counts[field] = (counts[field] or 0) + 1
end

local function conflict(outcome, holder, frees_in)
  local state, sole = unpack(call('HMGET', TASK .. holder, 'state', 'sole'))
  return { outcome, holder, state and tasks.state_of(holder, state), frees_in or -1, sole = sole or nil }
end

-- Returns the conflict, if the key refuses the new task. Otherwise nil, then the record of a held key
-- and its holder's state, or the record of a cooling key and no state. A lock held by `own_id` does not refuse it.
local function examine_name(new_task, own_id)
  local name, cooling = new_task.name, nil
  if key_prefetch.is_free(name) then return end
  if new_task.rule then
    local record, state = keys.load_and_repair(name)
    if record then
      local takes_it = record.policy.name == 'serial' or (record.policy.replaces and not new_task.stored)
      if takes_it and not new_task.chosen and not new_task.group then return nil, record, state end
      return conflict('duplicate', record.holder)
    end
    cooling = keys.cooling_of(name)
    if cooling and cooling.policy.name == 'once_per' then
      return conflict('duplicate', cooling.holder, math.ceil(cooling.period_ends - now))
    end
    if key_format.policy_of(new_task.rule).name ~= 'unique' then return nil, cooling end
  end
  local lock = locks.PREFIX .. name
  local holder = call('GET', lock)
  if holder and holder ~= own_id then
    local frees_in = call('PTTL', lock)
    -- A lock with no expiry is Unique()'s, and Go's tools may have removed the task behind it.
    if frees_in == -1 then keys.load_and_repair(name) end
    if frees_in >= 0 or call('EXISTS', lock) == 1 then return conflict('duplicate', holder, frees_in) end
  end
  return nil, cooling
end

-- As `examine_name`, but it also finds the key of an equal call, and may then change `new_task.name`.
local function examine_key(new_task, own_id)
  local other = key_prefetch.spelling_of(new_task.canonical or new_task.name)
  if not other and not new_task.canonical then return examine_name(new_task, own_id) end
  local takes_lock = not new_task.rule or key_format.policy_of(new_task.rule).name == 'unique'
  return require('unique/spellings').examine(new_task, own_id, other, examine_name, takes_lock)
end

local function debounced(record)
  local policy = record.policy
  if policy.name ~= 'debounce' then return 0 end
  return math.min(now + policy.period, policy.at_most > 0 and record.first + policy.at_most or math.huge)
end

local function replace(id, state, parked, record, new_task, msg)
  require('unique/follow_up').overwrite(id, msg, new_task.rule, new_task.order, new_task.tags)
  local due = debounced(record)
  if parked then
    if due > tonumber(parked) then call('HSET', TASK .. id, 'parked', int_string(math.ceil(due))) end
  elseif state == 'retry' then
    require('unique/follow_up').shorten_back_off(id, record.period_ends)
  elseif state == 'scheduled' and call('HEXISTS', TASK .. id, 'limited') == 1
    and require('limits/hooks').ask_again(id, state, due) then
    state = tasks.state_of(id)
  elseif due > now and state == 'scheduled' and due > require('lifecycle/place').due_of(id, state) then
    if math.ceil(due) % 1000 == 0 then call('ZREM', Q .. 'due', id) end
    require('lifecycle/place').set_due(id, state, due)
  end
  count_duplicate('replaced', new_task)
  return { 'replaced', id, state, -1 }
end

local function replace_waiting(record, state, new_task, msg)
  if state ~= 'active' and not require('unique/follow_up').is_started_run(record.holder) then
    return replace(record.holder, state, false, record, new_task, msg)
  end
  local id = keys.first_in_line(new_task.name, record)
  if not id then return end
  local its_state, parked = unpack(call('HMGET', TASK .. id, 'state', 'parked'))
  if tasks.LIVE[its_state] and its_state ~= 'active' then
    return replace(id, tasks.state_of(id, its_state), parked, record, new_task, msg)
  end
  keys.leave_line(new_task.name, record, id)
end

local sample_counter = now_us

local function sample_and_repair()
  sample_counter = sample_counter + 1
  if sample_counter % key_format.KEYS_PER_SAMPLE ~= 0 then return end
  key_prefetch.flush()
  require('unique/sampling').repair()
end

-- Returns when the task is due, and the name of its lock if it has one.
local function take_key(new_task, due, cooling)
  local name, policy = new_task.name, new_task.rule and key_format.policy_of(new_task.rule)
  if policy then
    key_prefetch.add_record(name, key_format.pack_new(new_task.rule, new_task.id, new_task.label))
    if cooling then due = math.max(due, cooling.period_ends) end
    -- `at_most` is never shorter than the quiet period, so it cannot bind the first request.
    if policy.name == 'debounce' and not new_task.stored and due < now + policy.period then
      due = now + policy.period
    end
    if policy.name ~= 'unique' then return due end
  end
  local lock = locks.PREFIX .. name
  if policy then
    key_prefetch.add_lock(lock, new_task.id)
  elseif new_task.lock_for then
    call('SET', lock, new_task.id, 'PX', int_string(math.ceil(new_task.lock_for + math.max(0, due - now))))
  end
  return due, lock
end

local function own_fields(new_task, msg, lock)
  return 'msg', msg, key_format.task_fields(new_task.name, new_task.rule, new_task.label, new_task.canonical, lock)
end

-- In the order that pending.add() needs. A tagged task must leave the index however it ends.
local function fields_of(new_task, msg, lock)
  local order = new_task.order or (new_task.stored and call('HGET', TASK .. new_task.id, 'order'))
  if not order then return own_fields(new_task, msg, lock) end
  if not new_task.tags then return 'order', order, own_fields(new_task, msg, lock) end
  local tags = require('tags/index').add(new_task.id, new_task.tags)
  return 'order', order, 'tags', tags, 'full_exit', 'tags', own_fields(new_task, msg, lock)
end

-- Returns nothing if the task was created, and otherwise {outcome, the other's id, its state, when it frees}.
local function admit(new_task, msg)
  if new_task.signal then return require('workflows/hooks').start_or_signal(new_task, msg) end
  local id, name, group = new_task.id, new_task.name, new_task.group
  local same_id = new_task.chosen and not new_task.stored and tasks.load(id)
  local reuses = same_id and new_task.reuse and not tasks.LIVE[same_id.state]
    and not (same_id.run and require('workflows/hooks').owes_undo(id))
  local refused, record, holder_state
  if name then refused, record, holder_state = examine_key(new_task, (reuses or new_task.stored) and id) end
  name = new_task.name
  refused = refused or (same_id and not reuses and conflict('id_conflict', id))
  if refused then
    if not new_task.stored then count_duplicate('refused', new_task) end
    -- The conflicting task is a workflow's step, and now has another requester besides its run.
    if refused.sole and refused.sole ~= new_task.run then call('HDEL', TASK .. refused[2], 'sole') end
    return refused
  end
  local held = holder_state ~= nil
  local replaced = held and record.policy.replaces and replace_waiting(record, holder_state, new_task, msg)
  if replaced then return replaced end
  local place = require('lifecycle/place')
  if reuses then
    place.unlist(id, same_id.state)
    require('lifecycle/exit').leave(same_id, 'deleted')
  end

  local due = new_task.at or (new_task.delay and now + new_task.delay) or 0
  if held then
    record.first = math.floor(now)
    keys.join_line(name, record, id)
    return place.park(id, math.max(due, debounced(record)), fields_of(new_task, msg))
  end
  local lock
  if name then due, lock = take_key(new_task, due, record) end
  if not group then
    place.at(id, due, 'scheduled', fields_of(new_task, msg, lock))
  elseif due > now then
    place.at(id, due, 'scheduled', 'group', group, fields_of(new_task, msg, lock))
  else
    place.join_group(id, group, fields_of(new_task, msg, lock))
  end
  if lock and new_task.rule and not new_task.stored then sample_and_repair() end
end

-- Admits a task that has given up its key, to run now or at `due`. The caller unlists it unless this returns a
-- conflict.
local function readmit(task, due)
  local msg, rule, label, canonical = unpack(call('HMGET', TASK .. task.id, 'msg', 'rule', 'label', 'canonical'))
  -- Go leaves this behind on a task that it takes out of a line.
  if task.parked then call('HDEL', TASK .. task.id, 'parked') end
  local name = task.name or (task.lock and string.sub(task.lock, #locks.PREFIX + 1))
  return admit({
    id = task.id, stored = true, at = due, name = name, canonical = canonical, rule = rule, label = label,
  }, msg)
end

return { conflict = conflict, examine_key = examine_key, take_key = take_key, task = admit, again = readmit }
