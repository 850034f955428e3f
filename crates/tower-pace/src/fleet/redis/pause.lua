-- A pause that only extends. The messages are in retry_after/shared.rs.

local ends = (read(KEYS[1]) or {}).ends or now
if ask.pause > 0 and now + ask.pause > ends then
  ends = now + ask.pause
  write(KEYS[1], { ends = ends }, ends)
end
return cjson.encode({ pause = math.max(ends - now, 0) })
