"""A store's operation that runs on another thread, for a caller who may give up."""

import asyncio

import pytest

from seawall.core.waits import Signal
from seawall.stores import calls
from seawall.stores.calls import StoreCall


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
