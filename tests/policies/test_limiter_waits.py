"""When each waiting caller of a rate limiter is served or rejected, on a simulated event loop."""

import asyncio
from contextlib import ExitStack

import pytest

import seawall
from seawall import Pipeline
from seawall.core.durations import SECOND, nanos
from seawall.core.waits import block, ready
from seawall.policies.limiter.acquirer import PermitAcquirer
from seawall.policies.limiter.permit_store import NO_KEY, LocalPermitStore
from seawall.simulation.loop import VirtualClock, VirtualLoop

RESERVING = ["atomic", "token_bucket", "sliding_window"]


class Timeline:
    """Runs calls at given seconds. It starts at 100 s, so that a time is never also a duration."""

    def __init__(self):
        self.loop, self._outcomes = VirtualLoop(), []
        self.clock = VirtualClock(self.loop, "seed")
        self.loop.now = 100 * SECOND

    @property
    def now(self):
        return round(self.loop.now / SECOND - 100, 6)

    def limiter(self, limit, period, timeout, algorithm="atomic", name="l"):
        rate = {"limit_for_period": limit, "limit_refresh_period": period, "algorithm": algorithm}
        return seawall.RateLimiter(name, clock=self.clock, timeout_duration=timeout, **rate)

    def at(self, seconds, action):
        self.loop.schedule(nanos(100 + seconds), action)

    def call(self, guard, times=1, at=0):
        async def now():
            return self.now

        async def call(number):
            try:
                self._outcomes[number] = await guard.call_async(now)
            except seawall.RequestNotPermitted as error:
                self._outcomes[number] = self.now, error.policy, error.retry_after

        for number in range(len(self._outcomes), len(self._outcomes) + times):
            self._outcomes.append(None)
            self.at(at, lambda number=number: self.loop.create_task(call(number)))

    def hold(self, limiter, permits, *, used, until):
        """Takes an estimate now, and settles it later."""
        call = ExitStack()
        call.enter_context(limiter.guard(permits)).settle(used)
        self.at(until, call.close)

    def outcomes(self):
        """For each call its start, or the time, limiter and `retry_after` of its rejection."""
        self.loop.run_until(200 * SECOND, 10**5)
        return self._outcomes


@pytest.fixture
def timeline():
    return Timeline()


class WatchedStore(LocalPermitStore):
    """Takes over a limiter's permits, and lists when a waiter looks for refunded ones."""

    def __init__(self, timeline, limiter):
        super().__init__(limiter.settings, limiter.clock)
        self.timeline, self.looks, self.can_tell = timeline, [], True
        self.after_reserve = lambda: None
        limiter.permit_store, limiter.acquirer = self, PermitAcquirer(self, limiter.clock)

    def reserve(self, *args):
        steps = super().reserve(*args)
        self.after_reserve()
        return steps

    def advance(self, reservation):
        self.looks.append(self.timeline.now)
        return super().advance(reservation) if self.can_tell else ready(None)


@pytest.mark.parametrize("algorithm", [*RESERVING, "semaphore"])
@pytest.mark.parametrize("has_second_limiter", [False, True])
@pytest.mark.parametrize(("pause", "outcome"), [(1, 10), (14, 15), (15, (10, "l", 6))])
def test_a_pause_delays_a_waiter_only_within_its_timeout(
    timeline, algorithm, has_second_limiter, pause, outcome
):
    limiter = timeline.limiter(1, 10, 15, algorithm)
    timeline.call(Pipeline(limiter, *[timeline.limiter(9, 1, 15)] * has_second_limiter), 2)
    timeline.at(1, lambda: limiter.pause(pause))

    assert timeline.outcomes() == [0, outcome]


class TestSemaphore:
    def test_a_wait_may_be_as_long_as_the_timeout(self, timeline):
        timeline.call(timeline.limiter(2, 1, 1, "semaphore"), 5)

        assert timeline.outcomes() == [0, 0, 1, 1, (0, "l", 2)]

    def test_a_new_caller_counts_from_the_next_refill(self, timeline):
        limiter = timeline.limiter(1, 1, 2, "semaphore")
        timeline.call(limiter, 3)
        timeline.call(limiter, 2, at=1.5)

        assert timeline.outcomes() == [0, 1, 2, 3, (1.5, "l", 2.5)]

    def test_a_new_caller_counts_the_permits_of_those_before_it(self, timeline):
        timeline.call(timeline.limiter(4, 1, 1.5, "semaphore").weighted(3), 3)

        assert timeline.outcomes() == [0, 1, (0, "l", 2)]

    def test_a_caller_whose_turn_does_not_come_is_told_to_wait_a_period(self, timeline):
        limiter = timeline.limiter(1, 2, 30, "semaphore")
        timeline.call(limiter, 2)
        timeline.at(1, lambda: (limiter.pause(9), limiter.update(timeout_duration=5)))
        timeline.call(limiter, at=1.5)

        assert timeline.outcomes() == [0, 10, (6.5, "l", 2)]

    def test_a_call_in_a_pipeline_does_not_pass_a_heavier_one(self, timeline):
        limiter = timeline.limiter(3, 1, 9, "semaphore")
        timeline.call(limiter.weighted(2), 2)
        timeline.call(Pipeline(limiter, seawall.Bulkhead("h"), timeline.limiter(9, 1, 9)), at=0.5)

        assert timeline.outcomes() == [0, 1, 1]


