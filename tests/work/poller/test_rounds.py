"""When a poller makes a round, what the round carries, and how the poller ends."""

import threading
import time

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.work import live_settings
from seawall.work.poller import poller
from seawall.work.poller.sources import Wakeup
from seawall.work.storage import claims, messages
from tests.support.calls import Script, eventually
from tests.work.poller import stepping

CLAIM = "fence = fence + 1"


@pytest.fixture
def build(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(poller, "ClaimRenewer", stepping.Renewer)
    workers = []

    def build(**options):
        store = seawall.connect(tmp_path / f"{len(workers)}.db")
        workers.append(stepping.SteppedWorker(store, clock, **options))
        return workers[-1]

    yield build
    for each in workers:
        each.stop(), each.store.close()


@pytest.fixture
def worker(build):
    return build()


@pytest.fixture
def busy(worker):
    """Both slots are taken, and two more jobs wait."""
    worker.work.enqueue_many(range(4))
    worker.go_idle()
    assert (len(worker.runner.running), worker.poller.claim_count) == (2, 2)
    return worker


def test_an_idle_poller_sleeps_between_polls_and_gives_no_turns(worker):
    assert worker.poller.is_idle_since(0) is False
    worker.go_idle()

    assert (worker.step(63), worker.trips) == (1, [])
    assert (worker.step(1), len(worker.trips)) == (64, 1)
    assert (worker.runner.calls, worker.calls, worker.poller.active_at) == ([], [], 0)


def test_a_runner_has_a_turn_when_it_asks_and_when_it_is_due(worker):
    worker.go_idle()
    runner = worker.runner
    runner.delay = 10 * MILLISECOND
    runner.host.wake()

    assert worker.wakeup.is_set
    assert (worker.step(), worker.step(9), runner.calls) == (10, 1, ["turn"])
    runner.delay = None
    assert (worker.step(1), worker.step(), runner.calls) == (54, 54, ["turn"] * 2)


def test_one_round_trip_stores_a_result_and_claims_the_next_job(busy, clock):
    during = []
    busy.before_reply = lambda: during.append(busy.poller.claim_count)
    busy.runner.finish()

    busy.step()

    [trip] = busy.trips
    assert ("'succeeded'" in trip, CLAIM in trip) == (True, True)
    assert (during, busy.poller.claim_count, busy.poller.active_at) == ([3], 2, clock.now())
    assert busy.calls == []


def test_a_poller_is_busy_from_the_moment_that_it_asks_for_a_job(worker):
    worker.work.enqueue()
    during = []
    worker.before_reply = lambda: during.append((CLAIM in worker.trips[-1], worker.poller.is_busy))

    worker.settle()

    assert set(during) == {(False, False), (True, True)}
    assert worker.poller.is_busy


@pytest.mark.parametrize(("round_trip", "wait"), [(0.003, 3), (0.009, 5)])
def test_it_waits_about_a_round_trip_for_attempts_that_have_just_started(
    worker, clock, round_trip, wait
):
    worker.go_idle()
    host = worker.runner.host
    host.wake(), host.wake()
    worker.before_reply = lambda: (clock.advance(round_trip), host.expect(1), host.expect(2))

    assert worker.step(64) == wait
    for is_last in (False, False, True):
        host.wake()
        assert worker.wakeup.is_set is is_last


def test_it_waits_only_once_for_attempts_that_take_longer(worker):
    worker.go_idle()
    worker.runner.host.expect(1)
    assert [worker.step(), worker.step()] == [0, 64]

    worker.runner.host.wake()

    assert worker.wakeup.is_set


def test_a_request_that_comes_during_a_round_gets_the_next_without_a_sleep(worker):
    worker.go_idle()
    host, sleeps = worker.runner.host, []
    worker.before_reply = lambda: (host.expect(1), host.wake(), sleeps.append(worker.wakeup.is_set))

    worker.step(64)

    assert (sleeps, worker.runner.calls) == ([True], ["turn"])


@pytest.mark.parametrize("reason", ["stopping", "no renewals", "results wait"])
def test_when_it_claims_nothing_although_a_slot_is_free(busy, reason):
    busy.ending = reason == "stopping"
    busy.renewer.is_working = reason != "no renewals"
    busy.runner.result_size = 2**20
    busy.runner.finish()
    if reason == "results wait":
        busy.runner.finish()

    sleep = busy.step()

    assert CLAIM not in busy.trips[0]
    assert sleep == {"stopping": 438, "no renewals": 2, "results wait": 0}[reason]


def test_the_end_of_its_last_job_wakes_a_worker_that_is_stopping(busy):
    busy.ending = True
    for calls in ([], ["wake"]):
        busy.runner.finish(), busy.step()
        assert busy.calls == calls


def test_it_is_idle_once_the_store_has_no_work_for_it(worker, clock):
    worker.until_idle = True
    worker.work.enqueue()
    worker.settle(), worker.step(2)
    assert (worker.calls, ["{each tasks" in it for it in worker.trips]) == ([], [False])
    worker.runner.finish()

    worker.step()

    assert (worker.calls, len(worker.trips)) == (["idle"], 1)
    assert [worker.poller.is_idle_since(clock.now() + n) for n in (0, 1)] == [True, False]
    assert (worker.step(), worker.trips, worker.calls) == (2, [], ["idle"])
    worker.work.enqueue(), worker.poller.hint("q"), worker.step()
    assert ("{each tasks" in worker.trips[0], worker.poller.is_idle_since(0)) == (False, False)


def test_it_is_not_idle_while_a_sweep_is_unfinished(build, monkeypatch):
    monkeypatch.setattr(stepping.Runner, "retention", 0)
    monkeypatch.setattr("seawall.work.poller.maintenance.SWEEP_SIZE", 2)
    worker = build()
    worker.until_idle = True
    for job in worker.work.enqueue_many(range(3)):
        job.cancel()

    worker.settle()
    assert worker.calls == []
    worker.step(10)

    assert (worker.calls, worker.work.queue.jobs("cancelled")) == (["idle"], [])


@pytest.mark.parametrize("how", ["notification", "hint", "poll_now"])
def test_news_of_a_job_ends_the_sleep(worker, how):
    worker.go_idle()
    worker.work.enqueue()
    tell = {"notification": worker.listeners[0], "hint": worker.poller.hint}

    tell[how]("q") if how in tell else worker.poller.poll_now()

    assert worker.wakeup.is_set
    worker.step()
    assert (len(worker.runner.running), worker.runner.service.calls) == (1, ["maintain"])


def test_news_of_a_message_goes_to_the_services(worker):
    worker.go_idle()

    worker.listeners[0](messages.UNANNOUNCED)

    assert (worker.step(), worker.trips, worker.runner.service.calls) == (25, [], ["maintain"] * 2)


def test_new_settings_are_applied_once_and_followed_by_a_poll(worker, monkeypatch):
    worker.go_idle()
    monkeypatch.setattr(live_settings, "version", live_settings.version + 1)

    worker.step()

    assert (len(worker.trips), worker.step(), worker.runner.calls) == (1, 64, ["settings"])


def test_during_an_outage_it_tries_again_only_after_a_pause(busy, caplog):
    down, runner = seawall.StoreUnavailable("it is down"), busy.runner
    busy.before_reply = Script(down, None)
    runner.finish()

    pause = busy.step()

    assert (125 <= pause <= 375, busy.renewer.is_outage()) == (True, True)
    assert (busy.step(100), busy.trips) == (pytest.approx(pause - 100), [])
    busy.step(pause - 100)
    assert runner.calls == ["turn", "failed", down, "turn", None]
    assert runner.service.calls == ["maintain", down, "maintain", None]
    assert (runner.finished, busy.renewer.is_outage(), len(caplog.messages)) == ([], False, 2)
    assert not any(CLAIM in trip for trip in busy.trips), "it polls first"


def test_a_slot_that_one_store_frees_wakes_the_poller_of_another(busy, build):
    other = build(slots=busy.slots)
    other.work.enqueue()
    assert (other.settle(), other.step(2), other.runner.running) == (2, 4, [])
    during = []
    busy.before_reply = lambda: during.append(other.wakeup.is_set)
    busy.runner.slots_soon_free = lambda: 1
    busy.work.enqueue_many(range(40))
    busy.step(64), busy.runner.finish()

    busy.step()

    assert (during, len(busy.runner.running)) == ([False, True], 1)
    other.step()
    assert len(other.runner.running) == 1


def test_slots_that_a_claim_did_not_fill_go_to_another_store_after_the_round(worker, build):
    other = build(slots=worker.slots)
    worker.go_idle(), other.work.enqueue(), other.step(), worker.poller.hint("q")
    worker.before_reply = other.step

    worker.step()

    assert (other.runner.running, other.wakeup.is_set) == ([], True)


def test_a_store_whose_jobs_have_gone_no_longer_waits_for_a_slot(busy, build):
    other = build(slots=busy.slots)
    job = other.work.enqueue()
    other.settle(), other.step(2), job.cancel(), other.step(4), other.step(8)

    busy.runner.finish(), busy.step()

    assert (len(busy.runner.running), other.wakeup.is_set) == (2, False)


def test_a_long_backlog_is_claimed_from_just_before_a_slot_is_free(busy):
    busy.work.enqueue_many(range(40)), busy.step(64)
    busy.runner.slots_soon_free = lambda: 1

    busy.step()

    assert len(busy.runner.running) == 3


def test_claims_that_wait_for_a_store_in_an_outage_free_their_slots(busy):
    busy.runner.blocked = lambda: 2
    busy.store.batch = busy.store.read_batch = Script(seawall.StoreUnavailable("it is down"))
    busy.runner.add_reads = lambda batch: batch.add(claims.probe())
    busy.runner.host.wake()

    busy.step(busy.step()), busy.clock.advance(0.125)

    assert busy.slots.free() == 2


def test_slots_that_were_reserved_for_a_slow_store_go_to_another(worker, clock):
    worker.go_idle()
    worker.poller.hint("q")
    free = []
    worker.before_reply = lambda: [
        (clock.advance(seconds), free.append(worker.slots.free())) for seconds in (0.249, 0.001)
    ]

    worker.step()

    assert (free, worker.slots.free()) == ([0, 2], 2)


def test_at_its_end_it_hands_back_its_jobs_and_leaves_nothing(busy, caplog):
    assert len(seawall.list_workers(busy.store)) == 1
    busy.poller.close()
    assert busy.wakeup.is_set

    busy.stop()

    assert (busy.work.queue.stats().ready, seawall.list_workers(busy.store)) == (4, [])
    assert (busy.listeners, busy.runner.service.calls[-1], caplog.messages) == ([], "close", [])


@pytest.mark.parametrize("fault", ["error", "silence"])
def test_it_says_how_many_jobs_it_could_not_hand_back(busy, caplog, fault):
    answer, down = threading.Event(), Script(seawall.StoreUnavailable("it is down"))
    busy.before_reply = down if fault == "error" else lambda: answer.wait(30)
    busy.trips.clear(), busy.poller.close(), busy.wakeup.resume.release()
    eventually(lambda: busy.trips)

    busy.stop(seconds=30 if fault == "error" else -5)
    answer.set()

    eventually(lambda: not busy.listeners)
    [message] = caplog.messages
    assert "so 2 of its jobs and runs continue when their leases have expired" in message
    assert (len(busy.trips), busy.poller.claim_count, busy.poller.error) == (1, 2, None)


def test_a_poller_that_ends_during_an_outage_does_not_wait_for_the_store(worker):
    worker.go_idle()
    worker.before_reply = Script(seawall.StoreUnavailable("it is down"))
    worker.step(64), worker.trips.clear()

    worker.stop()

    assert worker.trips == []


@pytest.mark.parametrize("first", [KeyError(), seawall.IncompatibleStore("too new")])
def test_its_first_error_goes_to_the_worker_and_only_a_bug_is_logged(busy, caplog, first):
    busy.before_reply = Script(first, seawall.ConfigError("another"))

    assert (busy.step(64), busy.step(), busy.calls) == (1000, 1000, ["wake"])
    busy.stop()

    assert busy.poller.error is first
    assert ("poller failed, so the worker stops" in caplog.text) == isinstance(first, KeyError)


def test_a_wakeup_ends_one_sleep_even_if_it_comes_first():
    wakeup = Wakeup()
    wakeup.wait(-SECOND), wakeup.set(), wakeup.set(), wakeup.wait(3600 * SECOND)
    began = time.monotonic()

    wakeup.wait(20 * MILLISECOND)

    assert time.monotonic() - began > 0.015
