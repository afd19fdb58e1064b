"""The attempts of one hedged call: when to start another, and whose outcome is the answer."""

from contextlib import suppress
from typing import Any

from seawall.core import abandoned, cancellation, classify, deadline
from seawall.core.effects import note_possible_effect
from seawall.core.shapes import Link
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Park, Signal, Steps
from seawall.policies.budget.policy import CreditScope
from seawall.policies.hedge.base import Call, HedgeBase
from seawall.policies.responses import is_transient_response

# A cancelled task that has nothing to wait for ends within this many turns of the event loop.
_TURNS_TO_STOP = 5


class _NextTurn:
    """A wait for one turn of the event loop."""

    def block(self) -> None:
        return None

    async def wait(self) -> None:
        import asyncio

        await asyncio.sleep(0)


class Race:
    """`launch(*call)` starts an attempt and returns its future or task.

    Only the caller's thread or task reads and decides. An attempt that ends just wakes it.
    """

    __slots__ = (
        "_attempts",
        "_call",
        "_can_cancel",
        "_has_cancelled",
        "_hedge",
        "_launch",
        "_news",
        "_running",
        "_settings",
        "_started",
    )

    def __init__(self, hedge: HedgeBase, launch: Link, call: Call, *, can_cancel: bool) -> None:
        self._call = call
        self._hedge, self._launch, self._can_cancel = hedge, launch, can_cancel
        self._settings = hedge.settings
        self._started = hedge.clock.now()
        self._attempts: list[Any] = []
        self._running: list[Any] = []
        self._news = Signal()
        self._has_cancelled = False

    def run(self, delay: int | None) -> Steps[Any]:
        """Give the finished attempt whose outcome the caller gets."""
        chosen = interruption = None
        try:
            with CreditScope(self._settings.budget):
                winner = yield from self._choose(delay)
            self._report_doubt(winner)
            if self._can_cancel:
                yield from self._stop_losers()
            chosen = winner
        except BaseException as error:
            interruption = error
            # Policies inside must see the cancellation while the deadline that caused it stands.
            if self._can_cancel and not isinstance(error, GeneratorExit):
                yield from self._unwind()
            raise
        finally:
            self._cancel_running()
            for attempt in self._attempts:
                if attempt is not chosen:
                    self._hedge._abandon(attempt)
                # The garbage collector closes a coroutine in the context of some unrelated call.
                if not isinstance(interruption, GeneratorExit):
                    abandoned.abandon(attempt, interruption, may_overlap=True)
            interruption = None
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
                # A refusal says that the call never ran, which is untrue if another attempt did.
                ran = (each for each in self._attempts if not _was_refused(each))
                return next(ran, self._attempts[0])
            if not (yield Park(clock, self._news, due)):
                number, due = len(self._attempts), None
                if self._is_wanted() and hedge._permit(number, self._started, self._call):
                    # The process may be out of threads, and the first attempt may still answer.
                    with suppress(RuntimeError):
                        self._start()
                    if delay is not None and number < self._settings.max_hedges:
                        due = clock.now() + delay

    def _start(self) -> None:
        attempt = self._launch(*self._call)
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
        error = attempt.exception()
        if error is None:
            if (self._settings.result_predicate or is_transient_response)(attempt.result()):
                return False
        elif not isinstance(error, Exception | UnfinishedResult):
            return True
        elif isinstance(error, Exception) and not classify.is_definite(error):
            return classify.forbids_retry(error)
        number, first = self._attempts.index(attempt), self._attempts[0]
        self._hedge._answered(number, self._started, overtook=not first.done())
        return True

    def _report_doubt(self, winner: Any) -> None:
        """The winner's outcome may say that nothing happened, but it cannot speak for the rest."""
        if any(each is not winner and _may_have_taken_effect(each) for each in self._attempts):
            note_possible_effect()
            if isinstance(error := _error_of(winner), Exception):
                classify.add_doubt(error)

    def _cancel_running(self) -> None:
        # Only once, because a second cancellation would interrupt the clean-up after the first.
        if self._can_cancel and not self._has_cancelled:
            self._has_cancelled = True
            for attempt in self._running:
                cancellation.cancel(attempt)

    def _stop_losers(self) -> Steps[None]:
        """Let the losers end if they can at once, so the next call finds their permits free."""
        self._cancel_running()
        for _ in range(_TURNS_TO_STOP):
            if all(attempt.done() for attempt in self._running):
                return
            yield _NextTurn()

    def _unwind(self) -> Steps[None]:
        self._cancel_running()
        while True:
            self._news = Signal()
            if all(attempt.done() for attempt in self._running):
                return
            yield Park(self._hedge.clock, self._news)


def _error_of(attempt: Any) -> BaseException | None:
    return attempt.exception() if attempt.done() and not attempt.cancelled() else None


def _was_refused(attempt: Any) -> bool:
    return (error := _error_of(attempt)) is not None and classify.is_refusal(error)


def _may_have_taken_effect(attempt: Any) -> bool:
    return (error := _error_of(attempt)) is None or classify.may_have_taken_effect(error)
