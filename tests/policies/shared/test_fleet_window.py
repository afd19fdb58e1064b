"""One process's log of its calls, and how the logs are pooled. Times are microseconds."""

import json

import pytest

from seawall import CircuitBreaker
from seawall.core.shared_state import SharedRecord
from seawall.policies.breaker.windows import SlidingWindow
from seawall.policies.shared.fleet_window import (
    CallLog,
    CallReport,
    CallSlice,
    check_thresholds,
    total,
)

SECOND, NOW = 1_000_000, 10**15
GOOD, FAILED, SLOW = (False, False), (True, False), (False, True)
TIMED = {"sliding_window_type": "TIME_BASED", "minimum_number_of_calls": 1}


def settings(**changes):
    return CircuitBreaker("a", **{"sliding_window_size": 10} | changes).settings


class Calls:
    """A window, with its log."""

    def __init__(self, size):
        self.window, self.log, self.totals = SlidingWindow(size, 1), CallLog(), (0, 0, 0)

    def sample(self, now, *outcomes):
        for failed, slow in outcomes:
            self.window.record(0, failed, slow)
            self.totals = tuple(map(sum, zip(self.totals, (1, failed, slow), strict=True)))
        return self.log.sample(self.window, self.window.read(0), self.totals, now)


def test_a_slice_that_is_partly_in_the_window_has_the_rates_of_that_part():
    calls = Calls(4)
    assert calls.sample(1, FAILED, SLOW, GOOD) == (1, 3, 1, 1)
    assert calls.sample(2) is None

    assert calls.sample(3, FAILED, GOOD) == (3, 2, 1, 0)
    assert calls.log.slices == [(1, 2, 0, 1), (3, 2, 1, 0)]
    calls.sample(4, GOOD, GOOD)
    assert calls.log.slices == [(3, 2, 1, 0), (4, 2, 0, 0)]


def test_a_slice_that_fills_the_window_keeps_its_weight():
    calls = Calls(4)
    calls.sample(1, GOOD)

    calls.sample(2, *[GOOD] * 9, FAILED, SLOW, SLOW)

    assert calls.log.slices == [(2, 12, 3, 6)]


def test_a_new_window_starts_a_new_log():
    calls = Calls(4)
    calls.sample(1, FAILED, FAILED)
    calls.window = SlidingWindow(4, 1)
    calls.totals = (9, 9, 0)

    assert (calls.sample(2, GOOD), len(calls.log.slices)) == ((2, 1, 0, 0), 1)


def test_calls_that_the_window_has_dropped_already_are_not_logged():
    calls = Calls(4)
    calls.sample(1)
    calls.totals = (1, 1, 0)

    assert (calls.sample(2), calls.log.slices) == (None, [])


def test_a_forked_childs_log_has_only_its_own_calls():
    calls = Calls(4)
    calls.sample(1, FAILED)
    calls.log.slices = []

    assert calls.sample(2, GOOD) == (2, 1, 0, 0)


@pytest.mark.parametrize("gone", [1, 2, 15, 30])
def test_a_full_log_merges_the_slices_that_are_closest_for_their_age(gone):
    # Each gap is as long as the slices after it are old, except around one slice.
    times = [NOW - 2 ** (32 - n) for n in range(33)]
    times[gone] = times[gone - 1] + 1
    times[gone + 1] = times[gone] + 1
    calls = Calls(100)

    for now in times:
        calls.sample(now, GOOD)

    assert calls.log.slices == [
        (now, 1 + (n == gone + 1), 0, 0) for n, now in enumerate(times) if n != gone
    ]


def test_of_evenly_spaced_slices_the_oldest_are_merged():
    calls = Calls(100)

    for now in range(33):
        calls.sample(now, GOOD)

    assert calls.log.slices[:3] == [(0, 1, 0, 0), (2, 2, 0, 0), (3, 1, 0, 0)]


