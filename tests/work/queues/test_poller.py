"""A worker on a network: what its round trips cost, and what a slow or silent store can do."""

import random
import threading
import time
from collections import Counter
from contextlib import ExitStack

import psycopg
import pytest

import seawall
from seawall import Worker, events
from seawall.core.durations import MILLISECOND
from seawall.testing import ManualClock
from seawall.work import worker_run
from seawall.work.storage import claims, operations
from seawall.work.workflow import checkpoints
from seawall.work.workflow.state import RunState
from tests.support.calls import record
from tests.support.relay import Relay
from tests.support.servers import PASSWORD, until
from tests.support.stores import on


def echo(value=None):
    return value


def make_queue(store, name="q", function=echo, **settings):
    queue = seawall.Queue(name, store, **settings)
    return queue, queue.task(name="t")(function)


def make_workflow(store, name="w", function=lambda ctx: ctx.input, step="a", **settings):
    workflow = seawall.Workflow(name, store, **settings)
    workflow.step(name=step)(function)
    return workflow


def limiter(limit, period="1h", **settings):
    return seawall.RateLimiter(
        "pace", limit_for_period=limit, limit_refresh_period=period, **settings
    )


@pytest.fixture
def relay(site):
    with Relay(site.server.port) as relay:
        yield relay


@pytest.fixture
def far(site, relay):
    """The site's store, through the relay."""
    with seawall.connect(relay.url(site.url), namespace=site.namespace) as store:
        yield store


@pytest.fixture
def near(tmp_path):
    with seawall.connect(str(tmp_path / "near.db")) as store:
        yield store


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def spy_on_poller(monkeypatch, store):
    """Returns the list that gets the statements of each of the poller's round trips."""
    trips = []

    def spy(send):
        def spied(statements, **options):
            if threading.current_thread().name == "seawall-poller":
                trips.append(statements)
            return send(statements, **options)

        return spied

    for name in ("batch", "read_batch"):
        monkeypatch.setattr(store, name, spy(getattr(store, name)))
    return trips


def test_idle_sources_cost_a_busy_queue_no_statement_and_no_thread(sql_store, monkeypatch):
    threads = []
    busy, task = make_queue(sql_store, "q50x", lambda: threads.append(threading.active_count()))
    idle = [make_queue(sql_store, f"q{n}")[0] for n in range(100)]
    idle += [make_workflow(sql_store, f"w{n}") for n in range(100)]
    task.enqueue_many([()] * 40)
    before, trips = threading.active_count(), spy_on_poller(monkeypatch, sql_store)

    Worker(*idle, busy, concurrency=1).run_until_idle(timeout=60)

    named = {values.get("queue") for trip in trips for _, values in trip}
    assert named == {None, "q50x"}
    assert len(trips) < len(idle)
    assert max(map(len, trips)) < 10
    assert len(threads) == 40
    assert max(threads) - before < 15


@on("postgres")
def test_an_idle_worker_asks_no_more_often_for_more_sources(far, relay):
    sources = [make_queue(far, f"q{n}", rate_limiter=limiter(5))[0] for n in range(40)]
    sources += [make_workflow(far, f"w{n}") for n in range(40)]
    with Worker(*sources):
        sources[-1].start().wait(60)
        began, before = time.monotonic(), relay.counts().round_trips
        time.sleep(0.5)
        trips, seconds = relay.counts().round_trips - before, time.monotonic() - began

    # The poller looks 20 times a second, and the supervisor 5 times.
    assert trips < 30 + 50 * seconds


def test_queues_with_jobs_take_turns(sql_store):
    order = []
    tasks = [make_queue(sql_store, name, order.append)[1] for name in "abc"]
    for task in tasks:
        task.enqueue_many([task.queue.name] * 40)

    Worker(*(task.queue for task in tasks), concurrency=1).run_until_idle(timeout=60)

    assert all(set(order[n : n + 3]) == set("abc") for n in range(0, 120, 3))


def test_a_queue_gets_its_turn_while_another_has_no_end_of_jobs(sql_store):
    flood, again = make_queue(sql_store, "flood", lambda: again.enqueue() and None)
    quiet, task = make_queue(sql_store, "quiet")
    again.enqueue_many([()] * 50)

    with Worker(flood, quiet, concurrency=1):
        assert task.enqueue(1).result(30) == 1
        assert task.options(delay="20ms").enqueue(2).result(30) == 2


