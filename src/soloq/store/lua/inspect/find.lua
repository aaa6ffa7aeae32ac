-- Looks for a text in all that is stored of the tasks ARGV[2...]. request: {text, words, id_ends (the start and
-- end of a shortened id), skip (the parts not to search)}.
-- Returns how many it got to, then {id, the part with the closest match, its closeness} for each task that matches.

local budget = require('inspect/budget')
local message = require('runtime/message')
local text = require('inspect/text')
local try = require('inspect/try')

local skip = request.skip
local RANDOM_ID, SHORTEST_ID_START = '^' .. string.rep('%x', 8) .. '[%x-]+$', 6
-- What is being looked for, and its closest match so far.
local spellings, best_part, best

local function consider(part, value)
  local closeness = value and not skip[part] and text.closeness(value, spellings)
  if closeness and (not best or closeness < best) then best_part, best = part, closeness end
end

local function starts_with(id, start)
  return string.lower(string.sub(id, 1, #start)) == start
end

local function has_ends(id)
  local start, ending = unpack(request.id_ends)
  return starts_with(id, start) and string.lower(string.sub(id, #id - #ending + 1)) == ending
end

-- The middle of a random id would match a number by chance.
local function consider_id(id)
  if #id < 16 or not string.find(id, RANDOM_ID) then return consider('id', id) end
  for _, spelling in ipairs(spellings) do
    if #spelling >= SHORTEST_ID_START and starts_with(id, spelling) then consider('id', id) end
  end
end

local function consider_message(id, msg)
  budget.spend(1)
  local tags, order, group = unpack(call('HMGET', TASK .. id, 'tags', 'order', 'group'))
  consider_id(id)
  for tag in string.gmatch(tags or '', '\n([^\n]+)') do consider('tag', tag) end
  consider('fair key', order and string.sub(order, 1, -5))
  consider('group', group)
  consider('type', message.read_text(msg, message.TYPE))
  consider('payload', message.read_text(msg, message.PAYLOAD))
  consider('error', message.read_text(msg, message.ERROR))
end

local function consider_journal(id)
  local fields = call('HGETALL', TASK .. id)
  for index = 1, #fields, 2 do
    if string.find(fields[index], '^journal') then consider('steps', fields[index + 1]) end
  end
end

local function closest(id, wanted, msg, label, result, failures, run)
  spellings, best_part, best = wanted, nil, nil
  -- The message has all of those parts, and searching it whole is much quicker than taking it apart.
  if text.contains(msg, spellings) then consider_message(id, msg) end
  consider('uniqueness key', label)
  consider('result', result)
  consider('error', failures and string.gsub('\0' .. failures, '%z%d+ %d+ %S* ', '\n'))
  if run and not skip.steps then consider_journal(id) end
  return best, best_part
end

local function examine(id)
  local stored = try('HMGET', TASK .. id, 'msg', 'label', 'result', 'failures', 'run')
  if not (stored and stored[1]) then return end
  if request.id_ends and has_ends(id) then return text.WHOLE, 'id' end
  local closeness, part = closest(id, request.text, unpack(stored))
  if closeness or not request.words then return closeness, part end
  local function closeness_of(word)
    closest(id, word, unpack(stored))
    part = part or best_part
    return best
  end
  return text.has_words(request.words, closeness_of) and text.WORDS_APART, part
end

local reply = { 0 }
for index = 2, #ARGV do
  if budget.is_spent() then break end
  budget.spend(0.2)
  reply[1] = index - 1
  local closeness, part = examine(ARGV[index])
  if closeness then append(reply, { ARGV[index], part, closeness }) end
end
return reply
