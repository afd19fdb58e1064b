"""What each way for an attempt to end, or not to start, does to its job."""

import dataclasses
import logging
from decimal import Decimal
from types import SimpleNamespace

import pytest

import seawall
from seawall import events
from seawall.core.durations import MILLISECOND, SECOND
from seawall.work import outcomes
from seawall.work.execution import failure_log
from seawall.work.queues import last_lease
from seawall.work.storage import claims, sweeps
from tests.support.calls import Script, eventually, record

HOUR = 3600 * SECOND


@pytest.fixture(autouse=True)
def _no_jitter(clock):
    clock.random = float


def retry(attempts, **settings):
    return seawall.Retry("r", max_attempts=attempts, wait_duration="1h", **settings)


def is_awaited(host, worker="me"):
    """Whether `run_until_idle` would wait for one of the queue's jobs."""
    return sweeps.has_work([host.runner.subscription._replace(worker=worker)]).run(host.store)


def test_the_log_has_each_failure_with_its_fields(host, caplog):
    caplog.set_level(logging.INFO, "seawall")
    job, before = host.task.enqueue(), outcomes.totals().get(("queue", "q", "dead"), 0)
    host.function = Script(KeyError(), ValueError())

    for _ in range(2):
        host.work(), host.turn()

    retried, dead = caplog.records
    assert caplog.messages == [
        f"queue 'q': job {job.id} of 't' will be retried after KeyError",
        f"queue 'q': job {job.id} of 't' is dead after ValueError at attempt 2",
    ]
    assert (retried.wait, retried.function, dead.attempt) == (3600, "t", 2)
    assert outcomes.totals()["queue", "q", "dead"] == before + 1


def test_rejections_in_a_row_wait_longer_until_an_attempt_fails(build_host):
    host, full = build_host(retry=retry(9)), seawall.CallNotPermitted(retry_after=0)
    host.function = Script(full, full, full, KeyError(), full)
    job, seen = host.task.enqueue(), record(host.queue)

    for _ in range(5):
        host.work(), host.turn()

    assert ([each.wait for each in seen], job.record().attempts) == (
        [0.01, 0.02, 0.04, 3600, 0.01],
        1,
    )


@pytest.mark.parametrize(("seconds", "awaited"), [(5, True), (5.001, False)])
def test_only_a_later_of_up_to_five_seconds_is_awaited(host, seconds, awaited):
    host.function = Script(seawall.Later(seconds))

    host.task.enqueue(), host.work(), host.turn()

    assert is_awaited(host) is awaited


def test_a_job_that_comes_back_later_goes_behind_those_that_wait(host):
    host.function = Script(seawall.Later(0))
    host.task.enqueue(), host.work(), host.turn()
    urgent = host.hang.options(priority=1).enqueue()

    assert [each.id for each in host.claim()] == [urgent.id]


@pytest.mark.parametrize("error", [KeyError(), seawall.CallNotPermitted(retry_after=3600)])
@pytest.mark.parametrize(("spare", "state"), [(0, "dead"), (1, "delayed")])
def test_a_scheduled_job_does_not_wait_until_its_next_tick(host, error, spare, state):
    job, host.function = host.task.enqueue(), Script(error)
    host.clock.advance(100)

    host.work(retry_window=2 * SECOND + HOUR + spare), host.turn()

    assert (job.state, type(error).__name__ in job.record().error) == (state, True)


@pytest.mark.parametrize(
    ("error", "is_ending", "state"),
    [
        (SystemExit(), True, "ready"),
        (SystemExit(), False, "delayed"),
        (KeyError(), True, "delayed"),
    ],
)
def test_only_an_interruption_while_the_worker_ends_is_no_failure(host, error, is_ending, state):
    job, host.function, host.is_ending = host.task.enqueue(), Script(error), lambda: is_ending

    host.work(), host.turn()

    assert (job.state, job.record().attempts) == (state, state == "delayed")


