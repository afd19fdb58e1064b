import os
import threading
from queue import SimpleQueue

import pytest

from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.threads import background_loop
from seawall.core.threads.background_loop import BackgroundLoop

LONG = 60 * SECOND


def is_running(name):
    return f"seawall-{name}" in [thread.name for thread in threading.enumerate()]


def test_work_repeats_after_the_delay_that_it_returns_and_may_stop_the_loop():
    calls, done = [], threading.Event()

    def work():
        calls.append(None)
        if len(calls) == 3:
            loop.stop(LONG)
            done.set()
        return MILLISECOND

    loop = BackgroundLoop("repeats", work)
    loop.start(0)

    assert done.wait(30)
    loop.stop(LONG)
    loop.wake()
    assert (len(calls), is_running("repeats")) == (3, False)


def test_stop_does_not_wait_for_the_next_call():
    calls = []
    loop = BackgroundLoop("waits", lambda: calls.append(None))
    loop.start(10 * LONG)

    loop.stop(LONG)

    assert (calls, is_running("waits")) == ([], False)


def test_a_failure_is_logged_without_its_text_and_the_loop_goes_on(caplog):
    calls = SimpleQueue()

    def work():
        calls.put(None)
        raise ValueError("hunter2")

    loop = BackgroundLoop("fails", work)
    for _ in range(2):
        loop.wake()
        calls.get(timeout=30)
    loop.stop(LONG)

    assert "seawall-fails failed" in caplog.text
    assert "hunter2" not in caplog.text


def test_without_a_thread_start_raises_and_the_next_wake_tries_again(monkeypatch):
    def no_thread(*args):
        raise RuntimeError("can't start new thread")

    called = threading.Event()
    loop = BackgroundLoop("short", called.set)
    with monkeypatch.context() as patch:
        patch.setattr(background_loop, "start_thread", no_thread)
        loop.wake()
        with pytest.raises(RuntimeError):
            loop.start(0)

    loop.wake()

    assert called.wait(30)
    loop.stop(LONG)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_restarts_only_the_loops_that_ask_for_it_and_are_not_stopped():
    called = threading.Event()
    loops = [
        BackgroundLoop("restarted", lambda: called.set() or LONG, restart_after_fork=True),
        BackgroundLoop("stopped", lambda: LONG, restart_after_fork=True),
        BackgroundLoop("plain", lambda: LONG),
    ]
    for loop in loops:
        loop.start(LONG)
    loops[1].stop(LONG)

    if (child := os.fork()) == 0:
        os._exit(0 if called.wait(30) and not (is_running("stopped") or is_running("plain")) else 1)

    for loop in loops:
        loop.stop(LONG)
    assert os.waitpid(child, 0)[1] == 0
