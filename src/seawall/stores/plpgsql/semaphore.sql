-- One claim on a bulkhead. semaphore.py explains the rules and the two durations.
-- This file is part of a migration, so a change goes into a new file and a new migration.
--
-- A seat is: permits held, calls waiting, since when, when it was written, when its lease ends.
CREATE OR REPLACE FUNCTION {hold}(
  bulkhead text, lock_id integer, holder text, held bigint, wanted bigint, waits bigint,
  quota bigint, lease bigint, OUT granted bigint, OUT taken bigint
) LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  place_is_kept CONSTANT bigint := 500000;
  rewrite_after CONSTANT bigint := 100000;
  now bigint;
  other text;
  seat bigint[];
  seats jsonb := '{}';
  mine bigint[];
  changed boolean := false;
  since bigint;
  ahead bigint := 0;
  waiting bigint;
  last_lease bigint;
BEGIN
  PERFORM pg_advisory_xact_lock(lock_id, 0);
  now := date_part('epoch', clock_timestamp()) * 1000000;
  since := now;
  taken := held;
  last_lease := now + lease;
  -- The seat of the holder comes first, because its place in line decides who is ahead.
  FOR other, seat IN
    SELECT e.key, CAST(translate(e.value, '[]', '{}') AS bigint[])
    FROM {shared} AS s, jsonb_each_text(CAST(s.text AS jsonb)) AS e
    WHERE s.board = 'bulkheads' AND s.name = bulkhead ORDER BY e.key <> holder
  LOOP
    IF seat[5] <= now THEN
      changed := true;
      CONTINUE;
    END IF;
    IF seat[4] > now THEN
      seat := ARRAY[seat[1], seat[2], seat[3] + now - seat[4], now, seat[5] + now - seat[4]];
      changed := true;
    END IF;
    seats := seats || jsonb_build_object(other, seat);
    last_lease := greatest(last_lease, seat[5]);
    waiting := CASE WHEN now < seat[4] + place_is_kept THEN seat[2] ELSE 0 END;
    IF other = holder THEN
      mine := seat;
      IF waiting > 0 THEN since := seat[3]; END IF;
    ELSE
      taken := taken + seat[1];
      IF seat[3] < since THEN ahead := ahead + waiting; END IF;
    END IF;
  END LOOP;
  granted := greatest(least(wanted, quota - taken - ahead), 0);
  taken := taken + granted;
  held := held + granted;
  waiting := (wanted - granted) * waits;
  IF held = 0 AND waiting = 0 THEN
    seats := seats - holder;
    changed := changed OR mine IS NOT NULL;
  ELSIF (mine[1] = held AND mine[2] = waiting AND now < mine[4] + rewrite_after) IS NOT TRUE THEN
    seat := ARRAY[held, waiting, CASE WHEN granted > 0 THEN now ELSE since END, now, now + lease];
    seats := seats || jsonb_build_object(holder, seat);
    changed := true;
  END IF;
  IF changed THEN
    INSERT INTO {shared} AS s (board, name, text, expires, revision)
      VALUES ('bulkheads', bulkhead, CAST(seats AS text), last_lease, 0)
      ON CONFLICT (board, name) DO UPDATE
      SET text = excluded.text, expires = excluded.expires, revision = s.revision + 1;
  END IF;
END $$;
