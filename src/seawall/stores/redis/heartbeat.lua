-- Renews each member's lease, and returns the `Membership` of each.
-- KEYS: groups, each a sorted set of members by expiry. ARGV: the lease, then a member of each.
local expires, memberships = now + ARGV[1], {}
for index, group in ipairs(KEYS) do
  local member = ARGV[index + 1]
  redis.call('ZADD', group, expires, member)
  redis.call('ZREMRANGEBYSCORE', group, '-inf', now)
  keep_until(group, expires)
  local members, rank = redis.call('ZRANGE', group, 0, -1), 0
  for _, other in ipairs(members) do
    if other < member then rank = rank + 1 end
  end
  local oldest = tonumber(redis.call('ZSCORE', group, members[1]))
  memberships[index] = {#members, rank, expires, oldest}
end
return memberships
