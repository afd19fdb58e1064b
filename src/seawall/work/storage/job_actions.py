"""The SQL that retries, cancels and deletes jobs, and pauses queues. `jobs/actions.py` calls it.

A transaction first locks the jobs to which its action applies, and writes their audit entries.
Then it changes exactly the jobs that have an entry. These functions block.
"""

from collections.abc import Sequence

from seawall.core.audit import Actor, NewEntry
from seawall.stores import audit_sql
from seawall.stores.joined import JoinedStore
from seawall.stores.sql import Parameters, SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.storage import inserts
from seawall.work.storage.claims import RELEASE_NEXT_DEBOUNCED
from seawall.work.storage.jobs import state_condition
from seawall.work.storage.locks import IN_LOCK_ORDER
from seawall.work.storage.sweeps import SWEEP_SIZE

# The states are written so that no planner prefers their indexes to that of the id.
_APPLIES = {
    "retry": "state || '' IN ('dead', 'delayed')",
    "cancel": "state || '' IN ('ready', 'delayed') OR state || '' = 'running' AND cancelling = 0",
    "delete": "state <> 'running'",
}
# The same text as `records.job_revision` makes.
_REVISION = """CASE WHEN state IN ('ready', 'delayed') THEN 'waiting' ELSE state END
    || '-' || CAST(fence AS TEXT) || coalesce('.' || CAST(nullif(replacements, 0) AS TEXT), '')"""
_BY_ID = f"""SELECT queue AS name, id
    FROM {{each wanted(job TEXT, seen TEXT)}} AS w CROSS JOIN {{jobs}} AS j
    WHERE id = w.job AND id {{among wanted}} AND queue NOT LIKE '{WORKFLOW_PREFIX}%%'
    AND queue || '' = coalesce(:queue, queue) AND (w.seen IS NULL OR w.seen = {_REVISION})
    AND (%s) {IN_LOCK_ORDER}"""
_BY_STATE = f"""SELECT queue AS name, id FROM {{jobs}} WHERE %s <= :until
    LIMIT {SWEEP_SIZE} {{skip_locked}}"""

_CHOSEN = f"WITH chosen AS MATERIALIZED ({audit_sql.RECORDED})"
_RESET_IF_DEAD = ", ".join(
    f"{column} = CASE WHEN state = 'dead' THEN {value} ELSE {column} END"
    for value, columns in (
        ("-priority", ["rank"]),
        ("0", ["attempts", "transient_failures", "deferrals"]),
        ("NULL", ["expires_at", "worker", "retry_until", "progress"]),
    )
    for column in columns
)
# A delayed job only becomes due. It keeps its attempts, and its place in an ordered partition. A
# worker makes a new debounced job ready, once the job before it has ended.
_RETRY = f"""{_CHOSEN} UPDATE {{jobs}} SET run_at = {{now}}, finished_at = NULL, {_RESET_IF_DEAD},
        state = CASE WHEN state = 'delayed' AND debounce_key IS NOT NULL AND fence = 0
            THEN state ELSE 'ready' END
    WHERE id {{in chosen}} RETURNING id, state"""
_CANCEL = f"""{_CHOSEN} UPDATE {{jobs}} SET cancelling = 1,
        state = CASE WHEN state = 'running' THEN state ELSE 'cancelled' END,
        finished_at = CASE WHEN state <> 'running' THEN {{now}} END
    WHERE id {{in chosen}} RETURNING id, state"""
_DELETE = f"{_CHOSEN} DELETE FROM {{jobs}} WHERE id {{in chosen}} RETURNING id, state"
_RELEASE_DEBOUNCED = RELEASE_NEXT_DEBOUNCED % (
    f"id IN ({audit_sql.RECORDED}) AND coalesce(debounce_key, '') <> ''"
)
# The producers' count of a queue's depth is wrong after a retry or a purge, so it must be redone.
# The depth is locked last, as by a producer, because a job may have to be waited for.
_FORGET_DEPTH = """WITH changed AS MATERIALIZED (SELECT name AS id FROM {queue_depths}
        WHERE name IN (SELECT name FROM {audit} WHERE token = :audit_token)
        ORDER BY name {for_update})
    DELETE FROM {queue_depths} WHERE name {in changed}"""
_RETRIED = """SELECT name, count(*), CAST(pg_current_xact_id() AS TEXT) FROM {audit}
    WHERE token = :audit_token GROUP BY name"""
