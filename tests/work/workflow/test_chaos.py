"""Trips under failing steps, killed and paused workers and supervisors, and store restarts.

The verdict comes from the booking services' own ledgers.
"""

import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import pytest

import seawall
from seawall.demo.trip.services import BookingService
from seawall.work import RunConflict
from seawall.work.workflow import count_runs, supervisor
from tests.support.servers import until
from tests.work.workflow import unreliable_agency as agency

FAULTS = ["kill", "kill supervisor", "pause", "pause supervisor", "restart"]


def pid_of(worker):
    return int(worker.split(":")[-2])


class Fleet:
    def __init__(self, site, ports, rng):
        self.site, self.ports, self.rng = site, ports, rng
        self.store = site.connect()
        self.workers, self.faults = {}, Counter()
        #: When each worker was struck, and when each outage of the store ended.
        self.struck, self.outages = [], []

    def add(self):
        numbers = (self.rng.randrange(2**32), *self.ports)
        command = [sys.executable, agency.__file__, *map(str, numbers)]
        process = subprocess.Popen(command, env=self.site.env, stdout=subprocess.PIPE)
        self.workers[process.pid] = process
        with process.stdout:
            assert process.stdout.readline() == b"ready\n"

    def remove(self, pid):
        process = self.workers.pop(pid)
        process.kill()
        process.wait()

    def close(self):
        for pid in list(self.workers):
            self.remove(pid)

    def supervisor(self):
        with suppress(seawall.StoreUnavailable):
            leader = seawall.LeaderElection(supervisor.ELECTION, self.store).leader()
            return leader and pid_of(leader.holder) in self.workers and pid_of(leader.holder)

    def strike(self, fault):
        if fault == "restart":
            if self.site.server:
                self.site.server.restart()
                self.outages.append(time.time())
                self.faults[fault] += 1
            return
        pid = until(self.supervisor)
        if "supervisor" not in fault:
            pid = self.rng.choice([each for each in self.workers if each != pid])
        self.struck.append((pid, time.time()))
        self.faults[fault] += 1
        if fault.startswith("kill"):
            self.remove(pid)
            self.add()
            return
        self.workers[pid].send_signal(signal.SIGSTOP)
        time.sleep(agency.LEASE + (1.5 if "supervisor" in fault else 0.5))
        blocked = self.is_blocked()
        self.workers[pid].send_signal(signal.SIGCONT)
        if blocked:
            self.outages.append(time.time())

    def is_blocked(self):
        """On SQLite, a process that is paused inside a write stops everybody until it goes on."""
        try:
            self.store.transaction(lambda _: None, timeout=200_000_000)
        except seawall.StoreUnavailable:
            return True
        return False

    def takeovers(self, record):
        """The seconds from each strike, or the outage after it, until another worker went on."""
        for entry, following in zip(record.history, record.history[1:], strict=False):
            if entry.kind == "run_recovered" and following.by not in (None, "customer"):
                victim = pid_of(entry.details["reason"].split()[2])
                strikes = [at for pid, at in self.struck if pid == victim and at < entry.time]
                ends = [at for at in self.outages if at < following.time + 0.5]
                # A worker that was starved rather than struck has no moment to count from.
                if strikes and entry.time - strikes[-1] < 10:
                    # The worker that took over may have been struck before its first entry.
                    taken = entry if following.kind == "run_recovered" else following
                    yield taken.time - max(strikes + ends), record


def patiently(action):
    def attempt():
        with suppress(seawall.StoreUnavailable):
            return [action()]

    return until(attempt, pause=0.05)[0]


def sell(trip, count, per_second, rng, runs):
    for number in range(count):
        wish = {
            "flight": "full" if rng.random() < 0.15 else "seat",
            "car": "none" if rng.random() < 0.15 else "small",
        }
        run = patiently(partial(trip.start, wish, id=f"trip-{number}"))
        runs.append(run)
        with suppress(RunConflict):
            if rng.random() < 0.7:
                patiently(partial(run.approve, "traveller", by="customer"))
            if rng.random() < 0.05:
                patiently(lambda: rng.choice(runs[-20:]).compensate(by="customer"))
        time.sleep(1 / per_second)


def run_trips(site, seed, count, per_second, faults):
    rng, runs = random.Random(seed), []
    with ExitStack() as stack:
        services = [
            stack.enter_context(BookingService(name, sold_out=("full", "none")))
            for name in ("airline", "hotel", "rental")
        ]
        fleet = Fleet(site, [service.port for service in services], rng)
        stack.callback(fleet.close)
        for _ in range(3):
            fleet.add()
        until(fleet.supervisor)
        trip = agency.build(site.connect(), fleet.ports)
        seller = threading.Thread(
            target=sell, args=(trip, count, per_second, random.Random(seed), runs), daemon=True
        )
        seller.start()
        for fault in faults(rng, seller.is_alive):
            time.sleep(rng.uniform(0.3, 0.8))
            fleet.strike(fault)
        seller.join()

        def settled():
            counts = patiently(lambda: count_runs(fleet.store))["trip"]
            return sum(n for status, n in counts.items() if status.is_final) == count

        def final(run):
            record = patiently(run.record)
            return record.status.is_final and record

        until(settled, 100, pause=0.1)
        # A late result may still open a run again, for a moment.
        records = [until(partial(final, run)) for run in runs]
    check_ledgers(records, services)
    return fleet, records


def check_ledgers(records, services):
    ledgers = [Counter(trip for trip, _, _ in service.standing()) for service in services]
    for record in records:
        timeline = f"{record.id}\n{record.timeline()}"
        wanted = {"completed": [1, 1, 1], "compensated": [0, 0, 0]}.get(record.status)
        assert [ledger[record.id] for ledger in ledgers] == wanted, timeline
        done = set()
        for entry in record.history:
            assert not (entry.kind == "step_started" and entry.step in done), timeline
            done |= {entry.step} if entry.kind == "step_succeeded" else set()


def test_every_trip_is_booked_or_undone(sql_site):
    faults = ["kill supervisor", "pause", "restart"]

    _, records = run_trips(sql_site, 1, 100, 30, lambda *_: faults)

    assert {"completed", "compensated"} <= {record.status for record in records}


@pytest.mark.chaos
def test_two_thousand_trips(sql_site):
    seed = random.randrange(2**32)
    print(f"\ntrips on {sql_site.kind}, seed {seed}")

    def at_random(rng, selling):
        while selling():
            yield rng.choice(FAULTS)

    fleet, records = run_trips(sql_site, seed, 2000, 30, at_random)

    kinds = Counter(entry.kind for record in records for entry in record.history)
    takeovers = [each for record in records for each in fleet.takeovers(record)]
    slowest, its_run = max(takeovers, key=lambda each: each[0])
    print(dict(Counter(str(record.status) for record in records)), dict(fleet.faults))
    print({kind: kinds[kind] for kind in ("step_failed", "undo_failed", "step_late", "step_lost")})
    entries = (entry for record in records for entry in record.history)
    print(f"{sum(bool(entry.details.get('stand_in')) for entry in entries)} by a stand-in, of")
    print(f"{len(takeovers)} takeovers, the slowest {slowest:.2f} s; lease {agency.LEASE} s")
    start = its_run.started_at
    faults = [(pid, round(at - start, 1)) for pid, at in fleet.struck if abs(at - start) < 10]
    assert slowest <= agency.LEASE + 3, f"struck: {faults}\n{its_run.timeline()}"
