"""What the log, the store and the worker's process learn about a job's error."""

import logging
import os
import pickle
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace

import pytest

import seawall
from seawall.core import classify
from seawall.work import hooks, payloads
from seawall.work.execution import attempt
from seawall.work.execution.failure_log import log_failed_attempt, outline
from seawall.work.isolation.failures import Failure
from seawall.work.stored_errors import ErrorCondition, error_type
from tests.support.calls import Script


def raised(error, cause=..., context=None, depth=0):
    def fail(depth):
        if depth:
            fail(depth - 1)
        raise error

    with suppress(BaseException):
        fail(depth)
    error.__context__ = context
    if cause is not ...:
        error.__cause__ = cause
    return error


def types_in(text):
    return [part.splitlines()[-1] for part in text.split("\nIt was caused by:\n")]


@pytest.mark.parametrize(
    ("error", "types"),
    [
        (raised(KeyError("secret"), context=OSError("secret")), ["KeyError", "OSError"]),
        (raised(KeyError(), EOFError(), OSError()), ["KeyError", "EOFError"]),
        (raised(KeyError(), None, OSError()), ["KeyError"]),
        (ExceptionGroup("secret", [OSError()] * 9), ["ExceptionGroup", *["OSError"] * 4]),
    ],
)
def test_the_log_has_the_types_of_an_error_and_its_causes_but_no_text(error, types):
    assert types_in(outline(error)) == types
    assert "secret" not in outline(error)


def test_the_log_has_the_innermost_frames_and_the_callers_line(caplog):
    error = raised(KeyError(), OSError(), depth=40)

    log_failed_attempt(logging.DEBUG, error, {}, "not shown")
    log_failed_attempt(logging.ERROR, error, {}, "job %s", 1)

    [record] = caplog.records
    lines = record.exc_text.splitlines()
    assert (record.getMessage(), record.pathname) == ("job 1", __file__)
    assert lines[0] == "Traceback (most recent call last):"
    assert (record.exc_text.count(", in fail\n"), len(lines)) == (30, 34)


class Unreadable(Exception):
    def __str__(self):
        raise ValueError

    @property
    def __notes__(self):
        raise SystemExit


@pytest.mark.parametrize(
    ("error", "summary"),
    [
        (SyntaxError("bad", ("a.py", 1, 1, "x =")), "SyntaxError: bad (a.py, line 1)"),
        (
            ExceptionGroup("two", [KeyError(1), KeyError(1), OSError(2)]),
            "ExceptionGroup: two (3 sub-exceptions): KeyError: 1; OSError: 2",
        ),
        (Unreadable(), f"{__name__}.Unreadable: <its text cannot be read>"),
        (OSError("x" * 1991), "OSError: " + "x" * 1991),
        (OSError("x" * 1991 + "y"), f"OSError: {'x' * 991}\n[...]\n{'x' * 999}y"),
    ],
    ids=range(5),
)
def test_the_stored_error_starts_with_its_type(error, summary):
    text, trace = payloads.describe_error(raised(error))

    assert text == summary
    assert error_type(text).endswith(type(error).__name__)
    assert ", in fail\n" in trace


@pytest.mark.parametrize(
    ("text", "type", "fits"),
    [
        ("NO ROUTE", None, True),
        (None, "OSError", True),
        ("no route", "KeyError", False),
        ("hunter", None, False),
        ("***@cache", None, True),
    ],
)
def test_a_search_sees_an_error_as_it_is_shown(text, type, fits):
    errors = [None, "KeyError: 1", "OSError: No route to redis://app:hunter2@cache"]

    assert ErrorCondition.checked(text, type).fits_any(errors) == fits


