"""`ProcessPool`: the child processes in which a worker runs tasks with `isolation="process"`.

Each such *job process* runs one job at a time, and is reused for later jobs. `ProcessCall` takes
one from the pool for each attempt. `child.py` is the program that it runs.

A job process is a new interpreter, because a fork would share the worker's connections and inherit
its held locks. It leads a session of its own, so that killing it also kills what its job started.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any

from seawall.core.errors import ConfigError, ProcessDied
from seawall.core.fork import register_after_fork
from seawall.work.isolation import references
from seawall.work.isolation.messages import Load

#: The time that a process gets to start and to import a task.
LOAD_SECONDS = 120
#: Set in a job process while it imports the user's modules.
LOADING_VARIABLE = "SEAWALL_LOADING_JOB"
# The time that idle processes get to run their exit handlers.
_EXIT_SECONDS = 1.0
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from seawall.work.isolation.child import main; main(*map(int, sys.argv[2:]))"
)


class JobProcess:
    """One job process. One thread at a time talks to it, and any thread may kill it."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        # Nothing is sent on this pipe. When the worker dies it is closed, which kills the process.
        watched, held = os.pipe()
        self._pipe = Connection(held, readable=False)
        with theirs, Connection(watched):
            path = json.dumps([os.fspath(each) for each in sys.path])
            descriptors = theirs.fileno(), watched
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, path, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.pid = self._process.pid
        #: Whether it has loaded a task before.
        self.is_reused = False
        # Guards the reaping. Until then, the process's id cannot belong to any other process.
        self._lock = Lock()
        self._is_reaped = False
        register_after_fork(self)

    def send(self, message: object) -> None:
        """Send `message`. If the process has died, the next `receive` reports that."""
        with suppress(OSError):
            self._connection.send(message)

    def receive(self, seconds: float) -> Any:
        """Return the next message, or `None` after `seconds`. Raises `ProcessDied`.

        A log record is given to the worker's logger of that name, and is not returned.
        """
        try:
            message = self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, OSError):
            raise ProcessDied(f"the job's process {_describe_exit(self.close())}") from None
        if not isinstance(message, logging.LogRecord):
            return message
        logging.getLogger(message.name).handle(message)
        return None

    def load(self, request: Load) -> Any:
        """Have the process import a task. Returns `Loaded` or `Failure`."""
        self.send(request)
        give_up_at = time.monotonic() + LOAD_SECONDS
        while (left := give_up_at - time.monotonic()) > 0:
            if (reply := self.receive(left)) is not None:
                return reply
        self.is_reused = False
        raise ProcessDied(f"the job's process did not import the task in {LOAD_SECONDS}s")

    def kill(self) -> None:
        """Kill the process, and the processes that it has started. This does not wait."""
        with self._lock:
            if not self._is_reaped:
                with suppress(ProcessLookupError, PermissionError):  # Only a zombie is left.
                    os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int:
        """Kill the process, wait for its end, and return its exit status."""
        self.kill()
        with self._lock:
            self._is_reaped = True
        status = self._process.wait()
        self._connection.close()
        self._pipe.close()
        return status

    def after_fork(self) -> None:
        # A fork of the worker must neither keep the process alive nor kill it.
        self._lock, self._is_reaped = Lock(), True
        self._connection.close()
        self._pipe.close()


class ProcessPool:
    """The job processes of one worker. It has no more of them than jobs have run at once."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise ConfigError('isolation="process" is not available on Windows')
        if LOADING_VARIABLE in os.environ:
            raise ConfigError(
                "importing a task's module starts a worker, so each job process would start "
                'another. Start it under `if __name__ == "__main__":`'
            )
        self._lock = Lock()
        self._all: set[JobProcess] = set()
        self._idle: deque[JobProcess] = deque()
        self._is_closed = False

    def acquire(self) -> JobProcess:
        """Return the idle process that ran last, or a new one. An idle one may have exited."""
        with self._lock:
            if self._idle:
                return self._idle.pop()
        process = JobProcess()
        with self._lock:
            self._all.add(process)
            if self._is_closed:
                process.kill()
        return process

    def release(self, process: JobProcess, reuse: bool) -> None:
        """Keep `process` for another job, or else end it and wait for that."""
        with self._lock:
            if reuse and not self._is_closed:
                process.is_reused = True
                self._idle.append(process)
                return
            self._all.discard(process)
        process.close()

    def process_ids(self) -> list[int]:
        """Return the ids of the processes. Some may have exited."""
        with self._lock:
            return [each.pid for each in self._all]

    def close(self) -> None:
        """Kill the busy processes, and let the idle ones exit."""
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, deque()
            self._all.difference_update(idle)
            for process in self._all:
                process.kill()
        for process in idle:
            process.send(None)
        give_up_at = time.monotonic() + _EXIT_SECONDS
        for process in idle:
            with suppress(ProcessDied):
                while (left := give_up_at - time.monotonic()) > 0:
                    process.receive(left)
            process.close()


def load_request(function: Callable[..., Any], title: str, around: Any) -> Load:
    """Return the message that makes a process import the task `function`.

    Raises a `ConfigError` that starts with `title` if another process could not import it.
    """
    dumped = references.dump(function, title), around and references.dump(around, "around")
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    levels = {it.name: it.level for it in loggers if isinstance(it, logging.Logger) and it.level}
    main = references.main_script_for(*dumped)
    return Load(*dumped, main, _django_databases(), levels)


def _django_databases() -> dict[str, str] | None:
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    # After `settings.configure()` there is no module to load. The task's module must do the same.
    if not (apps and apps.ready and os.environ.get("DJANGO_SETTINGS_MODULE")):
        return None
    databases = sys.modules["django.conf"].settings.DATABASES
    return {alias: str(each["NAME"]) for alias, each in databases.items() if each.get("NAME")}


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):  # A real-time signal has no name.
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
