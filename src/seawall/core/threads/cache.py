"""The threads on which time-limited plain functions run.

There is no queue, so hung calls never delay healthy ones. Each thread either serves a caller that
is waiting for it, or counts toward its limiter's `max_abandoned_calls`, or is idle and about to
leave.
"""

import threading
from queue import Empty, SimpleQueue

from seawall.core.fork import register_after_fork
from seawall.core.threads.offload import OffloadedCall

_IDLE_SECONDS = 30


class _ThreadCache:
    def __init__(self) -> None:
        # The inboxes of idle threads. Taking the newest lets the others age and leave.
        self._idle: list[SimpleQueue[OffloadedCall]] = []
        register_after_fork(self)

    def start(self, job: OffloadedCall) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            # A daemon, so that an abandoned call does not keep the process from exiting.
            name = "seawall-time-limiter"
            threading.Thread(target=self._work, args=(inbox,), name=name, daemon=True).start()
        inbox.put(job)

    def _work(self, inbox: SimpleQueue[OffloadedCall]) -> None:
        while True:
            try:
                publish = inbox.get(timeout=_IDLE_SECONDS).run()
            except Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:  # A caller has just taken this thread.
                    continue
                return
            self._idle.append(inbox)
            publish()
            del publish

    def after_fork(self) -> None:
        self._idle = []


THREAD_CACHE = _ThreadCache()
