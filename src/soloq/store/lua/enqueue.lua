--#include lib/admit
--#include lib/once
-- request: {newcomers, the set of queues or nil on a cluster, queue}. A newcomer that is a bare id has no
-- options. Their messages are ARGV[2...].
-- Returns whether the caller must list the queue, then {index, outcome...} for each that was not created.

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
    local newcomer = newcomers[index]
    if type(newcomer) == 'string' then
      make_pending(newcomer, 'msg', ARGV[index + 1])
    else
      local outcome = admit(newcomer, ARGV[index + 1])
      if outcome then append(reply, { index, unpack(outcome) }) end
    end
  end
  flush()
  save_tallies()
  return reply
end)
