import asyncio
import contextvars
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import seawall
from seawall.core.atomics import HAS_GIL
from seawall.core.threads.start import start_thread
from seawall.policies.thread_pool import policy as thread_pool
from tests.support.calls import Script, eventually, holds_after_fork, record, types_of


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def make(core=1, most=1, queue=1, **settings):
    return seawall.ThreadPoolBulkhead(
        "p", core_thread_pool_size=core, max_thread_pool_size=most, queue_capacity=queue, **settings
    )


def test_core_threads_then_the_queue_then_more_threads_then_rejection(gate):
    pool, shapes = make(core=2, most=3, queue=2), []

    for _ in range(5):
        pool.submit(gate.wait)
        shapes.append((pool.metrics.thread_pool_size, pool.metrics.queue_depth))
    with pytest.raises(seawall.BulkheadFull, match="'p' is full"):
        pool.submit(int)

    assert shapes == [(1, 0), (2, 0), (2, 1), (2, 2), (3, 2)]
    assert pool.metrics.available_concurrent_calls == 0
    gate.set()
    eventually(lambda: pool.metrics.thread_pool_size == 2)


def test_without_a_queue_a_thread_that_has_just_finished_takes_the_next_call():
    pool = make(queue=0)

    assert len({pool.call(threading.get_ident) for _ in range(500)} - {threading.get_ident()}) == 1


def test_a_call_sees_the_callers_context_and_raises_its_own_error():
    pool, user, error = make(), contextvars.ContextVar("user"), OSError()
    user.set("ann")

    assert pool(user.get)() == pool.submit(user.get).result(10) == "ann"
    with pytest.raises(OSError) as raised:
        pool.call(Script(error))
    assert raised.value is error


def test_a_coroutine_can_await_a_plain_function_on_the_pool():
    guard = seawall.Pipeline(seawall.Retry("r", wait_duration=0), make(), seawall.Bulkhead("h"))
    script = Script(OSError(), "ok")

    async def main():
        return await guard.call_async(script), await guard.call_async(threading.get_ident)

    result, thread = asyncio.run(main())

    assert result == "ok"
    assert thread != threading.get_ident()


def test_coroutine_functions_and_generators_are_rejected():
    pool = make()

    def numbers():
        yield 1

    for use in (pool, pool.submit, lambda fn: asyncio.run(pool.call_async(fn))):
        for fn in (asyncio.sleep, numbers):
            with pytest.raises(TypeError, match="plain functions"):
                use(fn)
    assert isinstance(pool.submit(lambda: asyncio.sleep(0)).exception(10), TypeError)


def test_a_cancelled_call_frees_its_slot_in_the_queue(gate):
    pool, script = make(), Script("ran")
    pool.submit(gate.wait)
    queued = pool.submit(script)

    assert queued.cancel()

    assert wait([queued], 10).done == {queued}
    last = pool.submit(int)
    gate.set()
    assert (last.result(10), script.calls) == (0, 0)


@pytest.mark.parametrize("how", ["pipeline", "stacked", "awaited"])
@pytest.mark.parametrize(("cancels", "runs"), [(True, 0), (False, 1)])
def test_a_time_limit_cancels_queued_work(clock, gate, how, cancels, runs):
    pool, script = make(), Script("ran")
    limiter = seawall.TimeLimiter("t", clock=clock, cancel_running_future=cancels)
    guard = seawall.Pipeline(limiter, pool)
    call = {
        "pipeline": guard(script),
        "stacked": limiter(pool(script)),
        "awaited": lambda: asyncio.run(guard.call_async(script)),
    }[how]
    pool.submit(gate.wait)

    with ThreadPoolExecutor(1) as callers:
        caller = callers.submit(call)
        eventually(lambda: pool.metrics.queue_depth and clock.waiting)
        clock.advance(1)
        assert isinstance(caller.exception(10), seawall.TimeLimitExceeded)

    gate.set()
    pool.close()
    assert (script.calls, limiter.metrics.timed_out_calls) == (runs, 1)


def test_close_finishes_accepted_work_and_rejects_more():
    with make(queue=5) as pool:
        heard = record(pool)
        futures = [pool.submit(str, number) for number in range(2)]

    assert [future.result(0) for future in futures] == ["0", "1"]
    assert pool.metrics.thread_pool_size == 0
    with pytest.raises(seawall.BulkheadFull, match="closed"):
        pool.submit(int)
    assert types_of(heard) == ["CALL_PERMITTED", "CALL_FINISHED"] * 2 + ["CALL_REJECTED"]


