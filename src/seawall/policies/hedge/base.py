"""`HedgeBase`: the state that all calls of one `Hedge` share.

A *hedge* is an extra attempt that starts while a slow first attempt is still running. This class
decides how long to wait before a hedge, and whether one may start. It also counts outcomes, and
closes the results of attempts that lost. `Race` (one call's attempts) uses it, and `Hedge` extends
it. It is separate from `Hedge` so that those two files do not import each other.

Attempts are numbered from 0, which is the original call. An attempt is *abandoned* if it has lost
and still runs.
"""

from typing import Any, TypeAlias, Unpack

from seawall.core import atomics, classify, unlisted
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.log import Throttle, log_failure
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs
from seawall.core.unfinished import UnfinishedResult
from seawall.policies.arguments import has_exclusive_argument
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.hedge.delay import BATCH_SIZE, LatencyTracker
from seawall.policies.hedge.events import HedgeStarted, HedgeSuppressed, HedgeWon
from seawall.policies.hedge.settings import HedgeKeywords, HedgeMetrics, HedgeSettings
from seawall.policies.responses import close_response

Call: TypeAlias = tuple[Fn, Args, Kwargs]

_MAX_BURST = 10
_LOG_THROTTLE = Throttle(per_minute=5)


class HedgeBase(Policy[HedgeSettings]):
    """The delay, the limits and the counters of a `Hedge`. Each call's `Race` uses them."""

    __slots__ = ("_abandoned", "_delay", "_latencies", "_own_budget", "_suppressed", "_won")

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[HedgeKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        # In a slowdown every call is late, and hedging them all would double the load.
        with unlisted.hidden():
            self._own_budget = RetryBudget(
                name, clock=clock, min_per_second=0, max_burst=_MAX_BURST
            )
        self._latencies = LatencyTracker()
        self._won, self._suppressed = atomics.counter(), atomics.counter()
        self._abandoned: set[Any] = set()
        self.on_settings_changed(self.current_settings)

    @property
    def metrics(self) -> HedgeMetrics:
        """The number of calls and hedges so far, and the current delay."""
        spent, delay = self._own_budget.metrics, self._delay
        return HedgeMetrics(
            calls=spent.calls,
            started_hedges=spent.permitted_attempts,
            won_hedges=atomics.count_of(self._won),
            suppressed_hedges=atomics.count_of(self._suppressed),
            abandoned_calls=len(self._abandoned),
            delay=None if delay is None else delay / SECOND,
        )

    def start_call(self) -> int | None:
        """Count a call. Returns the nanoseconds until its first hedge, or `None` for no hedge."""
        settings = self.current_settings
        self._own_budget.record_call()
        if settings.budget is not None:
            settings.budget.record_call()
        return self._delay if settings.max_hedges else None

    def try_start_hedge(self, number: int, started: int, call: Call) -> bool:
        """Return whether hedge `number` of a call may start, and charge the budgets if so."""
        settings = self.current_settings
        if len(self._abandoned) >= settings.max_abandoned_calls:
            limit = "max_abandoned_calls"
        elif has_exclusive_argument(*call):
            limit = "arguments"
        elif not self._own_budget.try_spend(self.name):
            limit = "percent_of_calls"
        elif settings.budget is not None and not settings.budget.try_spend(self.name):
            self._own_budget.refund()
            limit = "budget"
        else:
            self.emit(HedgeStarted, number, (self.clock.now() - started) / SECOND)
            return True
        next(self._suppressed)
        self.emit(HedgeSuppressed, limit)
        return False

    def record_winner(self, number: int, started: int, *, overtook: bool) -> None:
        """Record that attempt `number` won. `overtook` means that the first one still runs."""
        elapsed = self.clock.now() - started
        with self.lock:
            if overtook or not number:
                self._latencies.add(None if overtook else elapsed)
                if self._latencies.count % BATCH_SIZE == 0:
                    self._choose_delay()
        if number:
            next(self._won)
            self.emit(HedgeWon, number, elapsed / SECOND)

    def _choose_delay(self) -> None:
        settings = self.current_settings
        if settings.delay is not None:
            self._delay: int | None = nanos(settings.delay)
        else:
            self._delay = self._latencies.delay_at(settings.delay_percentile)

    def discard_attempt(self, attempt: Any) -> None:
        """Release the outcome of an attempt that lost, once it has ended."""
        abandoned, discard = self._abandoned, self.current_settings.discard_result

        def on_done(attempt: Any) -> None:
            try:
                if attempt.cancelled():
                    return
                # Reading the error also keeps asyncio from reporting it as never retrieved.
                error = attempt.exception()
                if error is None:
                    (discard or _close_if_response)(attempt.result())
                elif isinstance(error, UnfinishedResult) and discard is not None:
                    discard(error.discard())
                elif isinstance(error, UnfinishedResult):
                    error.close()
            except Exception as failure:
                message = "discard_result of %s failed"
                log_failure(failure, message, self.title, throttle=_LOG_THROTTLE)
            finally:
                abandoned.discard(attempt)

        if attempt.done():
            on_done(attempt)
        else:
            abandoned.add(attempt)
            attempt.add_done_callback(on_done)

    def on_settings_changed(self, before: HedgeSettings) -> None:
        self._own_budget.update(percent_of_calls=self.current_settings.percent_of_calls)
        self._choose_delay()

    def after_fork(self) -> None:
        super().after_fork()
        self._abandoned = set()


def _close_if_response(result: Any) -> None:
    """Close a response, which would otherwise keep a connection of its client's pool."""
    if classify.response_status(result) is not None:
        close_response(0, result)
