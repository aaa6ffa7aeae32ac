-- Brings the sets of turns.lua back in step with the tasks, after other tools have changed either.

local turns = require('fairness/turns')

-- Whether a claim can reach this task, if it waits for its turn at all.
local function is_reachable(id)
  local score = turns.waits(id)
  if not score then return true end
  local order = call('HGET', TASK .. id, 'order') or '\n100'
  local found = call('ZMSCORE', turns.ENTRIES, turns.entries_of(id, order, score))
  return (found[1] or found[2]) and call('ZSCORE', turns.RING, string.sub(order, 1, -5)) and true
end

local function relist(id)
  local order = call('HGET', TASK .. id, 'order') or '\n100'
  turns.remove(id)
  turns.add(id, order)
end

local function is_stale(entry)
  local id, score = turns.read_entry(entry)
  return call('ZSCORE', turns.ENTRIES, entry) and not (id and turns.waits(id) == score)
end

local function remove_entry(entry)
  call('ZREM', turns.ENTRIES, entry)
  turns.leave_ring_if_done(string.match(entry, '^[^\n]*'))
end

-- With no ring, tasks that still wait have lost their entries. A batch of them moves to the pending list, as Go
-- would move them. Returns how many.
local function release_unreachable()
  turns.flush()
  if call('EXISTS', turns.RING) == 1 then return 0 end
  local ids = call('ZRANGEBYSCORE', turns.SCHEDULED, '-inf', '(0', 'LIMIT', 0, MAX_BATCH)
  for _, id in ipairs(ids) do
    call('ZREM', turns.SCHEDULED, id)
    if call('HGET', TASK .. id, 'state') == 'scheduled' then require('lifecycle/pending').add_to_list(id) end
  end
  if turns.count() == 0 then turns.clear() end
  return #ids
end

return {
  is_reachable = is_reachable,
  relist = relist,
  is_stale = is_stale,
  remove_entry = remove_entry,
  release_unreachable = release_unreachable,
}
