"""A circuit breaker whose state is the fleet's.

Each process keeps its own window and its own copy of the state, so a call through a closed breaker
asks nobody. A process that moves tells the store, and the others follow at their next beat.
"""

from collections.abc import Callable, Sequence
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.errors import CallNotPermitted
from seawall.core.events.policies import CircuitBreakerNotPermitted
from seawall.core.shapes import Args, Kwargs
from seawall.core.sharing import MICROSECOND, Record
from seawall.core.states import State
from seawall.core.waiting import Steps, block
from seawall.policies.breaker.machine import Machine, Phase
from seawall.policies.breaker.policy import CircuitBreaker, Ticket
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.windows import Window
from seawall.policies.overrides.obeying import Overrides
from seawall.policies.overrides.unregistered import oversee
from seawall.policies.shared.link import RETRY_AFTER, Link
from seawall.policies.shared.pulse import BEAT, BREAKERS, in_event_loop
from seawall.policies.shared.settings import OnStoreError
from seawall.policies.shared.verdict import AUTOMATIC, News, Ruling, Verdict, rule


class _FleetMachine(Machine):
    """A machine that, unless it is `alone`, has only the probes that the store has granted it.

    It counts the probes that are `running`, and keeps their `outcomes` until they are told.
    Its window keeps the policy's time. Its waits are the fleet's, so they keep the store's `time`.
    """

    __slots__ = ("alone", "outcomes", "running", "time")

    def __init__(
        self, settings: CircuitBreakerSettings, time: Callable[[], int], random: Callable[[], float]
    ) -> None:
        self.alone, self.time = False, time
        super().__init__(settings, time(), random)

    def run_timers(self, now: int) -> None:
        super().run_timers(self.time())

    def move(self, state: State, now: int) -> None:
        super().move(state, self.time())
        self.running = 0
        self.outcomes: list[tuple[bool, bool]] = []
        if not self.alone:
            self.phase.probes_left = 0

    def admit(self, now: int) -> bool:
        admitted = super().admit(self.time())
        self.running += admitted and self.phase.state is State.HALF_OPEN
        return admitted

    def give_back(self, phase: Phase) -> None:
        self.running -= self._is_trial(phase)
        super().give_back(phase)

    def record(self, phase: Phase, now: int, failed: bool, slow: bool) -> None:
        if self._is_trial(phase):
            self.running -= 1
            self.outcomes.append((failed, slow))
        super().record(phase, now, failed, slow)

    def go_alone(self, alone: bool, now: int) -> None:
        self.alone, phase = alone, self.phase
        phase.probes_left = 0
        if alone and phase.state is State.HALF_OPEN:
            probes = self.settings.permitted_number_of_calls_in_half_open_state
            phase.probes_left = max(probes - self.running - phase.window.read(now).buffered, 0)

    def _is_trial(self, phase: Phase) -> bool:
        return phase is self.phase and phase.state is State.HALF_OPEN


