-- Adds an entry to the audit trail. If a record is given, it is written too, or neither is.
-- KEYS: the sorted set of entries by number; the list of the numbers of this entry's group; and for
-- a record, its collection's keys as in read.lua.
-- ARGV: the entry, the size of a group, the retention; and a record as in compare_and_swap.lua.
local entry, group_size, retention, name, seen, text, expires = unpack(ARGV)
if name then
  local is_live = (tonumber(redis.call('ZSCORE', KEYS[4], name)) or 0) > now
  if (is_live and redis.call('HGET', KEYS[3], name) or '') ~= seen then return 0 end
end

-- The number is the time, so numbers also rise after the server has lost its data.
local last = tonumber(redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]) or 0
local number = string.format('%.0f', max(now, last + 1))
-- Redis checks its memory limit only at a script's first write, so that one must add data.
redis.call('ZADD', KEYS[1], number, string.format('[%s,%.0f,%s]', number, now, entry))
if redis.call('RPUSH', KEYS[2], number) > tonumber(group_size) then
  local oldest = redis.call('LPOP', KEYS[2])
  redis.call('ZREMRANGEBYSCORE', KEYS[1], oldest, oldest)
end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%.0f', now - retention))
keep_until(KEYS[1], now + retention)
keep_until(KEYS[2], now + retention)

if name then
  redis.call('HSET', KEYS[3], name, text)
  redis.call('ZADD', KEYS[4], expires, name)
  keep_until(KEYS[3], max(expires, now))
  keep_until(KEYS[4], max(expires, now))
end
return 1
