"""The program that runs a command for `seawall lead`, and stops it and all its descendants.

`seawall lead` runs a command on only one of several hosts. The *leader* is the `seawall lead`
process that has won the election, and its *term* is the period for which it leads. `command.py`
starts this program for each term.

    watchdog.py CHANNEL GRACE MARGIN COMMAND...

It is a separate process, because a leader that is killed or paused cannot stop the command. It
runs in a new Unix session, and imports only the standard library so that it starts quickly.

The leader sends lines of `DEADLINE SIGNAL` over the socket `CHANNEL`. The deadline is the end of
the term on the monotonic clock, which all processes share, or 0 once it has ended. The signal is
one to pass on, or 0. The command's exit status goes back over the channel, unless the end of the
term is what stopped it.

A stop begins when a signal comes, the command exits, the deadline passes or the channel closes.
Every descendant is signalled once. Those that remain are killed after `GRACE` seconds, or `MARGIN`
seconds after the deadline if that is sooner. The watchdog exits when none is left.
"""

import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

POLL_INTERVAL = 0.02
_PROC = Path("/proc")
_WARN_AFTER = 5.0
_PR_SET_CHILD_SUBREAPER = 36
# Called by its number, because some builds of Python lack `signal.pidfd_send_signal`.
_SYS_PIDFD_SEND_SIGNAL = 424


class Descendants(ABC):
    """The processes that descend from `root`, the first process of a Unix session.

    `root` must be this process, or a child that has not been waited for. Its id then cannot pass
    to another process, group or session, so no signal can reach a process that is no descendant.
    """

    def __init__(self, root: int) -> None:
        self.root = root

    @abstractmethod
    def send(self, signum: int) -> None:
        """Sends a signal to each descendant. `root` gets it too."""

    @abstractmethod
    def kill(self) -> None:
        """Kills every descendant, and returns when they have ended."""

    @abstractmethod
    def are_running(self) -> bool:
        """Whether any descendant has not ended."""

    def ask_to_stop(self, signum: int) -> None:
        """Sends a signal that lets each descendant end by itself."""
        self.send(signum)
        # A stopped process could not use its grace period.
        self.send(signal.SIGCONT)


class GroupDescendants(Descendants):
    """The root's process group and its child's, for systems that cannot signal more safely."""

    #: A child of this process that has not been waited for, and may have made a group of its own.
    child: int | None = None

    def send(self, signum: int) -> None:
        # The root's group comes last, because SIGKILL may end this process.
        for group in self._groups():
            signal_group(group, signum)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        while self.are_running():
            time.sleep(POLL_INTERVAL)

    def are_running(self) -> bool:
        command = ["ps", "-A", "-o", "pid=", "-o", "pgid=", "-o", "stat="]
        try:
            listing = subprocess.run(command, capture_output=True, process_group=0, check=False)
        except OSError:
            return False
        return any(
            int(group) in self._groups() and int(pid) != self.root and not state.startswith(b"Z")
            for pid, group, state in map(bytes.split, listing.stdout.splitlines())
        )

    def _groups(self) -> list[int]:
        return [self.root] if self.child is None else [self.child, self.root]


class ProcessInfo(NamedTuple):
    """What Linux says about a process."""

    pid: int
    started: int
    parent: int
    group: int
    session: int
    has_ended: bool

    @property
    def identity(self) -> tuple[int, int]:
        """Unlike the pid alone, this is never given to another process."""
        return self.pid, self.started


