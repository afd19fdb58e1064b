"""Lets the workers of one server ask each other, since a request reaches only one of them.

Each worker answers on a Unix socket, in a directory that only its user can enter. It also saves
its counters there, so that they outlive it, and finds the operators' commands there. Nothing here
runs in a process that is not a worker.
"""

import atexit
import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from seawall.core.log import log
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.threads.start import start_thread
from seawall.telemetry.multiprocess import (
    GROUP_VARIABLE,
    Counts,
    add,
    add_bounded,
    being_spawned,
    folder_of_children,
    folder_of_group,
    in_worker,
    lives,
    locked,
    read,
    write,
)
from seawall.telemetry.operator_commands import OperatorCommands

_TIMEOUT = 2.0
_SAVE_EVERY = 1.0
_SPAWN_TIMEOUT = 10.0


class ProcessReplies(NamedTuple):
    """What the workers replied, by worker, and how many that live did not."""

    replies: dict[str, Any]
    silent: int


class ProcessGroup:
    """This process's place among the workers. `counts` reads its counters, from zero."""

    def __init__(self, counts: Callable[[], Counts]) -> None:
        #: What this worker does when another asks, by topic. Arguments and replies are JSON.
        self.topics: dict[str, Callable[[Any], Any]] = {}
        self.commands = OperatorCommands()
        self.topics["commands"] = self._result_of
        #: The counts that this worker was forked with, which are not its own.
        self.inherited: Counts = {}
        self._counts = counts
        # Every worker runs the same program, so the order of creation pairs its objects up.
        self._number = next(_numbers)
        self._id = ""
        self._folder: Path | None = None
        self._listener: socket.socket | None = None
        self._saved: Counts = {}
        self._at_fork: Counts | None = None
        self._lock = threading.Lock()
        self._loop = BackgroundLoop("workers", self._serve_once)
        _everyone.add(self)

    @property
    def is_worker(self) -> bool:
        """Whether this process has joined a group of workers."""
        return self._folder is not None

    @property
    def has_group(self) -> bool:
        """Whether this process is a worker, or the parent of some."""
        return self.is_worker or folder_of_children(self._number) is not None

    def start(self) -> None:
        """Join the other workers, if this process is one or turns out to be."""
        if os.environ.get(GROUP_VARIABLE) or in_worker():
            self._join({})
        elif being_spawned():
            start_thread("seawall-workers", self._join_later)

    def ask(self, topic: str, argument: Any = None, timeout: float = _TIMEOUT) -> ProcessReplies:
        """Put a question to all other workers at once."""
        if (folder := self._meeting_place()) is None:
            return ProcessReplies({}, 0)
        ends, replies = time.monotonic() + timeout, {}
        others = [path for path in folder.glob("*.sock") if path.stem != self._id]
        with ExitStack() as stack:
            lines = {}
            for path in others:
                line = stack.enter_context(socket.socket(socket.AF_UNIX))
                with suppress(OSError):
                    line.settimeout(timeout)
                    line.connect(str(path))
                    line.sendall(json.dumps([topic, argument]).encode() + b"\n")
                    lines[path.stem] = line
            for worker, line in lines.items():
                line.settimeout(max(ends - time.monotonic(), 0.05))
                with suppress(OSError, ValueError), line.makefile("rb") as reply:
                    replies[worker] = json.loads(reply.readline())
        silent = sum(lives(path.stem) for path in others if path.stem not in replies)
        return ProcessReplies(replies, silent)

    def publish(self, kind: str, subject: str, argument: Any) -> None:
        """Pass a command that this process has applied to all workers, present and future."""
        if (folder := self._meeting_place()) is not None:
            self.commands.publish(folder, kind, subject, argument)

    def confirm(self, kind: str, subject: str, timeout: float) -> ProcessReplies:
        """Have the other workers apply a published command now, and return their results."""
        return self.ask("commands", [kind, subject], timeout)

    def catch_up(self, *, is_late: bool = False) -> None:
        """Apply the commands that this process has not seen. See `OperatorCommands.handle`."""
        if (folder := self._folder or folder_of_children(self._number)) is not None:
            self.commands.apply_new(folder, is_late=is_late)

    def gather(self, topic: str) -> tuple[ProcessReplies, Counts]:
        """Every worker's reply, this one's too, and the saved counts of those that gave none.

        A parent that has workers makes no calls itself, so it only asks.
        """
        folder = self._meeting_place()
        is_parent = folder is not None and self._folder is None
        own = {} if is_parent else {self._id: self.topics[topic](None)}
        if folder is None:
            return ProcessReplies(own, 0), {}
        with locked(folder, exclusive=False):
            replies, silent = self.ask(topic)
            retired = read(folder / "retired")
            counted = {*own, *replies, *retired.get("workers", ())}
            absent = [path for path in folder.glob("*.json") if path.stem not in counted]
            rest = add([retired.get("counts", {}), *map(read, absent)])
        with suppress(OSError):
            self._retire_the_dead(folder)
        return ProcessReplies(own | replies, silent), rest

    def save(self) -> None:
        """Call after reading counters for a reply: what was once reported must never be lost."""
        if self._folder is None:
            return
        with self._lock, suppress(OSError):
            counts = self._counts()
            if counts != self._saved:
                own = {key: count - self.inherited.get(key, 0) for key, count in counts.items()}
                write(self._folder / f"{self._id}.json", own)
                self._saved = counts

    def _result_of(self, command: list[str]) -> dict[str, Any]:
        self.catch_up()
        return self.commands.result_of(*command)

    def _meeting_place(self) -> Path | None:
        if self._folder is None:
            return folder_of_children(self._number)
        self._take_place()
        return self._folder

    def _join_later(self) -> None:
        timeout = _SPAWN_TIMEOUT
        while timeout > 0 and not in_worker():
            time.sleep(0.05)
            timeout -= 0 if being_spawned() else 0.05
        if in_worker():
            self._join({})

    def _join(self, parents: Counts) -> None:
        self._id, self._parents = f"{os.getpid()}-{os.urandom(3).hex()}", parents
        try:
            self._take_place()
        except (OSError, AttributeError) as error:  # Windows has neither these users nor sockets.
            log.warning("metrics will cover this worker alone, not all of them: %s", error)
            return
        # Before the first request, or a recycled worker would serve it with its parent's settings.
        self.catch_up(is_late=True)
        self._next_save = 0.0
        self._loop.start(0)

    def _take_place(self) -> None:
        """Listen in the group's folder, unless this worker is still to be found there.

        A cleaner may have removed the folder, or gunicorn may have moved to another user since.
        """
        with self._lock:
            if self._folder is not None and os.access(self._folder / f"{self._id}.sock", os.F_OK):
                return
            folder, listener = folder_of_group(self._number), socket.socket(socket.AF_UNIX)
            if self._parents:
                write(folder / "parent.json", self._parents)
            listener.bind(str(folder / f"{self._id}.sock"))
            listener.listen()
            listener.settimeout(_SAVE_EVERY)
            self._folder, self._listener, self._saved = folder, listener, {}

    def _serve_once(self) -> int:
        """Wait up to a second for a request and answer it. Then do the maintenance that is due."""
        assert self._listener is not None
        with suppress(TimeoutError, ConnectionError), self._listener.accept()[0] as line:
            self._answer(line)
        if (started := time.monotonic()) >= self._next_save:
            self._take_place()
            self.catch_up()
            self.save()
            # With very many policies, saving may take at most 2% of the time.
            self._next_save = started + max(_SAVE_EVERY, 50 * (time.monotonic() - started))
        return 0

    def _answer(self, line: socket.socket) -> None:
        line.settimeout(_TIMEOUT)
        with line.makefile("rb") as question:
            asked = question.readline()
        topic, argument = json.loads(asked) if asked else (None, None)
        if topic in self.topics:
            line.sendall(json.dumps(self.topics[topic](argument)).encode() + b"\n")

    def _retire_the_dead(self, folder: Path) -> None:
        """Fold the files of workers that have exited into one, so that they do not pile up."""
        dead = [path for path in folder.glob("*.sock") if not lives(path.stem)]
        if not dead:
            return
        with locked(folder, exclusive=True):
            retired = read(folder / "retired")
            # The file names whom it includes, in case this worker dies before it deletes theirs.
            new = [path for path in dead if path.stem not in retired.get("workers", ())]
            latest = add(read(path.with_suffix(".json")) for path in new)
            counts = add_bounded(retired.get("counts", {}), latest)
            write(folder / "retired", {"counts": counts, "workers": [p.stem for p in dead]})
            for path in dead:
                path.with_suffix(".json").unlink(missing_ok=True)
                path.unlink(missing_ok=True)

    def _before_fork(self) -> None:
        # Read here, because in the child a lock may be held by a thread that no longer exists.
        starts_worker = os.environ.get(GROUP_VARIABLE) or (self._folder is None and in_worker())
        self._at_fork = self._counts() if starts_worker else None

    def _in_child(self) -> None:
        parent_reports, self._folder = self._folder is not None, None
        self._lock, self.commands.lock = threading.Lock(), threading.RLock()
        if self._listener is not None:
            self._listener.close()
        if self._at_fork is not None:
            self.inherited = self._at_fork
            self._join({} if parent_reports else self.inherited)


def _for_everyone(method: Callable[[ProcessGroup], None]) -> Callable[[], None]:
    def call() -> None:
        for workers in list(_everyone):
            method(workers)

    return call


_numbers = itertools.count()
_everyone: WeakSet[ProcessGroup] = WeakSet()
atexit.register(_for_everyone(ProcessGroup.save))
if hasattr(os, "register_at_fork"):
    # Registered after the hook that renews policies, so a child's thread finds them working.
    os.register_at_fork(
        before=_for_everyone(ProcessGroup._before_fork),
        after_in_child=_for_everyone(ProcessGroup._in_child),
    )
