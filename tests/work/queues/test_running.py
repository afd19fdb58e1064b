"""What a worker does with jobs, inside one process."""

import asyncio
import contextvars
import os
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

import seawall
from seawall import Worker, events
from seawall.core.durations import DAY, SECOND
from seawall.testing import ManualClock
from seawall.work import hooks
from seawall.work.jobs.claims import JobResult
from seawall.work.poller import backlog, maintenance
from seawall.work.queues.context import JobContext
from seawall.work.storage import claims, operations
from tests.support.claims import Claimer, intercept
from tests.support.servers import until
from tests.support.stores import on

# For what a worker decides by itself, with statements that other tests run on both engines.
one_engine = pytest.mark.parametrize("sql_site", ["sqlite"], indirect=True)


def seen(queue, kind):
    return [event for event in queue.events if isinstance(event, kind)]


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def stall(mode, gate):
    """A function of the mode's kind that waits for the gate, and the contexts that it ran in."""
    started = []

    def plain():
        started.append(seawall.current_job())
        gate.wait(60)

    async def coroutine():
        started.append(seawall.current_job())
        while not gate.is_set():
            await asyncio.sleep(0.005)

    stall = coroutine if mode.is_async else plain
    stall.started = started
    return stall


def test_a_failing_job_is_retried_then_dead_then_redriven(queue, mode):
    attempts = []

    def flaky():
        job = seawall.current_job()
        attempts.append((job.id, job.attempt, job.fence))
        if len(attempts) <= 3:
            raise OSError("disk \0 on \ud800 fire")
        return "mended"

    job = queue.task(mode.function(flaky)).enqueue()
    Worker(queue).run_until_idle()

    with pytest.raises(seawall.JobFailed, match="dead: OSError: disk") as failure:
        job.result()
    assert "in flaky" in failure.value.record.traceback
    assert [event.type for event in queue.events] == ["ENQUEUED", "RETRY", "RETRY", "DEAD"]

    assert queue.retry_dead() == 1
    Worker(queue).run_until_idle()
    assert job.result() == "mended"
    assert attempts == [(job.id, 1, 1), (job.id, 2, 2), (job.id, 3, 3), (job.id, 1, 4)]


def _raising(error):
    def fail():
        raise error

    return fail


async def _unawaited():
    pass


@pytest.mark.parametrize(
    ("fn", "retry", "attempts", "message"),
    [
        (_raising(seawall.PermanentError("no")), {}, 1, "PermanentError: no"),
        (_raising(KeyError("k")), {"ignore_exceptions": KeyError}, 1, "KeyError"),
        (_raising(SystemExit(3)), {}, 3, "SystemExit"),
        (_raising(OSError()), {"retry_exception_predicate": lambda e: 1 / 0}, 1, "ZeroDivision"),
        (lambda: {"at": {1, 2}}, {}, 1, r"ran, but its result\['at'\] is of type set"),
        (lambda: _unawaited(), {}, 1, "returned a coroutine"),
        (
            lambda: 0,
            {"result_predicate": lambda r: True, "fail_after_max_attempts": True},
            3,
            "res",
        ),
    ],
)
@one_engine
def test_how_a_job_dies(queue, fn, retry, attempts, message):
    policy = seawall.Retry("own", wait_duration="1ms", **retry)
    job = queue.task(name="t", retry=policy)(fn).enqueue()

    Worker(queue).run_until_idle()

    with pytest.raises(seawall.JobFailed, match=message):
        job.result()
    assert job.record().fence == attempts


@one_engine
def test_an_open_breaker_spends_no_attempt(build):
    queue = build(retry=seawall.Retry("once", max_attempts=1))
    breaker = seawall.CircuitBreaker("partner", wait_duration_in_open_state="200ms")
    job = queue.task(name="call")(breaker(lambda: seawall.current_job().attempt)).enqueue()

    queue.pause()
    with Worker(queue):
        breaker.transition_to("FORCED_OPEN")
        queue.resume()
        until(lambda: seen(queue, events.JobDeferred))
        breaker.transition_to("CLOSED")
        assert job.result(30) == 1


