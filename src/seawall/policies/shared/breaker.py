"""A circuit breaker whose state is the fleet's.

Each process keeps its own window and its own copy of the state, so a call through a closed breaker
asks nobody. The windows are reported in the background, and the fleet opens when they fail together
(see `fleet_window`). A process that moves the fleet tells the store, and the others follow at their
next beat. A process whose own window fails while the fleet's does not is "apart": it opens, probes
and closes by itself, until it has closed or the fleet moves.
"""

from collections.abc import Callable, Sequence
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import CallNotPermitted
from seawall.core.shapes import Args, Kwargs
from seawall.core.shared_state import MICROSECOND, SharedRecord
from seawall.core.waits import Steps, block
from seawall.policies.breaker.events import CircuitBreakerNotPermitted
from seawall.policies.breaker.outcomes import CallOutcome
from seawall.policies.breaker.policy import CircuitBreaker, Ticket
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import PendingEvent, Phase, StateMachine
from seawall.policies.breaker.windows import SlidingWindow
from seawall.policies.overrides.controller import Overrides
from seawall.policies.overrides.standalone import oversee
from seawall.policies.shared.breaker_state import (
    AUTOMATIC,
    LocalUpdate,
    MergeResult,
    SharedBreakerState,
    rule,
)
from seawall.policies.shared.client import RETRY_AFTER, StoreClient
from seawall.policies.shared.monitor import BEAT, BREAKERS, in_event_loop
from seawall.policies.shared.reporter import Reporter
from seawall.policies.shared.settings import OnStoreError
from seawall.policies.shared.state_machine import FleetStateMachine


