"""Tickers on both stores, with a manual clock in place of the store's."""

import json
from collections import Counter
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from seawall.core.audit import StateChanged
from seawall.core.durations import SECOND
from seawall.core.log import Throttle
from seawall.stores.audit import audit_trail
from seawall.stores.sqlite import SqliteStore
from seawall.telemetry import store_stats
from seawall.testing import ManualClock
from seawall.work.schedules import decisions, ticker
from seawall.work.schedules.actions import ScheduleInUse, ScheduleNotFound, apply_to_schedule
from seawall.work.schedules.records import ScheduleRecord, list_schedules
from seawall.work.storage import schedules
from seawall.work.storage.claims import Subscription
from tests.support.calls import Script, record
from tests.support.servers import until

HOUR = 3600 * SECOND


class ShiftedStore:
    """A store whose `{now}` is a manual clock's, on either engine."""

    def __init__(self, store, clock):
        self.store, self.clock = store, clock
        self.round_trips = 0
        self.lose_reply = False

    def __getattr__(self, name):
        return getattr(self.store, name)

    def shift(self, sql, values):
        return sql.replace("{now}", "CAST(:shifted AS BIGINT)"), {
            **values,
            "shifted": self.clock.wall(),
        }

    def batch(self, statements, **options):
        self.round_trips += 1
        return self.store.batch([self.shift(*each) for each in statements], **options)

    read_batch = batch

    def transaction(self, body, **options):
        self.round_trips += 1
        result = self.store.transaction(
            lambda run: body(lambda *each: run(*self.shift(*each))), **options
        )
        if self.lose_reply:
            self.lose_reply = False
            raise self.store.unavailable_error("the reply was lost")
        return result


class Release:
    """The ticker of one worker, which the test drives pass by pass."""

    def __init__(self, world, tasks=("report",), queue=None, **settings):
        self.queue = seawall.Queue("q", world.store, **(queue or {}))
        for name in tasks:
            task = self.queue.task(name=name)(lambda *args: None)
        self.schedule = task.schedule(**settings) if settings else None
        self.world, self.tasks = world, tasks

    def start(self):
        served = [Subscription("q", self.tasks, "w", SECOND)]
        declared = self.queue.schedules.values()
        self.ticker = ticker.Ticker(self.world.shifted, declared, served, bool, lambda _: None)
        self.world.running.append(self)
        self.world.advance(0)
        return self

    def stop(self):
        self.kill()
        self.ticker.close()
        self.ticker.join(seawall.core.clock.SYSTEM_CLOCK.now() + 30 * SECOND)

    def kill(self):
        self.world.running.remove(self)


class World:
    def __init__(self, store):
        self.store, self.clock, self.running = store, ManualClock(), []
        self.shifted = ShiftedStore(store, self.clock)

    def deploy(self, **settings):
        return Release(self, **settings).start()

    def advance(self, duration, finish=True):
        if finish and self.running:
            self.finish()
        self.clock.advance(duration)
        for release in self.running * 2:
            release.ticker._work()

    def finish(self):
        self.store.ensure(ticker.JOBS)
        self.store.execute("UPDATE {jobs} SET state = 'succeeded', finished_at = 1")

    def hours(self):
        rows = self.store.read("SELECT scheduled_for FROM {jobs} ORDER BY 1")
        return [tick / HOUR for (tick,) in rows]

    def arguments(self):
        rows = self.store.read("SELECT payload FROM {jobs} ORDER BY scheduled_for")
        return [json.loads(payload)[0][0] for (payload,) in rows]


@pytest.fixture
def world(sql_store):
    return World(sql_store)


@pytest.fixture
def no_head_start(monkeypatch):
    monkeypatch.setattr(ticker, "RENEWAL_HEAD_START", 0)


def test_each_tick_makes_one_job_and_a_new_schedule_has_missed_none(world):
    world.advance("10h")
    for _ in range(3):
        world.deploy(every="1h", missed="all")
    for _ in range(6):
        world.advance("30m")

    assert world.hours() == [11, 12, 13]


def test_a_decision_from_a_stale_row_changes_nothing(world, monkeypatch):
    slow, quick = world.deploy(every="1h", overlap=True), world.deploy(every="1h", overlap=True)
    fire = slow.ticker._fire
    monkeypatch.setattr(slow.ticker, "_fire", lambda *a: [quick.ticker._work(), fire(*a)][1])

    world.advance("1h")

    assert world.hours() == [1]


