-- One order on one meter: the twin of metering.py and core/meters.py, which explain the arithmetic.
-- KEYS: the meter and, unless it is the limiter's own, the index of the limiter's keys.
-- ARGV: the numbers of the tariff and of the order, packed as doubles.
local CYCLES, TOKEN_BUCKET, SLIDING_LOG = 1, 2, 3
local BOOK, REFUND, CHARGE, DRAIN, PAUSE, READ, TAKE = 1, 2, 3, 4, 5, 6, 7
local SLOTS = 100

local new_kind, new_limit, new_period, max_keys, verb, permits, when =
  struct.unpack('<ddddddd', ARGV[1])

-- Cycles: `mark` is when the cycle ends, and `level` the permits left in it.
-- Token bucket: `mark` is when it was filled, and `level` the permits times the period.
-- Sliding log: `level` is the permits in `log`, which holds time, permits, time, permits.
-- `spare` holds time, permits, time, permits too.
local kind, limit, period, paused_until, mark, level, spare, log

local function start_afresh()
  kind, limit, period = new_kind, new_limit, new_period
  paused_until, mark, spare, log = now, now, {}, {}
  level = kind == CYCLES and limit or kind == TOKEN_BUCKET and limit * period or 0
end

local function remove_pair(list, index)
  table.remove(list, index)
  table.remove(list, index)
end

local function catch_up()
  local start = max(now, paused_until)
  local passed = start
  if kind == CYCLES then
    if start >= mark then
      local cycles = floor((start - mark) / period) + 1
      mark, level = mark + cycles * period, min(level + cycles * limit, limit)
    end
    passed = mark - period
  elseif kind == TOKEN_BUCKET then
    if start > mark then
      mark, level = start, min(level + (start - mark) * limit, limit * period)
    end
  else
    while log[1] and log[1] <= start - period do
      level = level - log[2]
      remove_pair(log, 1)
    end
  end
  while spare[1] and spare[1] < passed do remove_pair(spare, 1) end
  return start
end

local function free()
  return kind == CYCLES and level or kind == TOKEN_BUCKET and floor(level / period) or limit - level
end

