import asyncio
import contextlib
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import httpx
import pytest
import requests

import seawall
from seawall import events
from seawall.core import abandoned
from seawall.simulation import Incident, Outcome, Scenario, simulate
from tests.support.calls import Script, eventually, holds_after_fork, record, settle, types_of


def run(scenario, *, processes=1, seed=0, timeout=None, **settings):
    def build(clock):
        bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, **settings)
        if timeout is None:
            return bulkhead
        limiter = seawall.TimeLimiter("t", clock=clock, timeout_duration=timeout)
        return seawall.Pipeline(limiter, bulkhead)

    return simulate(build, scenario, processes=processes, seed=seed)


def from_time(report, start):
    """The answers a second, and the 99th percentile of their latency, from `start` on."""
    parts = [each for each in report.timeline if each.start >= start]
    latencies = sorted(latency for each in parts for latency in each.latencies)
    return len(latencies) / (len(parts) * report.step), latencies[len(latencies) * 99 // 100]


@pytest.mark.parametrize("spread", [1.1, 3])
@pytest.mark.parametrize("capacity", [3, 10, 60])
def test_started_in_an_overload_it_finds_the_capacity(capacity, spread):
    latency = capacity / 50
    model = {"capacity": capacity, "latency": latency, "latency_spread": spread}
    goodput, p99 = from_time(run(Scenario("s", duration=50, rate=150, patience=60, **model)), 20)

    assert goodput > 0.8 * 50
    assert p99 < 2.2 * latency * spread


def test_the_limit_does_not_creep_up_in_a_long_overload():
    report = run(Scenario("s", duration=400, rate=30, latency=1), probe_interval=20)

    assert max(each.limit for each in report.timeline[300:]) <= 20


def test_probes_do_not_crowd_out_the_work_when_calls_are_slow():
    scenario = Scenario("s", duration=2000, rate=3, latency=10, patience=600)
    goodput, p99 = from_time(run(scenario), 500)

    assert goodput > 0.85 * 1
    assert p99 < 2.2 * 20


def test_processes_that_share_a_dependency_keep_its_queue_short():
    report = run(Scenario("s", duration=150, rate=120, capacity=40, latency=1), processes=4)
    goodput, p99 = from_time(report, 75)

    assert goodput > 0.85 * 40
    assert p99 < 3 * 2


@pytest.mark.parametrize("spread", [1.1, 20])
def test_a_healthy_dependency_is_not_limited(spread):
    model = {"capacity": 10_000, "latency": 0.5, "latency_spread": spread}
    report = run(Scenario("s", duration=60, patience=600, **model))

    assert sum(each.outcomes[Outcome.REFUSED] for each in report.timeline[200:]) == 0


def test_a_dependency_that_is_slower_but_has_no_queue_gets_its_calls_back():
    slower = Incident(start=10, end=50, latency=0.5)
    report = run(Scenario("s", slower, duration=50, capacity=10_000))

    assert sum(each.outcomes[Outcome.REFUSED] for each in report.timeline[300:]) == 0


@pytest.mark.parametrize("seed", range(5))
def test_it_follows_capacity_down_and_up_again(seed):
    report = run(Scenario("s", Incident(start=10, end=30, capacity=2), duration=45), seed=seed)

    assert max(each.limit for each in report.timeline[200:300]) <= 5
    assert report.time_to_recover < 5


def test_timeouts_lower_the_limit_and_quick_failures_do_not():
    hung = run(Scenario("s", Incident(start=5, end=30, latency=5), duration=30), timeout=0.2)
    down = run(Scenario("s", Incident(start=5, end=30, error_rate=100), duration=30))

    assert hung.timeline[-1].limit <= 2
    assert down.timeline[-1].limit >= 20


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, TimeoutError()),
        ({"overload_exceptions": ConnectionError}, ConnectionResetError()),
        ({"overload_predicate": lambda outcome: outcome == 503}, 503),
    ],
)
def test_what_means_overload_lowers_the_limit_as_far_as_the_minimum(mode, clock, settings, outcome):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, min_limit=2, **settings)
    changes = record(bulkhead, events.AdaptiveBulkheadLimitChanged)
    for _ in range(40):
        with contextlib.suppress(OSError):
            mode.call(bulkhead, Script(outcome))

    assert [(each.from_limit, each.to_limit) for each in changes] == [(20, 2)]


