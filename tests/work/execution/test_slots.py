"""Time limits, the concurrency limit, and attempts that do not end."""

import asyncio
import threading
import time

import pytest

import seawall
from seawall.core.durations import MILLISECOND
from seawall.work.execution import executor, monitor, worker_statuses
from seawall.work.queues import attempt as job_attempts
from tests.support.servers import until
from tests.work.execution.subjects import SUBJECTS, attempts


@pytest.fixture
def quick_monitor(monkeypatch):
    monkeypatch.setattr(monitor, "_REVIEW_EVERY", 20 * MILLISECOND)
    monkeypatch.setattr(monitor, "STALLED_AFTER", 100 * MILLISECOND)


class Gauge:
    """Counts the blocks that run at once."""

    def __init__(self):
        self.now = self.peak = self.total = 0
        self._lock = threading.Lock()

    def __enter__(self):
        with self._lock:
            self.now, self.total = self.now + 1, self.total + 1
            self.peak = max(self.peak, self.now)

    def __exit__(self, *_):
        with self._lock:
            self.now -= 1


def status_of(subject):
    pairs = [(worker, each) for worker in worker_statuses() for each in worker.sources]
    return next(pair for pair in pairs if pair[1].name == subject.name)


def test_complete_by_ends_an_attempt_and_is_its_deadline(subject, mode, gate):
    left = []

    def plain(_):
        left.append(seawall.remaining())
        gate.wait(60)

    async def coroutine(_):
        left.append(seawall.remaining())
        await asyncio.sleep(60)

    subject.declare(coroutine if mode.is_async else plain, complete_by="50ms", retry=attempts(2))
    handle = subject.run()

    assert (subject.outcome(handle), subject.attempts(handle)) == ("failed", 2)
    assert len(left) == 2
    assert max(left) <= 0.05


def test_jobs_steps_and_undos_share_the_concurrency(store):
    gauge = Gauge()

    def plain(_):
        with gauge:
            until(lambda: gauge.peak >= 3)
            time.sleep(0.002)

    async def coroutine(_):
        with gauge:
            await asyncio.sleep(0.002)

    subjects = [
        kind(store, f"{name} {fn.__name__}").declare(fn)
        for name, kind in SUBJECTS.items()
        for fn in (plain, coroutine)
    ]
    for subject in subjects * 8:
        subject.submit()
    seawall.Worker(*(each.source for each in subjects), concurrency=3).run_until_idle(timeout=60)

    assert (gauge.peak, gauge.total) == (3, 48)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_parallel_steps_and_undos_keep_to_the_concurrency(store, concurrency):
    trip, gauge = seawall.Workflow("trip", store), Gauge()

    def call(ctx):
        with gauge:
            until(lambda: gauge.peak >= concurrency)
            time.sleep(0.002)

    for number in range(12):
        trip.step(name=f"book {number}", group="all")(call).undo(call)

    @trip.step
    def last(ctx):
        raise seawall.PermanentError

    runs = [trip.start() for _ in range(2)]
    seawall.Worker(trip, concurrency=concurrency).run_until_idle(timeout=60)

    assert [run.status for run in runs] == ["compensated"] * 2
    assert (gauge.peak, gauge.total) == (concurrency, 48)


@pytest.mark.parametrize("handed_back", [False, True])
def test_a_blocked_loop_costs_the_others_no_attempt(subject, store, gate, monkeypatch, handed_back):
    if handed_back:
        monkeypatch.setattr(executor, "START_TIMEOUT", 50 * MILLISECOND)
    blocked, others = threading.Event(), seawall.Queue("others", store)

    @others.task
    async def block():
        blocked.set()
        gate.wait(60)

    async def quick(_):
        pass

    subject.declare(quick, complete_by="300ms", retry=attempts(1))
    with subject.worker(others):
        block.enqueue()
        assert blocked.wait(30)
        handle = subject.submit()
        time.sleep(0.5)
        gate.set()

        assert until(lambda: subject.outcome(handle), 30) == "done"
    assert subject.attempts(handle) == 1


def test_a_waiting_parent_gives_up_its_slot(subject, store, mode):
    children, trip = seawall.Queue("children", store), seawall.Workflow("trip", store)
    child = children.task(name="child")(lambda: 1)
    trip.step(name="book")(lambda ctx: 1)

    def plain(on_job):
        child.enqueue().result(30) if on_job else trip.start().wait(30)

    async def coroutine(on_job):
        if on_job:
            await (await child.enqueue_async()).result_async(30)
        else:
            await (await trip.start_async()).wait_async(30)

    subject.declare(coroutine if mode.is_async else plain, retry=attempts(1))
    handles = [subject.submit(on_job) for on_job in (True, False, True, False)]
    subject.worker(children, trip, concurrency=1).run_until_idle(timeout=20)

    assert list(map(subject.outcome, handles)) == ["done"] * 4


def test_attempts_that_fill_the_worker_are_reported(subject, gate, quick_monitor, caplog):
    subject.declare(lambda _: gate.wait(60))
    handles = [subject.submit() for _ in range(2)]

    with subject.worker(concurrency=2):
        until(lambda: status_of(subject)[1].hung == 2, 30)
        assert status_of(subject)[0].stalled
        until(lambda: "'call' may hang" in caplog.text, 30)
        assert "the worker is stalled: all 2 of its slots" in caplog.text
        gate.set()
        until(lambda: all(map(subject.outcome, handles)) and not status_of(subject)[0].stalled, 30)
        assert status_of(subject)[1].hung == 0


