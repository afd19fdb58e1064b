"""What `enqueue` stores, and what it refuses."""

import asyncio
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import seawall
from seawall import Worker
from tests.support.servers import until
from tests.support.stores import on


def echo(value=None, *rest, loud=False):
    return value


def waiting(queue):
    return [job.args[0] for job in queue.jobs("ready", 10_000)]


def test_a_job_runs_and_returns_its_result(queue, mode):
    task = queue.task(mode.function(echo))
    value = {"text": "é\0\n🌊'", "numbers": [2**80, -0.1, 1.0, True, None]}

    job = mode.method(task, "enqueue", value, loud=True)
    assert job.state == "ready"
    Worker(queue).run_until_idle()

    assert repr(mode.method(queue.get(job.id), "result")) == repr(value)
    assert mode.run(task, 5) == 5
    assert [event.type for event in queue.events] == ["ENQUEUED", "SUCCEEDED"]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([{1: "a"}], {}, "argument value has a key of type int"),
        ([{"a": [float("nan")]}], {}, r"argument value\['a'\]\[0\] is nan"),
        ([1, 2, (3,)], {}, r"argument rest\[1\] is of type tuple"),
        ([], {"loud": b"x"}, "argument loud is of type bytes"),
        ([], {"lout": 1}, "unexpected keyword argument 'lout'"),
        (["x" * 2**20], {}, "argument value is over the limit of 1 MiB"),
        (["x" * 2**19, "x" * 2**19], {}, "arguments is over the limit of 1 MiB"),
    ],
)
def test_bad_arguments_are_rejected_by_name(tmp_path, args, kwargs, message):
    queue = seawall.Queue("q", seawall.connect(tmp_path / "store.db"))
    task = queue.task(echo)
    task.enqueue(0)

    with pytest.raises(seawall.InvalidPayload, match=message):
        task.enqueue(*args, **kwargs)
    assert waiting(queue) == [0]


def test_mistakes_in_a_definition_are_rejected(tmp_path):
    store = seawall.connect(tmp_path / "store.db")
    queue = seawall.Queue("q", store)
    task = queue.task(echo)
    mistakes = {
        "already has a task": lambda: queue.task(echo),
        "generator": lambda: queue.task(lambda: (yield)),
        r"queue.task\(name=": lambda: queue.task("name"),
        "Did you mean max_depth": lambda: seawall.Queue("q", store, maxdepth=1),
        "cannot start with": lambda: seawall.Queue("workflow:trip", store),
        "seawall.connect": lambda: seawall.Queue("q", "jobs.db"),
        "could never run": lambda: task.options(delay=2, expires=1),
        "key is ''": lambda: task.options(key=""),
        "conn is a builtins.object, but must be": lambda: task.options(conn=object()),
        "would be one job": lambda: task.options(key="k").enqueue_many([1, 2]),
        "list of calls": lambda: task.enqueue_many("abc"),
        "has no task": lambda: Worker(seawall.Queue("empty", store)).run(),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(seawall.ConfigError, match=message):
            mistake()


@on("redis")
def test_redis_is_rejected_with_the_reason(store):
    with pytest.raises(seawall.ConfigError, match="lose acknowledged work"):
        seawall.Queue("q", store)


def test_jobs_run_by_priority_and_then_in_order_whatever_their_task(queue):
    ran = []
    one, other = (queue.task(name=name)(lambda n: ran.append(n)) for name in ("one", "other"))
    one.options(priority=-1).enqueue("last")
    other.enqueue_many(range(3))
    one.enqueue(3)
    other.enqueue(4)
    one.options(priority=5).enqueue("first")

    Worker(queue, concurrency=1).run_until_idle()

    assert ran == ["first", 0, 1, 2, 3, 4, "last"]


def test_a_delayed_job_waits_in_the_store(queue):
    task = queue.task(echo)
    soon, late = task.options(delay="200ms").enqueue(1), task.options(delay="30s").enqueue(2)

    with Worker(queue):
        assert soon.result(30) == 1
    Worker(queue).run_until_idle(timeout=20)

    assert soon.record().finished_at - soon.record().enqueued_at >= 0.2
    assert (late.state, late.record().fence) == ("delayed", 0)


def test_an_expired_job_never_starts(queue):
    task = queue.task(echo)
    queue.pause()
    late, patient = task.options(expires="1ms").enqueue(1), task.options(expires="1h").enqueue(2)

    with Worker(queue):
        with pytest.raises(seawall.JobFailed, match="expired"):
            late.result(30)
        queue.resume()
        assert patient.result(30) == 2
    assert late.record().attempts == 0


def test_a_key_gives_one_job_until_it_is_cancelled_or_forgotten(build):
    queue = build()
    task, other = queue.task(echo).options(key="order-17"), queue.task(name="other")(echo)
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(task.enqueue, range(16)))
    assert len(set(jobs)) == sum(not job.duplicate for job in jobs) == 1
    assert not other.options(key="order-17").enqueue().duplicate

    assert jobs[0].cancel()
    second = task.enqueue("second")
    Worker(queue).run_until_idle()
    assert task.enqueue("third").result(0) == "second"

    forgetful = build(retention=0)
    forgetful.task(echo)
    Worker(forgetful).run_until_idle()
    with pytest.raises(seawall.JobNotFound, match="retention"):
        second.result()
    assert not task.enqueue("fourth").duplicate


