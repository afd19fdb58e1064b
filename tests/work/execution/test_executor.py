"""The executor's slots, under seeded random sequences of starts, ends, stops and waits."""

import asyncio
import random
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.testing import ManualClock
from seawall.work import hooks
from seawall.work.execution import Executor, WorkAttempt, without_slot
from seawall.work.execution.attempt import CURRENT
from tests.support.calls import Script, eventually


class Scripted(WorkAttempt):
    """A coroutine that ends when the test says so, and ignores cancellation."""

    title = "scripted"

    def __init__(self):
        super().__init__("scripted", True, None)
        self.done, self.endings, self.attempt_state, self.waits = asyncio.Event(), [], None, 0
        self.cancellations = 0

    async def call(self):
        self.attempt_state = CURRENT.get()
        while not self.done.is_set():
            try:
                await self.done.wait()
            except asyncio.CancelledError:
                self.cancellations += 1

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


async def settle():
    for _ in range(12):
        await asyncio.sleep(0)


async def play(rng, clock, everyone):
    executor = Executor(3, clock, SECOND, lambda: None, asyncio.get_running_loop())
    group, queued = executor.group("queue", "q", 1000), {}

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


@pytest.fixture
def wake():
    return Script(None)


@pytest.fixture
def scene(clock, wake, monkeypatch):
    """Runs a coroutine function with an executor that has two slots, and a way to submit to it."""
    monkeypatch.setattr(hooks, "installed", ())

    async def main(body, **options):
        executor = Executor(2, clock, SECOND, wake, asyncio.get_running_loop(), **options)
        group, everyone = executor.group("queue", "q", 2), []

        async def submit(count):
            everyone.extend(batch := [Scripted() for _ in range(count)])
            executor.submit(group, batch)
            await settle()
            return batch

        try:
            await body(executor, group, submit)
        finally:
            for each in everyone:
                each.done.set()
            await settle()
            executor.close()

    return lambda body, **options: asyncio.run(main(body, **options))


async def end(attempt):
    attempt.done.set()
    await settle()


def test_a_group_takes_no_work_while_it_has_too_many_abandoned_attempts(scene):
    async def body(executor, group, submit):
        first, second = await submit(2)
        for each, accepting in ((first, True), (first, True), (second, False)):
            executor.abandon(each)
            assert group.accepting is accepting
        await end(first)
        assert (group.accepting, executor.ended, executor.running()) == (True, 2, [second])

    scene(body)


def test_a_worker_retires_after_its_attempts_but_not_while_one_waits_for_another(scene):
    async def body(executor, group, submit):
        first, second = await submit(2)
        await end(first)
        assert (executor.capacity, executor.is_retiring) == (1, False)
        executor.suspend(second.attempt_state)
        assert executor.capacity == 3
        executor.resume(second.attempt_state)

        executor.max_attempts = 1
        assert (executor.is_retiring, executor.is_retired) == (True, False)
        executor.abandon(second)
        assert executor.is_retired

    scene(body, max_attempts=2)


def test_an_attempt_that_waited_too_long_for_a_slot_is_not_started(scene, clock):
    async def body(executor, group, submit):
        first, _, late = await submit(3)
        clock.advance(6)
        await end(first)
        while not late.endings:
            await asyncio.sleep(0.001)
        assert (late.endings, late.attempt_state) == (["not started"], None)

    scene(body)


def test_only_so_many_attempts_wait_without_a_slot(scene, monkeypatch, caplog):
    monkeypatch.setattr("seawall.work.execution.executor.MAX_WAITING", 1)

    async def body(executor, group, submit):
        first, second, third, fourth = await submit(4)
        executor.suspend(first.attempt_state)
        assert caplog.messages == []
        executor.suspend(second.attempt_state)
        await settle()
        assert (bool(third.attempt_state), bool(fourth.attempt_state)) == (True, False)
        assert caplog.messages == ["scripted keeps its slot, because too many others wait"]

    scene(body)


def test_the_callers_loop_is_left_as_it_was(scene):
    async def body(executor, group, submit):
        loop = asyncio.get_running_loop()
        before = loop.get_task_factory(), loop.run_in_executor
        for each in await submit(2):
            await end(each)
        executor.close()
        await settle()
        assert (loop.get_task_factory(), loop.run_in_executor) == before

    scene(body)


@pytest.mark.parametrize("report", ["finished", "not_started"])
def test_a_report_that_raises_stops_the_worker(scene, report):
    async def body(executor, group, submit):
        running, _, queued = await submit(3)
        one = running if report == "finished" else queued
        setattr(one, report, lambda *_: 1 / 0)
        one.log_fields = dict
        executor.interrupt(queued)
        await end(running)
        with pytest.raises(ZeroDivisionError):
            executor.check()

    scene(body)


def test_attempts_that_cannot_be_started_are_withdrawn_and_free_their_slots(
    scene, monkeypatch, caplog
):
    async def body(executor, group, submit):
        with monkeypatch.context() as patch:
            patch.setattr(executor._loop, "call_soon", Script(RuntimeError("no thread")))
            assert [each.endings for each in await submit(2)] == [["not started"]] * 2
        assert caplog.text.count("scripted could not be started: RuntimeError") == 1

        assert [bool(each.attempt_state) for each in await submit(3)] == [True, True, False]

    scene(body)


