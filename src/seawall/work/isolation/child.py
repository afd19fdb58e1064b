"""The program that runs inside a job process. `pool.py` starts it by calling `main`.

It runs one job at a time on its main thread, and reads the worker's messages on another thread.
`messages.py` describes those messages. The process dies when its worker does.
"""

import asyncio
import fcntl
import functools
import logging
import os
import pickle
import queue
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from multiprocessing import spawn
from multiprocessing.connection import Connection
from threading import RLock
from typing import Any

from seawall.core import abandoned
from seawall.core.cancellation import cancel
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.fork import call_after_fork
from seawall.core.log import add_field_source
from seawall.core.orm import cleanup
from seawall.core.shapes import Shape, shape_of
from seawall.core.threads.start import start_thread, start_timer
from seawall.work import hooks
from seawall.work.execution import Around, WorkAttempt
from seawall.work.isolation.failures import Failure
from seawall.work.isolation.messages import Call, Load, Loaded, Progress, Returned, Status
from seawall.work.isolation.pool import LOADING_VARIABLE
from seawall.work.jobs.claims import Claim
from seawall.work.payloads import InvalidPayload
from seawall.work.queues.context import CURRENT_JOB, JobContext

#: A process that has had no job for this long exits, to give its memory back.
IDLE_SECONDS = 60
_EXIT_SECONDS = 3

_load = functools.cache(pickle.loads)  # Bounded by the number of tasks.


def main(socket: int, pipe: int) -> None:
    """Serve the worker at the other end of `socket`, until it says to stop or closes `pipe`."""
    for descriptor in (socket, pipe):
        os.set_inheritable(descriptor, False)
    _die_when_closed(pipe)
    # A platform may signal all processes of a service. The worker decides when a job must end.
    for number in (signal.SIGTERM, signal.SIGINT):
        before = signal.signal(number, lambda *_: None)
        call_after_fork(functools.partial(signal.signal, number, before))
    # The worker takes the closing of the socket as the end of the process, so only the system may
    # close it. Python would close the connection's own descriptor earlier.
    connection = Connection(os.dup(socket))

    @call_after_fork
    def close_socket() -> None:
        if not connection.closed:
            connection.close()
            os.close(socket)

    _Server(connection).serve()
    # A thread that a job has left must not hold up the exit.
    start_timer("seawall-exit", _EXIT_SECONDS, _kill_group)


def _kill_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _die_when_closed(pipe: int) -> None:
    """Have Linux kill the process group when the worker dies, even while a job holds the GIL."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


class _Attempt(WorkAttempt):
    """One call of a job's function in this process.

    It uses `WorkAttempt` for the deadline and the hooks. The callbacks of that class are not
    needed.
    """

    def __init__(self, function: Callable[..., Any], request: Call) -> None:
        is_async = shape_of(function) is Shape.COROUTINE
        super().__init__(request.claim.task, is_async, request.limit)
        self._function, self.request = function, request
        self.context = JobContext(request.queue, request.claim)
        self.is_stopped = False
        self._task: asyncio.Task[Any] | None = None

    @property
    def title(self) -> str:
        return f"job {self.context.id} of {self.name!r}"

    def call(self) -> Any:
        args, kwargs = pickle.loads(self.request.arguments)
        return self._function(*args, **kwargs)

    def execution(self) -> JobContext:
        return self.context

    def finished(self, result: Any, error: BaseException | None) -> None: ...
    def not_started(self, reason: str) -> None: ...
    def overdue(self) -> None: ...

    async def run_as_task(self) -> Any:
        self._task = asyncio.current_task()
        if self.is_stopped:
            raise asyncio.CancelledError
        return await cleanup.run_async(self.run_async)

    def update(self, status: Status) -> None:
        """Apply the job's latest status from the worker. The reading thread calls this."""
        self.request.claim.trusted_until = 0 if status.stopped else status.trusted_until
        if status.stopped and not self.is_stopped:
            self.is_stopped = True
            if self._task is not None:
                self._task.get_loop().call_soon_threadsafe(cancel, self._task)


