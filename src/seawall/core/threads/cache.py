"""The thread cache: an unbounded pool, for calls that their caller may abandon.

Time limiters, hedges, health checks and the WSGI middleware use it. It has no queue, so a call that
hangs never delays another. Its users bound it: a thread has a caller that waits for it, or counts
toward a limit such as `max_abandoned_calls`, or is idle and will end soon.

Unlike `BoundedThreadPool`, it takes no lock, and it reuses the thread that was idle for the
shortest time. The extra threads of a burst therefore end even while calls continue.
"""

import queue

from seawall.core.fork import register_after_fork
from seawall.core.gevent_patch import ThreadOwner
from seawall.core.threads.offload import OffloadedCall
from seawall.core.threads.start import start_thread

_IDLE_SECONDS = 30


class _ThreadCache(ThreadOwner):
    def __init__(self) -> None:
        # The inbox of each idle thread. Whoever removes an inbox from this list owns its thread.
        self._idle: list[queue.SimpleQueue[OffloadedCall]] = []
        register_after_fork(self)

    def start(self, call: OffloadedCall) -> None:
        """Run `call` at once, on an idle thread or a new one. Raises like `start_thread`."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            start_thread("seawall-time-limiter", self._run, inbox)
        inbox.put(call)

    def _run(self, inbox: "queue.SimpleQueue[OffloadedCall]") -> None:
        idle = self._idle  # A greenlet survives a fork, and must not join the child's list.
        while True:
            try:
                publish = inbox.get(timeout=_IDLE_SECONDS).run()
            except queue.Empty:
                try:
                    idle.remove(inbox)
                except ValueError:  # A caller has just taken this thread.
                    continue
                return
            idle.append(inbox)
            publish()
            del publish

    def after_fork(self) -> None:
        self._idle = []

    def end_native_threads(self) -> None:
        self.after_fork()


THREAD_CACHE = _ThreadCache()
