-- KEYS: the index of a limiter's keys, by the time when each falls idle.
return redis.call('ZCOUNT', KEYS[1], now + 1, '+inf')