def test_many_jobs_are_stored_together_or_not_at_all(queue, mode):
    task = queue.task(echo)
    with pytest.raises(seawall.InvalidPayload):
        mode.method(task, "enqueue_many", [1, {2}])
    with pytest.raises(seawall.InvalidPayload, match="100,000 jobs and 32 MiB"):
        mode.method(task, "enqueue_many", itertools.repeat("x" * 500_000))

    assert mode.method(task, "enqueue_many", []) == []
    mode.method(task, "enqueue_many", ["a", ("b", 2), ["c"]])
    keyed = [task.options(key=key).prepare(key) for key in "ded"]
    jobs = mode.method(queue, "enqueue_many", keyed)

    assert waiting(queue) == ["a", "b", ["c"], "d", "e"]
    assert jobs[0] == jobs[2] != jobs[1]


def test_concurrent_enqueues_share_commits(queue, monkeypatch):
    task, commits, batch = queue.task(echo), [], queue.store.batch
    task.enqueue(-1)
    monkeypatch.setattr(
        queue.store, "batch", lambda *a, **k: (commits.append(1), batch(*a, **k))[1]
    )

    async def burst():
        return await asyncio.gather(*map(task.enqueue_async, range(600)))

    jobs = asyncio.run(burst())

    assert len(commits) < 300
    assert waiting(queue) == list(range(-1, 600))
    assert jobs[77].record().args == [77]


def test_threads_that_enqueue_together_lose_no_job(queue):
    with ThreadPoolExecutor(16) as pool:
        jobs = list(pool.map(queue.task(echo).enqueue, range(500)))

    assert {job.id: job.args[0] for job in queue.jobs("ready", 1000)} == {
        job.id: n for n, job in enumerate(jobs)
    }


def test_max_depth_holds_across_producers(build, sql_site):
    tasks = [build(store=sql_site.connect(), max_depth=25).task(echo) for _ in range(3)]

    def offer(n):
        try:
            return tasks[n % 3].enqueue(n)
        except seawall.QueueFull:
            return None

    with ThreadPoolExecutor(12) as pool:
        accepted = [n for n, job in enumerate(pool.map(offer, range(90))) if job]

    assert len(accepted) == 25
    assert sorted(waiting(tasks[0].queue)) == accepted


def test_a_full_queue_rejects_or_waits(build, mode):
    queue = build(max_depth=2)
    task = queue.task(echo)
    kept = task.options(key="k").enqueue(0)
    with pytest.raises(seawall.QueueFull, match="max_depth is 2"):
        task.enqueue_many([1, 2])
    task.enqueue(1)
    with pytest.raises(seawall.QueueFull):
        mode.method(task.options(wait="30ms"), "enqueue", 2)
    with pytest.raises(seawall.ConfigError, match="never fit"):
        task.enqueue_many(range(3))
    assert task.options(key="k").enqueue(0) == kept

    with Worker(queue):
        jobs = [mode.method(task.options(wait="30s"), "enqueue", n) for n in range(6)]
        assert [job.result(30) for job in jobs] == list(range(6))


@pytest.fixture
def conn(sql_site, sql_store):
    """The application's own connection, with rows that are not tuples."""
    if sql_site.server is None:
        conn = sqlite3.connect(sql_store.path)
        conn.row_factory = lambda cursor, row: {"row": row}
    else:
        import psycopg

        conn = psycopg.connect(sql_site.url, row_factory=psycopg.rows.dict_row)
    with closing(conn):
        conn.execute(f"CREATE TABLE orders_{sql_site.namespace} (n BIGINT)")
        conn.commit()
        yield conn


