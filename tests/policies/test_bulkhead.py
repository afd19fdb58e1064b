import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall.core import abandoned
from seawall.core.gate_hooks import as_steps
from seawall.core.waits import block, ready
from seawall.testing import ManualClock
from tests.support.calls import Script, record, settle, types_of


def make(clock, limit=1, wait=0):
    return seawall.Bulkhead("h", clock=clock, max_concurrent_calls=limit, max_wait_duration=wait)


def free(bulkhead):
    return bulkhead.metrics.available_concurrent_calls


def test_a_full_bulkhead_rejects_at_once(clock, mode):
    bulkhead = make(clock)
    received = record(bulkhead)

    with bulkhead.guard(), pytest.raises(seawall.BulkheadFull, match="'h' is full"):
        mode.call(bulkhead, int)

    assert types_of(received) == ["CALL_PERMITTED", "CALL_REJECTED", "CALL_FINISHED"]


@pytest.mark.parametrize("outcome", ["ok", OSError(), KeyboardInterrupt(), StopIteration()])
def test_the_permit_comes_back_however_the_call_ends(clock, mode, outcome):
    bulkhead = make(clock)

    for _ in range(3):
        with suppress(OSError, KeyboardInterrupt, StopIteration, RuntimeError):
            mode.call(bulkhead, Script(outcome))

    assert free(bulkhead) == 1


def test_a_limit_of_zero_rejects_everything(clock):
    with pytest.raises(seawall.BulkheadFull):
        make(clock, limit=0).call(int)


def test_threads_and_tasks_wait_in_one_queue(clock):
    bulkhead, served = make(clock, wait=10), []

    async def append(number):
        served.append(number)

    with ThreadPoolExecutor(6) as pool, bulkhead.guard():
        for number in range(6):
            if number % 2:
                pool.submit(bulkhead.call, served.append, number)
            else:
                pool.submit(asyncio.run, bulkhead.call_async(append, number))
            clock.wait_for_waiters(number + 1)
        assert bulkhead.metrics.waiting_calls == 6

    assert served == list(range(6))


def test_a_wait_ends_when_the_clock_reaches_its_limit(clock, mode):
    bulkhead = make(clock, wait=10)

    with ThreadPoolExecutor(1) as pool, bulkhead.guard():
        waiter = pool.submit(mode.call, bulkhead, int)
        clock.wait_for_waiters()
        clock.advance(9)
        assert clock.waiting == 1
        clock.advance(1)
        assert isinstance(waiter.exception(10), seawall.BulkheadFull)

    assert (free(bulkhead), bulkhead.metrics.waiting_calls) == (1, 0)


def test_a_wait_ends_before_the_deadline(clock):
    bulkhead = make(clock, wait=10)
    limiter = seawall.TimeLimiter("t", timeout_duration=2, inline=True, clock=clock)

    with ThreadPoolExecutor(1) as pool, bulkhead.guard():
        waiter = pool.submit(seawall.Pipeline(limiter, bulkhead).call, int)
        clock.wait_for_waiters()
        clock.advance(2)
        assert isinstance(waiter.exception(10), seawall.BulkheadFull)


def test_a_waiter_cancelled_as_its_permit_arrives_passes_it_on(clock):
    bulkhead = make(clock, wait=10)

    async def main():
        with bulkhead.guard():
            first, second = (
                asyncio.create_task(bulkhead.call_async(asyncio.sleep, 0, "ran")) for _ in range(2)
            )
            await settle()
        first.cancel()
        return await asyncio.wait_for(second, 5)

    assert asyncio.run(main()) == "ran"
    assert free(bulkhead) == 1


def test_a_waiter_whose_loop_has_closed_is_passed_over(clock):
    bulkhead, loop = make(clock, wait=10), asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)

    with bulkhead.guard():
        stranded = loop.create_task(bulkhead.call_async(asyncio.sleep, 0))
        loop.run_until_complete(settle())
        loop.close()

    assert free(bulkhead) == 1
    stranded.get_coro().close()
    assert free(bulkhead) == 1


