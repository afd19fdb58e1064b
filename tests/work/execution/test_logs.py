"""A failed attempt's log record has its error and its fields."""

import logging

import seawall
from tests.work.execution.subjects import JobSubject, attempts


def identity(subject, handle):
    if type(subject) is JobSubject:
        return {"queue": "subject", "job": handle.id, "task": "call"}
    return {"workflow": "subject", "run": handle.id, "step": "call"}


def test_each_failure_has_a_traceback_and_the_last_is_an_error(subject, caplog):
    def fail(_):
        raise KeyError("the text")

    caplog.set_level(logging.INFO, "seawall")
    handle = subject.declare(fail, retry=attempts(2)).run()

    records = [each for each in caplog.records if each.exc_info and each.exc_info[0] is KeyError]
    assert [(each.levelname, each.attempt) for each in records] == [("INFO", 1), ("ERROR", 2)]
    for record in records:
        assert vars(record).items() >= identity(subject, handle).items()
        assert record.error_type == "KeyError"
        assert record.exc_info[1].args == ("the text",)
        assert ", in fail\nKeyError" in logging.Formatter().format(record)
    assert "the text" not in caplog.text


def test_a_policys_record_inside_an_attempt_names_the_attempt(subject, caplog):
    breaker = seawall.CircuitBreaker("b", sliding_window_size=1, minimum_number_of_calls=1)

    @breaker
    def fail(_):
        raise KeyError

    caplog.set_level(logging.INFO, "seawall")
    handle = subject.declare(fail, retry=attempts(1)).run()

    record = next(each for each in caplog.records if "circuit breaker" in each.getMessage())
    assert vars(record).items() >= identity(subject, handle).items()


def test_later_is_not_logged_as_a_failure(subject, caplog):
    def wait(_):
        raise seawall.Later("1h")

    caplog.set_level(logging.INFO, "seawall")
    subject.declare(wait).run()

    assert not any(each.exc_info and each.exc_info[0] is seawall.Later for each in caplog.records)


def test_a_timeout_is_logged_as_a_failure(subject, caplog, gate):
    subject.declare(lambda _: gate.wait(60), retry=attempts(1), complete_by="50ms").run()

    [record] = [
        each
        for each in caplog.records
        if each.exc_info and each.exc_info[0] is seawall.TimeLimitExceeded
    ]
    assert (record.levelname, record.attempt) == ("ERROR", 1)
