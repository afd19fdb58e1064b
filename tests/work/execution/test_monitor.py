"""When attempts count as hung, a worker as stalled, and a restart as needed."""

from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work.execution import monitor
from seawall.work.execution.group import AttemptGroup, AttemptState
from tests.support.calls import eventually, holds_after_fork


class Attempt(SimpleNamespace):
    __hash__ = object.__hash__
    title, limit, is_async, deadline, abandoned_at = "job 1", None, False, None, None

    def log_fields(self):
        return {}

    def execution(self):
        return self


class Worker:
    """A monitor of two slots and a grace period of 10 s. Its reviews run on the test's thread."""

    def __init__(self, clock, name):
        clock.advance(1000)
        self.clock, self.states, self.failures, self.blocked_for = clock, {}, [], 0
        loop = SimpleNamespace(blocked_for=lambda: self.blocked_for)
        self.monitor = monitor.AttemptMonitor(
            2, clock, 10 * SECOND, self.states, loop, self.expire, self.failures.append
        )
        self.group = AttemptGroup("queue", name, 2, None)
        self.monitor.groups.append(self.group)

    def expire(self, state):
        del self.states[state.attempt]

    def start(self, abandoned=False, has_slot=True, **fields):
        attempt = Attempt(**{"started_at": self.clock.now(), **fields})
        self.states[attempt] = AttemptState(attempt, self.group, None, has_slot and not abandoned)
        if abandoned:
            attempt.abandoned_at = self.clock.now()
            self.group.abandoned.add(attempt)
        return attempt

    def after(self, seconds):
        """Whether it is stalled, and how many attempts hang."""
        self.clock.advance(seconds)
        self.monitor._review(self.clock.now())
        status = self.monitor.status()
        return status.stalled, status.sources[0].hung


@pytest.fixture
def worker(clock, request):
    return Worker(clock, request.node.name)


def test_the_status_counts_what_has_started(worker):
    oldest, _ = worker.start(), worker.start(started_at=None)
    worker.clock.advance(2), worker.start(abandoned=True)
    worker.clock.advance(1), worker.start(abandoned=True)

    source = monitor.SourceStatus("queue", worker.group.name, 3, 1, 1, 3, False)
    assert worker.monitor.status() == monitor.WorkerStatus(2, 3, False, (source,))
    assert worker.monitor.oldest(1) == [(oldest, 3 * SECOND)]


@pytest.mark.parametrize(("fields", "hung"), [({}, 1), ({"limit": 1}, 0), ({"has_slot": False}, 0)])
def test_an_attempt_with_no_limit_may_hang_after_five_minutes(worker, caplog, fields, hung):
    worker.start(**fields)

    assert [worker.after(299), worker.after(1), worker.after(1)] == [(0, 0), (0, hung), (0, hung)]
    assert caplog.messages == ["job 1 may hang: it has run for 5m"] * hung


def test_a_worker_is_stalled_while_it_is_full_and_nothing_ends(worker, caplog):
    worker.start(limit=1), worker.after(100), worker.start(limit=1)

    assert [worker.after(14), worker.after(1), worker.after(1)] == [(0, 0), (1, 2), (1, 2)]
    assert caplog.text.count("all 2 of its slots have been taken") == 1
    worker.monitor.progressed = True
    assert [worker.after(1), worker.after(14), worker.after(1)] == [(0, 0), (0, 0), (1, 2)]


def test_a_blocked_loop_stalls_it_too(worker, caplog):
    worker.start()
    worker.blocked_for = 15 * SECOND

    assert worker.after(1) == (True, 0)
    assert "blocked its event loop for 15s" in caplog.text


def test_it_gives_up_a_minute_after_it_could_last_take_work(worker, caplog):
    worker.start(abandoned=True), worker.after(100), worker.start(abandoned=True)

    worker.after(1), worker.after(58)
    assert (worker.failures, caplog.text.count("2 attempts hang")) == ([], 1)
    assert caplog.text.count("job 1 hangs: it was told to stop") == 2
    worker.after(1)
    with pytest.raises(seawall.SeawallError, match="2 attempts are stuck"):
        raise worker.failures[0]


@pytest.mark.parametrize(
    ("group", "is_busy", "seconds", "restarts"),
    [
        ({}, False, 9.9, False),
        ({}, False, 10, True),
        ({}, True, 10, False),
        ({"holds_slots": True}, True, 10, True),
        ({"max_abandoned": 1}, True, 10, True),
        ({"wants_late_results": True}, False, 299, False),
        ({"wants_late_results": True}, False, 300, True),
    ],
)
def test_a_restart_waits_for_other_work_unless_the_stuck_attempt_blocks_some(
    worker, group, is_busy, seconds, restarts
):
    vars(worker.group).update(group)
    worker.start(abandoned=True, is_async=True)
    if is_busy:
        worker.start()
    worker.after(seconds)

    reason = f"job 1 still runs {'10s' if seconds == 10 else '5m'} after it was told to stop"
    assert worker.monitor.reason_to_restart() == (reason if restarts else None)


