-- Moves one batch of due tasks out of `scheduled` and `retry`, earliest first.
-- Returns how many, whether any task is pending, whether the queue is paused, and the time to the next
-- due task (or check of the archive) and to the next end of a lease (false if there is none). Then Redis's own
-- time, and whether a lease was written later than that, which shows that the clock has stepped back. Last, what
-- the hash `clock` had: the total by which leases were moved, and if there are leases, the lead.
-- request: {lead}.

local pending = require('lifecycle/pending')
local place = require('lifecycle/place')

local ARCHIVE_RECHECK = 50
local WAITING = { 'scheduled', 'retry' }
local moving = {}

-- Tasks with a negative score in `scheduled` are pending already, and wait for their turn.
local function up_to(set, score, limit)
  local from = set == 'scheduled' and '0' or '-inf'
  return call('ZRANGEBYSCORE', Q .. set, from, int_string(score), 'WITHSCORES', 'LIMIT', 0, limit)
end

local function take(state, ids)
  if #ids == 0 then return end
  call('ZREM', Q .. state, unpack(ids))
  if state ~= 'due' then call('ZREM', Q .. 'waits', unpack(ids)) end
end

-- Returns the time up to which all exact due times are done.
local function take_exact()
  local found, ids = up_to('due', now, MAX_BATCH * 0.6), {}
  if #found == 0 then return now end
  for index = 1, #found, 2 do append(ids, found[index]) end
  take('due', ids)
  local scores = {}
  for _, state in ipairs(WAITING) do scores[state] = call('ZMSCORE', Q .. state, unpack(ids)) end
  local taken = { scheduled = {}, retry = {} }
  for index, id in ipairs(ids) do
    local due, state = tonumber(found[2 * index]), scores.retry[index] and 'retry' or 'scheduled'
    -- Go does not know the exact time, and may have moved the task since it was written.
    if tonumber(scores[state][index]) == math.ceil(due / 1000) then
      append(taken[state], id)
      append(moving, { id = id, state = state, due = due, order = #moving })
    end
  end
  for state, its_ids in pairs(taken) do take(state, its_ids) end
  return #ids < MAX_BATCH * 0.6 and now or tonumber(found[#found])
end

local function take_by_score(state, horizon)
  local found, ids = up_to(state, horizon / 1000, MAX_BATCH * 0.2), {}
  for index = 1, #found, 2 do
    append(ids, found[index])
    append(moving, { id = found[index], state = state, due = found[index + 1] * 1000, order = #moving })
  end
  take(state, ids)
end

local function first_score(set, scale)
  local score = call('ZRANGE', Q .. set, 0, 0, 'WITHSCORES')[2]
  if set == 'scheduled' and score and tonumber(score) < 0 then
    if require('fairness/repair').release_unreachable() > 0 then return 0 end
    score = call('ZRANGEBYSCORE', Q .. set, '0', '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
  end
  return score and score * scale or math.huge
end

local function from_now(moment)
  return moment < math.huge and math.max(0, math.ceil(moment - now))
end

local function has_lease_from_the_future()
  local id, score = unpack(call('ZRANGE', Q .. 'lease', -1, -1, 'WITHSCORES'))
  if not id or not require('lifecycle/lease').is_ours(tonumber(score)) then return false end
  return (score - require('lifecycle/lease_length').read(id)) * 1000 > now + 500
end

-- A worker that starts after a step of the clock can learn of it only from those before it. Each gives the lead of
-- its previous call, since it has not yet moved the leases for any step that this one shows.
local function swap_clock_lead(has_leases)
  local moved, earlier = unpack(call('HMGET', Q .. 'clock', 'moved', 'lead'))
  if not has_leases then return moved, false end
  if request.lead then
    call('HSET', Q .. 'clock', 'lead', cmsgpack.pack(request.lead))
    call('EXPIRE', Q .. 'clock', constants.CLOCK_KEPT)
  end
  return moved, earlier
end

-- Go can fill the shared archive, and then cut it, well before the next round of maintenance.
-- Returns when to look again.
local function guard_archive()
  local size = call('ZCARD', Q .. 'archived')
  if size < MAX_BATCH then return math.huge end
  if size > constants.ARCHIVE_SHARED_SIZE and require('lifecycle/archive_limits').enforce() then return now end
  local is_growing = call('ZCOUNT', Q .. 'archived', int_string(now_s - 1), int_string(now_s)) > 0
  return is_growing and now + ARCHIVE_RECHECK or math.huge
end

ignore_maxmemory()
local horizon = take_exact()
local exact = #moving
for _, state in ipairs(WAITING) do take_by_score(state, horizon) end
if #moving > exact then
  table.sort(moving, function(a, b) return a.due < b.due or (a.due == b.due and a.order < b.order) end)
end
for _, task in ipairs(moving) do
  local state, group, order = unpack(call('HMGET', TASK .. task.id, 'state', 'group', 'order'))
  if state == task.state then
    if group then
      place.join_group(task.id, group)
    elseif order then
      pending.add(task.id, 'order', order)
    else
      pending.add_to_list(task.id)
    end
  end
end
pending.flush()
local next_due = math.min(first_score('due', 1), first_score('scheduled', 1000), first_score('retry', 1000))
next_due = math.min(next_due, guard_archive())
local next_lease_end = from_now(first_score('lease', 1000))

return {
  #moving,
  require('lifecycle/pending_head').is_empty() and 0 or 1,
  call('EXISTS', Q .. 'paused'),
  from_now(next_due),
  next_lease_end,
  now_us - clock_offset_us,
  has_lease_from_the_future() and 1 or 0,
  swap_clock_lead(next_lease_end),
}
