"""What a queue says about its jobs: handles, records, lists, statistics and events."""

import dataclasses
import sqlite3
import time
from datetime import UTC, datetime, timedelta

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.sqlite import SqliteStore
from seawall.work import apply_to_jobs, group_dead_jobs, loads, search_jobs
from seawall.work.jobs import actions, records, summaries
from seawall.work.jobs.claims import JobResult
from seawall.work.queues import producer
from seawall.work.storage.schema import JOBS
from tests.support.claims import Claimer

TIMES = "run_at", "enqueued_at", "finished_at", "lease_until"


def age(store, seconds):
    """Makes all that has happened `seconds` older."""
    shifts = ", ".join(f"{each} = {each} - {seconds * SECOND}" for each in TIMES)
    store.execute(f"UPDATE {{jobs}} SET {shifts}")


def end(queue, job, state, error=None, lease=3600 * SECOND):
    """Claims `job`, the only ready one of its task, and leaves it in `state`."""
    worker = Claimer(queue.store, queue.name, [job.record().task], "w", lease)
    [claim], _ = worker.exchange(1)
    if state != "running":
        worker.exchange(0, [JobResult(claim.id, claim.fence, state, error=error)])
    return job


def task(queue, name="work"):
    return queue.task(name=name)(lambda *args, **kwargs: None)


def test_a_handle_in_both_modes(queue, mode):
    work = task(queue)
    first, second = mode.method(work, "enqueue_many", [1, (2, 3)])
    [third] = mode.method(queue, "enqueue_many", [work.prepare(key=4)])

    calls = [mode.method(job, "record") for job in (first, second, third)]
    assert [(it.args, it.kwargs) for it in calls] == [([1], {}), ([2, 3], {}), ([], {"key": 4})]
    assert [mode.method(first, "cancel") for _ in range(2)] == [True, False]
    assert [mode.method(second, "delete") for _ in range(2)] == [True, False]
    assert [(it.type, it.job, it.task) for it in queue.events[3:]] == [
        ("CANCELLED", first.id, "work")
    ]
    with pytest.raises(seawall.JobFailed, match=r"is cancelled$") as raised:
        mode.method(first, "result")
    assert raised.value.record.id == first.id
    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        mode.method(third, "result", "2ms")
    assert (raised.value.limit, raised.value.policy) == (0.002, "q")


def test_a_handle_is_its_id_in_its_queue(queue, build):
    work = task(queue)
    job, other = work.enqueue(), work.enqueue()

    assert len({job, work.get(job.id), queue.get(job.id), other}) == 2
    assert (job != job.id, job != other, queue.get(job.id).duplicate) == (True, True, False)
    assert (repr(job), repr(work)) == (f"<Job {job.id} of queue 'q'>", "<Task 'work' of queue 'q'>")
    assert (repr(queue).startswith("<Queue 'q' in "), dict(queue.tasks)) == (True, {"work": work})
    for ask in (seawall.Job.record, seawall.Job.result, seawall.Job.cancel):
        with pytest.raises(seawall.JobNotFound, match="queue 'other' has no job"):
            ask(build("other").get(job.id))
    assert (build("other").get(job.id).delete(), job.state) == (False, "ready")


def test_a_record_and_a_context_have_every_field(queue):
    @queue.task
    def work(number, unit):
        job = seawall.current_job()
        job.progress({"done": 1})
        return [repr(job), job.queue, job.key, job.partition, job.scheduled_for, dict(job.metadata)]

    job = work.options(key="k", partition="p", priority=3, delay="1h").enqueue(1, unit="kg")
    age(queue.store, 7200)
    seawall.Worker(queue).run_until_idle(60)

    record = job.record()
    seen = [f"<JobContext {job.id} task='work' attempt=1>", "q", "k", "p", None, {}]
    assert dataclasses.astuple(record)[:7] == (
        job.id,
        "q",
        "work",
        "succeeded",
        [1],
        {"unit": "kg"},
        seen,
    )
    assert (record.run_at - record.enqueued_at) == pytest.approx(3600, abs=1)
    assert (record.finished_at, record.run_at + 3600) == pytest.approx((time.time(),) * 2, abs=60)
    assert (record.priority, record.attempts, record.fence, record.key) == (3, 1, 1, "k")
    assert (record.partition, record.progress, record.actions) == ("p", {"done": 1}, ["delete"])
    assert (record.error, record.traceback, record.scheduled_for) == (None, None, None)
    assert 0 < queue.events[-1].elapsed < 60


