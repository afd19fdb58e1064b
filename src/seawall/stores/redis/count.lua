-- Counts a limiter's keys that have permits in use.
-- KEYS: the index of a limiter's keys, by the time when each becomes idle.
return redis.call('ZCOUNT', KEYS[1], now + 1, '+inf')
