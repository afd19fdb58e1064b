-- Applies one claim to a bulkhead. semaphore.py explains the rules and the two durations.
-- This file is part of a migration, so a change goes into a new file and a new migration.
--
-- An entry is: permits held, calls waiting, since when, when written, when its lease ends.
CREATE OR REPLACE FUNCTION {lease_permits}(
  bulkhead text, lock_id integer, holder text, held bigint, wanted bigint, waits bigint,
  quota bigint, lease bigint, OUT granted bigint, OUT taken bigint
) LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  waiter_timeout CONSTANT bigint := 500000;
  rewrite_after CONSTANT bigint := 100000;
  now bigint;
  other text;
  entry bigint[];
  entries jsonb := '{}';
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
  -- The entry of this holder comes first, because its position in the queue decides who is ahead.
  FOR other, entry IN
    SELECT e.key, CAST(translate(e.value, '[]', '{}') AS bigint[])
    FROM {shared} AS s, jsonb_each_text(CAST(s.text AS jsonb)) AS e
    WHERE s.board = 'bulkheads' AND s.name = bulkhead ORDER BY e.key <> holder
  LOOP
    IF entry[5] <= now THEN
      changed := true;
      CONTINUE;
    END IF;
    IF entry[4] > now THEN
      entry := ARRAY[entry[1], entry[2], entry[3] + now - entry[4], now, entry[5] + now - entry[4]];
      changed := true;
    END IF;
    entries := entries || jsonb_build_object(other, entry);
    last_lease := greatest(last_lease, entry[5]);
    waiting := CASE WHEN now < entry[4] + waiter_timeout THEN entry[2] ELSE 0 END;
    IF other = holder THEN
      mine := entry;
      IF waiting > 0 THEN since := entry[3]; END IF;
    ELSE
      taken := taken + entry[1];
      IF entry[3] < since THEN ahead := ahead + waiting; END IF;
    END IF;
  END LOOP;
  granted := greatest(least(wanted, quota - taken - ahead), 0);
  taken := taken + granted;
  held := held + granted;
  waiting := (wanted - granted) * waits;
  IF held = 0 AND waiting = 0 THEN
    entries := entries - holder;
    changed := changed OR mine IS NOT NULL;
  ELSIF (mine[1] = held AND mine[2] = waiting AND now < mine[4] + rewrite_after) IS NOT TRUE THEN
    entry := ARRAY[held, waiting, CASE WHEN granted > 0 THEN now ELSE since END, now, now + lease];
    entries := entries || jsonb_build_object(holder, entry);
    changed := true;
  END IF;
  IF changed THEN
    INSERT INTO {shared} AS s (board, name, text, expires, revision)
      VALUES ('bulkheads', bulkhead, CAST(entries AS text), last_lease, 0)
      ON CONFLICT (board, name) DO UPDATE
      SET text = excluded.text, expires = excluded.expires, revision = s.revision + 1;
  END IF;
END $$;
