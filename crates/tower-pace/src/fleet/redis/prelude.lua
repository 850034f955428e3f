-- The start of every script. Times are seconds on Redis's clock. A key holds one MessagePack map.

local ask = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

-- A value that cannot be read counts as none.
local function read(key)
  local is_read, value = pcall(cmsgpack.unpack, redis.call('GET', key) or '')
  return is_read and type(value) == 'table' and value or nil
end

local function write(key, value, expires)
  local milliseconds = string.format('%d', math.max(math.ceil((expires - now) * 1000), 1))
  redis.call('SET', key, cmsgpack.pack(value), 'PX', milliseconds)
end

