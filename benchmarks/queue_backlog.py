"""Whether a worker slows down or grows when 1,000,000 jobs are waiting instead of 10,000.

One stored job is copied to make each backlog, and the tables are not analyzed. A new worker
process drains 5,000 jobs of one backlog and then of the other, in turns, and the drained jobs are
replaced. Memory is that process's peak resident size.
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import seawall
from benchmarks.harness import Figure, take_turns
from seawall.core.durations import SECOND
from tests.support.servers import Postgres

DRAINED = 5000
SIZES = {"small": 10_000, "large": 1_000_000}

_COPY = """WITH RECURSIVE copies (n) AS (
        SELECT CAST(1000000 AS BIGINT) UNION ALL SELECT n + 1 FROM copies WHERE n < 999999 + :count)
    INSERT INTO {jobs} (id, queue, task, state, run_at, enqueued_at, payload)
    SELECT substr(id, 1, 20) || n, queue, task, state, run_at + n, enqueued_at, payload
    FROM copies, (SELECT * FROM {jobs} WHERE id = :id) AS original"""


def _queue(url: str, size: str, job=lambda n: None):
    queue = seawall.Queue("bench", seawall.connect(url, namespace=size))
    return queue, queue.task(name="nothing")(job)


def _add(url: str, size: str, count: int) -> None:
    queue, task = _queue(url, size)
    with queue.store as store:
        store.execute(_COPY, {"id": task.enqueue(0).id, "count": count - 1}, timeout=300 * SECOND)


def _measure(engine: str, urls: dict[str, str]) -> Iterator[Figure]:
    peaks = []

    def drain(size: str) -> float:
        output = subprocess.check_output([sys.executable, "-m", __name__, urls[size], size])
        rate, peak = map(float, output.split())
        if size == "large":
            peaks.append(peak)
        _add(urls[size], size, DRAINED)
        return rate

    for size, count in SIZES.items():
        _add(urls[size], size, count)
    rates = take_turns({size: lambda size=size: drain(size) for size in SIZES}, 9)
    small, large = median(rates["small"]), median(rates["large"])
    detail = f"{large:,.0f}/s against {small:,.0f}/s"
    yield Figure(f"{engine} drain, 1,000,000 / 10,000 waiting", large / small, detail, at_least=0.8)
    yield Figure(f"{engine} worker with 1,000,000 waiting, MB", max(peaks), at_most=100)


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _measure("SQLite", {size: f"{folder}/{size}.db" for size in SIZES})
    with Postgres() as server:
        yield from _measure("PostgreSQL", dict.fromkeys(SIZES, server.url))


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts at the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _work(url: str, size: str) -> None:
    started, times = itertools.count(), []

    def job(n: int) -> None:
        if next(started) in (0, DRAINED):
            times.append(time.perf_counter())
            if len(times) == 2:
                worker.stop()

    worker = seawall.Worker(_queue(url, size, job)[0])
    worker.run()
    print(DRAINED / (times[1] - times[0]), _peak_bytes() / 1e6)


if __name__ == "__main__":
    _work(*sys.argv[1:])
