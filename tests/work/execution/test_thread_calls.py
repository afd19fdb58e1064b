"""Calls that a coroutine leaves on a thread, whichever loop and executor it uses."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, Thread, current_thread

import pytest

import seawall
from seawall.work.execution.thread_calls import MAX_THREADS_PER_ATTEMPT
from tests.support.servers import until
from tests.work.execution.subjects import attempts


@contextmanager
def on_callers_loop(worker):
    thread = Thread(target=lambda: asyncio.run(worker.run_async()))
    thread.start()
    try:
        yield
    finally:
        worker.stop()
        thread.join(60)


@pytest.fixture(params=["own loop", "run_async"])
def working(request):
    start = on_callers_loop if request.param == "run_async" else lambda worker: worker
    return lambda source: start(seawall.Worker(source))


@pytest.fixture(params=["default executor", "own executor"])
def in_thread(request):
    with ThreadPoolExecutor(4) as pool:
        executor = pool if request.param == "own executor" else None
        yield lambda call: asyncio.get_running_loop().run_in_executor(executor, call)


def test_the_call_keeps_its_jobs_slot(store, working, in_thread, gate):
    queue, calls = seawall.Queue("q", store, max_running=1, retry=attempts(50)), []

    @queue.task(complete_by="200ms")
    async def pay():
        return await in_thread(lambda: calls.append(1) or gate.wait(60))

    job = pay.enqueue()
    with working(queue):
        until(lambda: calls)
        time.sleep(0.5)
        seen = len(calls)
        gate.set()
        assert job.result(30) is True
    assert seen == 1


def test_a_call_that_lands_after_its_undo_is_undone_again(store, working, in_thread, gate):
    trip, bookings, cancelled = seawall.Workflow("trip", store), set(), []

    @trip.step(complete_by="200ms", retry=attempts(1))
    async def book(ctx):
        await in_thread(lambda: gate.wait(60) and bookings.add(ctx.key))

    book.undo(lambda ctx: cancelled.append(ctx.step_key in bookings))
    with working(trip):
        assert trip.start().wait(30) == "compensated"
        time.sleep(0.3)
        gate.set()
        until(lambda: cancelled == [False, True], 5)


def test_the_callers_loop_keeps_its_executor_and_is_left_as_it_was(store):
    queue = seawall.Queue("q", store)

    @queue.task
    async def where():
        return await asyncio.to_thread(lambda: current_thread().name)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix="application"))
        before = loop.run_in_executor
        working = asyncio.create_task(seawall.Worker(queue).run_async())
        assert (await (await where.enqueue_async()).result_async(30)).startswith("application")
        working.cancel()
        await asyncio.wait([working])
        assert loop.run_in_executor == before

    asyncio.run(main())


def test_attempts_do_not_wait_for_each_others_threads(store):
    queue, together = seawall.Queue("q", store, retry=attempts(1)), Barrier(40)

    @queue.task
    async def meet():
        await asyncio.to_thread(together.wait, 20)

    jobs = meet.enqueue_many([()] * 40)
    seawall.Worker(queue, concurrency=40).run_until_idle(timeout=60)

    assert {job.state for job in jobs} == {"succeeded"}


def test_one_attempt_takes_a_bounded_number_of_threads(store, gate):
    queue, started = seawall.Queue("q", store), []

    def call(number):
        started.append(number)
        gate.wait(60)
        return number

    @queue.task
    async def fan_out():
        return await asyncio.gather(*(asyncio.to_thread(call, n) for n in range(100)))

    job = fan_out.enqueue()
    with seawall.Worker(queue):
        until(lambda: len(started) >= MAX_THREADS_PER_ATTEMPT)
        time.sleep(0.1)
        seen = len(started)
        gate.set()
        assert job.result(30) == list(range(100))
    assert seen == MAX_THREADS_PER_ATTEMPT


HANGS = """
import asyncio, threading, seawall

queue = seawall.Queue("q", seawall.connect("jobs.db"))
worker = seawall.Worker(queue, grace=0)

@queue.task
async def hang():
    await asyncio.to_thread(lambda: worker.stop() or threading.Event().wait())

hang.enqueue()
worker.run()
"""


def test_a_call_that_hangs_does_not_keep_the_process_from_ending(tmp_path):
    subprocess.run([sys.executable, "-c", HANGS], cwd=tmp_path, check=True, timeout=30)
