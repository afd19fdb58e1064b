"""A circuit breaker with a store. Each `site.connect()` stands for another process."""

import asyncio
import os
import threading
from contextlib import ExitStack, suppress

import pytest

from seawall import CallNotPermitted, CircuitBreaker
from seawall.events import CircuitBreakerStateTransition, StoreLost
from seawall.policies.breaker.state import State
from seawall.policies.shared.breaker_state import LocalUpdate, SharedBreakerState, merge
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import Script, eventually, record
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.stores import on

SETTINGS = {
    "sliding_window_size": 2,
    "permitted_number_of_calls_in_half_open_state": 2,
    "wait_duration_in_open_state": "1h",
    **LONG_STORE_TIMEOUT,
}


@pytest.fixture
def breaker(site):
    return lambda **settings: CircuitBreaker("db", store=site.connect(), **SETTINGS | settings)


def fail(breaker, times=1, mode=None):
    for _ in range(times):
        with pytest.raises(OSError):
            mode.call(breaker, Script(OSError())) if mode else breaker.call(Script(OSError()))


def wait_left(breaker):
    with pytest.raises(CallNotPermitted) as rejection:
        breaker.call(int)
    return rejection.value.retry_after


def half_open(breaker):
    breaker.transition_to("OPEN")
    breaker.transition_to("HALF_OPEN")
    return breaker


def test_processes_that_fail_together_protect_the_others(breaker, mode):
    a, also, b = breaker(), breaker(), breaker()
    events = record(b, CircuitBreakerStateTransition)

    fail(a, 1, mode)
    fail(also, 1, mode)

    eventually(lambda: events)
    assert [(each.from_state, each.to_state) for each in events] == [("CLOSED", "OPEN")]
    assert admitted(b, 1) == 0


def test_learning_of_an_opening_does_not_move_its_end(breaker):
    """In pybreaker, each worker starts the wait again."""
    a, late = breaker(), breaker(wait_duration_in_open_state="2h")
    a.transition_to("OPEN")
    with suppress(CallNotPermitted):
        fail(late, 2)
    left = wait_left(a)

    assert 3500 < wait_left(late) <= left + 5
    assert 3500 < wait_left(breaker(wait_duration_in_open_state="2h")) <= left + 5


def test_a_process_reads_the_fleets_state_before_it_opens_alone(breaker):
    a, late = breaker(), breaker(wait_duration_in_open_state="2h")
    backend, caller = late.backend, threading.current_thread()

    def let_the_background_thread_go_first(_):
        if threading.current_thread() is caller:
            backend.client.wake()
            eventually(lambda: backend._is_isolated or backend._epoch)

    late.subscribe(let_the_background_thread_go_first, CircuitBreakerStateTransition)
    a.transition_to("OPEN")
    with suppress(CallNotPermitted):
        fail(late, 2)

    assert wait_left(late) <= 3600


def test_a_breaker_built_on_a_loop_asks_before_its_first_call(breaker):
    fail(breaker(), 2)

    async def first_call():
        await breaker().call_async(asyncio.sleep, 0)

    with pytest.raises(CallNotPermitted):
        asyncio.run(first_call())


def test_the_wait_leads_to_a_half_open_phase_that_closes_everyone(breaker, mode):
    a, b = (breaker(wait_duration_in_open_state="1ms") for _ in "ab")
    a.transition_to("OPEN")
    eventually(lambda: b.state == "OPEN")

    eventually(lambda: admitted(a, 1))
    assert a.state == "HALF_OPEN"
    mode.call(b, int)

    assert b.state == "CLOSED"
    eventually(lambda: a.state == "CLOSED")


def test_a_failed_half_open_phase_opens_everyone_for_longer(breaker):
    growing = {"enable_exponential_backoff": True, "exponential_backoff_multiplier": 2}
    a = half_open(breaker(**growing))
    b = breaker(**growing)

    fail(a)
    b.call(int)

    assert wait_left(b) == pytest.approx(7200, abs=60)
    eventually(lambda: a.state == "OPEN")


def test_an_ignored_probe_goes_back_to_the_fleet(breaker):
    a = half_open(breaker(ignore_exceptions=OSError))

    fail(a, 3)

    with ExitStack() as probes:
        b = breaker()
        for _ in range(2):
            probes.enter_context(b.guard())
        assert admitted(a, 1) == 0


