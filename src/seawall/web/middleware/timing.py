"""A time limit that lasts until a response starts.

Later a 504 could no longer be sent, and a download or an event stream would be cut off.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from seawall.core.errors import TimeLimitExceeded
from seawall.core.waiting import Steps
from seawall.policies.offloading import Pending, await_within_deadline, outcome_of
from seawall.policies.timelimiter.policy import TimeLimiter


@contextmanager
def deadline_of(timers: Sequence[TimeLimiter]) -> Iterator[None]:
    """Set the deadline and keep the time limiters' books. Interrupts nothing."""
    with ExitStack() as stack:
        for timer in timers:
            stack.enter_context(_counted(timer))
        yield


@contextmanager
def _counted(timer: TimeLimiter) -> Iterator[None]:
    countdown = timer._begin(None)
    try:
        yield
    except BaseException as error:
        timer._end(countdown, error)
        raise
    timer._end(countdown, None)


def await_start(started: Pending, work: Pending, timer: TimeLimiter) -> Steps[None]:
    """Wait for `started`, which is set when the response starts or `work` ends without one."""
    try:
        yield from await_within_deadline(started, lambda: None, timer.clock)
    except TimeLimitExceeded as error:
        # This makes a bulkhead keep its permit, and the time limiter count the work, until it ends.
        error.abandoned = work
        raise
    if work.done():
        outcome_of(work)
