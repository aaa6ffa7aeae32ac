-- Describes the uniqueness keys named ARGV[2...]. Returns how many it got to, then a row for each that is not free:
-- {name, policy, period, label, holder, its state, since, how many wait, the first of them, cooling, when it frees,
-- the start of the payload if the key is made from that, whether that is cut, version}.
-- With the request {text, words, digests}, it leaves out the keys that have neither that text nor such a name.

local budget = require('inspect/budget')
local key_state = require('inspect/key_state')
local message = require('runtime/message')
local text = require('inspect/text')
local try = require('inspect/try')

local FOLLOWERS_SHOWN = 20
-- Format 1 kept this much of a cooling key's payload, and not its size.
local FIRST_PREVIEW_BYTES = 120

-- As much as is known of the payload of the key's holder, and whether that is only its start.
local function payload_of(name, record)
  local key, msg = unpack(try('HMGET', TASK .. record.holder, 'key', 'msg') or {})
  budget.spend_on_bytes(#(msg or ''))
  -- The id may since have been given to another task.
  if msg and (key == name or string.find(msg, name, 1, true)) then
    return message.read_text(msg, message.PAYLOAD), false
  end
  local kept = record.preview or ''
  return kept, #kept < (record.payload_size or 0) or (not record.payload_size and #kept == FIRST_PREVIEW_BYTES)
end

local function is_wanted(name, record, payload)
  local type, digest = string.match(name, '^(.*):(%x*)$')
  local searched = record.label .. '\n' .. (type or name) .. '\n' .. payload
  -- A part of a digest or of a random id would match by chance.
  return request.digests[digest or '']
    or text.closeness(name, request.text) == text.WHOLE or text.closeness(record.holder, request.text) == text.WHOLE
    or text.contains(searched, request.text)
    or text.has_words(request.words, function(word) return text.closeness(searched, word) end)
end

local function describe_key(name)
  local record, cooling, frees_at = key_state.read(name)
  if not record then return end
  local payload, is_cut = '', false
  if request or record.label == '' then payload, is_cut = payload_of(name, record) end
  if request and not is_wanted(name, record, payload) then return end
  local preview = record.label == '' and string.sub(payload, 1, constants.KEY_PREVIEW_BYTES) or ''
  local line, state = Q .. 'line:' .. name, try('HGET', TASK .. record.holder, 'state')
  return {
    name, record.policy.name, record.policy.period or 0, record.label,
    record.holder, state and require('lifecycle/tasks').state_of(record.holder, state), record.since,
    try('ZCARD', line) or 0, try('ZRANGE', line, 0, FOLLOWERS_SHOWN - 1) or {}, cooling, math.ceil(frees_at),
    preview, (is_cut or #preview < #payload) and 1 or 0, key_state.version(name, record, cooling),
  }
end

local rows = { 0 }
for index = 2, #ARGV do
  if budget.is_spent() then break end
  rows[1] = index - 1
  local readable, described = pcall(describe_key, ARGV[index])
  if readable and described then append(rows, described) end
end
return rows
