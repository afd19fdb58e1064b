"""`store.close()` while shared policies and registries are still alive."""

import os
import threading

import pytest

import seawall
from seawall.policies.overrides import set_override
from tests.support.calls import eventually
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.servers import free_port
from tests.support.stores import on


def test_closing_ends_every_thread_and_a_call_starts_them_again(site):
    other = seawall.CircuitBreaker("db", store=site.connect(), **LONG_STORE_TIMEOUT)
    other.store.close()
    before, store = set(threading.enumerate()), site.connect()
    shared = {"store": store, **LONG_STORE_TIMEOUT}
    breaker = seawall.CircuitBreaker("db", **shared)
    stack = seawall.Pipeline(
        breaker,
        seawall.RateLimiter("db", limit_refresh_period="1h", **shared),
        seawall.Bulkhead("db", **shared),
    )
    with seawall.Registry(store=store) as registry:
        registry.add(breaker)
        stack.call(int)

        store.close()

        eventually(lambda: set(threading.enumerate()) <= before)
        other.transition_to("OPEN")
        assert admitted(stack, 1) == 0
        other.reset()
        eventually(lambda: breaker.state == "CLOSED")
        set_override(other.store, "db")
        eventually(lambda: breaker.state == "FORCED_OPEN")


@on("sqlite")
def test_a_call_that_still_runs_keeps_its_permit(site):
    mine, other = (
        seawall.Bulkhead("db", store=site.connect(), max_concurrent_calls=1, **LONG_STORE_TIMEOUT)
        for _ in "ab"
    )
    with mine.guard():
        mine.store.close()

        assert admitted(other, 1) == 0
    assert admitted(other, 1) == 1


@on("sqlite")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_that_is_forked_afterwards_follows_overrides(site, store):
    with seawall.Registry(store=store) as registry:
        breaker = registry.add(seawall.CircuitBreaker("db"))
        store.close()
        set_override(site.connect(), "db")

        if (child := os.fork()) == 0:
            try:
                eventually(lambda: breaker.state == "FORCED_OPEN")
                os._exit(0)
            finally:
                os._exit(1)

        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_closing_a_registry_ends_its_threads_while_the_store_is_down(monkeypatch):
    monkeypatch.setattr("seawall.core.threads.background_loop._IDLE_TIMEOUT", 0)
    before = set(threading.enumerate())
    with seawall.connect(f"redis://127.0.0.1:{free_port()}") as store:
        registry = seawall.Registry(store=store)

        registry.close()

        eventually(lambda: set(threading.enumerate()) <= before)
