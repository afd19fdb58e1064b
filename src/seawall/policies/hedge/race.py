"""The attempts of one hedged call: when to start another, and whose outcome is the answer."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from seawall.core import deadline
from seawall.core.errors import PermanentError
from seawall.core.waiting import Park, Signal, Steps
from seawall.policies.budget import Credited
from seawall.policies.offloading import outcome_of

if TYPE_CHECKING:
    from seawall.policies.hedge.policy import Hedge


class Race:
    """`launch()` starts an attempt and gives its future or task.

    Only the caller's thread or task reads and decides. An attempt that ends just wakes it.
    """

    __slots__ = ("_attempts", "_hedge", "_launch", "_news", "_running", "_settings", "_started")

    def __init__(self, hedge: "Hedge", launch: Callable[[], Any]) -> None:
        self._hedge, self._launch = hedge, launch
        self._settings = hedge.settings
        self._started = hedge.clock.now()
        self._attempts: list[Any] = []
        self._running: list[Any] = []
        self._news = Signal()

    def run(self, delay: int | None, *, can_cancel: bool) -> Steps[Any]:
        """Give the finished attempt whose outcome the caller gets."""
        chosen = None
        try:
            with Credited(self._settings.budget):
                chosen = yield from self._choose(delay)
        except BaseException as error:
            # Policies inside must see the cancellation while the deadline that caused it stands.
            if can_cancel and not isinstance(error, GeneratorExit):
                yield from self._unwind()
            raise
        finally:
            for attempt in self._attempts:
                if attempt is not chosen:
                    self._hedge._abandon(attempt)
            # Each attempt's callback holds this object: do not close the cycle.
            self._attempts, self._running = [], []
        return chosen

    def _choose(self, delay: int | None) -> Steps[Any]:
        hedge, clock = self._hedge, self._hedge.clock
        self._start()
        due = None if delay is None else self._started + delay
        while True:
            # Made before looking, so that an attempt that ends in between is not missed.
            self._news = Signal()
            for attempt in [each for each in self._running if each.done()]:
                self._running.remove(attempt)
                if self._is_final(attempt):
                    return attempt
            if not self._running:
                # A hedge's own failure is often just a full bulkhead, which explains less.
                return self._attempts[0]
            if not (yield Park(clock, self._news, due)):
                number, due = len(self._attempts), None
                if self._is_wanted() and hedge._permit(number, self._started):
                    # The process may be out of threads, and the first attempt may still answer.
                    with suppress(RuntimeError):
                        self._start()
                    if delay is not None and number < self._settings.max_hedges:
                        due = clock.now() + delay

    def _start(self) -> None:
        attempt = self._launch()
        self._attempts.append(attempt)
        self._running.append(attempt)
        attempt.add_done_callback(lambda _: self._news.set())

    def _is_wanted(self) -> bool:
        """Hedges are for slowness. What follows a failure is for a retry to say, with its waits."""
        limit = deadline.current()
        in_time = limit is None or limit.left() > 0
        return in_time and not any(attempt.done() for attempt in self._attempts)

    def _is_final(self, attempt: Any) -> bool:
        """Whether a finished attempt ends the race."""
        if attempt.cancelled():
            return False
        if (error := attempt.exception()) is not None:
            return isinstance(error, PermanentError) or not isinstance(error, Exception)
        is_bad = self._settings.result_predicate
        if is_bad is not None and is_bad(outcome_of(attempt)):
            return False
        self._hedge._answered(self._attempts.index(attempt), self._started)
        return True

    def _unwind(self) -> Steps[None]:
        for attempt in self._running:
            attempt.cancel()
        while True:
            self._news = Signal()
            if all(attempt.done() for attempt in self._running):
                return
            yield Park(self._hedge.clock, self._news)
