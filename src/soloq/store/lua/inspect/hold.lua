-- Starts or ends a hold: see fairness/holds.lua. request: {hold, ends}.

ignore_maxmemory()
if request.ends then return call('ZREM', require('fairness/turns').HOLDS, request.hold) end
require('fairness/holds').renew(request.hold)
return 1
