"""The SQL with which a worker finds, claims, renews and completes jobs.

The worker's poller sends these operations in its batches. `schema.py` explains the columns. A
workflow's run is a job too, and is claimed in the same way. Times are in nanoseconds.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.stores.sql import Rows, SqlStore, Statement
from seawall.work.jobs.claims import Claim, JobResult, PartitionLimits
from seawall.work.jobs.schema import FRONT, WORKFLOW_PREFIX
from seawall.work.storage import held_slots
from seawall.work.storage.locks import extend_leases, find_locked, free_jobs
from seawall.work.storage.operations import WORKER_TIMEOUT, Operation, last_rows, query
from seawall.work.storage.partition_schema import turns_of
from seawall.work.storage.schema import IS_DEBOUNCED, IS_RUNNING, UNLESS_NEW

#: The delayed jobs that one statement makes ready, so that it does not hold its locks for long.
MAX_PROMOTED = 1000

#: The states of jobs, by the id and fence of their claims.
States: TypeAlias = dict[tuple[Any, ...], str]


class QueueRange(NamedTuple):
    """The first and the last of a worker's queues, in the order of the store's indexes."""

    first: str
    last: str


class Subscription(NamedTuple):
    """The jobs that `worker` takes from one queue, with their lease and the queue's limits."""

    queue: str
    tasks: Sequence[str]
    worker: str
    lease: int
    max_running: int | None = None
    partitions: PartitionLimits = PartitionLimits()

    @property
    def has_runs(self) -> bool:
        """Whether the queue is a workflow's."""
        return self.queue.startswith(WORKFLOW_PREFIX)


class TaskBacklog(NamedTuple):
    """A task that has ready jobs, in a queue where `running` jobs run.

    `ready` counts those with no partition, up to a limit. `partitioned` is 1 if there are others.
    """

    queue: str
    task: str
    ready: int
    running: int
    partitioned: int | None


class WaitingJobs(NamedTuple):
    """The ready jobs of queues that are not paused, and the queues with delayed jobs now due."""

    backlogs: list[TaskBacklog]
    due: list[str]


class Renewal(NamedTuple):
    """The claims that a renewal found lost, and those whose jobs have been asked to stop."""

    lost: list[Claim]
    cancelled: list[Claim]


_QUEUES = "{each queues(name TEXT)} AS q"
# Rows are locked in a fixed order, so that two workers that start together cannot deadlock.
_REGISTER = f"""INSERT INTO {{served_queues}} (name) SELECT name FROM {_QUEUES} WHERE 1 = 1
    ORDER BY name ON CONFLICT DO NOTHING"""
_ADD_DEFAULT_TURNS = f"""INSERT INTO {{partitions}} (queue, name, source, turn_at)
    SELECT q.name, '', 0, 0 FROM {_QUEUES} WHERE (SELECT 1 {turns_of("q.name", "''")}) IS NULL
    ORDER BY q.name ON CONFLICT DO NOTHING"""
_QUEUE_RANGE = f"SELECT min(name), max(name) FROM {_QUEUES}"


def _first_ready(column: str, condition: str) -> str:
    """Return a subquery for `column` of the first ready job that fits `condition`."""
    return f"""(SELECT j.{column} FROM {{jobs}} AS j WHERE state = 'ready' AND {condition}
        ORDER BY j.queue, j.task LIMIT 1)"""


def next_queue(among: str, condition: str) -> str:
    """Return a subquery for the first queue that fits `condition`, of the jobs `among`."""
    return f"""(SELECT j.queue FROM {{jobs}} AS j WHERE {among} AND {condition}
        AND j.queue <= :last ORDER BY j.queue LIMIT 1)"""