def test_a_lower_limit_takes_hold_as_permits_return(clock):
    bulkhead = make(clock, limit=3)

    with ExitStack() as calls:
        calls.enter_context(bulkhead.guard())
        with bulkhead.guard():
            bulkhead.update(max_concurrent_calls=1)
        assert free(bulkhead) == 0
        with pytest.raises(seawall.BulkheadFull):
            bulkhead.call(int)

    assert free(bulkhead) == 1


EVERY_KIND = pytest.mark.parametrize(
    "build",
    [
        lambda: seawall.Bulkhead("h", max_concurrent_calls=1),
        lambda: seawall.Bulkhead("h", max_concurrent_calls=1).for_key("k"),
        lambda: seawall.AdaptiveBulkhead("h", max_limit=1),
    ],
    ids=["fixed", "keyed", "adaptive"],
)


@EVERY_KIND
@pytest.mark.parametrize("has_older_work", [False, True])
def test_a_call_keeps_its_permit_for_its_own_abandoned_work_only(build, has_older_work):
    bulkhead, older, own = build(), Future(), Future()
    bulkhead.call(int)
    if has_older_work:
        abandoned.abandon(older)

    bulkhead.call(abandoned.abandon, own)
    while_it_runs = free(bulkhead)
    own.set_result(None)
    afterwards = free(bulkhead)
    older.set_result(None)

    assert (while_it_runs, afterwards) == (0, 1)


@EVERY_KIND
def test_the_permit_comes_back_if_older_abandoned_work_ends_during_the_call(build):
    bulkhead = build()
    abandoned.abandon(older := Future())

    bulkhead.call(older.set_result, None)

    assert free(bulkhead) == 1


def test_a_guard_object_serves_one_block(clock):
    guard = make(clock, limit=2).guard()

    with guard, pytest.raises(RuntimeError, match="one block"), guard:
        pass


@given(st.lists(st.tuples(st.sampled_from("SSSFCTL"), st.integers(0, 4)), max_size=40))
def test_no_mix_of_finishing_cancelling_timing_out_and_resizing_loses_a_permit(steps):
    clock, running, tasks = ManualClock(), [], []
    bulkhead = make(clock, limit=2, wait=3)

    @bulkhead
    async def work():
        running.append(finish := asyncio.Event())
        try:
            await finish.wait()
        finally:
            running.remove(finish)

    async def main():
        for action, number in steps:
            before = set(running)
            if action == "S":
                tasks.append(asyncio.create_task(work()))
            elif action == "F" and running:
                running[number % len(running)].set()
            elif action == "C" and tasks:
                tasks[-1 - number % len(tasks)].cancel()
            elif action == "T":
                clock.advance(number)
            elif action == "L":
                bulkhead.update(max_concurrent_calls=number)
            await settle()
            limit = bulkhead.settings.max_concurrent_calls
            assert len(running) <= limit or set(running) <= before
            assert free(bulkhead) == max(limit - len(running), 0)
            assert not (free(bulkhead) and bulkhead.metrics.waiting_calls)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())

    assert free(bulkhead) == bulkhead.settings.max_concurrent_calls


def test_a_permit_that_is_used_again_emits_its_event_again(clock, mode):
    bulkhead = make(clock)
    mode.call(bulkhead, int)
    received = record(bulkhead)

    mode.call(bulkhead, int)
    mode.call(bulkhead, int)

    assert types_of(received) == ["CALL_PERMITTED", "CALL_FINISHED"] * 2


@pytest.mark.parametrize("key", [None, "k"])
def test_only_an_interrupted_caller_does_not_wait_to_release_a_shared_permit(tmp_path, key):
    def waits_after(error):
        ticket = block(as_steps(gate.admit((), {})))
        steps = gate.on_error(ticket, error) if error else gate.on_success(ticket, None)
        block(steps or ready(None))
        return steps is not None

    with seawall.connect(tmp_path / "store.db") as store:
        bulkhead = seawall.Bulkhead("h", store=store, store_timeout="30s")
        gate = bulkhead.for_key(key) if key else bulkhead
        waits = [waits_after(error) for error in (None, OSError(), KeyboardInterrupt())]
        abandoned.abandon(unrelated := Future())
        waits.append(waits_after(None))
        unrelated.cancel()

    assert waits == [True, True, False, True]
