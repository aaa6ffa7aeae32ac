-- Checks on the awaited tasks whose ids are at ARGV[2...]. Returns the places, counted from 0, of those that
-- have ended or gone, or whose end would no longer be announced.

local tasks = require('lifecycle/tasks')

local found = {}
for index = 2, #ARGV do
  local fields = call('HMGET', TASK .. ARGV[index], 'state', 'awaited')
  if not (tasks.LIVE[fields[1]] and fields[2]) then append(found, index - 2) end
end
return found
