"""Applies time limiters to a request, until its response starts.

The limit ends there because a 504 can no longer be sent, and because it would cut off a download or
an event stream.

The ASGI and WSGI middleware and the gRPC interceptors use these functions. A request that has timed
out but still runs is *abandoned*. It keeps its `RequestPermits`, such as its place in a bulkhead,
until it ends.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from seawall.core.errors import TimeLimitExceeded
from seawall.core.event_loops import async_library, spawn
from seawall.core.threads.offload import FutureLike, Promise, await_within_deadline, outcome_of
from seawall.core.waits import Steps, wait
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


class TimedTask:
    """Runs an async application in its own task, so that a timeout need not wait for it to stop.

    The application calls `may_send` before each part of its response.
    """

    def __init__(self, time_limiters: Sequence[TimeLimiter], permits: RequestPermits) -> None:
        self._time_limiters, self._permits = time_limiters, permits
        self._started, self._decided, self._is_in_time = Promise(), async_library().Event(), False
        #: The application's task, once it has been started.
        self.task: Any = None

    async def run(
        self, application: Callable[[], Awaitable[Any]], stop: Callable[[Any, bool], None]
    ) -> Any:
        """Return the application's result, or raise `TimeLimitExceeded` if it starts too late.

        `stop(task, timed_out)` must cancel the task. It is not called after a timeout if a time
        limiter says to let the application finish.
        """
        limiters, permits = self._time_limiters, self._permits
        try:
            with deadline_of(limiters, permits):
                self.task = spawn(application())
                self.task.add_done_callback(self._mark_started)
                await wait(await_start(self._started, self.task, limiters[0], permits))
            self._is_in_time = True
        except BaseException as error:
            timed_out = isinstance(error, TimeLimitExceeded)
            cancels = all(each.settings.cancel_running_future for each in limiters)
            if self.task is not None and (cancels or not timed_out):
                stop(self.task, timed_out)
            raise
        finally:
            self._decided.set()
        return await self.task

    async def may_send(self, *, is_start: bool) -> bool:
        """Whether a message may go to the client. It may not if the client has had a timeout."""
        if is_start and not self._decided.is_set():
            self._mark_started()
            await self._decided.wait()
        return self._is_in_time or not self._decided.is_set()

    def _mark_started(self, _: object = None) -> None:
        if not self._started.done():
            self._started.set_result(None)
