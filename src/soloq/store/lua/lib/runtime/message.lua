-- Just enough protobuf to change single fields of a TaskMessage.

local TYPE, PAYLOAD, ID, QUEUE, MAX_RETRY, RETRIED, ERROR = 1, 2, 3, 4, 5, 6, 7
local DEADLINE, LOCK, FAILED_AT, RETENTION, COMPLETED_AT, HEADERS = 9, 10, 11, 12, 13, 15

local function varint(number)
  local bytes = ''
  while number >= 128 do
    bytes = bytes .. string.char(number % 128 + 128)
    number = math.floor(number / 128)
  end
  return bytes .. string.char(number)
end

-- Appending a field to a message overrides any earlier value of it.
local function number_field(field, number)
  return string.char(field * 8) .. varint(number)
end

local function text_field(field, text)
  return string.char(field * 8 + 2) .. varint(#text) .. text
end

local function read_varint(msg, at)
  local number, scale = 0, 1
  for position = at, at + 9 do
    local byte = string.byte(msg, position)
    if not byte then return end
    number = number + byte % 128 * scale
    if byte < 128 then return number, position + 1 end
    scale = scale * 128
  end
end

-- Returns each field's bytes by number, to be joined again, and each field's value (for text, its length).
-- Returns nothing for a malformed message.
local function split(msg)
  local fields, values = { '', '', '', '', '', '', '', '', '', '', '', '', '', '', '' }, {}
  local at = 1
  while at <= #msg do
    local tag, after = read_varint(msg, at)
    if not tag or tag < 8 then return end
    local field, wire, value = math.floor(tag / 8), tag % 8, nil
    if wire == 0 or wire == 2 then
      value, after = read_varint(msg, after)
      if not value then return end
      if wire == 2 then after = after + value end
    elseif wire == 1 or wire == 5 then
      after = after + (wire == 1 and 8 or 4)
    else
      return
    end
    if after > #msg + 1 then return end
    local bytes = string.sub(msg, at, after - 1)
    if field < HEADERS then
      fields[field], values[field] = bytes, value
    else
      fields[HEADERS] = fields[HEADERS] .. bytes
    end
    at = after
  end
  return fields, values
end

-- One field's value (for text, its length) and where its bytes end. It copies nothing, so it is quicker than split().
local function find(msg, field)
  local at, size, found, found_end = 1, #msg, nil, nil
  while at < size do
    local tag, value = string.byte(msg, at, at + 1)
    if tag >= 128 then return found, found_end end
    if value < 128 then at = at + 2 else value, at = read_varint(msg, at + 1) end
    local wire = tag % 8
    if not value or (wire ~= 0 and wire ~= 2) then return found, found_end end
    if wire == 2 then at = at + value end
    if tag - wire == field * 8 then found, found_end = value, at - 1 end
  end
  return found, found_end
end

-- A text field, or '' if it is not set. With `most`, only so many bytes of it.
local function read_text(msg, field, most)
  local size, last = find(msg, field)
  if not size or last > #msg or size > last then return '' end
  return string.sub(msg, last - size + 1, last - size + math.min(size, most or size))
end

local function payload_digest(msg)
  return string.sub(redis.sha1hex(read_text(msg, PAYLOAD)), 1, 12)
end

local function read_number(msg, field)
  return find(msg, field) or 0
end

-- Go cannot list or recover past a message that it cannot read, so one is moved aside for a stand-in.
local function set_aside(id, msg)
  call('HSETNX', TASK .. id, 'unreadable_msg', msg)
  local queue = string.match(Q, '{(.*)}:$')
  return text_field(TYPE, constants.UNREADABLE_TYPE) .. text_field(ID, id) .. text_field(QUEUE, queue)
end

local function open(id)
  local msg = call('HGET', TASK .. id, 'msg') or ''
  require('runtime/bytes').add(#msg)
  local fields, values = split(msg)
  if fields and values[TYPE] then return fields, values end
  return split(set_aside(id, msg))
end

local function note_error(id, text, spends_retry)
  local fields, values = open(id)
  fields[ERROR] = text_field(ERROR, text)
  fields[FAILED_AT] = number_field(FAILED_AT, now_s)
  if spends_retry then fields[RETRIED] = number_field(RETRIED, (values[RETRIED] or 0) + 1) end
  call('HSET', TASK .. id, 'msg', table.concat(fields))
end

local function read_lock(id)
  local fields, values = open(id)
  return values[LOCK] and string.sub(fields[LOCK], -values[LOCK])
end

return {
  TYPE = TYPE,
  PAYLOAD = PAYLOAD,
  ID = ID,
  QUEUE = QUEUE,
  MAX_RETRY = MAX_RETRY,
  RETRIED = RETRIED,
  ERROR = ERROR,
  DEADLINE = DEADLINE,
  LOCK = LOCK,
  FAILED_AT = FAILED_AT,
  RETENTION = RETENTION,
  COMPLETED_AT = COMPLETED_AT,
  number_field = number_field,
  text_field = text_field,
  read_varint = read_varint,
  read_text = read_text,
  payload_digest = payload_digest,
  read_number = read_number,
  split = split,
  set_aside = set_aside,
  open = open,
  note_error = note_error,
  read_lock = read_lock,
}
