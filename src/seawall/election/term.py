"""A term of leadership, which knows by itself when it is over."""

from collections.abc import Callable
from threading import RLock

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, DurationLike, describe, nanos
from seawall.core.fork import register_after_fork
from seawall.core.settings import Duration
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.election.settings import TRUSTED, ElectionSettings
from seawall.stores.sql import SqlStore

RESIGNED = "it resigned"
FORKED = "it belongs to the parent process"


class Term:
    """One process's time as the leader of the election `name`.

    `fence` is larger than that of every earlier term. Pass it to the resources that the leader
    writes to, so that they can refuse a predecessor.
    """

    def __init__(
        self,
        name: str,
        fence: int,
        store: SqlStore,
        settings: ElectionSettings,
        clock: Clock,
        asked_at: int,
    ) -> None:
        self.name = name
        self.fence = fence
        self.store = store
        self._settings = settings
        self._clock = clock
        # Reentrant, because a signal handler may ask or resign.
        self._lock = RLock()
        self._reason: str | None = None
        self._watchers: list[Callable[[], object]] = []
        self._progress_at = clock.now()
        self._trust_from(asked_at)
        register_after_fork(self)

    @property
    def active(self) -> bool:
        """Whether this process still leads. Once false, it stays false.

        This reads the clock and asks nobody, so it is right even after a pause or a cut-off.
        """
        return self._left() > 0

    @property
    def remaining(self) -> float:
        """The seconds for which the term stays active even if nothing more is renewed."""
        return self._left() / SECOND

    @property
    def ended_because(self) -> str | None:
        """Why the term is over, or `None` while it is active."""
        self._left()
        return self._reason

    def progress(self) -> None:
        """Report that the leader's work is moving. See the setting `progress_timeout`."""
        with self._lock:
            if self.active:
                self._progress_at = self._clock.now()

    def resign(self) -> None:
        """End the term. The lease is freed when the block or the callbacks have finished."""
        self._left()
        self._end(RESIGNED)

    def sleep(self, duration: DurationLike | None = None) -> bool:
        """Pause for `duration`, or until the term ends if that is sooner. Gives `active`."""
        return block(self._sleep(duration))

    async def sleep_async(self, duration: DurationLike | None = None) -> bool:
        """Like `sleep`."""
        return await wait(self._sleep(duration))

    def _sleep(self, duration: DurationLike | None) -> Steps[bool]:
        clock, ended, wake_at = self._clock, Signal(), None
        if duration is not None:
            wake_at = clock.now() + nanos(Duration().check("duration", duration))
        unwatch = self._watch(ended.set)
        try:
            while left := self._left():
                now = clock.now()
                if wake_at is not None and now >= wake_at:
                    return True
                yield Park(clock, ended, min(now + left, wake_at or now + left))
        finally:
            unwatch()
        return False

    def _left(self) -> int:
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

    def _renewed(self, asked_at: int) -> None:
        with self._lock:
            if self.active:
                self._trust_from(asked_at)

    def _trust_from(self, asked_at: int) -> None:
        """The store counts from some moment after `asked_at`, so its lease ends later."""
        wall = self._clock.wall()
        self._until = asked_at + nanos(self._settings.lease * TRUSTED)
        self._until_wall = wall + self._until - self._clock.now()

    def _end(self, reason: str) -> None:
        with self._lock:
            if self._reason is None:
                self._reason = reason
                for watcher in tuple(self._watchers):
                    watcher()

    def _watch(self, watcher: Callable[[], object]) -> Callable[[], None]:
        """Have `watcher`, which must not block, called at the end. Returns what undoes this."""

        def unwatch() -> None:
            with self._lock:
                if watcher in self._watchers:
                    self._watchers.remove(watcher)

        with self._lock:
            self._watchers.append(watcher)
            if self._reason is not None:
                watcher()
        return unwatch

    def after_fork(self) -> None:
        """End the term in a forked child, because only the parent leads."""
        self._lock, self._reason, self._watchers = RLock(), FORKED, []

    def __repr__(self) -> str:
        return f"<Term {self.name!r} fence={self.fence} active={self.active}>"
