"""How long work waits: for a result, after a rejection, and after a failure."""

from itertools import islice
from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.waits import block
from seawall.work import poll
from seawall.work.execution import retries
from seawall.work.execution.rejections import RejectionBackoff, backoff
from seawall.work.storage import operations
from tests.support.calls import Script


class TestPolling:
    @pytest.fixture(autouse=True)
    def _manual_time(self, clock, monkeypatch):
        monkeypatch.setattr(poll, "SYSTEM_CLOCK", clock)
        clock.advance(1000)

    def poll(self, script, seconds):
        store = SimpleNamespace(call=lambda query: SimpleNamespace(block=query))
        return block(poll.poll_until(store, script, bool, int(seconds * SECOND)))

    def test_pauses_grow_with_the_wait_and_end_at_the_timeout(self, clock):
        assert self.poll(Script(None), 2) is None

        assert clock.sleeps[:10] == [*[0.002] * 9, 0.00225]
        assert (max(clock.sleeps), clock.elapsed) == (0.1, 1002)

    def test_the_time_of_a_query_counts_towards_the_pause(self, clock):
        pauses = poll.pauses(SECOND)
        for seconds in (0.0015, 0.009):
            clock.advance(seconds)
            next(pauses).block()

        assert clock.sleeps == [0.0005, 0]

    def test_an_outage_is_raised_only_if_it_lasts(self, clock):
        down = seawall.StoreUnavailable("down")

        assert (self.poll(Script(down, None, "done"), 1), len(clock.sleeps)) == ("done", 2)
        with pytest.raises(seawall.StoreUnavailable):
            self.poll(Script(down), 0.01)

    def test_a_permanent_error_of_the_store_is_raised_at_once(self, clock):
        refusal = seawall.StoreUnavailable("the password is wrong")
        refusal.transient = False

        with pytest.raises(seawall.StoreUnavailable):
            self.poll(Script(refusal, "done"), 1)

    @pytest.mark.parametrize(("timeout", "of_query"), [(0, 1), (3, 3), (3600, 10)])
    def test_a_query_has_a_timeout_of_its_own(self, timeout, of_query):
        assert self.poll(int, timeout) == of_query * SECOND


@pytest.mark.parametrize(
    ("deferrals", "asked", "random", "millis"),
    [(0, 0, 0, 10), (3, 0, 0, 80), (99, 0, 0, 300_000), (0, 900, 0, 900_000), (0, 1, 0.5, 1050)],
)
def test_a_rejected_job_backs_off(deferrals, asked, random, millis):
    assert backoff(deferrals, asked * SECOND, random) == millis * MILLISECOND


class TestRejectedBacklog:
    @pytest.fixture
    def rejections(self, clock):
        clock.random = float
        clock.advance(1000)
        return RejectionBackoff(clock)

    def waits(self, rejections, count, error=seawall.RequestNotPermitted, deferrals=0):
        waits = (rejections.wait(error(retry_after=1), deferrals) for _ in range(count))
        return [round(each / SECOND, 3) for each in waits]

    def test_it_comes_back_a_little_faster_than_jobs_have_succeeded(self, rejections, clock):
        assert self.waits(rejections, 2) == [1, 1]
        clock.advance(3)
        rejections.successes = 1

        assert self.waits(rejections, 2, seawall.CallNotPermitted) == [1, 1]
        assert self.waits(rejections, 4) == [1, 3, 5, 7]
        # A job that is rejected for the first time does not wait for the whole backlog.
        clock.random = Script(0, 0.5)
        assert self.waits(rejections, 1) == [4.5]
        assert self.waits(rejections, 2, deferrals=1) == [9, 11]

    def test_the_rate_is_that_of_the_last_few_waits(self, rejections, clock):
        gaps = []
        for seconds, successes in ((0.5, 2), (3.5, 2), (1, 6), (1, 0), (2, 0), (2, 0)):
            clock.advance(seconds)
            rejections.successes += successes
            first, second = self.waits(rejections, 2)
            gaps.append(round(1.5 * (second - first), 2))

        assert gaps == [0.5, 1, 0.5, 0.33, 0.67, 0]

    def test_a_rejection_that_names_no_time_waits_a_second(self, rejections):
        assert rejections.wait(seawall.BulkheadFull(), 0) == SECOND


@pytest.mark.parametrize(
    ("rules", "attempts", "longest"),
    [(retries.JOBS, 5, 600), (retries.UNDOS, 5, 600), (retries.STEPS, 3, 60)],
)
def test_the_default_waits_double_from_half_a_second(clock, rules, attempts, longest):
    def wait(error, attempt, transient, random):
        clock.random = lambda: random
        wait = rules.after_error(error, attempt, transient, clock).wait
        return wait and round(wait / SECOND, 2)

    outage = [wait(ConnectionError(), 1, transient, 0.5) for transient in range(20)]
    bug = [wait(KeyError(), attempt + 9, 9, 0.5) for attempt in range(1, attempts + 1)]

    assert outage == [min(0.5 * 2**power, longest) for power in range(20)]
    assert (wait(ConnectionError(), 1, 3, 0), wait(ConnectionError(), 1, 3, 1)) == (3, 5)
    assert bug == ([0.5, 1, 2, 4, None] if attempts == 5 else [0.5, 0.5, None])
    assert wait(KeyError(), 1, 0, 0) == (0.25 if rules is retries.JOBS else 0.5)


def test_a_slow_link_gets_smaller_batches_and_more_time_until_it_is_quick(clock, monkeypatch):
    monkeypatch.setattr(operations, "SYSTEM_CLOCK", clock)
    limits = operations.BatchLimits()

    def send(seconds, size=2**20, fails=True):
        """Returns the timeout that the batch had, and the KiB that the next one may have."""
        timeouts = []

        def write(statements, timeout):
            timeouts.append(timeout / SECOND)
            clock.advance(seconds)
            if fails:
                raise seawall.StoreUnavailable
            return []

        (batch := limits.new_batch()).admit(size)
        try:
            limits.send(batch, SimpleNamespace(read_batch=write))
        except seawall.StoreUnavailable:
            assert fails
        return timeouts[0], limits.new_batch().max_bytes // 1024

    assert [send(2.4), send(2.5, size=2**14), send(5), send(20), send(80), send(1, size=1)] == [
        *((5, 1024), (5, 128), (5, 16), (20, 16), (80, 16), (5, 16))
    ]
    assert [send(0.7, fails=False), send(0, size=4096, fails=False)] == [(80, 16), (5, 16)]
    quick = islice(iter(lambda: send(0.6, fails=False), None), 7)
    assert list(quick) == [(80, 32), *((5, kib) for kib in (64, 128, 256, 512, 1024, 1024))]


def test_a_batch_takes_one_item_of_any_size_and_others_while_they_fit():
    large, small = operations.Batch(10), operations.Batch(10)

    assert ([large.admit(11), large.full], [large.admit(0), large.full]) == ([1, 0], [0, 1])
    assert [small.admit(size) for size in (4, 7, 6, 1)] == [True, False, True, False]
    assert operations.size_of("ab", None, "é") == 4
