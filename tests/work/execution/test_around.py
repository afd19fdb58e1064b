"""`Worker(around=...)`."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar

import flask
import pytest

import seawall
from seawall.core import classify
from seawall.work.execution import Around
from tests.support.calls import Script
from tests.work.execution.subjects import JobSubject, attempts

CURRENT = ContextVar("current")


def run(subject, around):
    handle = subject.submit()
    subject.worker(around=around).run_until_idle(timeout=60)
    return handle


def as_async(manager):
    @asynccontextmanager
    async def wrapper(attempt):
        await asyncio.sleep(0)
        with manager(attempt):
            yield

    return wrapper


@pytest.mark.parametrize("async_function", [False, True])
@pytest.mark.parametrize("async_manager", [False, True])
def test_it_shares_its_context_and_sees_errors_but_cannot_hide_them(
    subject, async_function, async_manager
):
    seen = []

    @contextmanager
    def around(attempt):
        token = CURRENT.set(attempt)
        try:
            yield
        except KeyError:
            seen.append("error")
        CURRENT.reset(token)

    def call(_):
        attempt = CURRENT.get()
        seen.append((attempt.id, attempt.attempt))
        if not async_function:
            asyncio.run(asyncio.sleep(0))
        if attempt.attempt == 1:
            raise KeyError

    async def call_async(value):
        call(value)

    subject.declare(call_async if async_function else call, retry=attempts(2))
    handle = run(subject, as_async(around) if async_manager else around)

    assert seen == [(handle.id, 1), "error", (handle.id, 2)]
    assert subject.outcome(handle) == "done"


def test_a_commit_that_fails_is_the_attempts_error(store):
    @contextmanager
    def transaction():
        db = sqlite3.connect(":memory:")
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("CREATE TABLE t (id PRIMARY KEY, up REFERENCES t DEFERRABLE INITIALLY DEFERRED)")
        CURRENT.set(db)
        with db:
            yield

    def insert(_):
        CURRENT.get().execute("INSERT INTO t VALUES (1, 2)")

    job = run(JobSubject(store).declare(insert, retry=attempts(1)), transaction)

    assert job.state == "dead"
    assert "FOREIGN KEY" in job.record().error


def test_a_pivot_that_returned_is_not_undone_around(store):
    workflow = seawall.Workflow("pay", store)
    workflow.step(name="charge", pivot=True, retry=attempts(1))(lambda ctx: None)

    @contextmanager
    def around():
        yield
        raise seawall.clients.BadStatus(status_code=404)

    handle = workflow.start()
    seawall.Worker(workflow, around=around).run_until_idle(timeout=60)

    assert handle.status == "needs_attention"


def test_a_function_that_needs_no_argument_gets_none(store):
    subject = JobSubject(store).declare(lambda _: flask.current_app.name)

    assert run(subject, flask.Flask("shop").app_context).result(0) == "shop"


@pytest.mark.parametrize(
    ("function", "given"),
    [(lambda *args, flag=None: args, ("attempt",)), (lambda name="db": name, "db"), (dict, {})],
)
def test_an_optional_parameter_is_not_for_the_attempt(function, given):
    assert Around(function)._manager("attempt") == given


def test_a_coroutines_result_comes_through():
    call = Around(nullcontext).run_async(None, lambda: asyncio.sleep(0, "result"))

    assert asyncio.run(call) == "result"


@pytest.mark.parametrize("fails", ["before", "inside", "inside and after"])
def test_an_error_adds_no_doubt_unless_the_function_has_returned(fails):
    declined, other = seawall.PermanentError(), seawall.clients.BadStatus(status_code=404)

    @contextmanager
    def around():
        if fails == "before":
            raise other
        try:
            yield
        finally:
            if fails == "inside and after":
                raise other

    with pytest.raises(seawall.SeawallError) as raised:
        Around(around).run(None, Script(declined))

    assert raised.value is (declined if fails == "inside" else other)
    assert not classify.may_have_taken_effect(raised.value)


def undecorated(attempt):
    yield


@pytest.mark.parametrize(
    "around",
    [
        nullcontext(),
        contextmanager(undecorated)(1),
        as_async(None)(1),
        undecorated,
        "a",
        lambda a, b: None,
    ],
)
def test_a_mistake_is_found_before_any_job_fails(store, around):
    with pytest.raises(seawall.ConfigError, match="around"):
        JobSubject(store).declare(print).worker(around=around)
