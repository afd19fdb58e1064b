-- One claim on a bulkhead: the twin of semaphore.py. KEYS: the hash of seats, by holder.
local PLACE_IS_KEPT, REWRITE_AFTER = 500000, 100000
local HELD, WAITING, SINCE, WRITTEN, EXPIRES = 1, 2, 3, 4, 5

local holder = ARGV[1]
local held, wanted, waits, limit, lease = struct.unpack('<ddddd', ARGV[2])

local function is_waiting(seat)
  return seat[WAITING] > 0 and now < seat[WRITTEN] + PLACE_IS_KEPT
end

local fields, others, mine = redis.call('HGETALL', KEYS[1]), {}, nil
for index = 1, #fields, 2 do
  local seat = cmsgpack.unpack(fields[index + 1])
  if seat[WRITTEN] > now then
    local step = now - seat[WRITTEN]
    seat[SINCE], seat[WRITTEN], seat[EXPIRES] = seat[SINCE] + step, now, seat[EXPIRES] + step
    redis.call('HSET', KEYS[1], fields[index], cmsgpack.pack(seat))
  end
  if seat[EXPIRES] <= now then
    redis.call('HDEL', KEYS[1], fields[index])
  elseif fields[index] == holder then
    mine = seat
  else
    others[#others + 1] = seat
  end
end

local since, taken, ahead = mine and is_waiting(mine) and mine[SINCE] or now, held, 0
for _, seat in ipairs(others) do
  taken = taken + seat[HELD]
  if is_waiting(seat) and seat[SINCE] < since then ahead = ahead + seat[WAITING] end
end
local permits = max(min(wanted, limit - taken - ahead), 0)
local waiting = (wanted - permits) * waits
held = held + permits

if held == 0 and waiting == 0 then
  if mine then redis.call('HDEL', KEYS[1], holder) end
elseif not (mine and mine[HELD] == held and mine[WAITING] == waiting
    and now < mine[WRITTEN] + REWRITE_AFTER) then
  local seat = {held, waiting, permits > 0 and now or since, now, now + lease}
  redis.call('HSET', KEYS[1], holder, cmsgpack.pack(seat))
  keep_until(KEYS[1], now + lease)
end
return {permits, taken + permits}
