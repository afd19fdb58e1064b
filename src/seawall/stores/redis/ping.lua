-- Runs each command that the other scripts use, so that a user who may not is found out early.
-- KEYS: a string, a hash and a sorted set, none of which outlives the script by more than a moment.
-- The last key is a list before it is a sorted set.
local text, hash, set = KEYS[1], KEYS[2], KEYS[3]
local commands = {
  {'TIME'},
  -- A full server refuses only a script's first write.
  {'SET', text, '', 'PX', 1}, {'GET', text}, {'PTTL', text}, {'PEXPIRE', text, 1},
  {'HGET', hash, 'a'}, {'HGETALL', hash}, {'HKEYS', hash}, {'HDEL', hash, 'a'},
  {'HSET', hash, 'a', ''}, {'HDEL', hash, 'a'},
  {'LPOP', set}, {'RPUSH', set, 'a'}, {'LPOP', set},
  {'ZREVRANGEBYSCORE', set, 0, 0},
  {'ZCARD', set}, {'ZCOUNT', set, 0, 0}, {'ZRANGE', set, 0, 0}, {'ZRANGEBYSCORE', set, 0, 0},
  {'ZSCORE', set, 'a'}, {'ZREMRANGEBYRANK', set, 0, 0}, {'ZREMRANGEBYSCORE', set, 0, 0},
  {'ZREM', set, 'a'}, {'ZADD', set, 0, 'a'}, {'ZREM', set, 'a'},
}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then
    return redis.error_reply('ERR seawall needs the command ' .. command[1] .. ': ' .. reply.err)
  end
end
return 1