def test_a_job_with_damaged_arguments_fails_like_any_other(host):
    job = host.task.enqueue()

    host.work(payload="[[1"), host.turn()

    assert (job.state, job.record().attempts, host.function.calls) == ("delayed", 1, 0)
    assert "JSONDecodeError" in job.record().error


def test_a_job_whose_arguments_do_not_fit_waits_for_another_worker(host, caplog, monkeypatch):
    monkeypatch.setattr(failure_log._THROTTLE, "_periods", {})
    job, seen = host.hang.enqueue(), record(host.queue)

    for _ in range(2):
        host.work(payload="[[1],{}]"), host.turn()

    [logged] = caplog.records
    assert f"job {job.id} of 'hang' waits for a worker whose code accepts" in logged.getMessage()
    assert ([each.wait for each in seen], logged.job) == ([0.25, 0.25], job.id)
    assert (is_awaited(host), is_awaited(host, "another")) == (False, True)


def test_a_job_whose_lease_may_have_expired_is_handed_back_unstarted(host):
    job = host.task.enqueue()

    host.work(trusted_until=0), host.turn()

    assert (job.state, job.record().attempts, host.function.calls) == ("ready", 0, 0)


@pytest.mark.parametrize("recovered", [False, True])
def test_a_job_that_gets_no_slot_for_five_seconds_goes_back_for_a_moment(host, recovered):
    host.start_hanging(2)
    job, seen = host.task.enqueue(), record(host.queue)
    host.claim(recovered=recovered)
    host.clock.wait_for_waiters(), host.clock.advance(4.999), host.clock.wait_for_waiters()
    assert host.runner.spare() == 0

    host.clock.advance(0.001), eventually(host.runner.spare), host.turn()

    assert [(each.type, each.wait, each.error) for each in seen] == [("DEFERRED", 0.01, None)]
    assert (job.state, job.record().attempts, job.record().error) == ("delayed", 0, None)
    assert [(each.recovered, each.deferrals) for each in host.claim()] == [(recovered, 1)]


@pytest.mark.parametrize("why", ["lost", "cancel"])
def test_a_job_is_told_when_its_claim_has_ended(host, why):
    _, [claim] = host.start_hanging()
    host.start_hanging()
    queued = host.task.enqueue()
    [unstarted] = host.claim()

    for each in (claim, unstarted, unstarted):
        getattr(host.runner, why)(each)

    assert [each.active for each in host.hanging] == [False, True]
    assert (host.turn(), queued.state, host.function.calls) == (None, "ready", 0)


def test_arguments_are_decoded_once_and_no_result_is_stored_as_nothing(host, monkeypatch):
    decode = Script(((), {}))
    monkeypatch.setattr(type(host.task._arguments), "decode", decode)
    host.function = Script(None)

    host.task.enqueue(), host.work(), host.turn()

    assert (decode.calls, host.store.read("SELECT result FROM {jobs}")) == (1, [(None,)])


def test_no_result_does_not_fit_an_annotation_that_asks_for_one(host):
    @host.queue.task
    def price() -> Decimal: ...

    job, host.runner = price.enqueue(), host.queue.create_runner(host)

    host.work(), host.turn()

    assert (job.state, "the task ran, but its result" in job.record().error) == ("dead", True)


def test_a_job_with_no_partition_has_none(host):
    host.start_hanging()

    assert (host.hanging[0].partition, host.hanging[0].key) == (None, None)


