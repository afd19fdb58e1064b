"""What idle schedules cost, and how soon many ticks that are due together make their jobs.

- Idle: the round trips of one worker in 16 s, with 1,000 schedules that are not due, beside those
  of a worker with none. Both run at the same time. The time covers one renewal of the schedules.
- Burst: with 1,000 schedules that tick at the same moment, the time from that tick until the store
  has the last job.
"""

import tempfile
import time
from collections.abc import Iterator

import seawall
from benchmarks.harness import Figure
from seawall.core.durations import SECOND
from tests.support.servers import Postgres, until

SCHEDULES = 1000
IDLE_SECONDS = 16


def _queue(url: str, name: str, count: int, **timing) -> seawall.Queue:
    queue = seawall.Queue("bench", seawall.connect(url, namespace=name))
    task = queue.task(name="job")(lambda: None)
    for number in range(count):
        task.schedule(name=str(number), **timing)
    return queue


def _count_round_trips(store) -> list[None]:
    calls: list[None] = []
    for name in ("batch", "read_batch"):
        send = getattr(store, name)
        setattr(store, name, lambda *a, send=send, **k: calls.append(None) or send(*a, **k))
    return calls


def _idle(url: str) -> Figure:
    queues = [_queue(url, f"idle{count}", count, cron="0 0 29 2 *") for count in (SCHEDULES, 0)]
    calls = [_count_round_trips(queue.store) for queue in queues]
    with seawall.Worker(queues[0]), seawall.Worker(queues[1]):
        time.sleep(2)
        before = [len(each) for each in calls]
        time.sleep(IDLE_SECONDS)
        busy, plain = ((len(c) - b) / IDLE_SECONDS for c, b in zip(calls, before, strict=True))
    name = "PostgreSQL: round trips a second that 1,000 idle schedules add"
    return Figure(name, busy - plain, f"{busy:.2f} with them, {plain:.2f} without", at_most=1)


def _burst(url: str, engine: str) -> Figure:
    queue = _queue(url, "burst", SCHEDULES, every="4s")
    first = """SELECT count(*), max(enqueued_at - scheduled_for) FROM {jobs}
        GROUP BY scheduled_for HAVING count(*) = :count ORDER BY scheduled_for"""
    with seawall.Worker(queue):
        until(lambda: queue.schedules["0"].record())
        [(_, late), *_] = until(lambda: queue.store.read(first, {"count": SCHEDULES}), pause=0.5)
    return Figure(f"{engine}: seconds until 1,000 ticks have their jobs", late / SECOND, at_most=1)


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, Postgres() as server:
        yield _idle(server.url)
        yield _burst(f"{folder}/store.db", "SQLite")
        yield _burst(server.url, "PostgreSQL")
