"""Who waits for whom when jobs and runs are added, and for how long."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

import seawall
from seawall import Worker
from seawall.work.queues import producer
from seawall.work.storage import inserts, run_deletion
from seawall.work.workflow import supervisor
from tests.support.servers import until
from tests.support.stores import on

IO_COUNTERS = Path("/proc/self/io")
WAITING = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"


def echo(value=None):
    return value


def pay(amount):
    if amount < 0:
        raise seawall.PermanentError("not an amount")
    job = seawall.current_job()
    return [amount, job.id, job.attempt]


def make_workflow(store, **settings):
    workflow = seawall.Workflow("w", store, **settings)
    workflow.step(name="a")(lambda ctx: ctx.input)
    return workflow


@pytest.mark.parametrize("max_depth", [None, 10])
def test_a_dead_jobs_key_runs_it_again_under_its_id(build, mode, max_depth):
    queue = build(max_depth=max_depth)
    task = queue.task(pay).options(key="order-1")
    dead = task.enqueue(-1)
    Worker(queue).run_until_idle()

    again = mode.method(task, "enqueue", 5)

    assert (again.id, again.duplicate, again.state) == (dead.id, False, "ready")
    assert task.enqueue(6).duplicate
    Worker(queue).run_until_idle()
    assert dead.result() == [5, dead.id, 1]
    assert [event.type for event in queue.events].count("ENQUEUED") == 2


def test_a_batch_runs_a_dead_job_again_once_and_with_the_new_options(queue):
    task = queue.task(pay)
    dead = task.options(key="a").enqueue(-1)
    Worker(queue).run_until_idle()

    first, other, second = queue.enqueue_many(
        task.options(key=key, delay="1h", priority=3).prepare(n) for n, key in enumerate("aba")
    )

    assert first == second == dead != other
    assert [job.duplicate for job in (first, other, second)] == [False, False, True]
    record = dead.record()
    assert (record.state, record.args, record.priority) == ("delayed", [0], 3)


def test_of_producers_that_race_for_a_dead_job_one_runs_it_again(build, sql_site):
    queue = build()
    dead = queue.task(pay).options(key="a").enqueue(-1)
    Worker(queue).run_until_idle()
    tasks = [build(store=sql_site.connect()).task(pay).options(key="a") for _ in range(6)]

    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(lambda n: tasks[n].enqueue(n), range(6)))

    assert set(jobs) == {dead}
    assert [n for n, job in enumerate(jobs) if not job.duplicate] == dead.record().args


def test_a_dead_job_stays_dead_if_the_queue_is_full(build):
    queue = build(max_depth=1)
    task = queue.task(pay)
    dead = task.options(key="a").enqueue(-1)
    Worker(queue).run_until_idle()
    waiting = task.options(key="b").enqueue(1)

    for key in "ac":
        with pytest.raises(seawall.QueueFull):
            task.options(key=key).enqueue(2)

    assert task.options(key="b").enqueue(3) == waiting
    assert (dead.state, dead.record().args, queue.stats().depth) == ("dead", [-1], 1)


@on("postgres")
def test_a_dead_job_runs_again_only_if_the_transaction_commits(site, store):
    queue = seawall.Queue("q", store)
    task = queue.task(pay).options(key="a")
    dead = task.enqueue(-1)
    Worker(queue).run_until_idle()

    with psycopg.connect(site.url) as conn:
        assert task.options(conn=conn).enqueue(1) == dead
        conn.rollback()
        assert dead.state == "dead"
        task.options(conn=conn).enqueue(2)

    assert (dead.state, dead.record().args) == ("ready", [2])


@on("postgres")
def test_a_key_in_an_open_transaction_holds_up_only_that_key(site, store):
    task = seawall.Queue("q", store, max_depth=100).task(echo)
    task.enqueue()

    with psycopg.connect(site.url) as conn, ThreadPoolExecutor(20) as pool:
        first = task.options(conn=conn, key="k").enqueue()
        repeats = [pool.submit(task.options(key="k").enqueue) for _ in range(20)]
        until(lambda: store.read(WAITING))
        task.enqueue()
        task.options(key="other").enqueue()
        task.options(conn=conn).enqueue()
        assert len(store.read(WAITING)) == 1
        assert not any(repeat.done() for repeat in repeats)
        conn.commit()

        assert {repeat.result() for repeat in repeats} == {first}
    assert task.queue.stats().depth == 5


@on("postgres")
def test_the_first_start_in_an_open_transaction_holds_up_nobody(site, store):
    impatient = "-c lock_timeout=1s"
    with psycopg.connect(site.url) as one, psycopg.connect(site.url, options=impatient) as other:
        uncommitted = make_workflow(store).start(1, conn=one)
        trip = make_workflow(site.connect())
        runs = [trip.start(2), trip.start(3, conn=other)]
        other.commit()
        Worker(trip).run_until_idle(timeout=60)
        assert [run.status for run in runs] == ["completed"] * 2

    assert uncommitted.status == "pending"


@on("postgres")
def test_a_repeatable_read_transaction_does_not_conflict_with_workers(site, store):
    trip, queue = make_workflow(store), seawall.Queue("q", store)
    task = queue.task(echo).options(key="k")
    earlier, job = trip.start(1, id="earlier"), task.enqueue()

    with psycopg.connect(site.url) as conn:
        conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        conn.execute("SELECT 1")
        Worker(trip, queue).run_until_idle(timeout=60)

        new = make_workflow(store).start(2, conn=conn)
        assert trip.start(1, id="earlier", conn=conn) == earlier
        assert task.options(conn=conn).enqueue() == job

    assert (earlier.status, new.status) == ("completed", "pending")


def test_each_run_follows_the_retention_of_its_own_version(sql_store):
    versions = [
        make_workflow(sql_store, version=n, retention=retention)
        for n, retention in enumerate(("30d", 0, "30d"), 1)
    ]
    for version in versions:
        version.start()

    with seawall.LeaderElection(supervisor.ELECTION, sql_store).lead() as term:
        Worker(*versions).run_until_idle(timeout=60)
        run_deletion.prune(sql_store, (term.name, term.fence))

    assert sorted(run.version for run in versions[0].runs()) == [1, 3]


@on("sqlite")
@pytest.mark.parametrize("key", [None, "k"])
def test_an_enqueue_that_can_start_no_thread_does_not_block_the_next(store, monkeypatch, key):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    task = seawall.Queue("q", store).task(echo).options(key=key)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError):
            asyncio.run(task.enqueue_async(1))

    task.enqueue(2)
    asyncio.run(task.enqueue_async(3))

    assert [job.args for job in task.queue.jobs("ready")] == [[2], [3]][: 1 if key else 2]


@on("sqlite")
def test_enqueues_behind_a_commit_that_timed_out_do_not_wait_for_another(store, monkeypatch):
    queue = seawall.Queue("q", store)
    task, commits = queue.task(echo), []

    def silent(*_):
        commits.append(1)
        until(lambda: len(queue._producer._pending) == 10)
        raise seawall.StoreUnavailable("it did not answer")

    async def enqueue_all():
        first = asyncio.ensure_future(task.enqueue_async())
        while not commits:
            await asyncio.sleep(0.01)
        others = [task.enqueue_async() for _ in range(10)]
        return await asyncio.gather(first, *others, return_exceptions=True)

    monkeypatch.setattr(inserts, "add", silent)
    monkeypatch.setattr(producer, "_TIMED_OUT_AFTER", 0)

    assert {type(each) for each in asyncio.run(enqueue_all())} == {seawall.StoreUnavailable}
    assert commits == [1]


@on("sqlite")
@pytest.mark.skipif(not IO_COUNTERS.exists(), reason="needs Linux's counters")
def test_large_finished_jobs_cost_small_ones_nothing(store):
    def bytes_read():
        return int(IO_COUNTERS.read_text().split()[1])

    queue = seawall.Queue("q", store)
    large, small = queue.task(name="large")(lambda text: None), queue.task(echo)
    large.enqueue_many(["x" * 1_000_000] * 20)
    Worker(queue).run_until_idle()

    before = bytes_read()
    for n in range(20):
        small.enqueue(n)
    Worker(queue).run_until_idle()

    assert bytes_read() - before < 2_000_000
