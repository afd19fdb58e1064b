"""The watcher, which reloads a registry when its files change and polls its config server.

A `Registry` starts one if the user passes `watch=`. A file's *stamp* is its identity, size and
times. A changed file is reloaded only when two checks in a row see the same stamp, so that a file
is not read while it is being written.
"""

import weakref
from collections.abc import Callable
from pathlib import Path

from seawall.config.snapshots import Stamp, stamp_of
from seawall.config.sources import Sources
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, DurationLike, nanos
from seawall.core.settings import Duration
from seawall.core.threads.background_loop import BackgroundLoop

_DEFAULT_INTERVALS = (1.0, 30.0)
# The thread may be waiting for a slow server, or for a reload whose listener is stopping it.
_STOP_TIMEOUT = 5 * SECOND


def intervals(watch: bool | DurationLike | None) -> tuple[float, float] | None:
    """Return the seconds between file checks and between server polls. `None` means no watcher."""
    if watch is None or isinstance(watch, bool):
        return _DEFAULT_INTERVALS if watch else None
    every: float = Duration(MILLISECOND).check("watch", watch)
    return every, every


class Watcher:
    """A background loop that calls a registry's `reload` when a source may have changed.

    It ends when it is stopped or the registry is garbage collected, and it also runs in a forked
    child. It ignores the registry's clock, because files and servers change in real time.
    """

    def __init__(
        self, reload: Callable[[], None], sources: Sources, every: tuple[float, float]
    ) -> None:
        self._reload = weakref.WeakMethod(reload)
        self._sources = sources
        self._check_interval, self._poll_interval = map(nanos, every)
        self._previous_stamps: dict[Path, Stamp] | None = None
        self._polled_at = SYSTEM_CLOCK.now()
        self._loop = BackgroundLoop("watch", self._check, restart_after_fork=True)
        self._loop.start(self._check_interval)

    def stop(self) -> None:
        """Stop watching, and wait a few seconds for a reload that is in progress."""
        self._loop.stop(_STOP_TIMEOUT)

    def _check(self) -> int:
        """Look at the files once, and reload if needed. Returns the wait until the next look."""
        if (reload := self._reload()) is None:
            self.stop()
            return 0
        loaded = dict(self._sources.stamps)
        current = {path: stamp_of(path) for path in loaded}
        # A file that differs from one check to the next is still being written.
        is_stable = current in (loaded, self._previous_stamps)
        self._previous_stamps = current
        is_poll_due = SYSTEM_CLOCK.now() - self._polled_at >= self._poll_interval
        if is_stable and (current != loaded or (is_poll_due and self._sources.has_server)):
            reload()
            self._polled_at = SYSTEM_CLOCK.now()
        return self._check_interval
