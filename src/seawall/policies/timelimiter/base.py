"""`TimeLimiterBase`: starts and ends the time limit of each call, and counts the outcomes.

`TimeLimiter` extends it, and `blocks.py` uses it for `with` blocks and async generators. It is
separate from `TimeLimiter` so that those two files do not import each other.

- A `Countdown` is the deadline of one call. In a task, it also cancels the task when time is up.
- A call is *abandoned* if it has timed out and still runs, because a thread cannot be stopped.
  While `max_abandoned_calls` such calls run, new calls are rejected.
"""

from typing import Any, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.errors import BulkheadFull, TimeLimitExceeded
from seawall.core.policy import Policy
from seawall.core.threads.offload import (
    FutureLike,
)
from seawall.core.unfinished import UnfinishedResult
from seawall.policies.timelimiter.countdown import Countdown
from seawall.policies.timelimiter.events import (
    TimeLimiterError,
    TimeLimiterSuccess,
    TimeLimiterTimeout,
)
from seawall.policies.timelimiter.settings import (
    TimeLimiterKeywords,
    TimeLimiterMetrics,
    TimeLimiterSettings,
)
from seawall.policies.timelimiter.trio_countdown import TRIO_TASK, TrioCountdown


class TimeLimiterBase(Policy[TimeLimiterSettings]):
    """Starts and ends the countdown of each call, and counts the outcomes."""

    __slots__ = ("_abandoned", "_failures", "_successes", "_timeout", "_timeouts")

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[TimeLimiterKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._successes = atomics.counter()
        self._failures = atomics.counter()
        self._timeouts = atomics.counter()
        self._abandoned: set[FutureLike] = set()
        self.refresh_fast_path()

    @property
    def metrics(self) -> TimeLimiterMetrics:
        """The number of calls so far by outcome, and the abandoned calls that still run."""
        return TimeLimiterMetrics(
            successful_calls=atomics.count_of(self._successes),
            failed_calls=atomics.count_of(self._failures),
            timed_out_calls=atomics.count_of(self._timeouts),
            abandoned_calls=len(self._abandoned),
        )

    def start_countdown(self, task: Any) -> Countdown:
        """Start the time limit of one call. `end_countdown` must follow.

        `task` is from `current_task`, and is cancelled at the deadline. It may be `None`.
        """
        settings = self.current_settings
        if len(self._abandoned) >= settings.max_abandoned_calls:
            raise BulkheadFull(
                f"{self.title} has {len(self._abandoned)} calls that timed out and still run",
                policy=self.name,
            )
        kind = TrioCountdown if task is TRIO_TASK else Countdown
        countdown = kind(self.name, self.clock, self._timeout, settings.cancel_running_future)
        self.resume_countdown(countdown, task)
        return countdown

    def resume_countdown(self, countdown: Countdown, task: Any) -> None:
        """Apply a countdown's deadline again. If it has passed, count a timeout and raise."""
        try:
            countdown.resume(task)
        except TimeLimitExceeded as error:
            self._record(countdown, error)
            raise

    def end_countdown(self, countdown: Countdown, error: BaseException | None) -> None:
        """Count a call's outcome. If its own deadline cancelled it, raise `TimeLimitExceeded`."""
        try:
            timeout = countdown.suspend(error)
        except BaseExceptionGroup as group:
            # Trio's scope has taken its cancellation out of a nursery's group, and raised the rest.
            self._record(countdown, group)
            raise
        self._record(countdown, timeout or error)
        if timeout is not None:
            try:
                raise timeout from error
            finally:
                del timeout  # The traceback holds this frame, which must not hold the error.

    def _record(self, countdown: Countdown, error: BaseException | None) -> None:
        """Count the call as a success, a timeout or a failure, and emit its event."""
        timeout = error if isinstance(error, TimeLimitExceeded) and countdown.owns(error) else None
        if timeout is not None and timeout.abandoned is not None:
            countdown.keep_active_until_done(timeout.abandoned)
            self._abandoned.add(timeout.abandoned)
            timeout.abandoned.add_done_callback(self._abandoned.discard)
        countdown.deactivate()
        # A call that has opened a stream before the deadline counts as a success.
        if error is None or isinstance(error, UnfinishedResult):
            next(self._successes)
            if self.has_routine_listeners:
                self.emit(TimeLimiterSuccess)
        elif timeout is not None:
            next(self._timeouts)
            self.emit(TimeLimiterTimeout)
        elif isinstance(error, Exception):
            next(self._failures)
            if self.subscriptions:
                self.emit(TimeLimiterError, error)

    def refresh_fast_path(self) -> None:
        self._timeout = nanos(self.current_settings.timeout_duration)

    def after_fork(self) -> None:
        super().after_fork()
        self._abandoned = set()