# The statements before the change, the change, and the statements after it.
_SCRIPTS: dict[str, tuple[list[str], str, list[str]]] = {
    "retry": ([], _RETRY, [_FORGET_DEPTH]),
    "cancel": ([], _CANCEL, [_RELEASE_DEBOUNCED]),
    "delete": ([_RELEASE_DEBOUNCED], _DELETE, []),
}

_ADD_QUEUE = """INSERT INTO {queues} (name) SELECT :queue WHERE :paused = 1
    ON CONFLICT DO NOTHING"""
_QUEUE = "SELECT paused, revision FROM {queues} WHERE name = :queue {for_update}"
_QUEUE_TO_CHANGE = """SELECT name, '' AS id FROM {queues} WHERE name = :queue AND paused <> :paused
    AND CAST(revision AS TEXT) = coalesce(:seen, CAST(revision AS TEXT)) {for_update}"""
_SET_PAUSED = f"""UPDATE {{queues}} SET paused = :paused, revision = revision + 1
    WHERE name = :queue AND EXISTS ({audit_sql.RECORDED})"""


def apply(
    store: SqlStore,
    action: str,
    queue: str | None,
    wanted: Sequence[tuple[str, str | None]],
    actor: Actor,
    only: JobState | None = None,
) -> dict[str, str]:
    """Applies `action` to each job, given by id and revision, in one transaction.

    Returns the state of each job that it changed, by id. A `queue` leaves other queues' jobs alone,
    and `only` those in other states.
    """
    values = {"wanted": wanted, "queue": queue}
    applies = _APPLIES[action] if only is None else f"state || '' = '{only}'"
    return _change(store, action, _BY_ID % applies, values, actor)


def apply_to_state(store: SqlStore, action: str, queue: str, state: JobState, actor: Actor) -> int:
    """Applies `action` to the jobs that are in `state` now, in short transactions."""
    # `:until` keeps jobs that arrive, or that die again, from making it endless.
    column = "finished_at" if action == "retry" else "enqueued_at"
    subjects = _BY_STATE % f"{state_condition(state)} AND {column}"
    values = {"queue": queue, "until": store.read("SELECT {now}")[0][0]}
    total = 0
    while True:
        changed = len(_change(store, action, subjects, values, actor))
        total += changed
        if changed < SWEEP_SIZE:
            return total


def set_paused(
    store: SqlStore, queue: str, paused: bool, revision: str | None, actor: Actor
) -> tuple[bool, bool, str]:
    """Returns whether it changed the queue, whether the queue was paused, and its old revision."""
    store.ensure(audit_sql.SCHEMA)
    entry = NewEntry(actor, "pause" if paused else "resume", "queue", queue)
    values = {"queue": queue, "paused": int(paused), "seen": revision}
    write = audit_sql.record_each(entry, _QUEUE_TO_CHANGE, values)
    _, before, recorded, *_ = store.batch(
        [(_ADD_QUEUE, values), (_QUEUE, values), *write.statements, (_SET_PAUSED, write.values)]
    )
    was_paused, old_revision = before[0] if before else (0, 0)
    return bool(recorded), bool(was_paused), str(old_revision)


def _change(
    store: SqlStore, action: str, subjects: str, values: Parameters, actor: Actor
) -> dict[str, str]:
    """Apply `action` to the jobs that the query `subjects` selects. Returns their states by id."""
    store.ensure(audit_sql.SCHEMA)
    write = audit_sql.record_each(NewEntry(actor, action, "job", ""), subjects, values)
    before, change, after = _SCRIPTS[action]
    if action == "delete" and actor.bulk is not None:
        after = [_FORGET_DEPTH]
    # In the caller's transaction, the lock on the depth would stop every producer until the commit.
    # The producers' count may stay too high after a purge, because they check it when it is full.
    joined = store if isinstance(store, JoinedStore) and store.engine != "sqlite" else None
    if joined and after == [_FORGET_DEPTH]:
        after = [_RETRIED] * (action == "retry")
    own = [(sql, write.values) for sql in (*before, change, *after)]
    results = store.batch([*write.statements, *own])
    if joined and action == "retry":
        for queue, count, xid in results[-1]:
            joined.call_apart(inserts.promise(queue, count, xid).run)
    return dict(results[-1 - len(after)])
