-- Ends the attempts that a worker has finished.

local counters = require('runtime/counters')
local fast_path = require('lifecycle/fast_path')
local new_list = require('runtime/new_list')

-- Fewer ids are quicker to remove one by one.
local FEW = 3

-- Removes those of `ids` that are among the `size` oldest, and returns the rest.
local function leave_oldest(active, ids, size)
  local oldest, is_leaving = call('LRANGE', active, int_string(-size), '-1'), {}
  for index = 1, #ids do is_leaving[ids[index]] = true end
  local staying, rest = new_list(size), {}
  for index = 1, #oldest do
    local id = oldest[index]
    if is_leaving[id] then is_leaving[id] = false else staying[#staying + 1] = id end
  end
  if #staying == #oldest then return ids end
  call('LTRIM', active, '0', int_string(-#oldest - 1))
  if #staying > 0 then call('RPUSH', active, unpack(staying)) end
  for index = 1, #ids do
    if is_leaving[ids[index]] then append(rest, ids[index]) end
  end
  return rest
end

-- Attempts mostly end in the order that they began, and then one cut takes them all. Otherwise they have often
-- overtaken only the worker's other batch.
local function leave_active(ids)
  local active, count = Q .. 'active', #ids
  if count > FEW then
    local oldest, cut = call('LRANGE', active, int_string(-count), '-1'), 0
    while cut < #oldest and oldest[#oldest - cut] == ids[cut + 1] do cut = cut + 1 end
    if cut > 0 then call('LTRIM', active, '0', int_string(-cut - 1)) end
    if cut == count then return end
    ids = { unpack(ids, cut + 1) }
    if #ids > FEW then ids = leave_oldest(active, ids, #ids + count) end
  end
  for index = 1, #ids do call('LREM', active, '-1', ids[index]) end
end

-- Settles the attempts at ARGV[2...], whose tokens are given. By an attempt's index, the other tables may
-- have its outcome, its key's name or its timed lock. With no outcome it is a success that leaves no record.
-- Returns the indexes of those that were not held, and of those that were archived, and how many it got through:
-- it stops early if their messages are large. If the worker `keeps_values`, it also stops before a success with
-- no result for which a workflow has since begun to wait, and then the fourth value is 1.
local function attempts(worker, tokens, outcomes, names, timed_locks, keeps_values)
  local lost, archived = {}, {}
  if #tokens == 0 then return lost, archived, 0 end
  local settled, wants_result = #tokens, nil
  local scores = call('ZMSCORE', Q .. 'lease', unpack(ARGV, 2, #tokens + 1))
  local held, fast, score = new_list(#tokens), new_list(#tokens), nil
  for index = 1, #tokens do
    local id, token = ARGV[index + 1], tokens[index]
    -- Tasks that were claimed together have the same score, and parsing one is slow.
    if scores[index] ~= scores[index - 1] then score = tonumber(scores[index]) end
    local is_held, full_exit, tags = true, nil, nil
    if score ~= token then is_held, full_exit, tags = fast_path.examine(worker, id, token, score) end
    if is_held then
      held[#held + 1] = id
      -- The worker sends no outcome for a success with no record to keep.
      if not outcomes[index] and not full_exit then
        fast[#fast + 1] = index
        if tags then require('tags/index').remove(id, tags) end
      else
        local outcome = outcomes[index] or { kind = 'complete' }
        local is_done = outcome.kind == 'complete' and outcome.retention
          and require('lifecycle/completed').keep_quickly(id, outcome)
        local task = not is_done and require('lifecycle/tasks').load(id)
        if task and task.watched and keeps_values and outcome.kind == 'complete' and not outcome.retention then
          held[#held], settled, wants_result = nil, index - 1, 1
          break
        end
        local apply = task and (outcome.kind == 'unstarted' and require('lifecycle/ahead').give_back
          or require('lifecycle/outcomes').apply)
        if apply and apply(task, outcome) then append(archived, index) end
        if require('runtime/bytes').fill_a_batch() then
          settled = index
          break
        end
      end
    else
      append(lost, index)
    end
  end
  if #held == 0 then return lost, archived, settled, wants_result end
  leave_active(held)
  call('ZREM', Q .. 'lease', unpack(held))
  if #fast > 0 then
    fast_path.leave_all(fast, names, timed_locks)
    counters.add(#fast, 0)
  end
  return lost, archived, settled, wants_result
end

return { attempts = attempts }
