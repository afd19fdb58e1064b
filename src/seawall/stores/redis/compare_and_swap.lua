-- Writes each record whose text is still the one that the caller saw, and returns their names.
-- KEYS as in read.lua. ARGV, for each record: its name, the text seen or '', the text, its expiry.
-- A zero byte as the text seen stands for any text.
for _, name in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now, 'LIMIT', 0, 100)) do
  redis.call('HDEL', KEYS[1], name)
  redis.call('ZREM', KEYS[2], name)
end

local written = {}
for index = 1, #ARGV, 4 do
  local name, seen, text, expires = unpack(ARGV, index, index + 3)
  local is_live = (tonumber(redis.call('ZSCORE', KEYS[2], name)) or 0) > now
  if seen == '\0' or (is_live and redis.call('HGET', KEYS[1], name) or '') == seen then
    redis.call('HSET', KEYS[1], name, text)
    redis.call('ZADD', KEYS[2], expires, name)
    keep_until(KEYS[1], max(expires, now))
    keep_until(KEYS[2], max(expires, now))
    written[#written + 1] = name
  end
end
return written
