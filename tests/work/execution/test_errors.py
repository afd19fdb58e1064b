"""What becomes of a job, a step and an undo that raises."""

import asyncio
import dataclasses
import heapq
import os
import sys
import time
from contextlib import contextmanager

import pytest

import seawall
from seawall.core.durations import DAY, MILLISECOND, SECOND
from seawall.work import hooks
from seawall.work.execution import retries
from seawall.work.execution.rejections import RejectionBackoff
from seawall.work.queues.attempt import JobAttempt
from seawall.work.workflow.agent import Agent
from tests.support.clients import CLIENTS
from tests.support.faulty_server import FaultyServer
from tests.support.servers import until
from tests.work.execution.subjects import SUBJECTS, attempts

DEFAULTS = (retries.JOBS, retries.UNDOS, retries.STEPS, retries.STEPS_PAST_PIVOT)


class Raises:
    """Raises each of `errors` in turn, and then returns."""

    def __init__(self, *errors):
        self.errors, self.calls = errors, 0

    def call(self, value):
        self.calls += 1
        if self.calls <= len(self.errors):
            raise self.errors[self.calls - 1]


def group(*errors):
    return ExceptionGroup("outer", [ExceptionGroup("inner", errors)])


@pytest.fixture
def quick_defaults(monkeypatch):
    """The default retries with waits of 1 ms, and 12 of them for transient errors."""
    monkeypatch.setattr(retries, "wait_after", lambda *_: MILLISECOND)
    for rules in DEFAULTS:
        monkeypatch.setattr(rules.schedule, "waits", [MILLISECOND] * 12)


def finish(subject, handle):
    with subject.worker():
        return until(lambda: subject.outcome(handle), 30)


@pytest.mark.parametrize("kind", SUBJECTS)
def test_an_outage_spends_none_of_the_few_attempts(kind, sql_store, quick_defaults):
    subject = SUBJECTS[kind](sql_store)
    outage = [ConnectionRefusedError(), group(TimeoutError(), seawall.CallNotPermitted())] * 5
    fn = Raises(*outage, *[KeyError()] * (subject.few - 1))

    assert finish(subject.declare(fn.call), subject.submit()) == "done"


def test_by_default_only_transient_errors_get_many_attempts(subject, quick_defaults):
    calls = []

    def fail(fault):
        calls.append(fault)
        with FaultyServer(fault) as server:
            CLIENTS["requests"](server)

    subject.declare(fail)
    for fault, count in (("refused", 13), (503, 13), (400, subject.few)):
        assert finish(subject, subject.submit(fault)) == "failed"
        assert calls.count(fault) == count


@pytest.mark.parametrize(
    ("rules", "span"), list(zip(DEFAULTS, [DAY, DAY, 900 * SECOND, DAY], strict=True))
)
def test_how_long_a_transient_error_is_retried(rules, span, clock):
    clock.random, waits = lambda: 0.0, []  # The least that the jitter allows.
    while wait := rules.after_error(TimeoutError(), len(waits) + 1, len(waits), clock).wait:
        waits.append(wait)

    assert span <= sum(waits) < 1.1 * span
    assert waits == sorted(waits)
    assert waits[0] < SECOND


def test_a_step_past_the_pivot_is_retried_for_longer(store, quick_defaults):
    retries.STEPS.schedule.waits.pop()
    order, ship = seawall.Workflow("order", store), Raises(*[TimeoutError()] * 12)
    order.step(name="pay", pivot=True)(lambda ctx: None)
    order.step(name="ship")(ship.call)

    with seawall.Worker(order):
        assert order.start().wait(30) == "completed"


def test_run_until_idle_waits_only_for_the_few_attempts(subject, quick_defaults):
    for rules in DEFAULTS:
        rules.schedule.waits[subject.few - 1 :] = [30 * SECOND] * 9
    fn = Raises(*[ConnectionRefusedError()] * 20)

    handle = subject.declare(fn.call).run()

    assert (subject.outcome(handle), fn.calls) == (None, subject.few)


def test_the_wait_that_a_server_asks_for_is_kept(subject):
    with FaultyServer(429, {"Retry-After": "600"}) as server:
        handle = subject.declare(lambda _: CLIENTS["httpx"](server)).run()

    assert (subject.outcome(handle), server.received) == (None, 1)


@pytest.mark.parametrize(("asked", "wait"), [("3600", 3600 * SECOND), ("9" * 30, DAY)])
def test_a_wait_may_be_longer_than_a_steps_retries(clock, asked, wait):
    with FaultyServer(503, {"Retry-After": asked}) as server, pytest.raises(OSError) as caught:
        CLIENTS["requests"](server)

    assert retries.STEPS.after_error(caught.value, 1, 0, clock).wait == wait


def test_a_generator_is_not_taken_for_done(subject, mode):
    def plain():
        yield

    async def asynchronous():
        yield

    subject.declare(mode.function(lambda is_async: asynchronous() if is_async else plain()))

    for handle in (subject.run(False), subject.run(True)):
        assert (subject.outcome(handle), subject.attempts(handle)) == ("failed", 1)
        assert "returned a generator, which has not run" in subject.error(handle)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_ends_with_the_function(subject, mode):
    statuses = []

    def fork(how):
        if pid := os.fork():
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        elif how == "exits":
            sys.exit(7)
        elif how == "raises":
            raise KeyError

    subject.declare(mode.function(fork))

    assert [subject.outcome(subject.run(how)) for how in ("exits", "raises", "")] == ["done"] * 3
    assert statuses == [7, 1, 0]


def test_a_retry_of_the_users_own_replaces_the_defaults(subject, mode):
    fn = Raises(*[ConnectionRefusedError()] * 9)

    handle = subject.declare(mode.function(fn.call), retry=attempts(2)).run()

    assert (subject.outcome(handle), fn.calls) == ("failed", 2)


