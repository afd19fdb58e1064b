"""Applies time limiters to a request, until its response starts.

The limit ends there because a 504 can no longer be sent, and because it would cut off a download or
an event stream.

The ASGI and WSGI middleware and the gRPC interceptors use these functions. A request that has timed
out but still runs is *abandoned*. It keeps its `RequestPermits`, such as its place in a bulkhead,
until it ends. `Steps` is a generator that yields what it waits for, so that it can run on a thread
or in a task.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from seawall.core.errors import TimeLimitExceeded
from seawall.core.threads.offload import FutureLike, await_within_deadline, outcome_of
from seawall.core.waits import Steps
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.permits import RequestPermits


@contextmanager
def deadline_of(time_limiters: Sequence[TimeLimiter], permits: RequestPermits) -> Iterator[None]:
    """Set the deadline, and record the outcome in each time limiter. It interrupts nothing."""
    with ExitStack() as stack:
        for time_limiter in time_limiters:
            stack.enter_context(_countdown(time_limiter, permits))
        yield


@contextmanager
def _countdown(time_limiter: TimeLimiter, permits: RequestPermits) -> Iterator[None]:
    countdown = time_limiter.start_countdown(None)
    try:
        yield
    except BaseException as error:
        outcome = error if permits.is_abandoned else _without_abandoned_call(error)
        time_limiter.end_countdown(countdown, outcome)
        raise
    time_limiter.end_countdown(countdown, None)


def _without_abandoned_call(error: BaseException) -> BaseException:
    """Return `error` without its abandoned call, if it has one.

    That call was abandoned inside the application. It must not count toward the
    `max_abandoned_calls` of the middleware's time limiter.
    """
    if not isinstance(error, TimeLimitExceeded) or error.abandoned is None:
        return error
    return TimeLimitExceeded(str(error), policy=error.policy, limit=error.limit)


def await_start(
    started: FutureLike, work: FutureLike, time_limiter: TimeLimiter, permits: RequestPermits
) -> Steps[None]:
    """Wait until the response starts or `work` ends, either of which sets `started`.

    Raises `TimeLimitExceeded` at the deadline. The request keeps its permits until `work` ends.
    """
    try:
        yield from await_within_deadline(started, lambda: None, time_limiter.clock)
    except BaseException as error:
        ended = permits.keep_until_done(work)
        if isinstance(error, TimeLimitExceeded):
            permits.end_time_limit(expired=True)
            # This makes the time limiter count the request until it ends.
            error.abandoned = ended
        raise
    if work.done():
        outcome_of(work)
