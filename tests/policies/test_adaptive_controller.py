"""The adaptive limit's rules, one round at a time, with latencies that are not random."""

import math
from itertools import cycle, pairwise

import pytest

from seawall import AdaptiveBulkhead
from seawall.core.durations import MILLISECOND, SECOND
from seawall.policies.adaptive.controller import LimitController
from seawall.policies.adaptive.rounds import CallSample, LoadSignal, Round, seconds_of
from seawall.policies.adaptive.slow_start import SlowStart

ANSWERED, OVERLOADED, UNRELATED = LoadSignal
# In a round of 20 calls, this spread gives the logarithm of latency a standard error of 0.1.
NOISY = 0.1 * 20**0.5


def sample(millis, in_flight=1, signal=ANSWERED):
    call = CallSample(0, in_flight)
    # The controller adds a millisecond to each latency.
    call.ended, call.signal = round((millis - 1) * MILLISECOND), signal
    return call


class Load:
    """A dependency under a controller. `sizes` has the number of calls in each round."""

    def __init__(self, limit=20, **settings):
        self.controller = LimitController(
            AdaptiveBulkhead("a", initial_limit=limit, **settings).settings
        )
        self.wall, self.sizes = 0, []

    def round(self, millis, used=None, denied=0, signals=(ANSWERED,), spread=0):
        """Runs calls until a new round starts. Returns the new limit.

        The calls take turns to be slower and quicker than `millis`, by the logarithm `spread`.
        """
        controller, calls = self.controller, []
        current, used = controller.round, used or int(round(controller.limit, 9))
        signals, latencies = cycle(signals), cycle(millis * math.exp(it * spread) for it in (1, -1))
        for _ in range(denied):
            controller.record_denied(0, used + 1)
        self.sizes.append(0)
        while controller.round is current:
            while len(calls) < used:
                calls.append(sample(next(latencies), used, next(signals)))
                current.started(calls[-1], 1)
            controller.call_ended(calls.pop(0), 0, self.wall)
            self.sizes[-1] += 1
        return pytest.approx(controller.limit)

    def starts_probe(self, millis):
        """Runs a round that rejects many calls. A timed probe ends it at its first call."""
        self.round(millis, denied=99)
        return self.sizes[-1] == 1

    def answers(self, count, millis=100):
        """Ends calls that belong to no round. Returns the new limit."""
        for _ in range(count):
            self.controller.call_ended(sample(millis), 0, self.wall)
        return pytest.approx(self.controller.limit)

    def outage(self, **options):
        return self.round(100, signals=[OVERLOADED], **options)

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
        (155, 20, 2, 20),  # A little too slow matters only if many calls are rejected.
        (155, 20, 3, 20 * 150 / 155 + 0.3),
        (170, 20, 0, 20 * 150 / 170 + 0.3),
        (170, 9, 0, 10 * 150 / 170 + 0.3),
        (900, 20, 0, 16.3),  # One slow round may be chance.
    ],
)
def test_the_limit_after_one_round(settled, millis, used, denied, limit):
    assert settled.round(millis, used, denied) == limit


@pytest.mark.parametrize(("millis", "limit"), [(190, 20), (200, 16.3)])
def test_a_noisy_round_must_be_slow_beyond_its_error(settled, millis, limit):
    assert settled.round(millis, spread=NOISY) == limit


def test_one_slow_round_is_forgotten_after_a_normal_one(settled):
    assert [settled.round(millis) for millis in (400, 100)] == [16.3, 16.3 * 1.5]


@pytest.mark.parametrize(
    ("millis", "spread", "limit"), [(120, 0, 4), (125, 0, 3.6), (140, 2 * NOISY, 4)]
)
def test_a_whole_call_is_added_only_near_the_baseline(millis, spread, limit):
    load = Load(3)
    load.round(100, used=1)

    assert load.round(millis, spread=spread) == limit


def test_a_small_limit_grows_by_a_whole_call_and_stops_at_the_maximum():
    load = Load(1, max_limit=4)

    assert [load.round(100) for _ in range(4)] == [2, 3, 4, 4]


def test_the_baseline_falls_at_once_and_rises_slowly(settled):
    settled.round(50, used=2)
    assert settled.baseline == 50
    settled.round(60, used=2)
    assert settled.baseline == 50 * 1.2**0.1


@pytest.mark.parametrize(
    ("millis", "used", "spread", "baseline"),
    [
        (120, 9, 0, 100 * 1.2**0.1),
        (120, 10, 0, 100),  # With half of the limit in use, the rise may be a queue.
        (155, 20, 0, 100 * 1.55**0.1),
        (110, 20, NOISY, 100 * 1.1**0.2),  # A difference within the noise is another sample.
        (130, 20, NOISY, 100),
        (50, 9, NOISY, 50 * math.exp(0.2 * 0.9)),  # It falls as far as is certain, and drifts on.
    ],
)
def test_the_baseline_after_one_round(settled, millis, used, spread, baseline):
    settled.round(millis, used, spread=spread)

    assert settled.baseline == baseline


