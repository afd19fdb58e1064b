"""The SQL that adds jobs to a queue. `Producer` and schedules use it.

One transaction adds the jobs and enforces their conditions: their keys, a leader's term, and the
queue's `max_depth`, which is the most unfinished jobs that it may have. `schema.py` explains the
columns.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from seawall.core.durations import MILLISECOND
from seawall.stores.leases import CURRENT
from seawall.stores.sql import Rows, SqlStore, Statement
from seawall.work.jobs.new_job import NewJob
from seawall.work.storage.locks import IN_LOCK_ORDER
from seawall.work.storage.operations import Operation, last_rows
from seawall.work.storage.schema import HOLDS_KEY, IS_DEBOUNCED, UNLESS_NEW


class InsertResult(NamedTuple):
    """For each job, its own id or that of the job that holds its key; `None` if it was rejected.

    `revived` has the ids of the dead jobs that held a key, and now run again.
    """

    ids: list[str | None]
    revived: frozenset[str] = frozenset()
    #: Whether the queue had no room under `max_depth`.
    full: bool = False
    #: Whether the jobs were given a leader's term, which has ended.
    term_expired: bool = False


_ADD_PLAIN = """INSERT INTO {jobs} (id, queue, task, state, run_at, enqueued_at, metadata, payload)
    VALUES (:id, :queue, :task, 'ready', {now}, {now}, :metadata, :payload)"""

#: A debounced job starts after at most this many of its waits.
MAX_DEBOUNCE_WAITS = 10

_ONE = """(SELECT :id AS id, :task AS task, :payload AS payload, :metadata AS metadata,
    :key AS key, :priority AS priority, :delay AS delay, CAST(:expires AS BIGINT) AS expires,
    :partition AS part, :at AS at, CAST(:debounce_key AS TEXT) AS debounce_key, 0 AS place)"""
_COLUMNS = """(id TEXT, task TEXT, payload TEXT, metadata TEXT, key TEXT, priority BIGINT,
    delay BIGINT, expires BIGINT, part TEXT, at BIGINT, debounce_key TEXT, place BIGINT)"""
_STATE = "CASE WHEN new.delay > 0 OR new.at > {now} THEN 'delayed' ELSE 'ready' END"
_RUN_AT = "{greatest}({now} + new.delay, new.at) + new.place"
_DEBOUNCED = f"""FROM {{jobs}} WHERE debounce_key = new.debounce_key AND queue = :queue
    AND task = new.task AND {IS_DEBOUNCED} AND {UNLESS_NEW} = ''"""
_HOLDER = f"""FROM {{jobs}} WHERE queue = :queue AND task = new.task AND key = new.key
    AND {HOLDS_KEY}"""
# Under REPEATABLE READ, a conflict with a row that a worker has changed since would be an error.
_KEY_IS_FREE = f"(SELECT 1 {_HOLDER} AND state <> 'dead') IS NULL"
_HOLDERS = f"""SELECT new.task, new.key, (SELECT id {_HOLDER} AND state <> 'dead')
    FROM {{each keys(task TEXT, key TEXT)}} AS new"""
_LOCK_DEBOUNCED = f"""WITH waiting AS MATERIALIZED (
        SELECT (SELECT id {_DEBOUNCED}) AS id FROM {{each debounced{_COLUMNS}}} AS new)
    SELECT 1 FROM {{jobs}} WHERE id {{in waiting}} {IN_LOCK_ORDER}"""
_TERM_IS_CURRENT = f"SELECT 1 WHERE {CURRENT}"

# `held` is an upper bound on the queue's depth. Each enqueue raises it, and the jobs are counted
# again only when it reaches the limit. So workers never touch this row.
_LOCK_DEPTH = """INSERT INTO {queue_depths} AS d (name, held, recount_at) VALUES (:queue, :most, 0)
    ON CONFLICT (name) DO UPDATE SET held = d.held"""
_RECOUNT = """UPDATE {queue_depths} SET recount_at = {now} + :rest, held =
        (SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'ready')
        + (SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'delayed')
        + (SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'running')
        + (SELECT coalesce(sum(jobs), 0) FROM {queue_promises}
            WHERE queue = :queue AND NOT {ended xid})
        - (SELECT count((SELECT 1 FROM {jobs} WHERE id = e.job)) FROM {each early(job TEXT)} AS e)
    WHERE name = :queue AND held + :count > :most AND recount_at <= {now}"""
_HAS_ROOM = "EXISTS (SELECT 1 FROM {queue_depths} WHERE name = :queue AND held + :count <= :most)"
_TAKE_BACK = f"""WITH early AS (SELECT id FROM {{each early(id TEXT)}} AS e)
    DELETE FROM {{jobs}} WHERE id {{in early}} AND NOT {_HAS_ROOM}"""
_TAKE_ROOM = """UPDATE {queue_depths} SET held = held + :count
    WHERE name = :queue AND held + :count <= :most RETURNING 1"""
_FORGET_PROMISES = "DELETE FROM {queue_promises} WHERE queue = :queue AND {ended xid}"
# It makes the next producer count again, and wait for this transaction first.
_FORGET_DEPTH = """INSERT INTO {queue_depths} (name, held, recount_at) VALUES (:queue, :unknown, 0)
    ON CONFLICT (name) DO UPDATE SET held = :unknown, recount_at = 0"""
_PROMISE = """INSERT INTO {queue_promises} AS p (queue, xid, jobs)
    SELECT :queue, :xid, :count WHERE %s
    ON CONFLICT (queue, xid) DO UPDATE SET jobs = p.jobs + excluded.jobs"""
_OWN_TRANSACTION = "SELECT CAST(pg_current_xact_id() AS TEXT)"


@cache
def _insert_sql(many: bool, needs_room: bool, fenced: bool, keyed: bool, returning: bool) -> str:
    """Return the statement that inserts new jobs, with only the conditions that are needed."""
    conditions = ["1 = 1", *[_HAS_ROOM] * needs_room, *[CURRENT] * fenced]
    conditions += [_KEY_IS_FREE, f"(SELECT 1 {_DEBOUNCED}) IS NULL"] * keyed
    # With no position, a job gets one at commit, which writes its row again.
    return f"""INSERT INTO {{jobs}} (id, queue, task, state, rank, priority, run_at, enqueued_at,
            expires_at, key, metadata, payload, partition_key, partition_position, debounce_key,
            debounce_until)
        SELECT id, :queue, task, {_STATE}, -priority, priority, {_RUN_AT}, {{now}},
            {{now}} + expires, key, metadata, payload, part,
            CASE WHEN part <> '' AND :ordered = 0 THEN {{now}} + place END, debounce_key,
            CASE WHEN debounce_key IS NOT NULL THEN {{now}} + {MAX_DEBOUNCE_WAITS} * delay END
        FROM {"{each jobs" + _COLUMNS + "}" if many else _ONE} AS new
        WHERE {" AND ".join(conditions)}
        {"ON CONFLICT DO NOTHING" * keyed} {"RETURNING id" * returning}"""


@cache
def _debounce_sql(needs_room: bool, fenced: bool) -> str:
    """Return the statement that gives new arguments to waiting jobs with the same debounce key."""
    conditions = ["1 = 1", *[_HAS_ROOM] * needs_room, *[CURRENT] * fenced]
    # If a worker claims the job meanwhile, this changes nothing, and the caller tries again.
    return f"""WITH given AS MATERIALIZED (
            SELECT (SELECT id {_DEBOUNCED}) AS job, new.id AS own, payload, metadata, priority,
                delay, expires
            FROM {{each debounced{_COLUMNS}}} AS new WHERE {" AND ".join(conditions)}),
        waiting AS (SELECT job AS id FROM given)
        UPDATE {{jobs}} AS j SET rank = -new.priority, priority = new.priority,
            state = CASE WHEN {{now}} < j.debounce_until THEN 'delayed' ELSE j.state END,
            run_at = {{least}}({{now}} + new.delay, j.debounce_until), awaited = NULL,
            expires_at = {{now}} + new.expires, metadata = new.metadata, payload = new.payload,
            replacements = j.replacements + 1
        FROM given AS new WHERE j.id = new.job AND j.id {{in waiting}} AND j.id <> new.own
        AND j.fence = 0 AND j.finished_at IS NULL RETURNING task, debounce_key, id"""


@cache
def _revive_sql(needs_room: bool, fenced: bool) -> str:
    """Return the statement that runs a dead job again, if a new job has its key."""
    conditions = ["1 = 1", *[_HAS_ROOM] * needs_room, *[CURRENT] * fenced]
    # A dead job that is locked is being revived or purged. The caller then tries again.
    return f"""WITH dead AS MATERIALIZED (
            SELECT (SELECT id {_HOLDER} AND state || '' = 'dead' {{skip_locked}}) AS id, payload,
                metadata, priority, delay, expires, part, at, place
            FROM {{each keyed{_COLUMNS}}} AS new WHERE {" AND ".join(conditions)})
        UPDATE {{jobs}} AS j SET state = {_STATE}, rank = -new.priority, priority = new.priority,
            run_at = {_RUN_AT}, enqueued_at = {{now}}, partition_key = new.part,
            expires_at = {{now}} + new.expires, metadata = new.metadata, payload = new.payload,
            attempts = 0, transient_failures = 0, deferrals = 0, finished_at = NULL, worker = NULL,
            retry_until = NULL, progress = NULL
        FROM dead AS new WHERE j.id = new.id AND j.id {{in dead}} RETURNING task, key"""


def add_plain(
    store: SqlStore, queue: str, job: str, task: str, payload: str, metadata: str | None
) -> None:
    """Adds one job that has no options and no conditions. This is the fast path."""
    row = {"id": job, "queue": queue, "task": task, "payload": payload, "metadata": metadata}
    store.batch([(_ADD_PLAIN, row), *store.notify_statements(queue)])


def add(
    queue: str,
    jobs: Sequence[NewJob],
    max_depth: int | None = None,
    term: tuple[str, int] | None = None,
    ordered: bool = False,
) -> Operation[InsertResult]:
    """Adds `jobs` all together or not at all.

    A dead job that holds a key takes the new values, and so does a job that holds a debounce key.
    With `ordered`, jobs take their place in their partition at commit.
    """
    values = _depth_values(queue, len(jobs), max_depth or 0) | {"ordered": int(ordered)}
    if len(jobs) == 1:
        values.update(jobs[0]._asdict())
    else:
        values["jobs"] = [(*job, position) for position, job in enumerate(jobs)]
    keyed: dict[tuple[str, str], tuple[Any, ...]] = {}
    debounced: dict[tuple[str, str], tuple[Any, ...]] = {}
    for position, job in enumerate(jobs):
        if job.key is not None:
            keyed.setdefault((job.task, job.key), (*job, position))
        elif job.debounce_key is not None:
            debounced[job.task, job.debounce_key] = (*job, position)
    has_keys = bool(keyed or debounced)
    bounded, fenced = max_depth is not None, term is not None
    checked = bounded or fenced or has_keys
    # An insert may wait for a transaction that has the same key, and must not hold the queue's
    # depth meanwhile. So it comes first, and is taken back if there is no room.
    early = bounded and has_keys
    insert = _insert_sql(len(jobs) != 1, bounded and not early, fenced, has_keys, checked)
    script = [_LOCK_DEPTH, _RECOUNT] * bounded
    script.insert(0 if early else len(script), insert)
    if early:
        values["early"] = [(job.id,) for job in jobs]
        script.append(_TAKE_BACK)
    if keyed:
        values.update(keyed=list(keyed.values()), keys=list(keyed))
        script += [_revive_sql(bounded, fenced), _HOLDERS]
    # Replacing one job's arguments needs no room.
    debounce = _debounce_sql(bounded and len(jobs) > 1, fenced)
    if debounced:
        values["debounced"] = list(debounced.values())
        script.append(debounce)
        # As an action does, it locks jobs by id and before the depth, so that they cannot deadlock.
        if bounded or len(debounced) > 1:
            script.insert(0, _LOCK_DEBOUNCED)
    if bounded:
        script.append(_TAKE_ROOM)
    if term is not None:
        values["term_name"], values["term_fence"] = term
        script.append(_TERM_IS_CURRENT)

    def result(results: list[Rows]) -> InsertResult:
        if not checked:
            return InsertResult([job.id for job in jobs])
        rows = dict(zip(script, results, strict=True))
        full = bounded and not rows[_TAKE_ROOM]
        stored = set() if full else {job for (job,) in rows[insert]}
        holders = {(task, key): job for task, key, job in rows.get(_HOLDERS, ())}
        replaced = {(task, key): job for task, key, job in rows.get(debounce, ())}

        def holder(job: NewJob) -> str | None:
            if job.debounce_key is None:
                return holders.get((job.task, job.key))
            return replaced.get((job.task, job.debounce_key))

        return InsertResult(
            [job.id if job.id in stored else holder(job) for job in jobs],
            frozenset(holders[row] for row in rows.get(_revive_sql(bounded, fenced), ())),
            full,
            fenced and not rows[_TERM_IS_CURRENT],
        )

    return Operation([(sql, values) for sql in script], result)


def own_transaction() -> Operation[str]:
    """On PostgreSQL, returns the id of the transaction that runs it."""
    return Operation([(_OWN_TRANSACTION, {})], lambda results: str(results[0][0][0]))


def reserve(queue: str, count: int, max_depth: int, xid: str) -> Operation[bool]:
    """Takes room for `count` jobs that the transaction `xid` will add, if there is room."""
    values = _depth_values(queue, count, max_depth) | {"xid": xid}
    script = (_LOCK_DEPTH, _RECOUNT, _FORGET_PROMISES, _PROMISE % _HAS_ROOM, _TAKE_ROOM)
    statements: list[Statement] = [(sql, values) for sql in script]
    return Operation(statements, lambda results: bool(results[-1]))


def promise(queue: str, count: int, xid: str) -> Operation[Rows]:
    """Like `reserve`, for dead jobs that `xid` runs again. They need no room, and are counted."""
    values = {"queue": queue, "count": count, "xid": xid, "unknown": 2**62}
    script = (_FORGET_DEPTH, _FORGET_PROMISES, _PROMISE % "1 = 1")
    return Operation([(sql, values) for sql in script], last_rows)


def _depth_values(queue: str, count: int, max_depth: int) -> dict[str, Any]:
    # Counting a deep queue takes a while, so a full one is counted only now and then.
    recount_interval = max_depth // 1000 * 2 * MILLISECOND
    return {
        "queue": queue,
        "count": count,
        "most": max_depth,
        "rest": recount_interval,
        "early": [],
    }
