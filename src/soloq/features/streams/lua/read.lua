-- Reads a page of a stream. request: {id, after (an epoch and a number), follows, last}. Returns Page in store.py.

local log = require('streams/log')
local tasks = require('lifecycle/tasks')

local PAGE = 2 * MAX_BATCH

local function outcome_of(id, state)
  if state == 'completed' then return 'succeeded' end
  local archive = require('lifecycle/archive')
  return archive.was_cancelled(id, archive.time_of(id)) and 'cancelled' or 'failed'
end

local function head_of(id)
  local state = call('HGET', TASK .. id, 'state')
  if not state then return log.head_left_behind(id) end
  local head = log.own_head(id)
  if not tasks.LIVE[state] then
    if not head then return { epoch = 0, count = 1, start = 0, outcome = outcome_of(id, state) } end
    if head.outcome then return head end
    -- Go's tools have ended it.
    ignore_maxmemory()
    return log.finish(id, outcome_of(id, state))
  end
  if head and not head.outcome then return head end
  if request.follows then
    ignore_maxmemory()
    return log.open(id)
  end
  head = head or log.head_left_behind(id) or { epoch = 0, count = 0 }
  return { epoch = head.epoch, count = head.count, start = head.count, size = head.size }
end

local id = request.id
if call('EXISTS', TASK .. id) == 0 then id = call('GET', Q .. 'alias:' .. id) or id end
local head = head_of(id)
if not head then return { 'missing', id, 0, 0, {} } end

local length = head.epoch > 0 and call('LLEN', log.list_of(id)) or 0
-- The head still knows the end of a stream whose list has expired.
local only_end = length == 0 and head.outcome
local dropped = head.count - (only_end and 1 or length)
local after = math.max(dropped, head.start, head.count - (request.last or head.count))
if request.after then
  after = request.after[2]
  if request.after[1] ~= head.epoch or after < dropped or after > head.count then return { 'expired', id, 0, 0, {} } end
end

local entries = {}
if after < head.count and only_end then
  entries = { log.entry('e', '', only_end) }
elseif after < head.count then
  local most = math.min(PAGE, math.ceil(constants.MAX_BATCH_BYTES * length / math.max(head.size, 1)))
  if request.last then after = math.max(after, head.count - most) end
  entries = call('LRANGE', log.list_of(id), after - dropped, after - dropped + most - 1)
end
local status = (after + #entries < head.count and 'more') or (head.outcome and 'ended') or 'waiting'
return { status, id, head.epoch, after, entries }
