"""The circuit breaker's state machine. It takes no lock, reads no clock and calls no listener.

`BreakerBackend` owns one for a breaker, and one for each of its keys. It holds the lock, and passes
in `now`, in nanoseconds. A closed breaker opens when the rate of failed or of slow calls reaches
its threshold. After a wait it is half-open, and its probes close it or open it again. The other
three states are set by hand.

A *phase* is the time from one change of a breaker's state to the next.

See `core/gate_hooks.py` for *ticket*.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from seawall.core.durations import nanos
from seawall.core.events import Event
from seawall.policies.backoff import backoff
from seawall.policies.breaker.cause import OpenCause
from seawall.policies.breaker.events import (
    CircuitBreakerFailureRateExceeded,
    CircuitBreakerSlowCallRateExceeded,
    CircuitBreakerStateTransition,
)
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.windows import SlidingWindow, WindowCounts

# An event class and its fields, to be published once the lock is released.
PendingEvent: TypeAlias = tuple[type[Event], *tuple[Any, ...]]

# States that admit every call and record its outcome.
MEASURING = (State.CLOSED, State.METRICS_ONLY)
# States that emit no events about calls.
SILENT = (State.DISABLED, State.FORCED_OPEN)

# Timers can take an idle breaker from open to half-open and back. Without this bound, its next call
# would replay every round since it was last used.
_MAX_TIMERS_REPLAYED = 32
# A breaker that cannot open is reported as failing from this many calls, if its minimum is higher.
_MIN_UNGUARDED_CALLS = 10


@dataclass(slots=True, eq=False)
class Phase:
    """The time from one transition to the next, in one state.

    A call's ticket names the phase that admitted it, so a late result cannot affect a later phase.
    `ends` is when the phase times out. A half-open phase admits `probes` calls in all.
    """

    state: State
    window: SlidingWindow
    # Openings since the breaker was last closed. The open wait grows with them.
    openings: int
    admits_all: bool = field(init=False)
    ends: int | None = None
    probes: int = 0
    probes_left: int = 0
    last_probe_at: int | None = None
    not_permitted: int = 0
    reported: tuple[type[Event], ...] = ()
    # A success that took at most this long needs no lock. With -1, every call takes the lock.
    fast_path_limit: int = -1
    # The same limit, while a result has no listener or predicate, and would not change the window.
    skip_window_limit: int = -1
    # The backend that has this phase, if it is that of a key.
    key_backend: Any = None
    # Why the breaker last opened, while it is open or half-open.
    cause: OpenCause | None = None
    # The calls of a disabled breaker. They are kept out of `window`, and so out of its metrics.
    unguarded: SlidingWindow | None = None

    def __post_init__(self) -> None:
        self.admits_all = self.state in MEASURING or self.state is State.DISABLED


class StateMachine:
    """Holds a breaker's current `phase`, and decides on its transitions.

    Events collect in `pending_events`, for the backend to deliver after it releases the lock.
    """

    __slots__ = ("_random", "pending_events", "phase", "settings")

    def __init__(
        self, settings: CircuitBreakerSettings, now: int, random: Callable[[], float]
    ) -> None:
        self.settings = settings
        self._random = random
        self.pending_events: list[PendingEvent] = []
        self.phase = Phase(settings.initial_state, self._new_window(), 0)
        self.transition_to(settings.initial_state, now)

    def transition_to(self, state: State, now: int) -> None:
        """Start a new phase. Only an open breaker keeps its window and its count of rejections."""
        settings, old = self.settings, self.phase
        if state is State.OPEN:
            new = Phase(state, old.window, old.openings + 1, not_permitted=old.not_permitted)
            base = settings.wait_duration_in_open_state
            cap = settings.exponential_max_wait_duration_in_open_state
            new.ends = now + backoff(settings, base, cap, new.openings, self._random)
        elif state is State.HALF_OPEN:
            probes = settings.permitted_number_of_calls_in_half_open_state
            window = SlidingWindow(probes, settings.minimum_number_of_calls)
            new = Phase(state, window, old.openings, probes=probes, probes_left=probes)
            if settings.max_wait_duration_in_half_open_state:
                new.ends = now + nanos(settings.max_wait_duration_in_half_open_state)
        else:
            openings = old.openings + 1 if state is State.FORCED_OPEN else 0
            new = Phase(state, self._new_window(), openings)
        if state in (State.OPEN, State.HALF_OPEN):
            new.cause = old.cause
        elif state is State.DISABLED:
            new.unguarded = self._new_window()
        old.fast_path_limit = old.skip_window_limit = -1
        self.phase, new.key_backend = new, old.key_backend
        if state is not old.state:
            self.pending_events.append((CircuitBreakerStateTransition, old.state, state))

    def run_timers(self, now: int) -> None:
        """Make the timed transitions that are due, each at the moment when it fell due."""
        for replayed in range(_MAX_TIMERS_REPLAYED, -1, -1):
            phase = self.phase
            if phase.ends is None or now < phase.ends:
                return
            if phase.state is State.HALF_OPEN:
                target = self.settings.transition_to_state_after_wait_duration
            elif self.settings.automatic_transition_from_open_to_half_open_enabled:
                target = State.HALF_OPEN
            else:
                return
            self.transition_to(target, phase.ends if replayed else now)

    def admit(self, now: int) -> bool:
        """Return whether a call may start. If so, it belongs to the phase that is then current."""
        phase = self.phase
        if phase.state is State.OPEN and phase.ends is not None and now > phase.ends:
            self.transition_to(State.HALF_OPEN, now)
            phase = self.phase
        if phase.admits_all:
            return True
        if not phase.probes_left and self.probes_hang(phase, now):
            phase.probes_left = max(phase.probes - phase.window.read(now).buffered, 0)
        if phase.probes_left:
            phase.probes_left -= 1
            phase.last_probe_at = now
            return True
        phase.not_permitted += 1
        return False

    def release_probe(self, phase: Phase) -> None:
        """Free the probe of a call that ended with no outcome, so that another call can use it."""
        if phase.state is State.HALF_OPEN:
            phase.probes_left += 1
            if phase.probes:  # A probe that hung may have been replaced already.
                phase.probes_left = min(phase.probes_left, phase.probes)

    def record(self, phase: Phase, now: int, failed: bool, slow: bool) -> None:
        """Add a call to the window and check the thresholds, unless its phase has ended."""
        if phase.unguarded is not None:
            phase.unguarded.record(now, failed, slow)
            phase.unguarded.read(now)  # Drops old calls.
        elif phase is self.phase:
            phase.window.record(now, failed, slow)
            self.check_thresholds(phase, now)

    def check_thresholds(self, phase: Phase, now: int) -> None:
        """Compare the rates with their thresholds, after a call was recorded."""
        if phase is not self.phase:
            return
        counts, settings = phase.window.read(now), self.settings
        phase.window.mark_checked(counts)
        failures, slow = counts.failure_rate, counts.slow_call_rate
        if failures is None or slow is None:
            return
        exceeded = exceeded_thresholds(settings, failures, slow)
        if phase.state is State.HALF_OPEN:
            self.transition_to(State.OPEN if exceeded else State.CLOSED, now)
            self.phase.cause = _cause(exceeded, counts, "probes")
            return
        for event in exceeded:
            if event[0] not in phase.reported:
                phase.reported += (event[0],)
                self.pending_events.append(event)
        if exceeded and phase.state is State.CLOSED:
            self.transition_to(State.OPEN, now)
            self.phase.cause = _cause(exceeded, counts, "calls")

    def cause(self, now: int) -> OpenCause | None:
        """Return why the breaker is open or half-open. If it cannot open, return why it would."""
        phase = self.phase
        if phase.state not in (State.DISABLED, State.METRICS_ONLY):
            return phase.cause
        counts = (phase.unguarded or phase.window).read(now)
        counts = counts._replace(minimum=min(counts.minimum, _MIN_UNGUARDED_CALLS))
        rates = counts.failure_rate or 0, counts.slow_call_rate or 0
        return _cause(exceeded_thresholds(self.settings, *rates), counts, "calls")

    def apply_settings(self, settings: CircuitBreakerSettings, now: int) -> None:
        """Use new settings. An open or half-open phase keeps its wait and its probes."""
        self.settings = settings
        phase = self.phase
        if phase.state not in MEASURING:
            return
        if phase.window.timed == settings.counts_seconds:
            phase.window.resize(settings.sliding_window_size, settings.minimum_number_of_calls, now)
        else:
            phase.window = self._new_window()

    def probes_hang(self, phase: Phase, now: int) -> bool:
        """Return whether a half-open phase with no timeout should replace its running probes.

        It waits at least for the open wait, so probes come no faster than if they had failed.
        """
        if phase.last_probe_at is None or phase.ends is not None:
            return False
        settings = self.settings
        limit = max(settings.slow_call_duration_threshold, settings.wait_duration_in_open_state)
        return now - phase.last_probe_at > nanos(limit)

    def _new_window(self) -> SlidingWindow:
        settings = self.settings
        size, minimum = settings.sliding_window_size, settings.minimum_number_of_calls
        return SlidingWindow(size, minimum, timed=settings.counts_seconds)


def exceeded_thresholds(
    settings: CircuitBreakerSettings, failures: float, slow: float
) -> list[PendingEvent]:
    """Return an event for each of the two rates, in percent, that reaches its threshold."""
    exceeded: list[PendingEvent] = []
    if failures and _reaches(failures, settings.failure_rate_threshold):
        exceeded.append((CircuitBreakerFailureRateExceeded, failures))
    if slow and _reaches(slow, settings.slow_call_rate_threshold):
        exceeded.append((CircuitBreakerSlowCallRateExceeded, slow))
    return exceeded


def pooled_cause(exceeded: list[PendingEvent]) -> OpenCause:
    """Return the cause for the thresholds that the calls of several processes have reached."""
    is_failures, rate = exceeded[0][0] is CircuitBreakerFailureRateExceeded, exceeded[0][1]
    outcome = "failed" if is_failures else "were slow"
    return OpenCause(f"{rate:.0f}% of the calls of all processes {outcome}", is_failures)


def _cause(exceeded: list[PendingEvent], counts: WindowCounts, noun: str) -> OpenCause | None:
    if not exceeded:
        return None
    if exceeded[0][0] is CircuitBreakerFailureRateExceeded:
        return OpenCause(f"{counts.failed:,} of {counts.buffered:,} {noun} failed", True)
    return OpenCause(f"{counts.slow:,} of {counts.buffered:,} {noun} were slow")


def _reaches(rate: float, threshold: float) -> bool:
    """Compare as 32-bit floats, like Resilience4j, so that 2 in 3 reaches 66.666667."""
    narrow_rate, narrow_threshold = struct.unpack("2f", struct.pack("2f", rate, threshold))
    return bool(narrow_rate >= narrow_threshold)
