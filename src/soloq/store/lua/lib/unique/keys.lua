-- The records of uniqueness keys. A held key is a field of the hash `keys`. Tasks behind its holder are in
-- the sorted set `line:<name>`, and the set `lines` names the keys that have one. A cooling key is the
-- expiring string `cooling:<name>`. Unique() also holds Asynq's own lock, `unique:<name>`, with no expiry.

local policy_of = require('unique/key_format').policy_of
local tasks = require('lifecycle/tasks')

-- since: when the holder took it. tail: the last place given out in its line, or 0 if there is no line.
-- first: the time of the first request that a debounced task stands for. period_ends: when its policy's period does.
-- preview, payload_size: the start of the payload, in a cooling record that has no label or only a cut one.
local function read_record(packed)
  if not packed then return end
  local rule, holder, label, since, tail, first, period_ends, preview, payload_size = cmsgpack.unpack(packed)
  return {
    policy = policy_of(rule), rule = rule, holder = holder, label = label,
    since = since, tail = tail, first = first, period_ends = period_ends,
    preview = preview, payload_size = payload_size,
  }
end

local function pack_record(record)
  return cmsgpack.pack(
    record.rule, record.holder, record.label, record.since, record.tail, record.first, record.period_ends
  )
end

local function record_of(name)
  return read_record(call('HGET', Q .. 'keys', name))
end

-- Whether `id` holds the key and may start with no change to it. Unlike record_of(), it builds no table.
local function is_sole_holder(id, name)
  local packed = call('HGET', Q .. 'keys', name)
  if not packed then return false end
  local rule, holder, _, _, tail = cmsgpack.unpack(packed)
  local policy = policy_of(rule)
  return holder == id and tail == 0 and (policy.period == 0 or policy.name ~= 'latest')
end

-- The policy, if `id` holds the key of this packed record and its end simply frees it. It builds no table either.
local function policy_if_freed(packed, id)
  local rule, holder, _, _, tail, _, period_ends = cmsgpack.unpack(packed)
  local policy = policy_of(rule)
  return holder == id and tail == 0 and period_ends <= now and policy.name ~= 'once_per' and policy
end

local function save_record(name, record)
  call('HSET', Q .. 'keys', name, pack_record(record))
end

local function cooling_of(name)
  local record = read_record(call('GET', Q .. 'cooling:' .. name))
  if record and record.period_ends > now then return record end
end

-- Returns the start of the payload, and its whole size.
local function preview_of(msg)
  local message = require('runtime/message')
  local size = message.read_number(msg, message.PAYLOAD)
  return message.read_text(msg, message.PAYLOAD, constants.KEY_PREVIEW_BYTES), size
end

local function join_line(name, record, id)
  if record.tail == 0 then call('SADD', Q .. 'lines', name) end
  record.tail = record.tail + 1
  call('ZADD', Q .. 'line:' .. name, int_string(record.tail), id)
  save_record(name, record)
end

local function first_in_line(name, record)
  if record.tail > 0 then return call('ZRANGE', Q .. 'line:' .. name, 0, 0)[1] end
end

-- The caller saves the record.
local function leave_line(name, record, id)
  local line = Q .. 'line:' .. name
  call('ZREM', line, id)
  if call('EXISTS', line) == 0 then
    record.tail = 0
    call('SREM', Q .. 'lines', name)
  end
end

-- The record of a held key and its holder's state, checked against the tasks that it names.
-- The third value says whether anything had to be repaired.
local function load_and_repair(name)
  local record = record_of(name)
  if not record then return end
  local state, key = unpack(call('HMGET', TASK .. record.holder, 'state', 'key'))
  if tasks.LIVE[state] and key == name then
    local has_follow_up = record.tail > 0 and record.policy.replaces and state ~= 'active'
    local earliest = has_follow_up and require('unique/follow_up').absorb(name, record)
    if earliest and state == 'retry' then require('unique/follow_up').shorten_back_off(record.holder, earliest) end
    return record, tasks.state_of(record.holder, state), earliest and true or false
  end
  require('unique/release').ended_elsewhere(name, record, state)
  record = record_of(name)
  return record, record and tasks.state_of(record.holder), true
end

return {
  read_record = read_record,
  pack_record = pack_record,
  record_of = record_of,
  is_sole_holder = is_sole_holder,
  policy_if_freed = policy_if_freed,
  save_record = save_record,
  cooling_of = cooling_of,
  preview_of = preview_of,
  join_line = join_line,
  first_in_line = first_in_line,
  leave_line = leave_line,
  load_and_repair = load_and_repair,
}
