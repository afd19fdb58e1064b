"""A time limit that lasts until a response starts.

Later a 504 could no longer be sent, and a download or an event stream would be cut off.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from seawall.core.errors import TimeLimitExceeded
from seawall.core.threads.offload import FutureLike, await_within_deadline, outcome_of
from seawall.core.waits import Steps
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.permits import RequestPermits


@contextmanager
def deadline_of(timers: Sequence[TimeLimiter], permits: RequestPermits) -> Iterator[None]:
    """Set the deadline and keep the time limiters' books. Interrupts nothing."""
    with ExitStack() as stack:
        for timer in timers:
            stack.enter_context(_counted(timer, permits))
        yield


@contextmanager
def _counted(timer: TimeLimiter, permits: RequestPermits) -> Iterator[None]:
    countdown = timer.start_countdown(None)
    try:
        yield
    except BaseException as error:
        timer.end_countdown(countdown, error if permits.is_abandoned else _without_work(error))
        raise
    timer.end_countdown(countdown, None)


def _without_work(error: BaseException) -> BaseException:
    """A call that the application abandoned must not count toward `max_abandoned_calls` here."""
    if not isinstance(error, TimeLimitExceeded) or error.abandoned is None:
        return error
    return TimeLimitExceeded(str(error), policy=error.policy, limit=error.limit)


def await_start(
    started: FutureLike, work: FutureLike, timer: TimeLimiter, permits: RequestPermits
) -> Steps[None]:
    """Wait for `started`, which is set when the response starts or `work` ends without one."""
    try:
        yield from await_within_deadline(started, lambda: None, timer.clock)
    except BaseException as error:
        ended = permits.keep_until_done(work)
        if isinstance(error, TimeLimitExceeded):
            permits.end_time_limit(expired=True)
            # This makes the time limiter count the request until it ends.
            error.abandoned = ended
        raise
    if work.done():
        outcome_of(work)
