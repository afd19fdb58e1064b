"""A rate limiter with a store. Each `site.connect()` stands for another process."""

import asyncio
import enum
import ipaddress
import os
import threading
import uuid

import pytest

import seawall
from seawall import Algorithm, RateLimiter, RequestNotPermitted
from seawall.policies.shared.keys import digest
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import eventually
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.stores import on

EVERY_ALGORITHM = pytest.mark.parametrize("algorithm", list(Algorithm))


def limiter(store, limit=5, name="api", **settings):
    defaults = {"limit_refresh_period": "1h", "timeout_duration": 0, **LONG_STORE_TIMEOUT}
    return RateLimiter(name, store=store, limit_for_period=limit, **defaults | settings)


@pytest.fixture
def pair(site):
    return lambda *args, **settings: [limiter(site.connect(), *args, **settings) for _ in "ab"]


@EVERY_ALGORITHM
def test_two_limiters_have_one_limit(pair, mode, algorithm):
    a, b = pair(algorithm=algorithm)
    mode.method(a, "acquire", 3)
    mode.call(b, int)
    mode.block(a.guard(), int)

    with pytest.raises(RequestNotPermitted) as rejection:
        mode.method(b, "acquire")

    assert 600 < rejection.value.retry_after <= 3600
    assert a.metrics.available_permissions == 0


def test_a_burst_of_tasks_is_counted_exactly(store):
    quota = limiter(store, 700)

    async def burst():
        calls = [quota.for_key(n % 2).acquire_async() for n in range(2000)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert asyncio.run(burst()).count(None) == 1400


@EVERY_ALGORITHM
def test_permits_come_back_by_the_stores_clock(tmp_path, clock, algorithm):
    with SqliteStore(str(tmp_path / "s.db"), clock=clock) as store:
        quota = limiter(store, algorithm=algorithm)
        assert admitted(quota, 9) == 5

        clock.advance("1h")

        assert admitted(quota, 9) == 5


def test_a_caller_sleeps_until_its_permit_is_due(pair, clock, mode):
    a, b = pair(1, timeout_duration="150m", clock=clock)
    a.acquire()

    mode.method(b, "acquire")

    assert clock.sleeps == [pytest.approx(3600, abs=60)]
    assert mode.method(a, "reserve") == pytest.approx(7200, abs=60)


def test_names_namespaces_and_keys_keep_apart(site, store):
    quota = limiter(store)
    with seawall.connect(site.url, namespace=f"{site.namespace}x") as elsewhere:
        others = [limiter(elsewhere), limiter(store, name="other"), quota.for_key("")]

        assert [admitted(each, 9) for each in (quota, *others, quota.for_key(1))] == [5] * 5
    assert admitted(limiter(site.connect()).for_key(1), 1) == 0


def test_a_new_key_is_rejected_while_max_keys_are_in_use(pair):
    a, b = pair(max_keys=3)

    assert [admitted(each.for_key(n), 1) for n, each in enumerate([a, b, a, b])] == [1, 1, 1, 0]
    assert (admitted(b.for_key(0), 1), admitted(b, 1), a.metrics.keys) == (1, 1, 3)


def test_idle_keys_make_room(store):
    quota = limiter(store, max_keys=1, limit_refresh_period="50ms")
    quota.for_key("first").acquire()

    eventually(lambda: admitted(quota.for_key("second"), 1))


def test_a_key_has_the_same_digest_in_every_release():
    class Tier(enum.StrEnum):
        GOLD = "gold"

    keys = ["1", b"1", 1, (1,), ((1,),), ("a", "b"), ("a,b",), None, "\ud800", uuid.UUID(int=1)]

    assert len({digest(key) for key in [*keys, ipaddress.ip_address("::1")]}) == len(keys) + 1
    assert digest(Tier.GOLD) == digest("gold") == "7b393fb9278eceef11b476257108e8e7"
    assert digest(enum.Enum("Plan", {"GOLD": "gold"}).GOLD) == digest("gold")


@on("sqlite")
def test_a_key_that_other_processes_cannot_identify_is_rejected(store):
    with pytest.raises(seawall.ConfigError, match="means nothing to other processes"):
        limiter(store).for_key(object()).acquire()


def test_drain_and_pause_reach_the_others(pair, mode):
    a, b = pair()

    mode.method(a.for_key("drained"), "drain")
    mode.method(a, "pause", "10m")

    assert admitted(b.for_key("drained"), 1) == 0
    assert b.metrics.seconds_to_wait == pytest.approx(600, abs=60)


@pytest.mark.parametrize("used", [1, 9])
def test_the_actual_cost_is_settled_in_the_store(pair, mode, used):
    a, b = pair(10)

    mode.call(a.weighted(4, actual=lambda result: result), lambda: used)

    assert b.metrics.available_permissions == 10 - used


def test_a_call_that_one_limiter_rejects_costs_the_other_nothing(store, mode):
    wide, narrow = limiter(store, 5, "wide"), limiter(store, 1, "narrow")
    narrow.acquire()

    with pytest.raises(RequestNotPermitted):
        mode.call(seawall.Pipeline(wide, narrow), int)

    assert wide.metrics.available_permissions == 5


@pytest.mark.parametrize("asleep", [False, True])
def test_a_cancelled_task_gives_its_permit_back(pair, asleep):
    a, b = pair(1, timeout_duration="2h")
    a.acquire()

    async def cancel():
        task = asyncio.create_task(a.acquire_async())
        await asyncio.sleep(0)
        # Blocking here keeps the task from seeing the store's answer.
        eventually(lambda: b.metrics.available_permissions == -1)
        while asleep and not a.acquirer.waiting:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())

    eventually(lambda: b.metrics.available_permissions == 0)


def test_another_algorithm_or_limit_keeps_what_was_spent(pair):
    a, b = pair()
    a.acquire(4)

    b.update(algorithm="sliding_window")

    assert admitted(b, 5) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_shares_the_limit(store):
    quota = limiter(store)
    quota.acquire()

    if (child := os.fork()) == 0:
        try:
            os._exit(admitted(quota, 2))
        finally:
            os._exit(99)

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert admitted(quota, 9) == 2


@on("sqlite")
@pytest.mark.parametrize("kind", [RateLimiter, seawall.CircuitBreaker, seawall.Bulkhead])
def test_a_store_is_never_silently_ignored(store, kind):
    required = {"limit_refresh_period": 1} if kind is RateLimiter else {}
    shared = kind("a", store=store, **required)

    assert (type(shared), shared.store) == (kind, store)
    assert kind("a", **required).store is None
    with pytest.raises(seawall.ConfigError, match=r"must come from seawall\.connect") as error:
        kind("a", store="redis://:hunter2@localhost", **required)
    assert "hunter2" not in str(error.value)


@on("sqlite")
def test_a_permit_that_arrives_after_its_task_was_cancelled_goes_back(store, monkeypatch):
    quota, apply_ops = limiter(store), store.shared.apply_limiter_ops
    reserved, cancelled = threading.Event(), threading.Event()

    def answer_late(*arguments):
        results = apply_ops(*arguments)
        reserved.set()
        cancelled.wait(30)
        return results

    async def cancel():
        task = asyncio.create_task(quota.acquire_async())
        await asyncio.to_thread(reserved.wait, 30)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(store.shared, "apply_limiter_ops", answer_late)
    asyncio.run(cancel())
    cancelled.set()

    eventually(lambda: quota.metrics.available_permissions == 5)
