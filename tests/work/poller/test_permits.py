"""How a worker takes a queue's permits ahead of its claims, and how it reports progress."""

from types import SimpleNamespace

import pytest

import seawall
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.policies.limiter.permit_store import Reservation
from seawall.stores.sqlite import SqliteStore
from seawall.work.jobs.claims import Claim
from seawall.work.queues.permits import PermitBuffer, QueuePermits
from seawall.work.queues.progress import ProgressReports
from seawall.work.storage.operations import Batch
from tests.support.calls import record


class Permits:
    """A limit of 80 a second in a store, whose answers take `round_trip` seconds."""

    is_manual, store_clock = False, SYSTEM_CLOCK
    limiter = seawall.RateLimiter("a", limit_for_period=80, limit_refresh_period=1)

    def __init__(self, clock, valid_for=1000, round_trip=0, wait=0):
        self.asked, self.refunded, self.used = [], [], []
        self._clock, self._round_trip = clock, round_trip
        self._valid_for, self._wait = valid_for * MILLISECOND, wait * MILLISECOND

    def take(self, count):
        self.asked.append(count)
        self._clock.advance(self._round_trip)
        return Reservation(None, count, not self._wait, self._wait, 0), self._valid_for

    def refund(self, reservation, unused):
        self.refunded.append(unused)

    def emit_acquired(self, reservation, used):
        self.used.append(used)


def test_a_busy_worker_asks_for_more_ahead_up_to_an_eighth_of_the_limit(clock):
    buffer = PermitBuffer(permits := Permits(clock))
    for _ in range(30):
        buffer.spend(buffer.available(1, backlog=1000))

    assert (permits.asked, permits.used) == ([1, 2, 4, 8, 11, 11], [1] * 30)
    assert buffer.available(7, backlog=1000) == 7
    assert (buffer.available(9, backlog=12), permits.asked[6:]) == (9, [5])
    buffer.spend(9)
    assert permits.used[30:] == [7, 2]


def test_unused_permits_go_back_and_fewer_are_taken_ahead(clock):
    buffer = PermitBuffer(permits := Permits(clock))
    buffer.spend(buffer.available(4, 100)), buffer.spend(buffer.available(1, 100))
    clock.advance(0.05)

    assert buffer.available(1, 100) == 1
    buffer.refund_unused()

    assert (permits.asked, permits.refunded, buffer.expires_at) == ([4, 5, 3], [4, 3], None)


@pytest.mark.parametrize(
    ("valid_for", "round_trip", "held_for"),
    [(1000, 0, 50), (1000, 0.01, 130), (40, 0, 30), (100, 0.01, 70), (300, 0.1, 200)],
)
def test_a_permit_is_held_briefly_and_never_to_the_end_of_its_period(
    clock, valid_for, round_trip, held_for
):
    buffer, asked_at = PermitBuffer(Permits(clock, valid_for, round_trip)), clock.now()

    assert (buffer.available(1, 1), buffer.expires_at) == (1, asked_at + held_for * MILLISECOND)


@pytest.mark.parametrize(
    ("answer", "millis"), [({"wait": 300}, 300), ({"wait": 9000}, 1000), ({"valid_for": 10}, 10)]
)
def test_without_a_usable_permit_it_asks_again_later(clock, answer, millis):
    buffer, asked = PermitBuffer(permits := Permits(clock, **answer)), []
    for step in (0, millis - 1, 1):
        clock.advance(step / 1000)
        assert buffer.available(1, 1) == 0
        asked.append(len(permits.asked))

    assert asked == [1, 1, 2]


def test_a_partitions_permits_are_counted_in_the_store_and_follow_an_update(tmp_path):
    settings = {"limit_refresh_period": "1h", "algorithm": "sliding_window", "store_timeout": "30s"}
    limiter = seawall.RateLimiter("a", limit_for_period=3, **settings)
    events = record(limiter)
    with seawall.connect(tmp_path / "store.db") as store:
        mine, theirs = QueuePermits(limiter, store), QueuePermits(limiter, store)

        assert (mine.use("p", 2), theirs.use("p", 2)) == ((2, 0), (1, 60 * SECOND))
        limiter.update(limit_for_period=5)
        assert mine.use("q", 9) == (5, 60 * SECOND)

    assert [event.permits for event in events] == [1] * 8


