"""How an adaptive bulkhead comes back from an outage, in front of a dependency with no limit."""

import heapq
import random
from contextlib import suppress

import httpx
import pytest

import seawall
from seawall.testing import ManualClock

OUTAGE_STARTS, OUTAGE_ENDS = 6, 22


def http_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


def drive(outcome_at, seed, seconds=32):
    """Make 100 calls a second, and return the bulkhead's lowest limit and the times of refusals.

    `outcome_at(time, chance)` returns a call's duration and its error.
    """
    chance, clock = random.Random(seed), ManualClock()
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, initial_limit=40)
    agenda, refusals, lowest = [(0.0, None, None)], [], 40
    while (now := agenda[0][0]) < seconds:
        _, call, error = heapq.heappop(agenda)
        clock.advance(max(now - clock.elapsed, 0))
        if call is not None:
            call.__exit__(None, error, None)
            lowest = min(lowest, bulkhead.metrics.limit)
            continue
        heapq.heappush(agenda, (now + chance.expovariate(100), None, None))
        try:
            call = bulkhead.guard().__enter__()
        except seawall.BulkheadFull:
            refusals.append(now)
        else:
            duration, error = outcome_at(now, chance)
            heapq.heappush(agenda, (now + duration, call, error))
    return lowest, refusals


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("outage", [(0.002, http_error(503)), (0.5, TimeoutError())], ids=repr)
@pytest.mark.parametrize("quick_error", [None, http_error(404), ConnectionResetError()], ids=repr)
def test_it_stops_rejecting_within_seconds_of_an_outages_end(seed, outage, quick_error):
    def outcome_at(time, chance):
        if OUTAGE_STARTS < time < OUTAGE_ENDS:
            return outage
        if quick_error is not None and chance.random() < 0.8:
            return 0.002, quick_error
        return 0.2 * chance.lognormvariate(0, 0.3), None

    lowest, refusals = drive(outcome_at, seed)

    assert lowest <= 5
    assert sum(time > OUTAGE_ENDS + 4 for time in refusals) <= 6


def test_a_few_answers_during_an_outage_do_not_bring_the_load_back():
    def outcome_at(time, chance):
        is_lost = time > OUTAGE_STARTS and chance.random() < 0.7
        return (0.5, TimeoutError()) if is_lost else (0.2, None)

    _, refusals = drive(outcome_at, seed=0)

    assert sum(time > OUTAGE_ENDS for time in refusals) > 0.85 * 1000


@pytest.mark.parametrize(
    ("error", "is_measured"),
    [
        (http_error(404), True),
        (seawall.PermanentError(), True),
        (ExceptionGroup("", [http_error(404), http_error(403)]), True),
        (ExceptionGroup("", [http_error(404), KeyError()]), False),
        (http_error(500), False),
    ],
    ids=repr,
)
def test_a_definite_answer_is_timed_like_a_success(clock, error, is_measured):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)
    for _ in range(40):
        with suppress(Exception), bulkhead.guard():
            clock.advance(0.25)
            raise error

    assert bulkhead.metrics.recent_latency == (pytest.approx(0.25) if is_measured else None)


@pytest.mark.parametrize(
    ("status", "limit", "is_measured"),
    [(200, 20, True), (404, 20, True), (500, 20, False), (429, 1, False), (503, 1, False)],
)
def test_a_returned_response_counts_as_its_error_would(mode, clock, status, limit, is_measured):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)
    for _ in range(40):
        mode.call(bulkhead, lambda: httpx.Response(status))

    metrics = bulkhead.metrics
    assert (metrics.limit, metrics.recent_latency is not None) == (limit, is_measured)


def test_one_timeout_in_a_group_means_overload(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)
    for _ in range(40):
        with suppress(ExceptionGroup), bulkhead.guard():
            raise ExceptionGroup("", [KeyError(), ExceptionGroup("", [httpx.ReadTimeout("")])])

    assert bulkhead.metrics.limit == 1
