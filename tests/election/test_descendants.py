"""Which processes count as a command's descendants, in a made-up /proc. No signal is sent."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from seawall.election import watchdog
from seawall.election.watchdog import GroupDescendants, ProcessInfo, ProcessTree, signal_process
from tests.support.calls import Script

ROOT = 10


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    """The signals that would have been sent, to a group (a negative number) or to a process."""
    sent = []
    monkeypatch.setattr(watchdog, "signal_group", lambda group, n: sent.append((-group, n)))
    monkeypatch.setattr(watchdog, "signal_process", lambda it, n: not sent.append((it.pid, n)))
    return sent


@pytest.fixture
def proc(tmp_path, monkeypatch):
    """Returns a function that writes a process's file. It is in a session of its own by default."""

    def proc(pid, parent=1, session=None, group=None, state="S", threads=1, started=500):
        fields = [state, parent, group or session or pid, session or pid, *[0] * 13, threads, 0]
        (tmp_path / str(pid)).mkdir(exist_ok=True)
        (tmp_path / f"{pid}/stat").write_text(
            f"{pid} (a) b) {' '.join(map(str, fields))} {started} 0"
        )

    monkeypatch.setattr(watchdog, "_PROC", tmp_path)
    proc(ROOT)
    (tmp_path / "uptime").touch()
    return proc


@pytest.fixture
def sleeps(clock, monkeypatch):
    def sleep(seconds):
        clock.sleep(round(seconds * 1e9))

    monkeypatch.setattr(
        watchdog, "time", SimpleNamespace(monotonic=lambda: clock.elapsed, sleep=sleep)
    )
    return clock.sleeps


@pytest.mark.parametrize(
    ("state", "threads", "has_ended"), [("S", 1, False), ("Z", 1, True), ("Z", 2, False)]
)
def test_a_zombie_has_ended_unless_it_still_has_threads(proc, state, threads, has_ended):
    proc(11, parent=2, group=3, session=4, state=state, threads=threads, started=5)

    assert watchdog.read_process(11) == ProcessInfo(11, 5, 2, 3, 4, has_ended)
    assert watchdog.read_process(12) is None


def test_each_running_descendant_is_signalled_once_and_nobody_else(proc, sent):
    proc(11, ROOT, session=ROOT)
    proc(12, 1, session=ROOT, group=12)
    proc(13, 11)
    proc(14, 13)
    proc(15, 13, state="Z")
    proc(20)
    proc(21, 20)

    ProcessTree(ROOT).send(signal.SIGTERM)

    assert sorted(sent) == [(pid, signal.SIGTERM) for pid in (-ROOT, 12, 13, 14)]


def test_a_known_descendant_is_followed_when_it_is_orphaned_but_its_pid_is_not(proc):
    tree = ProcessTree(ROOT)
    proc(11, ROOT)
    assert tree.are_running()

    proc(11, parent=1)
    assert tree.are_running()
    proc(11, parent=1, started=501)
    assert not tree.are_running()


@pytest.mark.parametrize("pid", [ROOT, 11])
@pytest.mark.parametrize("change", ["ends", "is replaced"])
def test_a_child_is_not_followed_if_it_or_its_parent_goes_during_the_search(
    proc, monkeypatch, pid, change
):
    def read_process(number, read=watchdog.read_process):
        reads.append(number)
        if number == pid and reads.count(pid) > 1:
            return None if change == "ends" else read(pid)._replace(started=501)
        return read(number)

    reads = []
    proc(11, ROOT)
    monkeypatch.setattr(watchdog, "read_process", read_process)

    assert not ProcessTree(ROOT).are_running()


def test_processes_that_cannot_be_killed_are_named_once_and_tried_each_second(
    proc, sent, sleeps, capsys
):
    stuck = [ProcessInfo(pid, 0, ROOT, ROOT, ROOT, False) for pid in range(11, 22)]
    tree = ProcessTree(ROOT)
    tree._find = Script(*[stuck] * 253, [])

    tree.kill()

    assert sleeps == [0.02] * 250 + [1] * 3
    assert sent[-11:] == [(each.pid, signal.SIGKILL) for each in stuck]
    first_ten = ", ".join(map(str, range(11, 21)))
    assert capsys.readouterr().err == f"seawall: cannot kill process {first_ten}; waiting\n"


@pytest.mark.parametrize(
    "lack", [None, "linux", "/proc", "a /proc of this namespace", "its own entry", "pidfd"]
)
def test_process_groups_are_used_where_the_tree_cannot_be(proc, sent, tmp_path, monkeypatch, lack):
    monkeypatch.setattr(sys, "platform", "darwin" if lack == "linux" else "linux")
    if lack != "/proc":
        (tmp_path / "self").symlink_to(str(os.getpid() + (lack == "a /proc of this namespace")))
    if lack != "its own entry":
        proc(os.getpid())
    if lack == "pidfd":
        monkeypatch.setattr(watchdog, "signal_process", Script(False))

    found = watchdog.descendants_of(2**30)

    assert (type(found), found.root) == (GroupDescendants if lack else ProcessTree, 2**30)
    assert sent == [(os.getpid(), 0)] * (lack is None)


@pytest.mark.parametrize("last", [b"10 10 S\n12 11 Z\n20 20 S", FileNotFoundError()])
def test_groups_are_killed_and_waited_for_until_ps_shows_none(sent, sleeps, monkeypatch, last):
    listings, groups = Script(b"12 10 S", b"20 20 S\n12 11 R+", last), GroupDescendants(ROOT)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listings()))
    groups.child = 11

    groups.kill()

    assert (sent, sleeps) == ([(-11, signal.SIGKILL), (-ROOT, signal.SIGKILL)], [0.02] * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the real /proc")
def test_a_signal_that_could_not_be_sent_is_reported_and_leaves_no_file_open(monkeypatch):
    this, opened, open_file = watchdog.read_process(os.getpid()), [], os.open
    monkeypatch.setattr(os, "open", lambda *given: opened.append(open_file(*given)) or opened[-1])

    # Signal 0 only checks, and there is no signal 999.
    assert [signal_process(this, signum) for signum in (0, 999)] == [True, False]
    assert not signal_process(this._replace(pid=2**30), 0)
    assert Path(f"/proc/self/fd/{opened[-1]}").resolve() != Path("/proc/self").resolve()
