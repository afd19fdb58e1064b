"""The worker's side of a job with `isolation="process"`. The test answers for the process."""

import pickle
import threading
from contextlib import nullcontext
from queue import Empty, SimpleQueue

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.lazy import redirect_stores
from seawall.stores.sqlite import SqliteStore
from seawall.work import hooks
from seawall.work.execution import Around
from seawall.work.isolation import pool
from seawall.work.isolation.failures import Failure
from seawall.work.isolation.messages import Loaded, Returned, Status
from tests.support.calls import Script, eventually
from tests.work.execution import isolated_tasks as tasks

LOADED, DONE = Loaded(False), Returned(pickle.dumps("done"))
DIED = seawall.ProcessDied("the job's process was killed")


class Process:
    def __init__(self, *replies):
        self.replies, self.sent, self.waits = SimpleQueue(), [], []
        self.is_reused = self.is_loading = self.is_killed = self.is_closed = False
        self.reply(*replies)

    def reply(self, *replies):
        for each in replies:
            self.replies.put(each)

    def send(self, message):
        self.reply(DIED) if message is None else self.sent.append(message)

    def load(self, request):
        self.is_loading = True
        return Script(self.replies.get(timeout=30))()

    def receive(self, seconds):
        self.waits.append(seconds)
        try:
            return Script(self.replies.get(timeout=0.001))()
        except Empty:
            return None

    def kill(self):
        self.is_killed = True
        self.reply(DIED)

    def close(self):
        self.is_closed = True


@pytest.fixture
def isolate(host, monkeypatch):
    """Enqueues a job, for which the worker will start these processes."""

    def isolate(*processes, **settings):
        monkeypatch.setattr(pool, "JobProcess", Script(*processes))
        task = host.queue.task(isolation="process", **settings)(tasks.act)
        host.queue.task(isolation="process")(tasks.loop_id)
        host.runner = host.queue.create_runner(host)
        return task.enqueue("nothing")

    return isolate


@pytest.mark.parametrize(
    ("replies", "error", "is_kept"),
    [
        ([LOADED, DONE], None, True),
        ([LOADED, Failure.of(KeyError(1))], "KeyError: 1", True),
        ([LOADED, Failure.of(KeyError(1), is_tainted=True)], "KeyError: 1", False),
        ([LOADED, Returned(b"?")], "cannot load its result: UnpicklingError", True),
        ([LOADED, DIED], "ProcessDied", False),
        ([Failure.of(ImportError("no shop"))], "ImportError: no shop", False),
        ([DIED], "ProcessDied", False),
    ],
)
def test_a_process_is_kept_only_if_it_is_sound(host, isolate, replies, error, is_kept):
    job = isolate(process := Process(*replies))

    host.work(), host.turn()

    record = job.record()
    assert error in record.error if error else record.result == "done"
    assert (record.attempts, process.is_reused, process.is_closed) == (1, is_kept, not is_kept)


def test_a_process_that_cannot_be_started_fails_the_attempt(host, isolate):
    job = isolate(BlockingIOError("no more processes"))

    host.work(), host.turn()

    assert job.record().error == "BlockingIOError: no more processes"


def test_tasks_share_processes_and_a_dead_idle_one_is_replaced(host, isolate):
    first, second = Process(LOADED, DONE, DIED), Process(LOADED, Returned(pickle.dumps((1, 2))))
    isolate(first, second), host.work(), host.turn()
    job = host.queue.tasks["loop_id"].enqueue()

    host.work(), host.turn()

    assert (job.result(0), first.is_closed, second.is_closed) == ((1, 2), True, False)


def test_the_stored_traceback_is_that_of_the_process(host, isolate):
    failure = Failure.of(KeyError())._replace(description=("KeyError", "its frames"))
    job = isolate(Process(LOADED, failure))

    host.work(), host.turn()

    assert job.record().traceback == "its frames"


def test_an_error_of_the_retrys_predicate_is_not_taken_for_the_jobs(host, isolate):
    retry = seawall.Retry("r", retry_exception_predicate=lambda error: 1 / 0)
    job = isolate(Process(LOADED, Failure.of(KeyError())), retry=retry)

    host.work(), host.turn()

    assert job.record().error.startswith("ZeroDivisionError")


