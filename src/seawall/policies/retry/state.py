"""`RetryState`: decides after each attempt of a call whether another attempt follows.

`Retry` creates one for each call that needs it. Besides the settings, it applies these rules:
- An attempt that timed out may still be running on another thread. It is then *abandoned* work. No
  new attempt starts beside it, unless the user has set `idempotent`. If it ends during the wait,
  its *late* outcome is used.
- An attempt that has read from a *stream* argument (a file or an iterator) is not repeated.
- No wait starts if it would pass the deadline of an enclosing time limiter.
- The caller may get a *replacement*: another outcome than the last attempt's. For example, if
  attempt 1 fails and a breaker rejects attempt 2, the caller gets the error of attempt 1.

`wait` returns `Steps`: a generator that yields what it waits for, so that it can run on a thread or
in a task (`core/waits.py`).
"""

from types import TracebackType
from typing import Any

from seawall.core import abandoned, attempt_number, classify, deadline, waits
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND, nanos
from seawall.core.error_notes import add_note, no_repeat_reason
from seawall.core.errors import MaxRetriesExceeded, TimeLimitExceeded
from seawall.core.gate import NO_RESULT
from seawall.core.matchers import matches_all
from seawall.core.shapes import Args, Fn, Kwargs
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Park, Signal, Sleep, Steps
from seawall.policies import arguments
from seawall.policies.repeatable import ORDINARY, repeatable
from seawall.policies.responses import close_response
from seawall.policies.retry import outcomes
from seawall.policies.retry.base import RetryBase
from seawall.policies.retry.events import (
    RetryError,
    RetryIgnoredError,
    RetryScheduled,
    RetrySuccess,
)
from seawall.policies.retry.history import AttemptHistory
from seawall.policies.retry.logs import log_giving_up, log_retry
from seawall.policies.retry.outcomes import AttemptOutcome
from seawall.policies.retry.rules import asked_wait, is_retryable, wait_after

_WAIT_TOO_LONG = "it was asked to wait longer than max_retry_after"
_STILL_RUNNING = (
    "an attempt that timed out is still running. If two may run at once, set idempotent=True"
)
_SUCCEEDED_LATE = "a call that timed out then succeeded, and another attempt would repeat it"


