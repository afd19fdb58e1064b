"""Runs another program only while this process leads."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from seawall.election.election import LeaderElection
from seawall.election.settings import RENEW_AFTER, TRUSTED
from seawall.election.term import Term

_GUARDIAN = Path(__file__).with_name("guardian.py")
# The part of the lease between SIGTERM and SIGKILL, which both come before the lease can pass on.
_MARGIN = (1 - TRUSTED) * 0.75


class LeadingCommand:
    """Runs `command` in each term that `election` wins, until it exits or `stop` is called."""

    def __init__(self, election: LeaderElection, command: Sequence[str], grace: float) -> None:
        self._election, self._command, self._grace = election, command, grace
        self._campaign = election.campaign(self._serve)
        self._signal: int | None = None
        self._running = False
        self._status: int | None = None

    def run(self) -> int:
        """Give the command's exit status, in the manner of a shell."""
        self._campaign.run()
        return 128 + (self._signal or 0) if self._status is None else self._status

    def stop(self, number: int) -> None:
        """Pass a signal on to the command, and keep leading for as long as it needs to exit."""
        self._signal = number
        if not self._running:
            self._campaign.stop()

    def _serve(self, term: Term) -> None:
        self._running = True
        try:
            if self._signal is None:
                self._status = self._supervise(term)
        finally:
            self._running = False
            term.resign()
            if self._status is not None or self._signal is not None:
                self._campaign.stop()

    def _supervise(self, term: Term) -> int | None:
        margin = self._election.settings.lease * _MARGIN
        link, far_end = socket.socketpair()
        arguments = [str(far_end.fileno()), str(margin), *self._command]
        with link:
            with far_end:
                guardian = subprocess.Popen(
                    [sys.executable, "-I", "-S", _GUARDIAN, *arguments],
                    env={**os.environ, "SEAWALL_FENCE": str(term.fence)},
                    pass_fds=[far_end.fileno()],
                    start_new_session=True,
                )
            try:
                return self._feed(link, guardian.pid, term)
            finally:
                link.close()
                with suppress(subprocess.TimeoutExpired):
                    guardian.wait(margin)
                # In case it was the guardian that died.
                _signal_group(guardian.pid, signal.SIGKILL)
                guardian.wait()

    def _feed(self, link: socket.socket, group: int, term: Term) -> int | None:
        """Send deadlines until the term ends. Gives the command's status, if it ended first."""
        tick = min(self._election.settings.lease * RENEW_AFTER / 4, 0.1)
        kill_at = None
        while term.active:
            if self._signal is not None and kill_at is None:
                _signal_group(group, self._signal)
                kill_at = time.monotonic() + self._grace
            if kill_at is not None and time.monotonic() >= kill_at:
                _signal_group(group, signal.SIGKILL)
                return 128 + signal.SIGKILL
            with suppress(ConnectionError, BlockingIOError):
                link.send(b"%d\n" % (time.monotonic_ns() + term._left()), socket.MSG_DONTWAIT)
            if select.select([link], [], [], tick)[0]:
                with suppress(ConnectionError, ValueError):
                    return int(link.recv(16))
                break
        return None


def _signal_group(group: int, number: int) -> None:
    # macOS answers for a group of zombies with a PermissionError.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
