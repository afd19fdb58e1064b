"""`OutageTracker`: logs the start and the end of a database outage, once each.

Background loops, such as a worker's or a leader election's, keep trying while their store (the
shared database) is unavailable. They report each try here, so that an outage writes two log lines
and not one for each try.
"""

from collections.abc import Callable

from seawall.core import classify
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log

RETRY_INTERVAL = 250 * MILLISECOND


class OutageTracker:
    """Logs one warning when an outage starts and one when it ends, and paces the retries.

    The first warning is "{start_message}, because {error}", and the second is `end_message`.
    `on_change` gets the error at the start, and `None` at the end. The tracker has no lock, so only
    one thread at a time may use it.
    """

    def __init__(
        self,
        start_message: str,
        end_message: str,
        on_change: Callable[[StoreUnavailable | None], object] = lambda error: None,
    ) -> None:
        self._start_message, self._end_message = start_message, end_message
        self._on_change = on_change
        #: The latest error of the current outage, or `None` if there is no outage.
        self.error: StoreUnavailable | None = None

    def failed(self, error: StoreUnavailable) -> None:
        """Record that an operation failed."""
        is_first, self.error = self.error is None, error
        if is_first:
            log.warning("%s, because %s", self._start_message, error)
            self._on_change(error)

    def retry_delay(self, error: StoreUnavailable) -> int:
        """Record a failure, and return the nanoseconds to wait. Raises `error` if it is permanent.

        The delay has jitter, so that processes do not retry together. It does not grow, because
        the caller must reach the store again before its leases, such as those on its jobs, expire.
        """
        if not classify.is_transient(error):
            raise error
        self.failed(error)
        return round(RETRY_INTERVAL * (0.5 + SYSTEM_CLOCK.random()))

    def succeeded(self) -> None:
        """Record that an operation succeeded, which ends any outage."""
        if self.error is not None:
            self.error = None
            log.warning("%s", self._end_message)
            self._on_change(None)
