"""The scheduler: drives the runs that a worker has claimed.

One thread serves all the runs of a workflow. In each round it reads the journals that it lacks,
gives every run with news a `Turn`, commits all their entries at once, and only then starts agents.
So an intent is on disk before its call, and a result before the next step.

After a write that was refused or not answered, it trusts nothing that it remembers, and reads the
journal again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.work.jobs.claims import Claim, Claimer
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.source import Host, Runner
from seawall.work.workflow import catalog, journal, supervisor
from seawall.work.workflow.announcing import Announcer
from seawall.work.workflow.crew import Crew, RunAgents
from seawall.work.workflow.progress import Progress
from seawall.work.workflow.scheduling import Turn

if TYPE_CHECKING:
    from seawall.work.workflow.definition import Workflow

# How soon a run with a long step hears of a cancellation, or of an approval for another step.
_LISTEN_EVERY = 500 * MILLISECOND
_RETRY_EVERY = 100 * MILLISECOND
_COMPLAIN_EVERY = 30 * SECOND
_ROUND_SIZE = 200


@dataclass(slots=True, eq=False)
class _Held:
    """A claimed run. `progress` is `None` while the journal has to be read."""

    claim: Claim
    agents: RunAgents
    progress: Progress | None = None
    wake_at: int | None = None
    #: The last turn, while it is not known whether the store accepted it.
    unconfirmed: Turn | None = None
    read_before: bool = False


class Scheduler(Runner):
    """Runs one workflow for one worker."""

    def __init__(self, workflow: "Workflow", host: Host) -> None:
        self._workflow, self._host, self._store = workflow, host, workflow.store
        self._plan = workflow._listing.plan
        self.queue, self.tasks = WORKFLOW_PREFIX + workflow.name, (self._plan.task,)
        self.lease = nanos(workflow.settings.lease)
        self._crew, self._announcer = Crew(workflow, host), Announcer(workflow)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._held: dict[Claim, _Held] = {}
        #: The runs that need a turn, in order.
        self._news: dict[_Held, None] = {}
        #: The store's time less the monotonic clock's. It errs toward early.
        self._offset = 0
        self._serve_at = self._quiet_until = 0
        self._draining = self._closing = False
        self._supervisor: supervisor.Supervisor | None = None
        self._withdraw: Callable[[], None] = lambda: None
        self._thread = Thread(target=self._run, name="seawall-scheduler", daemon=True)
        self._thread.start()

    def upkeep(self, claimer: Claimer) -> bool:
        if SYSTEM_CLOCK.now() >= self._serve_at:
            self._workflow._check_plan()
            journal.ensure(self._store)
            self._workflow._listing.serve(self._store)
            self._serve_at = SYSTEM_CLOCK.now() + catalog.SERVE_EVERY
        if self._supervisor is None:
            self._supervisor, self._withdraw = supervisor.stand(self._workflow, self._host.id)
            self._supervisor.await_election()
        if self._supervisor.workflows[0] is self._workflow:
            self._supervisor.stand_in()
        return False

    def exchange(self, claimer: Claimer, wanted: int, expected: bool) -> list[Claim]:
        if self._supervisor is None:
            self.upkeep(claimer)
        return super().exchange(claimer, wanted if self._crew.accepting else 0, expected)

    def spare(self) -> int:
        return self._crew.spare()

    def store_changed(self, error: StoreUnavailable | None) -> None:
        if self._supervisor is not None:
            self._supervisor.hold_off()

    def take(self, claims: list[Claim]) -> None:
        self._inbox.put(partial(self._hold, claims))

    def lost(self, claim: Claim) -> None:
        self._inbox.put(partial(self._doubt, claim))

    def drain(self) -> None:
        self._draining = True

    def close(self) -> None:
        self._inbox.put(self._begin_closing)
        self._thread.join()
        self._crew.await_reports(2)
        self._withdraw()
        self._announcer.close(10)

    # Everything below runs on the scheduler's thread.

    def _run(self) -> None:
        listen_at, size = 0, _ROUND_SIZE
        while not self._closing:
            self._receive(listen_at)
            try:
                if SYSTEM_CLOCK.now() >= listen_at:
                    listen_at = SYSTEM_CLOCK.now() + _LISTEN_EVERY
                    self._listen()
                while self._news:
                    self._round(list(self._news)[:size])
                    size = min(size * 2, _ROUND_SIZE)
                    if not self._closing:
                        break
            except Exception as error:
                self._complain(error)
                # In case the round was too large to be written in time.
                size = max(size // 2, 1)
                if not self._closing:
                    SYSTEM_CLOCK.sleep(_RETRY_EVERY)
        # What could not be handed back is taken back by the supervisor, when its lease lapses.
        while not self._inbox.empty():
            self._inbox.get()()
        for held in list(self._held.values()):
            self._let_go(held)

    def _complain(self, error: Exception) -> None:
        if SYSTEM_CLOCK.now() < self._quiet_until:
            return
        self._quiet_until = SYSTEM_CLOCK.now() + _COMPLAIN_EVERY
        if isinstance(error, StoreUnavailable):
            log.warning("the scheduler of %s keeps trying, but %s", self._workflow._title, error)
        else:
            log.error("the scheduler of %s failed", self._workflow._title, exc_info=error)

    def _receive(self, listen_at: int) -> None:
        """Wait for news, and take in all there is."""
        inbox = self._inbox
        if not self._news and inbox.empty():
            times = [each.wake_at for each in self._held.values() if each.wake_at is not None]
            until = min(listen_at, min(times) - self._offset) if times else listen_at
            try:
                inbox.get(timeout=max(until - SYSTEM_CLOCK.now(), 0) / SECOND)()
            except Empty:
                self._wake_due()
        while not inbox.empty():
            inbox.get()()

    def _wake_due(self) -> None:
        now = self._now()
        for held in self._held.values():
            if held.wake_at is not None and held.wake_at <= now:
                self._news[held] = None

    def _listen(self) -> None:
        """Notice timers that a busy inbox has hidden, and entries that others have written."""
        self._wake_due()
        quiet = [held for held in self._held.values() if held not in self._news]
        lengths = journal.lengths(self._store, {each.claim.id for each in quiet}) if quiet else {}
        for held in quiet:
            if held.progress is None or lengths.get(held.claim.id) != held.progress.length:
                self._doubt(held.claim)

    def _hold(self, claims: list[Claim]) -> None:
        # An earlier claim on the same run must be let go before the two could share a commit.
        jobs = {claim.id for claim in claims}
        for earlier in [each for each in self._held if each.id in jobs]:
            self._doubt(earlier)
        for claim in claims:
            notify = partial(self._inbox.put, partial(self._heard, claim))
            agents = RunAgents(self._crew, journal.run_of(claim.id)[1], notify)
            held = self._held[claim] = _Held(claim, agents)
            self._news[held] = None

    def _doubt(self, claim: Claim) -> None:
        if (held := self._held.get(claim)) is not None:
            held.progress = self._news[held] = None

    def _begin_closing(self) -> None:
        self._closing = True
        self._news.update(dict.fromkeys(self._held.values()))

    def _heard(self, claim: Claim) -> None:
        if (held := self._held.get(claim)) is not None:
            self._news[held] = None

    def _round(self, runs: list[_Held]) -> None:
        if unread := [held for held in runs if held.progress is None]:
            self._read(unread)
        turns = {}
        for held in runs:
            if held.progress is not None:
                with self._apart(held):
                    turns[held] = self._turn(held, held.progress)
        changes = [
            journal.Change(held.claim.id, turn, held.claim.fence, turn.wake_at, turn.retries)
            for held, turn in turns.items()
            if turn.entries or not turn.progress.running
        ]
        accepted = journal.commit(self._store, changes, self.lease) if changes else set()
        released = []
        for held, turn in turns.items():
            if held.claim.id in accepted or (turn.progress.running and not turn.entries):
                self._follow(held, turn)
                if not turn.progress.running:
                    released.append(self._held.pop(held.claim).claim)
        if released:
            self._host.release(released)

    def _read(self, runs: list[_Held]) -> None:
        found = journal.load(self._store, {held.claim.id for held in runs})
        if found:
            self._offset = next(iter(found.values())).now - SYSTEM_CLOCK.now()
        for held in runs:
            stored, turn = found.get(held.claim.id), held.unconfirmed
            entries, held.unconfirmed = [] if stored is None else stored.entries, None
            run_id = journal.run_of(held.claim.id)[1]
            if turn and entries[turn.base : turn.base + len(turn.entries)] == turn.entries:
                self._announcer.tell(run_id, turn.entries)
            if stored is None or stored.claim != held.claim.fence:
                self._let_go(held)
                continue
            with self._apart(held):
                held.progress = Progress.of(entries)
            if not held.read_before and entries[-1].what == "recovered":
                self._announcer.tell(run_id, entries[-1:])
            held.read_before = True

    @contextmanager
    def _apart(self, held: _Held) -> Iterator[None]:
        """A run whose journal makes no sense here must not hold up the others."""
        try:
            yield
        except Exception:
            log.exception("workflow %r, run %r: cannot be read", *journal.run_of(held.claim.id))
            self._let_go(held)

    def _turn(self, held: _Held, progress: Progress) -> Turn:
        held.progress = None
        turn = held.agents.turn(
            progress, self._now(), draining=self._draining, closing=self._closing
        )
        held.unconfirmed = turn
        return turn

    def _follow(self, held: _Held, turn: Turn) -> None:
        """Act on a turn that the store has accepted."""
        progress = turn.progress
        held.progress, held.unconfirmed, held.wake_at = progress, None, turn.wake_at
        if turn.wake_at is not None and turn.wake_at <= turn.now:
            held.wake_at = turn.now + _LISTEN_EVERY  # It wants to start an attempt, and may not.
        del self._news[held]
        self._announcer.tell(journal.run_of(held.claim.id)[1], turn.entries)
        # After a pause of the process, another worker may have undone these steps by now.
        paused = bool(progress.running and turn.entries) and self._now() - turn.now >= self.lease
        held.agents.follow(turn, self._now(), may_launch=not paused)
        if paused:
            self._doubt(held.claim)

    def _let_go(self, held: _Held) -> None:
        """The run is no longer this worker's."""
        held.agents.let_go()
        del self._held[held.claim]
        self._news.pop(held, None)
        self._host.release([held.claim])

    def _now(self) -> int:
        return SYSTEM_CLOCK.now() + self._offset
