-- The fast path of limiter.sql. It has few steps, since PostgreSQL prepares each in every transaction.
-- This file is part of a migration, so a change goes into a new file and a new migration.
--
-- Reserves `amount` permits if they are free now, and the key has no pause, spare permits or new
-- settings. Returns the time, the permits left and the number of keys added. Otherwise it returns
-- null, and changes nothing.
CREATE OR REPLACE FUNCTION {limiter_reserve_now}(
  collection text, lock_id integer, stripe integer, kind bigint, quota bigint, period bigint,
  limiter_key text, amount bigint, may_add boolean
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  ignored text := pg_advisory_xact_lock(lock_id, stripe);
  now bigint := date_part('epoch', clock_timestamp()) * 1000000;
  -- The record without its brackets. The seventh item is null if there are no spare permits.
  v text[];
  free numeric;
  idle_at bigint;
  numbers text;
  i integer;
  last integer;
BEGIN
  SELECT string_to_array(translate(s.text, '[]', ''), ',', '') INTO v FROM {shared} AS s
    WHERE s.board = collection AND s.name = limiter_key AND s.expires > now;
  IF v IS NULL THEN
    IF NOT may_add THEN RETURN NULL; END IF;
  ELSIF v[7] IS NOT NULL OR array_to_string(v[1:3], ',') <> concat_ws(',', kind, quota, period)
      OR greatest(CAST(v[4] AS bigint), CAST(v[6] AS bigint)) > now THEN
    RETURN NULL;
  END IF;
  IF kind = 1 THEN
    idle_at := coalesce(CAST(v[8] AS bigint), now + period);
    free := coalesce(CAST(v[9] AS numeric), quota) - amount;
    IF free < 0 OR free >= quota OR idle_at <= now THEN RETURN NULL; END IF;
    numbers := concat(idle_at, ',', free);
  ELSIF kind = 2 THEN
    free := least(CAST(v[9] AS numeric) + CAST(now - CAST(v[8] AS bigint) AS numeric) * quota,
      CAST(quota AS numeric) * period) - CAST(amount AS numeric) * period;
    IF free < 0 THEN RETURN NULL; END IF;
    idle_at := now + period - div(free, quota);
    numbers := concat(now, ',', free, ',', coalesce(v[10], '0'));
    free := div(free, period);
  ELSIF v IS NULL THEN
    IF amount > quota THEN RETURN NULL; END IF;
    idle_at := now + period;
    free := quota - amount;
    numbers := concat('0,', now, ',', amount);
  ELSE
    -- `i` ends at the total that has left the window, and `last` is the whole total.
    i := 8;
    last := cardinality(v);
    WHILE CAST(v[i + 1] AS bigint) <= now - period LOOP i := i + 2; END LOOP;
    free := quota - amount - CAST(v[last] AS numeric) + CAST(v[i] AS numeric);
    IF free < 0 OR i = last OR CAST(v[last - 1] AS bigint) > now THEN RETURN NULL; END IF;
    idle_at := now + period;
    numbers := concat(
      array_to_string(v[i:last - 2 * CAST(CAST(v[last - 1] AS bigint)
        >= now - now % CASE WHEN quota > 100 THEN period / 100 + 1 ELSE 1 END AS integer)], ','),
      ',', now, ',', CAST(v[last] AS numeric) + amount);
  END IF;
  numbers := format('[%s,%s,%s,%s,%s,%s,[],[%s]]', kind, quota, period, now, idle_at, now, numbers);
  UPDATE {shared} AS s SET text = numbers, expires = idle_at, revision = s.revision + 1
    WHERE s.board = collection AND s.name = limiter_key;
  IF NOT FOUND THEN
    INSERT INTO {shared} (board, name, text, expires, revision)
      VALUES (collection, limiter_key, numbers, idle_at, 0);
  END IF;
  RETURN concat(now, ',', free, ',', CAST(v IS NULL AND limiter_key <> '' AS integer));
END $$;