def test_jobs_of_many_queues_share_their_commits(sql_store, monkeypatch):
    together = threading.Barrier(12)
    tasks = [make_queue(sql_store, f"q{n}", lambda: together.wait(30))[1] for n in range(12)]
    jobs = [task.enqueue() for task in tasks]
    trips = spy_on_poller(monkeypatch, sql_store)

    Worker(*(task.queue for task in tasks), concurrency=12).run_until_idle(timeout=60)

    claiming = [trip for trip in trips if any("fence = fence + 1" in sql for sql, _ in trip)]
    assert len(claiming) == 1
    assert sorted(job.result() for job in jobs) == list(range(12))


@on("postgres")
def test_two_stores_take_turns_at_one_slot(store, near):
    order = []
    tasks = [make_queue(each, function=order.append)[1] for each in (store, near)]
    for name, task in enumerate(tasks):
        task.enqueue_many([name] * 5000)

    with Worker(*(task.queue for task in tasks), concurrency=1):
        until(lambda: set(order) == {0, 1})
        start = len(order)
        until(lambda: min(map(order[start:].count, (0, 1))) >= 10)
        assert max(map(order.count, (0, 1))) < 5000


@on("postgres")
def test_a_worker_is_idle_only_when_no_store_has_work(store, near):
    def bounce(n):
        if n:
            tasks[n % 2].enqueue(n - 1)
        ran.append(n)

    ran, tasks = [], [make_queue(each, function=bounce)[1] for each in (store, near)]
    tasks[0].enqueue(9)

    Worker(*(task.queue for task in tasks)).run_until_idle(timeout=60)

    assert sorted(ran) == list(range(10))


@on("postgres")
@pytest.mark.parametrize("kind", ["job", "run"])
def test_an_unresponsive_store_holds_up_neither_another_store_nor_the_stop(
    far, relay, near, gate, kind, monkeypatch
):
    monkeypatch.setattr(worker_run, "HAND_BACK_TIMEOUT", 100 * MILLISECOND)
    monkeypatch.setattr(operations, "WORKER_TIMEOUT", 3600 * 10**9)
    started = threading.Semaphore(0)

    def hold(_):
        started.release()
        gate.wait(60)

    if kind == "job":
        silent, task = make_queue(far, function=hold)
        task.enqueue_many([0] * 4)
    else:
        silent = make_workflow(far, function=hold)
        [silent.start() for _ in range(4)]
    healthy, task = make_queue(near)
    lost = record(silent, events.QueueStoreLost) if kind == "job" else []

    with Worker(silent, healthy, concurrency=2, grace=0):
        assert started.acquire(timeout=30) and started.acquire(timeout=30)
        relay.black_hole()
        gate.set()
        assert [job.result(30) for job in task.enqueue_many(range(20))] == list(range(20))

    assert lost == []  # All that happened while the first request was still unanswered.
    relay.disconnect()
    relay.heal()


@on("postgres")
@pytest.mark.parametrize("large", ["arguments", "results", "inputs"])
def test_no_round_trip_carries_much_more_than_its_limit(far, store, large, monkeypatch):
    blob, sizes = "x" * 400_000, []

    def measured(send):
        def measure(statements, **options):
            results = send(statements, **options)
            sent = [far._compile(sql).values(values) for sql, values in statements]
            sizes.append(len(repr((sent, results))))
            return results

        return measure

    if large == "inputs":
        source = make_workflow(far, function=lambda ctx: ctx.input)
        runs = [source.start(blob) for _ in range(8)]
    else:
        source, task = make_queue(far, function=len if large == "arguments" else lambda _: blob)
        jobs = task.enqueue_many([blob if large == "arguments" else ""] * 8)
    for name in ("batch", "read_batch"):
        monkeypatch.setattr(far, name, measured(getattr(far, name)))

    Worker(source).run_until_idle(timeout=60)

    assert len(blob) < max(sizes) < operations.MAX_BYTES + len(blob)
    if large == "inputs":
        assert [run.record().results for run in runs] == [{"a": blob}] * 8
    else:
        assert {job.result() for job in jobs} == {len(blob) if large == "arguments" else blob}


@on("postgres")
@pytest.mark.parametrize("large", ["arguments", "results"])
def test_jobs_get_through_a_link_too_thin_for_one_of_them(far, relay, large, monkeypatch):
    blob, ran = "x" * 100_000, []
    queue, task = make_queue(
        far, function=lambda text: ran.append(len(text)) or (None if text else blob)
    )
    jobs = task.enqueue_many([blob if large == "arguments" else ""] * 2)
    monkeypatch.setattr(operations, "WORKER_TIMEOUT", 250 * MILLISECOND)
    relay.shape(bandwidth=300_000)

    Worker(queue).run_until_idle(timeout=60)

    relay.shape()
    assert [job.record().state for job in jobs] == ["succeeded"] * 2
    assert ran == [len(blob) if large == "arguments" else 0] * 2


