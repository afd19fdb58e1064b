import asyncio
import threading
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall import events
from seawall.core import waits
from seawall.core.durations import SECOND
from seawall.testing import ManualClock
from tests.support.calls import Script, holds_after_fork, record, settle
from tests.support.clocks import StillClock

RESERVING = ["atomic", "token_bucket", "sliding_window"]
every_algorithm = pytest.mark.parametrize("algorithm", [*RESERVING, "semaphore"])


def make(clock, limit=2, period=1, timeout=0, name="l", **settings):
    return seawall.RateLimiter(
        name,
        clock=clock,
        limit_for_period=limit,
        limit_refresh_period=period,
        timeout_duration=timeout,
        **settings,
    )


def admitted(guard, tries=20):
    count = 0
    for _ in range(tries):
        with suppress(seawall.RequestNotPermitted):
            count += guard.call(lambda: 1)
    return count


def free(limiter):
    return limiter.metrics.available_permissions


def test_the_period_is_required():
    with pytest.raises(seawall.ConfigError, match="limit_refresh_period is required"):
        seawall.RateLimiter("l", limit_for_period=5)


@pytest.mark.parametrize(
    ("algorithm", "times"),
    [
        ("atomic", [0.75, 0.75, 1, 1, 2]),
        ("semaphore", [0.75, 0.75, 1, 1, 2]),
        ("token_bucket", [0.75, 0.75, 1.25, 1.75, 2.25]),
        ("sliding_window", [0.75, 0.75, 1.75, 1.75, 2.75]),
    ],
)
def test_when_each_algorithm_admits(clock, mode, algorithm, times):
    limiter = make(clock, timeout=5, algorithm=algorithm)
    clock.advance(0.75)

    assert [mode.call(limiter, lambda: clock.elapsed) for _ in times] == times


@every_algorithm
def test_a_certain_rejection_comes_at_once_and_says_when_to_return(clock, mode, algorithm):
    limiter = make(clock, limit=1, period=10, timeout=5, algorithm=algorithm)
    mode.method(limiter, "acquire")
    clock.advance(3)

    with pytest.raises(seawall.RequestNotPermitted, match="'l'") as raised:
        mode.method(limiter, "acquire")

    assert (clock.sleeps, raised.value.retry_after) == ([], 7)
    clock.advance(7)
    assert admitted(limiter) == 1


@every_algorithm
def test_weighted_permits(clock, mode, algorithm):
    limiter = make(clock, limit=10, algorithm=algorithm)

    mode.method(limiter, "acquire", 3)
    mode.block(limiter.guard(permits=2), int)
    mode.call(limiter.weighted(lambda text: len(text)), str, "four")

    assert (free(limiter), limiter.metrics.seconds_to_wait) == (1, 0)


@pytest.mark.parametrize("permits", [0, -1, 1.5, True, "2"])
def test_permits_are_positive_whole_numbers(clock, permits):
    limiter = make(clock)

    for take in (limiter.acquire, limiter.reserve, limiter.guard):
        with pytest.raises(seawall.ConfigError, match="permits is"):
            take(permits)

    assert free(limiter) == 2


@pytest.mark.parametrize("algorithm", ["semaphore", "sliding_window"])
def test_more_permits_than_could_ever_be_free_is_an_error(clock, algorithm):
    limiter, other = make(clock, timeout=60, algorithm=algorithm), make(clock).for_key("k")
    received = record(limiter)

    for guard in (limiter.weighted(3), seawall.Pipeline(other, limiter.weighted(3))):
        with pytest.raises(seawall.ConfigError, match="permits is 3, but must be from 1 to 2"):
            guard.call(int)

    assert (received, free(other)) == ([events.RateLimiterFailedAcquire("l", 0, 3)] * 2, 2)


def test_a_semaphore_takes_no_reservations(clock):
    with pytest.raises(seawall.ConfigError, match="no reservations"):
        make(clock, algorithm="semaphore").reserve()


