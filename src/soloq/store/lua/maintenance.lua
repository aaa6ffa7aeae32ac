-- One batch of one maintenance job. request: {job}. Returns {how much it changed, whether there is more to check}.
-- The hash `upkeep` shares the time of the next round, and the places of scans, among workers.

local bytes = require('runtime/bytes')
local exit = require('lifecycle/exit')
local keys = require('unique/keys')
local lease = require('lifecycle/lease')

local ROUND = 8000
local STATE = Q .. 'upkeep'
local jobs = {}

function jobs.start_round()
  if now < tonumber(call('HGET', STATE, 'next') or 0) then return 0, false end
  call('HSET', STATE, 'next', int_string(now + ROUND))
  call('EXPIRE', STATE, 600)
  return 1, false
end

function jobs.completed()
  require('workflows/hooks').collect_completed()
  local due = call('ZRANGEBYSCORE', Q .. 'completed', '-inf', int_string(now_s), 'LIMIT', 0, MAX_BATCH)
  local ids = bytes.first_to_delete(due)
  exit.expire('completed', ids)
  return #ids, #ids < #due or #due == MAX_BATCH
end

-- An active id with no lease gets one that has run out. Such ids drift to the old end of the list.
function jobs.leaseless()
  local ids, repaired = call('LRANGE', Q .. 'active', -MAX_BATCH, -1), 0
  if #ids == 0 then return 0, false end
  for index, score in ipairs(call('ZMSCORE', Q .. 'lease', unpack(ids))) do
    if not score then repaired = repaired + call('ZADD', Q .. 'lease', lease.score_in(-1), ids[index]) end
  end
  if repaired > 0 then publish('events', 'expired') end
  return repaired, false
end

local function repair_keys(scan, collection, stride)
  local page = call(scan, Q .. collection, call('HGET', STATE, collection) or '0', 'COUNT', MAX_BATCH / 2)
  local repaired = 0
  for index = 1, #page[2], stride do
    -- The next batch reads the same page, in which these need no repair any more.
    if repaired > 0 and bytes.fill_a_batch() then return repaired, true end
    local name = page[2][index]
    local record, _, was_repaired = keys.load_and_repair(name)
    if was_repaired then repaired = repaired + 1 end
    if stride == 1 and not record then call('SREM', Q .. 'lines', name) end
  end
  call('HSET', STATE, collection, page[1])
  call('EXPIRE', STATE, 600)
  return repaired, page[1] ~= '0' or require('unique/release').is_out_of_skips()
end

function jobs.lines()
  return repair_keys('SSCAN', 'lines', 1)
end

function jobs.keys()
  return repair_keys('HSCAN', 'keys', 2)
end

function jobs.spellings()
  local page = call('HSCAN', Q .. 'spellings', call('HGET', STATE, 'spellings') or '0', 'COUNT', MAX_BATCH / 2)
  call('HSET', STATE, 'spellings', page[1])
  call('EXPIRE', STATE, 600)
  return require('unique/spellings').remove_free(page[2]), page[1] ~= '0'
end

-- Go ends tasks without updating the index of tags.
function jobs.tags()
  local index, from = Q .. 'tags', call('HGET', STATE, 'tags') or '-'
  local entries = call('ZRANGEBYLEX', index, from, '+', 'LIMIT', 0, MAX_BATCH)
  if #entries == 0 and from == '-' then return 0, false end
  call('HSET', STATE, 'tags', #entries == MAX_BATCH and '(' .. entries[#entries] or '-')
  call('EXPIRE', STATE, 600)
  return require('tags/index').remove_stale(entries), #entries == MAX_BATCH
end

function jobs.waits()
  if call('EXISTS', Q .. 'waits') == 0 then return 0, false end
  local removed, following = require('lifecycle/wait_index').remove_stale(call('HGET', STATE, 'waits') or 0)
  call('HSET', STATE, 'waits', following or 0)
  call('EXPIRE', STATE, 600)
  return removed, following
end

ignore_maxmemory()
local changed, more = jobs[request.job]()
return { changed, more and 1 or 0 }