def test_slices_add_up_and_are_judged_by_their_rates():
    both = total([CallSlice(7, 3, 1, 2), CallSlice(5, 1, 1, 1)])

    assert (both, total([])) == ((7, 4, 2, 3), (0, 0, 0, 0))
    assert [rate for _, rate in both.exceeded(settings(slow_call_rate_threshold=75))] == [50, 75]
    assert total([]).exceeded(settings()) == []


@pytest.mark.parametrize(("window", "lifetime"), [({}, 300), (TIMED, 10)])
def test_a_report_ages_and_expires_from_when_the_next_was_due(window, lifetime):
    report = CallReport("e", NOW, NOW + 5, [CallSlice(2, 1, 0, 0)])
    record = report.record(settings(**window))

    assert [report.aged(NOW + later)[0].time for later in (0, 5, 8)] == [2, 2, 5]
    assert record.expires == NOW + 5 + lifetime * SECOND
    assert CallReport.read(SharedRecord(json.dumps([*report, "a later field"]), 0)) == report


def checked(*logs, written=NOW, epoch="e", **changes):
    """The exceeded rates, whether that is widespread, and the number of processes."""
    reports = {
        str(number): CallReport(epoch, written, NOW, [CallSlice(*each) for each in log])
        for number, log in enumerate(logs)
    }
    exceeded, *rest = check_thresholds(reports, "e", NOW, settings(**changes))
    return [rate for _, rate in exceeded], *rest


@pytest.mark.parametrize(
    ("report", "processes"),
    [({"written": NOW + SECOND - 1}, 1), ({"written": NOW + SECOND}, 0), ({"epoch": "old"}, 0)],
)
def test_a_report_that_is_empty_or_from_another_time_does_not_count(report, processes):
    assert checked([(0, 10, 10, 0)], [], **report) == ([100] * processes, False, processes)


@pytest.mark.parametrize(("window", "span"), [({}, SECOND // 2), (TIMED, 10 * SECOND)])
def test_the_window_has_all_calls_of_its_span(window, span):
    failing = [(0, 30, 30, 0)]

    assert checked(failing, [(span - 1, 10, 0, 0)], **window) == ([75], False, 2)
    assert checked(failing, [(span, 10, 0, 0)], **window) == ([100], False, 2)


def test_a_count_window_is_filled_up_with_older_calls_and_a_time_window_is_not():
    logs = [(0, 9, 9, 0)], [(60 * SECOND, 20, 0, 0)]

    assert (checked(*logs)[0], checked([(0, 0.5, 0.5, 0)], logs[1], **TIMED)[0]) == ([90], [])
    assert checked(*logs, **TIMED)[0] == [100]
    assert checked(logs[0]) == ([], False, 1)


@pytest.mark.parametrize(
    ("others", "is_widespread"),
    [
        ([[(0, 2, 0, 0)]], False),
        ([[(0, 2, 0, 2)]], True),
        ([[(0, 1, 1, 0)], [(0, 1, 0, 0)]], True),
        ([[(SECOND, 9, 9, 0)]], False),
        # A process whose calls are all too old counts as one good call, if its last were good.
        ([[(0, 1, 1, 0)], [(SECOND, 9, 0, 0)]], True),
        ([[(0, 1, 1, 0)], *[[(2 * SECOND, 9, 9, 0), (SECOND, 9, 0, 0)]] * 2], False),
        ([[(0, 1, 1, 0)], *[[(2 * SECOND, 9, 0, 0), (SECOND, 9, 5, 0)]] * 2], True),
    ],
)
def test_it_is_widespread_if_it_holds_without_the_worst_process(others, is_widespread):
    slow = [(0, 40, 0, 40)]

    assert checked(*others, slow, slow_call_rate_threshold=50)[1] == is_widespread


def test_a_quiet_process_counts_as_one_good_call_in_a_time_window_too():
    quiet = [(60 * SECOND, 9, 0, 0)]

    assert checked([(0, 40, 40, 0)], [(0, 1, 1, 0)], quiet, quiet, **TIMED)[1] is False
