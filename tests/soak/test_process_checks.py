"""A soak that passes means something only if its checks can fail: those of processes and tables."""

from collections import Counter

import pytest

import seawall
from soak.checks import processes, tables
from soak.checks.processes import Disturbance, Sample, Stop
from soak.ledger import Entry, Ledger
from soak.sites import SqliteSite


@pytest.mark.parametrize(
    ("disturbances", "ends", "is_needless"),
    [
        ([], {}, True),
        ([Disturbance(1, 101, 120)], {}, False),
        ([Disturbance(None, 101, 120)], {}, False),
        ([Disturbance(2, 101, 120)], {}, True),
        ([Disturbance(1, 101, 102)], {}, True),
        ([Disturbance(1, 50, 80)], {}, True),
        ([], {1: 105}, False),
        ([], {1: 200}, True),
    ],
)
def test_a_repeat_needs_a_cause(disturbances, ends, is_needless):
    ledger = Ledger(
        [Entry("done", "a", "k", 1, 100, 100, 1), Entry("done", "a", "k", 2, 116, 0, 2)]
    )

    assert bool(list(processes.needless_repeats(ledger, disturbances, ends, 15))) == is_needless


@pytest.mark.parametrize(("counts", "is_excess"), [([11, 20, 11, 11], False), ([12] * 4, True)])
def test_connections_count_if_they_last(counts, is_excess):
    samples = [Sample(0, Counter(web_1=count), {}) for count in counts]

    assert bool(list(processes.excess_connections(samples, ["web_1"]))) == is_excess


@pytest.mark.parametrize(("end", "status", "is_bad"), [(7, 0, False), (15, 0, True), (1, 1, True)])
def test_a_slow_or_failed_stop_is_found(end, status, is_bad):
    stops = [Stop("worker", 1, 0, end, status)]

    assert bool(list(processes.slow_stops(Ledger([]), stops, grace=5))) == is_bad


@pytest.mark.parametrize(
    "name", ["store MB", "worker MB", "threads", "files and sockets", "connections"]
)
@pytest.mark.parametrize(("levels_off_at", "grows"), [(40, False), (100, True)])
def test_a_leak_is_told_from_a_warm_up(name, levels_off_at, grows):
    rounds = [n + 0.5 for n in range(100)]
    samples = [Sample(n, Counter(), {name: 20 + min(n, levels_off_at)}) for n in range(100)]

    levels, speedup = processes.quarters(samples, rounds), processes.speedup(rounds, 10)
    peaks = processes.quarters(samples, rounds, max)

    assert bool(list(processes.growth(levels, peaks, speedup))) == grows


@pytest.mark.parametrize(("last_peak", "grows"), [(160, False), (200, True)])
def test_a_pool_of_threads_that_stays_full_is_no_leak(last_peak, grows):
    levels, peaks = {"threads": [70, 110, 120, 150]}, {"threads": [140, 160, 160, last_peak]}

    assert bool(list(processes.growth(levels, peaks, 1))) == grows


def test_only_the_store_may_grow_with_the_rate():
    rounds = [*range(0, 150, 2), *range(150, 175)]
    levels = {"store MB": [50, 50, 50, 100], "worker MB": [50, 50, 50, 100]}

    found = processes.growth(levels, {}, processes.speedup(rounds, 10))

    assert [line.split()[0] for line in found] == ["worker"]


def test_a_traceback_is_found(tmp_path):
    (tmp_path / "quiet").write_text("the store is back\n")
    (tmp_path / "crash").write_text("Traceback (most recent call last):\n")

    assert len(list(processes.tracebacks(tmp_path.iterdir()))) == 1


def test_unfinished_work_and_rows_that_stay_are_found(tmp_path):
    site = SqliteSite(tmp_path, None)
    assert [*tables.unfinished(site.sql), *tables.leftovers(site.sql)] == []

    with seawall.connect(site.path) as store:
        queue, workflow = seawall.Queue("jobs", store), seawall.Workflow("runs", store)
        workflow.step(name="step")(lambda ctx: None)
        workflow.start()
        queue.task(name="task")(lambda: None).enqueue()
        found = set(tables.unfinished(site.sql))
        seawall.Worker(queue, workflow).run_until_idle()

    assert found >= {"jobs has 1 that are ready", "runs has 1 that are pending"}
    assert list(tables.unfinished(site.sql)) == []
    assert "seawall_jobs still has 2 rows" in tables.leftovers(site.sql)
