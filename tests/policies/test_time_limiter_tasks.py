"""What a time limiter does to the task that it cancels, and to the work that the task awaits."""

import asyncio
import contextvars
import gc
import socket
import sys
import threading
import types
import weakref
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

import seawall
from seawall import Pipeline, TimeLimiter, TimeLimitExceeded
from seawall.core.durations import MILLISECOND
from seawall.testing import ManualClock
from tests.support.calls import eventually, settle

EVERY_LOOP = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def counts(limiter):
    metrics = limiter.metrics
    return metrics.successful_calls, metrics.failed_calls, metrics.timed_out_calls


@pytest.fixture
def limiter(clock):
    return TimeLimiter("t", clock=clock)


@pytest.fixture
def hang(clock):
    async def hang(seconds=1):
        clock.advance(seconds)
        with anyio.fail_after(10):
            await anyio.sleep_forever()

    return hang


@EVERY_LOOP
def test_a_call_that_ends_leaves_no_deadline_and_no_timer(limiter, clock, backend):
    async def main():
        await limiter.call_async(anyio.sleep, 0)
        return seawall.remaining(), clock.waiting

    assert anyio.run(main, backend=backend) == (None, 0)


@EVERY_LOOP
def test_an_earlier_deadline_that_cancels_nothing_itself_applies(clock, hang, backend):
    outer = TimeLimiter("outer", clock=clock, inline=True)
    inner = TimeLimiter("inner", clock=clock, timeout_duration=9)

    async def main():
        with outer.guard():
            await inner.call_async(hang)

    with pytest.raises(TimeLimitExceeded, match="'outer'"):
        anyio.run(main, backend=backend)
    assert counts(outer) == counts(inner) == (0, 0, 1)


@EVERY_LOOP
def test_a_task_that_outlives_an_outer_deadline_keeps_its_own(limiter, clock, backend):
    own, timeouts = TimeLimiter("own", clock=clock, timeout_duration=9), []

    async def background():
        try:
            await own.call_async(anyio.sleep, 10)
        except TimeLimitExceeded as error:
            timeouts.append((error.policy, clock.elapsed))

    async def main():
        async with anyio.create_task_group() as group:
            async with limiter.guard():
                group.start_soon(background)
                while clock.waiting < 2:
                    await anyio.sleep(0)
            for seconds in (1, 8):
                clock.advance(seconds)
                for _ in range(20):
                    await anyio.sleep(0)

    anyio.run(main, backend=backend)

    assert timeouts == [("own", 9)]


@EVERY_LOOP
def test_the_cancelled_code_sees_no_time_left_even_if_the_timer_ran_early(backend):
    class EarlyClock(ManualClock):
        def call_at(self, loop, when, callback):
            return super().call_at(loop, when - MILLISECOND, callback)

    clock, seen = EarlyClock(), []

    @TimeLimiter("t", clock=clock)
    async def work():
        try:
            clock.advance("999ms")
            await anyio.sleep(10)
        finally:
            seen.append(seawall.remaining())

    with pytest.raises(TimeLimitExceeded):
        anyio.run(work, backend=backend)
    assert seen == [0]


@EVERY_LOOP
def test_a_call_that_turns_its_cancellation_into_an_error_has_failed(limiter, hang, backend):
    @limiter
    async def work():
        try:
            await hang()
        finally:
            raise KeyError

    with pytest.raises(KeyError):
        anyio.run(work, backend=backend)
    assert counts(limiter) == (0, 1, 0)


def test_a_task_that_never_comes_to_a_safe_point_is_cancelled_in_the_end(
    limiter, clock, monkeypatch
):
    turns = []

    async def spin():
        clock.advance(1)
        while len(turns) < 2000:
            turns.append(await asyncio.sleep(0))

    monkeypatch.setitem(sys.modules, "httpcore2", sys.modules.get("httpcore2", sys))
    names = globals() | {"__name__": "httpcore2"}
    in_httpcore = types.FunctionType(spin.__code__, names, closure=spin.__closure__)

    with pytest.raises(TimeLimitExceeded):
        asyncio.run(limiter.call_async(in_httpcore))
    assert len(turns) == pytest.approx(1000, abs=5)


@pytest.mark.parametrize("in_own_context", [True, False])
def test_a_suspended_call_may_be_closed_from_any_context(limiter, in_own_context):
    async def main():
        call, context = limiter(asyncio.sleep)(0), contextvars.copy_context()
        context.run(call.send, None)
        (context if in_own_context else contextvars.Context()).run(call.close)
        return context.run(seawall.remaining)

    assert (asyncio.run(main()), counts(limiter)) == (None, (0, 0, 0))


