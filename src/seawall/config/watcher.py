"""The thread that reloads a registry when its files change, and polls its server."""

import threading
import weakref
from collections.abc import Callable

from seawall.config.snapshots import stamp_of
from seawall.config.sources import Sources
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, DurationLike, nanos
from seawall.core.fork import register_after_fork
from seawall.core.settings import Duration

# The seconds between looks at the files, and between requests to a server, for `watch=True`.
_USUAL = (1.0, 30.0)
# The thread may be waiting for a slow server, or for a reload whose listener is stopping it.
_STOP_TIMEOUT = 5.0


def intervals(watch: bool | DurationLike | None) -> tuple[float, float] | None:
    if watch is None or isinstance(watch, bool):
        return _USUAL if watch else None
    every: float = Duration(MILLISECOND).check("watch", watch)
    return every, every


class Watcher:
    """Calls `reload` until it is stopped or the registry is gone.

    It keeps real time whatever the registry's clock, since files and servers change in real time.
    """

    def __init__(
        self, reload: Callable[[], None], sources: Sources, every: tuple[float, float]
    ) -> None:
        self._reload = weakref.WeakMethod(reload)
        self._sources = sources
        self._look_every, self._poll_every = every
        self._start()
        register_after_fork(self)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_STOP_TIMEOUT)

    def _start(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="seawall-watch", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        previous, polled_at = None, SYSTEM_CLOCK.now()
        while not self._stopped.wait(self._look_every) and self._reload() is not None:
            read = dict(self._sources.stamps)
            seen = {path: stamp_of(path) for path in read}
            # A file that differs from one look to the next is still being written.
            is_settled, previous = seen in (read, previous), seen
            is_due = SYSTEM_CLOCK.now() - polled_at >= nanos(self._poll_every)
            if is_settled and (seen != read or (is_due and self._sources.has_server)):
                self._reload_once()
                polled_at = SYSTEM_CLOCK.now()

    def _reload_once(self) -> None:
        if reload := self._reload():
            reload()

    def after_fork(self) -> None:
        if self._stopped.is_set():
            self._stopped = threading.Event()  # Its lock may be held.
            self._stopped.set()
        else:
            self._start()