def test_close_gives_up_on_a_hung_call_and_cancels_the_queue(gate):
    pool = make()
    pool.submit(gate.wait)
    queued = pool.submit(int)

    pool.close(timeout=0)

    assert queued.cancelled()


def test_a_larger_pool_starts_queued_work_and_a_smaller_one_holds_its_limit(gate):
    pool = make(queue=5)
    pool.submit(gate.wait)
    queued = pool.submit(int)

    pool.update(core_thread_pool_size=2, max_thread_pool_size=2)
    assert queued.result(10) == 0

    pool.update(core_thread_pool_size=1, max_thread_pool_size=1)
    last = pool.submit(int)
    assert (pool.metrics.active_thread_count, pool.metrics.queue_depth) == (1, 1)
    gate.set()
    assert last.result(10) == 0


def test_either_size_alone_is_enough_but_they_must_agree():
    assert seawall.ThreadPoolBulkhead("p", max_thread_pool_size=1).settings.sizes == (1, 1)
    assert seawall.ThreadPoolBulkhead("p", core_thread_pool_size=999).settings.sizes == (999, 999)
    with pytest.raises(seawall.ConfigError, match="core_thread_pool_size is 3"):
        make(core=3, most=2)


def test_a_caller_whose_call_is_still_queued_at_close_is_rejected(gate):
    pool = make()
    pool.submit(gate.wait)

    with ThreadPoolExecutor(1) as callers:
        caller = callers.submit(pool.call, int)
        eventually(lambda: pool.metrics.queue_depth)
        pool.close(timeout=0)

    assert isinstance(caller.exception(), seawall.BulkheadFull)


def test_close_ends_idle_threads():
    pool = make()
    thread = pool.call(threading.current_thread)

    pool.close()

    assert not thread.is_alive()


def test_leaving_the_block_waits_for_accepted_calls_but_not_for_abandoned_ones(gate):
    started, go_on = threading.Event(), threading.Event()
    with seawall.ThreadPoolBulkhead("p", core_thread_pool_size=2) as pool:
        limiter = seawall.TimeLimiter("t", timeout_duration="20ms", cancel_running_future=False)
        with pytest.raises(seawall.TimeLimitExceeded):
            seawall.Pipeline(limiter, pool).call(lambda: (started.set(), gate.wait()))
        futures = [pool.submit(go_on.wait) for _ in range(5)]
        threading.Timer(0.1, go_on.set).start()

    assert [future.result(0) for future in futures] == [True] * 5


def test_a_call_may_close_its_own_pool():
    pool = make()

    assert pool.submit(pool.close).result(10) is None


def test_cancelling_the_queue_is_logged(gate, caplog):
    pool = make()
    pool.submit(gate.wait)
    pool.submit(int)

    pool.close(timeout=0)

    assert "cancelled 1 queued calls" in caplog.text


AT_EXIT = """
import multiprocessing, os, time, seawall

def submit_and_leave():
    pool, second = (seawall.ThreadPoolBulkhead(name, core_thread_pool_size=2) for name in "ab")
    second.call(int)
    limiter = seawall.TimeLimiter("t", timeout_duration="20ms")
    seawall.Pipeline(limiter, pool, fallback=lambda *_: None).call(time.sleep, 600)
    write = lambda: (time.sleep(0.01), os.write(1, b"x"))
    for _ in range(5):
        pool.submit(lambda: (write(), second.submit(write)))

child = multiprocessing.get_context("fork").Process(target=submit_and_leave)
child.start()
child.join()
submit_and_leave()
"""


def test_a_process_runs_accepted_calls_before_it_exits():
    assert subprocess.check_output([sys.executable, "-c", AT_EXIT], timeout=60) == b"x" * 20


def test_a_forked_child_has_none_of_its_parents_threads_or_queued_calls(gate):
    pool = make()
    pool.submit(gate.wait)
    pool.submit(int)

    def sizes():
        return pool.metrics.thread_pool_size, pool.metrics.queue_depth

    assert sizes() == (1, 1)
    assert holds_after_fork(lambda: sizes() == (0, 0))


def test_a_thread_that_cannot_start_costs_the_pool_no_room(monkeypatch):
    with make(queue=0) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(thread_pool, "start_thread", Script(RuntimeError("no more threads")))
            with pytest.raises(RuntimeError, match="no more threads"):
                pool.call(int)

        assert pool.call(int) == 0


