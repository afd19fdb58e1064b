"""Runs another program only while this process leads. `seawall lead` uses it.

This lets any program, such as a cron daemon, run on one host at a time. The program must have
stopped before another host can be elected, even if this process is killed or frozen. So a separate
*watchdog* process starts it, and kills it unless this process keeps extending its deadline.

The *grace* is the time between SIGTERM and SIGKILL in a normal stop. The *margin* is that time when
the lease is running out.
"""

import math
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
from seawall.election.settings import RENEW_FRACTION, TRUSTED_FRACTION
from seawall.election.term import Term
from seawall.election.watchdog import POLL_INTERVAL, Descendants, descendants_of, signal_group

_WATCHDOG = Path(__file__).with_name("watchdog.py")
# The part of the lease between SIGTERM and SIGKILL, which both come before the lease can pass on.
_MARGIN = (1 - TRUSTED_FRACTION) * 0.75


class LeadingCommand:
    """Runs `command` in each term that `election` wins, until it exits or `stop` is called.

    A watchdog process starts the command and stops it; see `watchdog`. This process sends the
    watchdog the term's deadline, and stops the command itself if the watchdog fails.
    """

    def __init__(self, election: LeaderElection, command: Sequence[str], grace: float) -> None:
        self._election, self._command, self._grace = election, command, grace
        self._margin = election.settings.lease * _MARGIN
        self._campaign = election.campaign(self._lead)
        self._signal: int | None = None
        self._running = False
        self._status: int | None = None

    def run(self) -> int:
        """Returns the command's exit status, as a shell would. Call it on the main thread."""
        # If SIGCHLD is ignored, the watchdog's id is free for reuse as soon as it ends.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._campaign.run()
        return 128 + (self._signal or 0) if self._status is None else self._status

    def stop(self, signum: int) -> None:
        """Forwards a signal to the command's processes, and keeps leading until they end."""
        self._signal = signum
        if not self._running:
            self._campaign.stop()

    def _lead(self, term: Term) -> None:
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
        """Runs the command, and returns only when it and all its descendants have ended."""
        channel, watchdog_end = socket.socketpair()
        arguments = [*map(str, (watchdog_end.fileno(), self._grace, self._margin)), *self._command]
        with channel:
            with watchdog_end:
                watchdog = subprocess.Popen(
                    [sys.executable, "-I", "-S", _WATCHDOG, *arguments],
                    env={**os.environ, "SEAWALL_FENCE": str(term.fence)},
                    pass_fds=[watchdog_end.fileno()],
                    start_new_session=True,
                )
            descendants = descendants_of(watchdog.pid)
            try:
                return self._watch(channel, descendants, term)
            finally:
                # In case the watchdog is paused or dead. It is waited for last, because until
                # then its id cannot be reused.
                descendants.kill()
                signal_group(watchdog.pid, signal.SIGKILL)
                watchdog.wait()

    def _watch(self, channel: socket.socket, descendants: Descendants, term: Term) -> int | None:
        """Sends deadlines until all have ended or their time is up. Returns the exit status."""
        tick = min(self._election.settings.lease * RENEW_FRACTION / 4, 0.1)
        status, kill_at = None, math.inf
        while (now := time.monotonic()) < kill_at:
            left = term._remaining_ns()
            if not left:
                kill_at = min(kill_at, now + self._margin)
            elif self._signal is not None or status is not None:
                kill_at = min(kill_at, now + self._grace + self._margin)
            message = b"%d %d\n" % (left and time.monotonic_ns() + left, self._signal or 0)
            with suppress(ConnectionError, BlockingIOError):
                channel.send(message, socket.MSG_DONTWAIT)
            if select.select([channel], [], [], min(tick, kill_at - now))[0]:
                try:
                    status = int(channel.recv(16))
                except (ConnectionError, ValueError):
                    self._stop_orphans(descendants, term, kill_at)
                    break
        return status

    def _stop_orphans(self, descendants: Descendants, term: Term, kill_at: float) -> None:
        """Stops the command's processes after the watchdog was killed, with the usual grace."""
        if descendants.are_running():
            descendants.ask_to_stop(self._signal or signal.SIGTERM)
        kill_at = min(kill_at, time.monotonic() + self._grace)
        while (now := time.monotonic()) < kill_at and descendants.are_running():
            if not term.active:
                kill_at = min(kill_at, now + self._margin)
            time.sleep(POLL_INTERVAL)
