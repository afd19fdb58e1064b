-- Applies one operation to one key of a rate limiter. It must give the same results as
-- limiter_state.py and core/rate_algorithms.py, which explain the arithmetic.
-- KEYS: the key's state and, unless the key is empty, the index of the limiter's keys.
-- ARGV: the numbers of the `LimitSpec` and of the `LimiterOp`, packed as doubles.
local FIXED_WINDOW, TOKEN_BUCKET, SLIDING_LOG = 1, 2, 3
local RESERVE, REFUND, CHARGE, DRAIN, PAUSE, READ, TAKE, ADVANCE = 1, 2, 3, 4, 5, 6, 7, 8
local SLOTS = 100

local new_kind, new_limit, new_period, max_keys, op_code, permits, when, reservation_mark =
  struct.unpack('<dddddddd', ARGV[1])

-- Fixed window: `mark` is when the cycle ends, and `level` the permits left in it.
-- Token bucket: `mark` is when it was filled, and `level` the permits times the period.
-- Sliding log: `level` is the permits in `log`, which holds time, permits, time, permits.
-- `spare` holds time, permits, time, permits too.
local kind, limit, period, paused_until, mark, level, spare, log, credit

local function reset()
  kind, limit, period = new_kind, new_limit, new_period
  paused_until, mark, spare, log, credit = now, now, {}, {}, 0
  level = kind == FIXED_WINDOW and limit or kind == TOKEN_BUCKET and limit * period or 0
end

local function remove_pair(list, index)
  table.remove(list, index)
  table.remove(list, index)
end

local function refill()
  local start = max(now, paused_until)
  local passed = start
  if kind == FIXED_WINDOW then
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
  return kind == FIXED_WINDOW and level or kind == TOKEN_BUCKET and floor(level / period) or limit - level
end

-- The first and last of the times that share an entry of the log with `at`.
local function slot(at)
  local length = limit > SLOTS and floor(period / SLOTS) + 1 or 1
  local first = at - math.fmod(at, length)
  return first, first + length - 1
end

-- The index of the last entry of the log up to `time`, or -1.
local function entry_by(time)
  local index = #log - 1
  while index > 0 and log[index] > time do index = index - 2 end
  return index
end

-- When the first `amount` permits of the log have left the window.
local function leaves_at(amount)
  local index = 1
  while amount > log[index + 1] do amount, index = amount - log[index + 1], index + 2 end
  return log[index] + period
end

