"""The outcome of one attempt of a `Retry`, including an attempt that ended after its timeout.

A time limiter cannot stop a thread, so an attempt that timed out keeps running. It is then called
*abandoned* work, and `TimeLimitExceeded.abandoned` is its future. If that work succeeds during the
wait between attempts, another attempt would do it twice. `RetryState` uses these functions to find
the late outcome, and to use it in place of the timeout.
"""

from typing import Any, NamedTuple

from seawall.core import abandoned, classify
from seawall.core.error_notes import no_repeat_reason
from seawall.core.errors import Rejected, TimeLimitExceeded
from seawall.core.orm.errors import OutsideTransaction
from seawall.core.threads.offload import outcome_of

_POLICY_MODULES = ("seawall.core.", "seawall.policies.")
_MAY_HOLD_TIMEOUTS = (TimeLimitExceeded, BaseExceptionGroup)
_EARLIER_ATTEMPTS = "seawall_earlier_attempts"


class AttemptOutcome(NamedTuple):
    """The error that an attempt raised, or `None` and the result that it returned."""

    error: BaseException | None
    result: Any = None

    @property
    def value(self) -> Any:
        return self.result if self.error is None else self.error


def passed_only_policies(error: BaseException) -> bool:
    """Whether a policy raised `error`, and its traceback has no frame of the user's code."""
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(_POLICY_MODULES):
            return False
        entry = entry.tb_next
    return True


def is_plain_rejection(error: BaseException | None) -> bool:
    """Whether an attempt did nothing but ask policies, and one of them rejected it.

    Such an attempt is safe to repeat, and later attempts need not know of it. Under overload, most
    failed attempts are of this kind.
    """
    return (
        isinstance(error, Rejected)
        and not classify.has_history(error)
        and no_repeat_reason(error) is None
        and passed_only_policies(error)
        and classify.meaning_of(error).rejection
    )


def timeouts_behind(
    error: BaseException, work: abandoned.AbandonedWork | None
) -> list[TimeLimitExceeded]:
    """Return the timeouts that caused an attempt's `error`. `work` is what it abandoned."""
    if work is None and error.__cause__ is None and not isinstance(error, _MAY_HOLD_TIMEOUTS):
        return []
    found = abandoned.timeouts_in(error)
    if found or work is None:
        return found
    # An error in `__context__` may be an earlier call's, unless its work is this attempt's.
    own = [part.future for part in work.parts]
    return [each for each in abandoned.timeouts_in(error.__context__) if each.abandoned in own]


def late_outcome(timeout: TimeLimitExceeded) -> tuple[AttemptOutcome, bool]:
    """Return how the work behind `timeout` ended, and whether only policies were waiting for it.

    If other code was waiting, the work's result is not the result of the retried function.
    """
    is_direct, follows_work = True, False
    while True:
        is_direct = is_direct and passed_only_policies(timeout)
        future = timeout.abandoned
        if not future.done() or future.cancelled():
            return AttemptOutcome(timeout), is_direct
        if (error := future.exception()) is None:
            try:
                return AttemptOutcome(None, outcome_of(future)), is_direct
            except OutsideTransaction as lost_writes:
                return AttemptOutcome(lost_writes), is_direct
        follows_work = follows_work or _EARLIER_ATTEMPTS in vars(timeout) or not is_direct
        if not isinstance(error, TimeLimitExceeded) or error.abandoned is None:
            break
        timeout = error
    # `error` describes only the abandoned work. Other work may have run before the timeout.
    if follows_work and classify.is_rejection(error):
        return AttemptOutcome(timeout), is_direct
    if follows_work and not classify.is_permanent(error):
        classify.add_doubt(error)
    return AttemptOutcome(error), is_direct


def note_earlier_attempts(error: BaseException) -> None:
    """Tell a retry further out that a timeout came after attempts that ran."""
    for timeout in abandoned.timeouts_in(error):
        vars(timeout)[_EARLIER_ATTEMPTS] = True


def add_history(error: BaseException, earlier: BaseException) -> None:
    """Add `earlier` to the `__context__` chain of `error`, after its own attempt's errors."""
    older = {id(each) for each in _contexts(earlier)}
    own = [each for each in _contexts(error) if id(each) not in older]
    if own:
        BaseException.__setattr__(own[-1], "__context__", earlier)


def _contexts(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (older := chain[-1].__context__) is not None and not any(it is older for it in chain):
        chain.append(older)
    return chain
