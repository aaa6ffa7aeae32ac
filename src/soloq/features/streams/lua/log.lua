-- A task's stream: the list `stream:ID` has its newest entries, and its head says which those are.
--
-- An entry is a letter (data, retry, end or gap), the length of the emitter's id, a colon, that id, and the value.
-- The id is empty for the stream's own task. Entries are numbered from 1, and a cursor is the epoch and a number.
-- The head is in the task's field `stream`, and after the task's end also in the key `stream_head:ID`.

local GAP = 'g0:'

local function entry(letter, emitter, value)
  return letter .. #emitter .. ':' .. emitter .. value
end

local function list_of(id)
  return Q .. 'stream:' .. id
end

-- `start` entries belong to earlier runs of the task, or to earlier tasks with its id.
local function unpack_head(packed)
  if not packed then return end
  local epoch, count, start, size, outcome = cmsgpack.unpack(packed)
  return { epoch = epoch, count = count, start = start, size = size, outcome = outcome }
end

local function pack_head(head)
  return cmsgpack.pack(head.epoch, head.count, head.start, head.size, head.outcome or false)
end

local function own_head(id)
  return unpack_head(call('HGET', TASK .. id, 'stream'))
end

local function head_left_behind(id)
  return unpack_head(call('GET', Q .. 'stream_head:' .. id))
end

-- The head of a task that exists, ready for more entries. From now on the task's end is added.
local function open(id)
  local head = own_head(id)
  if head and not head.outcome then return head end
  head = head or head_left_behind(id)
  if not head then call('DEL', list_of(id)) end
  head = head or { epoch = math.floor(now), count = 0, size = 0 }
  head.start, head.outcome = head.count, false
  call('HSET', TASK .. id, 'stream', pack_head(head))
  require('lifecycle/exit_hooks').subscribe(id, 'stream')
  return head
end

local function push(id, head, entries, seconds_kept)
  local list, first = list_of(id), 1
  -- Events were dropped before they got here. Readers must not pass over that unawares.
  if entries[1] == GAP then
    call('DEL', list)
    first = 2
  end
  local length = call('LLEN', list)
  if length == 0 then head.size = 0 end
  for from = first, #entries, MAX_BATCH do
    length = call('RPUSH', list, unpack(entries, from, math.min(from + MAX_BATCH - 1, #entries)))
  end
  for index = first, #entries do head.size = head.size + #entries[index] end
  while length > constants.STREAM_MAX_EVENTS or (head.size > constants.STREAM_MAX_BYTES and length > 0) do
    local oldest = call('LPOP', list, math.max(1, length - constants.STREAM_MAX_EVENTS))
    for index = 1, #oldest do head.size = head.size - #oldest[index] end
    length = length - #oldest
  end
  head.count = head.count + #entries
  call('HSET', TASK .. id, 'stream', pack_head(head))
  call('EXPIRE', list, seconds_kept)
  publish('streams', id)
end

-- A gap, if there is one, is the first of `entries`. Those for a task that has ended are dropped.
local function add(id, entries)
  if require('lifecycle/tasks').LIVE[call('HGET', TASK .. id, 'state')] then
    push(id, open(id), entries, constants.STREAM_KEPT_IDLE)
  end
end

local function finish(id, outcome)
  local head = open(id)
  head.outcome = outcome
  push(id, head, { entry('e', '', outcome) }, constants.STREAM_KEPT_ENDED)
  call('SET', Q .. 'stream_head:' .. id, pack_head(head), 'EX', constants.STREAM_KEPT_ENDED)
  return head
end

return {
  GAP = GAP,
  entry = entry,
  list_of = list_of,
  own_head = own_head,
  head_left_behind = head_left_behind,
  open = open,
  add = add,
  finish = finish,
}
