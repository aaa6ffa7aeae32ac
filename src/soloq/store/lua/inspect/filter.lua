-- Whether a task meets a TaskFilter, as `filter_request` in store/inspection/filters.py prepares it.

local budget = require('inspect/budget')
local contents = require('inspect/contents')
local message = require('runtime/message')
local text = require('inspect/text')
local try = require('inspect/try')

local LONGEST_ERROR, LONGEST_PATTERN = 1000, 200
-- After one of these errors a number is what was looked up, even if it could be a status.
local LOOKUP_ERRORS = { keyerror = true, indexerror = true, lookuperror = true, valueerror = true }
local BEFORE_A_STATUS = { returned = true, responded = true, response = true, got = true }

local patterns = {}

-- Whether a number says what went wrong, and not what it happened to. `previous` is the word before it.
local function is_code(word, previous, following)
  previous = string.lower(previous or '')
  for _, name in ipairs({ 'status', 'http', 'code', 'errno' }) do
    if #word <= 4 and string.find('_' .. previous, '[_.]' .. name .. '$') then return true end
  end
  if not string.find(word, '^[45][0-5]%d$') then return false end
  local follows_error = string.find(previous, 'error$') or string.find(previous, 'exception$')
  -- As in "HTTPError: 401", "returned 502" and "503 Service Unavailable".
  return (follows_error and not LOOKUP_ERRORS[previous]) or BEFORE_A_STATUS[previous] or previous == 'statuscode'
    or string.find(following, '^ %u%l+%f[%W]')
end

-- What similar errors have in common: the first line, with a star for each word that has a digit or an @.
local function error_pattern(error_text)
  local line = string.match(string.sub(error_text, 1, LONGEST_ERROR), '^%s*([^\n]*)')
  if patterns[line] then return patterns[line] end
  local previous
  local pattern = string.gsub(line, '([%w_][%w_.@+-]*)(:?)()', function(word, colon, after)
    local before = previous
    previous = word
    if not string.find(word, '[%d@]') or (not before and colon == ':' and string.find(word, '^%u%w*%l%d*$')) then
      return
    end
    if not is_code(string.match(word, '^(.-)%.?$'), before, string.sub(line, after, after + 40)) then
      return '*' .. colon
    end
  end)
  if #pattern > LONGEST_PATTERN or #line == LONGEST_ERROR then
    -- The cut may fall inside a character.
    pattern = string.gsub(string.sub(pattern, 1, LONGEST_PATTERN), '[\192-\255][\128-\191]*$', '')
  end
  pattern = string.match(pattern, '^(.*%S)') or '(no error)'
  patterns[line] = pattern
  return pattern
end

local function text_of(msg, field)
  budget.spend(0.5)
  return message.read_text(msg, field)
end

-- The pattern that a task is grouped under. A cancel keeps the last error, but running that group must not undo it.
local function group_of(id, msg)
  local archive = require('lifecycle/archive')
  if call('ZSCORE', archive.CANCELLED, id) and archive.was_cancelled(id, archive.time_of(id)) then
    return 'soloq: task cancelled'
  end
  return error_pattern(text_of(msg, message.ERROR))
end

-- One test for each field of TaskFilter that needs the message, the cheapest first. Finding a field takes longer than
-- searching all of `msg`.
local CONDITIONS = {
  { 'type', contents.has_type },
  { 'text', function(msg, spellings)
    return text.contains(msg, spellings) and (text.contains(text_of(msg, message.PAYLOAD), spellings)
      or text.contains(text_of(msg, message.ERROR), spellings))
  end },
  { 'error', function(msg, spellings)
    return text.contains(msg, spellings) and text.contains(text_of(msg, message.ERROR), spellings)
  end },
  { 'error_like', function(msg, example, id)
    local pattern = group_of(id, msg)
    return pattern == example or pattern == error_pattern(example)
  end },
  { 'waits_for', function(_, reason, id)
    return require('lifecycle/waits').reason_of(id, call('HGET', TASK .. id, 'state')) == reason
  end },
}

local function has_fair_key(id, fair_key)
  local order = try('HGET', TASK .. id, 'order')
  return order and string.sub(order, 1, -5) == fair_key
end

local function has_tag(id, tag)
  local tags = try('HGET', TASK .. id, 'tags')
  return tags and string.find(tags .. '\n', '\n' .. tag .. '\n', 1, true)
end

local function read_message(id)
  local msg = try('HGET', TASK .. id, 'msg')
  if msg then budget.spend_on_bytes(#msg) end
  return msg
end

-- Whether the task meets every condition. Its message is read, and then returned, only if a condition needs it or
-- the caller `wants_message`.
local function matches(id, filter, wants_message)
  if filter.fair_key and not has_fair_key(id, filter.fair_key) then return false end
  if filter.tag and not has_tag(id, filter.tag) then return false end
  local msg
  for _, condition in ipairs(CONDITIONS) do
    local wanted = filter[condition[1]]
    if wanted then
      msg = msg or read_message(id)
      if not (msg and condition[2](msg, wanted, id)) then return false end
    end
  end
  if wants_message then return msg or read_message(id) end
  return msg or try('HEXISTS', TASK .. id, 'msg') == 1
end

return { matches = matches, group_of = group_of }
