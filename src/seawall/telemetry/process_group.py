"""`ProcessGroup`: lets the processes of one server, such as gunicorn's, query each other.

An HTTP request reaches only one process, but metrics and commands must cover all of them. So each
process listens on a Unix socket, in a directory that only its user can enter. It also saves its
counters there, so that totals do not fall when it exits, and reads operators' commands from there.
Each `Observer` has one. A process that has joined its group is a *member*. The counts of members
that have exited are *retired*: they are merged into one file. A process that is not part of a
server starts no thread and writes no file.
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
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from seawall.core.gevent_patch import after_fork_completes
from seawall.core.log import log
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.threads.start import start_thread
from seawall.telemetry.multiprocess import (
    GROUP_VARIABLE,
    Counts,
    add,
    add_bounded,
    being_spawned,
    children_directory,
    group_directory,
    in_server_process,
    is_alive,
    locked,
    read_json,
    write_json,
)
from seawall.telemetry.operator_commands import OperatorCommands

_TIMEOUT = 2.0
_SAVE_INTERVAL = 1.0
_SPAWN_TIMEOUT = 10.0


class ProcessReplies(NamedTuple):
    """The replies by member, and the number of live processes that did not reply."""

    replies: dict[str, Any]
    unresponsive: int


class ProcessGroup:
    """This process's membership in its server's group of processes.

    `counts()` returns the process's counters, including those that it inherited in a fork.
    """

    def __init__(self, counts: Callable[[], Counts]) -> None:
        #: The function that answers each type of request. Arguments and replies are JSON.
        self.handlers: dict[str, Callable[[Any], Any]] = {}
        self.commands = OperatorCommands()
        self.handlers["commands"] = self._result_of
        #: The counts that this process inherited in a fork. They are not its own.
        self.inherited: Counts = {}
        self._counts = counts
        # Every process runs the same program, so groups that are created in the same order match.
        self._number = next(_numbers)
        self._id = ""
        self._directory: Path | None = None
        self._listener: socket.socket | None = None
        self._saved: Counts = {}
        self._at_fork: Counts | None = None
        self._lock = threading.Lock()
        self._loop = BackgroundLoop("workers", self._serve_once)
        _groups.add(self)

    @property
    def is_member(self) -> bool:
        """Whether this process has joined a group."""
        return self._directory is not None

    @property
    def has_group(self) -> bool:
        """Whether this process is a member of a group, or the parent of one."""
        return self.is_member or children_directory(self._number) is not None

    def start(self) -> None:
        """Join the group if this is a server process, or as soon as it becomes one."""
        if os.environ.get(GROUP_VARIABLE) or in_server_process():
            self._join({})
        elif being_spawned():
            start_thread("seawall-workers", self._join_later)

    @property
    def directory(self) -> Path | None:
        """The temporary directory that the group's processes share, if there is a group."""
        return self._find_directory()

    def request_all(
        self, request_type: str, argument: Any = None, timeout: float = _TIMEOUT
    ) -> ProcessReplies:
        """Send a request to all other processes at once, and wait up to `timeout` for replies."""
        if (directory := self._find_directory()) is None:
            return ProcessReplies({}, 0)
        deadline, replies = time.monotonic() + timeout, {}
        others = [path for path in directory.glob("*.sock") if path.stem != self._id]
        with ExitStack() as stack:
            connections = {}
            for path in others:
                connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                with suppress(OSError):
                    connection.settimeout(timeout)
                    connection.connect(str(path))
                    connection.sendall(json.dumps([request_type, argument]).encode() + b"\n")
                    connections[path.stem] = connection
            for member, connection in connections.items():
                connection.settimeout(max(deadline - time.monotonic(), 0.05))
                with suppress(OSError, ValueError), connection.makefile("rb") as reply:
                    replies[member] = json.loads(reply.readline())
        unresponsive = sum(is_alive(path.stem) for path in others if path.stem not in replies)
        return ProcessReplies(replies, unresponsive)

    def publish(self, kind: str, subject: str, argument: Any) -> None:
        """Pass a command that this process has applied to all members, present and future."""
        if (directory := self._find_directory()) is not None:
            self.commands.publish(directory, kind, subject, argument)

    def confirm(self, kind: str, subject: str, timeout: float) -> ProcessReplies:
        """Make the other processes apply a published command now, and return their results."""
        return self.request_all("commands", [kind, subject], timeout)

    def apply_commands(self, *, is_replay: bool = False) -> None:
        """Apply the commands that this process has not seen. See `OperatorCommands.handle`."""
        if (directory := self._directory or children_directory(self._number)) is not None:
            self.commands.apply_new(directory, is_replay=is_replay)

    def gather(self, request_type: str) -> tuple[ProcessReplies, Counts]:
        """Return every member's reply, this one's too, and the saved counts of all the others.

        The server's parent process makes no calls itself, so it adds no reply of its own.
        """
        directory = self._find_directory()
        is_parent = directory is not None and self._directory is None
        own = {} if is_parent else {self._id: self.handlers[request_type](None)}
        if directory is None:
            return ProcessReplies(own, 0), {}
        with locked(directory, exclusive=False):
            replies, unresponsive = self.request_all(request_type)
            retired = read_json(directory / "retired")
            counted = {*own, *replies, *retired.get("workers", ())}
            absent = [path for path in directory.glob("*.json") if path.stem not in counted]
            rest = add([retired.get("counts", {}), *map(read_json, absent)])
        with suppress(OSError):
            self._merge_exited(directory)
        return ProcessReplies(own | replies, unresponsive), rest

    def save(self) -> None:
        """Save this process's counters to its file.

        Call it after reading counters for a reply, so that a reported count is never lost.
        """
        if self._directory is None:
            return
        with self._lock, suppress(OSError):
            counts = self._counts()
            if counts != self._saved:
                own = {key: count - self.inherited.get(key, 0) for key, count in counts.items()}
                write_json(self._directory / f"{self._id}.json", own)
                self._saved = counts

    def _result_of(self, command: list[str]) -> dict[str, Any]:
        self.apply_commands()
        return self.commands.result_of(*command)

    def _find_directory(self) -> Path | None:
        """Return the directory of this process's group or of its children's, if there is one."""
        if self._directory is None:
            return children_directory(self._number)
        self._ensure_listening()
        return self._directory

    def _join_later(self) -> None:
        """Wait for a spawned process to become a server process, and then join."""
        timeout = _SPAWN_TIMEOUT
        while timeout > 0 and not in_server_process():
            time.sleep(0.05)
            timeout -= 0 if being_spawned() else 0.05
        if in_server_process():
            self._join({})

    def _join(self, parent_counts: Counts) -> None:
        """Become a member. `parent_counts` are inherited counts that no other member reports."""
        self._id, self._parent_counts = f"{os.getpid()}-{os.urandom(3).hex()}", parent_counts
        try:
            self._ensure_listening()
        except (OSError, AttributeError) as error:  # Windows has no `getuid` or Unix sockets.
            log.warning("metrics will cover only this process, not the whole server: %s", error)
            return
        # Before the first request, which would otherwise run with the parent's old settings.
        self.apply_commands(is_replay=True)
        self._next_save = 0.0
        self._loop.start(0)

    def _ensure_listening(self) -> None:
        """Listen on a socket in the group's directory, unless that socket still exists.

        A cleaner of temporary files may have removed it, or gunicorn may have changed to another
        user.
        """
        with self._lock:
            name = f"{self._id}.sock"
            if self._directory is not None and os.access(self._directory / name, os.F_OK):
                return
            directory, listener = group_directory(self._number), socket.socket(socket.AF_UNIX)
            if self._parent_counts:
                write_json(directory / "parent.json", self._parent_counts)
            listener.bind(str(directory / name))
            listener.listen()
            listener.settimeout(_SAVE_INTERVAL)
            self._directory, self._listener, self._saved = directory, listener, {}

    def _serve_once(self) -> int:
        """Wait up to a second for a request and answer it. Then do the maintenance that is due."""
        assert self._listener is not None
        with suppress(TimeoutError, ConnectionError), self._listener.accept()[0] as connection:
            self._answer(connection)
        if (started := time.monotonic()) >= self._next_save:
            self._ensure_listening()
            self.apply_commands()
            self.save()
            # With very many policies, saving may take at most 2% of the time.
            self._next_save = started + max(_SAVE_INTERVAL, 50 * (time.monotonic() - started))
        return 0

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT)
        with connection.makefile("rb") as stream:
            request = stream.readline()
        request_type, argument = json.loads(request) if request else (None, None)
        if request_type in self.handlers:
            connection.sendall(json.dumps(self.handlers[request_type](argument)).encode() + b"\n")

    def _merge_exited(self, directory: Path) -> None:
        """Merge the files of processes that have exited into one, so that they do not pile up."""
        dead = [path for path in directory.glob("*.sock") if not is_alive(path.stem)]
        if not dead:
            return
        with locked(directory, exclusive=True):
            retired = read_json(directory / "retired")
            # The file lists its processes, in case this one dies before it deletes their files.
            new = [path for path in dead if path.stem not in retired.get("workers", ())]
            latest = add(read_json(path.with_suffix(".json")) for path in new)
            counts = add_bounded(retired.get("counts", {}), latest)
            write_json(directory / "retired", {"counts": counts, "workers": [p.stem for p in dead]})
            for path in dead:
                path.with_suffix(".json").unlink(missing_ok=True)
                path.unlink(missing_ok=True)

    def _before_fork(self) -> None:
        # Read here, because in the child a lock may be held by a thread that no longer exists.
        will_join = os.environ.get(GROUP_VARIABLE) or (not self.is_member and in_server_process())
        self._at_fork = self._counts() if will_join else None

    def _after_fork_in_child(self) -> None:
        parent_reports, self._directory = self._directory is not None, None
        self._lock, self.commands.lock = threading.Lock(), threading.RLock()
        if self._listener is not None:
            self._listener.close()
        if self._at_fork is not None:
            self.inherited = self._at_fork
            after_fork_completes(partial(self._join, {} if parent_reports else self.inherited))


def _for_all_groups(method: Callable[[ProcessGroup], None]) -> Callable[[], None]:
    def call() -> None:
        for group in list(_groups):
            method(group)

    return call


_numbers = itertools.count()
_groups: WeakSet[ProcessGroup] = WeakSet()
atexit.register(_for_all_groups(ProcessGroup.save))
if hasattr(os, "register_at_fork"):
    # Registered after the hook that resets policies, so they work when the child's thread starts.
    os.register_at_fork(
        before=_for_all_groups(ProcessGroup._before_fork),
        after_in_child=_for_all_groups(ProcessGroup._after_fork_in_child),
    )
