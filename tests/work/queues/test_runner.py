"""What a worker stores and announces about its jobs, with the test in place of the poller."""

import pytest

import seawall
from seawall import events
from seawall.core.durations import DAY, SECOND
from seawall.work.execution import Executor
from seawall.work.storage import claims, sweeps
from seawall.work.storage.operations import Batch
from tests.support.calls import Script, eventually, record


class Host:
    """A worker of the queue `q`, whose task `t` takes two seconds and then calls `function`."""

    id = "me"

    def __init__(self, store, clock):
        retry = seawall.Retry("twice", max_attempts=2, wait_duration="1h")
        self.store, self.queue = store, seawall.Queue("q", store, lease="1h", retry=retry)
        self.function, self.released = Script("done"), []
        self.task = self.queue.task(name="t")(lambda: clock.advance(2) or self.function())
        self.release = self.released.extend
        self.wake = self.expect = self.is_ending = lambda *_: False
        self.executor = Executor(2, clock, SECOND, self.wake)
        self.runner = self.queue.create_runner(self)

    def claim(self, inline=1000):
        self.store.execute("UPDATE {jobs} SET run_at = 0")
        claims.promote("q").run(self.store)
        self.runner.take(claims.claim(self.runner.subscription, 1, inline).run(self.store))

    def work(self):
        """Runs one job, and does not store its result yet."""
        self.claim()
        eventually(self.runner.spare)

    def turn(self):
        for add in (self.runner.add_reads, self.runner.add_writes):
            add(batch := Batch())
            if batch:
                batch.send(self.store)()


@pytest.fixture
def host(tmp_path, clock):
    with seawall.connect(tmp_path / "store.db") as store:
        host = Host(store, clock)
        yield host
        host.executor.close()


def test_a_listener_for_successes_alone_hears_of_them_after_the_commit(host):
    seen, job = record(host.queue, events.JobSucceeded), host.task.enqueue()
    host.work()
    assert (seen, host.released, host.runner.due_in()) == ([], [], 0)

    host.turn()

    assert [(it.job, it.task, it.attempt, it.elapsed) for it in seen] == [(job.id, "t", 1, 2)]
    assert (len(host.released), host.runner.spare(), host.runner.due_in()) == (1, 0, None)


def test_the_events_of_a_job_that_waits_fails_and_dies(host):
    job, seen = host.task.enqueue(), record(host.queue)
    later, first, last = seawall.Later(30), ValueError("first"), ValueError("last")
    host.function = Script(later, first, last)

    for _ in range(3):
        host.work(), host.turn()

    deferred, retried, dead = seen
    assert {(each.job, each.task) for each in seen} == {(job.id, "t")}
    assert (deferred.type, deferred.wait, deferred.error) == ("DEFERRED", 30, later)
    assert (retried.type, retried.attempt, retried.wait, retried.error) == ("RETRY", 1, 3600, first)
    assert (dead.type, dead.attempts, dead.error) == ("DEAD", 2, last)


def test_a_result_is_sent_again_after_a_failed_round(host):
    job = host.task.enqueue()
    host.work()
    assert (host.runner.add_writes(Batch()), host.runner.spare()) == (1, 1)

    host.runner.round_failed()
    assert host.runner.due_in() == 0
    host.turn()

    assert (job.result(0), host.function.calls, len(host.released)) == ("done", 1, 1)


def test_a_result_that_comes_after_a_takeover_is_reported_and_dropped(host, caplog):
    job, seen = host.task.enqueue(), record(host.queue)
    host.work()
    host.store.execute("UPDATE {jobs} SET fence = fence + 1, worker = 'another'")

    host.turn()
    assert (seen, host.released, host.runner.spare(), host.runner.due_in()) == ([], [], 1, 0)
    host.turn()

    assert [(it.type, it.job, it.task, it.fence) for it in seen] == [("LEASE_LOST", job.id, "t", 1)]
    assert (job.state, len(host.released), host.runner.spare()) == ("running", 1, 0)
    assert caplog.messages == [
        f"queue 'q' rejected the result of job {job.id} of 't': its lease had expired"
    ]


@pytest.mark.parametrize(("options", "state"), [({"debounce": "1h"}, "ready"), ({}, "delayed")])
def test_only_the_end_of_a_debounced_job_starts_the_next_with_its_key(host, options, state):
    host.task.options(key="k", **options).enqueue()
    host.work()
    waiting = host.task.options(key="k", debounce="1h").enqueue()
    host.store.execute("UPDATE {jobs} SET awaited = 'none' WHERE state = 'delayed'")

    host.turn()

    claims.promote("q").run(host.store)
    assert waiting.state == state


def test_a_job_that_still_waits_for_its_arguments_is_handed_back_at_the_end(host):
    job, seen, runner = host.task.enqueue(), record(host.queue), host.runner
    host.claim(inline=0)
    assert (runner.blocked(), runner.due_in()) == (1, 0)

    runner.abandon()
    host.turn()
    assert (job.state, runner.due_in()) == ("running", None)
    runner.close()
    host.turn()

    assert (job.state, job.record().attempts, host.function.calls) == ("ready", 0, 0)
    assert [(it.type, it.wait, it.error) for it in seen] == [("DEFERRED", 0, None)]
    assert (runner.blocked(), len(host.released)) == (0, 1)


def test_a_sweep_announces_the_jobs_that_it_has_recovered_and_expired(host, caplog):
    lost = host.task.enqueue()
    claims.claim(host.runner.subscription, 1, 0).run(host.store)
    late, seen = host.task.options(expires="1h").enqueue(), record(host.queue)
    host.store.execute("UPDATE {jobs} SET lease_until = 1 WHERE state = 'running'")
    host.store.execute("UPDATE {jobs} SET expires_at = 1 WHERE state = 'ready'")

    host.runner.swept(sweeps.sweep("q", DAY).run(host.store))

    expected = [("RECOVERED", lost.id, "t"), ("EXPIRED", late.id, "t")]
    assert [(it.type, it.job, it.task) for it in seen] == expected
    assert caplog.messages == [f"queue 'q' recovered job {lost.id} of task 't': its lease expired"]


def test_each_unknown_task_is_reported_once_up_to_a_bound(host, monkeypatch, caplog):
    monkeypatch.setattr("seawall.work.queues.runner._MAX_REPORTED", 2)
    seen = record(host.queue, events.QueueUnknownTask)

    for task in "aabc":
        host.runner.found_unknown(task)

    assert ([each.task for each in seen], len(caplog.messages)) == (["a", "b"], 2)
