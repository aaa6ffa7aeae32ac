--#include lib/once
--#include lib/pending
-- request: {newcomers, the set of queues or nil on a cluster, queue}. A newcomer that is a bare id has no
-- options. Their messages are ARGV[2...].
-- Returns whether the caller must list the queue, then {index, outcome...} for each that was not created.

-- A script defines its functions anew on every call, which is most of what a small call costs. Included
-- here, admission costs plain tasks nothing.
local function admit_all(newcomers, reply)
--#include lib/admit

  for index = 1, #newcomers do
    if type(newcomers[index]) == 'string' then newcomers[index] = { id = newcomers[index] } end
  end
  look_ahead(newcomers)
  for index = 1, #newcomers do
    local outcome = admit(newcomers[index], ARGV[index + 1])
    if outcome then append(reply, { index, unpack(outcome) }) end
  end
  write_additions()
  flush()
  save_tallies()
end

return once(function()
  local newcomers, registry = request[1], request[2]
  local reply = { 0 }
  -- This write comes first, so that a full Redis refuses the whole call.
  if registry then
    call('SADD', registry, request[3])
  elseif call('SET', Q .. 'listed', '1', 'NX', 'EX', 60) then
    reply[1] = 1
  end
  for index = 1, #newcomers do
    if type(newcomers[index]) ~= 'string' then
      admit_all(newcomers, reply)
      return reply
    end
  end
  for index = 1, #newcomers do make_pending(newcomers[index], 'msg', ARGV[index + 1]) end
  flush_pending()
  return reply
end)