class TestRefunds:
    @pytest.mark.parametrize(
        ("algorithm", "starts"),
        [("atomic", [1, 1, 10]), ("token_bucket", [1, 1, 4]), ("sliding_window", [1, 1, 11])],
    )
    def test_the_waiters_move_up_as_far_as_the_refund_reaches(self, timeline, algorithm, starts):
        limiter = timeline.limiter(10, 10, 60, algorithm)
        timeline.hold(limiter, 10, used=2, until=1)
        timeline.call(limiter.weighted(4), 3)

        assert timeline.outcomes() == starts

    def test_a_waiter_needs_only_what_it_lacks_of_this_cycle(self, timeline):
        limiter = timeline.limiter(10, 10, 60)
        timeline.hold(limiter, 8, used=4, until=1)
        timeline.call(limiter.weighted(6))

        assert timeline.outcomes() == [1]

    @pytest.mark.parametrize(
        ("used", "starts", "looks"),
        [
            (4, [10, 10, 20, 20], []),
            (3, [10, 10, 20, 20], [1]),
            (2, [1, 10, 10, 20], [1, 1]),
        ],
    )
    def test_only_the_first_waiter_looks_and_only_after_a_refund(
        self, timeline, used, starts, looks
    ):
        store = WatchedStore(timeline, limiter := timeline.limiter(4, 10, 60))
        timeline.hold(limiter, 4, used=used, until=1)
        timeline.call(limiter.weighted(2), 4)

        assert timeline.outcomes() == starts
        assert [each for each in store.looks if each < 10 or not looks] == looks

    def test_a_refund_between_a_reservation_and_its_wait_is_not_missed(self, timeline):
        store = WatchedStore(timeline, limiter := timeline.limiter(1, 10, 60))
        (call := ExitStack()).enter_context(limiter.guard()).settle(0)
        store.after_reserve = call.close
        timeline.call(limiter)

        assert timeline.outcomes() == [0]

    def test_a_refund_that_one_poll_has_found_serves_every_waiter(self, timeline):
        store = WatchedStore(timeline, limiter := timeline.limiter(2, 10, 60))
        store.poll_interval, elsewhere = 3 * SECOND, block(store.reserve(NO_KEY, 2, 0))
        timeline.call(limiter, 2)
        timeline.at(1, lambda: block(store.refund(elsewhere)))

        assert timeline.outcomes() == [3, 3]

    @pytest.mark.parametrize("can_tell", [True, False])
    def test_only_the_first_waiter_polls_for_the_refunds_of_other_processes(
        self, timeline, can_tell
    ):
        store = WatchedStore(timeline, limiter := timeline.limiter(1, 10, 60))
        store.poll_interval, store.can_tell = 3 * SECOND, can_tell
        timeline.call(limiter, 3)

        assert (timeline.outcomes(), store.looks) == ([0, 10, 20], [3, 6, 9, 13, 16, 19])


def test_a_clock_with_a_sleep_of_its_own_does_the_waiting():
    class SkippingClock(seawall.Clock):
        async def sleep_async(self, duration):
            sleeps.append(duration / SECOND)

    sleeps, rate = [], {"limit_for_period": 1, "limit_refresh_period": 4}
    limiter = seawall.RateLimiter("l", clock=SkippingClock(), algorithm="token_bucket", **rate)

    asyncio.run(limiter.acquire_async(2))

    assert len(sleeps) == 1


class TestTwoLimiters:
    @pytest.mark.parametrize(
        ("timeout", "rejection"), [(0, (0, "slow", 10)), (30, (0, "quick", 1))]
    )
    def test_a_rejection_names_the_longest_wait_that_is_too_long(
        self, timeline, timeout, rejection
    ):
        quick = timeline.limiter(1, 1, 0, name="quick")
        timeline.call(Pipeline(quick, timeline.limiter(1, 10, timeout, name="slow")), 2)

        assert timeline.outcomes() == [0, rejection]

    def test_a_limiter_that_has_permits_does_not_shorten_the_wait_for_a_turn(self, timeline):
        timeline.call(Pipeline(timeline.limiter(1, 1, 2), timeline.limiter(9, 1, 0)), 4)

        assert timeline.outcomes() == [0, 1, 2, (0, "l", 3)]

    def test_a_caller_whose_turn_does_not_come_is_rejected_at_its_timeout(self, timeline):
        limiters = [timeline.limiter(1, 2, 30), timeline.limiter(9, 1, 0, name="roomy")]
        timeline.call(guard := Pipeline(*limiters), 2)
        timeline.at(1, lambda: limiters[0].update(timeout_duration=5))
        timeline.call(guard, at=1.5)
        timeline.at(1.75, lambda: limiters[0].pause(8.25))

        assert timeline.outcomes() == [0, 10, (6.5, "l", 2.5)]
