"""Reads and writes the journals of runs, as entries. `storage.runs` says how they are stored."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from seawall.core.durations import MAX_DURATION
from seawall.election.term import Term
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import SqlStore
from seawall.work.jobs.claims import Claim
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.storage import runs
from seawall.work.storage.operations import MAX_BYTES
from seawall.work.storage.runs import CHECKPOINT, Append, JobUpdate, JournalPage, RunRow
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow.decider import Decision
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
        """Add this run's pages from one read. No pages means that the run does not exist."""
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


def job_of(workflow: str, run_id: str) -> str:
    """Return the id of a run's job. A workflow's name has no colon, so these ids are unique."""
    return f"{WORKFLOW_PREFIX}{workflow}:{run_id}"


def run_of(job: str) -> tuple[str, str]:
    """Return the workflow's name and the run's id. This is the reverse of `job_of`."""
    _, workflow, run_id = job.split(":", 2)
    return workflow, run_id


def opening_page(by: str | None, data: dict[str, Any]) -> str:
    """Return the first page of a run, which has its `started` entry."""
    return _encode([(RUN, "started", None, by, data)])


def entries_in(page: str, at: int) -> list[JournalEntry]:
    """Decode a page that was written at the time `at`."""
    return [JournalEntry(at, *entry) for entry in json.loads(page)]


def decode_list(column: str | None) -> list[str]:
    """Decode the column `awaiting` or `trouble`."""
    return json.loads(column) if column else []


def by_job(pages: Iterable[JournalPage]) -> dict[str, list[JournalPage]]:
    """Group `pages` by run, in their order."""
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
        raise not_found(job)
    return found[job]


def not_found(job: str) -> RunNotFound:
    """Return the error for a run that the store does not have."""
    workflow, run_id = run_of(job)
    return RunNotFound(
        f"workflow {workflow!r} has no run {run_id!r}: it was never started, is not committed, "
        "or has passed its retention"
    )


def claimed_write(claim: Claim, decision: Decision, lease: int, *, renew: bool = True) -> Append:
    """Turn a scheduler's decision into an argument for `runs.append_claimed`.

    A run stays claimed while it has a running attempt. Otherwise it is parked, or has ended.
    One that stays claimed gets a new `lease` only with `renew`.
    """
    running, update = bool(decision.state.running), None
    if renew or not running:
        is_awaited = int(decision.retries or running)
        update = JobUpdate(claim.id, *_next_state(decision), is_awaited, lease)
    return to_append(claim.id, decision, claim.fence, decision.checkpoint, update)


def requeue(store: SqlStore, appends: Sequence[Append], term: Term | None) -> set[str]:
    """Write the supervisor's entries, and return the jobs whose claims were revoked.

    A claim is revoked only if it is still expired or overdue.
    """
    fence = None if term is None else (term.name, term.fence)
    queues = {_queue_of(each.summary.job) for each in appends}
    return runs.append_and_requeue(appends, fence).notifying(store, *queues).run(store)


def append_command(
    store: SqlStore, job: str, by: str | None, decide: Callable[[JournalDraft], None]
) -> JournalDraft:
    """Write the entries that `decide` drafts, with no claim on the run.

    If the journal grows in the meantime, `decide` is called again with the new state.
    """
    while True:
        stored = require(store, job)
        draft = JournalDraft(RunState.of(stored.entries), stored.now, by)
        decide(draft)
        if not draft.entries:
            return draft
        wake = draft.state.ended is None
        write = runs.append_from_outside(to_append(job, draft), wake)
        if write.notifying(store, *[_queue_of(job)] * wake).run(store, TIMEOUT):
            return draft


def _queue_of(job: str) -> str:
    return WORKFLOW_PREFIX + run_of(job)[0]


def to_append(
    job: str,
    draft: JournalDraft,
    fence: int = 0,
    checkpoint: str | None = None,
    update: JobUpdate | None = None,
) -> Append:
    """Return the write that stores `draft`, and updates the run's row, under the claim `fence`."""
    state = draft.state
    summary = RunRow(
        job,
        draft.base,
        fence,
        state.length,
        state.status,
        state.latest,
        state.due,
        _encode(awaiting) if (awaiting := state.awaiting) else None,
        _encode(trouble) if (trouble := state.trouble) else None,
    )
    entries = _encode([entry[1:] for entry in draft.entries]) if draft.entries else None
    return Append(summary, entries, checkpoint, update)


def _next_state(decision: Decision) -> tuple[str, int | None]:
    """Return the state of the run's job after `decision`, and when a delayed job is due."""
    state, now = decision.state, decision.now
    if state.running:
        return "running", None
    if state.ended is not None:
        return ("dead" if state.ended is RunStatus.NEEDS_ATTENTION else "succeeded"), None
    if decision.wake_at is not None and decision.wake_at <= now:
        return "ready", None
    return "delayed", now + MAX_DURATION if decision.wake_at is None else decision.wake_at