@on("sqlite")
def test_a_cancelled_probe_goes_back_to_the_fleet(breaker):
    a = half_open(breaker(permitted_number_of_calls_in_half_open_state=1))
    b = breaker(permitted_number_of_calls_in_half_open_state=1)

    async def cancel():
        started = asyncio.Event()

        async def hang():
            started.set()
            await asyncio.sleep(100)

        task = asyncio.create_task(a.call_async(hang))
        await started.wait()
        assert admitted(b, 1) == 0
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())

    eventually(lambda: admitted(b, 1), timeout=8)


@on("sqlite")
def test_a_change_by_hand_moves_the_fleet(breaker):
    a, b = breaker(), breaker()

    a.transition_to("FORCED_OPEN")
    eventually(lambda: b.state == "FORCED_OPEN")
    b.reset()

    assert breaker().state == "CLOSED"
    eventually(lambda: a.state == "CLOSED")


@on("sqlite")
def test_a_configured_state_binds_only_its_own_process(breaker):
    watching = breaker(initial_state="METRICS_ONLY")
    ordinary = breaker()
    assert ordinary.state == "CLOSED"

    fail(ordinary, 2)

    assert breaker(initial_state="DISABLED").state == "DISABLED"
    assert (admitted(watching, 1), watching.state) == (1, "METRICS_ONLY")


def test_a_half_open_phase_that_runs_out_of_time_ends_for_everyone(tmp_path, clock):
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        limited = SETTINGS | {"max_wait_duration_in_half_open_state": "1h"}
        a = half_open(CircuitBreaker("db", store=store, **limited))

        clock.advance("1h")

        assert a.state == "OPEN"
        eventually(lambda: CircuitBreaker("db", store=store, **SETTINGS).state == "OPEN")


@on("sqlite")
def test_the_wait_keeps_the_stores_time_and_a_call_the_policys(breaker, clock):
    a = breaker(clock=clock, slow_call_duration_threshold="1m")
    for _ in range(2):
        a.call(clock.advance, "2m")

    clock.advance("2h")

    assert wait_left(a) == pytest.approx(3600, abs=60)
    assert breaker().state == "OPEN"
    a.reset()
    a.update(wait_duration_in_open_state="20ms")
    fail(a, 2)
    eventually(lambda: admitted(a, 1))


@on("sqlite")
def test_a_slow_listener_is_not_taken_for_an_outage(breaker):
    a = half_open(breaker())
    b = breaker()
    a.call(int)
    lost, finish = record(b, StoreLost), threading.Event()

    def page_someone(_):
        finish.wait(30)

    b.subscribe(page_someone, CircuitBreakerStateTransition)
    with b.guard():
        b.update(store_timeout="500ms")
    finish.set()

    assert (b.state, lost) == ("CLOSED", [])


@on("sqlite")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_trips_as_soon_as_it_is_forked_warns_the_others(breaker):
    # One process that fails alone opens nothing, so a peer's failure must be in the fleet's window.
    # In a window of two calls, it would stay for only half a second.
    window = {"sliding_window_type": "TIME_BASED", "sliding_window_size": 60}
    a = breaker(**window, minimum_number_of_calls=2)
    a.reset()
    fail(peer := breaker(**window, minimum_number_of_calls=2))
    peer.backend.client.flush(2**62)

    if (child := os.fork()) == 0:
        try:
            fail(a, 2)
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    eventually(lambda: a.state == "OPEN")


def test_a_probe_of_an_earlier_half_open_phase_does_not_count_in_a_later_one():
    local = CircuitBreaker("db", **SETTINGS)
    success = [(False, False)]
    half_open = SharedBreakerState("later", State.HALF_OPEN, None, 1, success, {})

    def state_after_a_success_in(epoch):
        update = LocalUpdate("me", epoch, local.backend.machine.phase, 0, outcomes=success)
        return merge(update, half_open, 0, local.settings, local.clock.random).shared.state

    assert state_after_a_success_in("earlier") == "HALF_OPEN"
    assert state_after_a_success_in("later") == "CLOSED"