# These step through an index from one queue or task to the next, so one with no jobs costs nothing.
_DELAYED = "state = 'delayed'"
_FIRST_QUEUE = "j.queue >= :first AND j.queue <= :last"
_NEXT_QUEUE = "j.queue > r.queue AND j.queue <= :last"
# A row with no task stands for the end of its queue.
_WAITING = f"""WITH RECURSIVE ready (queue, task) AS (
        SELECT {_first_ready("queue", _FIRST_QUEUE)}, {_first_ready("task", _FIRST_QUEUE)}
        UNION ALL SELECT
            CASE WHEN r.task IS NULL THEN {_first_ready("queue", _NEXT_QUEUE)} ELSE r.queue END,
            CASE WHEN r.task IS NULL THEN {_first_ready("task", _NEXT_QUEUE)}
                ELSE {_first_ready("task", "j.queue = r.queue AND j.task > r.task")} END
        FROM ready AS r WHERE r.queue IS NOT NULL),
    delayed (queue) AS (
        SELECT {next_queue(_DELAYED, "j.queue >= :first")} WHERE {{now}} >= (
            SELECT run_at + 0 FROM {{jobs}} WHERE {_DELAYED} ORDER BY run_at + 0 LIMIT 1)
        UNION ALL SELECT {next_queue(_DELAYED, "j.queue > d.queue")}
        FROM delayed AS d WHERE d.queue IS NOT NULL)
    SELECT queue, task,
        (SELECT count(*) FROM (SELECT 1 FROM {{jobs}} AS j WHERE state = 'ready'
            AND j.queue = r.queue AND j.task = r.task AND partition_key = ''
            ORDER BY rank, run_at LIMIT :most) AS head),
        CASE WHEN :running = 1 THEN
            (SELECT count(*) FROM {{jobs}} AS j WHERE j.queue = r.queue AND state = 'running')
        ELSE 0 END,
        (SELECT 1 FROM {{jobs}} AS j WHERE state = 'ready' AND j.queue = r.queue
            AND j.task = r.task AND partition_key > '' ORDER BY partition_key LIMIT 1)
    FROM ready AS r WHERE task IS NOT NULL
    AND coalesce((SELECT paused FROM {{queues}} WHERE name = r.queue), 0) = 0
    UNION ALL SELECT queue, NULL, 0, 0, 0 FROM delayed AS d WHERE {{now}} >= (
        SELECT run_at FROM {{jobs}} AS j WHERE j.queue = d.queue AND {_DELAYED}
        ORDER BY run_at LIMIT 1)"""

# A debounced job waits for the one before it. `release_debounced` normally ends that wait.
# The exception is an earlier job that was dead and was run again. It now stands behind the new job
# in their partition, so the two could wait for each other.
_EARLIER_RUN_AT = f"""(SELECT e.run_at FROM {{jobs}} AS e
    WHERE e.debounce_key = j.debounce_key AND e.queue = j.queue AND e.task = j.task
    AND {IS_DEBOUNCED} AND fence > 0 AND NOT (j.partition_key <> ''
        AND e.partition_key = j.partition_key AND e.partition_position > j.partition_position)
    LIMIT 1)"""
_MUST_WAIT = f"debounce_key IS NOT NULL AND fence = 0 AND {_EARLIER_RUN_AT} IS NOT NULL"
# A debounced job that must wait is checked at least once a minute. The earlier job may expire or be
# purged before its retry is due.
_CHECK_AGAIN_AT = f"""{{least}}({{now}} + {60 * SECOND},
    {{greatest}}({{now}} + {SECOND}, {_EARLIER_RUN_AT}))"""
_RELEASE = f"""WITH waiting AS MATERIALIZED (
        SELECT (SELECT id FROM {{jobs}} WHERE debounce_key = e.name AND queue = e.of_queue
            AND task = e.of_task AND {IS_DEBOUNCED} AND {UNLESS_NEW} = ''
            AND awaited = 'none' {{skip_locked}}) AS id
        FROM (%s) AS e)
    UPDATE {{jobs}} SET run_at = {{now}} WHERE id {{in waiting}}"""
_RELEASE_DEBOUNCED = _RELEASE % (
    "SELECT :queue AS of_queue, of_task, name FROM {each ended(of_task TEXT, name TEXT)} AS k"
)
#: Makes due the debounced jobs that wait for jobs which are about to end. `%s` selects those.
RELEASE_NEXT_DEBOUNCED = _RELEASE % (
    "SELECT queue AS of_queue, task AS of_task, debounce_key AS name FROM {jobs} WHERE %s"
)
_PROMOTE = f"""WITH due AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE queue = :queue AND state = 'delayed' AND run_at <= {{now}}
        ORDER BY run_at LIMIT {MAX_PROMOTED} {{skip_locked}})
    UPDATE {{jobs}} AS j SET state = CASE WHEN {_MUST_WAIT} THEN state ELSE 'ready' END,
        run_at = CASE WHEN {_MUST_WAIT} THEN {_CHECK_AGAIN_AT} ELSE run_at END,
        awaited = CASE WHEN {_MUST_WAIT} THEN 'none' ELSE awaited END
    WHERE id {{in due}}"""