@pytest.mark.parametrize("max_depth", [None, 5000])
def test_a_job_commits_with_the_callers_transaction(build, conn, sql_site, mode, max_depth):
    queue = build(max_depth=max_depth)
    task = queue.task(echo).options(conn=conn)

    for value, end in (("dropped", conn.rollback), ("kept", conn.commit)):
        conn.execute(f"INSERT INTO orders_{sql_site.namespace} VALUES (1)")
        mode.method(task.options(key=value, priority=3), "enqueue", value)
        assert waiting(queue) == []
        end()
    mode.method(task, "enqueue_many", ["dropped", "too"])
    conn.rollback()

    assert waiting(queue) == ["kept"]


@on("postgres")
def test_an_async_transaction_holds_up_no_other_producer(site, store):
    import psycopg

    queue = seawall.Queue("q", store, max_depth=10)
    task = queue.task(echo)

    async def main():
        async with await psycopg.AsyncConnection.connect(site.url) as conn:
            await task.options(conn=conn).enqueue_async("joined")
            await task.enqueue_async("alone")
            assert waiting(queue) == ["alone"]
            with pytest.raises(seawall.ConfigError, match="_async"):
                task.options(conn=conn).enqueue("blocking")

    asyncio.run(main())
    assert sorted(waiting(queue)) == ["alone", "joined"]


@on("sqlite")
def test_a_connection_to_another_file_is_rejected(store, tmp_path):
    task = seawall.Queue("q", store).task(echo)

    other = sqlite3.connect(tmp_path / "other.db")

    with closing(other), pytest.raises(seawall.ConfigError, match=r"open on .*other\.db"):
        task.options(conn=other).enqueue()


def test_a_deposed_leader_hands_out_no_work(queue, sql_store):
    task = queue.task(echo)

    election = seawall.LeaderElection("cron", sql_store, lease="60s")

    with pytest.raises(seawall.LeadershipLost, match="stored nothing"), election.lead() as term:
        task.options(term=term).enqueue("current")
        # As the store sees it after a takeover of which the leader has not heard.
        sql_store.execute("UPDATE {leases} SET fence = fence + 1, bid = 'successor'")
        assert term.active
        task.options(term=term).enqueue_many(["stale", "too"])

    assert waiting(queue) == ["current"]


@on("sqlite")
def test_a_term_that_has_ended_or_is_of_another_store_stores_nothing(site, store, monkeypatch):
    task = seawall.Queue("q", store).task(echo)
    with (
        seawall.LeaderElection("cron", store).lead() as term,
        seawall.connect(site.url, namespace="other") as other,
        pytest.raises(seawall.ConfigError, match="cannot check its fence"),
    ):
        seawall.Queue("q", other).task(echo).options(term=term)
    monkeypatch.setattr(store, "batch", None)

    with pytest.raises(seawall.LeadershipLost):
        task.options(term=term).options(priority=1).enqueue()


@on("sqlite")
def test_a_wait_for_room_pauses_between_its_tries(store, clock, monkeypatch):
    monkeypatch.setattr("seawall.work.poll.SYSTEM_CLOCK", clock)
    task = seawall.Queue("q", store, max_depth=1).task(echo)
    task.enqueue()

    for enqueue in (
        task.queue.enqueue_many,
        lambda it: asyncio.run(task.queue.enqueue_many_async(it)),
    ):
        with pytest.raises(seawall.QueueFull):
            enqueue([task.prepare()])
    with pytest.raises(seawall.QueueFull):
        task.enqueue()
    with pytest.raises(seawall.QueueFull):
        task.options(wait="4ms").enqueue()

    assert clock.sleeps == [0.002, 0.002]


def test_waiting_for_a_result_times_out(queue, mode):
    job = queue.task(echo).enqueue()

    with pytest.raises(TimeoutError, match="did not finish in 20ms"):
        mode.method(job, "result", "20ms")


def test_stats_count_every_state(queue):
    task = queue.task(echo)
    fails = queue.task(name="fails")(lambda: 1 / 0)
    task.enqueue_many(range(6))
    fails.enqueue()
    Worker(queue).run_until_idle()
    task.enqueue_many(range(3))
    task.options(delay="1h").enqueue()

    stats = until(lambda: (stats := queue.stats()).oldest_age > 0.01 and stats)

    assert (stats.depth, stats.ready, stats.delayed, stats.running, stats.dead) == (4, 3, 1, 0, 1)
    assert (stats.arrival_rate, stats.success_rate, stats.death_rate) == (10 / 60, 6 / 60, 1 / 60)
    assert stats.ready_by_task == {"echo": 3}
