"""Queues and workflows on PostgreSQL, behind a relay that adds 2 ms to each round trip.

Every commit is flushed. Rivals take turns on one server, each round on empty tables. Jobs and steps
do nothing, and workers have their defaults unless a line says otherwise.

- Drain: jobs are stored beforehand, past the relay. The rate is taken from the first job's start to
  the last one's, and medians are compared. The idle queues are in the same worker. The rate limit
  that does not bind is 1,000,000 a second.
- pgqueuer: as in the `queues` suite, with 20 places each and a coroutine function.
- Limit: two worker processes drain one queue under a limit of 2,000 a second. The limiter is asked
  when each cycle ends, and starts are counted in five whole cycles during which both ran.
- Workflows: three steps, and each rival's fastest round counts. DBOS is called directly, from one
  thread or eight, whichever is faster. As in the `workflows` suite, seawall's runs are started from
  one thread, which pays a round trip for each, and then finished by a worker with eight slots. A
  second figure, with no target, times that worker alone.
- Start to finish: from before `start` until `wait` returns, for a run of three steps, with a worker
  in another process that has been idle for 0.1 to 0.2 s. The median is divided by that of
  `SELECT 1` through the same relay, so the time that the code itself takes counts too.
"""

import itertools
import random
import subprocess
import sys
import time
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

import seawall
from benchmarks import workflows
from benchmarks.harness import Figure, take_turns
from tests.support.relay import Relay
from tests.support.servers import Postgres

RTT = 0.002
JOBS = 2000
RUNS = 800
ROUNDS = 3
LIMIT = 2000
CYCLES = 5

_numbers = itertools.count()


def _rate(starts: list[float]) -> float:
    assert len(starts) == JOBS
    return (JOBS - 1) / (starts[-1] - starts[0])


def _drain(near: str, far: str, idle: int = 0, limited: bool = False, places: int = 8) -> float:
    namespace, starts = f"drain{next(_numbers)}", []

    def plain(n: int) -> None:
        starts.append(time.perf_counter())

    async def coroutine(n: int) -> None:
        starts.append(time.perf_counter())

    function = plain if places == 8 else coroutine
    with seawall.connect(near, namespace=namespace) as store:
        seawall.Queue("q250x", store).task(function).enqueue_many(range(JOBS))
    with seawall.connect(far, namespace=namespace) as store:
        limiter = _limiter(1_000_000) if limited else None
        queues = [seawall.Queue(f"q{n}", store) for n in range(idle)]
        queues.append(seawall.Queue("q250x", store, rate_limiter=limiter))
        for queue in queues:
            queue.task(function)
        seawall.Worker(*queues, concurrency=places).run_until_idle()
    return _rate(starts)


def _limiter(limit: int) -> seawall.RateLimiter:
    return seawall.RateLimiter("pace", limit_for_period=limit, limit_refresh_period="1s")


async def _pgqueuer(near: str, far: str) -> float:
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    starts, loader, connection = [], await asyncpg.connect(near), await asyncpg.connect(far)
    queries = Queries(AsyncpgDriver(loader))
    await queries.install()
    await queries.enqueue(["coroutine"] * JOBS, [b"%d" % n for n in range(JOBS)], [0] * JOBS)
    await loader.execute("ANALYZE pgqueuer")
    manager = QueueManager(Queries(AsyncpgDriver(connection)))

    @manager.entrypoint("coroutine")
    async def coroutine(job: object) -> None:
        starts.append(time.perf_counter())

    await manager.run(mode=QueueExecutionMode.drain)
    await connection.close()
    await queries.uninstall()
    await loader.close()
    return _rate(starts)


def drains(near: str, far: str) -> Iterator[Figure]:
    import uvloop

    drain = partial(_drain, near, far)
    rivals = {
        "alone": drain,
        "beside 50 idle queues": partial(drain, idle=50),
        "beside 500 idle queues": partial(drain, idle=500),
        "under a rate limit that does not bind": partial(drain, limited=True),
        "with 20 places": partial(drain, places=20),
        "pgqueuer": lambda: uvloop.run(_pgqueuer(near, far)),
    }
    rate = {name: median(rates) for name, rates in take_turns(rivals, ROUNDS).items()}
    for name, base, target in (
        ("beside 50 idle queues", "alone", 0.8),
        ("beside 500 idle queues", "alone", 0.8),
        ("under a rate limit that does not bind", "alone", 0.6),
        ("with 20 places", "pgqueuer", 2.5),
    ):
        detail = f"{rate[name]:,.0f} and {rate[base]:,.0f} a second"
        yield Figure(f"drain {name} / {base}", rate[name] / rate[base], detail, at_least=target)


def _limited_queue(url: str) -> tuple[seawall.Queue, list[float]]:
    store, starts = seawall.connect(url, namespace="limited"), []
    queue = seawall.Queue("limited", store, rate_limiter=_limiter(LIMIT))
    queue.task(name="note")(lambda: starts.append(time.time()))
    return queue, starts


