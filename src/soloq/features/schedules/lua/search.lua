-- Looks through some of the stored schedules' names. request: {after, text (in lower case), skip, most}.
-- Returns the last name that it looked at or false at the end, how many matched, and `most` of them after `skip`.

local AT_ONCE = 5000

local names = call('ZRANGEBYLEX', Q .. 'names', '(' .. request.after, '+', 'LIMIT', 0, AT_ONCE)
local count, found, text = 0, {}, request.text
for index = 1, string.find(string.lower(table.concat(names, '\n')), text, 1, true) and #names or 0 do
  if string.find(string.lower(names[index]), text, 1, true) then
    count = count + 1
    if count > request.skip and #found < request.most then append(found, names[index]) end
  end
end
return { #names == AT_ONCE and names[AT_ONCE], count, found }