def test_large_and_small_jobs_start_in_their_order(sql_store):
    order = []

    async def note(n, _):
        order.append(n)

    queue, task = make_queue(sql_store, function=note)
    task.enqueue_many([(n, "x" * (600_000 if n % 3 == 0 else 1)) for n in range(8)])

    Worker(queue).run_until_idle(timeout=60)

    assert order == list(range(8))


@on("postgres")
@pytest.mark.parametrize("kind", ["job", "run"])
def test_a_claim_whose_reply_is_cut_is_handed_back_at_once(far, relay, kind):
    once = {"lease": "1h", "retry": seawall.Retry("once", max_attempts=1)}
    if kind == "job":
        source, task = make_queue(far, **once)
        job = task.enqueue(7)
    else:
        source = make_workflow(far, **once)
        run = source.start(7)
    relay.cut_replies(r'\[\[7\]|"input":7')

    Worker(source).run_until_idle(timeout=60)

    assert relay.counts().cuts == 1
    assert (job.result() if kind == "job" else run.record().results["a"]) == 7


def test_nothing_is_claimed_until_leases_can_be_renewed(sql_store, monkeypatch):
    probe, failures = claims.probe, []

    def refused():
        failures.append(1)
        raise seawall.StoreUnavailable("too many connections")

    monkeypatch.setattr(claims, "probe", refused)
    queue, task = make_queue(sql_store, lease="200ms")
    job = task.enqueue(1)

    with Worker(queue):
        until(lambda: len(failures) > 4)
        assert job.record().fence == 0
        monkeypatch.setattr(claims, "probe", probe)
        assert job.result(30) == 1


def test_a_worker_does_not_take_over_a_job_that_it_is_running(sql_store, gate, monkeypatch):
    def refused(*_):
        raise seawall.StoreUnavailable("too many connections")

    monkeypatch.setattr(claims, "renew", refused)
    calls, trips = [], spy_on_poller(monkeypatch, sql_store)
    queue, task = make_queue(sql_store, function=lambda: calls.append(gate.wait(60)), lease="100ms")
    job = task.enqueue()

    with Worker(queue):
        until(lambda: sum("lapsed AS" in sql for trip in trips for sql, _ in trip))
        gate.set()
        job.result(30)

    assert (calls, job.record().fence) == ([True], 1)


@on("postgres")
def test_leases_are_renewed_at_the_roles_connection_limit(site, store, gate):
    role = site.namespace
    with ExitStack() as stack:
        admin = stack.enter_context(psycopg.connect(site.url, autocommit=True))
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 4")
        admin.execute(f"GRANT ALL ON SCHEMA public TO {role}")
        url = f"{site.url}?user={role}"
        limited = stack.enter_context(seawall.connect(url, namespace=site.namespace))
        queue, task = make_queue(limited, function=lambda: gate.wait(60), lease="1s")
        job = task.enqueue()

        def lease():
            return admin.execute(f"SELECT lease_until FROM seawall_{role}__jobs").fetchone()[0]

        stack.enter_context(Worker(queue, grace=0))
        until(lease)
        with pytest.raises(psycopg.OperationalError):
            [stack.enter_context(psycopg.connect(url)) for _ in range(4)]
        first = lease()
        until(lambda: lease() > first + 500 * MILLISECOND)
        gate.set()

        assert (job.result(30), job.record().fence) == (True, 1)


def test_a_changed_workflow_stops_nothing_else(sql_store, caplog):
    stuck = make_workflow(sql_store).start()
    changed, other = make_workflow(sql_store, step="b"), make_workflow(sql_store, "other")
    queue, task = make_queue(sql_store)
    run, job = other.start(), task.enqueue(1)

    Worker(changed, other, queue).run_until_idle(timeout=60)

    assert (stuck.status, run.status, job.result()) == ("pending", "completed", 1)
    assert caplog.text.count("has changed under version 1") == 1
    with pytest.raises(seawall.WorkflowChanged):
        Worker(changed).run_until_idle(timeout=60)


@on("sqlite")
def test_a_worker_whose_poller_fails_stops_and_hands_its_jobs_back(store, gate, monkeypatch):
    def broken(*_):
        raise ZeroDivisionError

    def hold():
        monkeypatch.setattr(claims, "find_waiting", broken)
        gate.wait(60)

    queue, task = make_queue(store, function=hold)
    job = task.enqueue()

    with pytest.raises(ZeroDivisionError):
        Worker(queue).run()

    assert (job.state, job.record().attempts) == ("ready", 0)


