"""What partitions cost, and whether one partition's backlog delays another.

One stored job is copied to make each backlog, and the tables are not analyzed. Jobs do nothing, and
a worker has its default concurrency.

- Drain: the rate of 4,000 jobs, from a plain queue and from 100,000 partitions, in turns. Medians
  are compared. Partitions with one job each end at every claim. Ordered ones have two jobs each.
- Flood: while a worker in another process drains 1,000,000 jobs of one partition, the time from
  before `enqueue` in a new partition until that job starts. It is the slowest of 30.
- Cap: the claims that a worker sends in a second, in which 20 jobs join a partition at its cap.
"""

import itertools
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import seawall
from benchmarks.harness import Figure, take_turns
from seawall.core.durations import SECOND
from tests.support.servers import Postgres, until

DRAINED = 4000
ROUNDS = 5
PARTITIONS = 100_000
FLOOD = 1_000_000

_COPY = """WITH RECURSIVE copies (n) AS (
        SELECT CAST(1000000 AS BIGINT) UNION ALL SELECT n + 1 FROM copies WHERE n < 999999 + :count)
    INSERT INTO {jobs} (id, queue, task, state, run_at, enqueued_at, payload, partition_key,
        partition_position)
    SELECT substr(id, 1, 20) || n, queue, task, state, run_at + n - 1000000, enqueued_at, payload,
        CASE WHEN :partitions = 0 THEN '' ELSE 'tenant-' || (n % :partitions) END,
        CASE WHEN :partitions > 0 THEN n END
    FROM copies, (SELECT * FROM {jobs} WHERE id = :id) AS original"""


def _queue(url: str, name: str, job=time.time, **settings):
    queue = seawall.Queue("bench", seawall.connect(url, namespace=name), **settings)
    return queue, queue.task(name="job")(lambda: job())


def _fill(url: str, name: str, count: int, partitions: int) -> None:
    queue, task = _queue(url, name)
    with queue.store as store:
        original = task.enqueue()
        values = {"id": original.id, "count": count, "partitions": partitions}
        store.execute(_COPY, values, timeout=600 * SECOND)
        original.delete()


def _drain(url: str, name: str) -> float:
    started, times = itertools.count(), []

    def job() -> None:
        if next(started) in (0, DRAINED):
            times.append(time.perf_counter())
            if len(times) == 2:
                worker.stop()

    queue, _ = _queue(url, name, job, ordered=name == "ordered")
    with queue.store:
        worker = seawall.Worker(queue)
        worker.run()
    return DRAINED / (times[1] - times[0])


def drain_rates(engine: str, url_of) -> Iterator[Figure]:
    shapes = {
        "plain": (PARTITIONS, 0),
        "single": (PARTITIONS, PARTITIONS),
        "ordered": (2 * PARTITIONS, PARTITIONS),
    }
    for name, (count, partitions) in shapes.items():
        _fill(url_of(name), name, count, partitions)
    rates = take_turns({name: partial(_drain, url_of(name), name) for name in shapes}, ROUNDS)
    plain = median(rates["plain"])
    for name, label in (("single", "partitions"), ("ordered", "ordered partitions")):
        rate = median(rates[name])
        title = f"{engine} drain, {PARTITIONS:,} {label} / plain"
        yield Figure(title, rate / plain, f"{rate:,.0f}/s against {plain:,.0f}/s", at_least=0.5)


def wait_behind_flood(engine: str, url: str) -> Figure:
    _fill(url, "flood", FLOOD, 1)
    queue, task = _queue(url, "flood")
    waits = []
    with queue.store, subprocess.Popen([sys.executable, "-m", __name__, url]) as worker:
        try:
            until(lambda: queue.jobs("succeeded", 1))
            for n in range(30):
                began = time.time()
                waits.append(task.options(partition=n).enqueue().result(60) - began)
                time.sleep(0.03)
        finally:
            worker.kill()
    title = f"{engine} start behind {FLOOD:,} jobs of another partition, ms"
    return Figure(title, max(waits) * 1000, f"median {median(waits) * 1000:.1f} ms", at_most=100)


def claims_at_cap(engine: str, url: str) -> Figure:
    gate, claims = threading.Event(), []
    queue, task = _queue(url, "capped", gate.wait, max_running_per_partition=2)
    task, batch = task.options(partition="tenant"), queue.store.batch

    def counting(statements, **options):
        claims.extend(sql for sql, _ in statements if "fence + 1" in sql)
        return batch(statements, **options)

    task.enqueue_many([()] * 1000)
    queue.store.batch = counting
    with queue.store, seawall.Worker(queue):
        until(lambda: queue.stats().running == 2)
        time.sleep(0.1)
        before = len(claims)
        for _ in range(20):
            task.enqueue()
            time.sleep(0.05)
        sent = len(claims) - before
        gate.set()
    return Figure(f"{engine} claims at the cap", sent, f"{before} to reach it", at_most=0)


def _measure(engine: str, url_of) -> Iterator[Figure]:
    yield from drain_rates(engine, url_of)
    yield wait_behind_flood(engine, url_of("flood"))
    yield claims_at_cap(engine, url_of("capped"))


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _measure("SQLite", lambda name: f"{folder}/{name}.db")
    with Postgres() as server:
        yield from _measure("PostgreSQL", lambda _: server.url)


if __name__ == "__main__":
    seawall.Worker(_queue(sys.argv[1], "flood")[0]).run()
