"""The hedge: a second attempt beside a slow first one."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from seawall.core import atomics, classify
from seawall.core.clock import Clock
from seawall.core.durations import SECOND, nanos
from seawall.core.guard import Guard, chain
from seawall.core.log import Throttle, log_failure
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, name_of
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import OffloadedCall, outcome_of, start_task
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import block, wait
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.hedge.delay import BATCH, LatencyTracker
from seawall.policies.hedge.events import HedgeStarted, HedgeSuppressed, HedgeWon
from seawall.policies.hedge.race import Call, Race
from seawall.policies.hedge.settings import HedgeKeywords, HedgeMetrics, HedgeSettings
from seawall.policies.repeatable import repeatable
from seawall.policies.retry.arguments import streams_in
from seawall.policies.retry.outcomes import close_response

_BURST = 10
_LOG_THROTTLE = Throttle(per_minute=5)


class Hedge(Policy[HedgeSettings]):
    """Starts a call again while it is still running, if it is slow, and takes the first answer.

    Use it only for calls that are safe to make twice. A losing coroutine is cancelled. A plain
    function runs on another thread, and one that loses runs to its end.
    """

    __slots__ = (
        "_abandoned",
        "_allowance",
        "_delay",
        "_latencies",
        "_suppressed",
        "_won",
    )

    kind = "hedge"
    settings_type = HedgeSettings
    repeats_calls = True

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

    def check_function(self, fn: Fn, shape: Shape) -> None:
        if shape not in (Shape.PLAIN, Shape.COROUTINE):
            raise TypeError(
                f"{self.title} cannot race the {shape.value} {name_of(fn)} against itself. "
                "Hedge the calls inside it."
            )

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)
        if shape is Shape.COROUTINE:
            return self._async_link(inner)

        def launch(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            job = OffloadedCall(partial(inner, fn, args, kwargs))
            THREAD_CACHE.start(job)
            return job.future

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            self.check_function(fn, shape)
            if not repeatable(fn).may_overlap():
                return inner(fn, args, kwargs)
            race = Race(self, launch, (fn, args, kwargs), can_cancel=False)
            return outcome_of(block(race.run(self._begin())))

        return link

    def _async_link(self, inner: Link) -> Link:
        def launch(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            return start_task(inner(fn, args, kwargs))

        async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            if not repeatable(fn).may_overlap():
                return await inner(fn, args, kwargs)
            race = Race(self, launch, (fn, args, kwargs), can_cancel=True)
            return outcome_of(await wait(race.run(self._begin())))

        return link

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
        elif _has_single_user_argument(*call):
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


def _has_single_user_argument(fn: Fn, args: Args, kwargs: Kwargs) -> bool:
    """Whether two attempts would share a file, an iterator, or a database session or cursor."""
    return bool(streams_in(fn, args, kwargs)) or any(
        hasattr(type(value), "rollback") or hasattr(type(value), "fetchone")
        for value in (*args, *kwargs.values())
    )
