"""A worker that has nothing to do sleeps, and keeps nothing of the work that has ended."""

import time

import pytest

import seawall
from seawall.work.isolation import pool
from seawall.work.poller.poller import Poller
from seawall.work.workflow.step_executor import StepExecutor
from tests.support.calls import eventually
from tests.work.workflow.shop import Shop, kinds


@pytest.fixture
def store(tmp_path):
    with seawall.connect(f"sqlite:///{tmp_path}/store.db") as store:
        yield store


def spy(monkeypatch, cls, name):
    """Returns the list of the instance of each call of a method."""
    calls, method = [], getattr(cls, name)
    monkeypatch.setattr(cls, name, lambda self, *args: calls.append(self) or method(self, *args))
    return calls


def test_an_idle_worker_does_not_spin(store, monkeypatch):
    rounds, shop = spy(monkeypatch, Poller, "_round"), Shop(store)
    shop.workflow("pay")
    queue = seawall.Queue("q", store)
    task = queue.task(name="t")(lambda: None)
    with seawall.Worker(queue, shop.trip):
        task.enqueue().result(60)
        shop.trip.start().wait(60)
        before, began = len(rounds), time.monotonic()
        time.sleep(0.2)

        assert len(rounds) - before < 10 + 500 * (time.monotonic() - began)


def test_a_late_result_that_is_stored_does_not_hold_up_a_stop(store, monkeypatch):
    reports, shop = spy(monkeypatch, StepExecutor, "_submit"), Shop(store)
    shop.workflow()
    shop.step("pay", complete_by="50ms")
    shop.does["pay"] = shop.hang
    run = shop.trip.start()
    with shop.worker():
        run.wait(60)
        shop.gate.set()
        if "pay" in shop.calls:  # On a slow machine, it may never have started.
            eventually(lambda: "step_late" in kinds(run))
            eventually(lambda: not reports[0]._reporting)


class FakeProcess:
    def __init__(self):
        self.pid, self.calls = id(self), []

    def kill(self):
        self.calls.append("kill")

    def close(self):
        self.calls.append("close")

    def send(self, message):
        self.calls.append("exit")

    def receive(self, seconds):
        raise seawall.ProcessDied("it has exited")


def test_job_processes_are_reused_or_forgotten_and_end_with_their_pool(monkeypatch):
    monkeypatch.setattr(pool, "JobProcess", FakeProcess)
    processes = pool.ProcessPool()
    spoiled, idle, busy = (processes.acquire() for _ in range(3))
    processes.release(spoiled, reuse=False)
    processes.release(busy, reuse=True)
    assert (processes.acquire(), busy.is_reused) == (busy, True)
    processes.release(idle, reuse=True)
    assert set(processes.process_ids()) == {idle.pid, busy.pid}

    processes.close()
    processes.release(busy, reuse=True)

    assert (spoiled.calls, idle.calls) == (["close"], ["exit", "close"])
    assert (busy.calls, processes.process_ids()) == (["kill", "close"], [])
    assert processes.acquire().calls == ["kill"]