class SharedCircuitBreaker(CircuitBreaker):
    """What `CircuitBreaker(..., store=store)` builds."""

    __slots__ = (
        "_aloof",
        "_ask_again_at",
        "_epoch",
        "_fleet",
        "_insists",
        "_overseer",
        "_shared_phase",
        "_text",
        "_wanting",
    )

    _machine: _FleetMachine

    def __init__(self, name: str, *, store: object, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._fleet = Link(self, store, self._work, self._store_changed)
        self._machine = _FleetMachine(
            self._settings, self._fleet.state.clock.now, self.clock.random
        )
        self._refresh()
        # The fleet's epoch as last seen, its record's text, and the local phase that stands for it.
        self._epoch: str | None = None
        self._text: str | None = None
        self._shared_phase = self._machine.phase
        # A state that configuration or an operator has imposed neither follows the fleet nor leads.
        self._aloof = self._settings.initial_state not in AUTOMATIC
        self._insists = False
        self._wanting = self._ask_again_at = 0
        self._fleet.watcher = self._watch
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
        self._aloof, self._insists = False, not self._fleet.down
        block(self._fleet.ask())

    def _obey(self, state: State, now: int) -> bool:
        self._aloof = True
        return super()._obey(state, now)

    def _go_back(self, to: State, now: int) -> None:
        self._aloof = to is self._settings.initial_state and to not in AUTOMATIC
        self._machine.move(to if self._aloof else State.CLOSED, now)
        self._shared_phase, self._epoch = self._machine.phase, None
        self._fleet.is_current = False
        self._fleet.kick()

    def _overseen_by(self, overseer: Overrides) -> Overrides:
        self._overseer = self._overseer or overseer
        return self._overseer

    def _enter(self) -> Ticket | None:
        phase, link, now = self._machine.phase, self._fleet, self._now
        if phase.admits_all and link.is_current and not link.down:
            return phase, now()
        return None

    def _admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        link = self._fleet
        if not link.is_current:
            yield from self._catch_up()
        if self._decide(self._want_probe):
            try:
                yield from link.ask()
                return (yield from self._admit_now(args, kwargs))
            finally:
                with self._lock:
                    self._wanting -= 1
        return (yield from self._admit_now(args, kwargs))

    def _admit_now(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        link, phase = self._fleet, self._machine.phase
        if link.down and phase.state in AUTOMATIC:
            if link.on_error is OnStoreError.REJECT:
                with self._lock:
                    self._refusals += 1
                self._emit(CircuitBreakerNotPermitted)
                raise CallNotPermitted(link.excuse, policy=self.name, retry_after=RETRY_AFTER)
            if link.on_error is OnStoreError.ALLOW:
                # A phase that is not the machine's: the call is counted, and changes nothing.
                return Phase(State.METRICS_ONLY, Window(1, 1), 0), self._now()
        return (yield from super()._admit(args, kwargs))

    def _ok(self, ticket: Ticket, result: Any) -> Steps[None] | None:
        CircuitBreaker._ok(self, ticket, result)
        phase = ticket[0]
        if phase is self._machine.phase and phase.admits_all:
            return None
        return self._report(phase)

    def _fail(self, ticket: Ticket, error: BaseException) -> Steps[None] | None:
        super()._fail(ticket, error)
        # Whoever is cancelled or interrupted is not kept waiting. The next beat tells the store.
        return self._report(ticket[0]) if isinstance(error, Exception) else None

    def _report(self, phase: Phase) -> Steps[None] | None:
        """Waiting means that a process which trips and exits has still warned the others."""
        has_news = phase.state is State.HALF_OPEN or self._has_moved()
        return self._fleet.ask() if has_news and not self._aloof else None

    def _catch_up(self) -> Steps[None]:
        yield from self._fleet.ask()
        self._fleet.is_current = True

    def _refusal(self, phase: Phase, now: int) -> CallNotPermitted:
        return super()._refusal(phase, self._machine.time())

    def _want_probe(self, machine: Machine, _: int) -> bool:
        phase, now = machine.phase, self._machine.time()
        if self._fleet.down:
            return False
        if phase.state is State.OPEN and phase.ends is not None and now > phase.ends:
            machine.move(State.HALF_OPEN, now)
        elif phase.state is not State.HALF_OPEN or phase.probes_left > self._wanting:
            return False
        if not self._has_moved() and SYSTEM_CLOCK.now() < self._ask_again_at:
            return False
        self._wanting += 1
        return True

    def _has_moved(self) -> bool:
        return self._machine.phase is not self._shared_phase

    def _watch(self, record: Record | None) -> None:
        if not self._aloof and (self._has_moved() or (record and record.text) != self._text):
            self._fleet.kick()

    def _store_changed(self) -> None:
        self._insists = False
        self._decide(lambda _, now: self._machine.go_alone(self._fleet.down, now))
        self._fleet.kick()

    def _work(self, requests: Sequence[None], timeout: int) -> tuple[list[bool], int | None]:
        # A first call, also after a fork or a closing of the store, waits for the overrides too.
        overseer = None if self._fleet.is_current else self._overseer
        if overseer is not None:
            overseer._fetch(timeout)
        has_probes = self._exchange(timeout)
        if overseer is not None:
            self._fleet.answered()
            overseer._apply_to([self], {})
        return [True] * len(requests), BEAT if has_probes else None

    def _exchange(self, timeout: int) -> bool:
        """Tell the store the news and take its ruling. Gives whether probes are to stay leased."""
        news = self._decide(self._gather)
        if news is None:
            return False

        def decide(old: Record | None, now: int) -> tuple[Record | None, Ruling]:
            verdict = None if old is None else Verdict.read(old)
            ruling = rule(news, verdict, now, self._settings, self.clock.random)
            new = None if ruling.verdict is None else ruling.verdict.record(now)
            self._text = None if new is None else new.text
            return None if old is not None and old.text == self._text else new, ruling

        ruling = self._fleet.state.change(BREAKERS, self.name, decide, timeout)
        self._fleet.answered()
        return self._decide(lambda *_: self._adopt(news, ruling))

    def _gather(self, *_: object) -> News | None:
        if self._aloof:
            return None
        machine = self._machine
        phase = machine.phase
        # Probes that nobody here waits for go back to the fleet.
        phase.probes_left = min(phase.probes_left, self._wanting)
        outcomes, machine.outcomes = machine.outcomes, []
        insists, self._insists = self._insists, False
        return News(
            self._fleet.member,
            self._epoch,
            phase,
            self._has_moved(),
            insists,
            machine.time(),
            outcomes,
            held=machine.running + phase.probes_left,
            wanted=self._wanting - phase.probes_left,
        )

    def _adopt(self, news: News, ruling: Ruling) -> bool:
        """Take over the fleet's state. Gives whether this process has probes to keep leased."""
        machine, verdict, now = self._machine, ruling.verdict, self._machine.time()
        if verdict is None or self._aloof or self._insists or self._epoch != news.seen:
            return False
        if ruling.is_mine:
            self._shared_phase = news.phase
        elif verdict.epoch != news.seen:
            machine.move(verdict.state, now)
            phase = self._shared_phase = machine.phase
            phase.openings = verdict.openings
            ends = verdict.ends
            phase.ends = None if ends is None else now + (ends - ruling.now) * MICROSECOND
        self._epoch = verdict.epoch
        if self._has_moved():
            return False
        machine.phase.probes_left += ruling.probes
        self._ask_again_at = SYSTEM_CLOCK.now() + BEAT if ruling.probes < news.wanted else 0
        return machine.running + machine.phase.probes_left > 0

    def _after_fork(self) -> None:
        was_in_step = not self._has_moved()
        super()._after_fork()
        if was_in_step:
            self._shared_phase = self._machine.phase
        self._wanting, self._insists = 0, False