def test_a_rejected_job_waits_in_the_store_for_its_retry_after(queue):
    job = queue.task(_raising(seawall.CallNotPermitted(retry_after=600))).enqueue()

    Worker(queue).run_until_idle()

    record = job.record()
    assert (record.state, record.attempts) == ("delayed", 0)
    assert 600 <= record.run_at - record.enqueued_at < 720


def test_a_worker_takes_only_what_it_has_slots_for(queue, stall, gate):
    queue.task(stall).enqueue_many([()] * 10)

    with Worker(queue, concurrency=3):
        until(lambda: len(stall.started) == 3)
        with Worker(queue, concurrency=4):
            until(lambda: len(stall.started) == 7)
            assert (queue.stats().running, queue.stats().ready) == (7, 3)
            gate.set()


@one_engine
def test_a_busy_queue_does_not_starve_another(build):
    order, queues = [], [build("a"), build("b")]
    for queue in queues:
        queue.task(name="t")(lambda name: order.append(name)).enqueue_many([queue.name] * 10)

    Worker(*queues, concurrency=1).run_until_idle()

    assert len(order) == 20
    assert set(order[:4]) == {"a", "b"}


@contextmanager
def fleet(site, fn, count, **settings):
    """Workers that share nothing but the store."""
    with ExitStack() as stack:
        for _ in range(count):
            own = {name: make() for name, make in settings.items()}
            queue = seawall.Queue("q", site.connect(), **own)
            task = queue.task(fn)
            stack.enter_context(Worker(queue))
        yield task


@on("sqlite", "postgres", "pgbouncer")
def test_max_running_holds_across_workers(site):
    inside, counts = set(), []

    def work(n):
        inside.add(n)
        counts.append(len(inside))
        until(lambda: max(counts) >= 3)
        time.sleep(0.003)
        inside.remove(n)

    with fleet(site, work, 4, max_running=lambda: 3) as task:
        for job in task.enqueue_many(range(120)):
            job.result(60)

    assert (max(counts), len(counts)) == (3, 120)


@pytest.mark.parametrize("shared", [True, False])
def test_a_rate_limit_holds_across_workers_and_jobs_wait_in_the_store(sql_site, shared):
    def limiter():
        store = sql_site.connect() if shared else None
        terms = {"limit_refresh_period": "1h", "algorithm": "sliding_window", "store_timeout": 30}
        return seawall.RateLimiter("pace", limit_for_period=7, store=store, **terms)

    def work(n):
        return n

    with fleet(sql_site, work, 3, rate_limiter=limiter) as task:
        task.enqueue_many(range(40))
        until(lambda: len(task.queue.jobs("succeeded")) >= 7)
        with pytest.raises(TimeoutError):
            task.options(priority=9).enqueue(-1).result("300ms")

    assert len(task.queue.jobs("succeeded")) == 7
    assert [job.fence for job in task.queue.jobs("ready")] == [0] * 34


def test_a_rate_limited_queue_drains(build):
    queue = build(
        rate_limiter=seawall.RateLimiter("pace", limit_for_period=5, limit_refresh_period="50ms")
    )
    starts = []
    queue.task(name="t")(lambda: starts.append(time.time())).enqueue_many([()] * 30)
    began = time.time()

    Worker(queue).run_until_idle(timeout=60)

    assert len(starts) == 30
    assert starts[-1] - began > 0.2


@one_engine
def test_a_retry_on_a_manual_clock_waits_on_that_clock(build):
    clock = ManualClock()
    queue = build(retry=seawall.Retry("slow", max_attempts=3, wait_duration="1h", clock=clock))
    job = queue.task(_raising(OSError())).enqueue()

    Worker(queue).run_until_idle()

    assert (job.state, clock.sleeps) == ("dead", [3600, 3600])


@one_engine
def test_a_limiter_on_a_manual_clock_waits_on_that_clock(build):
    clock = ManualClock()
    pace = seawall.RateLimiter("pace", limit_for_period=2, limit_refresh_period="1h", clock=clock)
    queue = build(rate_limiter=pace)
    queue.task(name="t")(lambda: None).enqueue_many([()] * 6)

    Worker(queue).run_until_idle(timeout=30)

    assert (len(queue.jobs("succeeded")), clock.sleeps) == (6, [3600, 3600])