LOCK_QUEUE = "SELECT 1 FROM {served_queues} WHERE name = :queue {for_update}"
_UNPAUSED = "NOT EXISTS (SELECT 1 FROM {queues} WHERE name = :queue AND paused = 1)"
_RUNNING = "(SELECT count(*) FROM {jobs} WHERE queue = :queue AND state = 'running')"
_DETAILS = """key, metadata, transient_failures, deferrals,
    CASE WHEN {bytes payload} <= :inline THEN payload END, {bytes payload},
    debounce_key, scheduled_for, retry_until - {now}"""
# What `runs.read` would return for a run that has not begun.
_FIRST_PAGE = """(SELECT entries FROM {journal} WHERE job = id AND base = 0
        AND {bytes entries} <= :inline
        AND (SELECT base FROM {journal} WHERE job = id ORDER BY base DESC LIMIT 1) = 0),
    enqueued_at, {now}"""
_PAYLOADS = """SELECT w.job, (SELECT payload FROM {jobs} WHERE id = w.job)
    FROM {each wanted(job TEXT)} AS w"""

_SUCCEED = f"""{free_jobs("succeeded")} UPDATE {{jobs}}
    SET state = 'succeeded', finished_at = {{now}}, result = s.value, error = NULL, traceback = NULL
    FROM {{each succeeded(job TEXT, claim BIGINT, value TEXT)}} AS s
    WHERE id = s.job AND id {{unlocked free}} AND fence = s.claim AND {IS_RUNNING}
    RETURNING id, fence, state"""
_CANCELLED = "cancelling = 1 AND s.next <> 'running'"
_COMPLETE = f"""{free_jobs("others")} UPDATE {{jobs}} SET
        state = CASE WHEN {_CANCELLED} THEN 'cancelled' ELSE s.next END,
        finished_at = CASE WHEN {_CANCELLED} OR s.next IN ('dead', 'cancelled') THEN {{now}} END,
        run_at = CASE WHEN s.next = 'delayed' THEN {{now}} + s.wait ELSE run_at END,
        lease_until = CASE WHEN s.next = 'running' THEN {{now}} + s.wait ELSE lease_until END,
        worker = CASE WHEN s.next <> 'running' THEN worker END,
        rank = CASE WHEN s.front = 1 THEN {FRONT} ELSE -priority END,
        attempts = attempts - s.refund,
        transient_failures = coalesce(s.failures, transient_failures),
        deferrals = coalesce(s.deferred, deferrals),
        awaited = nullif(s.waiters, 'all'),
        error = coalesce(s.why, error),
        traceback = CASE WHEN s.why IS NULL THEN traceback ELSE s.trace END
    FROM {{each others(job TEXT, claim BIGINT, next TEXT, value TEXT, why TEXT, trace TEXT,
        wait BIGINT, refund BIGINT, front BIGINT, failures BIGINT, deferred BIGINT,
        waiters TEXT)}} AS s
    WHERE id = s.job AND id {{unlocked free}} AND fence = s.claim AND {IS_RUNNING}
    AND (s.next <> 'running' OR worker IS NOT NULL)
    RETURNING id, fence, state"""

_SET_PROGRESS = f"""{free_jobs("reports")} UPDATE {{jobs}} SET progress = r.value
    FROM {{each reports(job TEXT, claim BIGINT, value TEXT)}} AS r
    WHERE id = r.job AND id {{unlocked free}} AND fence = r.claim AND {IS_RUNNING}"""

_HELD = """{each held(job TEXT, claim BIGINT, lease BIGINT)} AS h
    JOIN {jobs} ON id = h.job AND id {among held} AND fence = h.claim"""
_COMPLETED_BY = f"SELECT id, fence, state FROM {_HELD} WHERE worker = :worker"
_RENEW = f"""WITH mine AS MATERIALIZED (
        SELECT id AS job, h.lease FROM {_HELD} WHERE {IS_RUNNING} {{skip_locked}})
    UPDATE {{jobs}} SET lease_until = {{greatest}}(lease_until, {{now}} + mine.lease) FROM mine
    WHERE id = mine.job AND id {{among held}} RETURNING id, fence"""
_STILL_HELD = f"SELECT id, fence, cancelling FROM {_HELD} WHERE {IS_RUNNING}"
_HELD_BY = """SELECT id, fence, queue FROM {jobs}
    WHERE state = 'running' AND queue >= :first AND queue <= :last AND worker = :worker"""


def register(queues: Sequence[str]) -> Operation[QueueRange]:
    """Adds the rows of `queues`, which must exist before their jobs are claimed."""
    values = {"queues": [(queue,) for queue in queues]}
    statements = [(sql, values) for sql in (_REGISTER, _ADD_DEFAULT_TURNS, _QUEUE_RANGE)]
    return Operation(statements, lambda rows: QueueRange(*rows[-1][0]))