class RetryState:
    """The attempts of one retried call. Functions, blocks and streams all use it.

    Call `start_attempt` before each attempt, and `after_error`, `after_result` or `interrupt` after
    it. Call `wait` between attempts. If `wait` returns false, or `has_replacement` is true, take
    the caller's outcome from `final_outcome`.

    An error's traceback refers to the frame that holds this object. To avoid a reference cycle,
    every path that ends the call drops the stored errors.
    """

    __slots__ = (
        "_abandoned",
        "_args",
        "_call",
        "_can_return",
        "_ends_at",
        "_fn",
        "_history",
        "_kwargs",
        "_last",
        "_next_wait",
        "_number",
        "_positions",
        "_replacement",
        "_retry",
        "_scope",
        "_settings",
        "_timeouts",
        "_traceback",
        "_was_rejected",
        "budget",
        "failures",
    )

    def __init__(
        self,
        retry: RetryBase,
        fn: Fn | None,
        args: Args,
        kwargs: Kwargs,
        *,
        can_return: bool = True,
        has_started: bool = False,
    ) -> None:
        """`can_return` is false for a block or a generator, whose result cannot be replaced."""
        self._retry, self._can_return = retry, can_return
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._call = repeatable(fn)
        self._settings = settings = retry.settings
        total = settings.max_total_duration
        self._ends_at = None if total is None else retry.clock.now() + nanos(total)
        self.budget = settings.budget
        if self.budget is not None:
            self.budget.record_call()
        self._positions: arguments.Positions = {}
        if fn is not None and not has_started and retry._takes_streams is not False:
            self._positions = arguments.positions(fn, args, kwargs)
            retry._note_streams(bool(self._positions))
        self.failures = self._next_wait = 0
        self._was_rejected = False
        self._number: attempt_number.AttemptNumber | None = None
        self._scope: abandoned.AbandonScope | None = None
        self._replacement: AttemptOutcome | None = None
        self._drop_errors()

    def _drop_errors(self) -> None:
        self._last: AttemptOutcome | None = None
        self._history: AttemptHistory | None = None
        self._traceback: TracebackType | None = None
        # The work that the latest attempt abandoned, and the timeouts that it failed with.
        self._abandoned: abandoned.AbandonedWork | None = None
        self._timeouts: list[TimeLimitExceeded] = []

    @property
    def has_replacement(self) -> bool:
        """Whether the caller gets another outcome than that of the last attempt."""
        return self._replacement is not None

    def start_attempt(self) -> None:
        """Start to watch for work that the attempt abandons, and set `current_attempt()`."""
        self._scope = abandoned.watch()
        if self._number is None and (self.failures or attempt_number.innermost() is not None):
            self._number = attempt_number.AttemptNumber(self.failures + 1)

    def _end_number(self, work: abandoned.AbandonedWork | None = None) -> None:
        """Stop applying the attempt's number, once the `work` that it abandoned has ended."""
        number, self._number = self._number, None
        if number is not None and work is not None:
            number.end_after(work)
        elif number is not None:
            number.end()

    def interrupt(self, interruption: BaseException) -> None:
        """Record a cancellation, or anything else that is not an `Exception`."""
        self._end_number(abandoned.find_abandoned(self._scope))
        if isinstance(interruption, UnfinishedResult):
            # The attempt has opened a stream, and will be judged by that.
            interruption.states[self._retry] = self
            self._can_return = False
        else:
            self._drop_errors()

    def after_error(self, error: Exception, *, repeatable: bool = True) -> bool:
        """Record an attempt that raised. Returns whether to retry."""
        # The traceback of an object that every attempt raises would grow without bound.
        if self._last is not None and error is self._last.error:
            BaseException.with_traceback(error, self._traceback)
        self._traceback = error.__traceback__
        self._end_attempt(AttemptOutcome(error))
        if self.failures and classify.is_in_failed_transaction(error):
            return self._ignore(error)
        if not (repeatable and is_retryable(self._settings, error) and self._call.may_repeat()):
            return self._ignore(error)
        return self._after_failure()

    def after_result(self, result: Any) -> bool:
        """Record an attempt that returned. Returns whether to retry."""
        self._end_number()
        if not self._is_bad(result):
            self._succeed()
            return False
        self._end_attempt(AttemptOutcome(None, result))
        if not self._after_failure():
            return False
        # While abandoned work runs, the caller may still get this result.
        if self._abandoned is None:
            self._discard(result)
        return True

    def wait(self) -> Steps[bool]:
        """Wait for the next attempt. Returns false if that attempt must not be made after all."""
        clock, last = self._retry.clock, self._last
        try:
            if self._abandoned is None and not self._timeouts:
                yield Sleep(clock, self._next_wait)
            elif not (yield from self._wait_for_abandoned()):
                if self.budget is not None:
                    self.budget.refund()
                self._replacement = self._replacement or last
                return False
        except BaseException:
            self._replacement = None
            self._drop_errors()
            raise
        self._end_wait()
        return True

    async def wait_async(self) -> bool:
        """Run `wait` in a task. The usual wait is only a sleep, which is quicker without steps."""
        if self._abandoned is not None or self._timeouts:
            return await waits.wait(self.wait())
        try:
            await self._retry.clock.sleep_async(self._next_wait)
        except BaseException:
            self._drop_errors()
            raise
        self._end_wait()
        return True

    def _end_wait(self) -> None:
        self._replacement = None
        if not self._was_rejected:
            assert self._last is not None
            self._history = self._history or AttemptHistory()
            self._history.add(self._last)

    def final_outcome(self) -> Any:
        """Return or raise the outcome that the caller gets."""
        assert self._replacement is not None
        (error, result), self._replacement = self._replacement, None
        if error is None:
            return result
        context = error.__context__
        try:
            raise error
        finally:
            # Raising inside a `with` block or an `except` clause overwrites this.
            BaseException.__setattr__(error, "__context__", context)
            del error, context

    def _is_bad(self, result: Any) -> bool:
        is_bad = self._settings.result_predicate
        return result is not NO_RESULT and is_bad is not None and bool(is_bad(result))

    def _discard(self, result: Any) -> None:
        if (consume := self._settings.consume_result_before_retry_attempt) is not None:
            consume(self.failures, result)

    def _succeed(self) -> None:
        if self.failures:
            next(self._retry._successes_with_retry)
            self._retry.emit(RetrySuccess, self.failures, self._last and self._last.error)
        else:
            next(self._retry._successes_without_retry)
        if self._scope is not None:
            self._scope.is_open = False
        self._drop_errors()

    def _end_attempt(self, outcome: AttemptOutcome) -> None:
        self._last, error = outcome, outcome.error
        work = abandoned.find_abandoned(self._scope, error, exclusive=True)
        if self._number is not None:
            self._end_number(work)
        timeouts = [] if error is None else outcomes.timeouts_behind(error, work)
        if (work is not None or timeouts) and self._may_overlap():
            work, timeouts = None, []
        self._abandoned, self._timeouts = work, timeouts

    def _may_overlap(self) -> bool:
        """Whether a new attempt may start while an abandoned one is still running."""
        # An HTTP request may be repeated only if it is safe to send twice.
        if self._call is not ORDINARY and self._call.may_repeat():
            return True
        # Two attempts cannot share one file, however harmless the call is.
        return self._settings.idempotent and not self._streams()

    def _streams(self) -> list[Any]:
        if self._fn is None:
            return []
        found = arguments.streams_in(self._fn, self._args, self._kwargs)
        self._retry._note_streams(bool(found))
        return found

    def _after_failure(self) -> bool:
        """Count a failed attempt and plan the wait. Returns whether to retry."""
        assert self._last is not None
        self.failures += 1
        if isinstance(delay := self._choose_wait(self._last), str):
            return self._give_up(delay)
        self._next_wait = delay
        log_retry(self._retry, self._fn, self.failures, self._last.error, delay)
        if self._retry.subscriptions:
            self._retry.emit(RetryScheduled, self.failures, delay / SECOND, *self._last)
        return True

    def _choose_wait(self, outcome: AttemptOutcome) -> int | str:
        """Return the nanoseconds until the next attempt, or the reason why there is none."""
        if self.failures >= self._settings.max_attempts:
            return "no attempts are left"
        self._was_rejected = outcomes.is_plain_rejection(outcome.error)
        # An attempt that still runs may yet succeed or read a stream, so check it after the wait.
        checks_now = not self._was_rejected and self._abandoned is None and not self._timeouts
        if checks_now and (reason := self._reason_not_to_repeat(outcome)) is not None:
            return self._explain(reason)
        clock, value = self._retry.clock, outcome.value
        asked = self._call.asked_wait(value) or 0.0
        delay = wait_after(self._settings, self.failures, value, clock.random, clock.wall, asked)
        if delay is None:
            return _WAIT_TOO_LONG
        if (reason := self._reason_not_to_wait(delay)) is not None:
            return reason
        # This check is last, so that the budget pays only for attempts that will be made.
        if self.budget is not None and not self.budget.try_spend(self._retry.name):
            return f"{self.budget.title} is spent"
        return delay

    def _reason_not_to_wait(self, delay: int) -> str | None:
        limit = deadline.current()
        if limit is not None and delay >= limit.left():
            return "the wait would pass the deadline"
        if self._ends_at is not None and self._retry.clock.now() + delay >= self._ends_at:
            return "the wait would pass max_total_duration"
        return None

    def _reason_not_to_repeat(self, outcome: AttemptOutcome) -> str | None:
        """Return why it is unsafe to repeat an attempt that has ended, or `None` if it is safe."""
        if not self._call.may_repeat():
            return "the call cannot be repeated"
        error = outcome.error
        if (reason := no_repeat_reason(error)) is not None:
            return reason
        if (
            error is not None
            and outcomes.passed_only_policies(error)
            and classify.is_rejection(error)
        ):
            return None
        for stream in self._streams():
            if arguments.was_used(stream, self._positions):
                return (
                    f"an argument, a {type(stream).__name__}, has been read from or written to, "
                    "so another attempt would miss the consumed part. Pass the data itself, or "
                    "open it inside the function or inside `for attempt in retry:`"
                )
        return None

    def _wait_for_abandoned(self) -> Steps[bool]:
        """Wait for the work that the last attempt abandoned. Returns whether to retry."""
        clock, work = self._retry.clock, self._abandoned
        wait_until, has_slept = clock.now() + self._next_wait, False
        if work is not None and clock is SYSTEM_CLOCK:
            ended = Signal()
            work.add_done_callback(lambda _: ended.set())
            yield Park(clock, ended, wait_until)
        elif work is not None:
            # A manual clock advances only during a sleep, so a wait with a timeout would not end.
            yield Sleep(clock, self._next_wait)
            has_slept = True
        if work is not None and not work.done():
            return self._give_up(self._explain(_STILL_RUNNING))
        if not all(map(self._accept_late, self._timeouts)):
            return False
        assert self._last is not None
        value = self._last.value
        asked = asked_wait(self._settings, value, clock.wall, self._call.asked_wait(value) or 0.0)
        if (reason := self._reason_not_to_repeat(self._last)) is not None:
            return self._give_up(self._explain(reason))
        if asked > self._settings.max_retry_after:
            return self._give_up(_WAIT_TOO_LONG)
        delay = max(0 if has_slept else wait_until - clock.now(), nanos(asked), 0)
        if (reason := self._reason_not_to_wait(delay)) is not None:
            return self._give_up(reason)
        if self._last.error is None:
            self._discard(value)
        if delay:
            yield Sleep(clock, delay)
        return True

    def _accept_late(self, timeout: TimeLimitExceeded) -> bool:
        """Use the outcome of work that ended after `timeout`. Returns whether to retry."""
        assert self._last is not None
        late, is_direct = outcomes.late_outcome(timeout)
        is_whole_error = self._last.error is timeout
        if not isinstance(late.error, Exception):
            # A stream that opened late has been closed, so its call cannot go on.
            is_usable = self._can_return and not isinstance(late.error, UnfinishedResult)
            if not (is_whole_error and is_direct and is_usable):
                return self._give_up(self._explain(_SUCCEEDED_LATE))
            if late.error is None and self._is_bad(late.result):
                self._last = self._replacement = late
                return True
            self.failures -= 1
            self._replacement = late
            self._last = None if self._history is None else self._history.last_real
            if late.error is None:
                self._succeed()
            else:
                self.interrupt(late.error)
            return False
        if is_whole_error:
            self._last = self._replacement = late
        if is_retryable(self._settings, late.error) or self._is_same_timeout(late.error):
            if not is_whole_error and (reason := self._reason_not_to_repeat(late)) is not None:
                return self._give_up(self._explain(reason))
            return True
        return self._ignore(late.error)

    def _is_same_timeout(self, error: Exception) -> bool:
        """Whether `error` is a client's own timeout, which `remaining()` set to our deadline."""
        ignored = matches_all(error, self._settings.ignore_exceptions)
        return classify.is_timeout(error) and not ignored and not classify.forbids_retry(error)

    def _explain(self, reason: str) -> str:
        """Add `reason` to the error as a note, because the settings do not explain this stop."""
        if self._last is not None and self._last.error is not None:
            note = f"{self._retry.title} did not repeat the call: {reason}."
            add_note(self._last.error, note)
        return reason

    def _ignore(self, error: Exception) -> bool:
        """End the call because `error` is not one to retry. Returns false."""
        # Resilience4j counts this call as "without retry", however many attempts it had.
        next(self._retry._failures_without_retry)
        self._retry.emit(RetryIgnoredError, error)
        self._stop()
        return False

    def _give_up(self, reason: str) -> bool:
        """End the call although its failure could be retried, and log `reason`. Returns false."""
        assert self._last is not None
        retry, (error, result) = self._retry, self._last
        next(retry._failures_with_retry)
        log_giving_up(retry, self._fn, self.failures, error, reason)
        retry.emit(RetryError, self.failures, error)
        self._stop()
        if error is None and self._settings.fail_after_max_attempts:
            raise self._no_good_result(result)
        return False

    def _stop(self) -> None:
        """Choose the caller's outcome, so that it hides nothing that an earlier attempt did."""
        assert self._last is not None
        error, history = self._last.error, self._history
        self._drop_errors()
        if error is None or history is None:
            return
        if (real := history.outcome_hidden_by(error)) is not None:
            rejection = f"the next attempt was rejected ({type(error).__name__})"
            self._replacement = self._in_place_of_rejection(real)
            if (error := self._replacement.error) is None:
                return
            add_note(error, f"{self._retry.title} gave up: {rejection}.")
        history.mark(error)

    def _in_place_of_rejection(self, real: AttemptOutcome) -> AttemptOutcome:
        """Return what the caller gets for `real`, the last attempt that no policy rejected."""
        settings = self._settings
        # A closed response still has its status, its headers and whatever was read of it.
        consume = settings.consume_result_before_retry_attempt
        is_usable = self._can_return and consume in (None, close_response)
        if real.error is None and (settings.fail_after_max_attempts or not is_usable):
            return AttemptOutcome(self._no_good_result(real.result))
        return real

    def _no_good_result(self, result: Any) -> MaxRetriesExceeded:
        return MaxRetriesExceeded(
            f"{self._retry.title} got no good result in {self.failures} attempts",
            policy=self._retry.name,
            attempts=self.failures,
            result=result,
        )