class ProcessTree(Descendants):
    """Every descendant, whatever its group or session. It needs Linux 5.1."""

    def __init__(self, root: int) -> None:
        super().__init__(root)
        self._known: set[tuple[int, int]] = set()

    def send(self, signum: int) -> None:
        # The search comes first, because a parent that ends no longer leads to its children.
        found = self._find()
        # One call for the group, so that a process which is being forked is not missed.
        signal_group(self.root, signum)
        for process in found:
            if process.group != self.root:
                signal_process(process, signum)

    def kill(self) -> None:
        warn_at = time.monotonic() + _WARN_AFTER
        while found := self._find():
            for process in found:
                signal_process(process, signal.SIGKILL)
            if time.monotonic() >= warn_at:
                warn_at, pids = math.inf, ", ".join(str(each.pid) for each in found[:10])
                with suppress(OSError):
                    print(f"seawall: cannot kill process {pids}; waiting", file=sys.stderr)
            time.sleep(POLL_INTERVAL if warn_at < math.inf else 1)

    def are_running(self) -> bool:
        return bool(self._find())

    def _find(self) -> list[ProcessInfo]:
        """Returns the descendants that have not ended."""
        found: list[ProcessInfo] = []
        children = defaultdict[int, list[ProcessInfo]](list)
        for folder in _PROC.iterdir():
            if folder.name.isdecimal() and (process := read_process(int(folder.name))):
                # A process can leave a session, but can enter one only by descent.
                if process.session == self.root or process.identity in self._known:
                    found.append(process)
                else:
                    children[process.parent].append(process)
        for parent in found:  # The list grows as it is read.
            found += [each for each in children.pop(parent.pid, ()) if is_child(each, parent)]
        self._known = {each.identity for each in found}
        return [each for each in found if each.pid != self.root and not each.has_ended]


def descendants_of(root: int) -> Descendants:
    """Returns the safest way that this system has to signal the descendants of `root`."""
    with suppress(OSError):
        # A /proc that was mounted in another pid namespace has other numbers.
        if sys.platform == "linux" and (_PROC / "self").readlink().name == str(os.getpid()):
            this = read_process(os.getpid())
            if this is not None and signal_process(this, 0):
                return ProcessTree(root)
    return GroupDescendants(root)


