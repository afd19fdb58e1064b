"""What must hold after the faults. Each check yields a line for each thing that is wrong."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

# Sessions that a client has closed take a moment to end, so an excess counts only if it lasts.
SAMPLES_IN_A_ROW = 4


class Disturbance(NamedTuple):
    """A time in which the process `pid`, or every process, could not renew a lease."""

    pid: int | None
    start: float
    end: float


class Stop(NamedTuple):
    node: str
    pid: int
    start: float
    end: float
    status: int


def _events(entries, *kinds):
    return sorted((each for each in entries if each["event"] in kinds), key=lambda it: it["time"])


def lost_work(entries, outcomes):
    """`outcomes` has what the store says in the end of each acknowledged job and run, by name."""
    ended = {(each["name"], each["key"]) for each in _events(entries, "ended")}
    names = {name for name, _ in ended}
    for each in _events(entries, "job", "run"):
        name = each["name"]
        if each["event"] == "job":
            due, has_run = "succeeded", (name, each["key"]) in ended
        else:
            due, has_run = "completed", {f"{name} first", f"{name} second"} <= names
        if outcomes[name] != due or not has_run:
            yield f"{each['event']} {name} was acknowledged; it is {outcomes[name]}; ran: {has_run}"
    for name, count in Counter(name for name, _ in ended).items():
        if count > 1:
            yield f"{name} ran under {count} idempotency keys"
    for before, after in pairwise(_events(entries, "term")):
        if after["fence"] <= before["fence"]:
            yield f"the fence {after['fence']} was handed out after {before['fence']}"


def repeats(entries):
    """Pairs of starts of one job or step."""
    starts = defaultdict(list)
    for each in _events(entries, "started"):
        starts[each["name"]].append(each)
    return [pair for each in starts.values() for pair in pairwise(each)]


def needless_repeats(entries, disturbances, stops, lease):
    """A worker is healthy unless it was stopped, or could not renew for a quarter of a lease."""
    pauses = [Disturbance(it["pid"], it["since"], it["time"]) for it in _events(entries, "paused")]
    for first, second in repeats(entries):
        pid, start, end = first["pid"], first["time"], second["time"]
        # The lease began with the claim, whose reply may have been held up.
        lost = sum(
            each.end - each.start
            for each in (*disturbances, *pauses)
            if each.pid in (None, pid) and each.start < end and each.end > start - lease / 4
        )
        if lost < lease / 4 and not any(it.pid == pid and it.start < end for it in stops):
            yield (
                f"{first['name']} started on the healthy worker {pid} at {start:.2f}, "
                f"and again on {second['pid']} {end - start:.2f} s later"
            )


def peak_connections(samples, node):
    counts = [count[node] for _, count in samples]
    return max(min(counts[n : n + SAMPLES_IN_A_ROW]) for n in range(len(counts) - SAMPLES_IN_A_ROW))


def excess_connections(samples, limits):
    for node, limit in limits.items():
        if (peak := peak_connections(samples, node)) > limit:
            yield f"{node} held {peak} connections, and its limit is {limit}"


def slow_stops(entries, stops, grace, margin):
    for stop in stops:
        pauses = (it for it in _events(entries, "paused") if it["pid"] == stop.pid)
        paused = sum(it["time"] - it["since"] for it in pauses if it["time"] > stop.start)
        if stop.end - stop.start - paused > grace + margin or stop.status:
            yield (
                f"{stop.node} took {stop.end - stop.start:.1f} s to stop, with a grace period of "
                f"{grace:g} s, and its status was {stop.status}"
            )
