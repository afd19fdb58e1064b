import logging
import subprocess
import sys

import pytest

import seawall
from seawall.core import log
from seawall.core.log import Throttle
from tests.support.calls import Script

CRASHING_LISTENER = """
import seawall

breaker = seawall.CircuitBreaker("stock")
breaker.subscribe(lambda event: 1 / 0)
for _ in range(200):
    breaker.transition_to("OPEN")
    breaker.transition_to("CLOSED")
"""


def stderr_of(program):
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr


def test_with_no_logging_set_up_warnings_reach_stderr_at_a_bounded_rate():
    text = stderr_of(CRASHING_LISTENER)

    assert text.count("seawall WARNING: circuit breaker 'stock' went from CLOSED to OPEN") == 10
    assert text.count("seawall ERROR: a listener of circuit breaker 'stock' failed") == 5
    assert "from OPEN to CLOSED" not in text


@pytest.mark.parametrize(
    ("set_up", "lines"),
    [("basicConfig()", 200), ("getLogger('seawall').addHandler(logging.NullHandler())", 0)],
)
def test_an_applications_own_handler_takes_over(set_up, lines):
    text = stderr_of(f"import logging; logging.{set_up}\n{CRASHING_LISTENER}")

    assert text.count("from CLOSED to OPEN") == lines


def test_a_throttle_counts_what_it_drops_for_each_key(monkeypatch):
    throttle, now = Throttle(per_minute=2), [0]
    monkeypatch.setattr(log, "time", type("Time", (), {"monotonic": lambda: now[0]}))

    assert [throttle.admit(key) for key in "aaaaab"] == ["", "", None, None, None, ""]
    now[0] = 60
    assert throttle.admit("a") == " (3 more like this were not logged)"


def test_a_throttle_is_bounded_however_many_keys_there_are():
    throttle = Throttle(per_minute=1)

    assert sum(throttle.admit(key) is not None for key in range(5000)) == 1001


@pytest.mark.parametrize(
    "listener",
    [lambda event: event.missing, lambda event: int(str(event.error)), lambda event: {}[event]],
)
def test_a_failing_listener_does_not_log_the_text_of_any_error(mode, caplog, request, listener):
    caplog.set_level(logging.DEBUG, "seawall")
    breaker = seawall.CircuitBreaker(request.node.name)
    breaker.subscribe(listener, seawall.events.CircuitBreakerError)

    with pytest.raises(ConnectionError):
        mode.call(breaker, Script(ConnectionError("postgresql://app:hunter2@db/shop")))

    assert "failed on CircuitBreakerError" in caplog.text
    assert "in <lambda>" in caplog.text
    assert "hunter2" not in caplog.text
    assert [record.exc_info for record in caplog.records] == [None]
