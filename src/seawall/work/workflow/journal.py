"""Reads and writes the journals of runs, as entries. `storage.runs` says how they are stored."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seawall.core.durations import MAX_DURATION
from seawall.election.term import Term
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.storage import runs
from seawall.work.storage.operations import MAX_BYTES
from seawall.work.storage.runs import CHECKPOINT, Append, JobUpdate, JournalPage, RunRow
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow.entries import RUN, JournalEntry, RunStatus
from seawall.work.workflow.errors import RunNotFound
from seawall.work.workflow.state import JournalDraft, RunState

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class StoredRun:
    """What has been read of a run, as it was at the store's time `now`.

    `entries` follow `checkpoint`, or start at the beginning. `claim` is the fence that holds the
    run, if any. Until it is `complete`, the next read starts at `next_base`.
    """

    next_base: int = 0
    now: int = 0
    claim: int | None = None
    checkpoint: str | None = None
    entries: list[JournalEntry] = field(default_factory=list)
    complete: bool = False

    def extend(self, pages: Iterable[JournalPage]) -> None:
        """Takes in this run's pages from one read. With none, the run does not exist."""
        self.claim, self.complete = None, True
        for page in pages:
            self.now, self.claim = page.now, page.claim
            if page.text is None:
                self.complete = False
                return
            if page.base == CHECKPOINT:
                self.checkpoint, self.next_base = page.text, page.at
            else:
                entries = entries_in(page.text, page.at)
                self.entries += entries
                self.next_base = page.base + len(entries)


class Change(NamedTuple):
    """Entries for the run `job`. A scheduler also says when the run needs its next turn."""

    job: str
    draft: JournalDraft
    claim: int = 0
    wake_at: int | None = None
    retries: bool = False
    checkpoint: str | None = None


def job_of(workflow: str, run_id: str) -> str:
    """A workflow's name holds no colon, so no two runs share a job."""
    return f"{WORKFLOW_PREFIX}{workflow}:{run_id}"


def run_of(job: str) -> tuple[str, str]:
    """The workflow and the run's id."""
    _, workflow, run_id = job.split(":", 2)
    return workflow, run_id


def opening_page(by: str | None, data: dict[str, Any]) -> str:
    """The first page of a run."""
    return _encode([(RUN, "started", None, by, data)])


def entries_in(page: str, at: int) -> list[JournalEntry]:
    return [JournalEntry(at, *entry) for entry in json.loads(page)]


def listed(column: str | None) -> list[str]:
    """The value of `awaiting` or `trouble`."""
    return json.loads(column) if column else []


def by_job(pages: Iterable[JournalPage]) -> dict[str, list[JournalPage]]:
    grouped: dict[str, list[JournalPage]] = {}
    for page in pages:
        grouped.setdefault(page.job, []).append(page)
    return grouped


def load(store: SqlStore, wanted: Iterable[str], base: int = 0) -> dict[str, StoredRun]:
    """Reads those of these runs that exist, from `base` on, in round trips of bounded size."""
    found = {job: StoredRun(base) for job in wanted}
    while unread := [(job, each.next_base) for job, each in found.items() if not each.complete]:
        pages = by_job(runs.read(unread, MAX_BYTES).run(store, TIMEOUT))
        for job, _ in unread:
            if job in pages:
                found[job].extend(pages[job])
            else:
                del found[job]
    return found


def require(store: SqlStore, job: str) -> StoredRun:
    """Reads the whole of a run, or raises `RunNotFound`."""
    found = load(store, [job]) if is_used(store, RUNS, TIMEOUT) else {}
    if job not in found:
        raise missing(job)
    return found[job]


def missing(job: str) -> RunNotFound:
    workflow, run_id = run_of(job)
    return RunNotFound(
        f"workflow {workflow!r} has no run {run_id!r}: it was never started, is not committed, "
        "or has passed its retention"
    )


def claimed_write(change: Change, lease: int, *, renew: bool = True) -> Append:
    """A scheduler's change, for `runs.append_claimed`.

    A run stays claimed while it has a running attempt. Otherwise it is parked, or has ended.
    One that stays claimed gets a new `lease` only with `renew`.
    """
    if change.draft.progress.running and not renew:
        return _append(change)
    retries = int(change.retries or bool(change.draft.progress.running))
    return _append(change, JobUpdate(change.job, *_next_state(change), retries, lease))


def requeue(store: SqlStore, changes: Sequence[Change], term: Term | None) -> set[str]:
    """The supervisor's write, which revokes claims that are still lapsed or overdue."""
    fence = None if term is None else (term.name, term.fence)
    write = runs.append_and_requeue([_append(change) for change in changes], fence)
    return write.announcing(store, *{_queue_of(change.job) for change in changes}).run(store)


def revise(
    store: SqlStore, job: str, by: str | None, decide: Callable[[JournalDraft], None]
) -> JournalDraft:
    """Writes what `decide` drafts, from outside. If the run moves meanwhile, it decides again."""
    while True:
        stored = require(store, job)
        draft = JournalDraft(RunState.of(stored.entries), stored.now, by)
        decide(draft)
        if not draft.entries:
            return draft
        wake = draft.progress.ended is None
        write = runs.append_from_outside(_append(Change(job, draft)), wake)
        if write.announcing(store, *[_queue_of(job)] * wake).run(store, TIMEOUT):
            return draft


def _queue_of(job: str) -> str:
    return WORKFLOW_PREFIX + run_of(job)[0]


def _append(change: Change, move: JobUpdate | None = None) -> Append:
    draft, progress = change.draft, change.draft.progress
    summary = RunRow(
        change.job,
        draft.base,
        change.claim,
        progress.length,
        progress.status,
        progress.latest,
        progress.due,
        _encode(awaiting) if (awaiting := progress.awaiting) else None,
        _encode(trouble) if (trouble := progress.trouble) else None,
    )
    entries = _encode([entry[1:] for entry in draft.entries]) if draft.entries else None
    return Append(summary, entries, change.checkpoint, move)


def _next_state(change: Change) -> tuple[str, int | None]:
    progress, now = change.draft.progress, change.draft.now
    if progress.running:
        return "running", None
    if progress.ended is not None:
        return ("dead" if progress.ended is RunStatus.NEEDS_ATTENTION else "succeeded"), None
    if change.wake_at is not None and change.wake_at <= now:
        return "ready", None
    return "delayed", now + MAX_DURATION if change.wake_at is None else change.wake_at