@every_algorithm
@pytest.mark.parametrize(("used", "left"), [(0, 10), (2, 8), (6, 4), (9, 1)])
def test_an_estimate_is_settled_against_actual_use(clock, mode, algorithm, used, left):
    for_call, for_block = (make(clock, limit=10, algorithm=algorithm) for _ in range(2))

    mode.call(for_call.weighted(6, actual=lambda result: result), lambda: used)
    block = for_block.guard(6)
    mode.block(block, lambda: block.settle(used))

    assert (free(for_call), free(for_block)) == (left, left)


@every_algorithm
def test_use_beyond_the_limit_is_paid_for_later(clock, algorithm):
    limiter = make(clock, limit=10, algorithm=algorithm)

    with limiter.guard(5) as block:
        block.settle(14)

    assert admitted(limiter) == 0
    clock.advance(1)
    assert admitted(limiter) == (10 if algorithm == "sliding_window" else 6)


@every_algorithm
def test_drain_throws_away_what_is_free(clock, algorithm):
    limiter = make(clock, limit=5, algorithm=algorithm)
    received = record(limiter, events.RateLimiterDrained)
    limiter.call(int)

    limiter.drain()

    assert (admitted(limiter), received[0].permits) == (0, 4)
    clock.advance(1)
    assert admitted(limiter) == 5


@pytest.mark.parametrize("algorithm", RESERVING)
def test_drain_does_not_erase_debt(clock, algorithm):
    limiter = make(clock, timeout=5, algorithm=algorithm)
    for _ in range(3):
        limiter.reserve()

    limiter.drain()

    assert free(limiter) == -1


@pytest.mark.parametrize("outcome", [429, OSError(429)])
def test_an_outcome_can_drain_the_limiter(clock, mode, outcome):
    limiter = make(clock, limit=5, drain_permissions_on_result=lambda seen: "429" in str(seen))

    mode.call(limiter, Script(200))
    assert free(limiter) == 4
    with suppress(OSError):
        mode.call(limiter, Script(outcome))
    assert free(limiter) == 0


@every_algorithm
def test_a_pause_holds_everything_back_and_then_the_limit_applies(clock, algorithm):
    limiter = make(clock, algorithm=algorithm)
    limiter.call(int)

    limiter.pause("30s")

    clock.advance(29)
    assert (admitted(limiter), free(limiter), limiter.metrics.seconds_to_wait) == (0, 0, 1)
    clock.advance(1)
    assert admitted(limiter) == 2


@pytest.mark.parametrize("algorithm", ["atomic", "semaphore"])
@pytest.mark.parametrize("limit", [1, 9])
def test_a_new_limit_acts_from_the_next_window(clock, algorithm, limit):
    limiter = make(clock, limit=4, algorithm=algorithm)
    clock.advance(5)
    limiter.call(int)

    limiter.update(limit_for_period=limit)

    assert admitted(limiter) == 3
    clock.advance(1)
    assert admitted(limiter) == limit


@every_algorithm
def test_a_new_period_applies_to_keys_too(clock, algorithm):
    limiter = make(clock, period="1h", algorithm=algorithm)
    assert admitted(limiter.for_key("a")) == 2

    limiter.update(limit_refresh_period=1, limit_for_period=3)

    clock.advance(1)
    assert admitted(limiter.for_key("a")) == 3


@every_algorithm
@pytest.mark.parametrize("other", RESERVING)
def test_a_new_algorithm_creates_no_permits(clock, algorithm, other):
    limiter = make(clock, limit=5, algorithm=algorithm)
    limiter.call(int)
    limiter.for_key("a").acquire(4)

    limiter.update(algorithm=other)

    assert (admitted(limiter), admitted(limiter.for_key("a"))) == (4, 1)
    clock.advance(0.5)
    assert admitted(limiter) == (2 if other == "token_bucket" else 0)


def test_permits_left_over_do_not_pass_into_the_next_window(clock):
    limiter = make(clock, limit=2000)
    limiter.call(int)
    clock.advance(1)

    assert admitted(limiter, 2100) == 2000


