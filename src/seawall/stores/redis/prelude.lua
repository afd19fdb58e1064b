-- Starts every script. Times are microseconds, which a double holds exactly.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local floor, min, max = math.floor, math.min, math.max

-- The milliseconds to keep a key that is of no use after `at`: a little longer, up to 100 years.
local function lifetime(at)
  return min(floor((at - now) / 1000), 3153600000000) + 1000
end

local function keep_until(key, at)
  if redis.call('PTTL', key) < lifetime(at) then redis.call('PEXPIRE', key, lifetime(at)) end
end