class TestAfterAWorkersDeath:
    def test_a_job_with_no_attempt_left_dies_unstarted(self, host, caplog):
        job, seen = host.task.enqueue(), record(host.queue, events.JobDead)
        host.store.execute("UPDATE {jobs} SET attempts = 2")

        host.work(recovered=True), host.turn()

        assert (job.state, job.record().attempts, host.function.calls) == ("dead", 2, 0)
        assert [(each.attempts, each.error) for each in seen] == [(2, None)]
        assert caplog.messages[0].endswith("is dead after the loss of its worker at attempt 2")
        assert not (caplog.records[0].exc_info or hasattr(caplog.records[0], "error_type"))

    @pytest.mark.parametrize(
        ("allowed", "fields"),
        [
            (1, {"attempt": 1}),
            (3, {"attempt": 2}),
            (3, {"attempt": 9, "transient_failures": 7}),
            (2, {"attempt": 3, "recovered": False}),
        ],
    )
    def test_jobs_that_are_not_on_their_last_retry_run_together(self, build_host, allowed, fields):
        host = build_host(retry=retry(allowed))

        host.start_hanging(2, **{"recovered": True, **fields})

        assert host.runner.spare() == 0

    def test_last_attempts_run_one_at_a_time(self, host):
        host.start_hanging(recovered=True, attempt=2)
        job, seen = host.task.enqueue(), record(host.queue, events.JobDeferred)

        host.work(recovered=True, attempt=2), host.turn()
        assert ([each.wait for each in seen], job.state) == ([0.2], "delayed")
        host.gate.set(), eventually(host.runner.spare), host.turn()
        host.work(recovered=True, attempt=2), host.turn()

        assert job.state == "succeeded"


class TestTimeLimit:
    def overdue(self, host, **fields):
        [job], _ = host.start_hanging(**fields)
        host.wakes.clear(), host.clock.advance(60)
        eventually(lambda: host.wakes and not host.hanging[0].active)
        host.turn()
        return job

    @pytest.mark.parametrize(
        ("listed", "state"), [(TimeoutError, "delayed"), (ConnectionError, "dead")]
    )
    def test_an_overdue_job_fails_at_once(self, build_host, listed, state):
        host = build_host(complete_by=60, retry=retry(2, retry_exceptions=[listed]))
        seen = record(host.queue)

        assert self.overdue(host).state == state
        assert (seen[-1].error.limit, seen[-1].error.policy, host.runner.spare()) == (60, "q", 0)

    def test_by_default_it_spends_one_of_the_few_attempts(self, build_host):
        host = build_host(complete_by=60, retry=None)

        assert self.overdue(host, attempt=5).state == "dead"

    @pytest.mark.parametrize("limit", ["max_running", "max_running_per_partition"])
    def test_after_a_shared_limit_was_set_it_frees_only_the_workers_slot(self, build_host, limit):
        host = build_host(complete_by=60)
        for value in (5, None):
            host.queue.settings = dataclasses.replace(host.queue.settings, **{limit: value})
            host.runner.apply_settings()

        job = self.overdue(host)

        assert (job.state, host.runner.spare(), host.runner.due_in()) == ("running", 1, None)
        host.gate.set(), eventually(lambda: host.runner.due_in() == 0), host.turn()
        assert "passed its complete_by of 1m" in job.record().error

    def test_the_value_of_a_job_that_was_told_to_stop_is_ignored(self, build_host):
        host = build_host(max_running=1)
        [job], _ = host.start_hanging()

        host.runner.abandon(), host.gate.set(), eventually(lambda: host.wakes)
        host.runner.close(), host.turn()

        assert (job.state, job.record().attempts) == ("ready", 0)

    def test_a_job_that_returns_at_its_limit_has_failed(self, build_host, monkeypatch):
        host = build_host(complete_by=2)
        monkeypatch.setattr(host.executor.monitor, "check_by", lambda time: None)
        job = host.task.enqueue()

        host.work(), host.turn()

        assert (job.state, "complete_by" in job.record().error) == ("delayed", True)

    def test_with_32_more_abandoned_jobs_than_slots_a_worker_takes_no_more(self, host):
        allowed = []
        for count in (*[2] * 16, 1, 1):
            host.start_hanging(count)
            for attempt in host.executor.running():
                host.executor.abandon(attempt)
            allowed.append(host.runner.allowance(1, 1))

        assert allowed == [1] * 17 + [0]