@pytest.fixture
def crowded(queue, build):
    """Jobs in each state from 1000 s ago, more from 30 s ago, and some in another queue."""
    other = build("other")
    for each in (queue, other):
        for name in ("work", "mail", "ends"):
            task(each, name)
    for seconds, count in ((970, 1), (30, 2)):
        for each in (queue, other)[:count]:
            work, mail, ends = each.tasks.values()
            for state in ("succeeded", "dead", "succeeded", "running") * count:
                end(each, ends.options(partition=None).enqueue(), state, f"OSError: {seconds}")
            work.options(partition="p").enqueue_many(range(count))
            mail.options(partition="p", delay="1h").enqueue_many(range(2 * count))
            mail.options(partition=str(count)).enqueue()
        age(queue.store, seconds)
    return queue


def test_statistics(crowded):
    crowded.pause()
    stats, other = records.queue_stats(crowded.store)[::-1]

    assert dataclasses.astuple(stats)[:7] == ("q", True, 11, 5, 6, 3, 3)
    assert (stats.ready_by_task, stats.revision) == ({"work": 3, "mail": 2}, "1")
    assert (stats.oldest_age, other.oldest_age) == pytest.approx((1010, 40), abs=10)
    rates = stats.arrival_rate, stats.success_rate, stats.death_rate
    assert ([round(60 * each) for each in rates], other.paused) == ([11, 4, 2], False)
    assert [dataclasses.astuple(each) for each in crowded.partitions(2)] == [
        *(("p", 3, 6, 0), ("1", 1, 0, 0))
    ]


def test_the_load_of_each_queue(crowded):
    crowded.tasks["mail"].options(delay=1).enqueue()
    end(crowded, crowded.tasks["ends"].enqueue(), "running", lease=SECOND)
    age(crowded.store, 2)
    crowded.pause()

    other, load = loads.read_load(crowded.store).queues

    counts = load.ready, load.delayed, load.running, load.dead, load.due, load.without_worker
    assert counts == tuple(map(loads.Count, (5, 7, 4, 3, 7, 7)))
    assert (load.paused, load.revision, load.workers, other.paused) == (True, "1", 0, False)
    assert (load.oldest_age, load.success_rate * 60) == (pytest.approx(1012, abs=10), 4)
    assert load.unserved == {"work": (3, False), "mail": (2, False)}
    assert loads.Count.total([loads.Count.of(2, 2), loads.Count.of(1, 2)]) == (3, True)
    assert (bool(loads.Count()), loads.Count().at_least) == (False, False)


def test_only_so_many_queues_are_read(crowded, monkeypatch):
    monkeypatch.setattr(loads, "MAX_SOURCES", 1)
    load = loads.read_load(crowded.store)

    assert ([each.name for each in load.queues], load.unread) == (["other"], 1)


def test_lists_and_groups(crowded):
    store, dead = crowded.store, crowded.jobs("dead")
    [group] = group_dead_jobs(store, queue="q")
    sizes, left_out = summaries.largest_partitions(store, "q", 2, None, 100)

    assert [it.error for it in dead] == ["OSError: 30", "OSError: 30", "OSError: 970"]
    assert dataclasses.astuple(group) == (
        *("q", "ends", "OSError", 3, dead[2].finished_at, dead[0].finished_at),
        *(dead[0].id, "OSError: 30", {"OSError: 30": 2, "OSError: 970": 1}),
    )
    assert [it.count for it in group_dead_jobs(store)] == [3, 2]
    assert group_dead_jobs(store, max_scanned=2).partial
    assert (sizes.items[0], left_out, sizes.scanned) == (("q", "p", 3, 6, 0, False), 1, 11)
    assert len(crowded.jobs("ready", limit=2)) == len(crowded.search(task="mail", limit=2)) == 2
    assert len(search_jobs(store, state="dead", since=time.time() - 500)) == 4


