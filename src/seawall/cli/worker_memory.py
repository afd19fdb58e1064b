"""`MemoryLimit`, for `seawall worker --max-memory`: stops a worker whose process is too large.

`WorkerProcess` calls `check` several times a second. Over the limit, the worker finishes its
running jobs and takes no more. The process is then replaced.
"""

import os
from contextlib import suppress

from seawall.core.extras import needs_extra
from seawall.core.log import log
from seawall.work.execution import Executor


class MemoryLimit:
    """A limit, in bytes, on the resident memory of a worker's process and of each job process."""

    def __init__(self, limit: int) -> None:
        with needs_extra("memory", "--max-memory"):
            import psutil

        self._psutil, self._limit = psutil, limit

    def check(self, executor: Executor) -> None:
        """Make `executor` take no more jobs, if a process is over the limit."""
        # A process that is too large from its start would otherwise restart without doing any work.
        if not executor.ended or executor.max_attempts == 0:
            return
        pids = [] if executor.processes is None else executor.processes.process_ids()
        for pid in (os.getpid(), *pids):
            with suppress(self._psutil.Error):  # A job process has exited.
                if (used := self._psutil.Process(pid).memory_info().rss) > self._limit:
                    message = "process %d uses %.0f MB, over --max-memory, so this worker restarts"
                    log.warning(message, pid, used / 1e6)
                    executor.max_attempts = 0
                    return
