"""`RunReader`: loads what a worker must know about a run before it decides the run's next step.

That is the run's journal, its *inbox* of unread messages and, for an item, its *scope*: the values
of its parent that it can read. Each workflow's `Scheduler` has one reader.

The cost of a fan-out must be linear in its items, although its run is claimed again and again, and
each item needs that run's input. So a worker keeps the states of some parked parents, and reads
only what was added since. It also keeps the scopes of some fan-outs.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from seawall.work.jobs.claims import Claim
from seawall.work.storage import messages, runs
from seawall.work.storage.messages import StoredMessage
from seawall.work.storage.operations import MAX_JOBS, Batch
from seawall.work.storage.runs import CHECKPOINT, JournalPage
from seawall.work.workflow import checkpoints, journal
from seawall.work.workflow.context import Scope
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import ITEMS, JournalEntry
from seawall.work.workflow.journal import StoredRun
from seawall.work.workflow.plan import Plan
from seawall.work.workflow.state import RunState
from seawall.work.workflow.step_executor import RunAgents

K = TypeVar("K")
V = TypeVar("V")

#: The parents, and the scopes, that a worker keeps for each workflow.
MAX_CACHED = 32
# A shorter journal is quick to read again, and must not push a long one out.
_MIN_CACHED_LENGTH = 64

#: A fan-out: the job and the nonce of its run, and its step.
_FanOut: TypeAlias = tuple[str, str, str]


class _Page(NamedTuple):
    """The entries of one commit, and the number of entries before them."""

    base: int
    entries: list[JournalEntry]


class _Parked(NamedTuple):
    """The state in which this worker parked a run, and the last page that it wrote.

    If that page is no longer in the journal, the run was deleted and its id used again.
    """

    state: RunState
    page: _Page


@dataclass(slots=True, eq=False)
class ClaimedRun:
    """A claimed run. `state` is `None` while the journal has to be read, or is being written."""

    claim: Claim
    agents: RunAgents
    state: RunState | None = None
    #: The messages that it has not taken, or `None` while they have to be read.
    inbox: list[StoredMessage] | None = None
    wake_at: int | None = None
    #: The last decision, while it is not known whether the store accepted it.
    unconfirmed: Decision | None = None
    #: What has been read, while there is more, and the state that it follows, if any.
    reading: StoredRun | None = None
    parked: _Parked | None = None
    #: Whether the journal has been read once under this claim.
    read_before: bool = False
    #: Of a parent: the last page that this worker wrote.
    last_page: _Page | None = None
    #: On the system clock, the end of the lease that the last decision's commit gave it, if any.
    renewed_until: int = 0
    #: On the system clock, when the store last accepted a decision.
    applied_at: int = 0


class RunReader:
    """Fills in the `state`, the `inbox` and the scope of claimed runs, on the poller's thread.

    It calls `release(run, error)` for a run that this worker has lost, or cannot read, and
    `on_time(now)` with the store's time.
    """

    def __init__(
        self,
        plan: Plan,
        release: Callable[[ClaimedRun, Exception | None], None],
        on_time: Callable[[int], None],
    ) -> None:
        self._plan, self._release, self._on_time = plan, release, on_time
        self._parked: OrderedDict[str, _Parked] = OrderedDict()
        self._scopes: OrderedDict[_FanOut, Scope] = OrderedDict()
        self._reading_scopes: dict[_FanOut, StoredRun] = {}

    def take(self, run: ClaimedRun) -> None:
        """Begin with a newly claimed run. A run that has not begun came with its whole journal."""
        claim = run.claim
        if claim.payload is not None:
            page = JournalPage(claim.id, 0, *claim.times, claim.fence, claim.payload)
            # It rarely has a message yet. If it has, the store rejects the first decision.
            claim.payload, run.inbox = None, []
            self._add_pages(run, StoredRun(claim=claim.fence), [page])
        elif self._parked:
            run.parked = self._parked.pop(claim.id, None)

    def is_ready(self, run: ClaimedRun) -> bool:
        """Whether everything that a decision needs has been read."""
        if run.state is None or run.inbox is None:
            return False
        return run.agents.scope is not None or not run.state.is_item

    def add_reads(self, batch: Batch, pending: Iterable[ClaimedRun]) -> None:
        """Add the reads of what the runs in `pending` lack."""
        if not (lacking := [run for run in pending if not self.is_ready(run)][:MAX_JOBS]):
            return
        batch.may_be_large = True
        if unread := [run for run in lacking if run.state is None]:
            wanted = [(run.claim.id, self._start_reading(run).next_base) for run in unread]
            batch.merge(runs.read, wanted, partial(self._read_journals, unread), batch.max_bytes)
        # After the journals. Otherwise a message could be read that is in the journal by then.
        if no_inbox := [run for run in lacking if run.inbox is None]:
            read = messages.read([run.claim.id for run in no_inbox], batch.max_bytes)
            batch.add(read, partial(self._read_messages, no_inbox))
        self._add_scope_reads(batch, lacking)

    def accepted(self, run: ClaimedRun, decision: Decision) -> None:
        """Update the caches, after the database has accepted `decision` for a run with children."""
        state = decision.state
        if decision.entries:
            run.last_page = _Page(decision.base, decision.entries)
        for entry in decision.entries:
            if _lists_items(entry) and self._plan.child_specs[entry.name or ""].workflow is None:
                self._keep_scope((run.claim.id, state.start["nonce"], entry.name or ""), state)
        is_long = state.length >= _MIN_CACHED_LENGTH or any(
            len(each.inputs) >= _MIN_CACHED_LENGTH for each in state.children.values()
        )
        if is_long and run.last_page and not (state.running or state.ended):
            _put(self._parked, run.claim.id, _Parked(state, run.last_page))

    def _start_reading(self, run: ClaimedRun) -> StoredRun:
        run.inbox = None
        if run.reading is None:
            # A checkpoint could hide whether the last decision was accepted.
            base = run.parked.page.base if run.parked else 0 if run.unconfirmed else CHECKPOINT
            run.reading = StoredRun(base)
        return run.reading

    def _read_journals(self, unread: list[ClaimedRun], pages: list[JournalPage]) -> None:
        if pages:
            self._on_time(pages[0].now)
        by_job = journal.by_job(pages)
        for run in unread:
            if run.reading is not None:
                self._add_pages(run, run.reading, by_job.get(run.claim.id, []))

    def _read_messages(self, wanted: list[ClaimedRun], found: list[StoredMessage]) -> None:
        by_job: dict[str, list[StoredMessage]] = {}
        for message in found:
            by_job.setdefault(message.job, []).append(message)
        for run in wanted:
            inbox = by_job.get(run.claim.id, [])
            # With no room for its first message, it is read again in the next round.
            run.inbox = None if inbox and inbox[0].data is None else inbox

    def _add_pages(self, run: ClaimedRun, stored: StoredRun, pages: list[JournalPage]) -> None:
        """Add `pages` to what has been read. If that is complete, compute the run's state."""
        try:
            stored.extend(pages)
            if not stored.complete:
                return
            sent, parked, entries = run.unconfirmed, run.parked, stored.entries
            run.reading = run.unconfirmed = run.parked = None
            if sent and entries[sent.base : sent.base + len(sent.entries)] == sent.entries:
                run.agents.dispatch(sent.state, sent.entries)
            if parked and entries[: len(parked.page.entries)] != parked.page.entries:
                return  # The run was deleted, and another has its id.
            if stored.claim != run.claim.fence:
                self._release(run, None)
                return
            if parked is None:
                run.state = checkpoints.restore(stored.checkpoint, entries)
            else:
                for entry in entries[parked.state.length - parked.page.base :]:
                    parked.state.apply(entry)
                run.state, run.last_page = parked
        except Exception as error:
            self._release(run, error)
            return
        if run.state is None:
            run.reading = StoredRun(0)
            return
        if not run.read_before and entries and entries[-1].event == "recovered":
            run.agents.dispatch(run.state, entries[-1:])
        run.read_before = True
        if run.state.is_item and (fan_out := _fan_out_of(run.state)) in self._scopes:
            self._scopes.move_to_end(fan_out)
            run.agents.scope = self._scopes[fan_out]

    def _add_scope_reads(self, batch: Batch, lacking: list[ClaimedRun]) -> None:
        """Add reads of the parents' journals, for the items in `lacking` that have no scope."""
        items: dict[_FanOut, list[ClaimedRun]] = {}
        for run in lacking:
            if run.state is not None and run.state.is_item and run.agents.scope is None:
                items.setdefault(_fan_out_of(run.state), []).append(run)
        # One fan-out of each parent at a time, because a read has one position for each run.
        chosen = {fan_out[0]: fan_out for fan_out in items}.values()
        self._reading_scopes = {it: self._reading_scopes.get(it) or StoredRun() for it in chosen}
        if chosen:
            wanted = [(it[0], stored.next_base) for it, stored in self._reading_scopes.items()]
            batch.add(runs.read(wanted, batch.max_bytes), partial(self._read_scopes, items))

    def _read_scopes(
        self, items: dict[_FanOut, list[ClaimedRun]], pages: list[JournalPage]
    ) -> None:
        """Give the waiting `items` their scope, once enough of the parent's journal is read."""
        by_job = journal.by_job(pages)
        for fan_out, stored in list(self._reading_scopes.items()):
            try:
                stored.extend(by_job.get(fan_out[0], []))
                scope = self._scope_from(fan_out, stored)
            except Exception as error:
                del self._reading_scopes[fan_out]
                for run in items[fan_out]:
                    self._release(run, error)
                continue
            if scope is not None:
                del self._reading_scopes[fan_out]
                for run in items[fan_out]:
                    run.agents.scope = scope

    def _scope_from(self, fan_out: _FanOut, stored: StoredRun) -> Scope | None:
        """Return the scope, if the parent's journal has been read as far as the list of items."""
        for length, entry in enumerate(stored.entries, 1):
            if _lists_items(entry) and entry.name == fan_out[2]:
                return self._keep_scope(fan_out, RunState.of(stored.entries[:length]))
        if stored.complete:
            raise LookupError("the run that this item belongs to does not exist")
        return None

    def _keep_scope(self, fan_out: _FanOut, parent: RunState) -> Scope:
        scope = Scope(self._plan, parent, fan_out[2])
        _put(self._scopes, fan_out, scope)
        return scope


def _lists_items(entry: JournalEntry) -> bool:
    return entry.subject == ITEMS and entry.event == "succeeded"


def _fan_out_of(item: RunState) -> _FanOut:
    parent = item.start["parent"]
    return journal.job_of(parent["workflow"], parent["id"]), parent["nonce"], parent["step"]


def _put(cache: OrderedDict[K, V], key: K, value: V) -> None:
    cache[key] = value
    if len(cache) > MAX_CACHED:
        cache.popitem(last=False)
