"""`at`, `debounce`, progress and `job.delete()`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest

import seawall
from seawall.core.durations import DAY
from seawall.stores.sqlite import SqliteStore
from seawall.testing import ManualClock
from seawall.work.jobs.claims import JobResult
from seawall.work.storage import claims
from tests.support.claims import Claimer, intercept
from tests.support.servers import until


def echo(value=None):
    return value


def end_waits(queue):
    queue.store.execute("UPDATE {jobs} SET run_at = 1 WHERE state = 'delayed'")
    claims.promote(queue.name).run(queue.store)


def test_at_is_a_time_in_any_zone(queue):
    task = queue.task(echo)
    moment = datetime(2150, 6, 1, 12, 0, 0, 250_000, timezone(timedelta(hours=5, minutes=45)))
    [future, _] = task.options(at=moment).enqueue_many([1, 2])
    past = task.options(at=datetime.min.replace(tzinfo=UTC)).enqueue(3)
    soon = task.options(at=datetime.now(UTC) + timedelta(milliseconds=30)).enqueue(4)

    with seawall.Worker(queue):
        assert (past.result(60), soon.result(60)) == (3, 4)

    assert (future.state, future.record().run_at) == ("delayed", moment.timestamp())
    assert past.record().run_at == past.record().enqueued_at


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": datetime.fromisoformat("2100-01-01")}, "time zone"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "2200"),
        ({"at": 1_900_000_000}, "datetime"),
        ({"at": datetime.now(UTC), "delay": "1s"}, "only one"),
        ({"debounce": "1s", "key": "k", "delay": "1s"}, "only one"),
        ({"debounce": "1s"}, "needs a key"),
        ({"debounce": "1s", "key": "k", "expires": "1s"}, "longer than the debounce"),
        ({"debounce": "400d", "key": "k"}, "at most"),
    ],
)
def test_options_that_make_no_sense_are_rejected(tmp_path, options, message):
    task = seawall.Queue("q", seawall.connect(tmp_path / "store.db")).task(echo)
    with pytest.raises(seawall.ConfigError, match=message):
        task.options(**options).enqueue()


def test_debounce_keeps_the_newest_arguments_and_frees_the_key_when_the_job_starts(queue):
    task = queue.task(name="task")(lambda value: [value, seawall.current_job().key])
    debounced = task.options(key="k", debounce="1h")
    first, second = debounced.enqueue(1), asyncio.run(debounced.enqueue_async(2))
    other = task.options(key="other", debounce="1h")
    batch = queue.enqueue_many([other.prepare(3), debounced.prepare(4), other.prepare(5)])
    assert (second, second.duplicate, first.duplicate) == (first, True, False)
    assert batch[1:] == [first, batch[0]]

    end_waits(queue)
    seawall.Worker(queue).run_until_idle()

    assert (first.result(0), batch[0].result(0)) == ([4, "k"], [5, "other"])
    assert debounced.enqueue(6) != first


def test_debounce_restarts_the_wait_up_to_ten_waits_in_all(tmp_path):
    clock = ManualClock()
    queue = seawall.Queue("q", SqliteStore(str(tmp_path / "store.db"), clock=clock))
    debounced = queue.task(echo).options(key="k", debounce="10s")
    waits = []
    for _ in range(12):
        record = debounced.enqueue().record()
        waits.append(round(record.run_at - record.enqueued_at))
        clock.advance("9s")

    assert waits == [*range(10, 101, 9), 100]
    claims.promote("q").run(queue.store)
    assert debounced.enqueue().state == "ready"


def test_enqueues_during_a_run_make_one_job_that_starts_after_it(queue):
    debounced = queue.task(echo).options(key="k", debounce="1h")
    worker, first = Claimer(queue.store, "q", ["echo"], "me", DAY), debounced.enqueue(1)
    end_waits(queue)
    [running], _ = worker.exchange(5)

    second = debounced.enqueue(2)
    assert debounced.enqueue(3) == second != first
    end_waits(queue)
    assert worker.exchange(5, [JobResult(running.id, running.fence, "delayed")])[0] == []
    end_waits(queue)
    assert [each.id for each in worker.exchange(5)[0]] == [first.id]

    worker.exchange(0, [JobResult(running.id, running.fence + 1, "succeeded")])
    claims.release_debounced("q", [("echo", "k")]).run(queue.store)
    seawall.Worker(queue).run_until_idle()
    assert second.result(0) == 3


def test_a_revived_job_and_its_successor_do_not_wait_for_each_other(build):
    queue, seen = build(ordered=True), []

    @queue.task
    def save(n):
        seen.append(n)
        if len(seen) == 1:
            raise seawall.PermanentError

    debounced = save.options(partition="a", key="k", debounce="1h")
    debounced.enqueue(1)
    end_waits(queue)
    seawall.Worker(queue).run_until_idle()
    debounced.enqueue(2)
    queue.retry_dead()
    end_waits(queue)
    seawall.Worker(queue).run_until_idle()

    assert seen == [1, 2, 1]


def test_no_debounced_value_is_lost_and_none_overlap_while_workers_run(queue):
    seen, lock = [], threading.Lock()

    @queue.task
    def save(writer, n):
        assert lock.acquire(False)
        seen.append((writer, n))
        threading.Event().wait(0.003)
        lock.release()

    debounced = save.options(key="k", debounce="1ms")
    with seawall.Worker(queue), seawall.Worker(queue), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda writer: [debounced.enqueue(writer, n) for n in range(20)], range(3)))
        debounced.enqueue(9, 9).result(60)

    assert seen[-1] == (9, 9)
    assert all(job.attempts == 1 for job in queue.jobs("succeeded", 100))
    for writer in range(3):
        values = [n for each, n in seen if each == writer]
        assert values == sorted(set(values))


def test_a_full_queue_still_takes_new_arguments_for_a_debounced_job(build):
    queue = build(max_depth=1)
    task = queue.task(echo).options(debounce="1h")
    job = task.options(key="k").enqueue(1)

    assert task.options(key="k").enqueue(2).record().args == [2]
    with pytest.raises(seawall.QueueFull):
        task.options(key="other").enqueue(3)
    assert [each.id for each in queue.jobs("delayed")] == [job.id]


def test_progress_is_visible_during_the_run_and_the_last_is_kept(queue, monkeypatch):
    gate, writes = threading.Event(), []
    intercept(monkeypatch, queue.store, "SET progress", lambda send: writes.append(1) or send())

    @queue.task
    def work():
        job = seawall.current_job()
        for n in range(1001):
            job.progress({"rows": n})
        for bad in ({1}, "x" * 5000):
            with pytest.raises(seawall.InvalidPayload, match="progress"):
                job.progress(bad)
        gate.wait(60)
        job.progress(0.5)
        job.progress(1.0)

    job = work.enqueue()
    assert job.record().progress is None
    with seawall.Worker(queue):
        until(lambda: job.record().progress == {"rows": 1000})
        gate.set()
        job.result(60)

    assert job.record().progress == 1.0
    assert len(writes) < 100


def test_a_worker_that_lost_its_claim_cannot_report_progress(queue):
    job, worker = queue.task(echo).enqueue(), Claimer(queue.store, "q", ["echo"], "me", DAY)
    [old], _ = worker.exchange(1)
    [new], _ = worker.exchange(1, [JobResult(old.id, old.fence, "ready")])

    for claim in (new, old):
        claims.set_progress([(claim.id, claim.fence, str(claim.fence))]).run(queue.store)

    assert job.record().progress == new.fence


def test_delete_removes_a_job_unless_it_is_running(build):
    queue = build()
    task = queue.task(echo)
    done = task.options(key="k").enqueue("private")
    seawall.Worker(queue).run_until_idle()
    running, waiting = task.enqueue(), task.enqueue()
    Claimer(queue.store, "q", ["echo"], "me", DAY).exchange(1)

    assert not build("other").get(done.id).delete()
    assert (done.delete(), done.delete()) == (True, False)
    assert asyncio.run(waiting.delete_async())
    with pytest.raises(seawall.JobRunning):
        running.delete()

    assert queue.store.read("SELECT id FROM {jobs}") == [(running.id,)]
    assert not task.options(key="k").enqueue().duplicate


@pytest.mark.parametrize("end", ["cancel", "delete"])
def test_a_debounced_job_starts_when_the_one_before_it_is_removed(queue, end):
    debounced = queue.task(echo).options(key="k", debounce="1h")
    worker, first = Claimer(queue.store, "q", ["echo"], "me", DAY), debounced.enqueue(1)
    end_waits(queue)
    [running], _ = worker.exchange(5)
    second = debounced.enqueue(2)
    worker.exchange(0, [JobResult(running.id, running.fence, "delayed")])
    queue.store.execute("UPDATE {jobs} SET run_at = run_at + :day", {"day": DAY})
    queue.store.execute("UPDATE {jobs} SET run_at = 1 WHERE id = :id", {"id": second.id})
    claims.promote("q").run(queue.store)
    assert worker.exchange(5)[0] == []

    assert getattr(first, end)()

    claims.promote("q").run(queue.store)
    assert [each.id for each in worker.exchange(5)[0]] == [second.id]


def test_a_debounce_changes_the_revision(queue):
    index = queue.task(name="index")(lambda text: None).options(key="k", debounce="1h")
    job = index.enqueue("seen")
    seen = job.record().revision
    index.enqueue("never seen")

    with pytest.raises(seawall.StateChanged, match="has new arguments"):
        job.cancel(if_revision=seen)

    [(_, revision)] = seawall.work.select_jobs(queue.store, "cancel")
    assert revision == job.record().revision
    assert job.cancel(if_revision=revision)


def test_a_delayed_job_that_is_retried_runs_now_and_keeps_its_place(build):
    slow = seawall.Retry("slow", max_attempts=2, wait_duration="1d")
    queue, calls = build(ordered=True, retry=slow), []

    @queue.task
    def notify(name):
        calls.append((name, seawall.current_job().attempt))
        if len(calls) == 1:
            raise ConnectionError

    first, second = (notify.options(partition="p").enqueue(name) for name in "ab")
    seawall.Worker(queue).run_until_idle(timeout=30)
    assert (first.record().actions[0], second.retry()) == ("retry", False)
    # Only who asks for a delayed job gets it.
    assert queue.retry_dead(first.id) == len(seawall.select_jobs(queue.store, "retry")) == 0
    assert len(seawall.select_jobs(queue.store, "retry", state="delayed")) == 1

    assert (first.retry(by="ada"), first.retry()) == (True, False)
    seawall.Worker(queue).run_until_idle(timeout=30)

    assert calls == [("a", 1), ("a", 2), ("b", 1)]
    assert [(each.action, each.by) for each in seawall.audit_trail(queue.store)] == [
        ("retry", "ada")
    ]
