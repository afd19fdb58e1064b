"""The tables of queues.

A job is one row from enqueue until its retention ends. Every index but the key is partial, so an
operation's cost does not depend on how many jobs are in other states.

| Column | Meaning |
|---|---|
| `state` | a `JobState`. A worker makes a `delayed` job `ready` once `run_at` has come |
| `rank`, `run_at` | the order of ready jobs. `rank` is minus the priority, or `FRONT` |
| `fence` | rises with each claim; a write that carries an older one changes nothing |
| `attempts` | rises with each claim, and falls again if the job is handed back |
| `worker` | who claimed it last. Null if nobody has, or if that claim lapsed |
| `cancelling` | 1 once a running job has been asked to stop |
| `payload` | JSON: `[args, kwargs]` |
"""

from enum import StrEnum

from seawall.stores.sql import Schema

#: Queues with this prefix hold workflow runs, which have a supervisor and commands of their own.
WORKFLOW_PREFIX = "workflow:"
HIGHEST_PRIORITY = 1_000_000
#: The rank of a job whose worker died or handed it back: ahead of every priority.
FRONT = -HIGHEST_PRIORITY - 1

#: For a row that is found by its id. Written so that no planner prefers the index of running jobs.
IS_RUNNING = "state || '' = 'running'"
HOLDS_KEY = "key IS NOT NULL AND state <> 'cancelled' AND state <> 'expired'"


class JobState(StrEnum):
    """Where a job is. The last four are final, though a dead job can be retried."""

    READY = "ready"
    DELAYED = "delayed"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    DEAD = "dead"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


_FIRST = (
    """CREATE TABLE {jobs} (
        id TEXT PRIMARY KEY,
        queue TEXT NOT NULL,
        task TEXT NOT NULL,
        state TEXT NOT NULL,
        rank BIGINT NOT NULL DEFAULT 0,
        priority BIGINT NOT NULL DEFAULT 0,
        run_at BIGINT NOT NULL,
        enqueued_at BIGINT NOT NULL,
        fence BIGINT NOT NULL DEFAULT 0,
        attempts BIGINT NOT NULL DEFAULT 0,
        cancelling BIGINT NOT NULL DEFAULT 0,
        lease_until BIGINT,
        expires_at BIGINT,
        finished_at BIGINT,
        worker TEXT,
        key TEXT,
        metadata TEXT,
        payload TEXT,
        result TEXT,
        error TEXT,
        traceback TEXT
    ) {without_rowid} {often_vacuumed}""",
    "CREATE INDEX {jobs_ready} ON {jobs} (queue, task, rank, run_at) WHERE state = 'ready'",
    "CREATE INDEX {jobs_delayed} ON {jobs} (queue, run_at) WHERE state = 'delayed'",
    "CREATE INDEX {jobs_running} ON {jobs} (queue) WHERE state = 'running'",
    """CREATE INDEX {jobs_finished} ON {jobs} (queue, state, finished_at)
        WHERE finished_at IS NOT NULL""",
    """CREATE INDEX {jobs_expiring} ON {jobs} (queue, expires_at)
        WHERE expires_at IS NOT NULL AND finished_at IS NULL""",
    "CREATE UNIQUE INDEX {jobs_keys} ON {jobs} (queue, task, key) WHERE " + HOLDS_KEY,
    # Workers lock this row to count running jobs.
    """CREATE TABLE {queues} (
        name TEXT PRIMARY KEY, paused BIGINT NOT NULL DEFAULT 0) {without_rowid}""",
    # Producers lock this one to count unfinished jobs, of which there are at most `held`.
    """CREATE TABLE {queue_depths} (
        name TEXT PRIMARY KEY, held BIGINT NOT NULL, recount_at BIGINT NOT NULL) {without_rowid}""",
    # On PostgreSQL, the jobs of callers' open transactions, which a count cannot see.
    """CREATE TABLE {queue_promises} (
        queue TEXT, xid TEXT, jobs BIGINT NOT NULL, PRIMARY KEY (queue, xid)) {without_rowid}""",
)

SCHEMA = Schema("queue", (_FIRST,))
