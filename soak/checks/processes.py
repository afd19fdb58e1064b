"""Checks of the processes: their leases, their stops, their connections and their sizes."""

from bisect import bisect
from collections import Counter
from itertools import pairwise
from statistics import median
from typing import NamedTuple

# What docs/distributed/stores.md allows a process, with the default pool of 8. Leases and
# notifications take 3, and so does each election.
MAX_CONNECTIONS = {"producer": 8 + 3, "web": 8 + 3, "worker": 8 + 3 + 3 + 3}
# Sessions that a client has closed take a moment to end, so an excess counts only if it lasts.
SAMPLES_IN_A_ROW = 4
# How much longer than its grace period a worker may take to stop. The docs allow 2.5 s, and the
# rest is for a busy machine. A stop that waited for a silent store would take 10 s.
STOP_MARGIN = 8
# What a figure may gain in the last quarter of the work: a share, plus an amount. A table that is
# never cleared gains 40%.
ALLOWED = {
    "store MB": (0.15, 0.5),
    "MB": (0.02, 0.5),
    "threads": (0.1, 4),
    "files and sockets": (0.1, 4),
    "connections": (0.1, 4),
}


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


class Sample(NamedTuple):
    time: float
    #: The sessions that each process has on the server.
    sessions: Counter
    figures: dict


def repeats(ledger):
    """Yields each attempt that did not fail and was repeated all the same, and its repeat."""
    for attempts in ledger.attempts.values():
        yield from (pair for pair in pairwise(attempts) if pair[0].event != "failed")


def needless_repeats(ledger, disturbances, ends, lease):
    """A worker is healthy unless it was ended, or could not renew for a quarter of a lease.

    `ends` has the time at which each process was killed or told to stop, by its id.
    """
    pauses = [Disturbance(it.pid, it.since, it.time) for it in ledger.events("paused")]
    for first, second in repeats(ledger):
        if "/undo " in first.name and _had_a_late_attempt(ledger, first):
            continue
        start, end = sorted((first.since, second.since))
        # The lease began with the claim, whose reply may have been held up.
        lost = sum(
            each.end - each.start
            for each in (*disturbances, *pauses)
            if each.pid in (None, first.pid) and each.start < end and each.end > start - lease / 4
        )
        if lost < lease / 4 and ends.get(first.pid, end) >= end:
            yield (
                f"{first.name} started on the healthy worker {first.pid} at {start:.2f}, "
                f"and again on {second.pid} {end - start:.2f} s later"
            )


def _had_a_late_attempt(ledger, undo):
    """An undo runs again if an attempt that had lost its lease reports afterwards."""
    run = undo.name.partition("/")[0]
    steps = ("reserve", "screen") if undo.name.endswith("/undo open") else ()
    names = [undo.name.replace("/undo ", "/"), *(f"{run}/{step}" for step in steps)]
    return any(len(ledger.attempts.get(name, ())) > 1 for name in names)


def slow_stops(ledger, stops, grace):
    exits = {it.pid: it.time for it in ledger.events("exit")}
    for stop in stops:
        took = exits.get(stop.pid, stop.end) - stop.start
        pauses = (it for it in ledger.events("paused") if it.pid == stop.pid)
        paused = sum(it.time - it.since for it in pauses if it.time > stop.start)
        if took - paused > grace + STOP_MARGIN or stop.status:
            yield (
                f"{stop.node} took {took:.1f} s to stop, with a grace period of "
                f"{grace:g} s, and its status was {stop.status}"
            )


def peak_connections(samples, node):
    counts = [each.sessions[node] for each in samples]
    rows = range(len(counts) - SAMPLES_IN_A_ROW + 1)
    return max((min(counts[n : n + SAMPLES_IN_A_ROW]) for n in rows), default=0)


def excess_connections(samples, nodes):
    for node in nodes:
        if (peak := peak_connections(samples, node)) > (
            limit := MAX_CONNECTIONS[node.split("_")[0]]
        ):
            yield f"{node} held {peak} connections, and its limit is {limit}"


def quarters(samples, rounds, of_counts=min):
    """Returns each figure's level in each quarter of the work. `rounds` has each round's time.

    Sizes give their median. Counts jump with each backlog, so they give their lowest, which only a
    leak keeps raising.
    """
    parts = [[], [], [], [], []]
    for sample in samples:
        parts[4 * bisect(rounds, sample.time) // len(rounds)].append(sample.figures)
    return {
        name: [
            (median if name.endswith("MB") else of_counts)(it[name] for it in part)
            for part in parts[:4]
        ]
        for name in samples[0].figures
    }


def speedup(rounds, retention):
    """Returns by what factor the last quarter raised the record of work within one retention.

    The store holds that work, so it rightly grows when a busy machine becomes free.
    """
    kept = [n + 1 - bisect(rounds, time - retention) for n, time in enumerate(rounds)]
    # The third quarter's level is its median, which is in its middle.
    return max(kept) / max(kept[: len(kept) * 5 // 8])


def growth(figures, peaks, speedup):
    """`figures` has the level in each quarter, and `peaks` the highest count in each.

    A worker with steady work keeps its idle threads, so their lowest count also rises when the
    pool merely stays full. Only a leak raises their highest count too.
    """

    def grows(name, levels):
        share, amount = next(ALLOWED[unit] for unit in ALLOWED if name.endswith(unit))
        level = max(levels[:-1]) * (speedup if name == "store MB" else 1)
        return levels[-1] > level * (1 + share) + amount

    for name, levels in figures.items():
        if grows(name, levels) and (not name.endswith("threads") or grows(name, peaks[name])):
            yield f"{name} is still growing: {max(levels[:-1]):.1f}, then {levels[-1]:.1f}"


def tracebacks(logs):
    for log in logs:
        if count := log.read_text().count("Traceback (most recent call last)"):
            yield f"{log} has {count} tracebacks"