def test_one_commit_claims_and_completes_a_bounded_number_of_jobs(queue, monkeypatch):
    sizes, claim, complete, arrived = [], claims.claim, claims.complete, []

    def measured_complete(ends):
        until(lambda: len(arrived) == 200)
        sizes.append(len(ends))
        return complete(ends)

    @queue.task
    async def together():
        while len(asyncio.all_tasks()) < 200 and not arrived:
            await asyncio.sleep(0.005)
        arrived.append(1)

    monkeypatch.setattr(claims, "complete", measured_complete)
    monkeypatch.setattr(claims, "claim", lambda *args: sizes.append(args[1]) or claim(*args))
    for module in (backlog, operations):
        monkeypatch.setattr(module, "MAX_JOBS", 64)
    together.enqueue_many([()] * 200)
    Worker(queue, concurrency=500).run_until_idle(timeout=60)

    assert (max(sizes), len(seen(queue, events.JobSucceeded))) == (64, 200)


def test_a_job_outlasts_its_lease_even_if_it_blocks_the_loop(build, gate):
    queue = build(lease="1500ms")

    @queue.task
    async def blocks():
        gate.wait(60)
        return seawall.current_job().fence

    job = blocks.enqueue()
    with Worker(queue), Worker(queue):
        until(lambda: job.state == "running")
        with pytest.raises(TimeoutError):
            job.result("2200ms")
        gate.set()
        assert job.result(30) == 1


@one_engine
def test_an_overdue_attempt_fails_and_its_late_result_is_ignored(build, stall, gate):
    queue = build(complete_by="100ms")
    job = queue.task(stall).enqueue()

    with Worker(queue, concurrency=1):
        with pytest.raises(seawall.JobFailed, match="passed its complete_by of 100ms"):
            job.result(30)
        gate.set()

    assert not any(context.active for context in stall.started)
    assert (job.state, job.record().attempts) == ("dead", 3)


@one_engine
def test_complete_by_is_the_jobs_deadline(queue, mode):
    job = queue.task(name="t", complete_by=60)(mode.function(lambda: seawall.remaining())).enqueue()

    Worker(queue).run_until_idle()

    assert 0 < job.result() <= 60


def test_cancelling(build, mode):
    queue = build(lease="1s")

    def plain():
        until(lambda: not seawall.current_job().active)
        raise InterruptedError

    async def coroutine():
        await asyncio.sleep(60)

    task = queue.task(coroutine if mode.is_async else plain)
    waiting, running = task.enqueue(), task.enqueue()
    assert mode.method(waiting, "cancel")
    with Worker(queue):
        until(lambda: running.state == "running")
        assert not mode.method(running, "cancel")
        with pytest.raises(seawall.JobFailed, match="cancelled"):
            running.result(30)

    assert (waiting.record().attempts, running.record().attempts) == (0, 1)
    assert len(seen(queue, events.JobCancelled)) == 2


@one_engine
def test_stopping_lets_jobs_finish_and_claims_no_more(queue, stall, gate):
    first, second = queue.task(stall).enqueue_many([(), ()])

    with Worker(queue, concurrency=1) as worker:
        until(lambda: stall.started)
        worker.stop()
        gate.set()

    assert (first.state, second.state) == ("succeeded", "ready")


@on("sqlite")
def test_a_stop_that_overtakes_the_first_run_is_not_lost(store):
    queue = seawall.Queue("q", store)
    job, worker = queue.task(_unawaited).enqueue(), Worker(queue)

    worker.stop()
    worker.run_until_idle()
    assert job.state == "ready"

    worker.stop()
    worker.run_until_idle()
    assert job.state == "succeeded"


def test_after_the_grace_period_jobs_are_handed_back(queue, stall):
    job = queue.task(stall).enqueue()

    with Worker(queue, grace="20ms"):
        until(lambda: stall.started)

    assert (job.state, job.record().attempts, stall.started[0].active) == ("ready", 0, False)


