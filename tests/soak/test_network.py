"""A short seeded run under network faults, and proof that each of its checks can fail."""

from collections import Counter

import pytest

from soak.network import invariants
from soak.network.invariants import Disturbance, Stop
from soak.network.run import SHORT, run


def entry(event, time=0, pid=1, name="a", key="k", **facts):
    return {"event": event, "time": time, "pid": pid, "name": name, "key": key, **facts}


@pytest.mark.timeout(240)
def test_a_short_run_under_every_fault(postgres, tmp_path):
    figures, problems = run(tmp_path, SHORT, seed=1)

    assert problems == {}
    assert figures["acknowledged"] > 50
    assert figures["terms"] > 1


@pytest.mark.parametrize(
    ("entries", "outcome", "is_lost"),
    [
        ([entry("job"), entry("ended")], "succeeded", False),
        ([entry("job"), entry("ended")], "missing", True),
        ([entry("job")], "succeeded", True),
        ([entry("job"), entry("ended"), entry("ended", key="other")], "succeeded", True),
        ([entry("run"), entry("ended", name="a first")], "completed", True),
        ([entry("term", 1, fence=7), entry("term", 2, fence=8)], None, False),
        ([entry("term", 1, fence=7), entry("term", 2, fence=7)], None, True),
    ],
)
def test_lost_work_is_found(entries, outcome, is_lost):
    assert bool(list(invariants.lost_work(entries, {"a": outcome}))) == is_lost


@pytest.mark.parametrize(
    ("disturbances", "stops", "is_needless"),
    [
        ([], [], True),
        ([Disturbance(1, 101, 120)], [], False),
        ([Disturbance(None, 101, 120)], [], False),
        ([Disturbance(2, 101, 120)], [], True),
        ([Disturbance(1, 101, 102)], [], True),
        ([Disturbance(1, 50, 80)], [], True),
        ([], [Stop("worker", 1, 105, 106, 0)], False),
        ([], [Stop("worker", 1, 200, 201, 0)], True),
    ],
)
def test_a_repeat_needs_a_cause(disturbances, stops, is_needless):
    entries = [entry("started", 100), entry("started", 116, pid=2)]

    assert bool(list(invariants.needless_repeats(entries, disturbances, stops, 15))) == is_needless


@pytest.mark.parametrize(("counts", "is_excess"), [([8, 12, 8, 8, 8], False), ([9] * 5, True)])
def test_connections_count_if_they_last(counts, is_excess):
    samples = [(0, Counter(web=count)) for count in counts]

    assert bool(list(invariants.excess_connections(samples, {"web": 8}))) == is_excess


@pytest.mark.parametrize(("end", "status", "is_bad"), [(7, 0, False), (9, 0, True), (1, 1, True)])
def test_a_slow_or_failed_stop_is_found(end, status, is_bad):
    stops = [Stop("worker", 1, 0, end, status)]

    assert bool(list(invariants.slow_stops([], stops, grace=5, margin=3))) == is_bad