def test_on_a_manual_clock_the_wait_for_a_permit_passes_at_once(clock):
    limiter = seawall.RateLimiter("a", limit_for_period=2, limit_refresh_period=60, clock=clock)
    permits = QueuePermits(limiter, None)
    buffer = PermitBuffer(permits)

    assert (permits.use("p", 3), clock.sleeps) == ((2, 0), [60])
    buffer.spend(buffer.available(3, 100))
    assert (buffer.available(1, 100), clock.sleeps) == (0, [60, 60])
    assert buffer.resume_at == clock.now() - 60 * SECOND + MILLISECOND
    assert PermitBuffer.replacing(buffer, permits) is buffer


def test_a_limiter_with_a_store_of_its_own_counts_there(tmp_path, clock):
    settings = {"limit_for_period": 9, "limit_refresh_period": "1h", "store_timeout": "30s"}
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        limiter = seawall.RateLimiter("a", store=store, clock=clock, **settings)
        permits = QueuePermits(limiter, None)

        assert (permits.use("p", 2), permits.is_manual, permits.store_clock) == (
            (2, 0),
            False,
            clock,
        )
        assert limiter.for_key("p").metrics.available_permissions == 7


def test_a_partition_asks_only_for_the_permits_that_it_still_lacks(clock):
    limiter = seawall.RateLimiter("a", limit_for_period=9, limit_refresh_period=60, clock=clock)
    permits, asked = QueuePermits(limiter, None), []
    take = permits.take
    permits.take = lambda count, key: asked.append(count) or take(min(count, 2), key)

    assert (permits.use("p", 5), asked) == ((5, 0), [5, 3, 1])


def test_on_a_manual_clock_no_permit_is_taken_ahead_or_left_at_the_periods_end(clock):
    buffer = PermitBuffer(permits := Permits(clock, valid_for=10))
    permits.is_manual = True

    for _ in range(3):
        buffer.spend(buffer.available(1, 100))

    assert (permits.asked, permits.used) == ([1] * 3, [1] * 3)


def test_no_more_permits_are_spent_than_were_taken(clock):
    buffer = PermitBuffer(permits := Permits(clock))

    buffer.available(2, 2), buffer.spend(3)

    assert (permits.used, buffer.resume_at, buffer.limited_until) == ([2], 0, 0)


class TestProgress:
    def written(self, reports, *ending, fails=False):
        sent = []
        store = SimpleNamespace(
            batch=lambda statements, timeout: sent.extend(statements) or [[], []]
        )
        reports.add_writes(batch := Batch(), ending)
        if batch and not fails:
            batch.send(store)()
        reports.round_failed()
        return {job: text for _, values in sent[1:] for job, _, text in values["reports"]}

    def test_the_latest_is_written_ten_times_a_second_and_with_the_result(self, clock):
        wakes = []
        reports = ProgressReports(lambda: wakes.append(None))
        a, b = (Claim(job, 1, 1, "", None, None, None, False, 0) for job in "ab")
        reports.report(a, "1"), reports.report(a, "2")
        assert (len(wakes), self.written(reports), reports.due_in()) == (1, {"a": "2"}, None)

        reports.report(a, "3")
        assert (reports.due_in(), self.written(reports)) == (100 * MILLISECOND, {})
        reports.report(b, "4")
        assert (len(wakes), self.written(reports, b)) == (2, {"b": "4"})

        clock.advance(0.1)
        self.written(reports, fails=True)
        clock.advance(0.1)
        assert self.written(reports) == {"a": "3"}

    def test_a_job_that_ends_with_no_report_adds_no_statement(self, clock):
        reports = ProgressReports(list)
        a, b = (Claim(job, 1, 1, "", None, None, None, False, 0) for job in "ab")
        reports.report(a, "1"), self.written(reports), reports.report(a, "2")

        reports.add_writes(batch := Batch(), [b])

        assert not batch
        clock.advance(0.1)
        assert self.written(reports) == {"a": "2"}