@one_engine
def test_run_until_idle_has_a_timeout(queue, stall):
    queue.task(stall).enqueue()

    with pytest.raises(TimeoutError, match="still had work"):
        Worker(queue).run_until_idle(timeout="100ms")


@one_engine
def test_run_async_uses_the_callers_loop(queue):
    @queue.task
    async def which_loop():
        return id(asyncio.get_running_loop())

    async def main():
        worker = Worker(queue)
        running = asyncio.create_task(worker.run_async())
        job = await which_loop.enqueue_async()
        assert await job.result_async(30) == id(asyncio.get_running_loop())
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled()
        assert not worker.running

    asyncio.run(main())


@one_engine
def test_a_loop_that_shuts_down_under_its_worker_spends_no_attempt(build):
    queue, started = build(retry=seawall.Retry("once", max_attempts=1)), asyncio.Event()

    @queue.task
    async def long():
        started.set()
        await asyncio.sleep(60)

    async def main():
        working = asyncio.create_task(Worker(queue).run_async())
        await started.wait()
        return working  # `asyncio.run` now cancels every task.

    job = long.enqueue()
    asyncio.run(main())

    assert (job.state, job.record().attempts) == ("ready", 0)


def test_an_unknown_task_is_left_and_reported(build, caplog):
    new, old = build(), build()
    future = new.task(name="future")(lambda: "new").enqueue()
    present = old.task(name="present")(lambda: "old").enqueue()

    Worker(old).run_until_idle()

    assert (present.result(), future.state, future.record().fence) == ("old", "ready", 0)
    assert [event.task for event in seen(old, events.QueueUnknownTask)] == ["future"]
    assert "'future', unknown to this worker" in caplog.text
    Worker(new).run_until_idle()
    assert future.result() == "new"


@one_engine
def test_no_job_sees_anothers_context(queue, mode):
    user = contextvars.ContextVar("user", default=None)

    def swap(name):
        before = user.get()
        user.set(name)
        return before

    jobs = queue.task(mode.function(swap)).enqueue_many(["a", "b", "c"])
    user.set("the worker")
    Worker(queue, concurrency=1).run_until_idle()

    assert [job.result() for job in jobs] == [None] * 3
    with pytest.raises(seawall.SeawallError, match="outside a job"):
        seawall.current_job()


def test_hooks_carry_metadata_and_cannot_harm_a_job(queue, mode):
    spans = []

    @contextmanager
    def span(job):
        try:
            yield
        except KeyError as error:
            spans.append((job.metadata["trace"], job.attempt, type(error)))

    with ExitStack() as stack:
        stack.callback(hooks.install(lambda queue, task: {"trace": f"{queue}/{task}"}, span))
        stack.callback(hooks.install(lambda queue, task: {"big": "x" * 9000}, lambda job: 1 / 0))
        job = queue.task(mode.function(_raising(KeyError()))).enqueue()
        Worker(queue).run_until_idle()

    assert spans == [("q/fail", attempt, KeyError) for attempt in (1, 2, 3)]
    assert job.state == "dead"


@pytest.mark.parametrize("when", ["claimed", "settled"])
def test_a_lost_reply_costs_nothing(build, monkeypatch, when):
    queue = build(lease="1h")
    job = queue.task(name="t")(lambda: seawall.current_job().attempt).enqueue()
    lost = []

    def lossy(send):
        results = send()
        if not lost:
            lost.append(when)
            raise seawall.StoreUnavailable("the reply was lost")
        return results

    state = "running" if when == "claimed" else "succeeded"
    intercept(monkeypatch, queue.store, f"SET state = '{state}'", lossy)
    monkeypatch.setattr(maintenance, "RENEWAL_HEAD_START", 0)
    Worker(queue).run_until_idle(timeout=60)

    assert job.result() == 1
    types = [event.type for event in queue.events]
    assert sorted(types) == ["ENQUEUED", "STORE_LOST", "STORE_RESTORED", "SUCCEEDED"]


