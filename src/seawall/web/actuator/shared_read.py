"""`SharedRead`: one slow read, such as a database query, that concurrent HTTP requests share.

The HTTP API uses it for the dashboard's data and for metrics. So the load on the database does not
grow with the number of people who watch.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.waits import Steps
from seawall.health.check import Check, CheckRun, CheckSettings

T = TypeVar("T")

_SLOW_READ, _MAX_CACHE_TIME = 250 * MILLISECOND, 20 * SECOND


class SharedRead(Generic[T]):
    """Runs `read` on another thread, one call at a time, as a health check does.

    Callers share the call in progress, and wait at most `timeout` seconds for it. So a read that
    hangs holds one thread, however many requests arrive. A value is reused for `reuse` seconds.
    """

    def __init__(self, read: Callable[[], T], timeout: float, reuse: float = 0) -> None:
        self._read, self._reuse = read, nanos(reuse)
        self._cached_until = self._expired_at = self._read_at = 0
        #: The value of the last read that succeeded.
        self.last: T | None = None
        settings = CheckSettings(timeout=timeout, cache=0)
        self._check = Check("poll", self._refresh, settings, SYSTEM_CLOCK, lambda: None)

    def get(self) -> Steps[tuple[T | None, str | None]]:
        """Start the read now. The steps return `(value, None)` or `(None, error text)`."""
        return self._outcome_of(self._check.start_run(None))

    def expire(self) -> None:
        """Do not reuse a value whose read has begun by now."""
        self._expired_at = SYSTEM_CLOCK.now()

    def _outcome_of(self, run: CheckRun) -> Steps[tuple[T | None, str | None]]:
        result = yield from self._check.result_of(run)
        return (self.last, None) if result.error is None else (None, result.error)

    def _refresh(self) -> None:
        started = SYSTEM_CLOCK.now()
        if started >= self._cached_until or self._read_at <= self._expired_at:
            self.last = self._read()
            self._read_at, self._cached_until = started, started + self._reuse
            # Reuse a slow read's value for a while. Counting millions of jobs must not keep the
            # store busy, however many people watch the dashboard.
            took = SYSTEM_CLOCK.now() - started
            if took > _SLOW_READ:
                self._cached_until = started + took + min(4 * took, _MAX_CACHE_TIME)