class _Server:
    """Answers the worker's messages."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, RLock()
        self._requests: queue.SimpleQueue[Load | _Attempt | None] = queue.SimpleQueue()
        # One loop serves all jobs, so that a module's connection pool stays usable.
        self._runner = asyncio.Runner()
        self._function: Any = None
        self._around: Around | None = None
        self._attempt: _Attempt | None = None
        self._is_set_up = False
        add_field_source(lambda: {} if (it := self._attempt) is None else it.log_fields())

    def serve(self) -> None:
        start_thread("seawall-messages", self._read)
        timeout = None
        with suppress(queue.Empty):
            while (request := self._requests.get(timeout=timeout)) is not None:
                is_load = isinstance(request, Load)
                reply = self._load(request) if isinstance(request, Load) else self._run(request)
                for stream in (sys.stdout, sys.stderr):
                    with suppress(Exception):
                        stream.flush()
                self.send(reply)
                # After `Loaded`, the worker counts on this process.
                timeout = None if is_load else IDLE_SECONDS

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def _read(self) -> None:
        attempt = None
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                if isinstance(message, Call):
                    message = attempt = _Attempt(self._function, message)
                if not isinstance(message, Status):
                    self._requests.put(message)
                elif attempt is not None:
                    attempt.update(message)
        _kill_group()  # The worker has died.

    def _load(self, request: Load) -> Loaded | Failure:
        """Import a task's function. The first time, also set up Django, `around` and logging."""
        os.environ[LOADING_VARIABLE] = "1"
        try:
            if request.main:
                spawn.prepare(request.main)
            if request.django_databases is not None and not self._is_set_up:
                import django
                from django.conf import settings

                for alias in request.django_databases.keys() & settings.DATABASES.keys():
                    settings.DATABASES[alias]["NAME"] = request.django_databases[alias]
                django.setup()
            self._function = _load(request.function)
            if not self._is_set_up:
                self._around = None if request.around is None else Around(_load(request.around))
                self._forward_logs(request.log_levels)
            self._is_set_up = True
        except BaseException as error:
            return Failure.of(error)
        finally:
            os.environ.pop(LOADING_VARIABLE, None)
        return Loaded(bool(hooks.installed))

    def _forward_logs(self, levels: dict[str, int]) -> None:
        """Log through the worker, unless the user's modules have set logging up."""
        if not logging.root.handlers:
            logging.root.addHandler(_LogForwarder(self.send))
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)

    def _report_progress(self, claim: Claim, text: str) -> None:
        # A thread that an earlier job has left may still report.
        if (attempt := self._attempt) is not None and attempt.request.claim is claim:
            self.send(Progress(text))

    def _run(self, attempt: _Attempt) -> Returned | Failure:
        """Run one job on this thread, and return the message for the worker."""
        attempt.around = self._around
        attempt.request.claim.on_progress = self._report_progress
        attempt.begin(SYSTEM_CLOCK)
        context = Context()
        context.run(CURRENT_JOB.set, attempt.context)
        self._attempt = attempt
        try:
            if attempt.is_async:
                result = self._runner.run(attempt.run_as_task(), context=context)
            else:
                result = context.run(cleanup.run, attempt.run)
            return Returned(_dump_result(result))
        except BaseException as error:
            # A cancelled coroutine may have left a call on a thread, as a timeout does.
            has_leftovers = abandoned.find_abandoned(None, error) is not None
            return Failure.of(error, has_leftovers or not isinstance(error, Exception))
        finally:
            attempt.end(SYSTEM_CLOCK)
            self._attempt = None


def _dump_result(result: Any) -> bytes:
    try:
        return pickle.dumps(result)
    except Exception:
        raise InvalidPayload(
            f"the task ran, but its result, a {type(result).__name__}, cannot be pickled"
        ) from None


class _LogForwarder(logging.Handler):
    """Sends each record to the worker, with its text formatted and only its simple fields."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # It sets `message` and `exc_text`.
            simple = (str, int, float, bool)
            fields = {name: value for name, value in vars(record).items() if type(value) in simple}
            self._send(logging.makeLogRecord({**fields, "msg": record.message}))
        except Exception:
            self.handleError(record)
