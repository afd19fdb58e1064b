"""The leader's side of `seawall lead`, with a made-up watchdog and a manual clock.

tests/cli/test_lead.py has real processes. Here none is started, and no signal is sent.
"""

import math
import os
import signal
import socket
from types import SimpleNamespace

import pytest

from seawall import LeaderElection
from seawall.election import command
from seawall.election.command import LeadingCommand
from seawall.election.watchdog import Descendants
from seawall.stores.leases import LeaseHandle
from seawall.stores.sqlite import SqliteStore


class Watchdog(Descendants):
    """Stands for the watchdog's process, its descendants, and the time that passes in a wait.

    `plan` has what happens at each time, in seconds. `log` has the times of what is done to it.
    """

    pid, ends_at = 2**30, math.inf

    def __init__(self):
        self.now, self.plan, self.log, self.messages, self.waits = 0, {}, [], [], []

    def start(self, arguments, pass_fds, **_):
        self.channel = socket.socket(fileno=os.dup(*pass_fds))
        self.arguments = arguments[5:]
        return self

    def select(self, sockets, _, __, timeout, select=command.select.select):
        if not select(sockets, [], [], 0)[0]:
            if self.channel.fileno() >= 0:
                self.messages.append(tuple(map(int, self.channel.recv(4096).split()[-2:])))
            self.sleep(timeout)
        return select(sockets, [], [], 0)

    def sleep(self, seconds):
        self.waits.append(round(seconds, 6))
        self.now += max(seconds, 1e-9)
        assert self.now < 100
        for time in [time for time in self.plan if time <= self.now + 1e-6]:
            self.plan.pop(time)()

    def send(self, signum):
        self.log.append((round(self.now, 2), signum))

    def are_running(self):
        return self.now < self.ends_at - 1e-6

    def kill(self):
        self.send("killed")

    def wait(self):
        self.channel.close()
        self.send("waited")


@pytest.fixture
def dog(monkeypatch):
    dog = Watchdog()
    now = {"monotonic": lambda: dog.now, "monotonic_ns": lambda: round(dog.now * 1e9)}
    for name, fake in {
        "subprocess": SimpleNamespace(Popen=dog.start),
        "select": dog,
        "time": SimpleNamespace(sleep=dog.sleep, **now),
        "descendants_of": lambda pid: dog,
        "signal_group": lambda group, signum: dog.send((group, signum)),
    }.items():
        monkeypatch.setattr(command, name, fake)
    return dog


@pytest.fixture
def lead(tmp_path, clock, dog):
    """Returns a function that builds a command with a grace of 5 s. It leads only once."""

    def lead(lease="20s"):
        election = LeaderElection("e", store, lease=lease, clock=clock)
        leading = LeadingCommand(election, ["program", "argument"], 5.0)
        dog.wait = lambda wait=dog.wait: (wait(), leading.stop(signal.SIGHUP))
        return leading

    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield lead


def ended_at(time):
    return [(time, "killed"), (time, (Watchdog.pid, signal.SIGKILL)), (time, "waited")]


@pytest.mark.parametrize(("lease", "tick"), [(20, 0.1), (1, 0.05)])
def test_the_watchdog_hears_of_the_deadline_often_and_of_a_signal_at_once(dog, lead, lease, tick):
    leading = lead(lease)
    dog.plan = {tick: lambda: leading.stop(signal.SIGINT), 2 * tick: lambda: dog.channel.close()}
    dog.ends_at = 0

    leading.run()

    assert dog.waits == [tick, tick]
    assert dog.messages == [(lease * 0.8e9, 0), (round((tick + lease * 0.8) * 1e9), signal.SIGINT)]
    assert [*map(float, dog.arguments[:2]), *dog.arguments[2:]] == [
        *(5, pytest.approx(lease * 0.15), "program", "argument")
    ]
    assert dog.log == ended_at(2 * tick)


@pytest.mark.parametrize(
    ("cause", "killed_at", "status"),
    [("signal", 1 + 5 + 3, 129), ("exit", 1 + 5 + 3, 7), ("loss", 1 + 3, 129)],
)
def test_what_a_paused_watchdog_leaves_is_killed_15_percent_of_the_lease_late(
    dog, lead, clock, cause, killed_at, status
):
    leading = lead()
    dog.plan[1] = {
        "signal": lambda: leading.stop(signal.SIGHUP),
        "exit": lambda: dog.channel.send(b"7"),
        "loss": lambda: setattr(clock, "wall", lambda: 10**12),
    }[cause]

    assert leading.run() == status

    assert dog.log == ended_at(killed_at)
    assert (dog.messages[-1][0] == 0) == (cause == "loss")


@pytest.mark.parametrize(
    ("before", "after", "signum", "killed_at"),
    [
        (None, None, signal.SIGTERM, 6 + 5),
        (None, "end", signal.SIGTERM, 7),
        (None, "loss", signal.SIGTERM, 7 + 3),
        ("signal", None, signal.SIGINT, 1 + 5 + 3),
    ],
)
def test_what_a_killed_watchdog_leaves_is_asked_to_stop_and_has_its_grace(
    dog, lead, clock, before, after, signum, killed_at
):
    leading = lead()
    events = {
        None: lambda: None,
        "signal": lambda: leading.stop(signal.SIGINT),
        "end": lambda: setattr(dog, "ends_at", 0),
        "loss": lambda: setattr(clock, "wall", lambda: 10**12),
    }
    dog.plan = {1: events[before], 6: lambda: dog.channel.close(), 7: events[after]}

    leading.run()

    assert dog.log[:2] == [(6, signum), (6, signal.SIGCONT)]
    assert (dog.log[2][0], dog.waits[-1]) == (pytest.approx(killed_at, abs=0.03), 0.02)


@pytest.mark.parametrize("has_led", [False, True])
def test_a_standby_that_is_stopped_does_not_wait_to_be_elected(tmp_path, dog, monkeypatch, has_led):
    def held_by_other_for(handle, timeout):
        if has_led and not dog.log:
            return 0
        leading.stop(signal.SIGTERM)
        looks.append(handle)
        return 1 if len(looks) == 1 else 1 / 0

    looks, dog.ends_at, dog.plan[0] = [], 0, lambda: dog.channel.close()
    monkeypatch.setattr(LeaseHandle, "held_by_other_for", held_by_other_for)
    monkeypatch.setattr("seawall.election.campaign.POLL_INTERVAL", 0)
    with SqliteStore(str(tmp_path / "store.db")) as store:
        leading = LeadingCommand(LeaderElection("e", store, lease="1h"), ["program"], 5.0)

        assert (leading.run(), bool(dog.log)) == (128 + signal.SIGTERM, has_led)


def test_a_command_that_is_stopped_as_it_is_elected_never_starts(tmp_path, dog):
    with SqliteStore(str(tmp_path / "store.db")) as store:
        election = LeaderElection("e", store)
        leading = LeadingCommand(election, ["program"], 5.0)
        election.subscribe(lambda event: leading.stop(signal.SIGTERM))
        before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)

        try:
            assert (leading.run(), dog.log) == (128 + signal.SIGTERM, [])
        finally:
            assert signal.signal(signal.SIGCHLD, before) == signal.SIG_DFL
