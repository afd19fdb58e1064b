import asyncio
import logging
import os
import subprocess
import sys
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.testing import ManualClock, isolated_store
from seawall.work import time_skipping
from tests.support.servers import until

START = datetime(2027, 3, 26, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.fixture
def real(tmp_path):
    with seawall.connect(tmp_path / "real.db") as store:
        yield store


@pytest.fixture
def isolated(real):
    with isolated_store(start=START) as store:
        yield store


@pytest.fixture
def queue(real):
    return seawall.Queue("q", real)


def test_the_real_store_is_not_touched(sql_store):
    queue = seawall.Queue("q", sql_store)
    task = queue.task(name="t")(lambda: None)
    kept = task.enqueue()

    for _ in range(2):
        with isolated_store():
            assert queue.stats().ready == 0
            task.enqueue_many([(), ()])
            assert queue.stats().ready == 2

    assert [job.id for job in queue.jobs("ready")] == [kept.id]


def test_a_schedule_ticks_at_its_own_times(isolated, queue):
    seen = []
    task = queue.task(name="t")(
        lambda: seen.append((seawall.current_job().scheduled_for, isolated.now()))
    )
    schedule = task.schedule(cron="30 2 * * *", tz="Europe/Berlin")
    expected = [tick.astimezone(UTC) for tick in schedule.upcoming(3)]

    isolated.advance("3d", queue)

    assert seen == list(zip(expected, expected, strict=True))
    assert isolated.now() == START + 72 * HOUR


def test_a_delay_ends_exactly_and_the_job_is_kept(isolated, queue):
    task = queue.task(name="t")(lambda: 7)
    job, late = task.options(delay="2d").enqueue(), task.options(delay="9d").enqueue()

    isolated.advance(48 * HOUR - timedelta(microseconds=1), queue)
    assert job.state == "delayed"
    isolated.advance("1us", queue)
    assert job.state == "succeeded"
    isolated.advance("5d", queue)

    assert (job.result(), late.state) == (7, "delayed")


def refuse():
    raise ConnectionError


def test_a_day_of_retries(isolated, queue):
    job = queue.task(refuse).enqueue()

    isolated.advance("23h", queue)
    assert job.state == "delayed"
    isolated.advance("1d", queue)

    assert job.state == "dead"


def test_a_scheduled_jobs_retries_end_at_the_next_tick(isolated, queue):
    attempts = []

    @queue.task
    def report():
        attempts.append((seawall.current_job().scheduled_for, isolated.now()))
        raise ConnectionError

    report.schedule(every="1h")
    isolated.advance("179m", queue)

    assert {tick for tick, _ in attempts} == {START + HOUR, START + 2 * HOUR}
    assert HOUR / 2 < max(time - tick for tick, time in attempts) < HOUR
    assert "ConnectionError" in queue.jobs("dead")[0].error


def test_run_until_idle_skips_only_what_it_would_wait_for(isolated, queue):
    retry = seawall.Retry("r", max_attempts=3, wait_duration="20s")
    failing = queue.task(retry=retry)(refuse).enqueue()
    delayed = queue.task(name="t")(lambda: None).options(delay="50s").enqueue()

    seawall.Worker(queue).run_until_idle(60)

    assert (failing.state, delayed.state) == ("dead", "delayed")
    assert isolated.now() == START + timedelta(seconds=40)


def test_waiting_for_a_result_skips_also_within_a_job(isolated, queue):
    child = queue.task(name="child")(lambda: 1)
    parent = queue.task(name="parent")(lambda: child.options(delay="1h").enqueue().result() + 1)

    with seawall.Worker(queue):
        job = parent.options(delay="1d").enqueue()
        with pytest.raises(TimeoutError):
            job.result(0.01)
        assert asyncio.run(job.result_async("2d")) == 2

    assert isolated.now() == START + 25 * HOUR


@pytest.mark.parametrize("setting", ["rate_limiter", "rate_limiter_per_partition"])
def test_a_rate_limit_follows_the_clock(real, setting):
    limiter = seawall.RateLimiter("l", limit_for_period=2, limit_refresh_period="1m")
    queue, calls = seawall.Queue("q", real, **{setting: limiter}), []
    task = queue.task(name="t")(lambda _: calls.append(1))

    for _ in range(2):
        with isolated_store(start=START) as isolated:
            calls.clear()
            task.options(partition="a").enqueue_many(range(9))
            isolated.advance("150s", queue)
            assert len(calls) == 6


def test_an_ordered_partition_waits_for_its_first_job(isolated, real):
    queue, calls = seawall.Queue("q", real, ordered=True), []
    task = queue.task(name="t")(lambda n: calls.append(n)).options(partition="a")
    task.options(delay="1h").enqueue(1)
    task.enqueue(2)

    isolated.advance("59m", queue)
    assert calls == []
    isolated.advance("1m", queue)

    assert calls == [1, 2]


def test_a_workflow_passes_its_delays_and_timeouts(isolated, real, caplog):
    flow, times = seawall.Workflow("w", real), []
    flow.step(name="welcome")(lambda ctx: times.append(ctx.scheduled_for))
    flow.step(name="remind", delay="3d")(lambda ctx: times.append(isolated.now()))
    flow.step(name="pay", approval="paid", timeout="2d")(lambda ctx: None)
    flow.schedule(cron="0 13 26 3 *")

    with caplog.at_level(logging.WARNING):
        isolated.advance("73h", flow)
        assert times == [START + HOUR, START + 73 * HOUR]
        isolated.advance("2d", flow)

    assert [run.status for run in flow.runs()] == ["compensated"]
    assert [each.message for each in caplog.records if "'w'" not in each.message] == []


def test_a_job_that_never_ends_is_an_error(isolated, queue, monkeypatch):
    monkeypatch.setattr(time_skipping, "STUCK_AFTER", 100_000_000)

    @queue.task
    async def hang():
        await asyncio.sleep(600)

    hang.enqueue()
    with pytest.raises(TimeoutError, match="cannot move on"):
        isolated.advance("1h", queue)


def test_a_worker_that_the_test_leaves_running_is_stopped(queue):
    job = queue.task(name="t")(lambda: None).enqueue()

    with isolated_store():
        worker = seawall.Worker(queue).__enter__()

    until(lambda: not worker.running)
    assert job.state == "ready"


def test_a_worker_that_started_earlier_is_an_error(queue):
    task = queue.task(name="t")(lambda: 1)
    error = pytest.raises(seawall.ConfigError, match="a worker is already running")
    with seawall.Worker(queue), error, isolated_store():
        pass

    with isolated_store(), seawall.Worker(queue):
        assert task.options(delay="1h").enqueue().result("2h") == 1


def test_a_workflow_works_in_one_test_after_another(real):
    flow = seawall.Workflow("w", real)
    flow.step(name="s", delay="1h")(lambda ctx: 3)

    for _ in range(2):
        with isolated_store(), seawall.Worker(flow):
            assert flow.start(id="same").result() == 3
            assert len(flow.runs()) == 1


def test_a_job_does_not_leave_the_process(isolated, queue):
    job = queue.task(isolation="process")(process_id).enqueue()

    isolated.advance(0, queue)

    assert job.result() == os.getpid()


def process_id():
    return os.getpid()


def test_signals_children_and_items_arrive_before_time_moves_on(isolated, real):
    flow, child, times = seawall.Workflow("w", real), seawall.Workflow("c", real), []
    child.step(name="ship", delay="1h")(lambda ctx: None)
    flow.step(name="confirm", signal="paid", timeout="2h")(lambda ctx: None)
    flow.child(child)
    flow.step(name="pay", each=lambda ctx: [1, 2, 3], max_running=1)(lambda ctx: None)
    flow.step(name="end")(lambda ctx: times.append(isolated.now()))
    flow.signal("early", "paid")
    flow.start(id="early"), flow.start(id="late")

    isolated.advance("1h", flow, child)
    flow.signal("late", "paid")
    isolated.advance("1d", flow, child)

    assert times == [START + HOUR, START + 2 * HOUR]


def test_later_debounce_and_expiry(isolated, queue):
    times = []

    @queue.task
    def poll():
        times.append(isolated.now())
        if len(times) < 2:
            raise seawall.Later("1h")

    for _ in range(2):
        poll.options(key="k", debounce="2h").enqueue()
        isolated.advance("1h", queue)
    isolated.advance("1d", queue)
    queue.pause()
    job = poll.options(expires="1h").enqueue()
    isolated.advance("1h", queue)

    assert (times, job.state) == ([START + 3 * HOUR, START + 4 * HOUR], "expired")


@pytest.mark.parametrize("kind", ["job", "step"])
def test_later_with_a_datetime_waits_until_that_time_on_the_stores_clock(isolated, real, kind):
    times = []

    def poll(*_):
        times.append(isolated.now())
        if len(times) < 2:
            raise seawall.Later(START + 3 * HOUR)

    isolated.advance("1h")
    if kind == "job":
        source = seawall.Queue("q", real)
        source.task(poll).enqueue()
    else:
        source = seawall.Workflow("w", real)
        source.step(poll)
        source.start()
    isolated.advance("1d", source)

    assert times == [START + HOUR, START + 3 * HOUR]


def test_the_descendants_of_a_scheduled_run_see_its_tick(isolated, real):
    seen = []
    parent, child, grandchild = (seawall.Workflow(name, real) for name in "abc")
    grandchild.step(name="note")(lambda ctx: seen.append(ctx.scheduled_for))
    child.child(grandchild)
    parent.child(child)
    [tick] = parent.schedule(cron="@daily", tz="Asia/Tokyo").upcoming()

    isolated.advance("1d", parent, child, grandchild)

    assert [each.isoformat() for each in seen] == [tick.isoformat()]


def test_a_job_sees_its_tick_in_the_zone_of_its_own_schedule(isolated, real):
    queue, seen = seawall.Queue("q", real), []
    bill = queue.task(name="bill")(lambda: seen.append(seawall.current_job().scheduled_for))
    for name, tz in {"a": "Asia/Tokyo", "b": ZoneInfo("Europe/Berlin"), "c": None}.items():
        bill.schedule(cron="@monthly", tz=tz, name=name)

    isolated.advance("7d", queue)

    assert [f"{each:%m-%d %H%z}" for each in seen] == [f"04-01 00+0{n}00" for n in (9, 2, 0)]


CONFTEST = """
from django.conf import settings

settings.configure(
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "seawall.django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "development.db"}},
)
"""
SUITE = """
import django.test, pytest, seawall, seawall.django
from django.contrib.auth.models import Group

queue = seawall.Queue("q", seawall.django.store())


@queue.task
def rename(id):
    return Group.objects.filter(id=id).update(name="renamed")


def check(store):
    assert (queue.stats().delayed, Group.objects.count()) == (0, 0)
    group = Group.objects.create(name="new")
    job, _ = [rename.options(delay=delay).enqueue(group.id) for delay in ("1d", "3d")]
    store.advance("2d", queue)
    assert (job.result(), Group.objects.get().name) == (1, "renamed")


@pytest.mark.parametrize("number", range(3))
def test_fixture(isolated_store, db, number):
    check(isolated_store)


class Style(django.test.TestCase):
    def setUp(self):
        self.store = self.enterContext(seawall.testing.isolated_store())

    def test_one(self):
        check(self.store)

    test_two = test_one
"""


@pytest.mark.parametrize("processes", ["0", pytest.param("2", marks=pytest.mark.chaos)])
def test_under_pytest_django_and_xdist(tmp_path, processes):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_app.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-q", "-n", processes]

    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "5 passed" in run.stdout, run.stdout
    assert not (tmp_path / "development.db").exists()


def test_the_clock_stops_where_a_job_expires(isolated, real):
    queue, started = seawall.Queue("q", real, ordered=True), []
    task = queue.task(name="t")(lambda: started.append(isolated.now())).options(partition="p")

    @queue.task
    def poll():
        raise seawall.Later("5h")

    first = poll.options(partition="p", expires="1h").enqueue()
    task.enqueue()
    isolated.advance("3h", queue)

    assert first.state == "expired"
    assert [round((time - START) / HOUR, 2) for time in started] == [1]


def test_the_clock_stops_at_the_ticks_of_every_schedule(isolated, queue):
    seen = []
    task = queue.task(name="t")(lambda: seen.append((isolated.now() - START) / HOUR))
    for every in ("2h", "3h"):
        task.schedule(every=every, name=every)

    isolated.advance("4h", queue)

    assert seen == [2, 3, 4]


class BusyWorker:
    """A worker that has jobs for the first 50 ms of `system`, the stand-in for real time."""

    def __init__(self, system, ends_jobs):
        self.system, self.ends_jobs, self.checks = system, ends_jobs, 0
        self.served = self.clock_moved = list

    def active_at(self):
        return self.system.now() * self.ends_jobs

    def is_quiet_since(self, time, waiting_counts):
        self.checks += 1
        assert self.checks < 1000, "the skipper does not pause between its checks"
        return self.system.now() >= 50 * MILLISECOND


@pytest.mark.parametrize("ends_jobs", [True, False])
def test_the_clock_waits_for_a_busy_worker_as_long_as_its_jobs_end(clock, monkeypatch, ends_jobs):
    monkeypatch.setattr(time_skipping, "SYSTEM_CLOCK", system := ManualClock())
    monkeypatch.setattr(time_skipping, "STUCK_AFTER", 10 * MILLISECOND)
    skipper = time_skipping.TimeSkipper(clock, lambda time: clock.sleep(time - clock.now()))
    skipper.workers.add(BusyWorker(system, ends_jobs))

    with nullcontext() if ends_jobs else pytest.raises(TimeoutError, match="has ended for 10ms"):
        skipper.run_to(SECOND)

    assert (clock.elapsed, system.elapsed) == ((1, 0.05) if ends_jobs else (0, 0.01))


def test_a_lease_that_expires_in_skipped_time_is_no_warning(real, isolated, caplog):
    caplog.set_level(logging.DEBUG, "seawall")
    with seawall.LeaderElection("e", real, lease="1s").lead():
        isolated.advance("6d")
        until(lambda: "lost term" in caplog.text)

    assert [it.message for it in caplog.records if it.levelno >= logging.WARNING] == []