def test_a_stale_claim_can_change_nothing(queue):
    task = queue.task(name="t")(lambda: None)
    job = task.enqueue()
    old, new = (
        Claimer(queue.store, "q", ["t"], name, lease)
        for name, lease in (("a", 0), ("b", 60 * SECOND))
    )
    [stale], _ = old.exchange(1)
    task.options(priority=1_000_000).enqueue()
    assert new.sweep(SECOND).recovered == [(job.id, "t")]

    [fresh], _ = new.exchange(1)

    assert (fresh.id, fresh.fence, fresh.attempt) == (job.id, 2, 2)
    for state in ("succeeded", "dead", "ready"):
        end = JobResult(stale.id, stale.fence, state)
        assert old.exchange(0, [end])[1] == old.completed_earlier([end]) == {}
    assert new.renew([stale, fresh]) == ([stale], [])
    assert job.state == "running"


def test_an_expired_claim_is_rejected_even_before_anyone_else_has_the_job(queue):
    job, cancelled = queue.task(name="t")(lambda: None).enqueue_many([(), ()])
    claimer = Claimer(queue.store, "q", ["t"], "a", 0)
    lapsed, _ = claimer.exchange(2)
    cancelled.cancel()
    assert not any(JobContext("q", claim).active for claim in lapsed)
    claimer.sweep(DAY)

    for state in ("succeeded", "dead"):
        late = [JobResult(claim.id, claim.fence, state) for claim in lapsed]
        assert claimer.exchange(0, late)[1] == claimer.completed_earlier(late) == {}

    assert (job.state, cancelled.state) == ("ready", "cancelled")


def test_expiry_stops_a_job_from_starting_but_not_from_finishing(queue):
    task = queue.task(name="t")(lambda: None).options(expires="1h")
    running, waiting = task.enqueue_many([(), ()])
    claimer = Claimer(queue.store, "q", ["t"], "a", DAY)
    claimer.exchange(1)
    queue.store.execute("UPDATE {jobs} SET expires_at = {now} - 1")

    assert claimer.exchange(1)[0] == []
    assert claimer.sweep(DAY).expired == [(waiting.id, "t")]
    assert running.state == "running"


def test_a_dead_job_outlives_the_retention_and_takes_room_when_it_is_retried(build):
    queue = build(retention=0, max_depth=3)
    task = queue.task(_raising(seawall.PermanentError()))
    task.enqueue_many([()] * 3)
    Worker(queue).run_until_idle()
    Worker(queue).run_until_idle()
    task.enqueue()

    assert queue.retry_dead() == 3
    with pytest.raises(seawall.QueueFull):
        task.enqueue()


@one_engine
def test_permits_for_jobs_that_another_worker_took_are_refunded(build, monkeypatch):
    clock = ManualClock()
    pace = seawall.RateLimiter("pace", limit_for_period=5, limit_refresh_period="1h", clock=clock)
    queue = build(rate_limiter=pace)
    queue.task(name="t")(lambda: None).enqueue()
    found = claims.TaskBacklog
    monkeypatch.setattr(claims, "TaskBacklog", lambda *row: found(*row)._replace(ready=3))

    Worker(queue).run_until_idle()

    assert (pace.metrics.available_permissions, clock.sleeps) == (4, [])


@on("sqlite")
def test_a_worker_leaves_no_thread_or_file_behind(store):
    queue = seawall.Queue("q", store)
    plain = queue.task(name="plain")(lambda: None)
    coroutine = queue.task(_unawaited)

    def files_after_a_run():
        plain.enqueue_many([()] * 20)
        coroutine.enqueue()
        Worker(queue).run_until_idle()
        asyncio.run(store.ping_async())
        store.close()
        until(lambda: not {each.name for each in set(threading.enumerate()) - before} & names, 20)
        return len(os.listdir("/dev/fd"))  # noqa: PTH208

    before = set(threading.enumerate())
    names = {"seawall-job", "seawall-leases", "seawall-poller", "seawall-loop", "seawall-store"}
    files = [files_after_a_run() for _ in range(10)]
    assert files[-1] - files[0] < 5
