"""When a worker's ticker makes its passes, what they cost, and what it tells its worker."""

import threading
from queue import SimpleQueue

import pytest

import seawall
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.outage import RETRY_INTERVAL
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.testing import ManualClock
from seawall.work.schedules import ticker
from seawall.work.schedules.records import list_schedules
from seawall.work.storage import schedules
from seawall.work.storage.claims import Subscription
from tests.support.calls import Script
from tests.support.notifications import record_notifications
from tests.work.schedules.test_ticks import Release, World, exact, manual  # noqa: F401

SOON = 20 * MILLISECOND
DOWN = Script(seawall.StoreUnavailable("it is down"))


@pytest.fixture
def world(exact):  # noqa: F811
    exact.clock.advance(1)
    return exact


@pytest.fixture
def store(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield store


def ticker_of(world, source, on_pass=lambda queues: None):
    is_queue = isinstance(source, seawall.Queue)
    queue, task = ("q", "report") if is_queue else ("workflow:close", "1:abc")
    served = [Subscription(queue, [task], "w", SECOND)]
    return ticker.Ticker(world.shifted, source.schedules.values(), served, bool, on_pass)


def closing(world, **settings):
    flow = seawall.Workflow("close", world.store)
    flow.step(name="book")(lambda ctx: None)
    if settings:
        flow.schedule(**settings)
    return flow


def test_a_worker_is_idle_after_a_pass_that_made_no_job(world):
    passes, now = [], world.clock.now
    mine = ticker_of(world, Release(world, every="1h", overlap=True).queue, passes.append)
    assert (mine._pass(), mine.is_idle_since(0)) == (0, False)  # It has only added the row.
    mine._pass()
    assert (mine.is_idle_since(now()), mine.is_idle_since(now() + 1)) == (True, False)

    world.clock.advance("1h")
    mine._pass()
    assert (mine.active_at, mine.is_idle_since(now())) == (now(), False)
    world.clock.advance(1)
    mine._pass()

    assert mine.is_idle_since(now())
    assert passes == [set(), {"q"}, set()]


def test_a_worker_with_no_schedules_is_idle_from_its_first_pass_on(world):
    mine = ticker_of(world, Release(world).queue)
    assert not mine.is_idle_since(0)

    mine._pass()

    assert mine.is_idle_since(world.clock.now() + SECOND)


def test_a_worker_that_is_about_to_take_a_schedule_over_is_not_idle(world):
    old = world.deploy(every="1h")
    world.advance(1)
    world.deploy(every="2h").kill()
    idle = []
    for seconds in (29, 1, 4, 1):
        world.advance(seconds)
        idle.append(old.ticker.is_idle_since(world.clock.now()))

    assert idle == [True, False, False, True]


def test_after_an_outage_the_other_workers_get_their_head_start_again(world):
    world.deploy(every="1h").kill()
    world.deploy()
    world.advance(30)
    world.shifted.read_batch = DOWN
    world.advance(10)
    del world.shifted.read_batch

    world.advance(0)

    assert len(list_schedules(world.store)) == 1


def test_an_outage_delays_nothing_in_a_worker_with_no_schedules(world, caplog):
    mine = world.deploy().ticker
    world.shifted.read_batch = DOWN

    assert (mine._work(), caplog.messages) == (RETRY_INTERVAL, [])


@pytest.mark.parametrize(("is_manual", "delay"), [(True, SOON), (False, 2 * SECOND)])
def test_a_clock_that_a_test_moves_is_read_often(world, is_manual, delay):
    mine = world.deploy(every="1h").ticker
    world.clock.is_manual = is_manual

    assert mine._work() == delay


def test_the_time_that_a_pass_takes_counts_toward_the_next_tick(world):
    world.deploy(every="1h")
    took, delays = [0], []
    queue = Release(world, every="1h").queue
    mine = ticker_of(world, queue, lambda _: world.clock.advance(took[0]))
    world.clock.advance(3597.5)
    for took[0] in (0.5, 3):
        delays.append(mine._pass())

    assert delays == [SECOND, 0]


def test_a_request_that_waits_for_a_job_is_checked_less_often_as_the_job_gets_older(world):
    release, delays = world.deploy(every="1h"), []
    world.advance(3599)
    release.schedule.fire()
    for seconds in (0, 8, 100):
        world.clock.advance(seconds)
        delays.append(release.ticker._pass())

    assert delays == [SOON, SECOND, 2 * SECOND]


def test_a_pass_that_loses_a_race_logs_nothing_and_is_repeated_soon(world, monkeypatch, caplog):
    release, update = world.deploy(every="1h"), schedules.update
    world.advance("1h")
    world.clock.advance("1h")
    monkeypatch.setattr(schedules, "update", lambda rows: release.schedule.pause() and update(rows))

    assert (release.ticker._pass(), caplog.messages) == (SOON, [])
    assert not release.ticker.is_idle_since(world.clock.now())


@pytest.mark.parametrize("is_outdated", [False, True])
def test_a_row_that_was_deleted_is_back_after_a_minute(world, is_outdated):
    mine, found = Release(world, every="1h"), []
    if is_outdated:
        world.deploy(every="2h").kill()
        world.store.execute("UPDATE {schedules} SET version = 2")
    mine.start()
    world.store.execute("DELETE FROM {schedules}")
    for seconds in (59.5, 0.5):
        world.advance(seconds)
        found.append(mine.schedule.record())

    assert found[0] is None
    assert found[1].has_worker


def test_the_schedule_of_a_workflow_is_removed_by_a_worker_of_any_version(world):
    ticker_of(world, closing(world, every="1h"))._pass()
    assert len(list_schedules(world.store)) == 1

    ticker_of(world, closing(world))._pass()

    assert list_schedules(world.store) == []


def test_a_worker_that_started_while_the_clock_was_ahead_gives_way_to_a_newer_one(store):
    world = World(store)
    world.clock.advance("365d")
    world.deploy(every="1h")
    world.clock = world.shifted.clock = ManualClock()
    world.advance(1)
    world.advance(1)

    world.deploy(every="2h")
    world.advance("2h")

    assert [each.timing for each in list_schedules(store)] == ["every 2h"]


@pytest.mark.parametrize(("kind", "most"), [("jobs", 100), ("runs", 20)])
def test_missed_ticks_are_stored_in_bounded_transactions_that_notify_workers(world, kind, most):
    settings = {"every": 1, "missed": "all", "overlap": True}
    source = Release(world, **settings).queue if kind == "jobs" else closing(world, **settings)
    mine, notified = ticker_of(world, source), record_notifications(world.store)
    mine._pass()
    world.clock.advance(most + 1)

    assert mine._pass() == SOON
    assert world.store.read("SELECT state, priority FROM {jobs}") == [("ready", 0)] * most
    assert notified() == ["q" if kind == "jobs" else "workflow:close"]


@pytest.mark.parametrize("settings", [{"every": "1h"}, {}], ids=["a schedule", "none"])
def test_the_thread_makes_a_pass_when_asked_and_ends_with_its_worker(store, settings):
    world, passes = World(store), SimpleQueue()
    release = Release(world, **settings)
    mine = ticker_of(world, release.queue, lambda _: passes.put(threading.current_thread()))
    mine.start()
    thread = passes.get(timeout=30)
    mine.wake_if_older(SYSTEM_CLOCK.now())
    passes.get(timeout=30)

    mine.close()

    thread.join(4)  # A thread that is only idle would end after five seconds.
    assert not thread.is_alive()


def test_a_pass_is_not_asked_for_if_one_has_begun_since(world, monkeypatch):
    mine = world.deploy(every="1h").ticker
    monkeypatch.setattr(BackgroundLoop, "wake", wake := Script(None))

    mine.wake_if_older(world.clock.now())
    assert wake.calls == 0
    mine.wake_if_older(world.clock.now() + 1)
    assert wake.calls == 1


def test_a_row_is_read_only_when_its_declaration_is_half_used_up(world):
    release, rows = world.deploy(every="1h"), []
    world.deploy(every="1h")
    read = world.shifted.read_batch

    def counting(statements, **options):
        rows.append(len((results := read(statements, **options))[-1]))
        return results

    world.shifted.read_batch = counting
    for seconds in (14.5, 0.5, 0):
        world.clock.advance(seconds)
        release.ticker._pass()

    assert rows == [0, 1, 0]


def test_an_outage_while_a_tick_is_stored_is_logged_as_one(world, caplog):
    world.deploy(every="1h")
    world.shifted.transaction = DOWN

    world.advance("1h")

    assert caplog.messages == ["schedules may be late, because it is down"]


def test_resuming_a_schedule_that_is_not_paused_keeps_its_overdue_tick(world):
    schedule = world.deploy(every="1h").schedule
    world.clock.advance("1h")

    assert (schedule.resume(), schedule.record().overdue) == (False, 1)


def test_the_input_is_a_part_of_the_definition_whatever_the_order_of_its_keys(world):
    inputs = {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1}

    one, same, other = (
        closing(world, every=1, input=it).schedules["close"].digest for it in inputs
    )

    assert one == same != other


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_ticker_with_nothing_to_release_does_not_use_the_store_at_its_end(world, is_declared):
    mine = ticker_of(world, Release(world, **{"every": "1h"} if is_declared else {}).queue)
    if not is_declared:
        mine._pass()
    world.shifted.round_trips = 0

    mine.close()
    mine.join(world.clock.now() + 30 * SECOND)

    assert world.shifted.round_trips == 0