local function wait_for(start, wanted)
  if kind == CYCLES then
    if wanted <= level then return 0 end
    return mark - start + (math.ceil((wanted - level) / limit) - 1) * period
  elseif kind == TOKEN_BUCKET then
    return max(math.ceil((wanted * period - level) / limit), 0)
  end
  local at, must_leave, index = max(start, log[#log - 1] or start), level + min(wanted - limit, 0), 1
  while must_leave > 0 do
    at, must_leave, index = max(at, log[index] + period), must_leave - log[index + 1], index + 2
  end
  return at - start
end

local function slot_end(at)
  local slot = limit > SLOTS and floor(period / SLOTS) + 1 or 1
  return at - math.fmod(at, slot) + slot - 1
end

local function take(at, amount)
  if kind == CYCLES then
    level = level - amount
  elseif kind == TOKEN_BUCKET then
    level = level - amount * period
  else
    local last = #log
    if last > 0 and at <= slot_end(log[last - 1]) then
      log[last - 1], log[last] = max(log[last - 1], at), log[last] + amount
    else
      log[last + 1], log[last + 2] = at, amount
    end
    level = level + amount
  end
end

local function available()
  local start, total = catch_up(), free()
  for index = 2, #spare, 2 do total = total + spare[index] end
  return start == now and total or min(total, 0)
end

local function retune()
  if kind ~= new_kind then
    local spent, until_ = new_limit - available(), paused_until
    start_afresh()
    if spent > 0 then take(catch_up(), spent) end
    paused_until = max(paused_until, until_)
    return
  end
  local start = catch_up()
  if kind == CYCLES then
    mark = min(mark, start + new_period)
  elseif kind == TOKEN_BUCKET then
    -- Whole permits apart from the rest, because the plain product may not fit a double.
    local whole = free()
    local rest = floor((level - whole * period) * new_period / period)
    level = min(whole * new_period + rest, new_limit * new_period)
  end
  limit, period, spare = new_limit, new_period, {}
end

local function book(wanted, patience)
  local start = catch_up()
  for index = 1, #spare, 2 do
    if spare[index + 1] >= wanted then
      local wait = max(spare[index], start) - now
      if wait <= patience then
        spare[index + 1] = spare[index + 1] - wanted
        if spare[index + 1] == 0 then remove_pair(spare, index) end
      end
      return wait
    end
  end
  local at = start + wait_for(start, wanted)
  if at - now <= patience then take(at, wanted) end
  return at - now
end

local function refund()
  local start = catch_up()

  local function overtaken(at)
    if kind == CYCLES then return level < 0 and at < start + wait_for(start, 0) end
    if kind == TOKEN_BUCKET then return start < at and at < start + wait_for(start, 0) end
    return #log > 0 and start < at and at < log[#log - 1]
  end

  local function undo(at, amount)
    if kind == CYCLES then
      if at >= mark - period then level = min(level + amount, max(level, limit)) end
    elseif kind == TOKEN_BUCKET then
      level = min(level + amount * period, limit * period)
    else
      local index = #log - 1
      while index > 0 and log[index] > slot_end(at) do index = index - 2 end
      if index < 1 then return end
      amount = min(amount, log[index + 1])
      level, log[index + 1] = level - amount, log[index + 1] - amount
      if log[index + 1] == 0 then remove_pair(log, index) end
    end
  end

  if overtaken(when) then
    local index = 1
    while spare[index] and (spare[index] < when or spare[index] == when and spare[index + 1] <= permits) do
      index = index + 2
    end
    table.insert(spare, index, permits)
    table.insert(spare, index, when)
    return
  end
  undo(when, permits)
  while spare[1] and not overtaken(spare[#spare - 1]) do
    local amount = table.remove(spare)
    undo(table.remove(spare), amount)
  end
end

local stored, changed, written, idle_at = redis.call('GET', KEYS[1]), false, now, now
if stored then
  kind, limit, period, written, idle_at, paused_until, mark, level, spare, log =
    cmsgpack.unpack(stored)
  now = max(now, written)
end
if now < idle_at and stored then
  changed = kind ~= new_kind or limit ~= new_limit or period ~= new_period
  if changed then retune() end
else
  if KEYS[2] then
    -- A few at a time: more than one call adds, and too few to stall the server.
    local idle = redis.call('ZCOUNT', KEYS[2], '-inf', now)
    if idle > 0 then redis.call('ZREMRANGEBYRANK', KEYS[2], 0, min(idle, 100) - 1) end
    local books = verb == BOOK or verb == TAKE
    if books and redis.call('ZCARD', KEYS[2]) - max(idle - 100, 0) >= max_keys then
      return struct.pack('<i8i8i8i8', 0, max(new_period, when + 1), now, 0)
    end
  end
  start_afresh()
end

local done, wait = 0, 0
if verb == BOOK then
  wait = book(permits, when)
  if wait <= when then done = permits end
elseif verb == TAKE then
  while done < permits and book(1, -1) == 0 do
    local amount = min(permits - done, spare[2] or free())
    book(amount, 0)
    done = done + amount
  end
  wait = done == 0 and book(1, -1) or kind == CYCLES and mark - now or period
elseif verb == READ then
  wait = book(1, -1)
elseif verb == REFUND then
  refund()
elseif verb == CHARGE then
  take(catch_up(), permits)
elseif verb == DRAIN then
  local start = catch_up()
  spare, done = {}, start == now and max(free(), 0) or 0
  if done > 0 then take(start, done) end
elseif verb == PAUSE then
  paused_until = max(paused_until, now + when)
end

local left = available()
if changed or done > 0 or (verb ~= BOOK and verb ~= TAKE and verb ~= READ) then
  local start = max(now, paused_until)
  if kind == SLIDING_LOG then
    idle_at = #log > 0 and max(start, log[#log - 1] + period) or start
  else
    idle_at = start + wait_for(start, limit)
  end
  stored = cmsgpack.pack(kind, limit, period, now, idle_at, paused_until, mark, level, spare, log)
  redis.call('SET', KEYS[1], stored, 'PX', lifetime(idle_at))
  if KEYS[2] then
    redis.call('ZADD', KEYS[2], idle_at, string.sub(KEYS[1], -32))
    keep_until(KEYS[2], idle_at)
  end
end
return struct.pack('<i8i8i8i8', done, min(wait, 2 ^ 62), now, max(left, -2 ^ 62))
