"""Whether the dashboard slows down on a large store, and whether open pages slow down a worker.

The large store has 1,000,000 jobs and 100,000 runs, and the small one has 1,000 of each. Both are
filled by `tests.support.crowds`. PostgreSQL is then vacuumed and analyzed, as autovacuum would do.

Reads. Each request goes to the small and to the large store in turns, through WSGI with no socket,
and the medians are compared. The overview's cache is emptied before each request.

Open pages. A worker process drains jobs that do nothing from the large store. Periods of half a
second take turns: with no page open, with ten pages on an actuator in another process, and with ten
pages on an actuator in the worker's own process. The figure compares the total rates. The pages
send the dashboard's requests at its rates, over HTTP. A reply's cache can expire between two
periods, so the pages cost a little more than they would without a break. The worker's rate varies
from period to period, so each figure comes with its standard error. Run this on an idle machine.
"""

import http.client
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import mean, median, stdev

import seawall
from benchmarks.harness import Figure, take_turns
from seawall.core.durations import SECOND
from tests.support import crowds
from tests.support.servers import Postgres

#: The jobs and the runs in each store.
SIZES = {"small": (1000, 1000), "large": (1_000_000, 100_000)}
READ_ROUNDS, RATE_ROUNDS, PERIOD, BACKLOG = 41, 24, 0.5, 400_000
TOKEN = "only-for-this-benchmark"

_JOB, _RUN = crowds.job_id(7), "workflow=order&id=7"
#: Each request, and the list in its reply that must not be empty.
READS = {
    "overview": ("dashboard/data", None),
    "jobs": ("jobs", "jobs"),
    "dead jobs": ("jobs?state=dead", "jobs"),
    "ready jobs of a queue": ("jobs?state=ready&queue=queue1", "jobs"),
    "runs": ("runs/search", "runs"),
    "runs that need attention": ("runs/search?status=needs_attention", "runs"),
    "job by id": (f"jobs?id={_JOB}", "jobs"),
    "run by id": ("runs/search?id=7", "runs"),
    "runs by a rare tag": ("runs/search?tag=customer=c3", "runs"),
    "runs by a tag that all have": ("runs/search?tag=region=eu", "runs"),
}
#: These examine rows one by one, up to the actuator's bound. They have no target.
BOUNDED_READS = {
    "jobs by error text": "jobs?error=nothing",
    "dead jobs by error": "jobs/errors",
    "runs by error text": "runs/search?error=nothing",
}

# Each page's requests, and the seconds between two of them, as in `web/dashboard/assets`.
_OVERVIEW = {
    "dashboard/data": 1,
    "changes?limit=7": 2,
    "runs/search?status=needs_attention&limit=5": 5,
}
_OTHER_VIEWS = (
    {"jobs": 5},
    {"jobs?state=dead": 5},
    {"runs/search": 5},
    {f"job?queue=queue1&id={_JOB}": 2, f"audit?kind=job&name=queue1&id={_JOB}&limit=5": 5},
    {
        f"run?{_RUN}": 2,
        f"run/journal?{_RUN}&limit=100": 2,
        "audit?kind=run&name=order&id=7&limit=5": 5,
    },
)
PAGES = [_OVERVIEW] * 5 + [{"dashboard/data": 5, **view} for view in _OTHER_VIEWS]

_ADD_BACKLOG = """WITH RECURSIVE copies (n) AS (
        SELECT CAST(1000000 AS BIGINT) UNION ALL SELECT n + 1 FROM copies WHERE n < 999999 + :count)
    INSERT INTO {jobs} (id, queue, task, state, run_at, enqueued_at, payload)
    SELECT substr(id, 1, 20) || n, queue, task, state, run_at + n, enqueued_at, payload
    FROM copies, (SELECT * FROM {jobs} WHERE id = :id) AS original"""


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, Postgres() as server:
        engines = {
            "SQLite": {size: f"{folder}/{size}.db" for size in SIZES},
            "PostgreSQL": dict.fromkeys(SIZES, server.url),
        }
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, engines.values()))
        server.sql("VACUUM ANALYZE")
        server.sql("CHECKPOINT")
        for engine, urls in engines.items():
            yield from measure_reads(engine, urls)
        for engine, urls in engines.items():
            yield from measure_open_pages(engine, urls["large"])


def fill(urls: dict[str, str]) -> None:
    for size, (jobs, runs) in SIZES.items():
        with seawall.connect(urls[size], namespace=size) as store:
            crowds.add_runs(store, runs)
            crowds.add_jobs(store, jobs)


def measure_reads(engine: str, urls: dict[str, str]) -> Iterator[Figure]:
    with ExitStack() as stack:
        actuators = {}
        for size, url in urls.items():
            store = stack.enter_context(seawall.connect(url, namespace=size))
            actuator = seawall.web.Actuator(seawall.Registry(), store=store, token=TOKEN)
            actuators[size] = stack.enter_context(closing(actuator))
        for name, (path, rows) in READS.items():
            reads = {size: partial(_time_read, it, path, rows) for size, it in actuators.items()}
            times = take_turns(reads, READ_ROUNDS)
            small, large = median(times["small"]), median(times["large"])
            detail = f"{large * 1000:.2f} ms against {small * 1000:.2f} ms"
            yield Figure(f"{engine} {name}, large / small", large / small, detail, at_most=3)
        for name, path in BOUNDED_READS.items():
            took = median(_time_read(actuators["large"], path, "partial") for _ in range(3))
            yield Figure(f"{engine} {name}, up to the bound, ms", took * 1000)