def read_process(pid: int) -> ProcessInfo | None:
    """Returns what /proc says about a process, or `None` if it is gone or hidden."""
    try:
        # The name, which comes before these, may hold any character.
        fields = (_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # A process whose first thread has ended looks like a zombie while the others run.
        has_ended = fields[0] in b"ZX" and int(fields[17]) <= 1
        parent, group, session = map(int, fields[1:4])
        return ProcessInfo(pid, int(fields[19]), parent, group, session, has_ended)
    except (FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
        return None


def is_child(child: ProcessInfo, parent: ProcessInfo) -> bool:
    """Whether `child` is still a child of `parent`. Either pid may have been reused."""
    current = read_process(child.pid)
    if current is None or (current.started, current.parent) != (child.started, parent.pid):
        return False
    return _exists(parent)


def signal_process(process: ProcessInfo, signum: int) -> bool:
    """Signals this very process, never a later one with its pid. Returns whether it could."""
    try:
        handle = os.open(_PROC / str(process.pid), os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    try:
        # The process existed before the handle was opened. If it still does, they match.
        arguments = map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, handle, signum, 0, 0))
        return _exists(process) and ctypes.CDLL(None).syscall(*arguments) == 0
    finally:
        os.close(handle)


def signal_group(group: int, signum: int) -> None:
    """Signals a process group.

    `group` must be the id of this process, or of a child that has not been waited for.
    """
    if group <= 1:
        raise ValueError(f"{group} would signal processes that the command did not start")
    # macOS answers for a group of zombies with a PermissionError.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signum)


def _exists(process: ProcessInfo) -> bool:
    current = read_process(process.pid)
    return current is not None and current.identity == process.identity


class Watchdog:
    """Starts the command once, and stops it as the module's docstring describes."""

    def __init__(self, channel: int, grace: float, margin: float, descendants: Descendants) -> None:
        self._channel, self._grace, self._margin = channel, grace, margin
        self._descendants = descendants
        self._deadline, self._signal, self._is_connected = math.inf, 0, True
        self._command: subprocess.Popen[bytes] | None = None
        self._must_report_status = True
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
            # Unlike SIG_IGN, a handler is not passed on to the command.
            signal.signal(signum, lambda *_: None)

    def run(self, command: list[str]) -> None:
        """Returns when the command and all its descendants have ended."""
        self._receive()
        if self._signal or not self._leads() or not self._start(command):
            return
        try:
            while self._reap() and self._command and self._leads() and not self._signal:
                self._wait(self._deadline)
            self._stop()
        finally:
            while self._any_running():
                self._report(-signal.SIGKILL)
                self._descendants.kill()
                self._wait(time.monotonic() + POLL_INTERVAL)

    def _start(self, command: list[str]) -> bool:
        if isinstance(self._descendants, ProcessTree):
            # Orphans become children of this process, so a daemon stays in the tree.
            ctypes.CDLL(None).prctl(*map(ctypes.c_long, (_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))
        try:
            self._set_command(subprocess.Popen(command))
        except OSError as error:
            print(f"Error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
            self._report(127 if isinstance(error, FileNotFoundError) else 126)
        return self._command is not None

    def _stop(self) -> None:
        """Signal the descendants, and wait until they end or their time is up."""
        if not self._signal:
            # Either the status has been sent, or the command will run again in the next term.
            self._must_report_status = False
        if self._any_running():
            self._descendants.ask_to_stop(self._signal or signal.SIGTERM)
        end_of_grace = time.monotonic() + self._grace
        while self._any_running():
            now, kill_at = time.monotonic(), min(end_of_grace, self._deadline + self._margin)
            if now >= kill_at:
                return
            self._wait(min(kill_at, now + 5 * POLL_INTERVAL))

    def _leads(self) -> bool:
        return self._is_connected and time.monotonic() < self._deadline

    def _any_running(self) -> bool:
        if self._reap():
            return True
        # With orphans adopted, a process that has no children has no descendants.
        if isinstance(self._descendants, ProcessTree):
            return False
        # The end of each `ps` cuts the next wait short.
        time.sleep(POLL_INTERVAL)
        return self._descendants.are_running()

    def _reap(self) -> bool:
        """Collects the children that have ended. Returns whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._command is not None and ended[0] == self._command.pid:
                    self._command.returncode = os.waitstatus_to_exitcode(ended[1])
                    self._report(self._command.returncode)
                    self._set_command(None)
        except ChildProcessError:
            return False
        return True

    def _set_command(self, command: "subprocess.Popen[bytes] | None") -> None:
        self._command = command
        if isinstance(self._descendants, GroupDescendants):
            self._descendants.child = None if command is None else command.pid

    def _report(self, status: int) -> None:
        if self._must_report_status:
            self._must_report_status = False
            with suppress(ConnectionError):
                os.write(self._channel, b"%d" % (128 - status if status < 0 else status))

    def _wait(self, until: float) -> None:
        """Waits for a message, for a child to end, or until the given time."""
        sources = [self._woken, self._channel] if self._is_connected else [self._woken]
        readable, _, _ = select.select(sources, [], [], max(until - time.monotonic(), 0))
        if self._woken in readable:
            os.read(self._woken, 4096)
        if self._channel in readable:
            self._receive()

    def _receive(self) -> None:
        """Read the leader's latest deadline and signal, or note that the channel has closed."""
        received = b""
        with suppress(ConnectionError):
            while chunk := os.read(self._channel, 4096):
                received += chunk
                if received.endswith(b"\n"):
                    deadline, signum = map(int, received.split()[-2:])
                    self._signal = signum
                    # A leader that wakes from a pause must not put off the kill.
                    self._deadline = deadline / 1e9 or min(self._deadline, time.monotonic())
                    return
        self._is_connected = False


if __name__ == "__main__":
    _channel, _grace, _margin, *_command_line = sys.argv[1:]
    Watchdog(int(_channel), float(_grace), float(_margin), descendants_of(os.getpid())).run(
        _command_line
    )
