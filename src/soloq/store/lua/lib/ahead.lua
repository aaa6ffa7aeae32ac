--#include lib/keys
-- Most keys of a large enqueue are free. They are looked up, and taken, in a few variadic commands:
-- the script calls look_ahead() before it admits, and write_additions() afterwards.

-- Names that are known to be neither held, nor cooling, nor locked.
local untouched
local new_records, new_locks = {}, {}

local function write_additions()
  if #new_records > 0 then call('HSET', Q .. 'keys', unpack(new_records)) end
  if #new_locks > 0 then call('MSET', unpack(new_locks)) end
  new_records, new_locks = {}, {}
end

local function look_ahead(newcomers)
  local names, strings, cooling, takes_locks = {}, {}, Q .. 'cooling:', false
  for index = 1, #newcomers do
    local newcomer = newcomers[index]
    if newcomer.name then
      names[#names + 1], strings[#names + 1] = newcomer.name, cooling .. newcomer.name
      takes_locks = takes_locks or not newcomer.rule or policy_of(newcomer.rule).name == 'unique'
    end
  end
  local count = #names
  if count < 2 then return end
  for index = 1, takes_locks and count or 0 do strings[count + index] = LOCKS .. names[index] end
  local records = call('HMGET', Q .. 'keys', unpack(names))
  strings = call('EXISTS', unpack(strings)) > 0 and call('MGET', unpack(strings)) or {}
  untouched = {}
  for index = 1, count do
    untouched[names[index]] = not (records[index] or strings[index] or strings[count + index])
  end
end

-- True at most once for a name. After false, the key may be read in the usual way.
local function is_untouched(name)
  if not untouched then return false end
  local answer = untouched[name]
  untouched[name] = false
  if not answer and #new_records > 0 then write_additions() end
  return answer
end

local function add_record(name, record)
  if not untouched then return save_record(name, record) end
  local count = #new_records
  new_records[count + 1], new_records[count + 2] = name, pack_record(record)
end

local function add_lock(lock, id)
  if not untouched then return call('SET', lock, id) end
  local count = #new_locks
  new_locks[count + 1], new_locks[count + 2] = lock, id
end
