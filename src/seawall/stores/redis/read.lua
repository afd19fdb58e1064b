-- Returns the time, and the records of a collection that have not expired.
-- KEYS: the collection's hash of texts, and its sorted set of expiries.
-- ARGV: names, or none for all.
local found = {}
for _, name in ipairs(#ARGV > 0 and ARGV or redis.call('HKEYS', KEYS[1])) do
  local text = redis.call('HGET', KEYS[1], name)
  local expires = text and tonumber(redis.call('ZSCORE', KEYS[2], name))
  if expires and expires > now then found[#found + 1] = {name, text, expires} end
end
return {now, found}
