"""How a worker directs its pollers and tickers, and how long it waits for them at its end."""

from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.testing import ManualClock
from seawall.work import time_skipping, worker_run


class Scene:
    """A worker of two stores. `parts` records the calls of their pollers, tickers and runners."""

    def __init__(self, system, monkeypatch):
        self.system, self.clock, self.parts, self.waits = system, ManualClock(), Mock(), []
        self.pollers, self.tickers, self.on_wait = [], [], list
        self.wakeup = Mock(wait=self._wait)
        stand_ins = {
            "Poller": self._poller,
            "Ticker": self._ticker,
            "Wakeup": lambda: self.wakeup,
            "SYSTEM_CLOCK": system,
            "time": SimpleNamespace(monotonic=lambda: system.elapsed),
        }
        for name, value in stand_ins.items():
            monkeypatch.setattr(worker_run, name, value)
        self.run = worker_run.WorkerRun(worker_run.WorkerSettings(), self.clock, None, None)
        self.run.attach([SimpleNamespace(store=name, schedules={}) for name in "ab"])

    def _poller(self, store, *_):
        poller, runner = (getattr(self.parts, f"{kind}_{store}") for kind in ("poller", "runner"))
        poller.configure_mock(
            error=None, is_busy=False, active_at=0, claim_count=0, runners=[runner]
        )
        runner.error = None
        return self.pollers.append(poller) or poller

    def _ticker(self, store, declared, served, is_ending, on_pass):
        ticker, self.on_pass = getattr(self.parts, f"ticker_{store}"), on_pass
        ticker.configure_mock(error=None, active_at=0)
        return self.tickers.append(ticker) or ticker

    def _wait(self, timeout):
        self.waits.append(timeout / SECOND)
        assert len(self.waits) < 100
        self.on_wait()

    def calls(self, store):
        return [
            str(each).removeprefix("call.")
            for each in self.parts.mock_calls
            if f"_{store}." in each[0]
        ]


@pytest.fixture
def scene(clock, monkeypatch):
    clock.advance(1000)
    yield (scene := Scene(clock, monkeypatch))
    scene.run.executor.close(), time_skipping.RUNNING_WORKERS.discard(scene.run)


def test_it_starts_and_ends_its_parts_in_order(scene):
    scene.on_wait = scene.run.stop
    scene.run.executor.await_cancelled = scene.parts.executor_a.await_cancelled

    scene.run.work(False, None)

    assert [each.partition("(")[0] for each in scene.calls("a")] == [
        *("poller_a.start", "ticker_a.start", "ticker_a.close", "runner_a.abandon"),
        *("executor_a.await_cancelled", "poller_a.close"),
        *("poller_a.join", "ticker_a.join", "runner_a.join"),
    ]
    assert (scene.waits, scene.wakeup.set.call_count) == ([0.05], 1)
    assert scene.run not in time_skipping.RUNNING_WORKERS


def test_a_worker_that_was_stopped_first_starts_nothing(scene):
    scene.run.stop(), scene.run.work(False, None)

    assert not any(".start" in each for each in scene.calls("a"))


@pytest.mark.parametrize("moves", ["clock", "system"])
def test_the_grace_period_ends_on_either_clock(scene, moves):
    scene.pollers[0].is_busy = True
    steps = iter([scene.run.stop, *[lambda: getattr(scene, moves).advance(12.5)] * 2])
    scene.on_wait = lambda: next(steps)()

    scene.run.work(False, None)

    assert len(scene.waits) == 3


def test_its_timeout_ends_it_with_no_grace_period(scene):
    scene.pollers[0].is_busy, scene.on_wait = True, lambda: scene.clock.advance(1.5)

    with pytest.raises(seawall.TimeLimitExceeded, match="still had work after 3s") as raised:
        scene.run.work(True, 3 * SECOND)

    assert (raised.value.limit, len(scene.waits)) == (3, 2)
    assert scene.pollers[0].join.mock_calls == [call(1002 * SECOND)]


