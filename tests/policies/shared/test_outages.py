"""Shared policies while the store is killed, frozen or locked."""

import asyncio
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from wsgiref.util import setup_testing_defaults

import pytest
import redis as redis_py

import seawall
from seawall import Bulkhead, CircuitBreaker, RateLimiter
from seawall.core import classify
from seawall.core.durations import SECOND
from seawall.events import StoreLost, StoreRecovered
from tests.support.calls import Script, eventually, record, types_of
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.servers import PASSWORD, free_port
from tests.support.stores import on


@contextmanager
def frozen(site):
    if site.server is None:
        with closing(sqlite3.connect(site.url.removeprefix("sqlite:///"), timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield
    else:
        site.server.pause()
        yield
        site.server.resume()


@contextmanager
def killed(site):
    site.server.kill()
    yield
    site.server.start()


def policies(store, **settings):
    settings = {"store": store, **LONG_STORE_TIMEOUT, **settings}
    return SimpleNamespace(
        limiter=RateLimiter(
            "api", limit_for_period=12, limit_refresh_period="1h", timeout_duration=0, **settings
        ),
        breaker=CircuitBreaker("api", sliding_window_size=2, **settings),
        bulkhead=Bulkhead("api", max_concurrent_calls=5, **settings),
    )


def at_once(bulkhead, tries=20):
    with ExitStack() as blocks:
        for count in range(tries):
            try:
                blocks.enter_context(bulkhead.guard())
            except seawall.BulkheadFull:
                return count
    return tries


def clients(mine):
    return mine.limiter.permit_store.client, mine.bulkhead.backend.client


def await_count(clients):
    """Wait until every member has counted all the others, and knows that they have."""
    eventually(
        lambda: all(
            client.confirmed_membership and client.confirmed_membership.members == len(clients)
            for client in clients
        )
    )


def trip(breaker):
    while breaker.state != "OPEN":
        with pytest.raises(OSError):
            breaker.call(Script(OSError()))


@pytest.mark.parametrize(
    ("site", "outage"),
    [
        *((kind, frozen) for kind in ("sqlite", "postgres", "redis")),
        *((kind, killed) for kind in ("postgres", "redis")),
    ],
    indirect=["site"],
)
def test_one_call_waits_briefly_later_ones_not_at_all_and_it_recovers(site, outage, caplog):
    """A Redis outage crashes requests in slowapi and flask-limiter."""
    mine = policies(site.connect())
    stack = seawall.Pipeline(mine.breaker, mine.limiter, mine.bulkhead)
    stack.call(int)
    events = record(mine.limiter, StoreLost, StoreRecovered)

    with outage(site):
        for each in vars(mine).values():
            each.update(store_timeout="250ms")
        started = time.monotonic()
        stack.call(int)
        # Less than any timeout of the stores themselves. benchmarks/shared.py has the exact time.
        assert time.monotonic() - started < 1.9
        eventually(lambda: events)
        # A wait is a step, so a call that yields none has waited for nothing.
        assert next(mine.bulkhead.backend.client.request(), None) is None
        assert next(mine.limiter.permit_store.reserve("key", 1, 0), None) is None
        assert admitted(stack, 3) == 3

    eventually(lambda: types_of(events)[-1] == "STORE_RECOVERED", timeout=60)
    mine.limiter.update(**LONG_STORE_TIMEOUT)
    mine.limiter.for_key("afterwards").acquire(2)
    assert (
        policies(site.connect()).limiter.for_key("afterwards").metrics.available_permissions == 10
    )
    assert events[0].on_store_error == "local"
    assert PASSWORD not in caplog.text + events[0].reason


def test_the_loop_keeps_ticking_while_a_coroutine_waits_for_the_store(site):
    """slowapi and PyrateLimiter block the event loop."""
    mine = policies(site.connect())
    mine.limiter.acquire()
    mine.breaker.transition_to("OPEN")
    mine.breaker.transition_to("HALF_OPEN")

    async def main():
        with frozen(site):
            calls = [
                asyncio.create_task(each.call_async(asyncio.sleep, 0, "done"))
                for each in vars(mine).values()
            ]
            for _ in range(10):
                await asyncio.sleep(0.005)
            assert not any(call.done() for call in calls)
        return await asyncio.gather(*calls)

    assert asyncio.run(main()) == ["done"] * 3


@on("redis")
def test_local_is_a_share_of_what_was_left_among_those_last_seen(site):
    fleet = [policies(site.connect()) for _ in range(3)]
    for each in fleet:
        each.limiter.acquire(2)
        each.bulkhead.call(int)
    for group in zip(*map(clients, fleet), strict=True):
        await_count(group)
    for each in fleet:
        assert each.limiter.metrics.available_permissions == 6

    with killed(site):
        assert [admitted(each.limiter, 20) for each in fleet] == [2, 2, 2]
        assert [admitted(each.limiter.for_key("k"), 20) for each in fleet] == [4, 4, 4]
        assert sorted(at_once(each.bulkhead) for each in fleet) == [1, 2, 2]


@on("redis")
def test_a_store_that_comes_and_goes_brings_no_new_share(site):
    limiter = policies(site.connect()).limiter
    events = record(limiter, StoreRecovered)
    limiter.acquire()
    with killed(site):
        assert admitted(limiter.for_key("k"), 20) == 12
    eventually(lambda: events)

    with killed(site):
        assert admitted(limiter.for_key("k"), 20) == 0


@pytest.fixture
def unreachable():
    with seawall.connect(f"redis://:{PASSWORD}@127.0.0.1:{free_port()}") as store:
        yield store


def test_local_without_ever_reaching_the_store(unreachable):
    mine = policies(unreachable)

    assert (admitted(mine.limiter, 1), at_once(mine.bulkhead)) == (0, 0)
    mine.breaker.update(wait_duration_in_open_state="1ms")
    trip(mine.breaker)
    eventually(lambda: admitted(mine.breaker, 1) and mine.breaker.state == "CLOSED")


def test_reject_rejects_with_the_cause(unreachable, mode):
    for each in vars(policies(unreachable, on_store_error="reject")).values():
        with pytest.raises(seawall.Rejected, match=r"because the store .* is unavailable") as error:
            mode.call(each, int)

        assert (error.value.policy, error.value.retry_after) == ("api", 1)
        assert isinstance(error.value.__cause__, seawall.StoreUnavailable)
        assert PASSWORD not in f"{error.value} {error.value.__cause__}"
        assert seawall.web.problem_for(error.value, inbound=True).status == 503
        assert not classify.may_have_taken_effect(error.value)


@pytest.mark.parametrize("others", [0, 1])
def test_a_client_is_not_told_that_it_has_reached_its_limit(unreachable, others):
    limiter, started = policies(unreachable, on_store_error="reject").limiter, []
    local = RateLimiter("local", limit_refresh_period="1s")
    limits = seawall.Pipeline(*[local] * others, limiter)
    app = seawall.web.WSGIMiddleware(Script(), seawall.web.Limit(limits))
    setup_testing_defaults(environ := {})

    list(app(environ, lambda *response: started.extend(response)))

    assert started[0].startswith("503")
    assert "ratelimit" not in {name.lower() for name, _ in started[1]}


def test_allow_admits_everything_but_what_is_forced_open(unreachable):
    mine = policies(unreachable, on_store_error="allow")
    mine.breaker.transition_to("OPEN")

    assert admitted(mine.limiter, 20) == at_once(mine.bulkhead) == admitted(mine.breaker, 20) == 20
    mine.breaker.transition_to("FORCED_OPEN")
    assert admitted(mine.breaker, 1) == 0


@on("redis")
def test_a_store_that_restarts_empty_learns_of_openings_and_permits_again(site):
    mine = policies(site.connect())

    with mine.bulkhead.guard():
        with killed(site):
            trip(mine.breaker)

        client = site.connect().shared
        eventually(lambda: client.read("breakers", None, 30 * SECOND).records)
        other = policies(site.connect())
        assert other.breaker.state == "OPEN"
        eventually(lambda: other.bulkhead.metrics.available_concurrent_calls == 4)


@on("sqlite")
def test_a_short_timeout_starts_no_outage_for_a_policy_with_a_long_one(site):
    store = site.connect()
    tolerant, strict = policies(store).bulkhead, policies(store, store_timeout="5ms").bulkhead
    lost = record(tolerant, StoreLost)

    with frozen(site):
        admitted(strict, 1)

        assert (strict.backend.client.is_down, lost) == (True, [])


@on("sqlite")
def test_a_store_that_is_only_overrun_rejects_rather_than_stop_counting(site, monkeypatch):
    store = site.connect()
    limiter = policies(store).limiter
    limiter.acquire()
    limiter.update(store_timeout="500ms")
    lost = record(limiter, StoreLost)

    monkeypatch.setattr(
        store.shared, "apply_limiter_ops", lambda spec, ops, timeout: [None] * len(ops)
    )

    with pytest.raises(seawall.RequestNotPermitted, match="more requests than it can serve"):
        limiter.acquire()
    assert lost == []


@on("sqlite")
def test_a_process_that_is_slow_to_ask_does_not_blame_the_store(site, monkeypatch):
    limiter = policies(site.connect()).limiter
    limiter.acquire()
    limiter.update(store_timeout="20ms")
    lost = record(limiter, StoreLost)

    monkeypatch.setattr(limiter.permit_store.client, "wake", lambda: None)

    assert (admitted(limiter, 1), lost) == (0, [])


@on("sqlite")
def test_a_first_call_on_a_loop_waits_for_a_live_store_to_be_set_up(site, monkeypatch):
    """Otherwise a fleet that starts together meets a healthy store with refusals."""
    store = site.connect()
    ensure, done_at = store.ensure, time.monotonic() + 0.8

    def migrate_slowly(schema, timeout):
        time.sleep(max(done_at - time.monotonic(), 0))
        ensure(schema, timeout=timeout)

    monkeypatch.setattr(store, "ensure", migrate_slowly)
    monkeypatch.setattr("seawall.policies.shared.monitor.BACKGROUND_TIMEOUT", 30 * SECOND)

    async def first_call():
        limiter = policies(store, store_timeout="700ms").limiter
        await limiter.acquire_async()

    asyncio.run(first_call())


@on("redis")
def test_a_first_call_does_not_wait_for_a_frozen_store_to_answer(site, monkeypatch):
    source = {"seawall": {"bulkhead": {"instances": {"db": {"shared": True}}}}}
    registry = seawall.Registry(source, store=site.connect())
    monkeypatch.setattr("seawall.policies.shared.monitor.BACKGROUND_TIMEOUT", 30 * SECOND)

    async def build_and_call():
        await Bulkhead("db", store=site.connect()).call_async(asyncio.sleep, 0)

    with registry, frozen(site):
        for call in (
            lambda: registry.protect("db").call(int),
            lambda: asyncio.run(build_and_call()),
        ):
            started = time.monotonic()
            with pytest.raises(seawall.BulkheadFull, match="did not answer"):
                call()
            assert time.monotonic() - started < 1.9


@on("sqlite")
def test_a_limiter_that_is_cut_off_during_its_first_call_takes_no_share(site, monkeypatch):
    """As the first of a starting fleet, it would take the whole limit for its share."""
    store = site.connect()
    limiter = policies(store).limiter

    def fail(*_):
        raise seawall.StoreUnavailable("gone")

    monkeypatch.setattr(store.shared, "apply_limiter_ops", fail)

    assert admitted(limiter, 5) == 0


@on("redis")
def test_shares_of_under_one_permit_add_up_to_the_limit(site):
    fleet = [policies(site.connect()) for _ in range(3)]
    for each in fleet:
        each.limiter.update(limit_for_period=2)
        each.limiter.for_key(id(each)).acquire()
    await_count([clients(each)[0] for each in fleet])

    with killed(site):
        assert sorted(admitted(each.limiter.for_key("new"), 3) for each in fleet) == [0, 1, 1]


@on("redis")
def test_members_that_are_slow_to_return_after_an_outage_are_still_counted(site):
    slow, mine = (policies(site.connect()).limiter for _ in "ab")
    for each in (slow, mine):
        each.for_key("first").acquire()
    await_count([slow.permit_store.client, mine.permit_store.client])
    slow.store.close()
    recovered = record(mine, StoreRecovered)
    with killed(site):
        assert admitted(mine.for_key("a"), 20) == 6
    eventually(lambda: recovered)
    with redis_py.Redis.from_url(site.url) as client:
        eventually(lambda: client.keys(f"*{site.namespace}*members:rate_limiter*"))

    with killed(site):
        assert admitted(mine.for_key("b"), 20) == 6


@on("sqlite")
def test_losing_sqlites_lock_to_busy_writers_is_no_outage(site):
    """A share on top of the others' count would pass the limit."""
    limiter = policies(site.connect()).limiter
    limiter.acquire()
    limiter.update(store_timeout="500ms")
    lost = record(limiter, StoreLost)

    with frozen(site), ThreadPoolExecutor(1) as pool:
        call = pool.submit(admitted, limiter, 1)
        while not wait([call], 0.01).done:
            os.utime(f"{limiter.store.path}-wal")  # As each commit of another process does.

        assert (call.result(), lost) == (0, [])


@on("redis")
def test_what_was_spent_or_held_before_an_outage_is_not_handed_out_again(site, mode):
    fleet = [policies(site.connect()) for _ in range(2)]
    busy, idle = fleet
    for each in fleet:
        each.limiter.acquire()
        each.bulkhead.call(int)
    for group in zip(*map(clients, fleet), strict=True):
        await_count(group)
    for each in fleet:
        each.limiter.for_key("spent").acquire(6)
        each.limiter.for_key("paused").pause("10m")
    busy.limiter.for_key("spent").metrics  # noqa: B018
    # The idle process takes no part in these, and hears of them in the background.
    busy.limiter.acquire(8)
    with ExitStack() as running:
        for _ in range(5):
            running.enter_context(busy.bulkhead.guard())
        eventually(lambda: idle.bulkhead.backend._others == 5)
        eventually(lambda: idle.limiter.permit_store._share._unkeyed[0] == 2)

        with killed(site):
            for each in fleet:
                for key in ("spent", "paused"):
                    with pytest.raises(seawall.RequestNotPermitted):
                        mode.method(each.limiter.for_key(key), "acquire")
                assert (admitted(each.limiter, 9), at_once(each.bulkhead)) == (1, 0)
            running.close()
            assert at_once(busy.bulkhead) in (2, 3)


@on("redis")
def test_a_member_that_the_others_have_not_counted_takes_no_share(site):
    first, late = policies(site.connect()), policies(site.connect())
    for each in (first, late):
        each.limiter.for_key(id(each)).acquire()
        each.bulkhead.call(int)
        first.limiter.store.close()

    with killed(site):
        assert [admitted(each.limiter.for_key("new"), 20) for each in (first, late)] == [12, 0]
        assert [at_once(each.bulkhead) for each in (first, late)] == [5, 0]


@on("redis")
@pytest.mark.parametrize("algorithm", list(seawall.Algorithm))
def test_a_request_for_more_than_the_share_is_rejected(site, algorithm):
    fleet = [policies(site.connect()) for _ in range(2)]
    for each in fleet:
        each.limiter.update(algorithm=algorithm)
        each.limiter.acquire()
    await_count([clients(each)[0] for each in fleet])

    with killed(site):
        assert [admitted(each.limiter.for_key("k").weighted(7), 1) for each in fleet] == [0, 0]
        assert [admitted(each.limiter.for_key("k").weighted(6), 2) for each in fleet] == [1, 1]


def test_what_was_spent_in_an_outage_is_charged_afterwards(site):
    limiter = policies(site.connect()).limiter
    limiter.acquire()
    events = record(limiter, StoreLost, StoreRecovered)

    with frozen(site):
        limiter.update(store_timeout="250ms")
        assert admitted(limiter, 1) == 1
        assert admitted(limiter.for_key("k"), 5) == 5
    eventually(lambda: types_of(events)[-1:] == ["STORE_RECOVERED"], timeout=60)

    other = policies(site.connect()).limiter.for_key("k")
    eventually(lambda: other.metrics.available_permissions == 7)


@on("sqlite")
def test_a_live_store_that_is_slow_to_set_up_is_not_taken_for_down(site, monkeypatch):
    store = site.connect()
    ensure, done_at = store.ensure, time.monotonic() + 1.2

    def migrate_slowly(schema, timeout):
        time.sleep(max(done_at - time.monotonic(), 0))
        ensure(schema, timeout=timeout)

    store.shared.answered_at = time.monotonic_ns()
    monkeypatch.setattr(store, "ensure", migrate_slowly)
    monkeypatch.setattr("seawall.policies.shared.monitor.BACKGROUND_TIMEOUT", SECOND)

    bulkhead = Bulkhead("db", store=store)

    assert not bulkhead.backend.client.is_down


@on("redis")
@pytest.mark.parametrize("algorithm", ["atomic", "semaphore", "sliding_window"])
def test_a_share_holds_wherever_the_stores_window_begins(site, clock, algorithm):
    limiter = policies(site.connect(), clock=clock).limiter
    limiter.update(algorithm=algorithm)
    limiter.for_key("first").acquire()

    with killed(site):
        assert admitted(limiter, 1) == 1
        clock.advance("59m")
        assert admitted(limiter, 20) == 11
        clock.advance("2m")
        assert admitted(limiter, 20) == 1
