--#include inspect/lib
--#include lib/describe
-- One step of a listing. request: {state, group, type, start, look (at most so many), want (so many)}.
-- Returns {now, the state's count, how many were looked at, descriptions}.

local state, found, seen = request.state, {}, 0
for _, id in ipairs(ids_of(state, request.group, request.start, request.look)) do
  if work_left <= 0 or #found == request.want then break end
  seen = seen + 1
  if (not request.type or has_type(id, request.type)) and weigh(id) then
    spend(0.5)
    append(found, describe(id))
  end
end
return { math.floor(now), count_of(state, request.group), seen, found }
