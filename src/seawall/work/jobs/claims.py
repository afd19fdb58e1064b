"""What a worker does to the job table: claim, renew, settle and sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.stores.sql import Rows, SqlStore, Statement
from seawall.work.jobs.schema import FRONT, IS_RUNNING, SCHEMA, JobState

TIMEOUT = 5 * SECOND
#: A claim looks at each task's line, and SQLite takes 500 parts in one statement.
MOST_TASKS = 400
#: The rows that one sweeping statement changes, so that none holds its locks for long.
SWEEP_SIZE = 1000
#: The most jobs claimed or settled in one commit, which must fit `TIMEOUT` even at 1 MiB each.
MOST_AT_ONCE = 64
_PROMOTE_EVERY = 20 * MILLISECOND

#: The states of jobs, by the id and fence of their claims.
States: TypeAlias = dict[tuple[Any, ...], str]


@dataclass(slots=True, eq=False)
class Claim:
    """A job that this worker holds, for certain until `trusted_until` on the monotonic clock."""

    id: str
    fence: int
    attempt: int
    task: str
    key: str | None
    metadata: str | None
    payload: str | None
    #: Whether the attempt before this one never reported back.
    recovered: bool
    trusted_until: int
    transient_failures: int = 0
    deferrals: int = 0


class Settlement(NamedTuple):
    """How a claim ends. `refund` is 1 if it spent no attempt; `wait` is for a delayed job."""

    id: str
    fence: int
    state: JobState
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    wait: int = 0
    refund: int = 0
    front: int = 0
    transient_failures: int | None = None
    deferrals: int | None = None
    awaited: str = "all"


class Swept(NamedTuple):
    """The id and task of each job that a sweep changed, and whether it left work undone."""

    recovered: Rows
    expired: Rows
    more: bool


_UNPAUSED = "NOT EXISTS (SELECT 1 FROM {queues} WHERE name = :queue AND paused = 1)"
_RUNNING = "(SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'running')"
_DUE = "FROM {jobs} WHERE queue = :queue AND state = 'delayed' AND run_at <= {now}"

_REGISTER = "INSERT INTO {queues} (name) VALUES (:queue) ON CONFLICT DO NOTHING"
_LOCK_QUEUE = "SELECT 1 FROM {queues} WHERE name = :queue {for_update}"
_PROMOTE = f"""WITH due AS MATERIALIZED (
        SELECT id {_DUE} ORDER BY run_at LIMIT {SWEEP_SIZE} {{skip_locked}})
    UPDATE {{jobs}} SET state = 'ready' WHERE id {{in due}}"""

_SUCCEED = f"""UPDATE {{jobs}}
    SET state = 'succeeded', finished_at = {{now}}, result = s.value, error = NULL, traceback = NULL
    FROM {{each succeeded(job TEXT, claim BIGINT, value TEXT)}} AS s
    WHERE id = s.job AND id {{among succeeded}} AND fence = s.claim AND {IS_RUNNING}
    RETURNING id, fence, state"""
_SETTLE = f"""UPDATE {{jobs}} SET
        state = CASE WHEN cancelling = 1 THEN 'cancelled' ELSE s.next END,
        finished_at = CASE WHEN cancelling = 1 OR s.next IN ('dead', 'cancelled') THEN {{now}} END,
        run_at = CASE WHEN s.next = 'delayed' THEN {{now}} + s.wait ELSE run_at END,
        rank = CASE WHEN s.front = 1 THEN {FRONT} ELSE -priority END,
        attempts = attempts - s.refund,
        error = coalesce(s.why, error),
        traceback = CASE WHEN s.why IS NULL THEN traceback ELSE s.trace END
    FROM {{each others(job TEXT, claim BIGINT, next TEXT, value TEXT, why TEXT, trace TEXT,
        wait BIGINT, refund BIGINT, front BIGINT)}} AS s
    WHERE id = s.job AND id {{among others}} AND fence = s.claim AND {IS_RUNNING}
    RETURNING id, fence, state"""

_HELD = """{each held(job TEXT, claim BIGINT)} AS h
    JOIN {jobs} ON id = h.job AND id {among held} AND fence = h.claim"""
_SETTLED_BY = f"SELECT id, fence, state FROM {_HELD} WHERE worker = :worker"
# A locked row is being settled or swept. Waiting for it could deadlock, and delay the others.
_RENEW = f"""WITH mine AS MATERIALIZED (SELECT id FROM {_HELD} WHERE {IS_RUNNING} {{skip_locked}})
    UPDATE {{jobs}} SET lease_until = {{now}} + :lease
    WHERE id {{in mine}} RETURNING id, fence"""
_STILL_HELD = f"SELECT id, fence, cancelling FROM {_HELD} WHERE {IS_RUNNING}"
_HELD_BY = """SELECT id, fence FROM {jobs}
    WHERE queue = :queue AND state = 'running' AND worker = :worker"""

_RECOVER = f"""WITH lapsed AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue AND state = 'running'
        AND lease_until <= {{now}} LIMIT {SWEEP_SIZE} {{skip_locked}})
    UPDATE {{jobs}} SET
        state = CASE WHEN cancelling = 1 THEN 'cancelled' ELSE 'ready' END,
        finished_at = CASE WHEN cancelling = 1 THEN {{now}} END,
        error = 'the worker ' || worker || ' died, froze or lost the store during the attempt',
        traceback = NULL, worker = NULL, rank = {FRONT}
    WHERE id {{in lapsed}} RETURNING id, task"""
_EXPIRE = f"""WITH late AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue AND expires_at <= {{now}}
        AND finished_at IS NULL AND state <> 'running' LIMIT {SWEEP_SIZE} {{skip_locked}})
    UPDATE {{jobs}} SET state = 'expired', finished_at = {{now}}
    WHERE id {{in late}} RETURNING id, task"""
_PRUNE = f"""WITH stale AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue
        AND state IN ('succeeded', 'cancelled', 'expired') AND finished_at <= {{now}} - :retention
        LIMIT {SWEEP_SIZE} {{skip_locked}})
    DELETE FROM {{jobs}} WHERE id {{in stale}} RETURNING 1"""

_NEXT_TASK = """SELECT task FROM {jobs} WHERE queue = :queue AND state = 'ready' AND task > :after
    ORDER BY task LIMIT 1"""
# A retry counts as work in hand. A job that was enqueued for later has no worker, and does not.
_IN_HAND = f"""SELECT 1 WHERE EXISTS (
        SELECT 1 FROM {{jobs}} WHERE queue = :queue AND state = 'running'
        AND task IN (SELECT name FROM {{each tasks(name TEXT)}} AS t))
    OR {_UNPAUSED} AND (EXISTS (
        SELECT 1 FROM {{jobs}} WHERE queue = :queue AND state = 'ready'
        AND task IN (SELECT name FROM {{each tasks(name TEXT)}} AS t))
    OR EXISTS (
        SELECT 1 FROM {{jobs}} WHERE queue = :queue AND state = 'delayed'
        AND run_at <= {{now}} + {60 * SECOND} AND (worker IS NOT NULL OR run_at <= {{now}})
        AND task IN (SELECT name FROM {{each tasks(name TEXT)}} AS t)))"""


def _heads(tasks: int, lock: str) -> str:
    """The first jobs of each task, so that jobs of other tasks cost nothing, however many wait."""
    return " UNION ALL ".join(
        f"""SELECT * FROM (SELECT id, rank, run_at FROM {{jobs}}
            WHERE queue = :queue AND task = :task{n} AND state = 'ready'
            AND (expires_at IS NULL OR expires_at > {{now}})
            ORDER BY rank, run_at LIMIT :wanted {lock}) AS head{n}"""
        for n in range(tasks)
    )


def _room(limited: bool) -> str:
    room = f"{{greatest}}(0, {{least}}(:wanted, :most - {_RUNNING}))" if limited else ":wanted"
    return f"CASE WHEN {_UNPAUSED} THEN {room} ELSE 0 END"


@cache
def _claiming(tasks: int, limited: bool) -> str:
    return f"""WITH chosen AS MATERIALIZED (
            SELECT id FROM ({_heads(tasks, "{skip_locked}")}) AS heads
            ORDER BY rank, run_at LIMIT {_room(limited)})
        UPDATE {{jobs}} SET state = 'running', fence = fence + 1, attempts = attempts + 1,
            worker = :worker, lease_until = {{now}} + :lease
        WHERE id {{in chosen}}
        RETURNING id, fence, attempts, task, key, metadata, payload, rank, run_at"""


@cache
def _looking(tasks: int, limited: bool) -> str:
    return f"""SELECT (SELECT count(*) FROM ({_heads(tasks, "")}) AS heads), {_room(limited)},
        EXISTS (SELECT 1 {_DUE})"""


class Claimer:
    """One worker's operations on the jobs of `tasks` in `queue`."""

    def __init__(
        self,
        store: SqlStore,
        queue: str,
        tasks: Sequence[str],
        worker: str,
        lease: int,
        max_running: int | None = None,
    ) -> None:
        self.store, self.queue, self.tasks, self.lease = store, queue, tuple(tasks), lease
        self._limited = max_running is not None
        self._shape = (len(tasks), self._limited)
        self._promote_at = 0
        self._values: dict[str, Any] = {
            "queue": queue,
            "worker": worker,
            "lease": lease,
            "most": max_running,
            **{f"task{n}": task for n, task in enumerate(tasks)},
        }

    def register(self) -> None:
        """Make the tables and the queue's row. Comes before everything else."""
        self.store.ensure(SCHEMA, timeout=TIMEOUT)
        self.store.execute(_REGISTER, self._values, timeout=TIMEOUT)

    def available(self, wanted: int) -> int:
        """How many of `wanted` jobs a claim would get. With nothing to do, it writes nothing."""
        values = {**self._values, "wanted": wanted}
        [(ready, room, due)] = self.store.read(_looking(*self._shape), values, timeout=TIMEOUT)
        if due:
            self.store.execute(_PROMOTE, values, timeout=TIMEOUT)
            [(ready, room, _)] = self.store.read(_looking(*self._shape), values, timeout=TIMEOUT)
        return int(min(ready, room))

    def exchange(
        self, wanted: int, settlements: Sequence[Settlement] = ()
    ) -> tuple[list[Claim], States]:
        """Settle jobs and claim up to `wanted` more, in one commit.

        Gives the claims in order, and the new state of each job whose settlement was accepted.
        """
        sent_at = SYSTEM_CLOCK.now()
        succeeded = [(s.id, s.fence, s.result) for s in settlements if s.state == "succeeded"]
        others = [each[:9] for each in settlements if each.state != "succeeded"]
        values = {**self._values, "wanted": wanted}
        statements: list[Statement] = []
        if succeeded:
            statements.append((_SUCCEED, {"succeeded": succeeded}))
        if others:
            statements.append((_SETTLE, {"others": others}))
        settling = len(statements)
        if wanted:
            if sent_at >= self._promote_at:
                self._promote_at = sent_at + _PROMOTE_EVERY
                statements.append((_PROMOTE, values))
            if self._limited:
                statements.append((_LOCK_QUEUE, values))
            statements.append((_claiming(*self._shape), values))
        results = self.store.batch(statements, timeout=TIMEOUT) if statements else []
        claimed = sorted(results[-1], key=itemgetter(7, 8)) if wanted else []
        trusted_until = sent_at + self.lease
        claims = [
            Claim(job, fence, attempt, task, key, metadata, payload, rank == FRONT, trusted_until)
            for job, fence, attempt, task, key, metadata, payload, rank, _ in claimed
        ]
        return claims, {row[:2]: row[2] for rows in results[:settling] for row in rows}

    def settled_earlier(self, settlements: Sequence[Settlement]) -> States:
        """Of refused settlements, those that went through before, when the reply was lost."""
        values = {**self._values, "held": [each[:2] for each in settlements]}
        rows = self.store.read(_SETTLED_BY, values, timeout=TIMEOUT)
        return {row[:2]: row[2] for row in rows}

    def held(self) -> Rows:
        """The id and fence of each job that the store counts as this worker's."""
        return self.store.read(_HELD_BY, self._values, timeout=TIMEOUT)

    def sweep(self, retention: int) -> Swept:
        """Recover lapsed claims, expire late jobs and delete old ones. Any worker may."""
        values = {**self._values, "retention": retention}
        statements = [(sql, values) for sql in (_RECOVER, _EXPIRE, _PRUNE)]
        results = self.store.batch(statements, timeout=TIMEOUT)
        return Swept(results[0], results[1], any(len(rows) == SWEEP_SIZE for rows in results))

    def unknown_tasks(self) -> list[str]:
        """Some of the tasks that have ready jobs and are not this worker's."""
        found = [""]
        while len(found) <= len(self.tasks) + 20:
            rows = self.store.read(
                _NEXT_TASK, {**self._values, "after": found[-1]}, timeout=TIMEOUT
            )
            if not rows:
                break
            found.append(rows[0][0])
        return [task for task in found[1:] if task not in self.tasks]

    def is_idle(self) -> bool:
        """Whether none of these jobs runs anywhere, is ready, or is retried within a minute."""
        values = {**self._values, "tasks": [(task,) for task in self.tasks]}
        return not self.store.read(_IN_HAND, values, timeout=TIMEOUT)


def renew(
    store: SqlStore, claims: Sequence[Claim], lease: int, timeout: int
) -> tuple[list[Claim], list[Claim]]:
    """Extend the leases of `claims`. Gives those that are lost, and those asked to stop."""
    sent_at = SYSTEM_CLOCK.now()
    values = {"held": [(claim.id, claim.fence) for claim in claims], "lease": lease}
    extended, held = store.batch([(_RENEW, values), (_STILL_HELD, values)], timeout=timeout)
    renewed, cancelling = set(extended), {(job, fence): flag for job, fence, flag in held}
    for claim in claims:
        if (claim.id, claim.fence) in renewed:
            claim.trusted_until = sent_at + lease
    return (
        [claim for claim in claims if (claim.id, claim.fence) not in cancelling],
        [claim for claim in claims if cancelling.get((claim.id, claim.fence))],
    )
