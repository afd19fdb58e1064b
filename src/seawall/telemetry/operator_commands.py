"""`OperatorCommands`: passes an operator's commands to every process of a server, through files.

An HTTP request, such as one that opens a circuit breaker, reaches only one of gunicorn's processes.
That process applies the command, and then *publishes* it for the others. Each `ProcessGroup` has
one of these objects.

Each file holds the latest command about one subject, such as one breaker. A process applies new
commands when it starts, when another process asks it to, and once a second. So a command also
reaches a process that was paused, or that is forked later from a parent that never saw it.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from seawall.core.log import log_failure
from seawall.telemetry.multiprocess import read_json, write_json

Handler: TypeAlias = Callable[[Any, bool], dict[str, Any]]

_RETRY_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class _Applied:
    command: dict[str, Any]
    result: dict[str, Any]
    #: On the monotonic clock.
    time: float


class OperatorCommands:
    """The commands that this process has applied, and the functions that apply them."""

    def __init__(self) -> None:
        #: Held while applying. Hold it from applying a command here until it is published.
        self.lock = threading.RLock()
        self._handlers: dict[str, Handler] = {}
        # By file name. There is one entry for each subject, and subjects are names of policies.
        self._applied: dict[str, _Applied] = {}

    def handle(self, kind: str, handler: Handler) -> None:
        """Apply commands of this kind with `handler(argument, is_replay)`, which returns JSON.

        `is_replay` is true if the command is older than this process. If the result has the key
        `error`, the command is retried later.
        """
        self._handlers[kind] = handler

    def publish(self, directory: Path, kind: str, subject: str, argument: Any) -> None:
        """Replace the command about `subject` with one that this process has applied."""
        command = {"id": os.urandom(8).hex(), "kind": kind, "argument": argument}
        name = _file_name(kind, subject)
        with self.lock:
            write_json(directory / name, command)
            self._applied[name] = _Applied(command, {}, time.monotonic())

    def result_of(self, kind: str, subject: str) -> dict[str, Any]:
        """Return the handler's result for the latest command about `subject`."""
        applied = self._applied.get(_file_name(kind, subject))
        return {} if applied is None else applied.result

    def apply_new(self, directory: Path, *, is_replay: bool) -> None:
        """Apply the commands in `directory` that are new to this process, or that failed in it."""
        with self.lock, suppress(OSError):
            names = {path.name for path in directory.glob("*.command")}
            for name in self._applied.keys() - names:
                # A cleaner of temporary files has deleted it.
                write_json(directory / name, self._applied[name].command)
            # In this order a refresh comes before the overrides of the breakers that it adds.
            for name in sorted(names, reverse=True):
                command = read_json(directory / name)
                if command.get("kind") in self._handlers and self._is_due(name, command):
                    result = self._apply(command, is_replay)
                    self._applied[name] = _Applied(command, result, time.monotonic())

    def _is_due(self, name: str, command: dict[str, Any]) -> bool:
        applied = self._applied.get(name)
        if applied is None or applied.command["id"] != command["id"]:
            return True
        return "error" in applied.result and time.monotonic() > applied.time + _RETRY_SECONDS

    def _apply(self, command: dict[str, Any], is_replay: bool) -> dict[str, Any]:
        try:
            return self._handlers[command["kind"]](command["argument"], is_replay)
        except Exception as error:
            log_failure(error, "this process could not apply an operator's %s", command["kind"])
            return {"error": type(error).__name__}


def _file_name(kind: str, subject: str) -> str:
    return f"{kind}-{hashlib.sha256(subject.encode()).hexdigest()[:32]}.command"
