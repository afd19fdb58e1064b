"""When a test's clock may move, although workers and other threads act at the same time."""

from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.sqlite import SqliteStore
from seawall.testing import ManualClock
from seawall.work import time_skipping
from seawall.work.storage.claims import Subscription, register
from seawall.work.storage.schema import JOBS, RUNS
from seawall.work.time_skipping import Served, TimeSkipper
from tests.support.calls import Script


class Worker:
    """A worker at rest, whose store has a job that is due in 30 seconds."""

    def __init__(self, store):
        self.queue = seawall.Queue("q", store)
        self.task = self.queue.task(name="t")(lambda: None)
        self.job = self.task.options(delay=30).enqueue()
        register(["q"]).run(store)
        self.sources = [Served(store, Subscription("q", ["t"], "me", SECOND), 0)]
        self.served = lambda: self.sources
        self.active_at, self.is_quiet_since = Script(0), Script(True)
        self.stop, self.clock_moved = Script(None), Script(None)


class Bystander:
    """Another worker, which is always at rest."""

    served = stop = clock_moved = staticmethod(list)
    active_at, is_quiet_since = Script(0), Script(True)


class Loop:
    def __init__(self, name, work):
        self.work, self.wake, self.stop = work, Script(None), Script(None)


@pytest.fixture
def system(monkeypatch):
    """Stands in for real time."""
    monkeypatch.setattr(time_skipping, "SYSTEM_CLOCK", system := ManualClock())
    system.advance(1000)
    return system


@pytest.fixture
def worker(tmp_path, clock):
    clock.advance(100)
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield Worker(store)


@pytest.fixture
def skipper(clock, system, worker, monkeypatch):
    monkeypatch.setattr(time_skipping, "BackgroundLoop", Loop)
    skipper = TimeSkipper(clock, lambda time: clock.sleep(time - clock.now()))
    skipper.add(worker), skipper.workers.add(Bystander())
    return skipper


def wait(skipper, seconds, *answers):
    return skipper.skipping(Script(*answers), bool, int(seconds * SECOND), False)(0)


@pytest.mark.parametrize(("timeout", "sleeps"), [(29.999, []), (30, [30])])
def test_a_wait_moves_the_clock_no_further_than_its_timeout(skipper, clock, timeout, sleeps):
    wait(skipper, timeout, None)

    assert clock.sleeps == sleeps


def test_a_wait_leaves_the_clock_if_it_is_answered_or_nothing_will_happen(skipper, worker, clock):
    assert wait(skipper, 60, "done") == "done"
    worker.job.cancel()

    assert (wait(skipper, 60, None), clock.sleeps, worker.clock_moved.calls) == (None, [], 1)


def test_a_wait_asks_again_after_fifty_milliseconds_of_a_busy_worker(skipper, worker, system):
    worker.is_quiet_since = Script(False)

    assert wait(skipper, 60, None) is None

    assert (set(system.sleeps), system.elapsed) == ({0.00025}, 1000.05)


@pytest.mark.parametrize("race", ["claimed", "ended"])
def test_a_job_that_runs_while_the_store_is_read_is_noticed(skipper, worker, system, race):
    if race == "claimed":
        worker.is_quiet_since = Script(True, False, True)
    else:
        worker.active_at = Script(0, 1)

    wait(skipper, 0, None)

    assert len(system.sleeps) == 1


def test_a_worker_must_be_quiet_since_its_last_job_and_since_the_clock_moved(skipper, worker):
    asked = []
    worker.is_quiet_since = lambda time, waiting_counts: asked.append((time, waiting_counts)) or 1

    for active_at in (5, 2000):
        worker.active_at = Script(active_at * SECOND)
        skipper.run_to(0)

    assert asked == [(1000 * SECOND, False)] * 2 + [(2000 * SECOND, False)] * 2


