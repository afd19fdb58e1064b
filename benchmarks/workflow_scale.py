"""Fan-outs, children, signals, sleeping runs and tags at scale, on SQLite and PostgreSQL.

Every commit is flushed, and the steps do nothing. Where there are rounds, the fastest counts.

- Fan-out: from `start` until a worker with the default settings is idle, in a new process and on
  empty tables, after a warm-up. Bytes are those of PostgreSQL's write-ahead log, and on SQLite all
  that the process writes (Linux only). There, only the larger fan-out fills the log enough to be
  copied into the database, so its ratio is the higher one.
- DBOS: one workflow puts its children on a queue, and reads their results. The children have no
  step, and its queue and handles poll every 10 ms, not every second. Both favour it.
- Sleeping runs: the rate of three-step runs in a store where 100,000 runs of the same workflow
  sleep or wait for a signal, against one where two do. They are copies, made in SQL, of real runs.
- Signal: from just before `signal` until the step's first line, with an idle worker in another
  process. Signals are at least 200 ms apart.
- Tag search: the median time to list one customer's ten runs. The runs' rows are made in SQL.
"""

import itertools
import json
import logging
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import seawall
from benchmarks.harness import Figure, take_turns
from benchmarks.workflows import COPY_RUN, configure_dbos
from tests.support.servers import Postgres

FEW, MANY, ROUNDS = 1000, 10_000, 2
SLEEPING, PARENTS, SIGNALS = 100_000, 1000, 20
FEW_TAGGED, MANY_TAGGED = 10_000, 1_000_000

_LONG = 600 * 10**9
_numbers = itertools.count()
_SERIES = """WITH RECURSIVE series (n) AS (
    SELECT CAST(:first AS BIGINT) UNION ALL SELECT n + 1 FROM series WHERE n < :last)"""
_ADD_TAGGED = (
    f"""{_SERIES} INSERT INTO {{runs}}
        (job, workflow, plan, status, length, writer, started_at, updated_at)
        SELECT job || n, workflow, plan, 'completed', length, writer, started_at + n * 1000,
            updated_at FROM series, (SELECT * FROM {{runs}} WHERE job = :job) AS model""",
    f"""{_SERIES} INSERT INTO {{run_tags}} (workflow, name, value, started_at, job)
        SELECT workflow, 'customer', 'c' || (n % :customers), started_at + n * 1000, job || n
        FROM series, (SELECT * FROM {{runs}} WHERE job = :job) AS model""",
)


def _connect(url: str, namespace: str | None = None) -> seawall.Store:
    namespace = namespace or f"scale{next(_numbers)}"
    return seawall.connect(url.format(namespace), namespace=namespace)