def test_a_coroutine_is_cancelled_once_so_that_it_can_clean_up(scene):
    async def body(executor, group, submit):
        [one] = await submit(1)
        for stop in (executor.interrupt, executor.interrupt, executor.abandon):
            stop(one)
            await settle()
            assert one.cancellations == 1

    scene(body)


def test_an_attempt_that_has_waited_for_another_goes_ahead_of_new_ones(scene):
    async def body(executor, group, submit):
        first, second, _, new = await submit(4)
        executor.suspend(first.attempt_state)
        has_slot = executor.resume(first.attempt_state)
        assert not has_slot.is_set

        await end(second)

        assert (has_slot.is_set, new.attempt_state, len(asyncio.all_tasks())) == (True, None, 3)

    scene(body)


@pytest.mark.parametrize(
    ("not_after", "took", "timed_out"),
    [(None, 9, False), (None, 10, True), (200, 10, True), (104, 3, False), (104, 4, True)],
)
def test_an_attempt_that_ends_at_its_limit_has_timed_out(clock, not_after, took, timed_out):
    attempt = Scripted()
    attempt.limit, attempt.not_after = 10 * SECOND, not_after and not_after * SECOND
    clock.advance(100)

    attempt.begin(clock), clock.advance(took), attempt.end(clock)

    assert (attempt.timed_out, attempt.deadline.active) == (timed_out, False)


def test_only_an_attempt_that_returns_counts_as_a_success_and_any_end_as_progress(scene):
    async def body(executor, group, submit):
        first, second, _, failing = await submit(4)
        failing.call = Script(KeyError())
        executor.monitor.stop()

        await end(first), await end(second)

        assert (group.rejections.successes, executor.ended) == (2, 3)
        assert executor.monitor.progressed

    scene(body)


def test_an_attempt_that_refuses_to_start_passes_its_slot_on(scene):
    async def body(executor, group, submit):
        first, _, refusing, last = await submit(4)
        refusing.enter, refusing.leave = Script(False), Script(None)

        await end(first)

        assert (refusing.endings, refusing.leave.calls) == (["not started"], 1)
        assert last.attempt_state

    scene(body)


@pytest.mark.parametrize(
    ("own", "waited", "starts"), [(None, 5, True), (9, 6, False), (1, 2, False)]
)
def test_an_attempt_starts_within_five_seconds_and_by_its_own_time(
    scene, clock, own, waited, starts
):
    async def body(executor, group, submit):
        checks, attempt = [], Scripted()
        executor.monitor.check_by, attempt.start_by = checks.append, own and own * SECOND
        attempt.limit = SECOND

        executor.submit(group, [attempt]), clock.advance(waited), await end(attempt)

        assert attempt.endings == ["finished" if starts else "not started"]
        assert checks == [min(own or 5, 5) * SECOND, *[6 * SECOND] * starts]

    scene(body)


@pytest.mark.parametrize(
    ("limit", "is_abandoned", "is_overdue"),
    [
        (None, False, False),
        (SECOND + 1, False, False),
        (SECOND, True, False),
        (SECOND, False, True),
    ],
)
def test_an_attempt_that_started_as_the_monitor_looked_is_overdue_only_at_its_limit(
    scene, clock, limit, is_abandoned, is_overdue
):
    async def body(executor, group, submit):
        executor.monitor.check_by = lambda time: None
        [attempt] = await submit(1)
        attempt.limit, attempt.overdue = limit, Script(None)
        attempt.begin(clock), clock.advance(1)
        if is_abandoned:
            executor.abandon(attempt)

        executor._expire(attempt.attempt_state)

        assert (attempt.timed_out, attempt.overdue.calls) == (is_overdue, is_overdue)

    scene(body)


@pytest.mark.parametrize(
    ("stop", "is_async", "seconds"),
    [("abandon", True, 1), ("abandon", False, 0), ("interrupt", True, 0)],
)
def test_abandoned_coroutines_get_one_second_in_all_to_end(
    scene, clock, monkeypatch, stop, is_async, seconds
):
    real_time = ManualClock()
    time = SimpleNamespace(monotonic=lambda: 8 + real_time.elapsed, sleep=real_time.advance)
    monkeypatch.setattr("seawall.work.execution.executor.time", time)

    async def body(executor, group, submit):
        first, _ = await submit(2)
        first.is_async, first.kill = is_async, Script(None)
        getattr(executor, stop)(first)

        executor.await_cancelled(), executor.await_cancelled()

        assert (real_time.elapsed, first.kill.calls) == (seconds, stop == "abandon")

    scene(body)


def test_the_first_failure_stops_the_worker_and_only_a_bug_is_logged(scene, wake, caplog):
    async def body(executor, group, submit):
        first, second = await submit(2)
        first.finished, second.finished = Script(seawall.ConfigError()), Script(KeyError())
        second.log_fields = dict

        await end(first)
        assert (wake.calls, caplog.messages) == (1, [])
        await end(second)

        with pytest.raises(seawall.ConfigError):
            executor.check()

    scene(body)


