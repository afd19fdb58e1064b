"""The state of one retried call: after each attempt, decides whether another follows."""

from types import TracebackType
from typing import Any

from seawall.core import abandoned, classify, deadline
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND, nanos
from seawall.core.error_notes import add_note, no_repeat_reason
from seawall.core.errors import MaxRetriesExceeded, TimeLimitExceeded
from seawall.core.gate import NO_RESULT
from seawall.core.log import log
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
from seawall.policies.retry.outcomes import AttemptOutcome
from seawall.policies.retry.rules import asked_wait, is_retryable, wait_after

_ASKED_TOO_MUCH = "it was asked to wait longer than max_retry_after"
_STILL_RUNNING = (
    "an attempt that timed out is still running. If two may run at once, set idempotent=True"
)
_SUCCEEDED_LATE = "a call that timed out then succeeded, and another attempt would repeat it"


class RetryState:
    """The attempts of one call.

    Call `start_attempt` before each, and `after_error`, `after_result` or `interrupt` after it.
    The first two return whether to go on, and so does `wait`, which comes between attempts. When
    `wait` returns false, or `has_replacement` is true, the caller's outcome comes from `conclude`.

    An error's traceback holds the frame that holds this object, so every way out drops the errors.
    """

    __slots__ = (
        "_args",
        "_call",
        "_ends",
        "_final",
        "_fn",
        "_history",
        "_kwargs",
        "_last",
        "_pause",
        "_positions",
        "_retry",
        "_returns",
        "_scope",
        "_settings",
        "_timeouts",
        "_traceback",
        "_unfinished",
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
        returns: bool = True,
        has_started: bool = False,
    ) -> None:
        """`returns` is false for a block or a generator, which cannot be given another result."""
        self._retry, self._returns = retry, returns
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._call = repeatable(fn)
        self._settings = settings = retry.settings
        total = settings.max_total_duration
        self._ends = None if total is None else retry.clock.now() + nanos(total)
        self.budget = settings.budget
        if self.budget is not None:
            self.budget.record_call()
        self._positions: arguments.Positions = {}
        if fn is not None and not has_started and retry._takes_streams is not False:
            self._positions = arguments.positions(fn, args, kwargs)
            retry._note_streams(bool(self._positions))
        self.failures = self._pause = 0
        self._scope: abandoned.AbandonScope | None = None
        self._final: AttemptOutcome | None = None
        self._forget()

    def _forget(self) -> None:
        self._last: AttemptOutcome | None = None
        self._history: AttemptHistory | None = None
        self._traceback: TracebackType | None = None
        # What the latest attempt left running, and the timeouts that it failed with.
        self._unfinished: abandoned.AbandonedWork | None = None
        self._timeouts: list[TimeLimitExceeded] = []

    @property
    def has_replacement(self) -> bool:
        return self._final is not None

    def start_attempt(self) -> None:
        self._scope = abandoned.watch()

    def interrupt(self, interruption: BaseException) -> None:
        """The call was cancelled, or ended in something else that is not an `Exception`."""
        abandoned.left_running(self._scope)
        if isinstance(interruption, UnfinishedResult):
            # The attempt has opened a stream, and will be judged by that.
            interruption.states[self._retry] = self
            self._returns = False
        else:
            self._forget()

    def after_error(self, error: Exception, *, repeatable: bool = True) -> bool:
        # The traceback of an object that every attempt raises would grow without bound.
        if self._last is not None and error is self._last.error:
            BaseException.with_traceback(error, self._traceback)
        self._traceback = error.__traceback__
        self._end_attempt(AttemptOutcome(error))
        if self._history is not None and classify.is_in_failed_transaction(error):
            return self._ignore(error)
        if not (repeatable and is_retryable(self._settings, error) and self._call.may_repeat()):
            return self._ignore(error)
        return self._after_failure()

    def after_result(self, result: Any) -> bool:
        if not self._is_bad(result):
            self._succeed()
            return False
        self._end_attempt(AttemptOutcome(None, result))
        if not self._after_failure():
            return False
        # Otherwise the caller may yet get this result.
        if self._unfinished is None:
            self._discard(result)
        return True

    def wait(self) -> Steps[bool]:
        """Wait for the next attempt. Returns false if there is to be none after all."""
        clock, last = self._retry.clock, self._last
        try:
            if self._unfinished is None and not self._timeouts:
                yield Sleep(clock, self._pause)
            elif not (yield from self._wait_for_abandoned()):
                if self.budget is not None:
                    self.budget.refund()
                self._final = self._final or last
                return False
        except BaseException:
            self._final = None
            self._forget()
            raise
        self._final = None
        assert self._last is not None
        self._history = self._history or AttemptHistory()
        self._history.add(self._last)
        return True

    def conclude(self) -> Any:
        """Return or raise the outcome that the caller gets."""
        assert self._final is not None
        (error, result), self._final = self._final, None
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
            next(self._retry._succeeded_later)
            self._retry.emit(RetrySuccess, self.failures, self._last and self._last.error)
        else:
            next(self._retry._succeeded_at_once)
        if self._scope is not None:
            self._scope.is_open = False
        self._forget()

    def _end_attempt(self, outcome: AttemptOutcome) -> None:
        self._last, error = outcome, outcome.error
        work = abandoned.left_running(self._scope, error, exclusive=True)
        timeouts = [] if error is None else outcomes.timeouts_behind(error, work)
        if (work is not None or timeouts) and self._may_overlap():
            work, timeouts = None, []
        self._unfinished, self._timeouts = work, timeouts

    def _may_overlap(self) -> bool:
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
        assert self._last is not None
        self.failures += 1
        if isinstance(plan := self._plan(self._last), str):
            return self._give_up(plan)
        self._pause = plan
        self._retry.emit(RetryScheduled, self.failures, plan / SECOND, *self._last)
        return True

    def _plan(self, outcome: AttemptOutcome) -> int | str:
        """The wait before the next attempt, or the reason why there is none."""
        if self.failures >= self._settings.max_attempts:
            return "no attempts are left"
        # An attempt that still runs may succeed, or do more harm, so that is judged after the wait.
        is_over = self._unfinished is None and not self._timeouts
        if is_over and (objection := self._objection(outcome)) is not None:
            return self._explain(objection)
        clock, value = self._retry.clock, outcome.value
        asked = self._call.asked_wait(value) or 0.0
        pause = wait_after(self._settings, self.failures, value, clock.random, clock.wall, asked)
        if pause is None:
            return _ASKED_TOO_MUCH
        if (reason := self._too_long(pause)) is not None:
            return reason
        # Last, so that the budget pays only for attempts that will be made.
        if self.budget is not None and not self.budget.try_spend(self._retry.name):
            return f"{self.budget.title} is spent"
        return pause

    def _too_long(self, pause: int) -> str | None:
        limit = deadline.current()
        if limit is not None and pause >= limit.left():
            return "the wait would pass the deadline"
        if self._ends is not None and self._retry.clock.now() + pause >= self._ends:
            return "the wait would pass max_total_duration"
        return None

    def _objection(self, outcome: AttemptOutcome) -> str | None:
        """Why it would be wrong to repeat an attempt that has ended, if it would."""
        if not self._call.may_repeat():
            return "the call cannot be repeated"
        error = outcome.error
        if (reason := no_repeat_reason(error)) is not None:
            return reason
        if (
            error is not None
            and classify.is_refusal(error)
            and outcomes.passed_only_policies(error)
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
        """Spend the wait on what the last attempt left running, and judge how that ended."""
        clock, work = self._retry.clock, self._unfinished
        ends, has_slept = clock.now() + self._pause, False
        if work is not None and clock is SYSTEM_CLOCK:
            ended = Signal()
            work.add_done_callback(lambda _: ended.set())
            yield Park(clock, ended, ends)
        elif work is not None:
            # A test's clock moves when it is slept on, and would stand still during a timeout.
            yield Sleep(clock, self._pause)
            has_slept = True
        if work is not None and not work.done():
            return self._give_up(self._explain(_STILL_RUNNING))
        if not all(map(self._accept_late, self._timeouts)):
            return False
        assert self._last is not None
        value = self._last.value
        asked = asked_wait(self._settings, value, clock.wall, self._call.asked_wait(value) or 0.0)
        if (objection := self._objection(self._last)) is not None:
            return self._give_up(self._explain(objection))
        if asked > self._settings.max_retry_after:
            return self._give_up(_ASKED_TOO_MUCH)
        pause = max(0 if has_slept else ends - clock.now(), nanos(asked), 0)
        if (reason := self._too_long(pause)) is not None:
            return self._give_up(reason)
        if self._last.error is None:
            self._discard(value)
        if pause:
            yield Sleep(clock, pause)
        return True

    def _accept_late(self, timeout: TimeLimitExceeded) -> bool:
        """Count the outcome of work that ended after `timeout`. Returns whether to go on."""
        assert self._last is not None
        late, is_direct = outcomes.late_outcome(timeout)
        is_whole_error = self._last.error is timeout
        if not isinstance(late.error, Exception):
            # A stream that opened late has been closed, so its call cannot go on.
            is_usable = self._returns and not isinstance(late.error, UnfinishedResult)
            if not (is_whole_error and is_direct and is_usable):
                return self._give_up(self._explain(_SUCCEEDED_LATE))
            if late.error is None and self._is_bad(late.result):
                self._last = self._final = late
                return True
            self.failures -= 1
            self._final = late
            self._last = None if self._history is None else self._history.last_real
            if late.error is None:
                self._succeed()
            else:
                self.interrupt(late.error)
            return False
        if is_whole_error:
            self._last = self._final = late
        if is_retryable(self._settings, late.error) or self._is_same_timeout(late.error):
            if not is_whole_error and (objection := self._objection(late)) is not None:
                return self._give_up(self._explain(objection))
            return True
        return self._ignore(late.error)

    def _is_same_timeout(self, error: Exception) -> bool:
        """A client that is given `remaining()` raises its own timeout at the deadline."""
        ignored = matches_all(error, self._settings.ignore_exceptions)
        return classify.is_timeout(error) and not ignored and not classify.forbids_retry(error)

    def _explain(self, reason: str) -> str:
        """Add `reason` to the error, for a stop that the settings would not lead one to expect."""
        if self._last is not None and self._last.error is not None:
            note = f"{self._retry.title} did not repeat the call: {reason}."
            add_note(self._last.error, note)
        return reason

    def _ignore(self, error: Exception) -> bool:
        # Resilience4j files such a call under "without retry", however many attempts it had.
        next(self._retry._failed_at_once)
        self._retry.emit(RetryIgnoredError, error)
        self._stop()
        return False

    def _give_up(self, reason: str) -> bool:
        assert self._last is not None
        retry, (error, result) = self._retry, self._last
        next(retry._failed_later)
        cause = "a bad result" if error is None else type(error).__name__
        log.warning("%s gave up on %s at attempt %d: %s", retry.title, cause, self.failures, reason)
        retry.emit(RetryError, self.failures, error)
        self._stop()
        if error is None and self._settings.fail_after_max_attempts:
            raise self._no_good_result(result)
        return False

    def _stop(self) -> None:
        """Choose the caller's outcome, so that it hides nothing that an earlier attempt did."""
        assert self._last is not None
        error, history = self._last.error, self._history
        self._forget()
        if error is None or history is None:
            return
        if (real := history.outcome_hidden_by(error)) is not None:
            refusal = f"the next attempt was refused ({type(error).__name__})"
            self._final = self._in_place_of_refusal(real)
            if (error := self._final.error) is None:
                return
            add_note(error, f"{self._retry.title} gave up: {refusal}.")
        history.mark(error)

    def _in_place_of_refusal(self, real: AttemptOutcome) -> AttemptOutcome:
        settings = self._settings
        # A closed response still has its status, its headers and whatever was read of it.
        consume = settings.consume_result_before_retry_attempt
        is_usable = self._returns and consume in (None, close_response)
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