def test_actions_on_many_jobs_count_those_that_changed(crowded, monkeypatch):
    for module in ("jobs.actions", "storage.job_actions"):
        monkeypatch.setattr(f"seawall.work.{module}.SWEEP_SIZE", 2)
    ready = crowded.jobs("ready")
    wanted = [(it.id, it.revision) for it in ready[1:]] + [(ready[0].id, "dead-1"), ("\0", None)]

    assert sorted(apply_to_jobs(crowded.store, "cancel", wanted)) == sorted(
        it.id for it in ready[1:]
    )
    assert (crowded.purge("cancelled"), crowded.retry_dead(), crowded.retry_dead("none")) == (
        4,
        3,
        0,
    )
    assert [crowded.resume(), crowded.pause(), crowded.pause(), crowded.resume()] == [0, 1, 0, 1]
    assert (crowded.stats().ready, records.stats_of(crowded.store, "other").dead) == (4, 2)


def test_an_action_from_an_old_view_says_what_has_happened_since(queue):
    job = end(queue, task(queue).enqueue(), "dead")
    seen = job.record().revision

    def conflict():
        with pytest.raises(seawall.StateChanged) as raised:
            queue.retry_dead(job.id, if_revision=seen)
        return str(raised.value).replace(f"job {job.id} of queue 'q'", "it")

    queue.retry_dead(job.id, if_revision=seen)
    assert conflict().startswith("Already retried: it is ready now")
    end(queue, job, "dead")
    assert conflict().startswith("Already retried: it has run again, and is dead now")
    job.delete()
    assert conflict().startswith("Already changed: it is gone")
    queue.pause(if_revision="0")
    with pytest.raises(seawall.StateChanged, match="Already paused"):
        queue.pause(if_revision="0")
    assert not queue.pause(if_revision="1")
    assert queue.resume(if_revision="1")
    with pytest.raises(seawall.StateChanged, match="Already resumed"):
        queue.resume(if_revision="1")


def test_reading_an_unused_store_creates_nothing(queue):
    store = queue.store
    lists = [queue.jobs("dead"), queue.partitions(), records.queue_stats(store), queue.search()]
    lists += [records.workflow_backlogs(store), seawall.work.list_workers(store)]
    lists += [apply_to_jobs(store, "retry", [("1", None)]), loads.read_load(store).queues]

    assert (list(map(list, lists)), queue.purge("dead"), queue.stats().depth) == ([[]] * 8, 0, 0)
    assert (queue.retry_dead("1"), store.has(JOBS), loads.read_load(store).unread) == (0, False, 0)
    with pytest.raises(seawall.JobNotFound):
        queue.get("1").record()
    with pytest.raises(seawall.JobNotFound):
        queue.get("1").result()
    assert (queue.retry_dead("\0"), records.find_job(store, "\0")) == (0, None)