def test_calls_that_hang_do_not_stop_it_from_measuring(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)
    with contextlib.ExitStack() as hanging:
        for _ in range(8):
            hanging.enter_context(bulkhead.guard())
        for _ in range(200):
            bulkhead.call(clock.advance, 0.25)

        assert bulkhead.metrics.recent_latency == pytest.approx(0.25)


def test_the_time_that_a_call_waits_for_its_own_client_is_not_latency(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, initial_limit=2)
    with bulkhead.guard() as download:
        bulkhead.pause_timing(download.ticket)
        for _ in range(25):
            bulkhead.call(clock.advance, 0.25)

        assert bulkhead.metrics.recent_latency == pytest.approx(0.25)


def test_the_work_that_a_call_leaves_running_is_not_latency(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, initial_limit=2)
    for _ in range(25):
        with bulkhead.guard():
            clock.advance(0.25)
            abandoned.abandon(work := Future())
        clock.advance(9)
        work.set_result(None)

    assert bulkhead.metrics.recent_latency == pytest.approx(0.25)


def test_only_a_change_by_a_whole_call_is_an_event(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, initial_limit=2)
    changes = record(bulkhead, events.AdaptiveBulkheadLimitChanged)

    # The limit goes from 2 to 1.9, and then to 1.
    for seconds in [0.1] * 20 + [0.4] * 40:
        bulkhead.call(clock.advance, seconds)

    assert [(each.from_limit, each.to_limit) for each in changes] == [(2, 1)]


@pytest.mark.parametrize(("level", "limit"), [("low", 6), ("normal", 5)])
def test_after_a_stall_the_limit_rises_just_enough_to_admit_the_call(clock, level, limit):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, initial_limit=4)
    changes = record(bulkhead, events.AdaptiveBulkheadLimitChanged)
    with contextlib.ExitStack() as streams, seawall.priority(level):
        fill(bulkhead, streams, level)
        clock.advance(1.1)

        assert bulkhead.call(lambda: [each.to_limit for each in changes]) == [limit]


def test_streams_that_fill_the_limit_do_not_shut_out_other_calls_for_good(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)
    guard = seawall.Pipeline(bulkhead, fallback=lambda error, _: clock.advance(0.1) or "refused")
    with contextlib.ExitStack() as streams:
        fill(bulkhead, streams, "critical")
        outcomes = [guard.call(clock.advance, 0.1) for _ in range(200)]

    assert outcomes[:10] == ["refused"] * 10
    assert outcomes.count("refused") < 30


def test_a_dependency_that_answers_nothing_gets_only_a_few_more_calls():
    report = run(Scenario("hung", duration=60, capacity=0))

    assert 20 < report.total.load <= 26


def fill(bulkhead, held, level):
    with seawall.priority(level), contextlib.suppress(seawall.BulkheadFull):
        while True:
            held.enter_context(bulkhead.guard())
    return bulkhead.metrics.running_calls


@pytest.mark.parametrize(
    ("settings", "ceilings"),
    [({}, [15, 20, 25, 30]), ({"max_limit": 22}, [15, 20, 22, 22]), ({"max_limit": 1}, [1] * 4)],
)
def test_lower_priorities_are_rejected_first(clock, settings, ceilings):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, **settings)
    refusals = record(bulkhead, events.AdaptiveBulkheadCallRejected)
    levels = ["low", "normal", "high", "critical"]
    with contextlib.ExitStack() as held:
        assert [fill(bulkhead, held, level) for level in levels] == ceilings

    assert [each.priority for each in refusals] == levels
    assert (bulkhead.metrics.rejected_calls, bulkhead.metrics.running_calls) == (4, 0)