def test_a_thousand_attempts_may_wait_without_a_slot(scene, wake, caplog):
    async def body(executor, group, submit):
        for _ in range(1001):
            executor.submit(group, [attempt := Scripted()]), await asyncio.sleep(0)
            await asyncio.sleep(0)
            executor.suspend(attempt.attempt_state)
        assert (executor.waiting, wake.calls, len(caplog.messages)) == (1000, 1001, 1)
        for each in executor.running():
            each.done.set()

    scene(body)


def test_a_thread_of_an_attempt_that_has_ended_takes_no_slot_after_a_wait(scene):
    async def body(executor, group, submit):
        [ended] = await submit(1)
        await end(ended)

        executor.suspend(ended.attempt_state)

        assert (executor.waiting, executor.resume(ended.attempt_state)) == (0, None)

    scene(body)


@pytest.mark.parametrize("holds_slots", [True, False])
def test_under_a_shared_limit_an_attempt_ends_only_with_its_last_call(scene, wake, holds_slots):
    async def body(executor, group, submit):
        group.holds_slots, attempt, error = holds_slots, Scripted(), KeyError()
        calls = [Future() for _ in range(1500)]

        def fail():
            CURRENT.get().thread_calls = dict.fromkeys(calls)
            raise error

        attempt.call = fail
        executor.submit(group, [attempt]), await settle()

        waiting = (attempt.endings, attempt.early_error, group.abandoned, wake.calls)
        assert waiting == (
            ([], error, {attempt}, 1) if holds_slots else (["finished"], None, set(), 0)
        )
        for each in calls:
            each.set_result(None)
        assert attempt.endings == ["finished"]

    scene(body)


@pytest.mark.parametrize("loop_turns", [0, 1])
def test_a_coroutine_that_is_withdrawn_on_its_way_to_the_loop_never_runs(scene, loop_turns):
    async def body(executor, group, submit):
        attempt = Scripted()
        attempt.enter = Script(False)
        executor.submit(group, [attempt])
        for _ in range(loop_turns):
            await asyncio.sleep(0)

        executor.interrupt(attempt)

        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}), await settle()
        assert (attempt.endings, attempt.attempt_state) == (["not started"], None)
        assert attempt.enter.calls == loop_turns
        assert [bool(each.attempt_state) for each in await submit(3)] == [True, True, False]
        executor.check()

    scene(body)


def test_a_call_that_an_abandoned_attempt_has_left_keeps_it_abandoned(scene, wake):
    async def body(executor, group, submit):
        attempt, call = Scripted(), Future()
        attempt.call = lambda: setattr(CURRENT.get(), "thread_calls", {call}) or asyncio.sleep(60)
        executor.submit(group, [attempt]), await settle()

        executor.abandon(attempt), await settle()

        assert (group.abandoned, attempt.early_error, attempt.can_be_stopped) == (
            {attempt},
            None,
            1,
        )
        call.set_result(None)
        assert (group.abandoned, attempt.endings, wake.calls) == (set(), ["finished"], 0)

    scene(body)


def test_a_thread_whose_attempt_refuses_to_start_calls_nothing_and_ends_with_the_executor(scene):
    async def body(executor, group, submit):
        attempt, threads = Scripted(), []
        attempt.is_async, attempt.call = False, Script(None)
        attempt.enter = lambda: threads.append(threading.current_thread())

        executor.submit(group, [attempt]), eventually(lambda: attempt.endings)
        executor.close(), threads[0].join(10)

        assert (attempt.call.calls, threads[0].is_alive()) == (0, False)

    scene(body)


class TestWaitingForAnotherJob:
    @pytest.fixture
    def calls(self):
        calls = []
        executor = SimpleNamespace(clock=None, suspend=lambda _: calls.append("suspend"))
        executor.resume = lambda _: calls.append("resume") or "signal"
        token = CURRENT.set(SimpleNamespace(executor=executor))
        yield calls
        CURRENT.reset(token)

    def queries(self, count):
        yield from range(count)

    @pytest.mark.parametrize(("count", "gives_up_slot"), [(1, False), (3, True)])
    def test_the_slot_is_kept_for_the_first_query(self, calls, count, gives_up_slot):
        steps = list(without_slot(self.queries(count)))

        assert (calls, len(steps)) == (["suspend", "resume"] * gives_up_slot, count + gives_up_slot)

    @pytest.mark.parametrize(
        ("error", "waits"), [(KeyError, True), (asyncio.CancelledError, False)]
    )
    def test_only_a_cancellation_does_not_wait_for_a_slot(self, calls, error, waits):
        steps, parked = without_slot(self.queries(3)), []
        next(steps), next(steps)

        with pytest.raises(error):
            parked.append(steps.throw(error()).signal), next(steps)

        assert (calls, parked) == (["suspend", "resume"], ["signal"] * waits)
