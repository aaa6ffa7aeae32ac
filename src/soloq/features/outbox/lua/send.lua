-- Admits the tasks of outbox rows, each only once. `rows` has {token, AdmitParams} for each message in ARGV[2...].
-- A row's marker holds the outcome as JSON, and has no expiry until the row is known to be marked as sent.
-- Returns the outcomes. If the sender read the rows too long ago, a marker may have expired since: it then
-- returns Redis's time and does nothing.

local admit = require('lifecycle/admit')

local rows, read_at, valid_for = unpack(request, 1, 3)
local real_now = now - clock_offset_us / 1000
if math.abs(real_now - read_at) > valid_for then return math.floor(real_now) end

respect_maxmemory()
local outcomes = {}
for index, row in ipairs(rows) do
  local marker = Q .. 'outbox_marker:' .. row[1]
  local outcome = call('GET', marker)
  if not outcome then
    outcome = cjson.encode(admit.task(row[2], ARGV[index + 1]) or false)
    -- If a later row fails the script, this one must be whole.
    commit()
  end
  -- Also for a repeat, so that a WAIT after this call covers the first one too.
  call('SET', marker, outcome, 'KEEPTTL')
  outcomes[index] = outcome
end
return outcomes
