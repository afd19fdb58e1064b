-- Applies one claim to a bulkhead. It must give the same results as semaphore.py.
-- KEYS: a hash with an entry for each holder. ARGV: the holder, and the claim's packed numbers.
local WAITER_TIMEOUT, REWRITE_AFTER = 500000, 100000
local HELD, WAITING, SINCE, WRITTEN, EXPIRES = 1, 2, 3, 4, 5

local holder = ARGV[1]
local held, wanted, waits, limit, lease = struct.unpack('<ddddd', ARGV[2])

local function is_waiting(entry)
  return entry[WAITING] > 0 and now < entry[WRITTEN] + WAITER_TIMEOUT
end

local fields, others, mine = redis.call('HGETALL', KEYS[1]), {}, nil
for index = 1, #fields, 2 do
  local entry = cmsgpack.unpack(fields[index + 1])
  if entry[WRITTEN] > now then
    local step = now - entry[WRITTEN]
    entry[SINCE], entry[WRITTEN], entry[EXPIRES] = entry[SINCE] + step, now, entry[EXPIRES] + step
    redis.call('HSET', KEYS[1], fields[index], cmsgpack.pack(entry))
  end
  if entry[EXPIRES] <= now then
    redis.call('HDEL', KEYS[1], fields[index])
  elseif fields[index] == holder then
    mine = entry
  else
    others[#others + 1] = entry
  end
end

local since, taken, ahead = mine and is_waiting(mine) and mine[SINCE] or now, held, 0
for _, entry in ipairs(others) do
  taken = taken + entry[HELD]
  if is_waiting(entry) and entry[SINCE] < since then ahead = ahead + entry[WAITING] end
end
local permits = max(min(wanted, limit - taken - ahead), 0)
local waiting = (wanted - permits) * waits
held = held + permits

if held == 0 and waiting == 0 then
  if mine then redis.call('HDEL', KEYS[1], holder) end
elseif not (mine and mine[HELD] == held and mine[WAITING] == waiting
    and now < mine[WRITTEN] + REWRITE_AFTER) then
  local entry = {held, waiting, permits > 0 and now or since, now, now + lease}
  redis.call('HSET', KEYS[1], holder, cmsgpack.pack(entry))
  keep_until(KEYS[1], now + lease)
end
return {permits, taken + permits}
