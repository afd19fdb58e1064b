"""The thread cache: runs each call at once on a thread of its own, and reuses idle threads.

Time limiters, hedges, health checks and the WSGI middleware use it for a user's call, which may
hang. There is no queue, so a call that hangs never delays another.

The cache has no limit of its own. Its users bound it: each thread has a caller that waits for it,
or counts toward a limit such as `max_abandoned_calls`, or is idle and will end soon.

`pool.py` is the other pool. `threads/__init__.py` explains why there are two.
"""

import queue

from seawall.core.fork import register_after_fork
from seawall.core.gevent_patch import ThreadOwner
from seawall.core.threads.offload import OffloadedCall
from seawall.core.threads.start import start_thread

_IDLE_SECONDS = 30


class _ThreadCache(ThreadOwner):
    """Gives each call to the thread that became idle last, or to a new thread."""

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
        """One thread's body: run the calls that arrive in `inbox`, and end when idle for long."""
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