def _program(name: str, url: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", "benchmarks.workflow_scale", name, url, *map(str, arguments)]


def _in_new_process(name: str, url: str, count: int) -> list[float]:
    command = _program(name, url, f"scale{next(_numbers)}", count)
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def _bytes_written(store: seawall.Store) -> int:
    if store.engine == "postgresql":
        return store.read("SELECT CAST(pg_current_wal_insert_lsn() - '0/0' AS BIGINT)")[0][0]
    io = Path("/proc/self/io")
    return int(io.read_text().split("wchar:")[1].split()[0]) if io.exists() else 0


def _fan_out(url: str, namespace: str, count: str) -> list[float]:
    with _connect(url, namespace) as store:
        payout = seawall.Workflow("payout", store)
        payout.step(name="pay", each=lambda ctx: ctx.input)(lambda ctx: ctx.item)
        for items in (list(range(20)), list(range(int(count)))):
            written, began = _bytes_written(store), time.perf_counter()
            run = payout.start(items)
            seawall.Worker(payout).run_until_idle()
            cost = [time.perf_counter() - began, _bytes_written(store) - written]
            assert run.result(0) == items
    return cost


def _dbos(url: str, schema: str, count: str) -> list[float]:
    from dbos import DBOS

    configure_dbos(url.format(schema), schema)

    @DBOS.workflow()
    def pay(item: int) -> int:
        return item

    @DBOS.workflow()
    def payout(items: list[int]) -> list[int]:
        handles = [queue.enqueue(pay, item) for item in items]
        return [handle.get_result(polling_interval_sec=0.01) for handle in handles]

    DBOS.launch()
    queue = DBOS.register_queue("payments", polling_interval_sec=0.01)
    for items in (list(range(20)), list(range(int(count)))):
        began = time.perf_counter()
        assert payout(items) == items
    seconds = time.perf_counter() - began
    DBOS.destroy()
    return [seconds, 0]


def fan_out(url: str) -> Iterator[Figure]:
    rivals = {str(count): partial(_in_new_process, "fan-out", url, count) for count in (FEW, MANY)}
    samples = take_turns(rivals, ROUNDS)
    few, many = min(samples[str(FEW)]), min(samples[str(MANY)])
    sizes = f"a fan-out of {MANY:,} / of {FEW:,}"
    yield Figure(f"time, {sizes}", many[0] / few[0], f"{many[0]:.2f} s, {few[0]:.2f} s", at_most=12)
    if few[1]:
        detail = f"{many[1] / 1e6:.1f} MB, {few[1] / 1e6:.1f} MB"
        yield Figure(f"bytes written, {sizes}", many[1] / few[1], detail, at_most=12)


def beside_dbos(url: str) -> Iterator[Figure]:
    rivals = {name: partial(_in_new_process, name, url, FEW) for name in ("fan-out", "dbos")}
    own, peer = (min(samples)[0] for samples in map(take_turns(rivals, ROUNDS).get, rivals))
    name = f"speed of a fan-out of {FEW:,} / DBOS's queued children"
    yield Figure(name, peer / own, f"{own:.2f} s and {peer:.2f} s", at_least=3)


def _order(store: seawall.Store) -> seawall.Workflow:
    """Three steps. With the input "sleep" or "wait", the last one fails and its run is parked."""
    logging.getLogger("seawall").setLevel(logging.CRITICAL)
    order = seawall.Workflow("order", store)
    order.step(name="reserve")(lambda ctx: None)
    order.step(name="pack")(lambda ctx: None)

    def unless(*inputs: str) -> object:
        def step(ctx: seawall.StepContext) -> float:
            if ctx.input in inputs:
                raise seawall.PermanentError
            return time.time()

        return step

    ship = order.step(name="ship")(unless("sleep", "wait"))
    ship.alternative(name="remind", delay=lambda ctx: "3d" if ctx.input == "sleep" else 0)(
        unless("wait")
    )
    ship.alternative(name="confirm", signal="paid")(unless())
    return order


def _rate(order: seawall.Workflow) -> float:
    completed = []
    unsubscribe = order.subscribe(
        lambda _: completed.append(time.perf_counter()), seawall.events.RunCompleted
    )
    began = time.perf_counter()
    for n in range(FEW):
        order.start(n)
    seawall.Worker(order).run_until_idle()
    unsubscribe()
    assert len(completed) == FEW
    return FEW / (completed[-1] - began)


def _park(store: seawall.Store, count: int) -> tuple[seawall.Workflow, int]:
    """Park `count` runs. Returns their workflow, and the threads of an idle worker."""
    order = _order(store)
    for kind in ("sleep", "wait"):
        order.start(kind, id=kind)
        seawall.Worker(order).run_until_idle()
        for first in range(1, count // 2, 10_000):
            copies = [(f"{n:06}",) for n in range(first, min(first + 10_000, count // 2))]
            values = {"job": f"workflow:order:{kind}", "copies": copies}
            store.batch([(sql, values) for sql in COPY_RUN], timeout=_LONG)
    assert seawall.work.workflow.count_runs(store)["order"]["waiting"] == count
    before = set(threading.enumerate())
    with seawall.Worker(order):
        time.sleep(0.7)
        return order, len(set(threading.enumerate()) - before)


def sleeping(url: str) -> Iterator[Figure]:
    with _connect(url) as first, _connect(url) as second:
        (crowded, more), (quiet, fewer) = _park(first, SLEEPING), _park(second, 2)
        rivals = {"crowded": partial(_rate, crowded), "quiet": partial(_rate, quiet)}
        rate = {name: max(rates) for name, rates in take_turns(rivals, 5).items()}
    runs = f"{SLEEPING:,} runs that sleep or wait"
    detail = f"{rate['crowded']:,.0f} and {rate['quiet']:,.0f} a second"
    yield Figure(
        f"rate with {runs} / with 2", rate["crowded"] / rate["quiet"], detail, at_least=0.8
    )
    yield Figure(f"threads that {runs} add", more - fewer, f"{more} and {fewer}", at_most=0)


def _worker(url: str, namespace: str) -> None:
    with seawall.Worker(_order(_connect(url, namespace))):
        sys.stdin.read()


def signal_latency(url: str) -> Iterator[Figure]:
    rng, latencies = random.Random(0), []
    with _connect(url) as store:
        order = _order(store)
        runs = [order.start("wait") for _ in range(SIGNALS)]
        seawall.Worker(order).run_until_idle()
        with subprocess.Popen(_program("worker", url, store.namespace), stdin=subprocess.PIPE):
            order.start().wait(60)
            for each in runs:
                time.sleep(rng.uniform(0.2, 0.4))
                sent_at = time.time()
                each.signal("paid")
                latencies.append((each.result(60) - sent_at) * 1000)
    detail = f"the slowest of {SIGNALS}; the median is {statistics.median(latencies):.1f} ms"
    yield Figure("milliseconds from a signal to its step", max(latencies), detail, at_most=50)


def parents(url: str) -> Iterator[Figure]:
    with _connect(url) as store:
        child, parent = seawall.Workflow("child", store), seawall.Workflow("parent", store)
        child.step(name="double")(lambda ctx: 2 * ctx.input)
        parent.child(child)
        runs, began = [parent.start(n) for n in range(PARENTS)], time.perf_counter()
        seawall.Worker(parent, child, concurrency=1).run_until_idle(timeout=300)
        detail = f"in {time.perf_counter() - began:.1f} s"
        done = sum(each.result(0) == 2 * n for n, each in enumerate(runs))
    yield Figure("parents that finish with concurrency=1", done, detail, at_least=PARENTS)


def _tagged(store: seawall.Store, count: int) -> seawall.Workflow:
    order = _order(store)
    order.start(id="r")
    for first in range(0, count, 50_000):
        values = {"job": "workflow:order:r", "customers": count // 10, "first": first}
        values["last"] = min(first + 50_000, count) - 1
        store.batch([(sql, values) for sql in _ADD_TAGGED], timeout=_LONG)
    return order


def _search(order: seawall.Workflow, customers: int, rng: random.Random) -> float:
    tags, began = {"customer": f"c{rng.randrange(customers)}"}, time.perf_counter()
    assert len(order.runs(tags=tags)) == 10
    return time.perf_counter() - began


def tag_search(url: str) -> Iterator[Figure]:
    rng = random.Random(0)
    with _connect(url) as first, _connect(url) as second:
        rivals = {
            str(count): partial(_search, _tagged(store, count), count // 10, rng)
            for store, count in ((first, MANY_TAGGED), (second, FEW_TAGGED))
        }
        many, few = map(statistics.median, take_turns(rivals, 300).values())
    name = f"time of a search by tag among {MANY_TAGGED:,} runs / among {FEW_TAGGED:,}"
    yield Figure(name, many / few, f"{many * 1000:.2f} ms and {few * 1000:.2f} ms", at_most=2)


def _measure(engine: str, url: str) -> Iterator[Figure]:
    for figures in (fan_out, beside_dbos, sleeping, signal_latency, parents, tag_search):
        for each in figures(url):
            yield Figure(
                f"{engine}: {each.name}", each.value, each.detail, each.at_most, each.at_least
            )


def run() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _measure("SQLite", f"sqlite:///{folder}/{{}}.db")
    with Postgres() as server:
        yield from _measure("PostgreSQL", server.url)


if __name__ == "__main__":
    programs = {"fan-out": _fan_out, "dbos": _dbos, "worker": _worker}
    if (cost := programs[sys.argv[1]](*sys.argv[2:])) is not None:
        print(json.dumps(cost))