def test_an_unknown_priority_is_rejected():
    with pytest.raises(seawall.ConfigError, match="one of critical, high, normal, low"):
        fill(seawall.AdaptiveBulkhead("a"), None, "urgent")


def test_waiters_are_served_by_priority_and_then_in_order(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, max_limit=1, max_wait_duration=5)
    served = []

    async def call(label):
        with seawall.priority(label.split()[0]):
            async with bulkhead.guard():
                served.append(label)

    async def main():
        async with bulkhead.guard():
            calls = asyncio.gather(*map(call, ["low", "normal 1", "high", "normal 2"]))
            await settle()
            assert bulkhead.metrics.waiting_calls == 4
        await calls

    asyncio.run(main())

    assert served == ["high", "normal 1", "normal 2", "low"]


def test_a_waiter_is_rejected_when_its_wait_times_out(mode, clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, max_limit=1, max_wait_duration=5)
    heard = record(bulkhead)
    with ThreadPoolExecutor(1) as pool, bulkhead.guard():
        waiter = pool.submit(mode.call, bulkhead, int)
        clock.wait_for_waiters()
        clock.advance(5)

        assert isinstance(waiter.exception(), seawall.BulkheadFull)
    assert types_of(heard) == ["CALL_PERMITTED", "CALL_REJECTED", "CALL_FINISHED"]


@pytest.mark.parametrize("is_served", [False, True])
def test_a_cancelled_waiter_keeps_neither_its_place_nor_a_permit(is_served):
    bulkhead = seawall.AdaptiveBulkhead("a", max_limit=1, max_wait_duration=60)
    finished = record(bulkhead, events.AdaptiveBulkheadCallFinished)

    async def main():
        async with bulkhead.guard():
            assert bulkhead.metrics.waiting_calls == 0
            waiter = asyncio.create_task(bulkhead.call_async(asyncio.sleep, 0))
            await settle()
            if not is_served:
                waiter.cancel()
                await settle()
        waiter.cancel()
        await asyncio.wait([waiter])
        assert waiter.cancelled()

    asyncio.run(main())

    metrics = bulkhead.metrics
    assert (metrics.running_calls, metrics.waiting_calls, len(finished)) == (0, 0, 1 + is_served)


def test_a_waiter_whose_loop_has_closed_gets_no_permit(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, max_limit=1, max_wait_duration=5)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)

    with bulkhead.guard():
        stranded = loop.create_task(bulkhead.call_async(asyncio.sleep, 0))
        loop.run_until_complete(settle())
        loop.close()
        clock.advance(0.25)

    assert (bulkhead.metrics.running_calls, bulkhead.metrics.waiting_calls) == (0, 0)
    stranded.get_coro().close()
    for _ in range(25):
        bulkhead.call(clock.advance, 0.25)
    assert bulkhead.metrics.recent_latency == pytest.approx(0.25)


def test_a_thread_that_timed_out_keeps_its_permit_until_it_ends():
    bulkhead, release = seawall.AdaptiveBulkhead("a"), threading.Event()
    guard = seawall.Pipeline(bulkhead, seawall.TimeLimiter("t", timeout_duration="5ms"))

    with pytest.raises(seawall.TimeLimitExceeded):
        guard.call(release.wait, 30)

    assert bulkhead.metrics.running_calls == 1
    release.set()
    eventually(lambda: bulkhead.metrics.running_calls == 0)


