import threading

from seawall.core.threads import pool
from tests.support.servers import until


def test_a_thread_that_is_busy_when_it_is_stopped_ends_with_its_work(monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 600)
    threads, gate, done = pool.BoundedThreadPool("stopping"), threading.Event(), threading.Event()
    for _ in range(3):
        threads.submit(gate.wait)

    threads.stop_idle_threads()
    gate.set()

    until(lambda: "stopping" not in [thread.name for thread in threading.enumerate()], 20)
    threads.submit(done.set)
    assert done.wait(60)
    threads.stop_idle_threads()
