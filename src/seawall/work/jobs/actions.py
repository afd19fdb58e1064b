"""Retries, cancels and deletes jobs, and pauses queues.

`Queue`, `Job`, `seawall queues` and the HTTP API all use these functions. They need only the store,
and they block. Each one that changes something writes `by` and `reason` to the audit trail. One
that takes `if_revision` raises `StateChanged` if that revision is out of date.
"""

from collections.abc import Iterable
from typing import Any

from seawall.core.audit import Actor, StateChanged, bulk_action, check_revision, with_last_action
from seawall.core.errors import ConfigError
from seawall.core.settings import Choice
from seawall.stores.audit import audit_trail
from seawall.stores.base import Store
from seawall.stores.joined import run_joined
from seawall.stores.sql import SqlStore, require_durable
from seawall.work.jobs.records import JobRunning, find_job, store_with_jobs
from seawall.work.jobs.schema import JobState
from seawall.work.paging import check_action
from seawall.work.storage import job_actions
from seawall.work.storage.schema import JOBS
from seawall.work.storage.sweeps import SWEEP_SIZE

#: The past participle of each action, for messages.
DONE = {"retry": "retried", "cancel": "cancelled", "delete": "deleted"}


def apply_to_job(
    store: Store,
    action: str,
    queue: str,
    job: str,
    *,
    by: str | None = None,
    reason: str | None = None,
    if_revision: str | None = None,
    only: JobState | None = None,
) -> JobState | None:
    """Retry, cancel or delete a job. Returns its new or last state, or `None` if nothing changed.

    A running job that is cancelled is only asked to stop. Deleting one raises `JobRunning`. A
    delayed job that is retried becomes due. With `only`, the job must be in that state.
    """
    actor, sql = Actor.checked(by, reason), store_with_jobs(store, queue)
    wanted = [(job, check_revision(if_revision))]
    if sql is None or not job.isprintable():
        return None
    if changed := job_actions.apply(sql, action, queue, wanted, actor, only):
        return JobState(changed[job])
    if if_revision is None and action != "delete":
        return None
    record = find_job(store, job)
    record = record if record is not None and record.queue == queue else None
    title = f"job {job} of queue {queue!r}"
    if if_revision is not None and (record is None or record.revision != if_revision):
        now = "is gone" if record is None else f"is {record.state} now"
        if record is not None and _stem(if_revision) == _stem(record.revision):
            now = "has new arguments, from a debounce"
        elif record is not None and if_revision.startswith(f"{record.state}-"):
            now = f"has run again, and {now}"
        latest = audit_trail(store, kind="job", name=queue, id=job, limit=1)
        verb = DONE[action] if latest and latest[0].action == action else "changed"
        raise StateChanged(with_last_action(f"Already {verb}: {title} {now}", latest))
    if action == "delete" and record is not None:
        raise JobRunning(f"{title} is running. Cancel it, and delete it when it has ended")
    return None


def apply_to_jobs(
    store: Store,
    action: str,
    jobs: Iterable[tuple[str, str | None]],
    *,
    by: str | None = None,
    reason: str | None = None,
    conn: Any = None,
) -> list[str]:
    """Retry, cancel or delete many jobs, each given by id and revision. Returns those it changed.

    They share one audit entry. A job that has another revision is left alone. `None` matches any.
    """
    check_action(action, DONE)
    wanted = sorted({job: check_revision(seen) for job, seen in jobs if job.isprintable()}.items())

    def apply(joined: SqlStore) -> list[str]:
        changed: list[str] = []
        with bulk_action():
            actor, sql = Actor.checked(by, reason), store_with_jobs(joined)
            for start in range(0, len(wanted), SWEEP_SIZE):
                if sql is not None:
                    batch = wanted[start : start + SWEEP_SIZE]
                    changed += job_actions.apply(sql, action, None, batch, actor)
        return changed

    return run_joined(require_durable(store, "a queue"), apply, conn=conn)


def retry_dead(
    store: Store, queue: str, *, by: str | None = None, reason: str | None = None
) -> int:
    """Run all dead jobs again with new attempts. Returns how many."""
    return _apply_to_state(store, "retry", queue, JobState.DEAD, by, reason)


def purge(
    store: Store,
    queue: str,
    state: JobState | str,
    *,
    by: str | None = None,
    reason: str | None = None,
) -> int:
    """Delete the jobs that are in `state` now, which may not be `running`. Returns how many."""
    checked: JobState = Choice(*JobState).check("state", state)
    if checked is JobState.RUNNING:
        raise ConfigError("running jobs cannot be purged; cancel them")
    return _apply_to_state(store, "delete", queue, checked, by, reason)


def set_paused(
    store: Store,
    queue: str,
    paused: bool,
    *,
    by: str | None = None,
    reason: str | None = None,
    if_revision: str | None = None,
) -> bool:
    """Stop or resume the starting of jobs. Returns false if the queue was in that state already."""
    actor, revision = Actor.checked(by, reason), check_revision(if_revision)
    store_with_jobs(store, queue)
    sql = require_durable(store, "a queue")
    sql.ensure(JOBS)
    changed, was_paused, found = job_actions.set_paused(sql, queue, paused, revision, actor)
    if not changed and revision not in (None, found):
        state = "paused" if was_paused else "resumed"
        message = f"Already {state}: queue {queue!r} has changed since you saw it"
        latest = audit_trail(store, kind="queue", name=queue, limit=1)
        raise StateChanged(with_last_action(message, latest))
    return changed


def _stem(revision: str) -> str:
    """Return a job's revision without its count of replacements."""
    return revision.partition(".")[0]


def _apply_to_state(
    store: Store, action: str, queue: str, state: JobState, by: str | None, reason: str | None
) -> int:
    with bulk_action({"filter": f"state={state}"}):
        actor, sql = Actor.checked(by, reason), store_with_jobs(store, queue)
        return job_actions.apply_to_state(sql, action, queue, state, actor) if sql else 0
