"""Real candidates under kill -9, SIGSTOP past the lease, resignations and store restarts."""

import itertools
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.servers import until

LEASE = 1.0
FAULTS = ["kill", "pause", "resign", "restart"]


class Span(NamedTuple):
    fence: int
    pid: int
    since: int
    until: int


class Fleet:
    def __init__(self, site, folder):
        self.site, self.log = site, folder / "terms"
        self.log.touch()
        self.processes = {}

    def add(self):
        program = Path(__file__).with_name("candidate.py")
        process = subprocess.Popen(
            [sys.executable, program, self.log, str(LEASE)],
            env=self.site.env,
            stdout=subprocess.PIPE,
        )
        self.processes[process.pid] = process
        with process.stdout:
            assert process.stdout.readline() == b"ready\n"

    def remove(self, pid):
        process = self.processes.pop(pid)
        process.kill()
        process.wait()

    def active_after(self, moment, fence=0):
        """A term above `fence` that has been active since `moment`."""

        def found():
            with self.log.open("rb") as log:
                log.seek(max(self.log.stat().st_size - 500, 0))
                recent = [Span(*map(int, line.split())) for line in log.read().split(b"\n")[1:-1]]
            return next((s for s in recent[::-1] if s.until > moment and s.fence > fence), None)

        return until(found)

    def strike(self, fault):
        """Inflict `fault` on the leader, and give the seconds until a successor led."""
        leader = self.active_after(time.monotonic_ns())
        process, struck_at = self.processes[leader.pid], time.monotonic_ns()
        if fault == "restart":
            self.site.server.restart()
            back_at = time.monotonic_ns()
            return max(self.active_after(back_at).since - back_at, 0) / 1e9
        process.send_signal(
            {"kill": signal.SIGKILL, "pause": signal.SIGSTOP, "resign": signal.SIGUSR1}[fault]
        )
        if fault == "pause" and self.holds_the_file(process):
            return None
        successor = self.active_after(struck_at, leader.fence)
        if fault == "kill":
            self.remove(leader.pid)
            self.add()
        process.send_signal(signal.SIGCONT)
        return (successor.since - struck_at) / 1e9

    def holds_the_file(self, process):
        """On SQLite, a process that is paused inside a write stops everybody until it goes on."""
        if self.site.server:
            return False
        try:
            with self.site.connect() as store:
                store.transaction(lambda _: None, timeout=500_000_000)
        except Exception:
            time.sleep(LEASE)
            process.send_signal(signal.SIGCONT)
            return True
        return False

    def spans(self):
        latest = {}
        for line in self.log.read_bytes().splitlines():
            span = Span(*map(int, line.split()))
            latest[span.fence, span.pid, span.since] = span
        return sorted(latest.values(), key=lambda span: span.since)


def run(site, folder, faults, rng):
    fleet, delays = Fleet(site, folder), defaultdict(list)
    try:
        for _ in range(3):
            fleet.add()
        for fault in faults:
            if fault != "restart" or site.server:
                time.sleep(rng.uniform(0, 0.2))
                if (delay := fleet.strike(fault)) is not None:
                    delays[fault].append(delay)
        # Lets a leader that was paused last show whether it still believes that it leads.
        fleet.active_after(time.monotonic_ns() + 200_000_000)
    finally:
        for pid in list(fleet.processes):
            fleet.remove(pid)

    spans = fleet.spans()
    assert len(spans) > len(delays["kill"]) + len(delays["pause"]) + len(delays["resign"])
    for earlier, later in itertools.pairwise(spans):
        assert earlier.until < later.since, "two terms were active at one moment"
        assert earlier.fence < later.fence
    return spans, delays


def test_one_leader_at_a_time(sql_site, tmp_path):
    rng = random.Random(1)

    run(sql_site, tmp_path, rng.sample(FAULTS, len(FAULTS)), rng)


@pytest.mark.chaos
def test_one_leader_at_a_time_and_a_prompt_successor(sql_site, tmp_path):
    seed = random.randrange(2**32)
    rng = random.Random(seed)
    print(f"\nelection on {sql_site.kind}, seed {seed}")

    spans, delays = run(sql_site, tmp_path, rng.choices(FAULTS, k=100), rng)

    print(f"{len(spans)} terms, lease {LEASE} s")
    for fault, seconds in delays.items():
        print(f"  {fault}: {len(seconds)} times, slowest successor {max(seconds):.2f} s")
        assert max(seconds) <= (1 if fault == "resign" else LEASE + 2)
