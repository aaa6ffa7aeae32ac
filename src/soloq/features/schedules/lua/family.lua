-- Records the states of a family's unnamed schedules: see listing.py. request: {family, version, fields, ttl}.
-- Returns 0 if another process has changed the family since `version`, which is in its field ''.

local key = Q .. 'family:' .. request.family
if (tonumber(call('HGET', key, '')) or 0) ~= request.version then return 0 end
call('HSET', key, '', int_string(request.version + 1), unpack(request.fields))
if call('PTTL', key) < request.ttl then call('PEXPIRE', key, int_string(request.ttl)) end
return 1
