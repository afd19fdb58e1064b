"""Real `seawall worker` processes that are killed, paused and cut off from their store."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter, namedtuple
from contextlib import closing, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import pytest

import seawall
from tests.support.doc_tables import ROOT
from tests.support.servers import until
from tests.support.stores import on
from tests.work.queues import fleet_app

durable = on("sqlite", "postgres")

LEASE = 1.0

Entry = namedtuple("Entry", "job fence pid time")


class Fleet:
    def __init__(self, site, folder):
        self.site = site
        self.ledger = folder / "ledger"
        self.ledger.touch()
        self.gate = str(folder / "gate")
        self.queue = fleet_app.define(site.connect(), LEASE, 1)
        self.work = self.queue.tasks["work"]
        self.processes = []

    def start(self, *options, attempts=1000):
        env = {"LEDGER": str(self.ledger), "LEASE": f"{LEASE}s", "ATTEMPTS": str(attempts)}
        command = [sys.executable, "-m", "seawall", "worker", fleet_app.__name__, *options]
        with (self.ledger.parent / "log").open("ab") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=self.site.env | env, stderr=log)
        self.processes.append(process)
        return process

    def entries(self, what):
        rows = (line.split() for line in self.ledger.read_text().split("\n")[:-1])
        return [Entry(r[1], int(r[2]), int(r[3]), float(r[4])) for r in rows if r[0] == what]

    def open_gate(self):
        Path(self.gate).touch()

    def pause(self, process):
        """On SQLite, at a moment when it does not hold the write lock, which would stop all."""
        with self.outage() if self.site.server is None else nullcontext():
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)

    @contextmanager
    def outage(self):
        if self.site.server is None:
            with closing(sqlite3.connect(self.queue.store.path, timeout=60)) as db:
                db.execute("BEGIN IMMEDIATE")
                yield
        else:
            self.site.server.kill()
            yield
            self.site.server.start()


@pytest.fixture
def fleet(site, tmp_path):
    fleet = Fleet(site, tmp_path)
    yield fleet
    fleet.open_gate()
    for process in fleet.processes:
        process.kill()
        process.wait()


@durable
def test_a_killed_workers_job_starts_again_ahead_of_the_backlog(fleet):
    job = fleet.work.enqueue(gate=fleet.gate)
    victim = fleet.start("--concurrency", "1")
    until(lambda: fleet.entries("started"))
    fleet.work.options(priority=9).enqueue_many([0.02] * 3000)
    fleet.start("--concurrency", "1")
    until(lambda: len(fleet.entries("started")) > 1)

    victim.kill()
    fleet.open_gate()

    assert job.result(60) == 2
    assert fleet.queue.stats().ready > 2000


@durable
def test_a_paused_workers_write_is_rejected(fleet):
    job = fleet.work.enqueue(gate=fleet.gate)
    sleeper = fleet.start()
    until(lambda: fleet.entries("started"))
    fleet.pause(sleeper)
    fleet.open_gate()
    fleet.start()
    assert job.result(60) == 2

    sleeper.send_signal(signal.SIGCONT)

    assert until(lambda: fleet.entries("refused"))[0][:3] == (job.id, 1, sleeper.pid)
    assert job.result() == 2


@on("sqlite")
def test_a_job_that_kills_its_worker_dies_alone(fleet):
    neighbours = fleet.work.enqueue_many([0.3] * 3)
    poison = fleet.queue.tasks["poison"].enqueue()

    exits = []
    while 0 not in exits:
        exits.append(fleet.start("--until-idle", attempts=2).wait(60))

    assert exits == [-9, -9, 0]
    with pytest.raises(seawall.JobFailed, match="died, froze or lost the store"):
        poison.result()
    assert poison.record().attempts == 2
    assert [job.state for job in neighbours] == ["succeeded"] * 3


@durable
def test_sigterm_finishes_short_jobs_and_hands_back_the_rest(fleet):
    short, long = fleet.work.enqueue(gate=fleet.gate), fleet.work.enqueue(600)
    worker = fleet.start("--grace", "1h")
    until(lambda: len(fleet.entries("started")) == 2)

    worker.terminate()
    fleet.open_gate()
    short.result(60)
    worker.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(0.3)
    worker.send_signal(signal.SIGINT)

    assert worker.wait(60) == 0
    assert (long.state, long.record().attempts) == ("ready", 0)


@durable
def test_a_worker_rides_out_an_outage_longer_than_the_lease(fleet):
    job = fleet.work.enqueue(gate=fleet.gate)
    fleet.start()
    until(lambda: fleet.entries("started"))

    with fleet.outage():
        fleet.open_gate()
        time.sleep(LEASE * 1.2)

    assert job.result(60) == 1
    assert fleet.work.enqueue().result(60) == 1


@on("sqlite")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_processes_are_replaced_and_end_with_their_parent(fleet, ending):
    parent = fleet.start("--processes", "2", "--concurrency", "1", "--grace", "50ms")
    jobs = fleet.work.enqueue_many([600, 600])
    victim = until(lambda: fleet.entries("started")[1:])[0].pid

    if ending == signal.SIGTERM:
        os.kill(victim, signal.SIGKILL)
        until(lambda: len({entry.pid for entry in fleet.entries("started")}) == 3)
    parent.send_signal(ending)

    assert parent.wait(60) == (0 if ending == signal.SIGTERM else -9)
    until(lambda: [job.state for job in jobs] == ["ready", "ready"])


@on("sqlite")
def test_a_child_that_a_job_forks_does_not_inherit_the_grace_period(fleet):
    fleet.start()

    assert fleet.queue.tasks["fork_and_terminate"].enqueue().result(60) == -signal.SIGTERM


def storm(fleet, count, seconds_each, seed, longest_gap=LEASE):
    """Run `count` jobs through four workers under random faults, and check the books."""
    chance, faults, kills, disturbed = random.Random(seed), Counter(), [], []
    fleet.queue.pause()
    jobs = fleet.work.enqueue_many(chance.expovariate(1 / seconds_each) for _ in range(count))
    workers = [fleet.start() for _ in range(4)]
    until(lambda: len(fleet.entries("loaded")) == 4)
    fleet.queue.resume()
    until(lambda: len({entry.pid for entry in fleet.entries("started")}) == 4)

    while fleet.queue.stats().ready:
        for fault in chance.sample(["kill", "kill", "pause", "outage"], 4):
            place, began = chance.randrange(4), time.time()
            if fault == "kill":
                workers[place].kill()
                kills.append((workers[place].pid, began))
                workers[place] = fleet.start()
            elif fault == "pause":
                workers[place].send_signal(signal.SIGSTOP)
                time.sleep(LEASE + 1)
                # On SQLite it may have been holding the write lock, and so have stopped them all.
                if fleet.entries("started")[-1].time < began + LEASE:
                    disturbed.append((began, time.time() + 1.5))
                workers[place].send_signal(signal.SIGCONT)
            else:
                with fleet.outage():
                    time.sleep(chance.uniform(0, longest_gap))
                disturbed.append((began, time.time() + 1.5))
            faults[fault] += 1
            time.sleep(chance.uniform(0, longest_gap))
    until(lambda: (stats := fleet.queue.stats()).depth + stats.running == 0, 120, 0.1)

    rows = fleet.queue.store.read("SELECT id, state, fence, result FROM {jobs}")
    assert {row[0] for row in rows if row[1] == "succeeded"} == {job.id for job in jobs}
    assert [row for row in rows if str(row[2]) != row[3]] == [], "a stale result was kept"
    assert max(Counter(entry.job for entry in fleet.entries("settled")).values()) == 1
    starts = sorted(fleet.entries("started"))
    assert len({entry[:2] for entry in starts}) == len(starts), "two attempts had one fence"
    final = {row[0]: row[2] for row in rows}
    refused = fleet.entries("refused")
    assert all(entry.fence < final[entry.job] for entry in refused)

    killed_at = dict(kills)
    takeovers = [
        after.time - at
        for before, after in pairwise(starts)
        if before.job == after.job
        and (at := killed_at.get(before.pid, after.time)) < after.time
        # Unless a second fault held it up.
        and after.fence == before.fence + 1
        and not any(start < after.time and at < end for start, end in disturbed)
    ]
    print(
        f"\n{fleet.site.kind}: {count} jobs, {dict(faults)}, {len(starts) - count} repeated, "
        f"{len(refused)} stale writes refused, slowest takeover {max(takeovers, default=0):.2f} s"
    )
    return refused, takeovers


@durable
def test_a_short_storm_loses_nothing(fleet):
    storm(fleet, 1000, 0.05, seed=1, longest_gap=0.2)


@pytest.mark.chaos
@durable
def test_a_long_storm_loses_nothing(fleet):
    seed = int(os.environ.get("SEED") or random.randrange(10**6))
    print(f"\nSEED={seed}")

    refused, takeovers = storm(fleet, 20_000, 0.05, seed)

    assert refused
    assert max(takeovers) < LEASE + 2
