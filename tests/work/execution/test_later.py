"""`Later`. What is particular to steps is in tests/work/workflow/test_waiting.py."""

import asyncio
import pickle
import time
from datetime import UTC, datetime, timedelta

import pytest

import seawall
from tests.work.execution.subjects import JobSubject, attempts


@pytest.mark.parametrize("is_async", [False, True])
def test_it_spends_no_attempt(sql_store, is_async):
    seen = []

    def poll(_):
        seen.append(seawall.current_job().attempt)
        if len(seen) < 4:
            raise seawall.Later("1ms")
        return "ready"

    async def poll_async(value):
        return poll(value)

    subject = JobSubject(sql_store).declare(poll_async if is_async else poll, retry=attempts(1))
    job = subject.run()

    assert (job.result(0), job.record().attempts, seen) == ("ready", 1, [1, 1, 1, 1])


@pytest.mark.parametrize(
    "when", [lambda: "1h", lambda: 3600, lambda: datetime.now(UTC) + timedelta(hours=1)]
)
def test_the_job_waits_in_the_store_with_no_error(store, when):
    def poll(_):
        raise seawall.Later(when())

    subject, events = JobSubject(store).declare(poll), []
    subject.source.subscribe(events.append, seawall.events.JobDeferred)
    record = subject.run().record()

    assert (record.state, record.attempts, record.error) == ("delayed", 0, None)
    assert events[0].wait == pytest.approx(3600, abs=60)
    assert record.run_at == pytest.approx(time.time() + 3600, abs=60)


def test_run_until_idle_waits_only_for_a_short_one(subject):
    waits = ["30s", "200ms"]

    def poll(_):
        raise seawall.Later(waits.pop())

    handle = subject.declare(poll).run()

    assert (waits, subject.outcome(handle)) == ([], None)


def test_policies_let_it_through(store):
    breaker = seawall.CircuitBreaker("b", sliding_window_size=1, minimum_number_of_calls=1)
    calls = []

    @seawall.Retry("r", retry_exceptions=[Exception])
    @breaker
    def poll(_):
        calls.append(1)
        raise seawall.Later("1h")

    assert JobSubject(store).declare(poll).run().state == "delayed"
    assert (calls, breaker.state) == ([1], seawall.State.CLOSED)


@pytest.mark.parametrize(
    ("other", "expected"), [(seawall.Later("1h"), ("delayed", 0)), (KeyError(), ("dead", 3))]
)
def test_in_a_task_group_a_real_error_decides(store, other, expected):
    async def fail(error):
        raise error

    async def poll(_):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail(seawall.Later(0)))
            group.create_task(fail(other))

    record = JobSubject(store).declare(poll, retry=attempts(3)).run().record()

    assert (record.state, record.attempts) == expected


@pytest.mark.parametrize("when", ["soon", None, True, float("nan"), datetime(2030, 1, 1)])
def test_a_bad_time_is_explained(when):
    with pytest.raises(seawall.ConfigError, match="Later takes a duration"):
        seawall.Later(when)


def test_a_time_in_the_past_means_at_once():
    assert seawall.Later(-5).seconds_from(0) == 0
    later = pickle.loads(pickle.dumps(seawall.Later(datetime(2001, 1, 1, tzinfo=UTC))))
    assert later.seconds_from(time.time()) == 0