@pytest.mark.parametrize(("action", "left"), [("take", 3), ("settle", 10), ("update", 1)])
def test_permits_left_over_do_not_come_back_after_another_operation(clock, action, left):
    limiter = make(clock, limit=10, period=60 if action == "update" else 1)
    with limiter.guard(4) as use:
        limiter.call(int)
        if action == "update":
            limiter.update(limit_for_period=1, limit_refresh_period=1)
        clock.advance(1)
        if action == "take":
            limiter.weighted(7).call(int)
        use.settle(0 if action == "settle" else 4)

    assert admitted(limiter) == left


@pytest.mark.parametrize(("settings", "sleeps"), [({}, []), ({"timeout_duration": 5}, [1])])
def test_a_view_for_requests_waits_only_if_a_timeout_was_set(clock, settings, sleeps):
    rate = {"limit_for_period": 1, "limit_refresh_period": 1}
    limiter = seawall.RateLimiter("l", clock=clock, **rate, **settings)

    assert admitted(limiter.without_default_wait(), 2) == 1 + len(sleeps)
    assert clock.sleeps == sleeps


def test_no_wait_starts_that_would_pass_the_deadline(clock, mode):
    limiter = make(clock, limit=1, timeout=5)
    guard = seawall.Pipeline(seawall.TimeLimiter("t", timeout_duration=0.5, clock=clock), limiter)
    mode.call(guard, int)

    with pytest.raises(seawall.RequestNotPermitted):
        mode.call(guard, int)

    assert clock.sleeps == []


def test_events(clock, mode):
    limiter = make(clock)
    received = record(limiter)

    mode.call(limiter, int)
    with pytest.raises(seawall.RequestNotPermitted):
        limiter.for_key("a").acquire(3)

    assert received == [
        events.RateLimiterSuccessfulAcquire("l", 0, 1),
        events.RateLimiterFailedAcquire("l", 0, 3),
    ]


async def line_up(limiter, clock, served, names, permits=1):
    async def take(name):
        await limiter.acquire_async(permits)
        served.append((name, clock.elapsed))

    tasks = [asyncio.create_task(take(name)) for name in names]
    await settle()
    return tasks


async def pass_seconds(clock, seconds):
    for _ in range(seconds):
        clock.advance(1)
        await settle()


@every_algorithm
def test_waiters_are_served_in_order_up_to_their_timeout(algorithm):
    clock, served = StillClock(), []
    limiter = make(clock, limit=1, timeout=3, algorithm=algorithm)

    async def main():
        tasks = await line_up(limiter, clock, served, "abcde")
        assert isinstance(tasks[-1].exception(), seawall.RequestNotPermitted)
        assert limiter.metrics.number_of_waiting_threads == 3
        await pass_seconds(clock, 3)

    asyncio.run(main())

    assert served == [("a", 0), ("b", 1), ("c", 2), ("d", 3)]
    assert limiter.metrics.number_of_waiting_threads == 0


def test_a_light_request_does_not_pass_a_heavy_one_in_the_semaphores_queue():
    clock, served = StillClock(), []
    limiter = make(clock, limit=3, timeout=9, algorithm="semaphore")
    limiter.call(int)

    async def main():
        await line_up(limiter, clock, served, ["heavy"], 3)
        light = asyncio.create_task(limiter.call_async(asyncio.sleep, 0))
        await pass_seconds(clock, 1)
        assert not light.done()
        await pass_seconds(clock, 1)
        assert light.done()

    asyncio.run(main())

    assert served == [("heavy", 1)]


@every_algorithm
@pytest.mark.parametrize("cancelled", ["b", "c", "d", "bcd", "dcb", "cb"])
def test_cancelled_waiters_lose_no_permit_and_create_none(algorithm, cancelled):
    clock, served = StillClock(), []
    limiter = make(clock, limit=1, timeout=3, algorithm=algorithm)

    async def main():
        tasks = dict(zip("abcd", await line_up(limiter, clock, served, "abcd"), strict=True))
        for name in cancelled:
            tasks[name].cancel()
            await settle()
        await line_up(limiter, clock, served, cancelled.upper())
        await pass_seconds(clock, 4)

    asyncio.run(main())

    assert [at for _, at in served] == [0, 1, 2, 3]