@pytest.mark.parametrize("seconds", [124.999, 125])
def test_an_import_gets_two_more_minutes_that_are_no_part_of_the_time_limit(host, isolate, seconds):
    job = isolate(process := Process(), complete_by=1)
    host.claim(), eventually(lambda: process.is_loading)
    host.clock.wait_for_waiters(), host.clock.advance(seconds), host.clock.wait_for_waiters()

    if seconds < 125:
        process.reply(LOADED, DONE)
    eventually(host.runner.spare), host.turn()

    if seconds < 125:
        assert (job.result(0), process.sent[0].limit) == ("done", SECOND)
    else:
        assert (job.state, job.record().attempts, process.sent) == ("delayed", 0, [])
        eventually(lambda: process.is_killed and process.is_closed)


def test_a_job_that_is_stopped_while_its_process_starts_does_not_run(host, isolate, monkeypatch):
    job, process, starting = isolate(), Process(), threading.Barrier(2)
    monkeypatch.setattr(pool, "JobProcess", lambda: [starting.wait(30) for _ in "ab"] and process)
    [claim] = host.claim()

    starting.wait(30), host.runner.lost(claim), starting.wait(30)

    eventually(lambda: process.is_closed), host.turn()
    assert (process.is_killed, process.sent, job.state) == (True, [], "ready")


def test_a_job_whose_lease_runs_out_during_the_import_does_not_run(host, isolate):
    job = isolate(process := Process())
    [claim] = host.claim()
    eventually(lambda: process.is_loading)
    claim.trusted_until = 0

    process.reply(LOADED), eventually(lambda: process.is_closed), host.turn()

    assert (process.sent, job.state) == ([], "ready")


def test_a_job_whose_arguments_do_not_fit_starts_no_process(host, isolate):
    job = isolate(process := Process(LOADED, DONE))

    host.work(payload="[[],{}]"), host.turn()

    assert (process.is_loading, job.state, job.record().attempts) == (False, "delayed", 0)


def test_the_process_hears_once_of_each_renewal_and_of_a_stop(host, isolate):
    isolate(process := Process(LOADED))
    [claim] = host.claim()
    eventually(lambda: len(process.waits) > 2)
    claim.trusted_until += 1
    eventually(lambda: len(process.sent) == 2)

    host.runner.cancel(claim), eventually(lambda: len(process.sent) == 3)
    process.reply(None, None, DONE), eventually(host.runner.spare)

    assert process.sent[1:] == [Status(stopped, claim.trusted_until) for stopped in (False, True)]
    assert (set(process.waits), process.is_killed) == ({0.02}, False)


def test_an_abandoned_job_is_killed_and_gets_a_moment_to_end(host, isolate):
    isolate(process := Process(LOADED))
    host.claim(), eventually(lambda: process.sent)
    [attempt] = host.executor.running()
    process.kill = lambda: process.reply(DONE)  # Its result was on the way.

    host.runner.abandon()

    eventually(lambda: process.is_closed)
    assert (attempt.can_be_stopped, process.is_reused) == (True, False)


@pytest.mark.parametrize("process_traces", [False, True])
def test_the_worker_traces_a_job_only_if_its_process_does_not(host, isolate, process_traces):
    traced = []
    isolate(Process(Loaded(process_traces), DONE))
    remove = hooks.install(lambda *_: {}, lambda job: nullcontext(traced.append(job.task)))
    try:
        host.work()
    finally:
        remove()

    assert traced == ["act"] * (not process_traces)


def test_the_worker_leaves_around_to_the_process(host, isolate):
    host.executor.around = Around(tasks.around)
    isolate(process := Process(LOADED, DONE))
    host.executor.around.run = None

    host.work(), host.turn()

    assert (len(process.sent), host.queue.stats().depth) == (1, 0)


def test_an_idle_process_is_told_to_exit_when_its_worker_ends(host, isolate):
    isolate(process := Process(LOADED, DONE)), host.work()

    host.executor.close()

    assert (process.is_closed, process.is_killed) == (True, False)


def test_a_job_of_a_redirected_store_stays_in_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "JobProcess", Script(AssertionError("it has left the process")))
    once = seawall.Retry("once", max_attempts=1)
    queue = seawall.Queue("r", seawall.connect(lambda: tmp_path / "real.db"), retry=once)
    task = queue.task(isolation="process")(tasks.act)

    with SqliteStore(str(tmp_path / "test.db")) as store, redirect_stores(lambda name: store):
        job = task.enqueue("nothing")
        seawall.Worker(queue).run_until_idle(30)

        assert job.state == "succeeded"
