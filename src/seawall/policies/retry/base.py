"""The part of a retry that all of its calls share."""

from typing import Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.policy import Policy
from seawall.policies.retry.settings import RetryKeywords, RetryMetrics, RetrySettings


class RetryBase(Policy[RetrySettings]):
    """The counters and the fast path of a `Retry`. Each call's `RetryState` updates them."""

    __slots__ = (
        "_failed_at_once",
        "_failed_later",
        "_succeeded_at_once",
        "_succeeded_later",
        "_takes_streams",
        "success_counter",
    )

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[RetryKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._succeeded_at_once = atomics.fast_counter()
        self._succeeded_later = atomics.counter()
        self._failed_at_once = atomics.counter()
        self._failed_later = atomics.counter()
        # Whether calls have files or iterators as arguments. The first call shows it.
        self._takes_streams: bool | None = None
        self.refresh_fast_path()

    @property
    def metrics(self) -> RetryMetrics:
        """Calls so far, by how they ended."""
        return RetryMetrics(
            successful_calls_without_retry=atomics.count_of(self._succeeded_at_once),
            successful_calls_with_retry=atomics.count_of(self._succeeded_later),
            failed_calls_without_retry=atomics.count_of(self._failed_at_once),
            failed_calls_with_retry=atomics.count_of(self._failed_later),
        )

    def refresh_fast_path(self) -> None:
        settings = self._settings
        # These need a `RetryState` even for a call that succeeds at once.
        extras = settings.result_predicate, settings.budget, settings.max_total_duration
        is_plain = self._takes_streams is False and all(each is None for each in extras)
        self.success_counter = self._succeeded_at_once if is_plain else None

    def _note_streams(self, found: bool) -> None:
        """Once a call has had a file or an iterator, positions are noted before every call."""
        if not self._takes_streams and found is not self._takes_streams:
            with self.lock:
                self._takes_streams = self._takes_streams or found
                self.refresh_fast_path()
