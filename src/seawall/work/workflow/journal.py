"""Reads and writes the journals of workflow runs. `storage/runs.py` has the SQL.

A run's *journal* is the append-only list of *entries* that record what has happened to it. It is
stored in *pages*, one for each commit. A page's `base` is the number of entries before it. A
`JournalDraft` is new entries that are not stored yet. This module is used by `Run`, by a worker's
`Scheduler`, which decides a run's next steps, and by the *supervisor*, which recovers the runs of
workers that have died or hang.

Each run has one job in a queue, and a worker claims that job to work on the run. See `messages.py`
for *signal*, *report* and *command*.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from seawall.core.audit import NewEntry
from seawall.core.durations import MAX_DURATION
from seawall.election.term import Term
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import SqlStore
from seawall.work.jobs.claims import Claim
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.poll import pauses
from seawall.work.storage import messages, runs
from seawall.work.storage.messages import NewMessage, StoredMessage
from seawall.work.storage.operations import MAX_BYTES, Operation
from seawall.work.storage.runs import CHECKPOINT, Append, JobUpdate, JournalPage, NewRun, RunRow
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow.children import ChildStatus
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import RUN, SIGNAL, JournalEntry, RunStatus
from seawall.work.workflow.errors import RunNotFound
from seawall.work.workflow.messages import REPORT, Message, receive
from seawall.work.workflow.outbox import NewChild, Outbox
from seawall.work.workflow.state import JournalDraft, RunState

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class StoredRun:
    """What has been read of a run, as it was at the store's time `now`.

    `checkpoint` is a saved state of the run. `entries` follow it, or start at the beginning.
    `claim` is the fencing token of the worker that holds the run, if any. A long journal takes
    several reads: until `complete` is true, the next one starts at `next_base`.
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


def opening_page(by: str | None, data: Mapping[str, Any]) -> str:
    """Return the first page of a run, which has its `started` entry."""
    return _encode([(RUN, "started", None, by, data)])


def entries_in(page: str, at: int) -> list[JournalEntry]:
    """Decode a page that was written at the time `at`."""
    return [JournalEntry(at, *entry) for entry in json.loads(page)]


def decode_list(column: str | None) -> list[str]:
    """Decode the column that stores `RunState.awaiting` or `.trouble`: a JSON list, or null."""
    return json.loads(column) if column else []


def by_job(pages: Iterable[JournalPage]) -> dict[str, list[JournalPage]]:
    """Group `pages` by run, in their order."""
    grouped: dict[str, list[JournalPage]] = {}
    for page in pages:
        grouped.setdefault(page.job, []).append(page)
    return grouped


def load(store: SqlStore, wanted: Iterable[str], base: int = 0) -> dict[str, StoredRun]:
    """Read those of these runs that exist, from `base` on, in round trips of bounded size."""
    return load_with(lambda read: read.run(store, TIMEOUT), wanted, base)


def load_with(
    run: Callable[[Operation[list[JournalPage]]], list[JournalPage]],
    wanted: Iterable[str],
    base: int = 0,
) -> dict[str, StoredRun]:
    """Like `load`, with a function that runs each read."""
    found = {job: StoredRun(base) for job in wanted}
    while unread := [(job, each.next_base) for job, each in found.items() if not each.complete]:
        pages = by_job(run(runs.read(unread, MAX_BYTES)))
        for job, _ in unread:
            if job in pages:
                found[job].extend(pages[job])
            else:
                del found[job]
    return found


def require(store: SqlStore, job: str) -> StoredRun:
    """Read the whole of a run, or raise `RunNotFound`."""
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

    A run stays claimed while it has a running attempt. Otherwise the worker releases it, to
    wait in the queue or because it has ended. One that stays claimed gets a new `lease` only with
    `renew`.
    """
    running, update = bool(decision.state.running), None
    if renew or not running:
        is_awaited = int(decision.retries or running)
        update = JobUpdate(claim.id, *_next_state(decision), is_awaited, lease)
    return to_append(claim.id, decision, claim.fence, decision.checkpoint, update)


def messages_in(inbox: Sequence[StoredMessage]) -> list[Message]:
    """Decode a run's messages, up to the first whose data did not fit in this read."""
    found = []
    for each in inbox:
        if each.data is None:
            break
        found.append(Message(each.kind, each.name, json.loads(each.data), each.sender, each.key))
    return found


def with_messages(append: Append, inbox: Sequence[StoredMessage], outbox: Outbox) -> Append:
    """Return `append` for a run that has taken `messages_in(inbox)`, and sends `outbox`.

    The store rejects it if a signal or a command has come since `inbox` was read. So no wait times
    out after its signal was accepted, and no child begins after it was cancelled.
    """
    return append._replace(
        seen=sum(each.kind != REPORT for each in inbox),
        taken=[each.position for each in takewhile(lambda each: each.data is not None, inbox)],
        messages=[_new_message(*each) for each in outbox.messages],
        children=[_new_run(each) for each in outbox.children],
    )