@pytest.mark.parametrize(("limit", "used", "sizes"), [(5, 5, [20, 20]), (50, 16, [100, 32])])
def test_a_round_uses_each_busy_permit_twice_and_has_at_least_twenty_calls(limit, used, sizes):
    load = Load(limit)
    load.round(100, used), load.round(100, used)

    assert load.sizes[0] == sizes[0]
    assert sizes[1] - 1 <= load.sizes[1] <= sizes[1]


def test_rounds_grow_slowly_with_the_spread_of_latency_and_shrink_quickly():
    load = Load(5)
    for spread in [2] * 10 + [0] * 3:
        load.round(100, used=2, spread=spread)

    spreads = [0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    assert load.sizes[4:10] == pytest.approx([(each / 0.07) ** 2 for each in spreads], abs=1)
    assert load.sizes[:4] + load.sizes[10:] == [20, 20, 20, 20, 200, 51, 20]


@pytest.mark.parametrize(("used", "denied", "size"), [(5, 99, 51), (5, 0, 200), (2, 99, 200)])
def test_a_round_is_short_while_a_rising_limit_still_rejects_calls(used, denied, size):
    load = Load(5)
    for _ in range(9):
        load.round(100, used=2, spread=2)

    load.round(100, used, denied, spread=2), load.round(100, used=2)

    assert load.sizes[-1] == size


def test_a_probe_halves_the_limit_until_the_queue_is_gone(settled):
    # The dependency serves 4 calls at once, in 100 ms.
    limits = [settled.round(max(25 * int(settled.controller.limit), 100)) for _ in range(4)]

    assert limits == [16.3, 8, 4, 6]
    assert settled.baseline == 100
    assert settled.round(900) == 6 * 0.8 + 0.3


@pytest.mark.parametrize(
    ("millis", "spread", "min_limit", "limit"),
    [
        (290, 0, 1, 4),  # Latency still falls.
        (290, NOISY, 1, 16 * 290 / 400 * 1.5**0.5),
        (310, 0, 1, 16 * 310 / 400 * 1.5**0.5),  # The step before had the higher throughput.
        (500, 0, 1, 16 * 1.5**0.5),
        (200, 0, 8, 8 * 1.5**0.5),
        (117, 0, 1, 4),
        (114, 0, 1, 8 * 1.5 / 1.14**0.75),  # It is back at the known baseline.
        (90, 0, 1, 8 * 1.5),
    ],
)
def test_the_limit_after_a_probes_first_step(millis, spread, min_limit, limit):
    load = Load(min_limit=min_limit)
    load.round(100, used=9), load.round(400)
    assert load.round(400) == 8

    assert load.round(millis, spread=spread) == limit


def test_a_probe_that_measures_nothing_gives_the_limit_back(settled):
    assert [settled.round(millis) for millis in (400, 400, 200)] == [16.3, 8, 4]
    assert settled.round(1, signals=[UNRELATED]) == 16


def test_an_outage_ends_a_probe(settled):
    settled.round(400), settled.round(400)

    assert [settled.outage(), settled.round(1, signals=[UNRELATED])] == [4, 4]


@pytest.mark.parametrize(
    ("max_limit", "latencies", "limits"),
    [
        (99, [100, 140, 140, 95], [30, 30 * 15 / 14, 15, 7.5]),
        (20, [100, 100], [20, 10]),
        (99, [100, 100, 140, 140], [30, 45, 45 * 15 / 14, 45 * (15 / 14) ** 2]),
    ],
)
def test_the_first_baseline_is_probed_unless_the_limit_rose_twice(max_limit, latencies, limits):
    load = Load(max_limit=max_limit)

    assert [load.round(millis, denied=99) for millis in latencies] == limits


def test_timed_probes_need_two_full_rounds_and_are_three_rounds_apart():
    load, started = Load(max_limit=20), []
    load.round(100, used=9)
    for _ in range(11):
        load.wall += 30 * SECOND
        started.append(load.starts_probe(140))

    assert [number for number, each in enumerate(started) if each] == [2, 6, 10]


def test_the_calls_that_a_probe_or_an_outage_rejects_start_no_probe(settled):
    limits = []
    for millis in (500, 400, 200, 100, 100):
        settled.wall += 30 * SECOND
        limits.append(settled.round(millis, denied=99))

    assert limits == [16.3, 8, 4, 6, 9]
    load = Load()
    assert [load.outage(denied=99), load.round(1, signals=[UNRELATED])] == [10, 10]


@pytest.mark.parametrize(("seconds", "periods"), [(2, [1, 2, 3, 4]), (2.1, [2, 4]), (5, [4])])
def test_timed_probes_are_at_least_fifteen_latencies_apart(seconds, periods):
    def is_probed(period):
        load, millis = Load(), 1000 * seconds
        load.round(millis / 1.4, used=9)
        load.starts_probe(millis), load.starts_probe(millis)
        load.wall = period * 30 * SECOND
        return load.starts_probe(millis)

    assert list(filter(is_probed, [1, 2, 3, 4])) == periods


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
    assert settled.round(1, signals=[UNRELATED]) == 20
    assert [settled.outage(used=12), settled.outage()] == [6, 3]


def test_after_an_outage_the_limit_climbs_back_by_one_for_each_answer(settled):
    settled.outage()

    limits = [settled.answers(1, millis) for millis in (100, 100, 100, 100, 900, 100)]

    assert limits == [10, 10, 11, 12, 12, 13]


def test_a_climb_forgets_the_outage_and_is_measured_as_one_round(settled):
    controller = settled.controller
    settled.outage(denied=99), settled.outage(denied=99)

    settled.answers(3)
    first = controller.round
    settled.answers(3)

    assert (controller.last, controller.round) == (None, first)
    assert settled.round(400) == 9 * 0.8 + 0.3


def test_each_climb_ends_at_the_limit_from_before_its_outage(settled):
    for limit in (30, 45):
        assert [settled.round(100), settled.round(100, used=2)] == [limit, limit]
        assert [settled.outage(), settled.answers(50)] == [limit / 2, limit]
        settled.round(100, used=2)


def test_a_climb_does_not_aim_at_a_limit_that_a_probe_had_lowered(settled):
    assert [settled.round(millis) for millis in (400, 400, 200)] == [16.3, 8, 4]
    assert [settled.outage(), settled.answers(50)] == [2, 16.3]


@pytest.mark.parametrize(("lost", "limit"), [(1, 16.3), (2, 20)])
def test_losing_a_tenth_of_a_round_counts_as_an_outage(settled, lost, limit):
    assert settled.round(400, signals=[OVERLOADED] * lost + [ANSWERED] * (20 - lost)) == 16.3
    assert settled.answers(50) == limit


def test_a_slow_round_ends_the_climb(settled):
    assert [settled.outage(), settled.round(400), settled.answers(50)] == [10, 8.3, 8.3]


@pytest.mark.parametrize(("answered", "gain"), [([], 4), ([ANSWERED], 1)])
def test_only_a_total_outage_forgets_the_climbs_that_failed(settled, answered, gain):
    settled.outage(), settled.answers(3)
    settled.round(100, signals=[*answered, OVERLOADED, OVERLOADED, OVERLOADED, OVERLOADED])
    settled.controller.call_ended(sample(100, signal=OVERLOADED), 0, 0)
    before = settled.controller.limit

    assert settled.answers(6) == before + gain


@pytest.mark.parametrize(
    ("millis", "timeout"), [(None, SECOND), (11, SECOND // 4), (501, 2 * SECOND)]
)
def test_a_limit_that_is_full_of_hung_calls_rises_ever_more_slowly(millis, timeout):
    load = Load(max_limit=23)
    if millis:
        load.round(millis, used=2)
    limits = []
    for share in (0, 1, 1.01, 1.99, 2.01, 4.01, 8.01):
        load.controller.record_denied(SECOND + int(share * timeout), load.controller.limit + 1)
        limits.append(load.controller.limit)

    assert limits == [20, 20, 21, 21, 22, 23, 23]


def test_a_call_that_ends_restarts_the_wait_for_a_stall():
    load = Load()
    load.controller.record_denied(0, 21)
    load.answers(1)

    load.controller.record_denied(9 * SECOND, 21)

    assert load.controller.limit == 20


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


def test_no_climb_starts_at_the_target():
    slow_start = SlowStart(target=4)

    assert [slow_start.after_answer(4, timely=True) for _ in range(5)] == [4] * 5
    assert not slow_start.is_climbing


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


def test_a_call_that_waits_for_its_own_client_is_not_measured():
    calls = [sample(millis) for millis in [100] * 10 + [9000]]
    calls[-1].is_paused = True

    assert seconds_of(measured(calls).log_latency) == pytest.approx(0.099)


def test_a_round_that_lost_most_calls_has_no_latency():
    result = measured([sample(100, 4, it) for it in [ANSWERED] * 4 + [OVERLOADED] * 6])

    assert result == pytest.approx((math.inf, 0, 0, 4, 2, False, 0.6))
    assert (seconds_of(result.log_latency), seconds_of(0)) == (None, 0)


def test_a_round_of_unrelated_failures_gives_up_after_fifty_times_its_size():
    load = Load(1)

    load.round(1, signals=[UNRELATED])

    assert load.sizes == [50 * 20 + 19]