class SharedCircuitBreaker(CircuitBreaker):
    """What `CircuitBreaker(..., store=store)` builds."""

    __slots__ = (
        "_aloof",
        "_ask_again_at",
        "_epoch",
        "_fleet",
        "_fleet_move",
        "_insists",
        "_is_apart",
        "_is_stale",
        "_overseer",
        "_reporter",
        "_shared_phase",
        "_text",
        "_wanting",
    )

    _machine: FleetStateMachine

    def __init__(self, name: str, *, store: object, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._fleet = StoreClient(self, store, self._work, self._store_changed)
        self._machine = FleetStateMachine(
            self._settings, self._fleet.state.clock.now, self.clock.random
        )
        self.refresh_fast_path()
        # The fleet's epoch as last seen, its record's text, and the local phase that stands for it.
        self._epoch: str | None = None
        self._text: str | None = None
        self._shared_phase = self._machine.phase
        # A state that configuration or an operator has imposed neither follows the fleet nor leads.
        self._aloof = self._settings.initial_state not in AUTOMATIC
        self._insists = self._is_apart = False
        # Whether the fleet's record has changed since this process took it over.
        self._is_stale = False
        # The last phase that was entered for the whole fleet: by hand, or for the pooled calls.
        self._fleet_move: Phase | None = None
        self._reporter = Reporter(self._fleet)
        self._wanting = self._ask_again_at = 0
        self._fleet.watcher, self._fleet.flusher = self._watch, self._flush
        self._overseer: Overrides | None = None
        self._overseer = oversee(self)
        self._fleet.pulse.add(self._fleet)
        if not in_event_loop():
            block(self._catch_up())

    @property
    def store(self) -> Any:
        """The store that holds the state."""
        return self._fleet.store

    def transition_to(self, state: State | str) -> None:
        """Move the whole fleet to `state` by hand."""
        super().transition_to(state)
        self._insist()

    def reset(self) -> None:
        """Close the breaker in the whole fleet, and forget the calls in every window."""
        super().reset()
        self._insist()

    def _insist(self) -> None:
        with self.lock:
            self._aloof, self._insists = False, not self._fleet.down
            self._fleet_move = self._machine.phase
            self._set_apart(False)
        block(self._fleet.ask())

    def _obey(self, state: State, now: int) -> bool:
        self._aloof = True
        self._set_apart(False)
        return super()._obey(state, now)

    def _go_back(self, to: State, now: int) -> None:
        self._aloof = to is self._settings.initial_state and to not in AUTOMATIC
        self._machine.transition_to(to if self._aloof else State.CLOSED, now)
        self._shared_phase, self._epoch = self._machine.phase, None
        self._fleet.is_current, self._is_stale = False, True
        self._fleet.wake()

    def register_overrides(self, overseer: Overrides) -> Overrides:
        self._overseer = self._overseer or overseer
        return self._overseer

    def try_admit(self) -> Ticket | None:
        phase, link, now = self._machine.phase, self._fleet, self._now
        if phase.admits_all and link.is_current and not link.down:
            return phase, now()
        return None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        link = self._fleet
        if not link.is_current:
            yield from self._catch_up()
        if self._decide(self._want_probe):
            try:
                yield from link.ask()
                return (yield from self._admit_now(args, kwargs))
            finally:
                with self.lock:
                    self._wanting -= 1
        return (yield from self._admit_now(args, kwargs))

    def _admit_now(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        link, phase = self._fleet, self._machine.phase
        if link.down and phase.state in AUTOMATIC:
            if link.on_error is OnStoreError.REJECT:
                with self.lock:
                    self._refusals += 1
                self.emit(CircuitBreakerNotPermitted)
                raise CallNotPermitted(link.excuse, policy=self.name, retry_after=RETRY_AFTER)
            if link.on_error is OnStoreError.ALLOW:
                # A phase that is not the machine's: the call is counted, and changes nothing.
                return Phase(State.METRICS_ONLY, SlidingWindow(1, 1), 0), self._now()
        return (yield from super().admit(args, kwargs))

    def on_success(self, ticket: Ticket, result: Any) -> Steps[None] | None:
        CircuitBreaker.on_success(self, ticket, result)
        phase = ticket[0]
        if phase is self._machine.phase and phase.admits_all:
            return None
        return self._report(phase)

    def on_error(self, ticket: Ticket, error: BaseException) -> Steps[None] | None:
        super().on_error(ticket, error)
        # Whoever is cancelled or interrupted is not kept waiting. The next beat tells the store.
        return self._report(ticket[0]) if isinstance(error, Exception) else None

    def _finish(
        self,
        ticket: Ticket,
        judge: Callable[[CircuitBreakerSettings, Any], CallOutcome],
        subject: Any,
        error: Exception | None,
    ) -> None:
        machine = self._machine
        bad_calls = machine.failed + machine.slow
        super()._finish(ticket, judge, subject, error)
        is_bad = machine.failed + machine.slow > bad_calls
        if is_bad and not self._aloof and SYSTEM_CLOCK.now() >= self._reporter.resumes_at:
            self._reporter.postpone()
            self._fleet.wake()

    def _report(self, phase: Phase) -> Steps[None] | None:
        """Waiting means that a process which trips and exits has still warned the others."""
        has_news = (phase.state is State.HALF_OPEN and not self._is_apart) or self._has_moved()
        return self._fleet.ask() if has_news and not self._aloof else None

    def _catch_up(self) -> Steps[None]:
        yield from self._fleet.ask()
        self._fleet.is_current = True

    def _refusal(self, phase: Phase, now: int) -> CallNotPermitted:
        return super()._refusal(phase, self._machine.time())

    def _want_probe(self, machine: StateMachine, _: int) -> bool:
        phase, now = machine.phase, self._machine.time()
        if self._machine.alone:
            return False
        if phase.state is State.OPEN and phase.ends is not None and now > phase.ends:
            machine.transition_to(State.HALF_OPEN, now)
        elif phase.state is not State.HALF_OPEN or phase.probes_left > self._wanting:
            return False
        if not self._has_moved() and SYSTEM_CLOCK.now() < self._ask_again_at:
            return False
        self._wanting += 1
        return True

    def _has_moved(self) -> bool:
        """Whether the store has yet to hear of the current phase."""
        phase = self._machine.phase
        if self._is_apart:
            return phase.state is State.CLOSED
        return phase is not self._shared_phase

    def _set_apart(self, is_apart: bool) -> None:
        """Runs under the lock."""
        if is_apart != self._is_apart:
            self._is_apart = is_apart
            self._machine.go_alone(is_apart or self._fleet.down, self._now())

    def _watch(self, record: SharedRecord | None, now: int) -> None:
        if self._aloof:
            return
        self._reporter.set_store_time(now)
        self._sample()
        self._is_stale |= (record and record.text) != self._text
        if self._is_stale or self._has_moved() or self._reporter.is_due:
            self._fleet.wake()

    def _flush(self) -> None:
        """Otherwise the pool would hear of short-lived processes only when they fail."""
        self._sample()
        if not self._aloof and self._reporter.stop_waiting():
            self._fleet.wake()

    def _sample(self) -> None:
        """Log the calls since the last sample. An open breaker keeps the window that tripped."""
        machine, reporter = self._machine, self._reporter
        with self.lock:
            phase = machine.phase
            if self._shared_phase.state is not State.CLOSED:
                reporter.stop_judging()
            elif phase.state is State.CLOSED or phase.window is self._shared_phase.window:
                totals = self._successes.count + self._failures.count, machine.failed, machine.slow
                tally, now = phase.window.read(self._now()), reporter.local_time()
                if (calls := reporter.log.sample(phase.window, tally, totals, now)) is not None:
                    reporter.added(calls, self._settings)

    def _store_changed(self) -> None:
        self._insists, self._is_stale = False, True
        self._decide(lambda _, now: self._machine.go_alone(self._fleet.down or self._is_apart, now))
        self._fleet.wake()

    def _work(self, requests: Sequence[None], timeout: int) -> tuple[list[bool], int | None]:
        # A first call, also after a fork or a closing of the store, waits for the overrides too.
        overseer = None if self._fleet.is_current else self._overseer
        if overseer is not None:
            overseer.fetch_from_store(timeout)
        has_probes = False
        if not self._aloof:
            self._fleet.join(timeout)
            self._pool_calls(timeout)
            in_trial = self._machine.phase.state is State.HALF_OPEN and not self._is_apart
            if requests or in_trial or self._is_stale or self._has_moved() or self._insists:
                has_probes = self._exchange(timeout)
        self._fleet.answered()
        self.deliver_transitions()
        if overseer is not None:
            overseer.apply_to([self], {})
        return [True] * len(requests), BEAT if has_probes else None

    def _pool_calls(self, timeout: int) -> None:
        """While the fleet is closed, decide whether it opens, or this process alone, or neither."""
        machine, closed, seen = self._machine, self._shared_phase, self._machine.phase
        is_decided = self._has_moved() and (seen is self._fleet_move or seen.state not in AUTOMATIC)
        if closed.state is not State.CLOSED or is_decided:
            return
        self._sample()
        if self._has_moved():
            self._reporter.hurry()
        exceeded = self._reporter.run(self._epoch, self._settings, timeout)
        with self.lock:
            phase = machine.phase
            was_moved_by_hand = phase is not closed and phase is self._fleet_move
            if self._aloof or was_moved_by_hand or self._shared_phase is not closed:
                return
            if exceeded:
                self._open_fleet(exceeded)
            elif phase.state is State.CLOSED:
                self._shared_phase = phase
                self._set_apart(False)
            elif phase is seen:
                self._set_apart(True)
            self.refresh_fast_path()

    def _open_fleet(self, exceeded: list[PendingEvent]) -> None:
        """Runs under the lock."""
        machine = self._machine
        self._set_apart(False)
        if machine.phase.state is State.CLOSED:
            machine.pending_events += exceeded
        if machine.phase.state is not State.OPEN:
            machine.transition_to(State.OPEN, self._now())
        self._fleet_move = machine.phase

    def _exchange(self, timeout: int) -> bool:
        """Tell the store the news and take its ruling. Gives whether probes are to stay leased."""
        self._is_stale = False
        # Not through `_decide`: listeners run later, since their time is not the store's silence.
        with self.lock:
            self._machine.run_timers(self._now())
            news = self._gather()
            self.refresh_fast_path()
        if news is None:
            return False

        def decide(old: SharedRecord | None, now: int) -> tuple[SharedRecord | None, MergeResult]:
            verdict = None if old is None else SharedBreakerState.read(old, now)
            ruling = rule(news, verdict, now, self._settings, self.clock.random)
            new = None if ruling.verdict is None else ruling.verdict.record(now)
            self._text = None if new is None else new.text
            return None if old is not None and old.text == self._text else new, ruling

        ruling = self._fleet.state.update_record(BREAKERS, self.name, decide, timeout)
        self._reporter.set_store_time(ruling.now)
        self._fleet.answered()
        return self._decide(lambda *_: self._adopt(news, ruling))

    def _gather(self) -> LocalUpdate | None:
        if self._aloof:
            return None
        machine, link = self._machine, self._fleet
        phase, now = machine.phase, machine.time()
        has_peers = link.standing is not None and link.standing.members > 1
        outcomes, machine.outcomes = machine.outcomes, []
        insists, self._insists = self._insists, False
        is_for_fleet = insists or phase is self._fleet_move or phase.state not in AUTOMATIC
        if self._shared_phase.state is State.CLOSED and not is_for_fleet:
            # Only the pooled calls take a closed fleet anywhere.
            return LocalUpdate(
                link.member, self._epoch, self._shared_phase, False, False, now, [], 0, 0
            )
        machine.forget_hung_probes()
        # Probes that nobody here waits for go back to the fleet.
        phase.probes_left = min(phase.probes_left, self._wanting)
        return LocalUpdate(
            link.member,
            self._epoch,
            phase,
            self._has_moved(),
            insists,
            now,
            outcomes,
            held=machine.running + phase.probes_left,
            wanted=self._wanting - phase.probes_left,
            has_peers=has_peers,
        )

    def _adopt(self, news: LocalUpdate, ruling: MergeResult) -> bool:
        """Take over the fleet's state. Gives whether this process has probes to keep leased."""
        machine, verdict, now = self._machine, ruling.verdict, self._machine.time()
        if self._aloof or self._insists or self._epoch != news.seen:
            return False
        if verdict is None:
            self._epoch = None
            return False
        if ruling.is_mine:
            self._shared_phase = news.phase
        elif verdict.epoch != news.seen:
            self._set_apart(False)
            machine.transition_to(verdict.state, now)
            phase = self._shared_phase = machine.phase
            phase.openings = verdict.openings
            ends = verdict.ends
            phase.ends = None if ends is None else now + (ends - ruling.now) * MICROSECOND
        self._epoch = verdict.epoch
        if self._has_moved() or self._is_apart:
            return False
        machine.phase.probes_left += ruling.probes
        self._ask_again_at = SYSTEM_CLOCK.now() + BEAT if ruling.probes < news.wanted else 0
        return machine.running + machine.phase.probes_left > 0

    def after_fork(self) -> None:
        was_in_step = self._machine.phase is self._shared_phase
        super().after_fork()
        if was_in_step:
            self._shared_phase = self._machine.phase
        self._wanting, self._insists = 0, False
        self._reporter.after_fork()
