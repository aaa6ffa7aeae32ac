-- Reads runs and watchers. request: {action, ...}.

local journal = require('workflows/journal')
local tasks = require('lifecycle/tasks')
local watches = require('workflows/watches')

local actions = {}

-- Returns {now, the task's description, its field `journal`}.
function actions.run()
  local task = tasks.find(request.id)
  local id = task and task.id or request.id
  return { math.floor(now), (require('lifecycle/describe').task(id)), call('HGET', TASK .. id, 'journal') }
end

local function add_watchers(reply, id, is_in_line)
  local watched = call('HGET', TASK .. id, 'watched')
  local watchers = watched == watches.MANY and call('SRANDMEMBER', watches.set_of(id), request.most - #reply + 1)
  for _, watcher in ipairs(watchers or { watched or nil }) do
    local token, _, _, number = cmsgpack.unpack(watcher)
    local name = watches.name_of(token, number)
    local watch = watches.read(name, call('HGET', watches.INDEX, name) or watcher)
    append(reply, { watch.queue, watch.run_id, token, number, (is_in_line or watch.how ~= 'created') and 1 or 0 })
  end
end

-- Returns the task's message, then {queue, run's id, token, number, whether it found the task or key taken} for up
-- to `most` watchers. With `line`, those of the newest tasks that wait for its key follow.
function actions.watchers()
  local task = tasks.find(request.id)
  if not task then return { false } end
  local message = require('runtime/message')
  local reply = { message.read_text(call('HGET', TASK .. task.id, 'msg') or '', message.TYPE, 200) or '' }
  add_watchers(reply, task.id, false)
  local record = request.line and task.name and require('unique/keys').record_of(task.name)
  if record and record.holder == task.id then
    for _, id in ipairs(call('ZREVRANGE', Q .. 'line:' .. task.name, 0, request.most - 1)) do
      if #reply <= request.most then add_watchers(reply, id, true) end
    end
  end
  return reply
end

-- For each {run's id, token, number} of `steps`, whether the run still waits for it.
function actions.waiting()
  local reply = {}
  for index, step in ipairs(request.steps) do reply[index] = journal.waiting(unpack(step)) and 1 or 0 end
  return reply
end

return actions[request.action]()