def _new_message(workflow: str, run_id: str, message: Message) -> NewMessage:
    # A report of success is not urgent, so that a parent takes many of them at once.
    urgent = message.kind != REPORT or message.data["status"] != ChildStatus.COMPLETED
    job, data = job_of(workflow, run_id), _encode(message.data)
    return NewMessage(job, message.kind, message.name, message.sender, data, urgent)


def _new_run(child: NewChild) -> NewRun:
    parent = child.start["parent"]
    return NewRun(
        job_of(child.workflow, child.id),
        child.workflow + runs.ITEMS_SUFFIX * parent["item"],
        WORKFLOW_PREFIX + child.workflow,
        child.task,
        opening_page(None, child.start),
        job_of(parent["workflow"], parent["id"]),
        parent["step"],
        parent["index"],
    )


def receive_messages(store: SqlStore, job: str) -> None:
    """Write the signals of a run that has ended, or is being undone, to its journal.

    No step can take such a signal, so its sender calls this to record that it came.
    """
    while True:
        stored = require(store, job)
        draft = JournalDraft(RunState.of(stored.entries), stored.now, None)
        inbox = messages.read([job], MAX_BYTES).run(store, TIMEOUT)
        # Reports and commands need a decision, so they are left for a worker.
        signals = [each for each in inbox if each.kind == SIGNAL]
        if not (taken := messages_in(signals)):
            return
        for message in taken:
            receive(draft, message)
        positions = [each.position for each in signals[: len(taken)]]
        write = runs.append_from_outside(to_append(job, draft)._replace(taken=positions), False)
        if write.run(store, TIMEOUT) and len(taken) == len(signals):
            return


def requeue(store: SqlStore, appends: Sequence[Append], term: Term | None) -> set[str]:
    """Write the supervisor's entries, and return the jobs whose claims were revoked.

    A claim is revoked only if its lease is still expired, or an attempt is still past its timeout.
    """
    fence = None if term is None else (term.name, term.fence)
    queues = {queue_of(each.summary.job) for each in appends}
    return runs.append_and_requeue(appends, fence).notifying(store, *queues).run(store).accepted


def append_command(
    store: SqlStore, job: str, by: str | None, decide: Callable[[JournalDraft], None]
) -> JournalDraft:
    """Write the entries that `decide` drafts, with no claim on the run.

    If the journal grows in the meantime, `decide` is called again with the new state. This is for
    a worker, so it does not use up a connection while the run is locked.
    """
    waits = pauses(MAX_DURATION)
    for stored, state in latest_states(store, job):
        decide(draft := JournalDraft(state, stored.now, by))
        if not draft.entries or append_draft(store, job, draft, may_wait=False):
            break
        next(waits).block()
    return draft


def append_draft(
    store: SqlStore,
    job: str,
    draft: JournalDraft,
    entry: NewEntry | None = None,
    *,
    may_wait: bool = True,
) -> bool:
    """Write `draft` and its audit `entry` with no claim. Returns false if it was rejected."""
    return draft_write(store, job, draft, entry, may_wait=may_wait).run(store, TIMEOUT)


def draft_write(
    store: SqlStore, job: str, draft: JournalDraft, entry: NewEntry | None, *, may_wait: bool = True
) -> Operation[bool]:
    """Return the operation that `append_draft` runs."""
    wake = draft.state.ended is None
    write = runs.append_from_outside(to_append(job, draft), wake, entry, may_wait=may_wait)
    return write.notifying(store, *[queue_of(job)] * wake)


def latest_states(store: SqlStore, job: str) -> Iterator[tuple[StoredRun, RunState]]:
    """Yield a run and its state, and read them again before each further item.

    A writer loops over this until its write is accepted.
    """
    stored = require(store, job)
    yield stored, RunState.of(stored.entries)
    while True:
        state = RunState.of(stored.entries)
        # Keep the time from this read to the caller's write short: build the state first, and read
        # only new entries. Otherwise the worker of a busy run would always write in between.
        if (newer := _read_on(store, job, stored)) is None:
            stored = require(store, job)
            state, newer = RunState(), stored.entries
        for entry in newer:
            state.apply(entry)
        yield stored, state


def _read_on(store: SqlStore, job: str, stored: StoredRun) -> list[JournalEntry] | None:
    """Add the entries that follow those of `stored`, and return them.

    Returns `None` if there are none, or if they do not start where `stored` ends.
    """
    newer = load(store, [job], stored.next_base).get(job)
    if newer is None or newer.next_base != stored.next_base + len(newer.entries):
        return None
    stored.entries += newer.entries
    stored.next_base, stored.now = newer.next_base, newer.now
    return newer.entries


def queue_of(job: str) -> str:
    """Return the queue of a run's job."""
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
