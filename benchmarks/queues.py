"""The queue beside huey on SQLite and pgqueuer on PostgreSQL, all flushing every commit.

Rivals take turns on one disk and one server, each round on empty tables, and medians are compared.

- Enqueue: one producer, which waits for each job's own commit.
- Drain: one worker process and jobs that do nothing, timed from the first job's start to the last
  one's. seawall has its default concurrency on SQLite. huey is its consumer's inner loop on one
  thread, where it is fastest; it deletes a job before running it and stores no result. pgqueuer has
  asyncpg, uvloop, analyzed tables and its default batch of 10, for which it needs room for at least
  20 jobs; seawall gets the same 20, and a coroutine function too.
- Latency: from before `enqueue` until the job starts in another process, which has been idle for
  0.1 to 0.2 s.
"""

import asyncio
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median

import seawall
from benchmarks.harness import Figure, take_turns
from tests.support.servers import Postgres

JOBS = 3000
ROUNDS = 5

_numbers = itertools.count()


class Round:
    """What one rival did in one round."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.enqueue_rate = self.commits_per_job = 0.0

    def time_enqueues(self, began: float) -> None:
        self.enqueue_rate = JOBS / (time.perf_counter() - began)

    @property
    def drain_rate(self) -> float:
        assert len(self.starts) == JOBS
        return (JOBS - 1) / (self.starts[-1] - self.starts[0])


def _seawall(url: str) -> Round:
    done, commits = Round(), itertools.count()
    with seawall.connect(url, namespace=f"round{next(_numbers)}") as store:
        queue = seawall.Queue("bench", store)

        def plain(n: int) -> None:
            done.starts.append(time.perf_counter())

        async def coroutine(n: int) -> None:
            done.starts.append(time.perf_counter())

        on_sqlite = store.engine == "sqlite"
        task = queue.task(plain if on_sqlite else coroutine)
        queue.resume()  # Makes the tables.
        began = time.perf_counter()
        for n in range(JOBS):
            task.enqueue(n)
        done.time_enqueues(began)

        batch = store.batch
        store.batch = lambda *args, **kwargs: (next(commits), batch(*args, **kwargs))[1]
        seawall.Worker(queue, concurrency=8 if on_sqlite else 20).run_until_idle()
        done.commits_per_job = next(commits) / JOBS
    return done


def _huey(path: str) -> Round:
    from huey import SqliteHuey

    done, huey = Round(), SqliteHuey(filename=path, fsync=True)

    @huey.task()
    def plain(n: int) -> None:
        done.starts.append(time.perf_counter())

    began = time.perf_counter()
    for n in range(JOBS):
        plain(n)
    done.time_enqueues(began)
    while (task := huey.dequeue()) is not None:
        huey.execute(task)
    huey.storage.close()
    return done


async def _pgqueuer(url: str) -> Round:
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    done, connection = Round(), await asyncpg.connect(url)
    queries = Queries(AsyncpgDriver(connection))
    await queries.install()
    began = time.perf_counter()
    for n in range(JOBS):
        await queries.enqueue("coroutine", b"%d" % n)
    done.time_enqueues(began)
    await connection.execute("ANALYZE pgqueuer")
    manager = QueueManager(queries)

    @manager.entrypoint("coroutine")
    async def coroutine(job: object) -> None:
        done.starts.append(time.perf_counter())

    await manager.run(mode=QueueExecutionMode.drain)
    await queries.uninstall()
    await connection.close()
    return done


def _compare(engine: str, peer: str, ours, theirs, enqueue_target: float) -> Iterator[Figure]:
    rounds = take_turns({"seawall": ours, peer: theirs}, ROUNDS)
    commits = median(each.commits_per_job for each in rounds["seawall"])
    for what, target, per_job in (("enqueue", enqueue_target, 1), ("drain", 1.0, commits)):
        own, other = (median(getattr(r, f"{what}_rate") for r in rs) for rs in rounds.values())
        detail = f"{own:,.0f}/s at {per_job:.2g} commits a job; {peer} {other:,.0f}/s"
        yield Figure(f"{engine} {what} / {peer}", own / other, detail, at_least=target)


def _timed_queue(url: str):
    queue = seawall.Queue("latency", seawall.connect(url))
    return queue, queue.task(name="since")(lambda sent: time.time() - sent)


def _latency(engine: str, url: str) -> Figure:
    _, since = _timed_queue(url)
    with subprocess.Popen([sys.executable, "-m", __name__, url]) as worker:
        try:
            since.enqueue(time.time()).result(60)
            jobs, shuffler = [], random.Random(0)
            for _ in range(31):
                time.sleep(shuffler.uniform(0.1, 0.2))
                jobs.append(since.enqueue(time.time()))
            waits = [job.result(60) * 1000 for job in jobs]
        finally:
            worker.terminate()
    name = f"{engine} idle enqueue-to-start p50, ms"
    return Figure(name, median(waits), f"longest {max(waits):.1f} ms", at_most=10)


def _together(engine: str, url: str) -> Figure:
    task = seawall.Queue("together", seawall.connect(url)).task(name="t")(lambda n: None)

    async def producer() -> None:
        for n in range(200):
            await task.enqueue_async(n)

    async def rate() -> float:
        await task.enqueue_async(0)
        began = time.perf_counter()
        await asyncio.gather(*(producer() for _ in range(32)))
        return 32 * 200 / (time.perf_counter() - began)

    return Figure(f"{engine} enqueue by 32 coroutines, thousands/s", asyncio.run(rate()) / 1000)


def run() -> Iterator[Figure]:
    import uvloop

    with tempfile.TemporaryDirectory() as folder:

        def fresh() -> str:
            return f"{folder}/{next(_numbers)}.db"

        yield from _compare("SQLite", "huey", lambda: _seawall(fresh()), lambda: _huey(fresh()), 1)
        yield _latency("SQLite", fresh())
        yield _together("SQLite", fresh())
    with Postgres() as server:
        url = server.url
        ours, theirs = (lambda: _seawall(url)), (lambda: uvloop.run(_pgqueuer(url)))
        yield from _compare("PostgreSQL", "pgqueuer", ours, theirs, 1.2)
        yield _latency("PostgreSQL", url)
        yield _together("PostgreSQL", url)


if __name__ == "__main__":
    seawall.Worker(_timed_queue(sys.argv[1])[0]).run()