@every_algorithm
def test_a_waiter_on_one_key_delays_neither_another_key_nor_the_loop(algorithm):
    clock, served = StillClock(), []
    limiter = make(clock, limit=1, timeout=3, algorithm=algorithm)

    async def main():
        await line_up(limiter.for_key("a"), clock, served, ["a1", "a2"])
        await line_up(limiter.for_key("b"), clock, served, ["b1"])

    asyncio.run(main())

    assert served == [("a1", 0), ("b1", 0)]


@every_algorithm
def test_keys_have_their_own_permits(clock, mode, algorithm):
    limiter = make(clock, algorithm=algorithm)
    per_user = limiter.keyed_by(lambda user: user)

    for user in ("ann", "ann", None):
        mode.call(per_user, str, user)

    assert [free(limiter.for_key(key)) for key in ("ann", None, "bob")] == [0, 1, 2]
    assert free(limiter) == 2
    with pytest.raises(seawall.RequestNotPermitted) as raised:
        mode.call(per_user, str, "ann")
    assert "ann" not in str(raised.value)


@every_algorithm
def test_only_idle_refilled_keys_are_dropped_and_no_thread_does_it(clock, algorithm):
    limiter, threads = make(clock, algorithm=algorithm), set(threading.enumerate())
    paused = limiter.for_key("paused")
    paused.pause(100)
    for key in range(1000):
        limiter.for_key(key).acquire()
    assert limiter.metrics.keys == 1001

    for _ in range(3):
        clock.advance(1)
        limiter.for_key("busy").acquire()

    assert (limiter.metrics.keys, admitted(paused)) == (2, 0)
    clock.advance(100)
    assert (limiter.metrics.keys, admitted(paused)) == (0, 2)
    assert set(threading.enumerate()) <= threads


def test_at_max_keys_new_keys_are_rejected_and_known_ones_served(clock):
    limiter = make(clock, max_keys=2, timeout=5)
    for key in "ab":
        limiter.for_key(key).acquire()

    assert (admitted(limiter.for_key("c")), admitted(limiter.for_key("a"), 1)) == (0, 1)
    clock.advance(1)
    assert admitted(limiter.for_key("c"), 1) == 1


@pytest.mark.parametrize(("period", "retry_after"), [(1, 5.000000001), (60, 60)])
def test_a_key_that_does_not_fit_is_told_to_wait_a_period_and_beyond_its_timeout(
    clock, period, retry_after
):
    limiter = make(clock, period=period, max_keys=1, timeout=5)
    limiter.for_key("a").acquire()

    with pytest.raises(seawall.RequestNotPermitted) as raised:
        limiter.for_key("b").acquire()
    answer, _ = waits.block(limiter.permit_store.take("b", 9))

    assert raised.value.retry_after == retry_after
    assert (answer.granted, answer.wait, answer.at) == (False, period * SECOND, period * SECOND)
    assert limiter.reserve() == 0


def test_a_key_whose_permits_are_refunded_goes_at_once(clock):
    limiter = make(clock)
    limiter.for_key("a").acquire()

    limiter.for_key("b").weighted(1, actual=int).call(int)

    assert limiter.metrics.keys == 1


def test_a_key_has_no_settings_of_its_own(clock):
    with pytest.raises(seawall.ConfigError, match="share its settings"):
        make(clock).for_key("a").update(limit_for_period=9)