def probe() -> Operation[Rows]:
    """Runs a trivial query, to find out whether the database answers."""
    return query("SELECT 1", {}, list)


def find_waiting(
    queue_range: QueueRange, max_count: int, count_running: bool
) -> Operation[WaitingJobs]:
    """Finds the jobs that wait in `queue_range`, counting up to `max_count` for each task."""

    def read(rows: Rows) -> WaitingJobs:
        return WaitingJobs(
            [TaskBacklog(*row) for row in rows if row[1] is not None],
            [row[0] for row in rows if row[1] is None],
        )

    values = {**queue_range._asdict(), "most": max_count, "running": int(count_running)}
    return query(_WAITING, values, read)


def promote(queue: str) -> Operation[Rows]:
    """Makes delayed jobs ready if they are due."""
    return Operation([(_PROMOTE, {"queue": queue})], last_rows)


def claim_limit(limited: bool, runs: bool) -> str:
    """Return the SQL for how many jobs may be claimed, in a queue with or without `max_running`."""
    running = f"({_RUNNING} + {held_slots.count_sql()})" if runs else _RUNNING
    limit = f"{{greatest}}(0, {{least}}(:wanted, :most - {running}))" if limited else ":wanted"
    return f"CASE WHEN {_UNPAUSED} THEN {limit} ELSE 0 END"


def claim_chosen(runs: bool, more_columns: str = "") -> str:
    """Return the end of a statement that claims the jobs of its table `chosen`."""
    return f"""UPDATE {{jobs}} SET state = 'running', fence = fence + 1, attempts = attempts + 1,
            worker = :worker, lease_until = {{now}} + :lease{more_columns}
        WHERE id {{in chosen}} RETURNING rank, run_at, id, fence, attempts, task, partition_key,
            {_FIRST_PAGE if runs else _DETAILS}"""


@cache
def _claim_sql(tasks: int, limited: bool, runs: bool) -> str:
    """Return the statement that claims jobs, for a worker with this many `tasks`."""
    # The first jobs of each task, so that jobs of other tasks cost nothing, however many wait.
    heads = " UNION ALL ".join(
        f"""SELECT id, rank, run_at FROM (SELECT id, rank, run_at FROM {{jobs}}
            WHERE queue = :queue AND task = :task{n} AND partition_key = '' AND state = 'ready'
            AND (expires_at IS NULL OR expires_at > {{now}})
            ORDER BY rank, run_at LIMIT :wanted {{skip_locked}}) AS head{n}"""
        for n in range(tasks)
    )
    return f"""WITH chosen AS MATERIALIZED (
            SELECT id FROM ({heads}) AS heads
            ORDER BY rank, run_at LIMIT {claim_limit(limited, runs)})
        {claim_chosen(runs)}"""


def claim(subscription: Subscription, wanted: int, inline: int) -> Operation[list[Claim]]:
    """Claims up to `wanted` jobs that have no partition, and returns them in order.

    Arguments of more than `inline` bytes are left for `read_payloads`, so that a claim stays small
    however large its jobs are.
    """
    tasks, limited = subscription.tasks, subscription.max_running is not None
    values = claim_values(subscription, wanted, inline)
    values.update({f"task{n}": task for n, task in enumerate(tasks)})
    statements = [(LOCK_QUEUE, values)] * limited
    statements.append((_claim_sql(len(tasks), limited, subscription.has_runs), values))
    return Operation(statements, claim_reader(subscription))


def claim_values(subscription: Subscription, wanted: int, inline: int) -> dict[str, Any]:
    """Return the parameters of `claim_limit` and `claim_chosen`."""
    return {
        "queue": subscription.queue,
        "worker": subscription.worker,
        "lease": subscription.lease,
        "most": subscription.max_running,
        "wanted": wanted,
        "inline": inline,
    }


def claim_reader(subscription: Subscription) -> Callable[[list[Rows]], list[Claim]]:
    """Return the function that reads the rows of `claim_chosen`. The lease counts from now."""
    read = _claimed_runs if subscription.has_runs else _claimed_jobs
    return partial(read, SYSTEM_CLOCK.now() + subscription.lease)