@pytest.mark.parametrize(("cancels", "seconds"), [(True, 1), (False, 0)])
def test_an_error_is_freed_without_the_garbage_collector(limiter, clock, cancels, seconds):
    class Outage(Exception):
        pass

    async def work():
        clock.advance(seconds)
        await settle()
        raise Outage

    async def main():
        try:
            await limiter.call_async(work)
        except (Outage, TimeLimitExceeded) as error:
            return weakref.ref(error)

    limiter.update(cancel_running_future=cancels)
    gc.disable()
    try:
        assert asyncio.run(main())() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("end", [asyncio.Future.cancel, lambda it: it.set_exception(OSError())])
def test_asyncio_logs_nothing_about_the_end_of_an_abandoned_task(limiter, clock, caplog, end):
    limiter.update(cancel_running_future=False)

    async def work(ending):
        clock.advance(1)
        await ending

    async def main():
        with suppress(TimeLimitExceeded):
            await limiter.call_async(work, ending := asyncio.Future())
        end(ending)
        await settle()

    asyncio.run(main())
    gc.collect(1)

    assert (limiter.metrics.abandoned_calls, caplog.messages) == (0, [])


@pytest.mark.parametrize("cancels", [True, False])
def test_a_call_on_a_pool_needs_no_task_and_is_abandoned_there(limiter, clock, cancels):
    limiter.update(cancel_running_future=cancels)
    go_on, tasks = threading.Event(), []

    def work(loop):
        tasks.extend(asyncio.all_tasks(loop))
        clock.advance(1)
        go_on.wait()

    async def main():
        with pytest.raises(TimeLimitExceeded):
            await Pipeline(limiter, pool).call_async(work, asyncio.get_running_loop())

    with seawall.ThreadPoolBulkhead("p") as pool:
        asyncio.run(main())
        abandoned = limiter.metrics.abandoned_calls
        go_on.set()

    assert (len(tasks), abandoned) == (1, 1)
    eventually(lambda: limiter.metrics.abandoned_calls == 0)


async def look_up():
    await asyncio.get_running_loop().getaddrinfo("localhost", 80)


def on_thread():
    return asyncio.get_running_loop().run_in_executor(None, socket.getaddrinfo)


async def wait_for_the_caller(caller):
    await asyncio.shield(caller)


AWAITED = {
    "a thread": (on_thread, True),
    "a shielded thread": (lambda: asyncio.shield(on_thread()), True),
    "a thread among many futures": (
        lambda: asyncio.gather(on_thread(), *(asyncio.Future() for _ in range(1500))),
        True,
    ),
    "a thread and a task that waits for its caller": (
        lambda: asyncio.gather(on_thread(), wait_for_the_caller(asyncio.current_task())),
        True,
    ),
    "a name lookup": (look_up, False),
    "a shielded name lookup": (lambda: asyncio.shield(look_up()), False),
    "a shielded future": (
        lambda: asyncio.gather(look_up(), asyncio.shield(asyncio.Future())),
        False,
    ),
}


@pytest.mark.parametrize("what", AWAITED)
def test_which_awaited_work_keeps_the_permit_after_a_timeout(limiter, clock, monkeypatch, what):
    (start, keeps_permit), go_on = AWAITED[what], threading.Event()
    started, bulkhead = threading.Event(), seawall.Bulkhead("h", max_concurrent_calls=1)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: (started.set(), go_on.wait()))

    async def main():
        call = asyncio.create_task(Pipeline(bulkhead, limiter).call_async(start))
        try:
            await settle()
            assert started.wait(10)
            clock.advance(1)
            with pytest.raises(TimeLimitExceeded):
                await call
            return bulkhead.metrics.available_concurrent_calls
        finally:
            go_on.set()

    assert asyncio.run(main()) == (not keeps_permit)


class TestStreams:
    def test_one_that_ends_is_one_success_and_stays_ended(self, limiter):
        async def numbers():
            yield 1

        async def main():
            stream = limiter.call(numbers)
            return [each async for each in stream] + [each async for each in stream]

        assert (asyncio.run(main()), counts(limiter)) == ([1], (1, 0, 0))

    def test_closing_one_closes_the_generator_and_ends_the_deadline(self, limiter):
        contexts, closed = [], []

        async def numbers():
            try:
                contexts.append(contextvars.copy_context())
                yield 1
            finally:
                closed.append(True)

        async def main():
            await limiter.call(numbers).aclose()
            await anext(stream := limiter.call(numbers))
            await stream.aclose()
            return closed.copy(), contexts[0].run(seawall.remaining)

        assert asyncio.run(main()) == ([True], None)

    def test_a_context_manager_has_succeeded_once_it_is_entered(self, limiter):
        @limiter
        @asynccontextmanager
        async def connect():
            yield

        async def main():
            async with connect():
                return counts(limiter)

        assert asyncio.run(main()) == counts(limiter) == (1, 0, 0)