def test_permits_are_taken_in_batches_and_the_unused_ones_go_back(sql_store, monkeypatch):
    pace = limiter(10_000, store=sql_store)
    queue, task = make_queue(sql_store, rate_limiter=pace)
    monkeypatch.setattr("seawall.work.queues.permits.MAX_HOLD", 3600 * 10**9)
    take, asked = queue.permits.take, []
    monkeypatch.setattr(queue.permits, "take", lambda most: asked.append(most) or take(most))
    task.enqueue_many([()] * 300)

    Worker(queue, concurrency=2).run_until_idle(timeout=60)

    assert len(asked) < 15
    assert sum(asked) > 300
    assert take(10_000)[0].permits == 10_000 - 300


def test_workers_together_keep_to_the_limit(sql_site):
    ran = []
    queues = [
        make_queue(sql_site.connect(), function=ran.append, rate_limiter=limiter(100))[0]
        for _ in range(3)
    ]
    queues[0].tasks["t"].enqueue_many(range(300))

    with ExitStack() as workers:
        for queue in queues:
            workers.enter_context(Worker(queue))
        until(lambda: len(ran) >= 100)
        time.sleep(0.2)

    assert len(ran) == 100


@on("sqlite")
def test_the_workers_clock_times_attempts_and_the_grace_period(store, gate):
    clock, started = ManualClock(), threading.Semaphore(0)
    once = seawall.Retry("once", max_attempts=1)
    queue, task = make_queue(
        store, function=lambda: started.release() or gate.wait(60), complete_by="1h", retry=once
    )

    with Worker(queue, clock=clock, grace="30m") as worker:
        overdue = task.enqueue()
        assert started.acquire(timeout=30)
        clock.advance("61m")
        with pytest.raises(seawall.JobFailed, match="complete_by"):
            overdue.result(30)
        unfinished = task.enqueue()
        assert started.acquire(timeout=30)
        worker.stop()
        clock.advance("31m")

    assert unfinished.state == "ready"
    with pytest.raises(seawall.ConfigError, match="clock"):
        Worker(queue, clock=time.monotonic)


@pytest.mark.parametrize("format_changes", [False, True])
def test_a_long_journal_is_read_in_parts_and_from_its_checkpoint(
    sql_store, monkeypatch, format_changes
):
    monkeypatch.setattr(operations, "MAX_BYTES", 500)
    applied, apply = [], RunState.apply
    monkeypatch.setattr(RunState, "apply", lambda *args: applied.append(1) or apply(*args))

    def flaky(ctx):
        if format_changes and ctx.attempt == 40:
            monkeypatch.setattr(checkpoints, "_FORMAT", ["another"])
        if ctx.attempt < 60:
            raise ValueError
        return ctx.attempt

    retry = seawall.Retry("often", max_attempts=60, wait_duration="1ms")
    workflow = make_workflow(sql_store, function=flaky, retry=retry)
    run = workflow.start()

    Worker(workflow).run_until_idle(timeout=100)

    # Reading the whole journal at each of the 60 claims would apply over 3,500 entries.
    assert len(applied) < 2500
    assert run.record().results == {"a": 60}


@pytest.mark.parametrize("seed", range(3))
def test_max_running_holds_among_mixed_queues_and_workers(sql_site, seed):
    chance, lock = random.Random(seed), threading.Lock()
    running, peak, ran = Counter(), Counter(), []
    limits = {f"q{n}": chance.choice([None, 1, 2]) for n in range(5)}

    def work(name, n):
        with lock:
            running[name] += 1
            peak[name] = max(peak[name], running[name])
        time.sleep(0.001)
        with lock:
            running[name] -= 1
        ran.append(n)

    fleets = [
        {name: make_queue(store, name, work, max_running=most)[0] for name, most in limits.items()}
        for store in (sql_site.connect(), sql_site.connect())
    ]
    with Worker(*fleets[0].values(), concurrency=3), Worker(*fleets[1].values()):
        for n in range(60):
            name, delay = chance.choice(list(limits)), chance.choice([0, 0, "10ms"])
            fleets[0][name].tasks["t"].options(delay=delay).enqueue(name, n)
        until(lambda: len(ran) >= 60)

    assert sorted(ran) == list(range(60))
    assert all(peak[name] <= most for name, most in limits.items() if most)
