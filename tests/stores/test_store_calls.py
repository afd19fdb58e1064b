"""A store's operation that runs on another thread, for a caller who may give up."""

import asyncio
import weakref
from contextlib import closing
from functools import partial

import pytest

from seawall.core.durations import SECOND
from seawall.core.waits import Signal
from seawall.stores import calls
from seawall.stores.calls import StoreCall
from tests.support.calls import settle


class Threads:
    """A pool that runs its work at once, or else when the test says so."""

    succeeded_at = 0

    def __init__(self, at_once=False):
        self.work, self.at_once = [], at_once

    def submit(self, work):
        work() if self.at_once else self.work.append(work)


def test_an_operation_does_not_start_after_its_caller_has_timed_out():
    threads, ran = Threads(), []
    with pytest.raises(TimeoutError, match="1000"):
        asyncio.run(StoreCall(threads, lambda: ran.append(1), 1000, TimeoutError, None).wait())
    threads.work.pop()()

    assert (ran, threads.work) == ([], [])


def test_a_thread_stops_waiting_when_it_is_told_to(monkeypatch):
    monkeypatch.setattr(calls, "SECOND", 1000)
    stop = Signal()
    stop.set()

    with pytest.raises(TimeoutError):
        StoreCall(Threads(), None, None, TimeoutError, None, stop).block()
    assert StoreCall(Threads(True), lambda: 7, None, TimeoutError, None, Signal()).block() == 7


@pytest.mark.parametrize("fails", [False, True])
def test_a_result_that_comes_as_its_caller_is_cancelled_is_undone(caplog, fails):
    threads, undone = Threads(), []

    def undo(result):
        undone.append(result)
        raise OSError("a secret")

    async def main():
        call = StoreCall(threads, lambda: 7 // (not fails), None, TimeoutError, undo)
        task = asyncio.create_task(call.wait())
        await asyncio.sleep(0)
        task.cancel()
        threads.work.pop()()
        await asyncio.wait([task])

    asyncio.run(main())
    threads.work.pop()()

    assert undone == ([] if fails else [7])
    assert caplog.messages == ["could not undo an abandoned store call: OSError"] * (not fails)


@pytest.fixture
def still(clock, monkeypatch):
    clock.advance("1h")
    monkeypatch.setattr(calls, "SYSTEM_CLOCK", clock)
    return clock


@pytest.mark.parametrize(
    ("timeout", "stop_at", "checks", "reported"),
    [
        (2.5, "never given", [2.5], 2.5),
        (2.5, None, [1, 1, 0.5], 2.5),
        (None, 1.5, [1, 1], 2),
        (9, 1.5, [1, 1], 2),
    ],
)
def test_a_caller_looks_at_its_signal_once_a_second_until_its_timeout(
    still, timeout, stop_at, checks, reported
):
    stop = None if stop_at == "never given" else Signal()
    call = StoreCall(Threads(), None, timeout and round(timeout * SECOND), TimeoutError, None, stop)

    async def main():
        task = asyncio.create_task(call.wait())
        for index, step in enumerate(checks):
            await settle()
            still.advance(step - 0.25)
            if stop and stop_at and index == 1:
                stop.set()
            await settle()
            assert not task.done()
            still.advance(0.25)
        await settle()
        return task.exception()

    assert asyncio.run(main()).args == (reported * SECOND,)


def test_an_operation_learns_how_long_it_was_queued_while_none_succeeded(still):
    threads, waited = Threads(), []

    def operation(succeeds):
        waited.append(calls.this_thread.waited / SECOND)
        still.advance(2)
        return 1 / succeeds

    async def main():
        queued = [
            StoreCall(threads, partial(operation, each), None, None, None).wait()
            for each in (False, True, False, False)
        ]
        outcomes = asyncio.gather(*queued, return_exceptions=True)
        await settle()
        for work in threads.work:
            work()
        await outcomes

    asyncio.run(main())

    assert waited == [0, 2, 0, 2]
    assert calls.this_thread.waited == 0


@pytest.mark.parametrize("can_undo", [False, True])
def test_a_result_that_comes_after_its_caller_has_gone_is_undone_once(caplog, can_undo):
    threads, undone, loop = Threads(), [], asyncio.new_event_loop()

    def slow():
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
        return 7

    with closing(loop):
        call = StoreCall(threads, slow, None, None, undone.append if can_undo else None)
        task = loop.create_task(call.wait())
        loop.run_until_complete(settle())
        while threads.work:
            threads.work.pop()()

    assert (undone, caplog.messages) == ([7] * can_undo, [])


def test_an_error_is_freed_without_the_cycle_collector():
    class Failure(Exception):
        pass

    def fail():
        raise Failure

    call = StoreCall(Threads(at_once=True), fail, None, None, None, Signal())
    try:
        call.block()
    except Failure as error:
        reference = weakref.ref(error)

    assert reference() is None


def test_a_result_for_a_loop_that_has_closed_is_undone_once():
    threads, undone, loop = Threads(), [], asyncio.new_event_loop()
    waiting = StoreCall(threads, lambda: 7, None, None, undone.append).wait()

    async def start():
        waiting.send(None)

    with closing(loop):
        loop.run_until_complete(start())
    threads.work.pop()()
    waiting.close()

    assert (undone, threads.work) == ([7], [])
