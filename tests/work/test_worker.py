"""The ways to start and stop a `Worker`, and what becomes of its errors."""

import asyncio
import signal
import threading

import pytest

import seawall
from seawall.work.execution import worker_statuses
from seawall.work.storage import claims
from tests.support.calls import Script, eventually, holds_after_fork


@pytest.fixture
def queue(tmp_path, request):
    with seawall.connect(tmp_path / "store.db") as store:
        queue = seawall.Queue(request.node.name, store)
        queue.gate, queue.started = threading.Event(), threading.Event()
        queue.hang = queue.task(name="hang")(lambda: queue.started.set() or queue.gate.wait(60))
        yield queue
        queue.gate.set()


def test_its_defaults_are_those_of_its_settings(queue):
    worker = seawall.Worker(queue, queue)

    assert (worker.settings, worker.sources) == (type(worker.settings)(), (queue,))
    assert (worker.running, worker.executor) == (False, None)


def test_it_runs_once_at_a_time_and_may_run_again(queue):
    worker = seawall.Worker(queue)

    async def main():
        async with worker as entered:
            assert (entered, worker.running) == (worker, True)
            with pytest.raises(seawall.SeawallError, match="running already"):
                await worker.__aenter__()
        await asyncio.sleep(0)
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert [asyncio.run(main()) for _ in range(2)] == [set(), set()]


def test_a_worker_that_cannot_start_leaves_nothing_behind(queue):
    worker = seawall.Worker(queue, seawall.Queue("empty", queue.store))

    for _ in range(2):
        with pytest.raises(seawall.ConfigError, match="has no task"):
            worker.run()

    assert queue.name not in [it.name for each in worker_statuses() for it in each.sources]


def in_a_block(worker, body):
    with worker:
        body()


def in_an_async_block(worker, body):
    async def main():
        async with worker:
            await asyncio.to_thread(body)

    asyncio.run(main())


def as_a_task(worker, body):
    async def main():
        await asyncio.gather(worker.run_async(), asyncio.to_thread(body))

    asyncio.run(main())


@pytest.mark.parametrize("run", [in_a_block, in_an_async_block, as_a_task])
def test_the_error_of_a_background_worker_is_logged_and_raised(queue, monkeypatch, caplog, run):
    monkeypatch.setattr(claims, "register", Script(seawall.IncompatibleStore("too new")))
    worker = seawall.Worker(queue)

    with pytest.raises(seawall.IncompatibleStore):
        run(worker, lambda: eventually(lambda: caplog.messages and not worker.running))

    assert caplog.messages == ["a worker ended with IncompatibleStore"]


@pytest.mark.parametrize("run", [in_a_block, in_an_async_block])
def test_the_end_of_its_block_does_not_end_a_grace_period_that_has_begun(queue, run):
    job, worker = queue.hang.enqueue(), seawall.Worker(queue)

    def body():
        queue.started.wait(30), worker.stop()
        threading.Timer(0.05, queue.gate.set).start()

    run(worker, body)

    assert job.state == "succeeded"


def test_a_coroutine_can_finish_while_the_async_block_ends(queue):
    worker, started = seawall.Worker(queue), asyncio.Event()

    @queue.task
    async def finish():
        started.set()
        await asyncio.sleep(0.02)

    async def main():
        async with worker:
            await started.wait()

    job = finish.enqueue()
    asyncio.run(main())

    assert job.state == "succeeded"


def test_a_worker_that_gets_no_thread_can_be_started_again(queue, monkeypatch):
    worker = seawall.Worker(queue)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Script(RuntimeError("can't start new thread")))
        with pytest.raises(RuntimeError, match="start new thread"):
            worker.__enter__()

    assert not worker.running
    assert queue.name not in [it.name for each in worker_statuses() for it in each.sources]
    worker.run_until_idle(30)


class TestSignals:
    """The job calls the handlers as the main thread would."""

    @pytest.fixture(autouse=True)
    def _handlers(self):
        before = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)}
        signal.signal(signal.SIGINT, print), signal.signal(signal.SIGTERM, print)
        yield
        for number, handler in before.items():
            signal.signal(number, handler)

    @pytest.mark.parametrize(
        ("names", "state"),
        [
            (["SIGTERM"] * 2, "succeeded"),
            (["SIGINT"], "succeeded"),
            (["SIGTERM", "SIGINT"], "ready"),
        ],
    )
    def test_only_ctrl_c_ends_the_grace_period(self, queue, names, state):
        @queue.task
        def send():
            for number in map(signal.Signals.__getitem__, names):
                signal.getsignal(number)(number, None)
            queue.gate.wait(0.05 if state == "succeeded" else 60)

        job, other = send.enqueue(), send.enqueue()

        seawall.Worker(queue, concurrency=1).run()

        assert (job.state, other.record().fence) == (state, 0)
        assert signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGINT) is print

    def test_an_ignored_signal_stays_ignored_and_a_fork_has_the_old_handlers(self, queue):
        signal.signal(signal.SIGINT, signal.SIG_IGN)

        @queue.task
        def look():
            in_fork = holds_after_fork(lambda: signal.getsignal(signal.SIGTERM) is print)
            return [signal.getsignal(signal.SIGINT) == signal.SIG_IGN, in_fork]

        job = look.enqueue()
        seawall.Worker(queue).run_until_idle(30)

        assert job.result(0) == [True, True]