@pytest.mark.parametrize(("grace_used", "extra"), [(0, 5), (24, 1), (30, 0)])
@pytest.mark.parametrize(("joins_took", "runners_until"), [(0, 1002), (9, 1009.5)])
def test_stores_get_two_seconds_and_a_busy_one_some_of_the_unused_grace(
    scene, grace_used, extra, joins_took, runners_until
):
    scene.pollers[0].is_busy = True
    scene.tickers[1].join.side_effect = lambda _: scene.system.advance(joins_took)
    scene.run.stop(), scene.clock.advance(grace_used)

    scene.run.work(False, None)

    joins = [each.join.call_args[0][0] / SECOND for each in (*scene.pollers, *scene.tickers)]
    assert joins == [1002 + extra, 1002, 1002, 1002]
    assert scene.parts.runner_a.join.mock_calls == [call(runners_until)]


def test_a_tickers_error_ends_the_worker(scene):
    scene.tickers[1].error = seawall.IncompatibleStore("too new")

    with pytest.raises(seawall.IncompatibleStore):
        scene.run.work(False, None)


def test_a_worker_that_can_run_none_of_its_sources_ends_with_the_first_ones_error(scene):
    scene.parts.runner_a.error, scene.parts.runner_b.error = KeyError(), ValueError()

    with pytest.raises(KeyError):
        scene.run.work(False, None)


@pytest.mark.parametrize("cancellations", [0, 1])
def test_a_worker_is_ending_from_the_moment_that_its_task_is_cancelled(clock, cancellations):
    task = Mock(cancelling=lambda: cancellations)

    run = worker_run.WorkerRun(worker_run.WorkerSettings(), clock, task, None)

    assert run.is_ending() is bool(cancellations)


def test_it_is_idle_only_when_every_part_has_been_since_the_last_job_or_tick(scene):
    run, ticker = scene.run, scene.tickers[1]
    scene.pollers[0].active_at, ticker.active_at = 5, 7
    scene.pollers[1].is_idle_since.return_value = False
    run.found_idle()
    scene.pollers[1].is_idle_since.return_value, ticker.is_idle_since.return_value = True, False
    run.found_idle()
    assert (run.stopping, ticker.wake_if_older.mock_calls) == (False, [call(7)])
    ticker.is_idle_since.return_value = True

    run.found_idle(), run.found_idle()

    assert (run.stopping, scene.wakeup.set.call_count) == (True, 1)
    assert not scene.tickers[0].wake_if_older.called


@pytest.mark.parametrize(
    ("until_idle", "queues", "stops"),
    [(True, set(), True), (True, {"q"}, False), (False, set(), False)],
)
def test_a_tickers_pass_announces_its_jobs_or_else_may_end_the_run(
    scene, until_idle, queues, stops
):
    assert scene.run.until_idle is False
    scene.run.until_idle = until_idle

    scene.on_pass(queues)

    assert scene.run.stopping is stops
    assert [each.hint.mock_calls for each in scene.pollers] == [list(map(call, queues))] * 2


def test_a_failure_of_the_executor_wakes_every_thread(scene):
    scene.run.executor._fail(seawall.SeawallError())

    assert [each.call_count for each in (scene.wakeup.set, *(it.wake for it in scene.pollers))] == [
        1
    ] * 3


def test_what_a_tests_clock_learns_from_the_worker(scene):
    run = scene.run
    scene.parts.runner_a.error, scene.tickers[0].is_idle_since.return_value = "changed", False
    assert ([each.store for each in run.served()], run.is_quiet_since(0, False)) == (["b"], False)
    run.clock_moved(), run.stop()
    assert (run.served(), run.is_quiet_since(0, False), run.free()) == ([], True, 8)

    scene.pollers[0].claim_count = run.executor.waiting = 1

    assert (run.is_quiet_since(0, False), run.is_quiet_since(0, True)) == (False, True)
    assert [each.poll_now.call_count for each in scene.pollers] == [1, 1]