def _time_read(actuator: seawall.web.Actuator, path: str, required: str | None) -> float:
    path, _, query = path.partition("?")
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": f"/{path}", "QUERY_STRING": query}
    environ.update(HTTP_AUTHORIZATION=f"Bearer {TOKEN}")
    actuator._context.store_data.expire()
    statuses = []
    started = time.perf_counter()
    body = b"".join(actuator.wsgi(environ, lambda status, headers: statuses.append(status)))
    took = time.perf_counter() - started
    reply = json.loads(body)
    assert statuses == ["200 OK"], reply
    assert reply[required] if required else not reply["store"]["stale"], reply
    return took


class Pages:
    """Sends the requests of `PAGES` to one actuator. Their clock runs only during `poll`."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        self._elapsed = 0.0
        requests = [each for page in PAGES for each in page.items()]
        # The pages were not opened at the same moment.
        self._due = sorted(
            (every * (n / len(requests) + repeat), path)
            for n, (path, every) in enumerate(requests)
            for repeat in range(int(RATE_ROUNDS * PERIOD / every) + 1)
        )
        for path in dict(requests):
            self._get(path)

    def poll(self, seconds: float) -> None:
        """Send the requests that are due in the next `seconds`, even if that takes longer."""
        zero = time.perf_counter() - self._elapsed
        self._elapsed += seconds
        while self._due and self._due[0][0] < self._elapsed:
            due, path = self._due.pop(0)
            time.sleep(max(zero + due - time.perf_counter(), 0))
            self._get(path)
        time.sleep(max(zero + self._elapsed - time.perf_counter(), 0))

    def close(self) -> None:
        self._connection.close()

    def _get(self, path: str) -> None:
        self._connection.request("GET", f"/{path}", headers={"Authorization": f"Bearer {TOKEN}"})
        reply = self._connection.getresponse()
        body = reply.read()
        assert reply.status == 200, (path, body)


def measure_open_pages(engine: str, url: str) -> Iterator[Figure]:
    with ExitStack() as stack:
        store = stack.enter_context(seawall.connect(url, namespace="large"))
        task = seawall.Queue("bench", store).task(name="nothing")(lambda: None)
        added = 0

        def add_jobs(done: int) -> None:
            nonlocal added
            values = {"id": task.enqueue().id, "count": done + BACKLOG - added}
            store.execute(_ADD_BACKLOG, values, timeout=60 * SECOND)
            added = done + BACKLOG

        add_jobs(0)
        server, worker = (stack.enter_context(_process(url, it)) for it in ("server", "worker"))
        pages = {
            place: stack.enter_context(closing(Pages(int(process.stdout.readline()))))
            for place, process in (("another process", server), ("the worker's process", worker))
        }

        def progress() -> tuple[float, int]:
            print(file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        def rate(wait) -> float:
            if added - (done := progress()[1]) < BACKLOG / 10:
                add_jobs(done)
                time.sleep(0.2)  # The worker was held up, and must be at full speed again.
            start, before = progress()
            wait(PERIOD)
            end, after = progress()
            assert after < added, "the worker ran out of jobs"
            return (after - before) / (end - start)

        waits = {"alone": time.sleep} | {place: each.poll for place, each in pages.items()}
        rates = take_turns({name: partial(rate, it) for name, it in waits.items()}, RATE_ROUNDS)
    alone = mean(rates["alone"])
    for place in pages:
        cuts = [100 * (a - b) / alone for a, b in zip(rates["alone"], rates[place], strict=True)]
        error = stdev(cuts) / len(cuts) ** 0.5
        detail = f"{mean(rates[place]):,.0f}/s against {alone:,.0f}/s; standard error {error:.1f}"
        name = f"{engine} rate lost to ten pages on {place}, %"
        yield Figure(name, mean(cuts), detail, at_most=5)


@contextmanager
def _process(url: str, role: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", __name__, url, role]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        try:
            yield it
        finally:
            it.kill()


def _serve(url: str, role: str) -> None:
    """Print the actuator's port. Then answer each line of input with the time and the jobs done."""
    store, numbers, done = seawall.connect(url, namespace="large"), itertools.count(1), 0
    queue = seawall.Queue("bench", store)

    @queue.task
    def nothing() -> None:
        nonlocal done
        done = next(numbers)

    if role == "worker":
        threading.Thread(target=seawall.Worker(queue).run, daemon=True).start()
    with seawall.web.Actuator(store=store, token=TOKEN).serve(port=0) as server:
        print(server.port, flush=True)
        for _ in sys.stdin:
            print(json.dumps([time.perf_counter(), done]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
