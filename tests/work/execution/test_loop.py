"""The event loop of a worker's coroutines, and the threads on which they make blocking calls."""

import asyncio
import gc
import sys
import threading
import warnings
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context

import pytest

from seawall.core.durations import SECOND
from seawall.work.execution import thread_calls
from seawall.work.execution.attempt import CURRENT
from seawall.work.execution.group import AttemptState
from seawall.work.execution.loop import EventLoop
from tests.support.calls import Script, settle


def ask(loop, function):
    """Returns the result of `function` on the loop."""
    answer = Future()
    loop.call_soon(lambda: answer.set_result(function()))
    return answer.result(30)


def in_attempt(state, function, *args):
    (context := Context()).run(CURRENT.set, state)
    return context.run(function, *args)


class TestOwnLoop:
    @pytest.fixture
    def loop(self, clock):
        yield (loop := EventLoop(None, clock))
        loop.close()

    def test_it_outlasts_a_stop_and_an_exit_and_ends_with_the_worker(self, loop, caplog):
        running, thread = ask(loop, asyncio.get_running_loop), ask(loop, threading.current_thread)
        loop.call_soon(running.stop), ask(loop, list), loop.call_soon(sys.exit)
        assert ask(loop, asyncio.get_running_loop) is running
        loop.call_soon(threading.Event().wait, 0.02)

        loop.close()

        assert (thread.is_alive(), running.is_closed()) == (False, True)
        assert "tried to end the event loop: SystemExit" in caplog.text

    def test_it_does_not_start_after_the_workers_end(self, loop):
        loop.close()

        with pytest.raises(RuntimeError, match="the worker has ended"):
            loop.call_soon(list)

    def test_one_that_gets_no_thread_is_closed_and_the_next_call_tries_again(
        self, loop, monkeypatch
    ):
        with monkeypatch.context() as patch:
            patch.setattr(asyncio, "new_event_loop", Script(unused := asyncio.new_event_loop()))
            patch.setattr(threading.Thread, "start", Script(RuntimeError("no thread")))
            with pytest.raises(RuntimeError, match="no thread"):
                loop.call_soon(list)

        assert (unused.is_closed(), ask(loop, list)) == (True, [])

    def test_it_counts_as_blocked_from_the_first_check_that_it_does_not_answer(
        self, loop, clock, gate
    ):
        assert (loop.blocked_for(), clock.advance(5), loop.blocked_for()) == (0, None, 0)
        loop.call_soon(gate.wait, 30)

        assert (loop.blocked_for(), clock.advance(3), loop.blocked_for()) == (0, None, 3 * SECOND)
        gate.set(), ask(loop, list)
        assert loop.blocked_for() == 0

    def test_its_tasks_are_named_and_need_no_factory(self, loop):
        task = ask(loop, lambda: loop.create_task(asyncio.sleep(0), "send"))

        assert (task.get_name(), task.get_loop().get_task_factory()) == ("seawall-job-send", None)


class TestCallersLoop:
    def run(self, clock, body, factory=None):
        async def main():
            running = asyncio.get_running_loop()
            running.set_task_factory(factory)
            loop = EventLoop(running, clock)
            await loop.create_task(asyncio.sleep(0), "first")
            await body(loop, running)

        asyncio.run(main())

    def test_the_applications_tasks_and_calls_are_made_as_before(self, clock):
        made = []

        def factory(loop, coroutine, **options):
            made.append(getattr(coroutine, "__name__", None))
            return asyncio.Task(coroutine, loop=loop, **options)

        async def body(loop, running):
            await asyncio.create_task(settle())
            assert (await asyncio.to_thread(len, "ab"), made) == (2, ["sleep", "settle"])
            with pytest.raises(TypeError):
                in_attempt(AttemptState(None, None, None), running.create_task, "no coroutine")
            loop.close(), await settle()
            assert running.get_task_factory() is factory

        self.run(clock, body, factory)

    def test_what_the_application_has_replaced_meanwhile_is_kept(self, clock):
        async def body(loop, running):
            running.set_task_factory(factory)
            running.run_in_executor = print
            loop.close(), await settle()
            assert (running.get_task_factory(), running.run_in_executor) == (factory, print)
            del running.run_in_executor

        def factory(loop, coroutine, **options):
            return asyncio.Task(coroutine, loop=loop, **options)

        self.run(clock, body)

    def test_an_attempts_task_has_its_result_and_may_be_cancelled_before_it_starts(self, clock):
        async def body(loop, running):
            state, unstarted = AttemptState(None, None, None), asyncio.sleep(0)
            assert await in_attempt(state, running.create_task, asyncio.sleep(0, 7)) == 7
            in_attempt(state, running.create_task, unstarted).cancel(), await settle()
            assert unstarted.cr_frame is None

        with warnings.catch_warnings(action="error"):
            self.run(clock, body)

    def test_an_attempt_keeps_only_the_calls_that_still_run(self, clock, gate):
        async def body(loop, running):
            running.set_default_executor(ThreadPoolExecutor(1))
            state, started, ran = AttemptState(None, None, None), threading.Event(), []
            first, second = (
                in_attempt(state, running.run_in_executor, None, call)
                for call in (lambda: started.set() or gate.wait(30), lambda: ran.append(1))
            )
            started.wait(30), first.cancel(), second.cancel(), await settle()
            assert len(state.leftover_calls(None)) == 1
            gate.set(), await asyncio.to_thread(list)
            assert (state.leftover_calls(None), ran) == ([], [])

        self.run(clock, body)


def test_a_call_that_was_cancelled_just_before_its_thread_took_it_does_not_run():
    (call := Future()).cancel()

    assert thread_calls._run_as(call, lambda: "it ran") is None


class TestDefaultExecutor:
    @pytest.fixture
    def executor(self, monkeypatch):
        monkeypatch.setattr(thread_calls, "MAX_THREADS_PER_ATTEMPT", 1)
        yield (executor := thread_calls.DefaultExecutor())
        executor.shutdown()

    def test_calls_wait_their_turn_and_a_cancelled_one_is_skipped(self, executor, gate):
        ran = []
        calls = [lambda: gate.wait(30), lambda: ran.append(1), lambda: 1 / 0]
        first, cancelled, failing = map(executor.submit, calls)

        assert cancelled.cancel()
        gate.set()

        assert (first.result(30), type(failing.exception(30)), ran) == (True, ZeroDivisionError, [])

    def test_it_keeps_nothing_of_an_attempt_and_its_threads_end_with_it(self, executor):
        class State:
            pass

        state = State()
        is_kept = weakref.ref(state)
        thread = in_attempt(state, executor.submit, threading.current_thread).result(30)
        del state

        executor.shutdown(), thread.join(30), gc.collect(0)

        assert (thread.is_alive(), is_kept()) == (False, None)