@pytest.mark.parametrize(
    "between",
    [
        lambda: seawall.Fallback(Script(None)),
        lambda: seawall.Retry("r", wait_duration=0),
        lambda: seawall.Hedge("h", max_hedges=0),
    ],
    ids=["fallback", "retry", "hedge"],
)
def test_the_permit_is_kept_when_another_policy_hides_the_timeout(between):
    bulkhead, release = seawall.AdaptiveBulkhead("a", max_limit=2), threading.Event()
    limiter = seawall.TimeLimiter("t", timeout_duration="5ms")
    guard = seawall.Pipeline(bulkhead, between(), limiter)

    for _ in range(6):
        with contextlib.suppress(seawall.SeawallError):
            guard.call(release.wait, 30)

    assert (limiter.metrics.abandoned_calls, bulkhead.metrics.rejected_calls) == (2, 4)
    release.set()
    eventually(lambda: bulkhead.metrics.running_calls == 0)


def test_a_predicate_that_raises_does_not_leak_the_permit():
    bulkhead = seawall.AdaptiveBulkhead("a", overload_predicate=lambda outcome: outcome.status)

    with pytest.raises(AttributeError):
        bulkhead.call(int)
    with pytest.raises(AttributeError):
        bulkhead.call(Script(OSError()))
    with bulkhead.guard():  # A block has no result to ask about.
        pass

    assert bulkhead.metrics.running_calls == 0


def test_threads_never_exceed_the_maximum_and_leave_nothing_behind():
    bulkhead = seawall.AdaptiveBulkhead("a", max_limit=4, max_wait_duration="2ms")
    inside, crowds = [], []

    def work():
        inside.append(1)
        crowds.append(len(inside))
        threading.Event().wait(0.0002)
        inside.pop()

    def caller(seed):
        for level in random.Random(seed).choices(list(seawall.Priority), k=100):
            with seawall.priority(level), contextlib.suppress(seawall.BulkheadFull):
                bulkhead.call(work)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(caller, range(12)))

    metrics = bulkhead.metrics
    assert max(crowds) <= 4
    assert len(crowds) + metrics.rejected_calls == 1200
    assert (metrics.running_calls, metrics.waiting_calls) == (0, 0)


def test_new_bounds_act_at_once():
    bulkhead = seawall.AdaptiveBulkhead("a")
    bulkhead.update(max_limit=5)

    assert bulkhead.metrics.limit == 5
    with pytest.raises(seawall.ConfigError, match="min_limit is 6, but must be from 1 to 5"):
        bulkhead.update(min_limit=6)


def test_a_higher_minimum_admits_those_who_wait(clock):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock, initial_limit=1, max_wait_duration=5)

    async def main():
        async with bulkhead.guard():
            waiter = asyncio.create_task(bulkhead.call_async(asyncio.sleep, 0))
            await settle()
            bulkhead.update(min_limit=2)
            await settle()
            assert waiter.done()

    asyncio.run(main())


def test_a_forked_child_has_all_its_permits_and_gains_none_from_its_parents_calls():
    bulkhead = seawall.AdaptiveBulkhead("a", max_limit=1)

    def has_one_permit():
        before = bulkhead.metrics.available_concurrent_calls
        calls.close()
        return before == bulkhead.metrics.available_concurrent_calls == 1

    with contextlib.ExitStack() as calls:
        calls.enter_context(bulkhead.guard())
        assert holds_after_fork(has_one_permit)


@pytest.mark.parametrize(
    ("error", "limit"),
    [
        (httpx.ReadTimeout(""), 1),
        (requests.ReadTimeout(), 1),
        (httpx.HTTPStatusError("", request=None, response=httpx.Response(503)), 1),
        (httpx.HTTPStatusError("", request=None, response=httpx.Response(404)), 20),
        (httpx.ConnectError(""), 20),
    ],
)
def test_it_knows_overload_in_the_errors_of_http_clients(clock, error, limit):
    bulkhead = seawall.AdaptiveBulkhead("a", clock=clock)

    for _ in range(40):
        with pytest.raises(type(error)), bulkhead.guard():
            raise error

    assert bulkhead.metrics.limit == limit