@every_algorithm
@pytest.mark.parametrize("between", [(), (seawall.CircuitBreaker("b"),)], ids=["next", "apart"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_rejection_by_one_limiter_spends_no_permit_of_another(clock, algorithm, between, order):
    roomy = make(clock, limit=40, period=60, name="minute", algorithm=algorithm)
    tight = make(clock, name="second", algorithm=algorithm)

    assert admitted(seawall.Pipeline(*[roomy, *between, tight][::order])) == 2
    assert (free(roomy), free(tight)) == (38, 0)


@pytest.mark.parametrize("outer_is", ["keyed", "heard", "shared"])
def test_any_outer_limiter_is_refunded_only_for_the_call_that_was_rejected(
    clock, outer_is, tmp_path
):
    with seawall.connect(tmp_path / "store.db") as store:
        shared = {"store": store, "store_timeout": "30s"} if outer_is == "shared" else {}
        outer, inner = make(clock, limit=5, period="1h", **shared), make(clock, limit=1)
        outer = outer.for_key("k") if outer_is == "keyed" else outer
        received = record(outer) if outer_is == "heard" else [None] * 3
        guard = seawall.Pipeline(outer, seawall.Bulkhead("h"), inner)

        guard.call(int)
        with pytest.raises(seawall.RequestNotPermitted) as raised:
            guard.call(int)
        clock.advance(1)
        with pytest.raises(seawall.RequestNotPermitted):
            guard.call(Script(raised.value))

        assert (free(outer), len(received)) == (3, 3)


def test_a_rejection_inside_the_function_or_past_a_retry_is_not_refunded(clock):
    outer, inner = (
        make(clock, limit=5, period="1h", name="outer"),
        make(clock, limit=1, name="inner"),
    )
    retry = seawall.Retry("r", clock=clock, wait_duration=0, max_retry_after=0)

    for between, work, error in (
        (retry, Script(OSError()), OSError),
        (seawall.Bulkhead("h"), inner.acquire, seawall.RequestNotPermitted),
    ):
        with pytest.raises(error):
            seawall.Pipeline(outer, between, inner).call(work)
        clock.advance("1m")

    assert free(outer) == 3


def test_two_views_of_one_key_take_their_permits_together(clock):
    limiter = make(clock, limit=3, timeout=5)
    sender, receiver = limiter.keyed_by(lambda a, b: a), limiter.keyed_by(lambda a, b: b)
    transfer = seawall.Pipeline(sender, receiver)(lambda a, b: clock.elapsed)

    assert [transfer("ann", "ann") for _ in range(2)] == [0, 1]


def test_a_caller_too_far_back_in_the_queue_of_two_limiters_is_rejected_at_once():
    clock = StillClock()
    guard = seawall.Pipeline(make(clock, 2, timeout=2), make(clock, 40, 60, timeout=2, name="m"))

    async def main():
        calls = [asyncio.create_task(guard.call_async(asyncio.sleep, 0)) for _ in range(10)]
        await settle()
        assert [call.done() for call in calls] == [True] * 2 + [False] * 4 + [True] * 4
        await pass_seconds(clock, 2)
        return [call.exception() is None for call in calls]

    assert asyncio.run(main()) == [True] * 6 + [False] * 4


@pytest.mark.parametrize("between", [(), (seawall.Bulkhead("h"),)], ids=["next", "apart"])
def test_a_new_caller_of_two_limiters_does_not_pass_one_that_waits_for_its_turn(between):
    clock = StillClock()
    tight = make(clock, timeout=5)
    guard = seawall.Pipeline(tight, *between, make(clock, limit=9))

    async def main():
        calls = [asyncio.create_task(guard.call_async(asyncio.sleep, 0)) for _ in range(4)]
        await settle()
        tight.update(timeout_duration=0)
        clock.advance(1)
        with pytest.raises(seawall.RequestNotPermitted):
            await guard.call_async(asyncio.sleep, 0)
        await settle()
        assert all(call.done() for call in calls)

    asyncio.run(main())


def test_a_weighted_view_takes_its_weight_by_default(clock):
    limiter = make(clock, limit=100)
    view = limiter.weighted(10)

    with view.guard():
        view.acquire()
        view.reserve()

    assert free(limiter) == 70


@every_algorithm
def test_a_pause_holds_back_those_who_were_already_waiting(algorithm):
    clock, served = StillClock(), []
    limiter = make(clock, limit=1, timeout=9, algorithm=algorithm)

    async def main():
        await line_up(limiter, clock, served, "ab")
        limiter.pause(5)
        limiter.drain()
        await pass_seconds(clock, 9)

    asyncio.run(main())

    assert served == [("a", 0), ("b", 5)]


@pytest.mark.parametrize("algorithm", ["atomic", "semaphore", "sliding_window"])
@pytest.mark.parametrize("order", [1, -1])
def test_callers_of_two_limiters_keep_their_order_and_burst_through_neither(algorithm, order):
    clock, ran = StillClock(), []
    second = make(clock, limit=2, timeout=30, name="second", algorithm=algorithm)
    five = make(clock, limit=5, period=5, timeout=30, name="five", algorithm=algorithm)

    @seawall.Pipeline(*[second, five][::order])
    async def work(number):
        assert number == len(ran)
        ran.append(int(clock.elapsed))

    async def main():
        calls = asyncio.gather(*(work(number) for number in range(15)))
        await settle()
        await pass_seconds(clock, 20)
        await asyncio.wait_for(calls, 5)

    asyncio.run(main())

    assert max(Counter(ran).values()) == 2
    assert max(Counter(at // 5 for at in ran).values()) == 5


STEPS = st.lists(st.tuples(st.integers(0, 700), st.integers(1, 3)), max_size=50)


def reservations(algorithm, steps):
    clock, reserved = ManualClock(), []
    limiter = make(clock, limit=3, timeout=2, algorithm=algorithm).for_key("k")
    for millis, permits in steps:
        clock.advance(f"{millis}ms")
        with suppress(seawall.RequestNotPermitted):
            reserved.append((clock.now() + round(limiter.reserve(permits) * 1e9), permits))
    return reserved


@given(STEPS)
def test_a_sliding_window_reserves_the_earliest_time_that_keeps_every_window_legal(steps):
    expected, now = [], 0
    for millis, permits in steps:
        now += millis * 10**6
        earliest = max([now, *(at for at, _ in expected)])
        at = min(
            at
            for at in (earliest, *(at + 10**9 for at, _ in expected))
            if at >= earliest and sum(n for t, n in expected if t > at - 10**9) + permits <= 3
        )
        if at - now <= 2 * 10**9:
            expected.append((at, permits))

    assert reservations("sliding_window", steps) == expected


@given(STEPS)
def test_a_token_bucket_never_passes_its_burst_plus_its_rate(steps):
    reserved = reservations("token_bucket", steps)

    for start, _ in reserved:
        for end in (end for end, _ in reserved if end >= start):
            used = sum(permits for at, permits in reserved if start <= at <= end)
            assert used <= 3 + 3 * (end - start + 1) / 10**9


@pytest.mark.parametrize("algorithm", RESERVING)
def test_a_reservation_that_was_given_up_goes_to_one_who_can_wait_just_that_long(algorithm):
    clock, served = StillClock(), []
    limiter = make(clock, limit=1, timeout=2, algorithm=algorithm)

    async def main():
        _, second, _ = await line_up(limiter, clock, served, "abc")
        second.cancel()
        await settle()
        limiter.update(timeout_duration=1)
        assert limiter.reserve() == 1
        with pytest.raises(seawall.RequestNotPermitted):
            limiter.reserve()

    asyncio.run(main())


@pytest.mark.parametrize("algorithm", RESERVING)
def test_the_last_waiter_leaves_no_debt_when_it_gives_up(algorithm):
    clock, served = StillClock(), []
    limiter = make(clock, limit=3, timeout=9, algorithm=algorithm)
    twin = make(clock, limit=3, timeout=9, algorithm=algorithm)

    async def main():
        *_, last = await line_up(limiter, clock, served, "abcde")
        await line_up(twin, clock, served, "ABCD")
        last.cancel()
        await settle()
        assert limiter.reserve(2) == twin.reserve(2)

    asyncio.run(main())


@pytest.mark.parametrize("others", [0, 1])
def test_a_forked_child_does_not_queue_behind_its_parents_waiters(others):
    clock = StillClock()
    limiter = make(clock, limit=1, timeout=3, algorithm="semaphore")
    guard = seawall.Pipeline(limiter, *[make(clock, limit=9)] * others)

    async def main():
        calls = [asyncio.create_task(guard.call_async(asyncio.sleep, 0)) for _ in range(2)]
        await settle()
        limiter.update(timeout_duration=0)
        assert not calls[1].done()
        assert holds_after_fork(lambda: admitted(guard) == 1)

    asyncio.run(main())
