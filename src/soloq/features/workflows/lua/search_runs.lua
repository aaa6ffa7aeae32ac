-- One batch of a search through a list of runs, newest first. request: {list, filter, oldest, newest}, the last two as
-- scores. ARGV[2] is the id that the last batch stopped at, whose score was `newest`.
-- Returns {how many were looked at, the id and score of each match, the id and score to go on from if any are left}.

local budget = require('inspect/budget')
local filter = require('inspect/filter')

local list = Q .. 'runs:' .. request.list
-- Many runs can share a millisecond. If that one has left its place, the others are read again.
local is_in_place = ARGV[2] and tonumber(call('ZSCORE', list, ARGV[2])) == request.newest
local start = is_in_place and call('ZREVRANK', list, ARGV[2])
  or call('ZCOUNT', list, '(' .. int_string(request.newest), '+inf')
local page, found = call('ZREVRANGE', list, start, start + MAX_BATCH, 'WITHSCORES'), {}
for at = 1, #page, 2 do
  local id, score, looked_at = page[at], tonumber(page[at + 1]), (at - 1) / 2
  if score < request.oldest then return { looked_at, found } end
  if looked_at == MAX_BATCH or (looked_at > 0 and budget.is_spent()) then return { looked_at, found, { id, score } } end
  budget.spend(0.4)
  if filter.matches(id, request.filter) then append(found, { id, score }) end
end
return { #page / 2, found }
