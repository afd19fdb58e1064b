"""`RetryBase`: the counters that all calls of one `Retry` share.

`Retry` extends it, and each call's `RetryState` updates it. It is separate from `Retry` so that
those two files do not import each other.

It also decides whether calls may take the *fast path*, on which a first attempt that succeeds only
adds one to `success_counter`. That attribute is `None` if every call needs a `RetryState`. One such
case is a call with a *stream* (a file or an iterator) as an argument: the stream's position must be
recorded before the first attempt, so that a half-read file is not sent again.
"""

from typing import Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.policy import Policy
from seawall.policies.retry.settings import RetryKeywords, RetryMetrics, RetrySettings


class RetryBase(Policy[RetrySettings]):
    """The counters and the fast path of a `Retry`. Each call's `RetryState` updates them."""

    __slots__ = (
        "_failures_with_retry",
        "_failures_without_retry",
        "_successes_with_retry",
        "_successes_without_retry",
        "_takes_streams",
        "success_counter",
    )

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[RetryKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._successes_without_retry = atomics.fast_counter()
        self._successes_with_retry = atomics.counter()
        self._failures_without_retry = atomics.counter()
        self._failures_with_retry = atomics.counter()
        # Whether calls have files or iterators as arguments. The first call shows it.
        self._takes_streams: bool | None = None
        self.refresh_fast_path()

    @property
    def metrics(self) -> RetryMetrics:
        """The number of calls so far, by outcome."""
        return RetryMetrics(
            successful_calls_without_retry=atomics.count_of(self._successes_without_retry),
            successful_calls_with_retry=atomics.count_of(self._successes_with_retry),
            failed_calls_without_retry=atomics.count_of(self._failures_without_retry),
            failed_calls_with_retry=atomics.count_of(self._failures_with_retry),
        )

    def refresh_fast_path(self) -> None:
        settings = self.current_settings
        # These need a `RetryState` even for a call that succeeds at once.
        extras = settings.result_predicate, settings.budget, settings.max_total_duration
        is_plain = self._takes_streams is False and all(each is None for each in extras)
        self.success_counter = self._successes_without_retry if is_plain else None

    def _note_streams(self, found: bool) -> None:
        """Record whether a call had a stream. Once one has, every call records positions."""
        if not self._takes_streams and found is not self._takes_streams:
            with self.lock:
                self._takes_streams = self._takes_streams or found
                self.refresh_fast_path()
