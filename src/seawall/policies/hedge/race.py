"""Runs the attempts of one hedged call, and chooses the outcome that the caller gets.

A *hedge* is an extra attempt that starts while a slow first attempt is still running. `Hedge`
creates one `Race` for each call. The first good result or final error wins. The losers are
cancelled if they are tasks. Threads cannot be cancelled, so they are reported as abandoned.

See `core/waits.py` for `Steps`, and `core/unfinished.py` for `UnfinishedResult`.
"""

from contextlib import suppress
from typing import Any

from seawall.core import abandoned, cancellation, classify, deadline
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.effects import note_possible_effect
from seawall.core.shapes import Link
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Park, Signal, Sleep, Steps
from seawall.policies.budget.policy import CreditScope
from seawall.policies.hedge.base import Call, HedgeBase
from seawall.policies.responses import is_transient_response

# A cancelled task that has nothing to wait for ends within this many event loop iterations.
_TURNS_TO_STOP = 5


class Race:
    """The attempts of one hedged call. `launch(*call)` starts one, and returns its future or task.

    Only the caller's thread or task reads and changes this object, so it needs no lock. An attempt
    that ends only sets a signal.
    """

    def __init__(self, hedge: HedgeBase, launch: Link, call: Call, *, can_cancel: bool) -> None:
        self._call = call
        self._hedge, self._launch, self._can_cancel = hedge, launch, can_cancel
        self._settings = hedge.settings
        self._started = hedge.clock.now()
        self._attempts: list[Any] = []
        self._running: list[Any] = []
        self._attempt_ended = Signal()
        self._has_cancelled = False

    def run(self, delay: int | None) -> Steps[Any]:
        """Return the finished attempt that wins. `delay` is the nanoseconds between attempts."""
        chosen = interruption = None
        try:
            # Inside the scope, an inner retry does not add this call to the budget again.
            with CreditScope(self._settings.budget):
                winner = yield from self._choose(delay)
            self._report_doubt(winner)
            if self._can_cancel:
                yield from self._stop_losers()
            chosen = winner
        except BaseException as error:
            interruption = error
            # Inner policies must see the cancellation while its deadline is still active.
            if self._can_cancel and not isinstance(error, GeneratorExit):
                yield from self._cancel_and_wait()
            raise
        finally:
            self._cancel_running()
            for attempt in self._attempts:
                if attempt is not chosen:
                    self._hedge.discard_attempt(attempt)
                # `GeneratorExit` may come from the garbage collector, which runs in the context of
                # an unrelated call. That call must not be recorded as abandoning this attempt.
                if not isinstance(interruption, GeneratorExit):
                    abandoned.abandon(attempt, interruption, may_overlap=True)
            interruption = None
            # Each attempt's callback refers to this object, so break the reference cycle.
            self._attempts, self._running = [], []
        return chosen

    def _choose(self, delay: int | None) -> Steps[Any]:
        """Start attempts as they become due, and return the first whose outcome is final."""
        hedge, clock = self._hedge, self._hedge.clock
        self._start()
        due = None if delay is None else self._started + delay
        while True:
            # Created before the check, so that an attempt that ends in between is not missed.
            self._attempt_ended = Signal()
            for attempt in [each for each in self._running if each.done()]:
                self._running.remove(attempt)
                if self._is_final(attempt):
                    return attempt
            if not self._running:
                # All attempts failed. Prefer one that ran, because a rejection would tell the
                # caller that the function never ran.
                ran = (each for each in self._attempts if not _was_rejected(each))
                return next(ran, self._attempts[0])
            if not (yield Park(clock, self._attempt_ended, due)):
                number, due = len(self._attempts), None
                if self._should_hedge() and hedge.try_start_hedge(
                    number, self._started, self._call
                ):
                    # The process may be out of threads, and the first attempt may still answer.
                    with suppress(RuntimeError):
                        self._start()
                    if delay is not None and number < self._settings.max_hedges:
                        due = clock.now() + delay

    def _start(self) -> None:
        attempt = self._launch(*self._call)
        self._attempts.append(attempt)
        self._running.append(attempt)
        attempt.add_done_callback(lambda _: self._attempt_ended.set())

    def _should_hedge(self) -> bool:
        """Whether time is left and no attempt has failed. A failure is for a retry to handle."""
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
        self._hedge.record_winner(number, self._started, overtook=not first.done())
        return True

    def _report_doubt(self, winner: Any) -> None:
        """Record if a losing attempt may have taken effect, even if the winner had none."""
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
        """Cancel the losers, and yield briefly so that they release their permits."""
        self._cancel_running()
        for _ in range(_TURNS_TO_STOP):
            if all(attempt.done() for attempt in self._running):
                return
            yield Sleep(SYSTEM_CLOCK, 0)  # One iteration of the event loop.

    def _cancel_and_wait(self) -> Steps[None]:
        self._cancel_running()
        while True:
            self._attempt_ended = Signal()
            if all(attempt.done() for attempt in self._running):
                return
            yield Park(self._hedge.clock, self._attempt_ended)


def _error_of(attempt: Any) -> BaseException | None:
    return attempt.exception() if attempt.done() and not attempt.cancelled() else None


def _was_rejected(attempt: Any) -> bool:
    return (error := _error_of(attempt)) is not None and classify.is_rejection(error)


def _may_have_taken_effect(attempt: Any) -> bool:
    return (error := _error_of(attempt)) is None or classify.may_have_taken_effect(error)
