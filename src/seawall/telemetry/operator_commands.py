"""Operators' commands, kept in files so that every worker of a server applies them.

A file holds the latest command about one subject, such as one breaker. A worker applies those that
it has not seen when it starts, when it is asked to, and once a second. So a command also reaches a
worker that was frozen, or that is forked later from a parent which never heard of it.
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
from seawall.telemetry.multiprocess import read, write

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
        """Apply commands of this kind with `handler(argument, is_late)`, which returns JSON.

        `is_late` is true if the command was given before this process started. A command whose
        result has the key `error` is tried again later.
        """
        self._handlers[kind] = handler

    def publish(self, folder: Path, kind: str, subject: str, argument: Any) -> None:
        """Replace the command about `subject` with one that this process has applied."""
        command = {"id": os.urandom(8).hex(), "kind": kind, "argument": argument}
        name = _file_name(kind, subject)
        with self.lock:
            write(folder / name, command)
            self._applied[name] = _Applied(command, {}, time.monotonic())

    def result_of(self, kind: str, subject: str) -> dict[str, Any]:
        """What the handler returned for the latest command about `subject`."""
        applied = self._applied.get(_file_name(kind, subject))
        return {} if applied is None else applied.result

    def apply_new(self, folder: Path, *, is_late: bool) -> None:
        """Apply the commands in `folder` that are new to this process, or that failed in it."""
        with self.lock, suppress(OSError):
            names = {path.name for path in folder.glob("*.command")}
            for name in self._applied.keys() - names:
                # A cleaner of temporary files has been here.
                write(folder / name, self._applied[name].command)
            # In this order a refresh comes before the overrides of the breakers that it adds.
            for name in sorted(names, reverse=True):
                command = read(folder / name)
                if command.get("kind") in self._handlers and self._is_due(name, command):
                    result = self._apply(command, is_late)
                    self._applied[name] = _Applied(command, result, time.monotonic())

    def _is_due(self, name: str, command: dict[str, Any]) -> bool:
        applied = self._applied.get(name)
        if applied is None or applied.command["id"] != command["id"]:
            return True
        return "error" in applied.result and time.monotonic() > applied.time + _RETRY_SECONDS

    def _apply(self, command: dict[str, Any], is_late: bool) -> dict[str, Any]:
        try:
            return self._handlers[command["kind"]](command["argument"], is_late)
        except Exception as error:
            log_failure(error, "this worker could not apply an operator's %s", command["kind"])
            return {"error": type(error).__name__}


def _file_name(kind: str, subject: str) -> str:
    return f"{kind}-{hashlib.sha256(subject.encode()).hexdigest()[:32]}.command"