def _claimed_jobs(until: int, results: list[Rows]) -> list[Claim]:
    claimed = []
    for row in _ordered(results):
        rank, _, job, fence, attempt, task, partition, key, metadata = row[:9]
        failures, deferrals, payload, size, debounce_key, tick, retry_window = row[9:]
        each = Claim(job, fence, attempt, task, key, metadata, payload, rank == FRONT, until)
        each.transient_failures, each.deferrals, each.size = failures, deferrals, size or 0
        each.partition, each.scheduled_for, each.retry_window = partition, tick, retry_window
        if debounce_key is not None:
            each.key, each.is_debounced = debounce_key, True
        claimed.append(each)
    return claimed


def _claimed_runs(until: int, results: list[Rows]) -> list[Claim]:
    claimed = []
    for rank, _, job, fence, attempt, task, partition, page, at, now in _ordered(results):
        each = Claim(job, fence, attempt, task, None, None, page, rank == FRONT, until)
        each.times, each.partition = (at, now), partition
        claimed.append(each)
    return claimed


def _ordered(results: list[Rows]) -> Rows:
    return sorted(results[-1], key=itemgetter(0, 1))


def read_payloads(jobs: Sequence[str]) -> Operation[dict[str, str | None]]:
    """Reads the arguments of `jobs`. They are `None` for a job that no longer exists."""
    return query(_PAYLOADS, {"wanted": [(job,) for job in jobs]}, dict)


def complete(results: Sequence[JobResult]) -> Operation[States]:
    """Ends claims. Returns the new state of each job whose claim was still current.

    A job that is locked is left as it is.
    """
    succeeded = [(s.id, s.fence, s.result) for s in results if s.state == "succeeded"]
    others = [each for each in results if each.state != "succeeded"]
    statements: list[Statement] = []
    if succeeded:
        statements.append((_SUCCEED, {"succeeded": succeeded}))
    if others:
        statements.append((_COMPLETE, {"others": others}))
    return Operation(statements, _states)


def hand_back(results: Sequence[JobResult]) -> Operation[list[JobResult]]:
    """Ends claims whose jobs have not started. Returns the results whose jobs are locked."""
    check = find_locked(each.id for each in results)

    def result(rows: list[Rows]) -> list[JobResult]:
        locked = check.result(rows)
        return [each for each in results if each.id in locked]

    return Operation([*check.statements, *complete(results).statements], result)


def release_debounced(queue: str, ended: Sequence[tuple[str, str | None]]) -> Operation[Rows]:
    """Makes due the debounced jobs that waited for the jobs in `ended`: pairs of task and key."""
    return Operation([(_RELEASE_DEBOUNCED, {"queue": queue, "ended": ended})], last_rows)


def set_progress(reports: Sequence[tuple[str, int, str]]) -> Operation[set[str]]:
    """Stores the progress of running jobs. Returns the jobs that it could not, for a lock.

    A report has the id, the fence and the JSON.
    """
    check = find_locked(job for job, _, _ in reports)
    return Operation([*check.statements, (_SET_PROGRESS, {"reports": reports})], check.result)


def completed_earlier(results: Sequence[JobResult], worker: str) -> Operation[States]:
    """Of rejected results, find those that an earlier commit stored, whose reply was lost.

    A job that is still `running` was locked, and its result must be sent again.
    """
    values = {"worker": worker, "held": [(each.id, each.fence, 0) for each in results]}
    return Operation([(_COMPLETED_BY, values)], _states, writes=False)


def _states(results: list[Rows]) -> States:
    return {row[:2]: row[2] for rows in results for row in rows}


def held_by(worker: str, queue_range: QueueRange) -> Operation[Rows]:
    """Reads the id, fence and queue of each job that the store counts as `worker`'s."""
    return query(_HELD_BY, {"worker": worker, **queue_range._asdict()}, list)


def renew(store: SqlStore, leases: dict[Claim, int], timeout: int = WORKER_TIMEOUT) -> Renewal:
    """Extends each claim by its lease. Only a locked job costs a second round trip."""
    sent_at = SYSTEM_CLOCK.now()
    values = {"held": [(each.id, each.fence, lease) for each, lease in leases.items()]}
    results = store.batch([(_RENEW, values), (_STILL_HELD, values)], timeout=timeout)
    renewed, locked = set(results[0]), {}
    cancelling = {(job, fence): flag for job, fence, flag in results[1]}
    for each, lease in leases.items():
        if (each.id, each.fence) in renewed:
            each.trusted_until = sent_at + lease
        elif (each.id, each.fence) in cancelling:
            locked[each] = lease
    if locked:
        extend_leases(locked).run(store, timeout)
    return Renewal(
        [each for each in leases if (each.id, each.fence) not in cancelling],
        [each for each in leases if cancelling.get((each.id, each.fence))],
    )