def _limited_worker(url: str) -> None:
    queue, starts = _limited_queue(url)
    with seawall.Worker(queue):
        while not starts:
            time.sleep(0.01)
        print("running", flush=True)
        sys.stdin.read()
    print(*starts)


def _end_of_cycle(queue: seawall.Queue) -> float:
    """Returns the time at which the limiter's cycle ends. It is early by part of a round trip."""
    asked_at = time.time()
    booking, valid_for = queue.permits.take(1)
    if booking.granted:
        queue.permits.refund(booking, 1)
    return asked_at + (valid_for or booking.wait) / 1e9


def limit(near: str, far: str) -> Iterator[Figure]:
    queue, _ = _limited_queue(near)
    queue.tasks["note"].enqueue_many([()] * LIMIT * (CYCLES + 10))
    with ExitStack() as stack:
        workers = [stack.enter_context(_spawn("limited", far)) for _ in range(2)]
        for worker in workers:
            worker.stdout.readline()
        ends = []
        for _ in range(CYCLES + 1):
            ends.append(_end_of_cycle(queue))
            time.sleep(ends[-1] + 0.5 - time.time())
        for worker in workers:
            worker.stdin.close()
        starts = [worker.stdout.read().split() for worker in workers]
    queue.store.close()
    cycles = Counter(bisect(ends, float(start)) for start in itertools.chain(*starts))
    counts = [cycles[n + 1] for n in range(CYCLES)]
    detail = f"{counts} in the cycles; the workers ran {len(starts[0]):,} and {len(starts[1]):,}"
    name = f"two workers under a limit of {LIMIT:,}"
    rate = sum(counts) / (ends[-1] - ends[0])
    yield Figure(f"{name}: rate / limit", rate / LIMIT, detail, at_least=0.95)
    yield Figure(f"{name}: busiest cycle / limit", max(counts) / LIMIT, at_most=1)


def _finish_runs(near: str, far: str) -> float:
    namespace, ends = f"runs{next(_numbers)}", []
    with seawall.connect(near, namespace=namespace) as store:
        trip = workflows.three_steps(store)
        for n in range(RUNS):
            trip.start(n)
    with seawall.connect(far, namespace=namespace) as store:
        trip = workflows.three_steps(store)
        trip.subscribe(lambda _: ends.append(time.perf_counter()), seawall.events.RunCompleted)
        seawall.Worker(trip).run_until_idle()
    assert len(ends) == RUNS
    # The first eight end together, when the clock starts.
    return (RUNS - 8) / (ends[-1] - ends[0])


def workflow_rate(near: str, far: str) -> Iterator[Figure]:
    rivals = {name: partial(workflows.measure, name, far) for name in ("seawall", "dbos")}
    rivals["worker"] = partial(_finish_runs, near, far)
    rate = {name: max(rates) for name, rates in take_turns(rivals, ROUNDS).items()}
    for name, rival, target in (
        ("workflows a second, starts included / DBOS's", "seawall", 4),
        ("  the worker alone, with runs started beforehand", "worker", None),
    ):
        detail = f"{rate[rival]:,.0f} and {rate['dbos']:,.0f}"
        yield Figure(name, rate[rival] / rate["dbos"], detail, at_least=target)


def _idle_workflow(url: str) -> seawall.Workflow:
    return workflows.three_steps(seawall.connect(url, namespace="idle"))


def start_to_finish(near: str, far: str) -> Iterator[Figure]:
    trip, shuffler = _idle_workflow(far), random.Random(0)
    runs, round_trips = [], []
    with _spawn("idle", far):
        for _ in range(10):
            trip.start(0).wait(60)
        for n in range(31):
            time.sleep(shuffler.uniform(0.1, 0.2))
            began = time.perf_counter()
            assert trip.start(n).wait(60) == "completed"
            ended = time.perf_counter()
            trip.store.read("SELECT 1")
            round_trips.append(time.perf_counter() - ended)
            runs.append(ended - began)
    trip.store.close()
    run, round_trip = median(runs), median(round_trips)
    detail = f"{run * 1000:.1f} ms and {round_trip * 1000:.2f} ms"
    yield Figure("idle start to wait, in round trips", run / round_trip, detail, at_most=8)


def _idle_worker(url: str) -> None:
    with seawall.Worker(_idle_workflow(url)):
        sys.stdin.read()


def _spawn(role: str, url: str) -> subprocess.Popen[str]:
    """Starts a worker process, which stops when its standard input is closed."""
    command = [sys.executable, "-m", "benchmarks.network", role, url]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run() -> Iterator[Figure]:
    with Postgres() as server, Relay(server.port, rtt=RTT) as relay:
        for part in (drains, limit, workflow_rate, start_to_finish):
            yield from part(server.url, relay.url(server.url))


if __name__ == "__main__":
    {"limited": _limited_worker, "idle": _idle_worker}[sys.argv[1]](sys.argv[2])
