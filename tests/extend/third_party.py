"""A gate and an interceptor as another package would write them: from public names only."""

from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import seawall
from seawall import extend as ext


@dataclass(frozen=True, kw_only=True)
class TurnstileSettings(ext.PolicySettings):
    max_calls: int = ext.setting(1, ext.Integer(0, 100), "How many calls may run at once.")
    max_wait: float = ext.setting(0.0, ext.Duration(), "How long a call may wait.")


@dataclass(frozen=True, slots=True)
class TurnstileRejected(ext.Event):
    kind, type = "turn_stile", "TURNED_AWAY"
    customer: str


@dataclass(frozen=True)
class TurnstilePassed(ext.Event):
    kind, type, routine = "turn_stile", "PASSED", True


class Turnstile(ext.Policy[TurnstileSettings], ext.Gate):
    """Limits concurrent calls. Its ticket is `None`, as it is when `admit` has no `return`."""

    kind, settings_type = "turn_stile", TurnstileSettings

    def __init__(self, name, *, clock=None, **settings):
        super().__init__(name, clock, settings)
        self.running, self.rejected, self.waiters = 0, 0, deque()

    @property
    def metrics(self):
        return SimpleNamespace(running_calls=self.running, rejected_calls=self.rejected)

    def admit(self, args, kwargs):
        signal = ext.Signal()
        with self.lock:
            if self.running < self.settings.max_calls:
                self.running += 1
                return
            self.waiters.append(signal)
        try:
            yield ext.Park(self.clock, signal, self.clock.now() + ext.nanos(self.settings.max_wait))
        except BaseException:
            if not self._leave_queue(signal):
                self.on_error(None, None)
            raise
        if self._leave_queue(signal):
            with self.lock:
                self.rejected += 1
            self.emit(TurnstileRejected, "ada@example.test")
            raise ext.Rejected(f"{self.title} is full", policy=self.name)

    def _leave_queue(self, signal):
        with self.lock:
            if not signal.is_set:
                self.waiters.remove(signal)
            return not signal.is_set

    def on_success(self, ticket, result):
        self.on_error(ticket, None)
        self.emit(TurnstilePassed)

    def on_error(self, ticket, error):
        with self.lock:
            if self.waiters:
                self.waiters.popleft().set()
            else:
                self.running -= 1


@dataclass(frozen=True, kw_only=True)
class FailoverSettings(ext.PolicySettings):
    region: object = ext.setting(ext.REQUIRED, ext.Function(), "Returns the region to try next.")
    delay: float = ext.setting(0.0, ext.Duration(), "The pause before the second attempt.")
    on: tuple = ext.setting((seawall.TRANSIENT,), ext.Exceptions(), "The errors to act on.")
    # The name that a retry uses for its retry budget.
    budget: int = ext.setting(100, ext.Integer(0), "How many calls may fail over in all.")


@dataclass(frozen=True)
class FailedOver(ext.Event):
    kind, type = "failover", "FAILED_OVER"
    error: Exception


class Failover(ext.Policy[FailoverSettings], ext.Interceptor):
    """Repeats a failed call once, in another region."""

    kind, settings_type, repeats_calls = "failover", FailoverSettings, True

    def __init__(self, name, *, clock=None, **settings):
        super().__init__(name, clock, settings)
        self.failovers = 0

    @property
    def metrics(self):
        return SimpleNamespace(failovers=self.failovers)

    def intercept(self, call):
        settings = self.settings
        try:
            return (yield call)
        except Exception as error:
            if not ext.matches(error, settings.on) or self.failovers >= settings.budget:
                raise
            with self.lock:
                self.failovers += 1
            self.emit(FailedOver, error)
        yield ext.Sleep(self.clock, ext.nanos(settings.delay))
        return (
            yield call.with_arguments(*call.args, **call.kwargs | {"region": settings.region()})
        )


NAMES = {"backup": lambda: "west"}

UNREGISTER = [
    ext.register_kind(
        ext.PolicyKind(
            Turnstile,
            order=ext.inside(seawall.CircuitBreaker),
            events=[TurnstileRejected, TurnstilePassed],
            measures=[
                *ext.counters(rejected_calls="Calls that were rejected."),
                *ext.gauges(running_calls="Calls that run."),
                ext.Measure("settings.max_calls", ext.Aggregation.SUM),
            ],
            series=[ext.ChartSeries("rejected", "refused", "rejected_calls")],
            usage=lambda it: ext.Usage(it["running_calls"], it["settings.max_calls"], "running"),
        )
    ),
    ext.register_kind(
        ext.PolicyKind(
            Failover,
            order=ext.outside(seawall.CircuitBreaker),
            events=[FailedOver],
            measures=ext.counters(failovers="Calls that were repeated in another region."),
            series=[ext.ChartSeries("failed over", "other", "failovers")],
        )
    ),
]