class TestAcrossProcesses:
    def copy(self, error):
        return pickle.loads(pickle.dumps(Failure.of(raised(error)))).error()

    def test_an_error_keeps_its_class_causes_and_what_can_be_copied(self):
        error = Unreadable("order", threading.Lock())
        vars(error).update(code=7, body=bytes(2**20), itself=error)
        group = ExceptionGroup("two", [KeyError(1), raised(OSError(2, "gone"), error)])

        copy = self.copy(group)

        first, second = copy.exceptions
        assert (copy.message, first.args, type(second)) == ("two", (1,), FileNotFoundError)
        assert (second.__cause__.args, second.__suppress_context__) == (("order", None), True)
        assert vars(second.__cause__) == {"code": 7, "body": None, "itself": None}
        assert copy.__notes__[0].startswith("In the job's process:\n")
        assert outline(copy) == outline(group)

    def test_only_the_first_hundred_errors_are_copied(self):
        error = KeyError()
        vars(error).update({f"part{n}": KeyError(n) for n in range(1, 101)})

        copy = self.copy(error)

        assert (copy.part99.args, copy.part100) == ((99,), None)

    def test_a_copy_that_would_mean_something_else_is_replaced(self):
        class Local(ConnectionError):
            pass

        copy = self.copy(raised(RuntimeError("wrapped"), Local()))

        assert (classify.is_transient(copy), str(copy)) == (True, "RuntimeError: wrapped")

    @pytest.mark.parametrize(
        "base", [ConnectionError, KeyError, seawall.PermanentError, seawall.BulkheadFull]
    )
    def test_a_class_that_cannot_be_imported_keeps_its_meaning(self, base):
        class Local(base):
            pass

        error = Local("text")
        error.retry_after = 7
        questions = [classify.is_transient, classify.is_definite, classify.is_rejection]
        questions += [classify.forbids_retry, classify.requested_wait]

        copy = self.copy(error)

        assert [ask(copy) for ask in questions] == [ask(error) for ask in questions]
        assert "Local: " in str(copy)


@pytest.mark.parametrize(
    ("error", "status", "prints"),
    [
        (None, 0, False),
        (SystemExit(), 0, False),
        (SystemExit(259), 3, False),
        (SystemExit("text"), 1, True),
        (KeyError(), 1, True),
    ],
)
def test_a_jobs_forked_child_exits_as_a_program_would(mode, monkeypatch, error, status, prints):
    events, pids = [], iter([1, 2])
    stream = SimpleNamespace(write=events.append, flush=lambda: events.append("flush"))
    monkeypatch.setattr(attempt, "os", SimpleNamespace(getpid=pids.__next__, _exit=events.append))
    monkeypatch.setattr(hooks, "installed", [])  # The metrics of earlier tests leave one.

    def function():
        if error:
            raise error

    class Forking(attempt.WorkAttempt):
        title = execution = finished = not_started = overdue = None
        call = staticmethod(mode.function(function))

    with monkeypatch.context() as patch, suppress(SystemExit, KeyError):
        patch.setattr(sys, "stdout", stream), patch.setattr(sys, "stderr", stream)
        mode.method(Forking("job", mode.is_async, None), "run")

    assert (events[-3:], len(events) > 3) == (["flush", "flush", status], prints)


def test_a_hook_that_fails_is_logged_and_the_others_still_run(caplog):
    steps = []

    def hook(name, metadata, fails_at=None):
        @contextmanager
        def around(execution):
            for step in ("before", "after"):
                if step == fails_at:
                    raise OSError
                steps.append(f"{name} {step}")
                if step == "before":
                    yield

        return hooks.install(lambda queue, task: {name: metadata}, around)

    removals = [hook("a", "1"), hook("b", "x" * 8192, "before"), hook("c", os, "after")]
    removals.append(hook("d", "2"))
    try:
        metadata = hooks.metadata_for("q", "t")
        with hooks.around(SimpleNamespace(id="7")):
            pass
    finally:
        for remove in removals:
            remove()

    assert (metadata, hooks.metadata_for("q", "t")) == ('{"a":"1","d":"2"}', None)
    assert steps == ["a before", "c before", "d before", "d after", "a after"]
    assert "before job 7" in caplog.text
    assert "after job 7" in caplog.text
    assert "enqueued on 'q'" in caplog.text


def test_a_hooks_metadata_may_be_empty_or_fill_its_limit(monkeypatch):
    monkeypatch.setattr(hooks, "installed", [])
    room = 8192 - len('{"a":""}')
    hooks.install(Script({}, {"a": "x" * room}, {"a": "x" * (room + 1)}), None)

    assert [len(hooks.metadata_for("q", "t") or "") for _ in range(3)] == [0, 8192, 0]


def test_a_hook_that_raises_the_jobs_own_error_again_has_not_failed(monkeypatch, caplog):
    class Span(nullcontext):
        def __exit__(self, kind, error, traceback):
            raise error

    monkeypatch.setattr(hooks, "installed", [])
    hooks.install(None, Span)

    with pytest.raises(KeyError), hooks.around(SimpleNamespace(id="7")):
        raise KeyError

    assert caplog.messages == []