@pytest.mark.parametrize("is_async", [True, False])
def test_a_stuck_coroutine_that_blocks_the_loop_does_not_wait_for_other_work(worker, is_async):
    worker.start(abandoned=True, is_async=is_async), worker.start()
    worker.blocked_for = 15 * SECOND

    worker.after(10)

    assert bool(worker.monitor.reason_to_restart()) is is_async


def test_a_restart_does_not_wait_for_an_attempt_that_has_only_just_started(worker):
    worker.start(abandoned=True), worker.after(10), worker.start()

    assert worker.monitor.reason_to_restart()


def test_attempts_without_a_slot_do_not_fill_the_worker(worker):
    assert worker.monitor.status().sources[0].oldest_seconds == 0
    worker.start(limit=1), worker.start(limit=1, has_slot=False)

    assert [worker.after(15), worker.after(15)] == [(0, 0), (0, 0)]


def test_a_new_worker_that_is_full_is_stalled_after_fifteen_seconds(worker):
    worker.start(limit=1), worker.start(limit=1)

    assert worker.after(15) == (True, 2)


def test_only_ten_hanging_attempts_of_a_queue_are_logged_in_a_minute(worker, caplog):
    worker.group.max_abandoned = 99
    for _ in range(11):
        worker.start(abandoned=True)

    assert (worker.after(1), len(caplog.messages)) == ((False, 11), 10)


def test_a_forked_child_has_none_of_its_parents_workers(worker):
    worker.monitor.add(worker.group)
    try:
        assert holds_after_fork(lambda: monitor.worker_statuses() == [])
    finally:
        worker.monitor.stop()


def test_it_sleeps_until_the_next_limit_or_review_and_only_an_earlier_one_wakes_it(worker):
    clock, watching, sleeps, woken, reviews = worker.clock, worker.monitor, [], [], []
    soon = clock.now() + SECOND // 4
    worker.start(started_at=None, start_by=soon), worker.start()
    worker.start(abandoned=True, deadline=SimpleNamespace(at=soon - 1))
    watching._loop.blocked_for = lambda: reviews.append(clock.elapsed) or 0

    def block(latch, until):
        for time in (until, until - 1):
            latch.acquire(False), watching.check_by(time), woken.append(not latch.locked())
        sleeps.append((until - clock.now()) / SECOND), clock.advance(sleeps[-1])
        if len(sleeps) == 3:
            raise KeyError

    clock.block = block
    watching.check_by(0)

    eventually(lambda: worker.failures)
    assert (sleeps, reviews, woken) == ([0.25, 0.75, 1], [1000, 1001], [False, True] * 3)
    assert len(worker.failures) == 1


@pytest.fixture
def watched(worker):
    """The worker, with its monitor's thread asleep until its next review in a second."""
    worker.monitor.groups.clear()
    worker.monitor.add(worker.group)
    worker.monitor.check_by(0)
    eventually(lambda: worker.monitor._wakeup.locked() and worker.clock.waiting)
    yield worker
    worker.monitor.stop()


def test_a_stopped_monitor_leaves_no_thread_and_no_status(watched):
    def is_listed():
        statuses = monitor.worker_statuses()
        return any(it.name == watched.group.name for each in statuses for it in each.sources)

    assert is_listed()

    watched.monitor.stop()

    eventually(lambda: not watched.monitor._thread.is_alive())
    assert (is_listed(), watched.failures) == (False, [])


def test_a_time_limit_before_the_next_review_is_kept(watched):
    soon = watched.clock.now() + SECOND // 4
    due, later = SimpleNamespace(at=soon), SimpleNamespace(at=soon + 1)
    kept = {watched.start(deadline=later), watched.start(abandoned=True, deadline=due)}
    watched.start(deadline=due), watched.start(started_at=None, start_by=soon)

    watched.monitor.check_by(soon)
    watched.clock.advance(0.25)

    eventually(lambda: len(watched.states) == 2)
    assert set(watched.states) == kept


def test_a_monitor_that_fails_stops_the_worker(watched):
    watched.start(deadline=object())

    watched.monitor.check_by(0)

    assert [type(each) for each in eventually(lambda: watched.failures)] == [AttributeError]