def test_a_clock_that_another_thread_has_moved_is_looked_at_again(skipper, clock):
    answers = iter([lambda: clock.advance(1), lambda: "done"])

    skipper.skipping(lambda _: next(answers)(), bool, 60 * SECOND, False)(0)

    assert clock.elapsed == 101


def test_a_store_on_another_clock_has_no_say(skipper, worker, clock):
    other = SimpleNamespace(clock=ManualClock())
    worker.sources.append(Served(other, None, 0))

    skipper.run_to(110 * SECOND)

    with skipper.installed():
        skipper.workers.clear()
        assert time_skipping.skipper_of(SimpleNamespace(clock=clock)) is None


@pytest.mark.parametrize("queue", ["q", "workflow:w"])
def test_a_new_store_gets_only_the_tables_that_its_worker_uses(skipper, worker, tmp_path, queue):
    with SqliteStore(str(tmp_path / "new.db"), clock=worker.queue.store.clock) as store:
        worker.sources = [Served(store, Subscription(queue, ["t"], "me", SECOND), 0)]

        wait(skipper, 0, None)

        assert (store.has(JOBS), store.has(RUNS)) == (True, queue != "q")


def test_a_rate_limit_with_no_ready_job_does_not_stop_the_clock(skipper, worker, clock):
    worker.sources[0] = worker.sources[0]._replace(rate_limited_until=110 * SECOND)

    wait(skipper, 60, None)

    assert clock.sleeps == [30]


@pytest.mark.parametrize(("limited_until", "sleeps"), [(100, []), (110, [10])])
def test_a_ready_job_holds_the_clock_unless_it_waits_for_a_permit(
    skipper, worker, clock, limited_until, sleeps
):
    worker.task.enqueue()
    worker.sources[0] = worker.sources[0]._replace(rate_limited_until=limited_until * SECOND)

    wait(skipper, 60, None)

    assert clock.sleeps == sleeps


class TestInTheBackground:
    @pytest.fixture
    def one_pass(self, skipper, worker):
        """The job is a retry now, so `run_until_idle` would wait for it."""
        worker.queue.store.execute("UPDATE {jobs} SET worker = 'me'")
        [source] = worker.sources
        idle = source.subscription._replace(tasks=["other"])
        worker.sources.append(source._replace(subscription=idle))
        assert skipper._loop.wake.calls == 1
        return skipper._loop.work

    def test_a_retry_is_skipped_to_unless_the_test_moves_the_clock(self, skipper, one_pass, clock):
        with skipper.driven():
            with skipper.driven():
                pass
            assert (one_pass(), clock.sleeps) == (3_000_000, [])

        one_pass(), skipper.workers.clear()

        assert (clock.sleeps, one_pass()) == ([30], None)

    def test_a_job_that_has_just_been_enqueued_comes_first(self, one_pass, worker, clock):
        enqueues = iter([list, worker.task.enqueue])
        worker.is_quiet_since = lambda *_: [next(enqueues, list)()]

        one_pass()

        assert clock.sleeps == []

    def test_with_nothing_to_skip_to_it_waits_for_the_worker(self, one_pass, worker, clock):
        worker.queue.store.execute("UPDATE {jobs} SET state = 'running', lease_until = 1e18")

        one_pass()

        assert clock.sleeps == []


def test_workers_get_a_minute_to_stop_and_the_skipper_is_then_gone(skipper, worker, system):
    worker.stop = lambda: system.advance(29.997)

    with skipper.installed():
        assert time_skipping.skipper_of(worker.queue.store) is skipper

    assert (system.sleeps, skipper._loop.stop.calls) == ([0.003] * 2, 1)
    assert time_skipping.skipper_of(worker.queue.store) is None


def test_the_error_for_a_stuck_worker_has_the_limit(skipper, worker, system):
    worker.is_quiet_since = lambda *_: system.advance(10)

    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        skipper.run_to(200 * SECOND)

    assert raised.value.limit == 60
