-- Who holds how many of the slots. The messages are in concurrency/shared.rs.

local holders, members = read(KEYS[1]) or {}, 1
local since = (holders[ask.member] or {}).since or now
holders[ask.member] = nil
for member, holder in pairs(holders) do
  if holder.expires <= now then holders[member] = nil else members = members + 1 end
end

-- Others keep what they hold, and what they want of an equal part. Where there are too few slots
-- to go round, the member that has been without one the longest is next.
local equal, free = math.floor(ask.max / members), ask.max
for _, holder in pairs(holders) do
  local is_next = holder.since and holder.since < since
  free = free - math.max(holder.held, math.min(holder.wanted, equal), is_next and 1 or 0)
end

local granted = math.max(math.min(ask.wanted, math.max(free, math.min(ask.kept, equal))), 0)
local held = math.max(granted, ask.kept)
if ask.wanted > 0 or held > 0 then
  holders[ask.member] =
    { held = held, wanted = ask.wanted, since = held == 0 and since or nil, expires = now + ask.term }
end
write(KEYS[1], holders, now + ask.term)
return cjson.encode({ granted = granted, members = members })
