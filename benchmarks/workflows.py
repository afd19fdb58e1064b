"""Three-step workflows beside DBOS, on SQLite and PostgreSQL, both flushing every commit.

Rivals take turns on one disk and one server, each round in a new process and on empty tables, after
a warm-up. Each one's fastest round counts, since a busy host can halve a round that waits on
commits, and never speeds one up. The steps do nothing.

- seawall: the time to `start` every run, each in its own commit, plus the time that a worker with
  the default concurrency of 8 then takes to finish them all.
- DBOS: workflows are called directly, which skips its queue, from one thread and from eight. The
  faster of the two counts. Its SQLite file is put in WAL mode, in which it is fastest.
- Waiting runs: the same seawall round, in this process, in a store where 100,000 runs of the same
  workflow wait for an approval, against one where a single run does. They are copies, made in SQL,
  of a run that a worker parked. Threads are counted in an idle worker.
"""

import itertools
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import seawall
from benchmarks.harness import Figure, take_turns
from tests.support.servers import Postgres

RUNS = 1000
DBOS_RUNS = 150
ROUNDS = 5
WAITING = 100_000

_numbers = itertools.count()

_COPIES = "{each copies(n TEXT)} AS c"
_RUN = "workflow, plan, status, length, writer, started_at, updated_at, due, awaiting, trouble"
COPY_RUN = (
    f"""INSERT INTO {{runs}} (job, {_RUN})
        SELECT job || n, {_RUN} FROM {{runs}}, {_COPIES} WHERE job = :job""",
    f"""INSERT INTO {{journal}} (job, base, at, entries) SELECT job || n, base, at, entries
        FROM {{journal}}, {_COPIES} WHERE job = :job""",
    f"""INSERT INTO {{jobs}} (id, queue, task, state, rank, run_at, enqueued_at, fence)
        SELECT id || n, queue, task, state, rank, run_at, enqueued_at, fence
        FROM {{jobs}}, {_COPIES} WHERE id = :job""",
)


def three_steps(store: seawall.Store) -> seawall.Workflow:
    trip = seawall.Workflow("trip", store)
    trip.step(name="flight")(lambda ctx: ctx.input)
    trip.step(name="hotel")(lambda ctx: ctx.input)

    @trip.step
    def car(ctx: seawall.StepContext) -> int:
        if ctx.input < 0:
            raise seawall.PermanentError
        return ctx.input

    car.alternative(name="other car", approval="traveller", timeout="1d")(lambda ctx: ctx.input)
    return trip


def _seawall(url: str, namespace: str) -> float:
    trip, completed = three_steps(seawall.connect(url, namespace=namespace)), []
    trip.subscribe(lambda _: completed.append(time.perf_counter()), seawall.events.RunCompleted)
    for count in (20, RUNS):
        completed.clear()
        began = time.perf_counter()
        for n in range(count):
            trip.start(n)
        seawall.Worker(trip).run_until_idle()
    trip.store.close()
    assert len(completed) == RUNS
    return RUNS / (completed[-1] - began)


def configure_dbos(url: str, schema: str) -> None:
    from dbos import DBOS

    config = {"name": "bench", "system_database_url": url, "log_level": "ERROR"}
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.execute("PRAGMA journal_mode = WAL")
    else:
        config["dbos_system_schema"] = schema
    DBOS(config={**config, "run_admin_server": False, "enable_otlp": False})


def _dbos(url: str, schema: str) -> float:
    from dbos import DBOS

    configure_dbos(url, schema)

    @DBOS.step()
    def book(n: int) -> int:
        return n

    @DBOS.workflow()
    def trip(n: int) -> list[int]:
        return [book(n), book(n), book(n)]

    DBOS.launch()
    rates = []
    for threads, count in ((8, 20), (1, DBOS_RUNS), (8, DBOS_RUNS)):
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            assert len(list(pool.map(trip, range(count)))) == count
            rates.append(count / (time.perf_counter() - began))
    DBOS.destroy()
    return max(rates[1:])


def measure(rival: str, url: str) -> float:
    namespace = f"round{next(_numbers)}"
    command = [
        sys.executable,
        "-m",
        "benchmarks.workflows",
        rival,
        url.format(namespace),
        namespace,
    ]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def _park(url: str, namespace: str, count: int) -> int:
    """Have `count` runs wait, and give the threads that an idle worker then adds."""
    with seawall.connect(url.format(namespace), namespace=namespace) as store:
        trip = three_steps(store)
        trip.start(-1, id="w")
        seawall.Worker(trip).run_until_idle()
        for first in range(1, count, 10_000):
            copies = [(f"{n:06}",) for n in range(first, min(first + 10_000, count))]
            values = {"job": "workflow:trip:w", "copies": copies}
            store.batch([(sql, values) for sql in COPY_RUN], timeout=120 * 10**9)
        assert seawall.work.workflow.count_runs(store)["trip"]["waiting"] == count
        before = set(threading.enumerate())
        with seawall.Worker(trip):
            time.sleep(0.7)
            return len(set(threading.enumerate()) - before)


def _compare(engine: str, url: str, target: float) -> Iterator[Figure]:
    threads = _park(url, "crowded", WAITING), _park(url, "quiet", 1)
    rivals = {name: partial(measure, name, url) for name in ("seawall", "dbos")}
    stores = {name: partial(_seawall, url.format(name), name) for name in ("crowded", "quiet")}
    samples = take_turns(rivals, ROUNDS) | take_turns(stores, ROUNDS + 2)
    rate = {name: max(rates) for name, rates in samples.items()}
    yield Figure(
        f"{engine}: workflows a second / DBOS's",
        rate["seawall"] / rate["dbos"],
        f"{rate['seawall']:,.0f} and {rate['dbos']:,.0f}",
        at_least=target,
    )
    yield Figure(
        f"{engine}: rate with {WAITING:,} waiting runs / with one",
        rate["crowded"] / rate["quiet"],
        f"{rate['crowded']:,.0f} and {rate['quiet']:,.0f} a second",
        at_least=0.8,
    )
    yield Figure(
        f"{engine}: threads that {WAITING:,} waiting runs add",
        threads[0] - threads[1],
        f"an idle worker has {threads[0]}, and {threads[1]} with one such run",
        at_most=0,
    )


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _compare("SQLite", f"sqlite:///{folder}/{{}}.db", 4)
    with Postgres() as server:
        yield from _compare("PostgreSQL", server.url, 2)


if __name__ == "__main__":
    print({"seawall": _seawall, "dbos": _dbos}[sys.argv[1]](*sys.argv[2:]))