def test_a_permanent_error_in_a_group_ends_it(subject, mode):
    fn = Raises(group(TimeoutError(), seawall.PermanentError("declined")))

    handle = subject.declare(mode.function(fn.call)).run()

    assert (subject.outcome(handle), fn.calls) == ("failed", 1)
    assert "PermanentError: declined" in subject.error(handle)


def test_rejections_spend_no_attempt(subject, mode):
    rejection = seawall.CallNotPermitted(retry_after=0.001)
    fn = Raises(rejection, group(rejection, seawall.BulkheadFull(retry_after=0.001)))

    handle = subject.declare(mode.function(fn.call), retry=attempts(1)).run()

    assert (subject.outcome(handle), subject.attempts(handle), fn.calls) == ("done", 1, 3)


@pytest.mark.parametrize("backlog", [200, 3200])
def test_a_rejected_backlog_costs_claims_in_proportion(backlog, clock):
    limiter = seawall.RateLimiter(
        "pace", limit_for_period=10, limit_refresh_period="100ms", timeout_duration=0, clock=clock
    )
    rejections, due, claims = RejectionBackoff(clock), [(0, 0)] * backlog, 0
    while due:
        at, deferrals = heapq.heappop(due)
        clock.advance(max(at - clock.now(), 200_000) / SECOND)
        claims += 1
        try:
            limiter.acquire()
            rejections.successes += 1
        except seawall.Rejected as rejection:
            heapq.heappush(
                due, (clock.now() + rejections.wait(rejection, deferrals), deferrals + 1)
            )

    assert claims < 5 * backlog
    assert clock.now() < 1.5 * backlog / 100 * SECOND


class FieldsError(Exception):
    def __getattr__(self, name):
        return self.args[0][name]


class MuteError(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@contextmanager
def traced():
    @contextmanager
    def span(execution):
        yield

    remove = hooks.install(lambda queue, task: {}, span)
    yield
    remove()


def test_an_error_that_cannot_be_read_costs_one_attempt(subject, mode):
    errors = {
        "FieldsError": lambda: FieldsError({"code": 402}),
        "MuteError": MuteError,
        "FrozenError": lambda: FrozenError(402),
        "SyntaxError": lambda: SyntaxError("bad rule", ("rules.txt", 1, 3, b"a bytes line")),
        "ExceptionGroup": lambda: group(FieldsError({}), MuteError()),
        "ValueError": lambda: ValueError("\0\ud800" * 10**6),
        "GeneratorExit": GeneratorExit,
        "KeyboardInterrupt": KeyboardInterrupt,
        "CancelledError": asyncio.CancelledError,
    }

    def fail(name):
        if name is not None:
            raise errors[name]()

    subject.declare(mode.function(fail), retry=attempts(2))
    handles = {name: subject.submit(name) for name in errors}
    with traced():
        healthy = subject.run()

    assert subject.outcome(healthy) == "done"
    for name, handle in handles.items():
        assert (subject.outcome(handle), subject.attempts(handle)) == ("failed", 2), name
        assert name in subject.error(handle)


@pytest.mark.parametrize("loop", ["own", "callers"])
def test_an_exit_in_a_child_task_costs_one_attempt(subject, loop):
    async def library():
        sys.exit(2)

    async def call(how):
        if how == "gather":
            await asyncio.gather(library())
        elif how == "group":
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(library())
        elif how == "itself":
            await library()

    subject.declare(call, retry=attempts(1))
    handles = [subject.submit(how) for how in ("gather", "group", "itself", "healthy")]

    async def on_callers_loop():
        working = asyncio.create_task(subject.worker().run_async())
        await asyncio.to_thread(until, lambda: all(map(subject.outcome, handles)), 30)
        working.cancel()
        await asyncio.wait([working])

    if loop == "own":
        subject.worker().run_until_idle(timeout=30)
    else:
        asyncio.run(on_callers_loop())

    assert list(map(subject.outcome, handles)) == ["failed"] * 3 + ["done"]


def test_an_exit_in_a_listener_does_not_silence_a_workflow(store):
    trip, heard = seawall.Workflow("trip", store), []
    trip.step(name="flight")(lambda ctx: None)
    trip.subscribe(lambda event: heard.append(event) or sys.exit(), seawall.events.RunCompleted)
    for _ in range(2):
        trip.start()

    seawall.Worker(trip).run_until_idle(timeout=30)

    assert len(heard) == 2


def test_a_fault_in_the_executor_stops_the_worker(subject, monkeypatch, caplog):
    for kind in (JobAttempt, Agent):
        monkeypatch.setattr(kind, "finished", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        subject.declare(lambda _: None).run()

    assert "the worker stops" in caplog.text


def test_a_clock_that_no_test_moves_waits_in_the_store(subject):
    class OwnClock(seawall.Clock):
        def __init__(self):
            super().__init__()
            self.now = lambda: time.monotonic_ns()

    fn, retry = Raises(KeyError()), seawall.Retry("r", wait_duration="1h", clock=OwnClock())

    handle = subject.declare(fn.call, retry=retry).run()

    assert (subject.outcome(handle), fn.calls) == (None, 1)


def test_hooks_surround_each_attempt(subject, mode):
    seen = []

    @contextmanager
    def span(execution):
        try:
            yield
        except KeyError:
            seen.append((execution.metadata["trace"], execution.attempt))

    subject.declare(mode.function(Raises(KeyError(), KeyError()).call), retry=attempts(2))
    remove = hooks.install(lambda queue, task: {"trace": "t-1"}, span)
    try:
        handle = subject.run()
    finally:
        remove()

    assert (subject.outcome(handle), seen) == ("failed", [("t-1", 1), ("t-1", 2)])