class TestAtTheWorkersEnd:
    @pytest.fixture
    def loops(self, monkeypatch):
        """The background loops that were started: the function of each, and its first wait."""
        loops = []
        monkeypatch.setattr(
            last_lease,
            "BackgroundLoop",
            lambda name, work: SimpleNamespace(start=lambda wait: loops.append((work, wait))),
        )
        return loops

    def lease_left(self, host):
        [(left,)] = host.store.read(
            "SELECT max(lease_until) - {now} FROM {jobs} WHERE state = 'running'"
        )
        return left / SECOND

    def test_a_job_is_handed_back_and_frees_its_slot(self, host, loops):
        [job], _ = host.start_hanging()

        host.runner.abandon()
        assert (host.hanging[0].active, host.runner.spare()) == (False, 1)
        host.runner.close(), host.turn()

        assert (job.state, job.record().attempts, loops) == ("ready", 0, [])
        assert [each.abandoned_at for each in host.executor.running()] == [0]

    @pytest.mark.parametrize(("lease", "last"), [(3600, 3), (2, 2)])
    def test_under_a_shared_limit_it_stays_running_until_it_ends(
        self, build_host, loops, caplog, lease, last
    ):
        host = build_host(max_running=9, lease=lease)
        jobs, _ = host.start_hanging(2, trusted_until=2**62)
        unstarted = host.task.enqueue()
        host.claim(trusted_until=0)

        host.runner.close(), eventually(lambda: host.runner.spare() == 3), host.turn()

        [(renew, wait)] = loops
        assert [each.state for each in (*jobs, unstarted)] == ["running", "running", "ready"]
        assert [each.record().attempts for each in jobs] == [0, 0]
        assert not any(each.active for each in host.hanging)
        assert not hasattr(caplog.records[0], "attempt")
        assert self.lease_left(host) <= last
        assert caplog.messages == [
            f"queue 'q': job {job.id} of 'hang' keeps its slot until its function ends"
            for job in jobs
        ]
        host.store.execute("UPDATE {jobs} SET lease_until = 1")
        assert (renew(), self.lease_left(host) > -60) == (last * SECOND // 4, True)
        assert wait == last * SECOND // 4
        host.gate.set(), eventually(lambda: not host.executor.running())
        assert renew() is None

    @pytest.mark.parametrize("moment", ["started_at", "ended_at"])
    def test_one_that_has_not_started_or_has_just_ended_is_not_kept_running(
        self, build_host, loops, monkeypatch, moment
    ):
        host = build_host(max_running=9)
        [job], _ = host.start_hanging()
        [attempt] = host.executor.running()
        # Its thread is about to report, and the executor has nothing left to stop.
        monkeypatch.setattr(host.executor, "abandon", lambda attempt: None)
        setattr(attempt, moment, None if moment == "started_at" else 1)

        host.runner.close(), host.turn()

        assert (job.state, loops) == ("ready", [])

    @pytest.mark.parametrize("fault", ["outage", "permanent", "taken over"])
    def test_its_renewals_outlast_only_an_outage(self, build_host, loops, monkeypatch, fault):
        host = build_host(max_running=9)
        host.start_hanging(), host.runner.close(), host.turn()
        [(renew, _)] = loops
        if fault == "taken over":
            host.store.execute("UPDATE {jobs} SET fence = 9"), renew()
        else:
            error = seawall.StoreUnavailable()
            error.transient = fault == "outage"
            monkeypatch.setattr(claims, "renew", Script(error))

        assert renew() == (750 * MILLISECOND if fault == "outage" else None)

    @pytest.mark.parametrize(("earlier", "spent"), [(0, 5), (6, 7)])
    def test_a_job_that_has_failed_for_good_meanwhile_keeps_no_attempt(
        self, build_host, loops, earlier, spent
    ):
        only_bugs = retry(5, retry_exceptions=[KeyError])
        host = build_host(max_running=9, complete_by=60, retry=only_bugs)
        job = host.hang.enqueue()
        host.store.execute(f"UPDATE {{jobs}} SET attempts = {earlier}")
        host.claim(), eventually(lambda: host.hanging)
        host.clock.advance(60), eventually(host.runner.spare)

        host.runner.close(), host.turn()

        assert (job.state, job.record().attempts) == ("running", spent)
