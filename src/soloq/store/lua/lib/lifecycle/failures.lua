-- A task's last failed attempts. Its field `failures` has "NUMBER TIME WORKER ERROR" for each, oldest first, with a
-- NUL between them.

local KEPT, LONGEST_ERROR = 10, 500

local function shortened(text)
  if #text > LONGEST_ERROR then
    -- The cut may fall inside a character.
    text = string.gsub(string.sub(text, 1, LONGEST_ERROR), '[\192-\255][\128-\191]*$', '') .. '…'
  end
  return string.find(text, '\0', 1, true) and string.gsub(text, '%z', ' ') or text
end

-- `task` is from tasks.load(). With no `worker`, as after a crash that no supervisor saw,
-- the id of the lease's owner stands in.
local function add(task, text, worker)
  local hash, earlier, number = TASK .. task.id, task.failures, 1
  if earlier then
    number = (tonumber(string.match('\0' .. earlier, '.*%z(%d+) ')) or 0) + 1
    if number > KEPT then earlier = string.match(earlier, '%z(.*)') end
  end
  worker = worker or string.match(call('HGET', hash, 'owner') or '', '^(%S*):') or ''
  task.failures = (earlier and earlier .. '\0' or '') .. string.format('%d %d ', number, now) .. worker .. ' '
    .. shortened(text)
  call('HSET', hash, 'failures', task.failures)
end

return { add = add }