def test_a_lost_reply_repeats_nothing(world):
    world.deploy(every="1h", overlap=True)
    world.shifted.lose_reply = True

    world.advance("1h")

    assert (world.hours(), world.shifted.lose_reply) == ([1], False)


@pytest.mark.parametrize(
    ("missed", "overlap", "expected"),
    [
        ("latest", False, [3, 4]),
        ("skip", False, [4]),
        ("all", True, [1, 2, 3, 4]),
        ("all", False, [1, 2, 3, 4]),
    ],
)
def test_missed_ticks(world, missed, overlap, expected):
    world.deploy(cron="@hourly", missed=missed, overlap=overlap).kill()
    world.advance("190m")

    world.deploy(cron="@hourly", missed=missed, overlap=overlap)
    assert len(world.hours()) == (3 if overlap else missed != "skip")
    for step in ("1m", "1m", "48m"):
        world.advance(step)

    assert world.hours() == expected


def test_catching_up_is_bounded(world, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_MISSED", 3)
    world.deploy(every="1h", missed="all", overlap=True)

    world.advance("1000h")

    assert world.hours() == [998, 999, 1000]


@pytest.mark.parametrize("missed", ["latest", "all"])
@pytest.mark.parametrize(("overlap", "expected"), [(False, [1, 4]), (True, [1, 2, 3, 4])])
def test_overlap(world, missed, overlap, expected, caplog, monkeypatch):
    monkeypatch.setattr(ticker, "_THROTTLE", Throttle(per_minute=1))
    schedule = world.deploy(every="1h", overlap=overlap, missed=missed).schedule
    for _ in range(3):
        world.advance("1h", finish=False)
    assert schedule.record().skipped == (0 if overlap else 2)
    assert ("skips a tick, because" in caplog.text) is not overlap

    world.advance("1h")

    assert (world.hours(), schedule.record().skipped) == (expected, 0)


def test_a_rolling_deploy_changes_the_arguments_and_keeps_every_tick(world):
    old = [world.deploy(every="1h", args=["old"]) for _ in range(2)]
    world.advance("1h")
    for each in old:
        world.clock.advance("1h")
        world.finish()
        each.stop()
        world.deploy(every="1h", args=["new"])
    world.advance("1h")

    assert world.hours() == [1, 2, 3, 4]
    assert world.arguments()[2:] == ["new", "new"]


def test_the_newest_timing_wins_while_old_workers_still_run(world):
    world.deploy(every="1h")
    world.advance("1h")
    world.deploy(every="2h")
    for _ in range(12):
        world.advance("15m")

    assert world.hours() == [1, 2, 4]


def test_a_tick_of_both_timings_survives_a_deploy_with_a_gap(world):
    world.deploy(cron="0 2 * * *").stop()
    world.advance("121m")

    world.deploy(cron="0 2,14 * * *")

    assert world.hours() == [2]


def test_the_old_definition_returns_when_the_new_worker_is_gone(world, no_head_start):
    world.deploy(every="1h")
    world.advance("3590s")
    world.deploy(every="30d").kill()

    world.advance("15s")
    assert world.hours() == []
    world.advance("20s")

    assert world.hours() == [1]


def test_a_removed_schedule_ticks_until_its_last_worker_stops(world, no_head_start):
    old = world.deploy(every="1h")
    world.deploy()
    world.advance("1h")
    assert [each.name for each in list_schedules(world.store)] == ["report"]

    old.stop()
    world.advance("3h")
    assert (world.hours(), list_schedules(world.store)) == ([1], [])

    world.deploy(every="1h")
    assert world.hours() == [1]


def test_a_worker_without_the_task_leaves_its_schedule_alone(world):
    world.deploy(every="1h").kill()
    world.deploy(tasks=["other"])

    world.advance("3h")

    assert [each.name for each in list_schedules(world.store)] == ["report"]


def test_ticks_continue_after_the_stores_clock_was_a_year_ahead(world):
    world.clock.advance("365d")
    world.deploy(every="1h")
    world.clock = world.shifted.clock = ManualClock()

    world.deploy(every="1h")
    world.advance("1h")

    assert world.hours() == [1]


def test_a_full_queue_delays_a_tick(world):
    release = world.deploy(every="1h", overlap=True, missed="all", queue={"max_depth": 1})
    for _ in range(3):
        world.advance("1h", finish=False)
    assert world.hours() == [1]

    for _ in range(2):
        world.advance("1s")

    assert world.hours() == [1, 2, 3]
    assert release.schedule.record().next_tick.timestamp() == 4 * 3600


def test_idle_schedules_cost_one_round_trip_for_each_pass(world):
    release = Release(world)
    for number in range(1000):
        release.queue.tasks["report"].schedule(every="1h", name=str(number))
    release.start()
    world.shifted.round_trips = 0

    for _ in range(15):
        world.clock.advance("2s")
        assert release.ticker._work() <= ticker.PASS_INTERVAL
    assert world.shifted.round_trips == 15 + 1

    world.advance("1h")
    assert Counter(world.hours()) == {1: 1000}


def command(site, *arguments):
    return CliRunner().invoke(main, ["schedules", *arguments], env=site.env)


def test_the_command_lists_pauses_resumes_and_fires(sql_site):
    queue, calls = seawall.Queue("q", sql_site.connect()), []
    task = queue.task(name="report")(lambda: calls.append(1))
    schedule = task.schedule(cron="0 2 29 2 *", tz="Europe/Berlin")
    seawall.Worker(queue).run_until_idle(60)
    tick = schedule.upcoming()[0]
    assert f"(Europe/Berlin)  -          {tick.year}-02-29 01:00:00Z" in command(sql_site).output

    assert command(sql_site, "pause", "report").exit_code == 0
    assert command(sql_site, "fire", "report").exit_code == 0
    seawall.Worker(queue).run_until_idle(60)
    [listed] = json.loads(command(sql_site, "--json").output)
    assert (calls, listed["paused"], listed["next_tick"]) == ([1], True, None)
    assert queue.get(listed["last_job"]).state == "succeeded"

    command(sql_site, "resume", "report")
    assert schedule.record().next_tick == tick
    assert "Did you mean 'report'?" in command(sql_site, "pause", "repot").output
    command(sql_site, "forget", "report", "--queue", "q")
    assert schedule.record() is None


@pytest.fixture
def manual(tmp_path, clock):
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield store


def test_the_ticks_of_a_pause_are_not_missed(manual, clock):
    queue, calls = seawall.Queue("q", manual), []
    schedule = queue.task(name="t")(lambda: calls.append(1)).schedule(every="1h", missed="all")
    schedule.pause()
    clock.advance("150m")
    seawall.Worker(queue).run_until_idle(60)

    schedule.resume()
    clock.advance("30m")
    seawall.Worker(queue).run_until_idle(60)

    assert calls == [1]


def test_the_metric_and_the_check_show_an_overdue_schedule(manual, clock):
    queue, check = seawall.Queue("q", manual), seawall.checks.schedules(manual)
    queue.task(name="t")(lambda: None).schedule(every="1h")

    def overdue():
        samples = store_stats.samples(store_stats.read(manual))
        return [each.value for each in samples if "schedule_overdue" in str(each)]

    seawall.Worker(queue).run_until_idle(60)
    clock.advance("65m")
    assert overdue() == [300]
    with pytest.raises(seawall.CheckFailed, match="'t' is overdue by 5m"):
        check()

    seawall.Worker(queue).run_until_idle(60)
    assert (overdue(), check()["overdue"]) == ([0], 0)


def test_the_check_shows_a_schedule_that_only_skips(manual, clock):
    queue = seawall.Queue("q", manual)
    queue.task(name="t")(lambda: None).schedule(every="1h")
    queue_check = seawall.checks.schedules(manual, max_skipped=1)
    seawall.Worker(queue).run_until_idle(60)
    queue.pause()
    for _ in range(3):
        queue_check()
        clock.advance("1h")
        seawall.Worker(queue).run_until_idle(60)

    with pytest.raises(seawall.CheckFailed, match="skipped 2 ticks"):
        queue_check()


def test_a_workflow_runs_at_each_tick_even_after_one_needs_attention(sql_store):
    flow, inputs = seawall.Workflow("close", sql_store), []

    @flow.step(pivot=True)
    def book(ctx):
        inputs.append(ctx.input)

    @flow.step
    def send(ctx):
        raise seawall.PermanentError("no")

    flow.schedule(every="50ms", input={"region": "eu"})
    with seawall.Worker(flow):
        until(lambda: len(flow.runs("needs_attention")) >= 2)

    assert inputs[:2] == [{"region": "eu"}] * 2


def test_only_the_highest_version_of_a_workflow_is_started(manual, clock):
    ran = []

    def define(version):
        flow = seawall.Workflow("close", manual, version=version)
        flow.step(name="book")(lambda ctx: ran.append(version))
        flow.schedule(every="1h")
        return flow

    with seawall.Worker(new := define(2)):
        until(lambda: (stored := new.schedules["close"].record()) and stored.has_worker)
        clock.advance("1s")
        with seawall.Worker(define(1)):
            clock.advance("1h")
            until(lambda: ran)

    assert ran == [2]


@pytest.fixture
def exact(manual, clock, monkeypatch):
    """A world whose records, actions and tickers all follow one clock."""
    monkeypatch.setattr(ticker, "SYSTEM_CLOCK", clock)
    monkeypatch.setattr(ticker, "_THROTTLE", Throttle(per_minute=1))
    world = World(manual)
    world.clock = world.shifted.clock = clock
    return world


def test_a_tick_shows_in_the_record_and_as_an_event(exact):
    release = exact.deploy(every="1h")
    events, before = record(release.queue), release.schedule.record()

    exact.advance("1h")

    [job] = release.queue.jobs("ready")
    one, two = (datetime(1970, 1, 1, hour, tzinfo=UTC) for hour in (1, 2))
    assert (before.last_tick, before.last_job, before.next_tick) == (None, None, one)
    assert release.schedule.record() == ScheduleRecord(
        "report", "q", "report", "every 1h", False, True, one, job.id, two, 0, 0, before.revision
    )
    assert [(it.type, it.job, it.task) for it in events] == [("ENQUEUED", job.id, "report")]


def test_the_schedule_of_a_dead_worker_can_be_forgotten_after_30_seconds(exact):
    def act(action):
        return apply_to_schedule(exact.store, action, "q", "report")

    schedule = exact.deploy(every="1h").schedule
    exact.clock.advance(29.5)
    assert schedule.record().has_worker
    with pytest.raises(ScheduleInUse, match="pause it instead"):
        act("forget")

    exact.clock.advance(0.5)

    assert not schedule.record().has_worker
    assert act("forget")
    with pytest.raises(ScheduleNotFound):
        act("pause")


def test_a_worker_that_stops_releases_only_its_own_definition(exact):
    old = exact.deploy(every="1h")
    exact.advance(1)
    new, has_worker = exact.deploy(every="2h"), []

    for release in (old, new):
        release.ticker._is_ending = lambda: True
        release.stop()
        has_worker.append(new.schedule.record().has_worker)

    assert has_worker == [True, False]


def test_a_repeated_action_changes_nothing_and_is_not_audited(exact):
    schedule = exact.deploy(every="1h").schedule

    for act in (schedule.pause, schedule.fire, schedule.resume):
        exact.clock.advance(1)
        assert act() is True
        exact.clock.advance(1)
        assert act() is False

    assert [each.action for each in audit_trail(exact.store)] == ["resume", "fire", "pause"]


def test_an_action_from_an_old_view_says_what_has_happened_since(exact):
    schedule = exact.deploy(every="1h").schedule
    seen = schedule.record().revision
    assert schedule.pause(if_revision=seen)

    for act, message in ((schedule.pause, "Already paused"), (schedule.resume, "Already changed")):
        with pytest.raises(StateChanged, match=message):
            act(if_revision=seen)


def test_an_action_on_a_schedule_that_no_worker_has_stored(exact):
    schedule = Release(exact, every="1h").schedule
    assert (schedule.record(), list_schedules(exact.store)) == (None, [])
    with pytest.raises(ScheduleNotFound):
        apply_to_schedule(exact.store, "pause", "q", "report")
    with pytest.raises(seawall.ConfigError, match="revision"):
        schedule.pause(if_revision=1)
    seen = exact.deploy(every="2h").schedule.record().revision
    exact.deploy(every="1h")

    with pytest.raises(StateChanged, match="Already changed"):
        schedule.pause(if_revision=seen)


def test_an_action_that_keeps_losing_to_workers_pauses_and_then_times_out(exact, monkeypatch):
    schedule, update = exact.deploy(every="1h").schedule, schedules.update_audited
    monkeypatch.setattr("seawall.work.poll.SYSTEM_CLOCK", exact.clock)
    monkeypatch.setattr(
        schedules, "update_audited", lambda row, entry: update(row._replace(revision=-1), entry)
    )

    with pytest.raises(seawall.StoreUnavailable):
        schedule.pause()

    assert (schedule.record().paused, max(exact.clock.sleeps)) == (False, 0.1)


def test_dropped_ticks_are_logged_but_not_for_each_pass(exact, caplog):
    exact.deploy(every="1h")

    exact.advance("190m"), exact.advance("3h")

    assert caplog.messages == [
        "schedule 'report' of 'q' drops ticks that it has missed, from 1970-01-01T01:00:00+00:00 on"
    ]


def test_a_schedule_that_waits_for_room_says_so_and_keeps_its_worker(exact, caplog):
    schedule = exact.deploy(every="1h", overlap=True, queue={"max_depth": 1}).schedule

    for step in ("1h", "1h", "1m"):
        exact.advance(step, finish=False)

    assert caplog.messages == [
        "schedule 'report' of 'q' is late, because queue 'q' is at its max_depth"
    ]
    assert (schedule.record().has_worker, schedule.record().overdue) == (True, 60)


def test_a_schedule_is_removed_after_a_head_start_and_deleted_a_day_later(exact, caplog):
    def after(duration):
        exact.advance(duration)
        return len(list_schedules(exact.store)), len(exact.store.read("SELECT 1 FROM {schedules}"))

    caplog.set_level("INFO", "seawall")
    exact.deploy(every="1h").kill()
    exact.deploy()

    assert [after(30), after(4), after(1)] == [(1, 1), (1, 1), (0, 1)]
    assert [after("1d"), after(1)] == [(0, 1), (0, 0)]
    assert caplog.messages.count("schedule 'report' of 'q' is no longer in the code") == 1


def test_a_new_worker_removes_an_expired_schedule_at_once(exact):
    exact.deploy(every="1h").kill()
    exact.advance(30)

    exact.deploy()

    assert list_schedules(exact.store) == []


def test_the_next_pass_is_at_the_next_tick_or_within_two_seconds(exact):
    release, delays = exact.deploy(every="1h"), []
    for seconds in (3500, 99.5, 0.5):
        exact.clock.advance(seconds)
        delays.append(release.ticker._pass() / SECOND)

    assert (delays, exact.hours()) == ([2, 0.5, 2], [1])


def test_a_worker_with_no_schedules_looks_often_only_while_it_expects_to_remove_one(exact):
    assert exact.deploy().ticker._work() == 60 * SECOND
    exact.deploy(every="1h")

    assert exact.deploy().ticker._work() == 2 * SECOND


class Refused(seawall.StoreUnavailable):
    transient = False


def test_an_outage_is_logged_once_and_only_a_permanent_error_ends_the_ticker(exact, caplog):
    release = exact.deploy(every="1h")
    exact.shifted.read_batch = Script(seawall.StoreUnavailable("it is down"))
    exact.advance("1h")
    assert (exact.hours(), release.ticker.error) == ([], None)

    del exact.shifted.read_batch
    exact.advance(1)
    assert exact.hours() == [1]
    assert caplog.messages == [
        "schedules may be late, because it is down",
        "schedules are on time again",
    ]

    exact.shifted.read_batch = Script(error := Refused("wrong password"))
    assert (release.ticker._work(), release.ticker.error) == (None, error)


def test_a_scheduled_run_has_its_tick_in_its_id_and_the_input_as_it_was_declared(manual, clock):
    flow, input = seawall.Workflow("close", manual), {"regions": ["eu"]}
    flow.step(name="book")(lambda ctx: ctx.input)
    flow.schedule(every="1h", input=input)
    input["regions"].append("us")

    for _ in range(2):
        seawall.Worker(flow).run_until_idle(60)
        clock.advance("1h")

    [run] = flow.runs()
    assert run.id.startswith("close-19700101T010000Z-")
    assert len(run.id) == len("close-19700101T010000Z-") + 8
    started = flow.get(run.id).history()[0]
    assert started.details == {"input": {"regions": ["eu"]}, "scheduled_for": 3600}
    assert started.by == "schedule 'close'"
    assert flow.schedules["close"].record().task is None


def test_the_id_of_a_scheduled_run_has_only_the_start_of_a_long_name(manual):
    schedule = seawall.Workflow("close", manual).schedule(every="1h", name="x" * 255)

    assert schedule.new_job_id(0).startswith(f"workflow:close:{'x' * 200}-1970")