local function wait_for(start, wanted)
  if kind == FIXED_WINDOW then
    if wanted <= level then return 0 end
    return mark - start + (math.ceil((wanted - level) / limit) - 1) * period
  elseif kind == TOKEN_BUCKET then
    return max(math.ceil((wanted * period - level) / limit), 0)
  end
  local last, must_leave = log[#log - 1] or start, level + min(wanted - limit, 0)
  local at = max(start, last)
  if must_leave > 0 then
    at = max(at, leaves_at(must_leave))
    if start < last and last < at then at = max(at, select(2, slot(last)) + 1) end
  end
  return at - start
end

local function take(at, amount)
  if kind == FIXED_WINDOW then
    level = level - amount
  elseif kind == TOKEN_BUCKET then
    level = level - amount * period
  else
    local first, last = slot(at)
    local index = entry_by(last)
    if index > 0 and log[index] >= first then
      log[index], log[index + 1] = max(log[index], at), log[index + 1] + amount
    else
      table.insert(log, index + 2, at)
      table.insert(log, index + 3, amount)
    end
    level = level + amount
  end
end

local function charge(amount)
  take(refill(), amount)
  if kind == TOKEN_BUCKET then credit = credit - amount end
end

local function available()
  local start, total = refill(), free()
  for index = 2, #spare, 2 do total = total + spare[index] end
  return start == now and total or min(total, 0)
end

local function apply_settings()
  if kind ~= new_kind then
    local spent, until_ = new_limit - available(), paused_until
    reset()
    if spent > 0 then charge(spent) end
    paused_until = max(paused_until, until_)
    return
  end
  local start = refill()
  if kind == FIXED_WINDOW then
    mark = min(mark, start + new_period)
  elseif kind == TOKEN_BUCKET then
    -- Whole permits apart from the rest, because the plain product may not fit a double.
    local whole = free()
    local rest = floor((level - whole * period) * new_period / period)
    level = min(whole * new_period + rest, new_limit * new_period)
  end
  limit, period, spare = new_limit, new_period, {}
end

local function reserve(wanted, max_wait)
  local start = refill()
  for index = 1, #spare, 2 do
    if spare[index + 1] >= wanted then
      local wait = max(spare[index], start) - now
      if wait <= max_wait then
        spare[index + 1] = spare[index + 1] - wanted
        if spare[index + 1] == 0 then remove_pair(spare, index) end
      end
      return wait
    end
  end
  local at = start + wait_for(start, wanted)
  if at - now <= max_wait then take(at, wanted) end
  return at - now
end

local stored, changed, written, idle_at = redis.call('GET', KEYS[1]), false, now, now
if stored then
  kind, limit, period, written, idle_at, paused_until, mark, level, spare, log, credit =
    cmsgpack.unpack(stored)
  credit = credit or 0
end
-- The server's clock was set back: go on as if no time had passed since the state was written.
local step = min(now - written, 0)
if step < 0 then
  idle_at, paused_until, mark = idle_at + step, paused_until + step, mark + step
  for index = 1, #spare, 2 do spare[index] = spare[index] + step end
  for index = 1, #log, 2 do log[index] = log[index] + step end
end
if now < idle_at and stored then
  changed = kind ~= new_kind or limit ~= new_limit or period ~= new_period
  if changed then apply_settings() end
else
  if KEYS[2] then
    -- Remove up to 100 idle keys: more than a call adds, and too few to stall the server.
    local idle = redis.call('ZCOUNT', KEYS[2], '-inf', now)
    if idle > 0 then redis.call('ZREMRANGEBYRANK', KEYS[2], 0, min(idle, 100) - 1) end
    local reserves = op_code == RESERVE or op_code == TAKE
    if reserves and redis.call('ZCARD', KEYS[2]) - max(idle - 100, 0) >= max_keys then
      return struct.pack('<i8i8i8i8i8', 0, max(new_period, when + 1), now, 0, 0)
    end
  end
  reset()
end

local done, wait, always_write = 0, 0, op_code >= REFUND and op_code <= PAUSE
if op_code == RESERVE then
  wait = reserve(permits, when)
  if wait <= when then done = permits end
elseif op_code == TAKE then
  while done < permits and reserve(1, -1) == 0 do
    local amount = min(permits - done, spare[2] or free())
    reserve(amount, 0)
    done = done + amount
  end
  wait = done == 0 and reserve(1, -1) or kind == FIXED_WINDOW and mark - now or period
elseif op_code == READ then
  wait = reserve(1, -1)
elseif op_code == CHARGE then
  charge(permits)
elseif op_code == DRAIN then
  local start = refill()
  done = start == now and max(free() - permits, 0) or 0
  if done > 0 or permits == 0 then spare = {} end
  if done > 0 then take(start, done) end
elseif op_code == PAUSE then
  paused_until = max(paused_until, now + when)
else
  -- Making a function takes time at every run, so these are made only for the ops that use them.
  local function overtaken(start, at)
    if kind == FIXED_WINDOW then return level < 0 and at < start + wait_for(start, 0) end
    if kind == TOKEN_BUCKET then return start < at and at < start + wait_for(start, 0) end
    return #log > 0 and start < at and at < log[#log - 1]
  end

  local function undo(at, amount)
    if kind == FIXED_WINDOW then
      if at >= mark - period then level = min(level + amount, max(level, limit)) end
    elseif kind == TOKEN_BUCKET then
      level = min(level + amount * period, limit * period)
    else
      local index = entry_by(select(2, slot(at)))
      if index < 1 then return end
      amount = min(amount, log[index + 1])
      level, log[index + 1] = level - amount, log[index + 1] - amount
      if log[index + 1] == 0 then remove_pair(log, index) end
    end
  end

  local function refund(amount)
    local start = refill()
    if kind == TOKEN_BUCKET and when <= now then credit = credit + amount end
    if overtaken(start, when) then
      local index = 1
      while spare[index] and (spare[index] < when or spare[index] == when and spare[index + 1] <= amount) do
        index = index + 2
      end
      table.insert(spare, index, amount)
      table.insert(spare, index, when)
      return
    end
    undo(when, amount)
    while spare[1] and not overtaken(start, spare[#spare - 1]) do
      local held = table.remove(spare)
      undo(table.remove(spare), held)
    end
  end

  local function advance()
    local start = refill()
    if start > now or when <= now then return max(min(start, when) - now, 0), false end
    if kind == TOKEN_BUCKET then
      local gain = floor(max(credit - reservation_mark, 0) * period / limit)
      return max(when - gain - now, 0), gain > 0
    elseif kind == FIXED_WINDOW then
      local holds = 0 < reservation_mark and reservation_mark < permits and when < mark + period
      local needed, usable = permits - (holds and reservation_mark or 0), 0
      for index = 1, #spare, 2 do
        if spare[index] <= now then usable = usable + spare[index + 1] end
      end
      if usable < needed then return min(mark, when) - now, false end
      local missing = needed
      while missing > 0 do
        missing, spare[2] = missing - spare[2], spare[2] - missing
        if spare[2] <= 0 then remove_pair(spare, 1) end
      end
      refund(needed)
      return 0, true
    end
    local index, must_leave = entry_by(when), permits - limit
    if log[index] ~= when or when <= select(2, slot(now)) or log[index + 1] < permits or permits > limit then
      return when - now, false
    end
    for earlier = 2, index - 1, 2 do must_leave = must_leave + log[earlier] end
    if must_leave > 0 then return min(leaves_at(must_leave), when) - now, false end
    undo(when, permits)
    take(now, permits)
    return 0, true
  end

  if op_code == ADVANCE then
    local moved
    wait, moved = advance()
    if moved then done = permits end
  else
    refund(permits)
  end
end

reservation_mark = 0
if done > 0 and wait > 0 and op_code ~= TAKE then
  if kind == TOKEN_BUCKET then
    reservation_mark = credit
  elseif kind == FIXED_WINDOW and level < 0 and wait >= wait_for(now, 0) then
    reservation_mark = max(done - (-level - 1) % limit - 1, 0)
  end
end

local left = available()
if changed or step < 0 or done > 0 or always_write then
  local start = max(now, paused_until)
  if kind == SLIDING_LOG then
    idle_at = #log > 0 and max(start, log[#log - 1] + period) or start
  else
    idle_at = start + wait_for(start, limit)
  end
  stored = cmsgpack.pack(kind, limit, period, now, idle_at, paused_until, mark, level, spare, log, credit)
  redis.call('SET', KEYS[1], stored, 'PX', lifetime(idle_at))
  if KEYS[2] then
    redis.call('ZADD', KEYS[2], idle_at, string.sub(KEYS[1], -32))
    keep_until(KEYS[2], idle_at)
  end
end
return struct.pack('<i8i8i8i8i8', done, min(wait, 2 ^ 62), now, max(left, -2 ^ 62), reservation_mark)