def test_an_unused_pool_ends_its_core_threads_and_starts_them_again(monkeypatch):
    monkeypatch.setattr(thread_pool, "_CORE_KEEP_ALIVE", 0)
    with make(keep_alive_duration=0) as pool:
        thread = pool.call(threading.current_thread)
        thread.join(10)

        assert (thread.is_alive(), pool.metrics.thread_pool_size) == (False, 0)
        assert pool.call(int) == 0


def test_queued_calls_run_in_their_order_of_arrival(gate, caplog):
    order = []
    with make(queue=3) as pool:
        pool.submit(gate.wait)
        for number in range(3):
            pool.submit(order.append, number)
        gate.set()

    assert (order, caplog.messages) == ([0, 1, 2], [])


def test_a_smaller_queue_keeps_its_calls_and_takes_no_more(gate):
    pool = make(queue=2)
    pool.submit(gate.wait)
    queued = [pool.submit(int) for _ in range(2)]

    pool.update(queue_capacity=1)

    assert (pool.metrics.queue_depth, pool.metrics.remaining_queue_capacity) == (2, 0)
    with pytest.raises(seawall.BulkheadFull):
        pool.submit(int)
    gate.set()
    assert [each.result(10) for each in queued] == [0, 0]


def test_a_bad_timeout_does_not_close_the_pool():
    with make() as pool:
        with pytest.raises(seawall.ConfigError, match="timeout"):
            pool.close(timeout=-1)

        assert pool.call(int) == 0


def test_close_waits_for_queued_calls_within_its_timeout(gate):
    pool = make()
    pool.submit(gate.wait)
    queued = pool.submit(int)
    threading.Timer(0.02, gate.set).start()

    pool.close(timeout=60)

    assert queued.result(0) == 0


def test_close_logs_nothing_if_it_cancels_nothing(gate, caplog):
    pool = make()
    pool.submit(gate.wait)

    pool.close(timeout=0)

    assert caplog.messages == []


def test_a_thread_whose_first_call_was_cancelled_takes_the_next(gate, monkeypatch):
    def start_late(name, target, *args):
        return start_thread(name, lambda: (gate.wait(), target(*args)))

    monkeypatch.setattr(thread_pool, "start_thread", start_late)
    with make() as pool:
        first, second = pool.submit(int), pool.submit(int)
        assert first.cancel()
        gate.set()

        assert second.result(10) == 0


def test_a_thread_beyond_a_new_maximum_ends_and_takes_no_queued_call(gate):
    pool, go_on = make(core=2, most=2), threading.Event()
    pool.submit(gate.wait)
    second, queued = pool.submit(go_on.wait), pool.submit(gate.wait)

    pool.update(core_thread_pool_size=1, max_thread_pool_size=1)
    go_on.set()

    assert (second.result(10), pool.metrics.thread_pool_size, queued.running()) == (True, 1, False)


def test_a_new_thread_takes_the_call_that_has_waited_longest(gate):
    pool = make(queue=2)
    _, first, second = (pool.submit(gate.wait) for _ in range(3))

    pool.update(core_thread_pool_size=2, max_thread_pool_size=2)

    assert (eventually(first.running), second.running()) == (True, False)


def test_of_two_idle_threads_the_core_one_stays():
    with make(most=2, queue=0, keep_alive_duration="10ms") as pool:
        together = threading.Barrier(2, timeout=10)
        calls = [pool.submit(lambda: (together.wait(), threading.current_thread())) for _ in "ab"]
        threads = [call.result(10)[1] for call in calls]
        for thread in threads:
            thread.join(0.05)

        eventually(lambda: sum(thread.is_alive() for thread in threads) == 1)
        assert pool.call(threading.current_thread) in threads


@pytest.mark.skipif(not HAS_GIL, reason="without a GIL, the thread that made it frees it later")
@pytest.mark.parametrize("fails", [False, True])
def test_an_idle_pool_keeps_no_outcome(fails):
    class Outcome(Exception):
        pass

    def work():
        if fails:
            raise Outcome
        return Outcome()

    gc.disable()
    try:
        with make() as pool:
            future = pool.submit(work)
            outcome = weakref.ref(future.exception(10) or future.result())
            del future

            eventually(lambda: outcome() is None, timeout=5)
    finally:
        gc.enable()
