"""`ProcessCall`: the worker's side of one job that runs in a job process.

`IsolatedAttempt` creates one for each attempt. While the job runs, it passes on the job's progress,
and tells the process whether the job should stop. `messages.py` describes the exchange.
"""

import pickle
from collections.abc import Callable
from dataclasses import replace
from threading import Lock
from typing import Any

from seawall.core.errors import ProcessDied, SeawallError
from seawall.work.isolation.failures import Failure
from seawall.work.isolation.messages import Call, Load, Progress, Returned, Status
from seawall.work.isolation.pool import JobProcess, ProcessPool
from seawall.work.jobs.claims import Claim
from seawall.work.payloads import InvalidPayload

# How soon a job learns that it was cancelled, or that its lease was renewed.
_STATUS_SECONDS = 0.02


class ProcessCall:
    """Runs one job in a process of `pool`.

    One thread calls `prepare`, perhaps `run`, and then `release`. Any thread may call `kill`.
    """

    def __init__(self, pool: ProcessPool, load: Load) -> None:
        self._pool, self._load = pool, load
        #: Whether the process has tracing hooks of its own.
        self.traces = False
        self._failure: tuple[BaseException, Failure] | None = None
        self._error: BaseException | None = None
        # Guards `_process`, so that a late `kill` cannot reach the process's next job.
        self._lock = Lock()
        self._process: JobProcess | None = None
        self._is_killed = self._is_reusable = False

    def prepare(self) -> None:
        """Get a process that has imported the task. If that fails, `run` raises the error."""
        while not self._is_killed:
            process = None
            try:
                process = self._acquire()
                reply = process.load(self._load)
            except (ProcessDied, OSError) as error:
                self.release()
                if process is not None and process.is_reused:
                    continue  # It ended while it was idle, which is no fault of this job.
                self._error = error
            else:
                if isinstance(reply, Failure):
                    self._error = self._error_of(reply)
                else:
                    self.traces, self._is_reusable = reply.traces, True
            return

    def run(
        self,
        queue: str,
        claim: Claim,
        arguments: Any,
        limit: int | None,
        is_stopped: Callable[[], bool],
    ) -> Any:
        """Run the job, and return its result. Raises the job's error, or `ProcessDied`.

        `limit` is the job's time limit, in nanoseconds.
        """
        process = self._process
        if self._error is not None or process is None:
            raise self._error or SeawallError("the job was stopped before it started")
        self._is_reusable = False
        sent = Status(False, claim.trusted_until)
        copy = replace(claim, payload=None, on_progress=None)
        process.send(Call(queue, copy, pickle.dumps(arguments), limit))
        while True:
            message = process.receive(_STATUS_SECONDS)
            if isinstance(message, Returned):
                self._is_reusable = True
                return _load_result(message.result)
            if isinstance(message, Failure):
                self._is_reusable = not message.is_tainted
                raise self._error_of(message)
            if isinstance(message, Progress) and claim.on_progress is not None:
                claim.on_progress(claim, message.text)
            if (status := Status(is_stopped(), claim.trusted_until)) != sent:
                process.send(sent := status)

    def kill(self) -> None:
        """Kill the job's process. This does not wait."""
        with self._lock:
            self._is_killed = True
            if self._process is not None:
                self._process.kill()

    def release(self) -> None:
        """Return the process to the pool. If it cannot be reused, this waits for its end."""
        with self._lock:
            process, self._process = self._process, None
            reuse = self._is_reusable and not self._is_killed
        if process is not None:
            self._pool.release(process, reuse)

    def description_of(self, error: BaseException) -> tuple[str, str] | None:
        """Return the summary and traceback of `error`, if it comes from the job's process."""
        if self._failure is None or self._failure[0] is not error:
            return None
        return self._failure[1].description

    def _acquire(self) -> JobProcess:
        process = self._pool.acquire()
        with self._lock:
            self._process = process
            if self._is_killed:
                process.kill()
        return process

    def _error_of(self, failure: Failure) -> BaseException:
        self._failure = failure.error(), failure
        return self._failure[0]


def _load_result(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise InvalidPayload(
            f"the task ran, but the worker cannot load its result: {type(error).__name__}"
        ) from None
