"""A bulkhead with a store. Each `site.connect()` stands for another process."""

import asyncio
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import seawall
from seawall import Bulkhead, BulkheadFull
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import Script, eventually, record, types_of
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.stores import on


@pytest.fixture
def bulkhead(site):
    def build(limit=1, **settings):
        store = site.connect()
        return Bulkhead(
            "db", store=store, max_concurrent_calls=limit, **LONG_STORE_TIMEOUT | settings
        )

    return build


def test_a_permit_in_use_is_missing_everywhere_until_the_call_returns(bulkhead, mode):
    a, b = bulkhead(), bulkhead()
    events = record(a)

    assert mode.call(a, lambda: (admitted(b, 1), b.metrics.available_concurrent_calls)) == (0, 0)
    with b.guard(), pytest.raises(BulkheadFull, match="in all processes"):
        mode.call(a, int)
    with pytest.raises(OSError):
        mode.call(b, Script(OSError()))

    assert a.metrics.available_concurrent_calls == 1
    assert types_of(events) == ["CALL_PERMITTED", "CALL_FINISHED", "CALL_REJECTED"]


def test_a_live_holder_renews_its_lease(tmp_path, clock):
    store = SqliteStore(str(tmp_path / "store.db"), clock=clock)
    a, b = (
        Bulkhead("db", store=store, max_concurrent_calls=1, lease=1, **LONG_STORE_TIMEOUT)
        for _ in "ab"
    )

    with store, a.guard():
        clock.advance("1h")

        eventually(lambda: b.metrics.available_concurrent_calls == 0)


def test_a_busy_process_does_not_starve_another(bulkhead):
    busy, other = (bulkhead(max_wait_duration="20s") for _ in "ab")
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            busy.call(time.sleep, 0.002)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(keep_busy)
        try:
            eventually(lambda: busy.metrics.waiting_calls)
            assert admitted(other, 3) == 3
        finally:
            done.set()


@on("sqlite")
def test_a_wait_ends_in_time(bulkhead, mode):
    with bulkhead().guard(), pytest.raises(BulkheadFull):
        mode.call(bulkhead(max_wait_duration="20ms"), int)


def test_cancelled_tasks_leak_no_permit(bulkhead):
    a, b = bulkhead(3, max_wait_duration="30s"), bulkhead(3)

    async def churn():
        chance = random.Random(0)
        tasks = [asyncio.create_task(a.call_async(asyncio.sleep, 0.001)) for _ in range(60)]
        for task in tasks:
            await asyncio.sleep(chance.random() / 1000)
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(churn())

    eventually(lambda: b.metrics.available_concurrent_calls == 3, timeout=8)


@on("sqlite")
def test_an_abandoned_call_keeps_its_permit_until_it_ends(bulkhead):
    a, b, finish = bulkhead(), bulkhead(), threading.Event()

    with pytest.raises(seawall.TimeLimitExceeded):
        seawall.Pipeline(a, seawall.TimeLimiter("t", timeout_duration="50ms")).call(finish.wait)

    assert admitted(b, 1) == 0
    finish.set()
    eventually(lambda: admitted(b, 1), timeout=8)


@on("sqlite")
@pytest.mark.parametrize("hidden_by", [None, KeyError, KeyboardInterrupt])
def test_it_keeps_the_permit_whatever_hides_the_timeout(bulkhead, hidden_by):
    a, b, finish = bulkhead(), bulkhead(), threading.Event()

    def hide():
        with suppress(seawall.TimeLimitExceeded):
            seawall.TimeLimiter("t", timeout_duration="50ms").call(finish.wait, 30)
        if hidden_by is not None:
            raise hidden_by

    with suppress(KeyError, KeyboardInterrupt):
        a.call(hide)

    assert admitted(a, 1) == admitted(b, 1) == 0
    finish.set()
    eventually(lambda: admitted(b, 1), timeout=8)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_has_nor_returns_its_parents_permit(bulkhead):
    shared = bulkhead()
    with shared.guard() as block:
        if (child := os.fork()) == 0:
            try:
                block.__exit__(None, None, None)
                os._exit(admitted(shared, 1))
            finally:
                os._exit(99)

        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_a_permit_that_expired_on_its_way_is_not_used(tmp_path, clock, monkeypatch):
    """The process was paused between the store's answer and reading it."""
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store, ExitStack() as calls:
        settings = {"store": store, "max_concurrent_calls": 1, "lease": 1, **LONG_STORE_TIMEOUT}
        paused, other = Bulkhead("db", **settings), Bulkhead("db", **settings)
        hold = store.shared.lease_permits

        def hold_and_pause(claim, timeout):
            monkeypatch.undo()
            grant = hold(claim, timeout)
            time.sleep(0.51)
            clock.advance("2s")
            calls.enter_context(other.guard())
            return grant

        monkeypatch.setattr(store.shared, "lease_permits", hold_and_pause)

        assert admitted(paused, 1) == 0
