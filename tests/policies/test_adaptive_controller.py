"""The adaptive limit's rules, one round at a time, with latencies that have no noise."""

import math
from itertools import pairwise

import pytest

from seawall import AdaptiveBulkhead
from seawall.core.durations import MILLISECOND, SECOND
from seawall.policies.adaptive.controller import LimitController
from seawall.policies.adaptive.rounds import CallSample, LoadSignal, Round, seconds_of
from seawall.policies.adaptive.slow_start import SlowStart

ANSWERED, OVERLOADED, UNRELATED = LoadSignal


def sample(millis, in_flight=1, signal=ANSWERED):
    call = CallSample(0, in_flight)
    # The controller adds a millisecond to each latency.
    call.ended, call.signal = round((millis - 1) * MILLISECOND), signal
    return call


class Load:
    """A dependency under a controller, whose calls all take the same time in each round."""

    def __init__(self, limit=20, **settings):
        self.controller = LimitController(
            AdaptiveBulkhead("a", initial_limit=limit, **settings).settings
        )
        self.wall = 0

    def round(self, millis, used=None, denied=0, signal=ANSWERED):
        """Runs calls until a new round starts. Returns the new limit."""
        controller, calls = self.controller, []
        current, used = controller.round, used or int(controller.limit)
        current.denied = denied
        while controller.round is current:
            while len(calls) < used:
                calls.append(sample(millis, used, signal))
                current.started(calls[-1], 1)
            controller.call_ended(calls.pop(0), 0, self.wall)
        return pytest.approx(controller.limit)

    @property
    def baseline(self):
        return pytest.approx(math.exp(self.controller.baseline) / MILLISECOND)


@pytest.fixture
def settled():
    """A limit of 20, whose baseline of 100 ms is confirmed by a quiet round."""
    load = Load()
    assert load.round(100, used=9) == 20
    return load


@pytest.mark.parametrize(
    ("millis", "used", "denied", "limit"),
    [
        (100, 20, 0, 30),  # It grows by the tolerance that is left.
        (125, 20, 0, 24),
        (100, 10, 0, 20),  # Never beyond twice its use.
        (100, 12, 0, 24),
        (100, 9, 0, 20),
        (155, 20, 0, 20),  # A little too slow matters only if calls are rejected.
        (155, 20, 9, 20 * 150 / 155 + 0.3),
        (170, 20, 0, 20 * 150 / 170 + 0.3),
        (170, 9, 0, 10 * 150 / 170 + 0.3),
        (900, 20, 0, 16.3),  # One slow round may be chance.
    ],
)
def test_the_limit_after_one_round(settled, millis, used, denied, limit):
    assert settled.round(millis, used, denied) == limit


def test_a_small_limit_grows_by_a_whole_call_and_stops_at_the_maximum():
    load = Load(1, max_limit=4)

    assert [load.round(100) for _ in range(4)] == [2, 3, 4, 4]


def test_the_baseline_falls_at_once_and_rises_slowly(settled):
    settled.round(50, used=2)
    assert settled.baseline == 50
    settled.round(60, used=2)
    assert settled.baseline == 50 * 1.2**0.1


def test_a_probe_halves_the_limit_until_the_queue_is_gone(settled):
    # The dependency serves 4 calls at once, in 100 ms.
    limits = [settled.round(max(25 * int(settled.controller.limit), 100)) for _ in range(4)]

    assert limits == [16.3, 8, 4, 6]
    assert settled.baseline == 100


@pytest.mark.parametrize(("millis", "baseline"), [(400, 400 / 1.5**0.5), (120, 100 * 1.2**0.25)])
def test_a_probe_accepts_only_part_of_a_rise(settled, millis, baseline):
    settled.round(400), settled.round(400)
    while settled.controller.baseline == pytest.approx(math.log(100 * MILLISECOND)):
        settled.round(millis)

    assert settled.baseline == baseline


def test_while_calls_are_rejected_one_probe_starts_in_each_interval(settled):
    def probes():
        # The dependency serves 20 calls at once, in 100 ms.
        limits = []
        for _ in range(12):
            settled.round(max(5 * int(settled.controller.limit), 100), denied=99)
            limits.append(settled.controller.limit)
        return sum(limit < 0.6 * before for before, limit in pairwise([30, *limits]))

    counts = [probes(), probes()]
    settled.wall += 29 * SECOND
    counts.append(probes())
    settled.wall += SECOND

    assert [*counts, probes(), probes()] == [1, 0, 0, 1, 0]


def test_lost_calls_halve_the_limit_and_unrelated_failures_change_nothing(settled):
    assert settled.round(1, signal=UNRELATED) == 20
    assert settled.round(100, used=12, signal=OVERLOADED) == 6
    assert settled.round(100, signal=OVERLOADED) == 3


def test_after_an_outage_the_limit_climbs_back_by_one_for_each_answer(settled):
    controller = settled.controller
    settled.round(100, signal=OVERLOADED)
    limits = []
    for millis in (100, 100, 100, 100, 900, 100):
        controller.call_ended(sample(millis), 0, 0)
        limits.append(controller.limit)

    assert limits == [10, 10, 11, 12, 12, 13]


@pytest.mark.parametrize(
    ("millis", "timeout"), [(None, SECOND), (11, SECOND // 4), (501, 2 * SECOND)]
)
def test_a_limit_that_is_full_of_hung_calls_rises_ever_more_slowly(millis, timeout):
    load = Load(max_limit=23)
    if millis:
        load.round(millis, used=2)
    limits = []
    for share in (0, 0.99, 1.01, 1.99, 2.01, 4.01, 8.01):
        load.controller.record_denied(SECOND + int(share * timeout), load.controller.limit + 1)
        limits.append(load.controller.limit)

    assert limits == [20, 20, 21, 21, 22, 23, 23]


def test_each_climb_that_fails_needs_twice_as_many_answers():
    slow_start, needed = SlowStart(target=9), []
    for _ in range(5):
        answers = 1
        while slow_start.after_answer(4, timely=True) == 4:
            answers += 1
        needed.append(answers)
        assert (slow_start.after_loss(5), slow_start.after_loss(20)) == (4, 20)

    assert needed == [3, 6, 12, 24, 24]


def test_a_climb_ends_at_its_target_and_a_loss_takes_back_half():
    slow_start = SlowStart(target=9.5)

    limits = [slow_start.after_answer(limit, timely=True) for limit in (1, 1, 1, 9, 12)]

    assert (limits, slow_start.after_loss(9)) == ([1, 1, 2, 9.5, 12], 4.5)


def measured(calls, denied=0):
    this = Round(len(calls))
    this.denied = denied
    for call in calls:
        this.started(call, 2)
    return this.read(0)


def test_a_round_is_measured_by_geometric_means():
    result = measured([sample(*each) for each in [(50, 2), (200, 8)] * 8], denied=2)

    assert seconds_of(result.log_latency) == pytest.approx(0.099)
    assert result[1:] == pytest.approx((math.log(2), math.log(2) / 4, 4, 4, True, 0))


def test_lost_calls_make_a_round_slower_and_less_certain():
    result = measured([sample(100, 1, it) for it in [ANSWERED, OVERLOADED] * 5])

    assert seconds_of(result.log_latency) == pytest.approx(0.199)
    assert (result.spread, result.lost, result.saturated) == pytest.approx((1, 0.5, False))


def test_a_round_needs_ten_calls_and_is_saturated_above_a_tenth():
    assert measured([sample(100) for _ in range(9)]) is None
    assert not measured([sample(100) for _ in range(10)], denied=1).saturated
