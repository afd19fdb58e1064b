-- Applies operations to the keys of one rate limiter. It must give the same results as
-- limiter_state.py and core/rate_algorithms.py, which explain the arithmetic.
-- This file is part of a migration, so a change goes into a new file and a new migration.
--
-- `m` is the state of one key.
-- Its `kind` is 1 for a fixed window, 2 for a token bucket and 3 for a sliding log. Its `numbers` are:
--   1: when the cycle ends, the permits left in it
--   2: when it was filled, the permits times the period, the credit
--   3: the total that has left the window, then time, running total, time, running total
-- `spare` holds time, permits, time, permits. Products do not fit a bigint, so all are numeric.
-- The type and the functions may be left over from tables that were dropped.
DROP TYPE IF EXISTS {limiter_state} CASCADE;
CREATE TYPE {limiter_state} AS (
  kind bigint, quota numeric, period numeric, paused_until numeric, spare numeric[], numbers numeric[]
);

CREATE OR REPLACE FUNCTION {floor_div}(a numeric, b numeric) RETURNS numeric LANGUAGE sql IMMUTABLE AS $$
  SELECT div(a, b) - CAST(a % b < 0 AS integer)
$$;

CREATE OR REPLACE FUNCTION {limiter_new}(kind bigint, quota numeric, period numeric, now numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN ROW(kind, quota, period, now, CAST('{}' AS numeric[]), CASE kind
    WHEN 1 THEN ARRAY[now, quota] WHEN 2 THEN ARRAY[now, quota * period, 0] ELSE ARRAY[0] END);
END $$;

-- Refills up to `start`, which is now, or the end of a pause.
CREATE OR REPLACE FUNCTION {limiter_refill}(m {limiter_state}, start numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  n numeric[] := m.numbers;
  passed numeric := start;
  cycles numeric;
BEGIN
  IF m.kind = 1 THEN
    IF start >= n[1] THEN
      cycles := div(start - n[1], m.period) + 1;
      n := ARRAY[n[1] + cycles * m.period, least(n[2] + cycles * m.quota, m.quota)];
    END IF;
    passed := n[1] - m.period;
  ELSIF m.kind = 2 THEN
    IF start > n[1] THEN
      n := ARRAY[start, least(n[2] + (start - n[1]) * m.quota, m.quota * m.period), n[3]];
    END IF;
  ELSE
    WHILE n[2] <= start - m.period LOOP n := n[3:]; END LOOP;
  END IF;
  m.numbers := n;
  WHILE m.spare[1] < passed LOOP m.spare := m.spare[3:]; END LOOP;
  RETURN m;
END $$;

CREATE OR REPLACE FUNCTION {limiter_free}(m {limiter_state}) RETURNS numeric LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF m.kind = 1 THEN RETURN m.numbers[2]; END IF;
  IF m.kind = 2 THEN RETURN {floor_div}(m.numbers[2], m.period); END IF;
  RETURN m.quota - m.numbers[cardinality(m.numbers)] + m.numbers[1];
END $$;

CREATE OR REPLACE FUNCTION {limiter_available}(m {limiter_state}, now numeric)
RETURNS numeric LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  total numeric := {limiter_free}(m);
BEGIN
  FOR i IN 2 .. cardinality(m.spare) BY 2 LOOP total := total + m.spare[i]; END LOOP;
  RETURN CASE WHEN m.paused_until > now THEN least(total, 0) ELSE total END;
END $$;

-- The last of the times that share an entry of the log with `at`.
CREATE OR REPLACE FUNCTION {limiter_slot_end}(m {limiter_state}, at numeric)
RETURNS numeric LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  length numeric := CASE WHEN m.quota > 100 THEN div(m.period, 100) + 1 ELSE 1 END;
BEGIN
  RETURN at - at % length + length - 1;
END $$;

-- The index of the time of the last entry of the log up to `at`, or 0.
CREATE OR REPLACE FUNCTION {limiter_entry_by}(log numeric[], at numeric)
RETURNS integer LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  i integer := cardinality(log) - 1;
BEGIN
  WHILE log[i] > at LOOP i := i - 2; END LOOP;
  RETURN i;
END $$;

-- When the permits up to the running total `total` have left the window.
CREATE OR REPLACE FUNCTION {limiter_leaves_at}(m {limiter_state}, total numeric)
RETURNS numeric LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  i integer := 3;
BEGIN
  WHILE m.numbers[i] < total LOOP i := i + 2; END LOOP;
  RETURN m.numbers[i - 1] + m.period;
END $$;

CREATE OR REPLACE FUNCTION {limiter_wait}(m {limiter_state}, start numeric, wanted numeric)
RETURNS numeric LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  latest numeric;
  must_leave numeric;
  at numeric;
BEGIN
  IF m.kind = 1 THEN
    IF wanted <= m.numbers[2] THEN RETURN 0; END IF;
    RETURN m.numbers[1] - start + div(wanted - m.numbers[2] - 1, m.quota) * m.period;
  ELSIF m.kind = 2 THEN
    RETURN greatest(div(wanted * m.period - m.numbers[2] + m.quota - 1, m.quota), 0);
  END IF;
  latest := m.numbers[cardinality(m.numbers) - 1];
  must_leave := m.numbers[cardinality(m.numbers)] + least(wanted - m.quota, 0);
  at := greatest(start, latest);
  IF must_leave > m.numbers[1] THEN
    at := greatest(at, {limiter_leaves_at}(m, must_leave));
    IF start < latest AND latest < at THEN at := greatest(at, {limiter_slot_end}(m, latest) + 1); END IF;
  END IF;
  RETURN at - start;
END $$;

CREATE OR REPLACE FUNCTION {limiter_take}(m {limiter_state}, at numeric, amount numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  n numeric[] := m.numbers;
  slot_end numeric;
  i integer;
BEGIN
  IF m.kind < 3 THEN
    n[2] := n[2] - CASE m.kind WHEN 1 THEN amount ELSE amount * m.period END;
  ELSE
    slot_end := {limiter_slot_end}(m, at);
    i := {limiter_entry_by}(n, slot_end);
    IF i > 0 AND {limiter_slot_end}(m, n[i]) = slot_end THEN
      n[i] := greatest(n[i], at);
    ELSE
      n := n[1:i + 1] || ARRAY[at, n[i + 1]] || n[i + 2:];
      i := i + 2;
    END IF;
    FOR total IN i + 1 .. cardinality(n) BY 2 LOOP n[total] := n[total] + amount; END LOOP;
  END IF;
  m.numbers := n;
  RETURN m;
END $$;

CREATE OR REPLACE FUNCTION {limiter_charge}(m {limiter_state}, start numeric, amount numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  m := {limiter_take}(m, start, amount);
  IF m.kind = 2 THEN m.numbers := m.numbers[1:2] || (m.numbers[3] - amount); END IF;
  RETURN m;
END $$;

CREATE OR REPLACE FUNCTION {limiter_undo}(m {limiter_state}, at numeric, amount numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  n numeric[] := m.numbers;
  i integer;
BEGIN
  IF m.kind = 1 THEN
    IF at >= n[1] - m.period THEN n[2] := least(n[2] + amount, greatest(n[2], m.quota)); END IF;
  ELSIF m.kind = 2 THEN
    n[2] := least(n[2] + amount * m.period, m.quota * m.period);
  ELSE
    i := {limiter_entry_by}(n, {limiter_slot_end}(m, at));
    IF i = 0 THEN RETURN m; END IF;
    amount := least(amount, n[i + 1] - n[i - 1]);
    FOR total IN i + 1 .. cardinality(n) BY 2 LOOP n[total] := n[total] - amount; END LOOP;
    IF n[i + 1] = n[i - 1] THEN n := n[1:i - 1] || n[i + 2:]; END IF;
  END IF;
  m.numbers := n;
  RETURN m;
END $$;

CREATE OR REPLACE FUNCTION {limiter_overtaken}(m {limiter_state}, start numeric, at numeric)
RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF m.kind = 1 THEN RETURN m.numbers[2] < 0 AND at < start + {limiter_wait}(m, start, 0); END IF;
  IF m.kind = 2 THEN RETURN start < at AND at < start + {limiter_wait}(m, start, 0); END IF;
  RETURN start < at AND at < coalesce(m.numbers[cardinality(m.numbers) - 1], at);
END $$;

CREATE OR REPLACE FUNCTION {limiter_reserve}(
  INOUT m {limiter_state}, now numeric, wanted numeric, max_wait numeric, OUT wait numeric
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  start numeric := greatest(now, m.paused_until);
BEGIN
  FOR i IN 1 .. cardinality(m.spare) BY 2 LOOP
    CONTINUE WHEN m.spare[i + 1] < wanted;
    wait := greatest(m.spare[i], start) - now;
    IF wait > max_wait THEN
      NULL;
    ELSIF m.spare[i + 1] = wanted THEN
      m.spare := m.spare[1:i - 1] || m.spare[i + 2:];
    ELSE
      m.spare := m.spare[1:i] || (m.spare[i + 1] - wanted) || m.spare[i + 2:];
    END IF;
    RETURN;
  END LOOP;
  wait := start - now + {limiter_wait}(m, start, wanted);
  IF wait <= max_wait THEN m := {limiter_take}(m, now + wait, wanted); END IF;
END $$;

CREATE OR REPLACE FUNCTION {limiter_refund}(m {limiter_state}, now numeric, at numeric, amount numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  start numeric := greatest(now, m.paused_until);
  i integer := 1;
BEGIN
  IF m.kind = 2 AND at <= now THEN m.numbers := m.numbers[1:2] || (m.numbers[3] + amount); END IF;
  IF {limiter_overtaken}(m, start, at) THEN
    WHILE m.spare[i] < at OR m.spare[i] = at AND m.spare[i + 1] <= amount LOOP i := i + 2; END LOOP;
    m.spare := m.spare[1:i - 1] || ARRAY[at, amount] || m.spare[i:];
    RETURN {limiter_refill}(m, start);
  END IF;
  m := {limiter_undo}(m, at, amount);
  FOR i IN REVERSE cardinality(m.spare) - 1 .. 1 BY 2 LOOP
    EXIT WHEN {limiter_overtaken}(m, start, m.spare[i]);
    m := {limiter_undo}(m, m.spare[i], m.spare[i + 1]);
    m.spare := m.spare[1:i - 1];
  END LOOP;
  RETURN m;
END $$;

CREATE OR REPLACE FUNCTION {limiter_advance}(
  INOUT m {limiter_state}, now numeric, at numeric, amount numeric, mark numeric,
  OUT wait numeric, OUT moved boolean
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  n numeric[] := m.numbers;
  missing numeric;
  i integer := 1;
BEGIN
  wait := at - now;
  moved := false;
  IF m.paused_until > now OR at <= now THEN
    wait := greatest(least(m.paused_until, at) - now, 0);
  ELSIF m.kind = 1 THEN
    IF 0 < mark AND mark < amount AND at < n[1] + m.period THEN amount := amount - mark; END IF;
    missing := amount;
    WHILE missing > 0 AND m.spare[i] <= now LOOP
      missing := missing - m.spare[i + 1];
      i := i + 2;
    END LOOP;
    moved := missing <= 0;
    wait := CASE WHEN moved THEN 0 ELSE least(n[1], at) - now END;
    IF moved THEN
      m.spare := CASE WHEN missing < 0 THEN ARRAY[m.spare[i - 2], -missing] END || m.spare[i:];
      m := {limiter_refund}(m, now, at, amount);
    END IF;
  ELSIF m.kind = 2 THEN
    wait := greatest(wait - div(greatest(n[3] - mark, 0) * m.period, m.quota), 0);
    moved := wait < at - now;
  ELSE
    i := {limiter_entry_by}(n, at);
    IF i = 0 OR n[i] <> at OR at <= {limiter_slot_end}(m, now)
        OR n[i + 1] - n[i - 1] < amount OR amount > m.quota THEN
      NULL;
    ELSIF n[i - 1] + amount - m.quota > n[1] THEN
      wait := least({limiter_leaves_at}(m, n[i - 1] + amount - m.quota), at) - now;
    ELSE
      m := {limiter_take}({limiter_undo}(m, at, amount), now, amount);
      wait := 0;
      moved := true;
    END IF;
  END IF;
END $$;

-- The state under new settings. It must have been refilled under the old ones.
CREATE OR REPLACE FUNCTION {limiter_convert}(m {limiter_state}, kind bigint, quota numeric, period numeric, now numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  n numeric[] := m.numbers;
  spent numeric := quota - {limiter_available}(m, now);
  fresh {limiter_state};
BEGIN
  IF m.kind <> kind THEN
    fresh := {limiter_refill}({limiter_new}(kind, quota, period, now), now);
    IF spent > 0 THEN fresh := {limiter_charge}(fresh, now, spent); END IF;
    fresh.paused_until := greatest(now, m.paused_until);
    RETURN fresh;
  ELSIF kind = 1 THEN
    n[1] := least(n[1], greatest(now, m.paused_until) + period);
  ELSIF kind = 2 THEN
    n[2] := least({floor_div}(n[2] * period, m.period), quota * period);
  END IF;
  RETURN ROW(kind, quota, period, m.paused_until, CAST('{}' AS numeric[]), n);
END $$;

-- The state after the clock of the server was set back by `step`, which is negative.
CREATE OR REPLACE FUNCTION {limiter_shift}(m {limiter_state}, step numeric)
RETURNS {limiter_state} LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  n numeric[] := m.numbers;
  spare numeric[] := m.spare;
BEGIN
  IF m.kind < 3 THEN
    n[1] := n[1] + step;
  ELSE
    FOR i IN 2 .. cardinality(n) BY 2 LOOP n[i] := n[i] + step; END LOOP;
  END IF;
  FOR i IN 1 .. cardinality(spare) BY 2 LOOP spare[i] := spare[i] + step; END LOOP;
  RETURN ROW(m.kind, m.quota, m.period, m.paused_until + step, spare, n);
END $$;

-- Applies one operation.
-- `op_code` is 1 RESERVE, 2 REFUND, 3 CHARGE, 4 DRAIN, 5 PAUSE, 6 READ, 7 TAKE or 8 ADVANCE.
CREATE OR REPLACE FUNCTION {limiter_apply_op}(
  INOUT m {limiter_state}, now numeric, op_code numeric, permits numeric, at numeric, mark numeric,
  OUT op_result numeric[]
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  done numeric := 0;
  wait numeric := 0;
  amount numeric;
  answer record;
BEGIN
  IF op_code = 1 THEN
    answer := {limiter_reserve}(m, now, permits, at);
    m := answer.m;
    wait := answer.wait;
    IF wait <= at THEN done := permits; END IF;
  ELSIF op_code = 2 THEN
    m := {limiter_refund}(m, now, at, permits);
  ELSIF op_code = 3 THEN
    m := {limiter_charge}(m, greatest(now, m.paused_until), permits);
  ELSIF op_code = 4 THEN
    IF m.paused_until <= now THEN done := greatest({limiter_free}(m) - permits, 0); END IF;
    IF done > 0 OR permits = 0 THEN m.spare := '{}'; END IF;
    IF done > 0 THEN m := {limiter_take}(m, now, done); END IF;
  ELSIF op_code = 5 THEN
    m.paused_until := greatest(m.paused_until, now + at);
    m := {limiter_refill}(m, m.paused_until);
  ELSIF op_code = 6 THEN
    wait := ({limiter_reserve}(m, now, 1, -1)).wait;
  ELSIF op_code = 7 THEN
    WHILE done < permits LOOP
      wait := ({limiter_reserve}(m, now, 1, -1)).wait;
      EXIT WHEN wait > 0;
      amount := least(permits - done, coalesce(m.spare[2], {limiter_free}(m)));
      m := ({limiter_reserve}(m, now, amount, 0)).m;
      done := done + amount;
    END LOOP;
    IF done > 0 THEN wait := CASE m.kind WHEN 1 THEN m.numbers[1] - now ELSE m.period END; END IF;
  ELSE
    DECLARE
      advanced record := {limiter_advance}(m, now, at, permits, mark);
    BEGIN
      m := advanced.m;
      wait := advanced.wait;
      IF advanced.moved THEN done := permits; END IF;
    END;
  END IF;
  mark := 0;
  IF done > 0 AND wait > 0 AND op_code <> 7 THEN
    IF m.kind = 2 THEN
      mark := m.numbers[3];
    ELSIF m.kind = 1 AND m.numbers[2] < 0 AND NOT {limiter_overtaken}(m, now, now + wait) THEN
      mark := greatest(done - (-m.numbers[2] - 1) % m.quota - 1, 0);
    END IF;
  END IF;
  op_result := ARRAY[done, wait, now, {limiter_available}(m, now), mark];
END $$;

-- `ops` is [[key, [[op_code, permits, time, mark], ...]], ...].
-- `free_keys` is how many keys may be added. If it is null and a key is new, the keys are counted.
-- The reply lists that count or -1, the number of keys added, and each operation's result.
--
-- Advisory locks, unlike row locks, cover a key that has no row yet and write nothing to the log.
-- `stripes` is sorted, so that two callers cannot deadlock.
CREATE OR REPLACE FUNCTION {limiter_apply}(
  collection text, lock_id integer, stripes integer[], kind bigint, quota bigint, period bigint,
  max_keys bigint, free_keys bigint, ops jsonb
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  stripe integer;
  ignored text;
  now bigint;
  counted bigint := -1;
  added bigint := 0;
  op_results numeric[] := '{}';
  limiter_key text;
  stored jsonb;
  m {limiter_state};
  idle_at numeric;
  step numeric;
  has_row boolean;
  changed boolean;
  unwritten boolean;
  op numeric[];
  answer record;
  start numeric;
  spare text[];
BEGIN
  FOREACH stripe IN ARRAY stripes LOOP ignored := pg_advisory_xact_lock(lock_id, stripe); END LOOP;
  now := date_part('epoch', clock_timestamp()) * 1000000;
  FOR k IN 0 .. jsonb_array_length(ops) - 1 LOOP
    limiter_key := ops -> k ->> 0;
    SELECT CAST(s.text AS jsonb) INTO stored FROM {shared} AS s
      WHERE s.board = collection AND s.name = limiter_key AND s.expires > now;
    has_row := FOUND;
    changed := false;
    unwritten := false;
    idle_at := now;
    IF has_row THEN
      m := ROW(CAST(stored -> 0 AS bigint), CAST(stored -> 1 AS numeric),
        CAST(stored -> 2 AS numeric), CAST(stored -> 5 AS numeric),
        CAST(string_to_array(translate(stored ->> 6, '[]', ''), ',') AS numeric[]),
        CAST(translate(stored ->> 7, '[]', '{}') AS numeric[]));
      IF m.kind = 2 THEN m.numbers := m.numbers[1:2] || coalesce(m.numbers[3], 0); END IF;
      step := least(now - CAST(stored -> 3 AS numeric), 0);
      idle_at := CAST(stored -> 4 AS numeric) + step;
      IF step < 0 THEN m := {limiter_shift}(m, step); END IF;
      changed := step < 0;
      IF now < idle_at AND (m.kind <> kind OR m.quota <> quota OR m.period <> period) THEN
        m := {limiter_convert}({limiter_refill}(m, greatest(now, m.paused_until)), kind, quota, period, now);
        changed := true;
      END IF;
    END IF;
    FOR o IN 0 .. jsonb_array_length(ops -> k -> 1) - 1 LOOP
      op := translate(ops -> k -> 1 ->> o, '[]', '{}');
      IF now >= idle_at THEN
        IF NOT has_row AND limiter_key <> '' AND op[1] IN (1, 7) THEN
          IF free_keys IS NULL THEN
            SELECT count(*) INTO counted FROM {shared} AS s
              WHERE s.board = collection AND s.name <> '' AND s.expires > now;
            free_keys := max_keys - counted;
          END IF;
          IF added >= free_keys THEN
            op_results := op_results || ARRAY[0, greatest(period, op[3] + 1), now, 0, 0];
            CONTINUE;
          END IF;
        END IF;
        m := {limiter_new}(kind, quota, period, now);
      END IF;
      m := {limiter_refill}(m, greatest(now, m.paused_until));
      answer := {limiter_apply_op}(m, now, op[1], op[2], op[3], op[4]);
      m := answer.m;
      op_results := op_results || answer.op_result;
      IF changed OR answer.op_result[1] > 0 OR op[1] BETWEEN 2 AND 5 THEN
        IF NOT has_row AND limiter_key <> '' THEN added := added + 1; END IF;
        has_row := true;
        changed := false;
        unwritten := true;
        start := greatest(now, m.paused_until);
        idle_at := CASE m.kind
          WHEN 3 THEN greatest(start, m.numbers[cardinality(m.numbers) - 1] + m.period)
          ELSE start + {limiter_wait}(m, start, m.quota) END;
      END IF;
    END LOOP;
    CONTINUE WHEN NOT unwritten;
    spare := '{}';
    FOR i IN 1 .. cardinality(m.spare) BY 2 LOOP
      spare := spare || format('[%s,%s]', m.spare[i], m.spare[i + 1]);
    END LOOP;
    INSERT INTO {shared} AS s (board, name, text, expires, revision)
      VALUES (collection, limiter_key,
        format('[%s,%s,%s,%s,%s,%s,[%s],[%s]]', m.kind, m.quota, m.period, now, idle_at,
          m.paused_until, array_to_string(spare, ','), array_to_string(m.numbers, ',')),
        least(idle_at, now + 3153600000000000), 0)
      ON CONFLICT (board, name) DO UPDATE
      SET text = excluded.text, expires = excluded.expires, revision = s.revision + 1;
  END LOOP;
  RETURN concat_ws(',', counted, added, array_to_string(op_results, ','));
END $$;
