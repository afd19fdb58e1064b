"""One soak: start the fleet, inject the faults in a seeded order, drain the work and check it."""

import gc
import json
import time
from collections import Counter
from contextlib import ExitStack, suppress
from random import Random

from soak import ledger, plan
from soak.checks import processes, tables, work
from soak.faults import CYCLES
from soak.fleet import Fleet
from soak.ledger import Ledger
from soak.plan import PATIENCE
from soak.shop.load import MODULES, Shop
from soak.sites import SITES
from tests.support.servers import until


class Soak:
    """Sends at least `jobs` jobs in at least `seconds`, and goes on until each fault has come."""

    def __init__(self, folder, store, pace, jobs, seconds, seed, faults=None):
        self._folder, self._store, self._pace, self._seed = folder, store, pace, seed
        self._rounds = -(-jobs // plan.JOBS_PER_ROUND)
        self._interval = seconds / self._rounds
        self._cycles = (
            [faults] if faults else [CYCLES[store]] * (2 if plan.PACES[pace].is_long else 1)
        )
        self._faults, self._shop = Counter(), None
        #: What was measured, each figure's level in each quarter, and what each check found.
        self.figures, self.levels, self.problems = {}, {}, {}

    def run(self):
        with ExitStack() as stack:
            self._fleet = Fleet(SITES[self._store], self._folder, self._pace, stack)
            self._start()
            try:
                self._inject_faults()
                self._drain()
            except (RuntimeError, TimeoutError) as error:  # The ledger may show why.
                self.problems["progress"] = [str(error)]
            relays = [node.relay for node in self._fleet.nodes if node.relay]
            self.figures["replies cut"] = sum(relay.counts().cuts for relay in relays)
        self._keep_measurements()
        gc.disable()  # The ledger is millions of objects, with no cycles.
        try:
            self._judge(Ledger(ledger.read(node.ledger for node in self._fleet.nodes)))
        finally:
            gc.enable()

    def _start(self):
        fleet, modules = self._fleet, ["soak.service"]
        if fleet.pace.is_long:
            self._shop = Shop(fleet, self._seed)
            modules += MODULES
        options = ["--concurrency", plan.CONCURRENCY, "--grace", f"{fleet.pace.grace}s"]
        fleet.workers += [
            fleet.add(f"worker_{n + 1}", "seawall", "worker", *modules, *options)
            for n in range(fleet.pace.workers)
        ]
        (self._folder / "rounds").touch()
        arguments = (self._interval, self._folder)
        fleet.producer = fleet.add("producer", "soak.producer", *arguments)
        self._require_standby()
        for node in (fleet.producer, *fleet.workers):
            node.await_work()
        if self._shop:
            self._shop.open()
        fleet.start_sampling()
        self._began = time.time()

    def _require_standby(self):
        if self._store == "postgres":
            self._fleet.site.require_standby()

    def _inject_faults(self):
        """Spreads the faults evenly over the work, so that a slow machine gets no more of them."""
        fleet, random = self._fleet, Random(self._seed)
        faults = [it for cycle in self._cycles for it in random.sample(cycle, len(cycle))]
        for count, fault in enumerate(faults, 1):
            time.sleep(fleet.pace.calm)
            self._await_rounds(self._rounds * count // (len(faults) + 1))
            self._require_standby()
            print(f"{time.time():.2f} round {self._rounds_sent()}: {fault.__name__}", flush=True)
            self._faults[fault.__name__] += 1
            fault(fleet, random)
            self._await_rounds(self._rounds_sent() + 1)
        self._await_rounds(self._rounds)
        (self._folder / "enough").touch()

    def _await_rounds(self, count):
        def the_producer_has_sent_more():
            return self._rounds_sent() > sent

        while (sent := self._rounds_sent()) < count:
            until(the_producer_has_sent_more, PATIENCE, 0.1)

    def _rounds_sent(self):
        for node in self._fleet.nodes:
            node.require_running()
        return (self._folder / "rounds").stat().st_size

    def _drain(self):
        fleet = self._fleet
        until(lambda: fleet.producer.process.poll() is not None, PATIENCE, 0.1)
        if fleet.producer.process.returncode:
            fleet.producer.require_running()
        if self._shop:
            self._shop.close()
        self._await_passing(tables.unfinished)
        if fleet.pace.is_long:
            self._await_passing(tables.leftovers)
        fleet.stops += [worker.stop() for worker in fleet.workers]

    def _await_passing(self, check):
        """Repeats a check until it passes, or until what it finds no longer changes."""

        def found():
            time.sleep(self._fleet.pace.sampling)
            return list(check(self._fleet.site.sql))

        lines = found()
        with suppress(TimeoutError):
            while lines:
                until(lambda: found() != lines, PATIENCE)  # noqa: B023
                lines = found()
        self.problems |= {check.__name__: lines} if lines else {}

    def _keep_measurements(self):
        """Writes what the checks read besides the ledger, so that a failure can be examined."""
        names = ("disturbances", "kills", "stops", "samples")
        kept = {name: getattr(self._fleet, name) for name in names}
        (self._folder / "fleet.json").write_text(json.dumps(kept))

    def _judge(self, book):
        fleet, pace = self._fleet, self._fleet.pace
        rounds, names = [it.time for it in book.events("round")], [it.name for it in fleet.nodes]
        ends = dict(fleet.kills) | {stop.pid: stop.start for stop in fleet.stops}
        checks = {
            "lost": work.lost_jobs(book),
            "duplicates": work.duplicates(book),
            "half done": work.half_done_runs(book),
            "order": work.broken_order(book),
            "running": work.too_many_running(book),
            "rate": work.too_fast(book),
            "ticks": work.missing_ticks(book, self._began + plan.TICK, rounds[-1]),
            "leaders": work.two_leaders(book),
            "repeats": processes.needless_repeats(book, fleet.disturbances, ends, pace.lease),
            "stops": processes.slow_stops(book, fleet.stops, pace.grace),
            "connections": processes.excess_connections(fleet.samples, names),
            "tracebacks": processes.tracebacks(node.log for node in fleet.nodes),
        }
        if pace.is_long and "progress" not in self.problems:
            self.levels = processes.quarters(fleet.samples, rounds)
            self.figures["speedup"] = speedup = round(processes.speedup(rounds, pace.retention), 2)
            self.figures["orders"] = dict(Counter(it.status for it in self._shop.customers.orders))
            highest = processes.quarters(fleet.samples, rounds, max)
            checks["growth"] = processes.growth(self.levels, highest, speedup)
            checks["shop"] = self._shop.problems()
        self.problems |= {name: lines for name, check in checks.items() if (lines := list(check))}
        peaks = Counter()
        for scope, limit, peak in work.running_peaks(book):
            kind = "items" if "." in scope else "partition" if "/" in scope else "queue"
            peaks[f"{kind} (limit {limit})"] = max(peaks[f"{kind} (limit {limit})"], peak)
        self.figures |= {
            "minutes of load": round((rounds[-1] - self._began) / 60, 1),
            **{f"{it}s": len(book.events(it)) for it in ("job", "run", "term")},
            "ticks": sum(name.startswith("tick of") for name in book.attempts),
            "attempts": sum(map(len, book.attempts.values())),
            "repeats": sum(1 for _ in processes.repeats(book)),
            "most running": dict(peaks),
            "connections": {it: processes.peak_connections(fleet.samples, it) for it in names},
            "slowest stop": round(max((it.end - it.start for it in fleet.stops), default=0), 1),
            "faults": dict(sorted(self._faults.items())),
        }
