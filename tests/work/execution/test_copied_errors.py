"""A job's error reaches the worker from the job's process with its details and its meaning."""

import pickle
import threading

import pytest

import seawall
from seawall.core import classify
from seawall.work.isolation.failures import Failure


class Picky(ConnectionError):
    """`pickle` alone cannot load this."""

    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code, self.lock, self.large = code, threading.Lock(), "x" * 2**21


def copied(error):
    return pickle.loads(pickle.dumps(Failure.of(error))).error()


def test_an_error_keeps_its_class_and_the_parts_that_can_be_sent():
    error = Picky(code=7)
    error.__cause__ = ExceptionGroup("both", [KeyError("a"), ValueError(2)])
    error.__context__ = error

    copy = copied(error)

    assert (type(copy), copy.args, copy.code) == (Picky, ("code 7",), 7)
    assert (copy.lock, copy.large, copy.__context__) == (None, None, None)
    assert repr(copy.__cause__) == repr(error.__cause__)
    assert copy.__notes__[0].startswith("In the job's process:\n")


@pytest.mark.parametrize(
    "base", [ValueError, ConnectionError, seawall.PermanentError, seawall.Rejected]
)
def test_an_error_whose_class_cannot_be_sent_keeps_its_meaning(base):
    class Local(base):
        pass

    error = Local("boom")
    error.retry_after = 3
    copy = copied(error)

    for fact in ("is_transient", "is_definite", "is_rejection", "forbids_retry", "requested_wait"):
        assert getattr(classify, fact)(copy) == getattr(classify, fact)(error), fact
    assert "Local: boom" in str(copy)
