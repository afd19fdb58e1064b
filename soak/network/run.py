"""One run: start the fleet, inject the faults in a seeded order, drain the work and check it."""

import sys
import time
from contextlib import suppress
from random import Random
from typing import NamedTuple

import seawall
from soak.network import invariants
from soak.network.faults import FAULTS
from soak.network.fleet import MAX_CONNECTIONS, Fleet
from soak.network.node import build
from tests.support.servers import until


class Pace(NamedTuple):
    """The durations of a run, in seconds."""

    lease: float
    grace: float
    # How much longer than the grace period a process may take to exit.
    stop_margin: float
    # How long a fault lasts, and the time between two.
    outage: float
    calm: float


# The default lease. An outage outlasts it, and two timeouts of a store operation.
FULL = Pace(lease=15, grace=5, stop_margin=3, outage=23, calm=8)
# It runs beside other tests, where the interpreter alone can take a second to exit.
SHORT = Pace(lease=4, grace=1, stop_margin=4, outage=0.8, calm=0.2)
UNFINISHED = ("pending", "running")


def run(folder, pace, seed, faults=tuple(FAULTS)):
    """Returns the figures, and the problems that each check found."""
    random = Random(seed)
    with Fleet(folder, pace) as fleet:
        for node in fleet.nodes:
            node.await_work()
        for name in random.sample(faults, len(faults)):
            time.sleep(pace.calm)
            print(f"{time.time():.2f} {name}", file=sys.stderr)
            FAULTS[name](fleet, random)
            fleet.producer.await_work(since=time.time())
        fleet.stops.append(fleet.producer.stop())
        outcomes = _drain(fleet)
        fleet.stops += [worker.stop() for worker in fleet.workers]
        cuts = sum(node.relay.counts().cuts for node in fleet.nodes)

    entries = [entry for node in fleet.nodes for entry in node.entries()]
    limits = {node.name: MAX_CONNECTIONS[node.role] for node in fleet.nodes}
    figures = {
        "acknowledged": len(outcomes),
        "terms": sum(entry["event"] == "term" for entry in entries),
        "repeated": len(invariants.repeats(entries)),
        "replies cut": cuts,
        "connections": {name: invariants.peak_connections(fleet.samples, name) for name in limits},
        "slowest stop": round(max(stop.end - stop.start for stop in fleet.stops), 1),
    }
    checks = {
        "lost": invariants.lost_work(entries, outcomes),
        "repeated": invariants.needless_repeats(
            entries, fleet.disturbances, fleet.stops, pace.lease
        ),
        "connections": invariants.excess_connections(fleet.samples, limits),
        "stops": invariants.slow_stops(entries, fleet.stops, pace.grace, pace.stop_margin),
        "crashes": (str(node.log) for node in fleet.nodes if "Traceback" in node.log.read_text()),
    }
    return figures, {name: lines for name, check in checks.items() if (lines := list(check))}


def _drain(fleet):
    """Waits for the work to end. Returns the state of each acknowledged job and run, by name."""
    with seawall.connect(fleet.primary.url) as store:
        queue, _, workflow = build(store, fleet.pace.lease)

        def is_drained():
            for worker in fleet.workers:
                worker.require_running()
            stats = queue.stats()
            return not (stats.depth or stats.running or any(map(workflow.runs, UNFINISHED)))

        def outcome(entry):
            try:
                if entry["event"] == "job":
                    return queue.get(entry["key"]).state
                return workflow.get(entry["name"]).status
            except (seawall.JobNotFound, seawall.RunNotFound):
                return "missing"

        with suppress(TimeoutError):  # What is stuck then shows as lost.
            until(is_drained, 30 + 5 * fleet.pace.lease, 0.2)
        acknowledged = (it for it in fleet.producer.entries() if it["event"] in ("job", "run"))
        return {entry["name"]: outcome(entry) for entry in acknowledged}