MISTAKES = {
    "debounce needs a key": lambda work: work.options(debounce=1).enqueue(),
    "at most 365d": lambda work: work.options(debounce=timedelta(days=365, seconds=1)),
    "longer than the debounce": lambda work: work.options(debounce=5, expires=5),
    "longer than the delay": lambda work: work.options(delay=5, expires=5),
    "not to each job": lambda work: work.options(wait=1).prepare(),
    "wait cannot be used with conn": lambda work: work.options(wait=1, conn=sqlite3.connect("")),
    "term is": lambda work: work.options(term=1),
    "before the year 2200": lambda work: work.options(at=datetime(2200, 1, 1, tzinfo=UTC)),
    "1 to 255 characters": lambda work: work.queue.task(name="x" * 256)(print),
    "has 400 tasks": lambda work: [task(work.queue, str(n)) for n in range(400)],
    "and kwargs a dict": lambda work: work.schedule(every=1, kwargs=[1]),
    "is not the name": lambda work: actions.set_paused(work.queue.store, "a\0", True),
    "would be one job": lambda work: work.options(key=1).enqueue_many([1]),
    "not a str": lambda work: work.enqueue_many("ab"),
    "up to 100,000 jobs": lambda work: work.enqueue_many(range(4)),
    "and 32 MiB": lambda work: work.enqueue_many(["x" * 50] * 2),
    "a job for queue .q. cannot": lambda work: seawall.Queue("b", work.queue.store).enqueue_many(
        [work.prepare()]
    ),
    "needs the id": lambda work: work.queue.retry_dead(if_revision="dead-1"),
    "cannot be purged": lambda work: work.queue.purge("running"),
    "only dead jobs": lambda work: group_dead_jobs(work.queue.store, state="ready"),
    "not the name of a queue": lambda work: records.stats_of(work.queue.store, "workflow:a"),
    "action must be": lambda work: apply_to_jobs(work.queue.store, "run", []),
    "cannot have wait": lambda work: work.options(wait=1).schedule(every=1),
    "count": lambda work: work.schedule(every=1).upcoming(-1),
    "takes a function": lambda work: work.queue.task("name"),
    "takes queues and workflows": lambda work: seawall.Worker(work),
    "at least one": lambda work: seawall.Worker(),
    "has no task": lambda work: seawall.Worker(seawall.Queue("b", work.queue.store)).run(),
    r"from seawall.connect\(url\)": lambda work: seawall.Queue("b", "sqlite:///a.db"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(tmp_path, monkeypatch, message):
    monkeypatch.setattr(producer, "MAX_ENQUEUED_JOBS", 3)
    monkeypatch.setattr(producer, "MAX_ENQUEUED_CHARACTERS", 100)
    with (
        seawall.connect(tmp_path / "a.db") as store,
        pytest.raises(seawall.ConfigError, match=message),
    ):
        MISTAKES[message](task(seawall.Queue("q", store)))


class TestOnAManualClock:
    @pytest.fixture
    def queue(self, tmp_path, clock):
        clock.advance(1000)
        with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
            yield seawall.Queue("q", store)

    def test_the_oldest_age_is_that_of_the_oldest_tasks_job(self, queue, clock):
        task(queue, "old").enqueue(), clock.advance(0.25), task(queue, "new").enqueue()

        [load] = loads.read_load(queue.store).queues

        assert (queue.stats().oldest_age, load.oldest_age) == (0.25, 0.25)

    @pytest.mark.parametrize(("seconds", "rate"), [(3, 500), (0, 1_500_000)])
    def test_a_fast_queues_rate_comes_from_the_jobs_that_were_counted(
        self, queue, clock, seconds, rate
    ):
        task(queue).enqueue()
        copies = "FROM {jobs}, {each copies(n BIGINT)} AS c"
        queue.store.execute(
            f"""INSERT INTO {{jobs}} (id, queue, task, state, run_at, enqueued_at, finished_at)
            SELECT id || n, queue, task, 'succeeded', 0, 0, run_at {copies}""",
            {"copies": [(n,) for n in range(1500)]},
        )
        clock.advance(seconds)

        assert loads.read_load(queue.store).queues[0].success_rate == rate

    def test_many_tasks_are_counted_less_far_than_other_jobs(self, queue, monkeypatch):
        monkeypatch.setattr("seawall.work.storage.loads.limit_per_task", lambda rows: 2)
        work = task(queue)
        work.enqueue_many(range(3)), work.options(delay=1).enqueue_many(range(3))

        [load] = loads.read_load(queue.store).queues

        assert (load.ready, load.delayed, load.unserved) == (
            (2, True),
            (3, False),
            {"work": (2, True)},
        )

    def test_workflows_are_listed_apart_from_queues(self, queue, monkeypatch):
        monkeypatch.setattr(loads, "MAX_SOURCES", 1)
        task(queue).enqueue()
        for name in "ab":
            (workflow := seawall.Workflow(name, queue.store)).step(name="a")(lambda ctx: None)
            workflow.start()

        names = [each.name for each in records.workflow_backlogs(queue.store)]

        assert (names, loads.read_load(queue.store).unread) == (["workflow:a", "workflow:b"], 1)

    def test_the_longest_names_waits_and_priorities_are_taken(self, queue):
        work = task(queue, "x" * 255)

        work.options(key="k", debounce="365d").enqueue()
        work.options(at=datetime(2199, 12, 31, tzinfo=UTC), priority=-1_000_000).enqueue()

        assert queue.stats().delayed == 2

    def test_a_dead_job_that_is_retried_while_its_result_is_read_has_not_failed(
        self, queue, monkeypatch
    ):
        job, find = end(queue, task(queue).enqueue(), "dead"), records.find_job
        monkeypatch.setattr(records, "find_job", lambda *args: queue.retry_dead() and find(*args))

        for _ in range(2):
            with pytest.raises(TimeoutError):
                job.result(0)
