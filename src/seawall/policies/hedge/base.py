"""The part of a hedge that all of its calls share."""

from typing import Any, TypeAlias, Unpack

from seawall.core import atomics, classify
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.log import Throttle, log_failure
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs
from seawall.core.unfinished import UnfinishedResult
from seawall.policies.arguments import has_exclusive_argument
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.hedge.delay import BATCH, LatencyTracker
from seawall.policies.hedge.events import HedgeStarted, HedgeSuppressed, HedgeWon
from seawall.policies.hedge.settings import HedgeKeywords, HedgeMetrics, HedgeSettings
from seawall.policies.responses import close_response

Call: TypeAlias = tuple[Fn, Args, Kwargs]

_BURST = 10
_LOG_THROTTLE = Throttle(per_minute=5)


class HedgeBase(Policy[HedgeSettings]):
    """The delay, the limits and the counters of a `Hedge`. Each call's `Race` uses them."""

    __slots__ = (
        "_abandoned",
        "_allowance",
        "_delay",
        "_latencies",
        "_suppressed",
        "_won",
    )

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[HedgeKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        # In a slowdown every call is late, and hedging them all would double the load.
        self._allowance = RetryBudget(name, clock=clock, min_per_second=0, max_burst=_BURST)
        self._latencies = LatencyTracker()
        self._won, self._suppressed = atomics.counter(), atomics.counter()
        self._abandoned: set[Any] = set()
        self.on_settings_changed(self._settings)

    @property
    def metrics(self) -> HedgeMetrics:
        """Calls and hedges so far, and the delay in force."""
        spent, delay = self._allowance.metrics, self._delay
        return HedgeMetrics(
            calls=spent.calls,
            started_hedges=spent.permitted_attempts,
            won_hedges=atomics.count_of(self._won),
            suppressed_hedges=atomics.count_of(self._suppressed),
            abandoned_calls=len(self._abandoned),
            delay=None if delay is None else delay / SECOND,
        )

    def _begin(self) -> int | None:
        """Count a call, and give the wait before its first hedge, if it may have one."""
        settings = self._settings
        self._allowance.record_call()
        if settings.budget is not None:
            settings.budget.record_call()
        return self._delay if settings.max_hedges else None

    def _permit(self, number: int, started: int, call: Call) -> bool:
        """Decide whether hedge `number` of a call starts."""
        settings = self._settings
        if len(self._abandoned) >= settings.max_abandoned_calls:
            limit = "max_abandoned_calls"
        elif has_exclusive_argument(*call):
            limit = "arguments"
        elif not self._allowance.try_spend(self.name):
            limit = "percent_of_calls"
        elif settings.budget is not None and not settings.budget.try_spend(self.name):
            self._allowance.refund()
            limit = "budget"
        else:
            self.emit(HedgeStarted, number, (self.clock.now() - started) / SECOND)
            return True
        next(self._suppressed)
        self.emit(HedgeSuppressed, limit)
        return False

    def _answered(self, number: int, started: int, *, overtook: bool) -> None:
        """Attempt `number` has answered. If it `overtook` the first, that one still runs."""
        took = self.clock.now() - started
        with self.lock:
            if overtook or not number:
                self._latencies.add(None if overtook else took)
                if self._latencies.count % BATCH == 0:
                    self._choose_delay()
        if number:
            next(self._won)
            self.emit(HedgeWon, number, took / SECOND)

    def _choose_delay(self) -> None:
        settings = self._settings
        if settings.delay is not None:
            self._delay: int | None = nanos(settings.delay)
        else:
            self._delay = self._latencies.delay_at(settings.delay_percentile)

    def _abandon(self, attempt: Any) -> None:
        """Dispose of the outcome of an attempt that lost, once it has ended."""
        abandoned, discard = self._abandoned, self._settings.discard_result

        def ended(attempt: Any) -> None:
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
            ended(attempt)
        else:
            abandoned.add(attempt)
            attempt.add_done_callback(ended)

    def on_settings_changed(self, before: HedgeSettings) -> None:
        self._allowance.update(percent_of_calls=self._settings.percent_of_calls)
        self._choose_delay()

    def after_fork(self) -> None:
        super().after_fork()
        self._abandoned = set()


def _close_if_response(result: Any) -> None:
    """A response whose body has not been read keeps a connection of its client's pool."""
    if classify.response_status(result) is not None:
        close_response(0, result)
