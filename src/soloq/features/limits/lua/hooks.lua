-- All that the core's Lua asks of limits.

local message = require('runtime/message')

-- Whether a message's type is among `patterns`, which are types, or prefixes that end in a star.
-- Go and Python both write the type first.
local function needs_permit(patterns, msg)
  local type_at = string.match(msg, '^\n[\128-\255]*.()') or 1
  for _, pattern in ipairs(patterns) do
    local at, wanted = type_at, string.match(pattern, '^(.*)%*$')
    if not wanted then at, wanted = 1, message.text_field(message.TYPE, pattern) end
    if string.sub(msg, at, at + #wanted - 1) == wanted then return true end
  end
  return false
end

-- A task that got no permit waits as a scheduled task. See lifecycle/waits.lua.
local function wait(task, outcome)
  local hash, wait_again = TASK .. task.id, require('lifecycle/outcomes').wait_again
  local record = task.name and require('unique/keys').record_of(task.name)
  local earliest = record and record.holder == task.id and require('unique/follow_up').absorb(task.name, record)
  -- It has taken newer arguments, which may need another value of the limit.
  if earliest then return wait_again(task, math.max(now, earliest)) end
  -- Its turn came before this outcome arrived.
  if call('HDEL', hash, 'invited', 'unhandled_since') > 0 then return wait_again(task, now) end
  -- A task that asks again and is refused has still waited since the first time.
  call('HSETNX', hash, 'limited_since', int_string(math.floor(now)))
  require('lifecycle/place').note_wait(task.id, 'limit', tonumber(call('HGET', hash, 'limited_since')))
  wait_again(task, require('lifecycle/waits').start(task.id, 'limit', outcome.delay), 'scheduled')
end

-- A task's arguments have changed. If it waits for a limit, it asks again now or at `due`, and this returns true.
local function ask_again(id, state, due)
  if not require('lifecycle/waits').finish(id, state, 'limit') then return false end
  local place, pending = require('lifecycle/place'), require('lifecycle/pending')
  if due > now then place.at(id, due, 'scheduled') else pending.add_first(id) end
  return true
end

return { needs_permit = needs_permit, wait = wait, ask_again = ask_again }
