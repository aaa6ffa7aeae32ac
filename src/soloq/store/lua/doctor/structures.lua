-- Checks of a queue's lists, sets and counters: their types, and that what they list is there.

local actions = require('inspect/actions')
local budget = require('inspect/budget')
local findings = require('doctor/findings')
local lease = require('lifecycle/lease')
local lists = require('inspect/lists')
local states = require('inspect/states')
local tasks = require('lifecycle/tasks')
local try = require('inspect/try')

local TYPES = {
  pending = 'list', active = 'list', lease = 'zset', scheduled = 'zset', retry = 'zset', archived = 'zset',
  completed = 'zset', due = 'zset', aggregation_sets = 'zset', groups = 'set', lines = 'set', keys = 'hash',
  deduplicated = 'hash', ['t:'] = 'hash', ['g:'] = 'zset', ['line:'] = 'zset', ['unique:'] = 'string',
  ['cooling:'] = 'string', ['alias:'] = 'string', ['archived:'] = 'zset', archive = 'hash', ['archive:'] = 'hash',
  watches = 'hash', ['watchers:'] = 'set', ['outbox:'] = 'hash', ['runs:'] = 'zset', run_jobs = 'zset',
  spellings = 'hash', turns = 'zset', ['turns:tasks'] = 'zset', ['turns:count'] = 'string', tags = 'zset',
  ['outbox_marker:'] = 'string',
}
local SET_ASIDE_FOR = 7 * 86400
local LAST_SCORE = constants.LAST_PRINTABLE_TIME

-- Returns whether the key exists, with the type that it should have.
local function check_type(name)
  local wanted, found = TYPES[name] or TYPES[string.match(name, '^[%l_]+:') or ''], call('TYPE', Q .. name).ok
  if found == 'none' or not wanted or found == wanted then return found ~= 'none' end
  if findings.report('wrong_type', name) then
    call('RENAME', Q .. name, Q .. 'damaged:' .. name)
    call('EXPIRE', Q .. 'damaged:' .. name, SET_ASIDE_FOR)
  end
end

local function check_member(id)
  local state, group = request.state, request.group
  local key = states.key_of(state, group)
  local found = try('HEXISTS', TASK .. id, 'msg') == 1
  local its_state, its_group
  if found then its_state, its_group = unpack(call('HMGET', TASK .. id, 'state', 'group')) end
  if not found or its_state ~= state or (group and its_group and its_group ~= group) then
    if not states.contains(id, state, group) then return end
    if found and not tasks.LIVE[its_state] and not states.FINISHED[its_state] then
      if findings.report('no_state', id) then call('HSET', TASK .. id, 'state', state) end
    elseif findings.report(found and 'misplaced' or 'ghost', id) then
      actions.unlist({ id = id, state = state, group = group })
    end
  elseif not states.IS_LIST[state] then
    local score = tonumber(call('ZSCORE', key, id)) or 0
    if (score % 1 ~= 0 or math.abs(score) > LAST_SCORE) and findings.report('bad_score', id) then
      -- A time that is too large for seconds was most likely written in milliseconds.
      score = score > LAST_SCORE and score / 1000 or score
      call('ZADD', key, int_string(math.max(0, math.min(math.ceil(score), LAST_SCORE))), id)
    end
  elseif state == 'active' and not call('ZSCORE', Q .. 'lease', id) and findings.report('no_lease', id) then
    call('ZADD', Q .. 'lease', lease.score_in(-1), id)
  end
  if found and group and its_state == state and not its_group and findings.report('no_state', id) then
    call('HSET', TASK .. id, 'group', group)
  end
end

local function check_repeats(id)
  budget.spend(states.count(request.state) / lists.NEAR)
  local places = call('LPOS', states.key_of(request.state), id, 'COUNT', 0)
  if #places > 1 and findings.report('twice', id) then call('LREM', states.key_of(request.state), #places - 1, id) end
end

local function check_lease(id)
  local stray = try('HGET', TASK .. id, 'state') ~= 'active' and call('ZSCORE', Q .. 'lease', id)
  if stray and findings.report('stray_lease', id) then call('ZREM', Q .. 'lease', id) end
end

local function check_listed_group(group)
  local empty = call('EXISTS', Q .. 'g:' .. group) == 0 and call('SISMEMBER', Q .. 'groups', group) == 1
  if empty and findings.report('empty_group', group) then call('SREM', Q .. 'groups', group) end
end

local function check_group(group)
  if call('ZSCORE', Q .. 'aggregation_sets', Q .. 'g:' .. group) then return end
  if call('SISMEMBER', Q .. 'groups', group) == 0 and findings.report('unlisted_group', group) then
    call('SADD', Q .. 'groups', group)
  end
end

local function check_counter(name)
  local value = try('GET', Q .. name)
  if not (value and string.match(value, '^%-?%d+$')) and findings.report('bad_counter', name) then
    call('DEL', Q .. name)
  end
end

return {
  check_type = check_type,
  check_member = check_member,
  check_repeats = check_repeats,
  check_lease = check_lease,
  check_listed_group = check_listed_group,
  check_group = check_group,
  check_counter = check_counter,
}
