-- Returns entries of the audit trail, newest first.
-- KEYS: the sorted set of entries. ARGV: the number to start below, how many, the retention.
local oldest = string.format('(%.0f', now - ARGV[3])
return redis.call('ZREVRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], oldest, 'LIMIT', 0, ARGV[2])
