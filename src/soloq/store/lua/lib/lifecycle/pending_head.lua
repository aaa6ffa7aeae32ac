-- Taking pending tasks in the order in which they run. It stands apart from lifecycle/pending.lua, so that a claim
-- does not pay to define the ways in. What that module has buffered is written by commit().

local KEY = Q .. 'pending'

-- Takes out up to `count` ids. Returns false if there is none.
-- The second value, if any, has those that waited for their turn, and whose stored state is thus 'scheduled'.
local function pop(count)
  commit()
  if call('EXISTS', Q .. 'turns') == 1 then return require('fairness/rotation').pop(count) end
  return call('RPOP', KEY, int_string(count))
end

-- Undoes pop() for ids[first] and those after it.
local function unpop(ids, first, had_turn)
  if had_turn then return require('fairness/rotation').unpop(ids, first, had_turn) end
  local reversed = {}
  for index = #ids, first, -1 do reversed[#reversed + 1] = ids[index] end
  call('RPUSH', KEY, unpack(reversed))
end

local function is_empty()
  commit()
  return call('EXISTS', KEY, Q .. 'turns') == 0
end

local is_claiming, has_news

-- Tells idle workers that the list is no longer empty.
local function announce()
  if is_claiming then has_news = true else publish('ready', '') end
end

-- Settling a task may release the next, as in a serial line. If the same call claims that one, nobody is woken.
local function begin_exchange()
  is_claiming = true
end

local function end_exchange()
  is_claiming = false
  if has_news and not is_empty() then announce() end
end

return {
  pop = pop, unpop = unpop, is_empty = is_empty,
  announce = announce, begin_exchange = begin_exchange, end_exchange = end_exchange,
}
