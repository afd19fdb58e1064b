"""`Term`: one period in which this process is the leader of an election.

The user gets it from `election.lead()`, and checks `term.active` while working. `LeaseRenewer`
extends it after each renewal of the lease.

A term ends by the local clock, some time before the lease expires in the store. So a leader that is
cut off from the store stops before another process can be elected. A term that has ended never
becomes active again.

See `core/waits.py` for `Steps` and `Park`.
"""

from collections.abc import Callable
from threading import RLock

from seawall.core.durations import SECOND, DurationLike, describe, nanos
from seawall.core.fork import register_after_fork
from seawall.core.settings import Duration
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.election.candidate import Candidate
from seawall.election.settings import TRUSTED_FRACTION

RESIGNED = "it resigned"
FORKED = "it belongs to the parent process"


class Term:
    """One period in which this process is the leader of the election `name`.

    `fence` is larger than that of every earlier term. Pass it to the resources that the leader
    writes to, so that they can reject writes from an earlier leader.
    """

    def __init__(self, election: Candidate, fence: int, requested_at: int) -> None:
        self.name = election.name
        self.fence = fence
        self.store = election.store
        self._settings = election.settings
        self._clock = election.clock
        # Reentrant, because a signal handler may read `active` or resign.
        self._lock = RLock()
        self._reason: str | None = None
        self._end_callbacks: list[Callable[[], object]] = []
        self._progress_at = self._clock.now()
        self._trust_from(requested_at)
        register_after_fork(self)

    @property
    def active(self) -> bool:
        """Whether this process still leads. Once false, it stays false.

        It reads only the local clock, so it is correct after a pause or a network failure too.
        """
        return self._remaining_ns() > 0

    @property
    def remaining(self) -> float:
        """The seconds for which the term stays active if its lease is not renewed again."""
        return self._remaining_ns() / SECOND

    @property
    def ended_because(self) -> str | None:
        """Why the term is over, or `None` while it is active."""
        self._remaining_ns()
        return self._reason

    def progress(self) -> None:
        """Report that the leader's work is moving. See the setting `progress_timeout`."""
        with self._lock:
            if self.active:
                self._progress_at = self._clock.now()

    def resign(self) -> None:
        """End the term.

        The lease is released later: when the `with election.lead()` block has ended, or when the
        callbacks of `election.campaign()` have returned.
        """
        self._remaining_ns()
        self._end(RESIGNED)

    def sleep(self, duration: DurationLike | None = None) -> bool:
        """Sleep for `duration`, or until the term ends if that is sooner. Returns `active`."""
        return block(self._sleep(duration))

    async def sleep_async(self, duration: DurationLike | None = None) -> bool:
        """Like `sleep`."""
        return await wait(self._sleep(duration))

    def _sleep(self, duration: DurationLike | None) -> Steps[bool]:
        """The waiting of `sleep` and `sleep_async`. Returns whether the term is still active."""
        clock, ended, wake_at = self._clock, Signal(), None
        if duration is not None:
            wake_at = clock.now() + nanos(Duration().check("duration", duration))
        unsubscribe = self._on_end(ended.set)
        try:
            while left := self._remaining_ns():
                now = clock.now()
                if wake_at is not None and now >= wake_at:
                    return True
                yield Park(clock, ended, min(now + left, wake_at or now + left))
        finally:
            unsubscribe()
        return False

    def _remaining_ns(self) -> int:
        """Return the nanoseconds left. If there are none, end the term."""
        with self._lock:
            if self._reason is not None:
                return 0
            now = self._clock.now()
            # The monotonic clock may stand still while a machine is suspended; wall time does not.
            left = min(self._until - now, self._until_wall - self._clock.wall())
            reason = "its lease was not renewed in time"
            if self._settings.progress_timeout is not None:
                progress_timeout = nanos(self._settings.progress_timeout)
                if self._progress_at + progress_timeout - now < left:
                    left = self._progress_at + progress_timeout - now
                    reason = f"it reported no progress for {describe(progress_timeout)}"
            if left <= 0:
                self._end(reason)
            return max(left, 0)

    def _extend(self, requested_at: int) -> None:
        """Record a renewal. It cannot revive a term that has ended."""
        with self._lock:
            if self.active:
                self._trust_from(requested_at)

    def _trust_from(self, requested_at: int) -> None:
        """Set the end of the term, counted from when this process asked the store for the lease.

        The store starts counting when the request arrives, so its lease always ends later.
        """
        wall = self._clock.wall()
        self._until = requested_at + nanos(self._settings.lease * TRUSTED_FRACTION)
        self._until_wall = wall + self._until - self._clock.now()

    def _end(self, reason: str) -> None:
        with self._lock:
            if self._reason is None:
                self._reason = reason
                for callback in tuple(self._end_callbacks):
                    callback()

    def _on_end(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback`, which must not block, when the term ends. Returns the unsubscriber."""

        def unsubscribe() -> None:
            with self._lock:
                if callback in self._end_callbacks:
                    self._end_callbacks.remove(callback)

        with self._lock:
            self._end_callbacks.append(callback)
            if self._reason is not None:
                callback()
        return unsubscribe

    def after_fork(self) -> None:
        """End the term in a forked child, because only the parent leads."""
        self._lock, self._reason, self._end_callbacks = RLock(), FORKED, []

    def __repr__(self) -> str:
        return f"<Term {self.name!r} fence={self.fence} active={self.active}>"
