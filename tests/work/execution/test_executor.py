"""The executor's slots, under seeded random sequences of starts, ends, stops and waits."""

import asyncio
import random

import pytest

from seawall.core.durations import SECOND
from seawall.work import hooks
from seawall.work.execution import Executor, WorkAttempt
from seawall.work.execution.attempt import CURRENT


class Scripted(WorkAttempt):
    """A coroutine that ends when the test says so, and ignores cancellation."""

    title = "scripted"

    def __init__(self):
        super().__init__("scripted", True, None)
        self.done, self.endings, self.attempt_state, self.waits = asyncio.Event(), [], None, 0

    async def call(self):
        self.attempt_state = CURRENT.get()
        while not self.done.is_set():
            try:
                await self.done.wait()
            except asyncio.CancelledError:
                continue

    def execution(self):
        raise AssertionError("no hook is installed")

    def finished(self, result, error):
        self.endings.append("finished")

    def not_started(self, reason):
        self.endings.append("not started")

    def overdue(self):
        raise AssertionError("it has no time limit")

    @property
    def is_working(self):
        return self.attempt_state and not (
            self.endings or self.waits or self.abandoned_at is not None
        )


async def play(rng, clock, everyone):
    executor = Executor(3, clock, SECOND, lambda: None, asyncio.get_running_loop())
    group, queued = executor.group("queue", "q", 1000), {}

    async def settle():
        for _ in range(12):
            await asyncio.sleep(0)

    for _ in range(150):
        move = rng.choice(["submit", "end", "abandon", "interrupt", "wait", "wake", "wake"])
        live = [each for each in everyone if not each.endings]
        if move == "submit" or not live:
            everyone += (batch := [Scripted() for _ in range(rng.randint(1, 2))])
            executor.submit(group, batch)
        elif move in ("abandon", "interrupt"):
            getattr(executor, move)(rng.choice(live))
        elif (one := rng.choice(live)).attempt_state is None:
            continue
        elif move == "end":
            one.done.set()
        elif move == "wait":
            one.waits += 1
            executor.suspend(one.attempt_state)
        elif one.waits:
            one.waits -= 1
            queued[one] = executor.resume(one.attempt_state)
        await settle()

        held_up = [each for each, signal in queued.items() if signal and not signal.is_set]
        working = [each for each in everyone if each.is_working and each not in held_up]
        wanting = held_up + [each for each in everyone if not (each.attempt_state or each.endings)]
        assert len(working) == 3 if wanting else len(working) <= 3

    for each in everyone:
        each.done.set()
    while executor.running():
        await settle()
    executor.close()
    assert [each.endings for each in everyone] == [
        ["finished" if each.attempt_state else "not started"] for each in everyone
    ]
    assert (executor._free, executor.waiting, group.abandoned) == (3, 0, set())


@pytest.mark.parametrize("seed", range(20))
def test_slots_are_never_exceeded_wasted_or_lost(seed, clock, monkeypatch):
    monkeypatch.setattr(hooks, "installed", ())  # An earlier test may have set up metrics.

    async def main():
        everyone = []
        try:
            await play(random.Random(seed), clock, everyone)
        finally:  # Otherwise a failure would leave coroutines that nothing can cancel.
            for each in everyone:
                each.done.set()

    asyncio.run(main())