def test_a_worker_that_is_full_of_abandoned_attempts_ends(store, gate, quick_monitor, monkeypatch):
    monkeypatch.setattr(job_attempts, "MAX_ABANDONED", 2)
    monkeypatch.setattr(monitor, "GIVE_UP_AFTER", 100 * MILLISECOND)
    queue = seawall.Queue("q", store, complete_by="20ms", retry=attempts(1))
    queue.task(name="hang")(lambda: gate.wait(60)).enqueue_many([()] * 20)

    with pytest.raises(seawall.SeawallError, match=r"[34] attempts are stuck"):
        seawall.Worker(queue, concurrency=1).run_until_idle(timeout=30)


def test_when_an_abandoned_attempt_calls_for_a_restart(subject, gate, clock):
    started = threading.Event()
    subject.declare(lambda _: started.set() or gate.wait(60), complete_by="1m", retry=attempts(1))

    with subject.worker(clock=clock, grace="25s") as worker:
        reason, handle = worker.executor.monitor.reason_to_restart, subject.submit()
        assert started.wait(30)
        clock.advance("1m")
        assert until(lambda: subject.outcome(handle), 30) == "failed"
        clock.advance("24s")
        assert reason() is None
        clock.advance("1s")
        if subject.source.kind == "workflow":  # Its late result may yet call for another undo.
            assert reason() is None
            clock.advance("275s")
        assert "'call' still runs" in reason()
        gate.set()
        until(lambda: reason() is None, 30)


def ways_to_run_on(body):
    """Tasks whose attempt is given up on after 50 ms, while `body` runs on."""

    async def in_a_thread():
        await asyncio.to_thread(body)

    async def with_its_own_timeout():
        await asyncio.wait_for(asyncio.to_thread(body), 0.05)

    async def ignores_cancellation():
        shielded = asyncio.ensure_future(asyncio.to_thread(body))
        while not shielded.done():
            try:
                await asyncio.shield(shielded)
            except asyncio.CancelledError:
                continue

    limited = seawall.TimeLimiter("limit", timeout_duration="50ms")(body)
    return {
        "thread": (body, "50ms"),
        "to_thread": (in_a_thread, "50ms"),
        "deaf coroutine": (ignores_cancellation, "50ms"),
        "wait_for": (with_its_own_timeout, None),
        "time limiter": (limited, None),
    }


@pytest.mark.parametrize("way", ways_to_run_on(lambda: None))
def test_an_abandoned_job_keeps_its_slot_in_max_running(sql_site, way, gate):
    gauge = Gauge()

    def body():
        with gauge:
            gate.wait(60)

    fn, limit = ways_to_run_on(body)[way]
    queues = [
        seawall.Queue("q", sql_site.connect(), max_running=1, retry=attempts(50)) for _ in range(2)
    ]
    task, _ = [each.task(name="pay", complete_by=limit)(fn) for each in queues]
    jobs = task.enqueue_many([(), ()])

    with seawall.Worker(queues[0]), seawall.Worker(queues[1]):
        until(lambda: gauge.total)
        time.sleep(0.3)
        assert gauge.total == 1
        gate.set()
        for job in jobs:
            job.result(30)

    assert gauge.peak == 1
    assert sum(job.record().attempts for job in jobs) >= 3


@pytest.mark.parametrize(
    ("sql_site", "timed_out"), [("sqlite", False), ("postgres", True)], indirect=["sql_site"]
)
def test_a_job_keeps_its_slot_after_its_worker_has_stopped(sql_site, gate, timed_out):
    gauge, limit = Gauge(), "50ms" if timed_out else None
    retry = attempts(3, retry_exceptions=[KeyError])  # A timeout is the end of the job.

    def body():
        with gauge:
            gate.wait(60)

    first, second = (
        seawall.Queue("q", sql_site.connect(), max_running=1, lease="1s", retry=retry) for _ in "ab"
    )
    job = first.task(body, complete_by=limit).enqueue()
    other = second.task(body).enqueue()
    with seawall.Worker(first, grace="100ms"):
        until(lambda: gauge.total)

    with seawall.Worker(second):
        time.sleep(1.6)
        assert (gauge.total, job.state) == (1, "running")
        gate.set()
        other.result(30)
        until(lambda: job.state in ("dead", "succeeded"), 30)

    record = job.record()
    if timed_out:
        assert (record.state, gauge.total) == ("dead", 2)
        assert "passed its complete_by" in record.error
    else:
        assert (record.state, record.attempts, gauge.total) == ("succeeded", 1, 3)


def test_a_step_that_lands_from_a_thread_after_its_undo_is_undone_again(store, gate):
    trip, bookings = seawall.Workflow("trip", store), set()

    @trip.step(complete_by="50ms", retry=attempts(1))
    async def book(ctx):
        await asyncio.to_thread(lambda: gate.wait(60) and bookings.add(ctx.key))

    @book.undo
    def cancel(ctx):
        cancelled.append(ctx.step_key in bookings)

    cancelled = []
    with seawall.Worker(trip):
        assert trip.start().wait(30) == "compensated"
        time.sleep(0.3)
        gate.set()
        until(lambda: cancelled == [False, True], 30)
