"""The table, the indexes and the triggers of partitions. `partitions.py` has the SQL that claims.

Workers serve partitions in turn. In an *ordered* partition, jobs run one at a time, in the order of
`partition_position`.

A row of `partitions` is a *turn*: a partition's place in the line of those that wait for a worker.
The invariant is that a partition with a job that could start has a turn. Triggers on `jobs` keep
it, so it holds whichever statement adds or changes a job. Only workers delete turns.

On PostgreSQL a trigger never waits, because it may run in an application's transaction:

- It locks an existing turn `FOR KEY SHARE`. That lets workers move the turn, and not delete it.
- If it can lock none, it adds one. `source` is its transaction, so two never conflict. Workers
  ignore and delete all the turns of a partition but the one with the lowest `source`.
- For a new job it runs at commit, and sets `partition_position` if that is null. So positions are
  in the order of commit.
"""

from seawall.stores.schema import EngineStatement, Migration

_UNFINISHED = "partition_key <> '' AND finished_at IS NULL"


def jobs_of(queue: str, partition: str, state: str) -> str:
    """Return the `FROM` and `WHERE` for a partition's jobs in `state`, which one index serves."""
    return f"""FROM {{jobs}} AS j WHERE j.queue = {queue} AND j.partition_key = {partition}
        AND {_UNFINISHED} AND j.state || '' = '{state}'"""


def turns_of(queue: str, partition: str) -> str:
    """Return the `FROM` and `WHERE` for a partition's turns."""
    return f"FROM {{partitions}} AS p WHERE p.queue || '' = {queue} AND p.name = {partition}"


_LAST_POSITIONS = ", ".join(
    f"""coalesce((SELECT partition_position + 1 {jobs_of("NEW.queue", "NEW.partition_key", state)}
        AND partition_position IS NOT NULL ORDER BY partition_position DESC LIMIT 1), 1)"""
    for state in ("ready", "delayed")
)
_IS_NEW = "NEW.partition_key <> ''"
# A delayed job holds up an ordered partition, however it stops being delayed.
_MAY_UNBLOCK = """NEW.partition_key <> '' AND NEW.state <> OLD.state
    AND (NEW.state = 'ready' OR OLD.state = 'delayed' OR OLD.finished_at IS NOT NULL)"""
_WAS_DELAYED = "OLD.partition_key <> '' AND OLD.state = 'delayed'"
_IS_REVIVED = "OLD.finished_at IS NOT NULL AND NEW.finished_at IS NULL"


def _add_turn(row: str, source: str) -> str:
    return f"""INSERT INTO {{partitions}} (queue, name, source, turn_at)
        SELECT {row}.queue, {row}.partition_key, {source},
            CASE WHEN {row}.state = 'ready' THEN {row}.run_at ELSE 0 END"""


def _sqlite_trigger(name: str, event: str, when: str, *body: str) -> str:
    statements = "".join(f"{each};\n" for each in body)
    return f"CREATE TRIGGER {{{name}}} AFTER {event} ON {{jobs}} WHEN {when} BEGIN {statements} END"


def _ensure_turn(row: str, condition: str = "1 = 1") -> str:
    """Return the SQLite statement that adds a turn for `row`'s partition, unless it has one."""
    turns = turns_of(f"{row}.queue", f"{row}.partition_key")
    return f"{_add_turn(row, '0')} WHERE {condition} AND NOT EXISTS (SELECT 1 {turns})"


_MOVE_TO_END = f"""UPDATE {{jobs}} SET partition_position = max(enqueued_at, {_LAST_POSITIONS})
    WHERE id = NEW.id AND """
_SQLITE = (
    _sqlite_trigger(
        "job_added",
        "INSERT",
        _IS_NEW,
        _MOVE_TO_END + "NEW.partition_position IS NULL",
        _ensure_turn("NEW", "NEW.state = 'ready'"),
    ),
    _sqlite_trigger(
        "job_moved",
        "UPDATE OF state",
        _MAY_UNBLOCK,
        _MOVE_TO_END + _IS_REVIVED,
        _ensure_turn("NEW"),
    ),
    _sqlite_trigger("job_deleted", "DELETE", _WAS_DELAYED, _ensure_turn("OLD")),
)

_POSTGRES = (
    f"""CREATE OR REPLACE FUNCTION {{job_changed}}() RETURNS trigger LANGUAGE plpgsql
    SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off
    SET plan_cache_mode = force_generic_plan SET jit = off AS $body$
    DECLARE
        path TEXT := set_config('search_path', quote_ident(TG_TABLE_SCHEMA), true);
        isolation TEXT := current_setting('transaction_isolation');
        last BIGINT;
    BEGIN
        IF TG_OP = 'DELETE' THEN
            NEW := OLD;
        ELSIF TG_OP = 'INSERT' AND NEW.partition_position IS NULL OR {_IS_REVIVED} THEN
            last := CAST(date_part('epoch', clock_timestamp()) * 1000000 AS BIGINT) * 1000;
            -- In case the clock was set back. Serializable readers would abort each other.
            IF isolation <> 'serializable' THEN
                last := greatest(last, {_LAST_POSITIONS});
            END IF;
            UPDATE {{jobs}} SET partition_position = last WHERE id = NEW.id;
        END IF;
        IF TG_OP = 'INSERT' AND NEW.state <> 'ready' THEN
            RETURN NULL;
        END IF;
        -- An older snapshot may show a turn that has been deleted.
        IF isolation = 'read committed' THEN
            PERFORM 1 {turns_of("NEW.queue", "NEW.partition_key")}
                LIMIT 1 FOR KEY SHARE SKIP LOCKED;
            IF FOUND THEN
                RETURN NULL;
            END IF;
        END IF;
        {_add_turn("NEW", "CAST(CAST(pg_current_xact_id() AS TEXT) AS BIGINT)")}
            ON CONFLICT DO NOTHING;
        RETURN NULL;
    END $body$""",
    f"""CREATE CONSTRAINT TRIGGER job_added AFTER INSERT ON {{jobs}} DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN ({_IS_NEW}) EXECUTE FUNCTION {{job_changed}}()""",
    f"""CREATE TRIGGER job_moved AFTER UPDATE OF state ON {{jobs}}
    FOR EACH ROW WHEN ({_MAY_UNBLOCK}) EXECUTE FUNCTION {{job_changed}}()""",
    f"""CREATE TRIGGER job_deleted AFTER DELETE ON {{jobs}}
    FOR EACH ROW WHEN ({_WAS_DELAYED}) EXECUTE FUNCTION {{job_changed}}()""",
)

# Indexes are on expressions so that each statement can use only one, whatever the statistics say.
PARTITIONS: Migration = (
    f"""CREATE INDEX {{jobs_partitioned}} ON {{jobs}}
        (queue, partition_key, (state || ''), partition_position) WHERE {_UNFINISHED}""",
    """CREATE TABLE {partitions} (
        id {serial},
        queue TEXT NOT NULL,
        name TEXT NOT NULL,
        source BIGINT NOT NULL,
        turn_at BIGINT NOT NULL,
        is_locked BIGINT NOT NULL DEFAULT 0) {often_vacuumed}""",
    "CREATE UNIQUE INDEX {partitions_named} ON {partitions} ((queue || ''), name, source)",
    "CREATE INDEX {partitions_in_turn} ON {partitions} (queue, turn_at)",
    *(EngineStatement("sqlite", sql) for sql in _SQLITE),
    *(EngineStatement("postgresql", sql) for sql in _POSTGRES),
)
