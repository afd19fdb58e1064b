"""Runs that are claimed before their slot is free."""

from collections import Counter
from threading import Event

import pytest

import seawall
from seawall.work.workflow import scheduler
from tests.support.servers import until

RUNS = 60


@pytest.fixture
def ahead(monkeypatch):
    """The claims that were made ahead. Every step counts as short, however busy the machine is."""
    claims, prefetch = [], scheduler.Scheduler.prefetch

    def noting(self, taken):
        claims.extend(taken)
        prefetch(self, taken)

    monkeypatch.setattr(scheduler.Scheduler, "prefetch", noting)
    monkeypatch.setattr(scheduler, "_SHORT_STEP", 60 * 10**9)
    return claims


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_WAIT_FOR_SLOT", 60 * 10**9)


class Payments:
    """A backlog of runs that begin with a pivot. The last step of the second waits for `go_on`."""

    def __init__(self, store):
        self.store, self.charged, self.go_on = store, [], Event()
        self.workflow = workflow = seawall.Workflow("pay", store)
        workflow.step(name="charge", pivot=True)(lambda ctx: self.charged.append(ctx.input))
        workflow.step(name="mail")(lambda ctx: ctx.input != 1 or self.go_on.wait(60))
        self.runs = [workflow.start(n) for n in range(RUNS)]

    def claimed(self):
        return self.store.read("SELECT count(*) FROM {jobs} WHERE state = 'running'")[0][0]

    def require_each_ran_once(self):
        assert Counter(self.charged) == Counter(range(RUNS))
        assert {run.status for run in self.runs} == {"completed"}


def test_successors_start_in_order_and_once(sql_store, ahead, patient):
    payments = Payments(sql_store)
    payments.go_on.set()

    seawall.Worker(payments.workflow, concurrency=1).run_until_idle()

    assert len(ahead) >= 20
    assert payments.charged == list(range(RUNS))
    payments.require_each_ran_once()


def test_a_run_that_gets_no_slot_is_handed_back_unstarted(sql_store, ahead):
    payments = Payments(sql_store)

    with seawall.Worker(payments.workflow, concurrency=1):
        try:
            until(lambda: ahead and payments.claimed() == 1, 30)
            assert payments.charged == [0, 1]
            assert len(payments.runs[2].history()) == 1
            with seawall.Worker(payments.workflow, concurrency=1):
                assert payments.runs[2].wait(30) == "completed"
        finally:
            payments.go_on.set()
        for run in payments.runs:
            run.wait(30)

    payments.require_each_ran_once()


def test_a_run_that_is_cancelled_while_it_waits_never_starts(sql_store, ahead, patient):
    payments = Payments(sql_store)

    with seawall.Worker(payments.workflow, concurrency=1):
        try:
            until(lambda: ahead, 30)
            payments.runs[2].cancel()
        finally:
            payments.go_on.set()
        assert payments.runs[2].wait(30) == "compensated"

    assert 2 not in payments.charged


def test_a_stop_hands_back_a_run_that_waits(sql_store, ahead, patient):
    payments = Payments(sql_store)

    with seawall.Worker(payments.workflow, concurrency=1):
        try:
            until(lambda: ahead, 30)
        finally:
            payments.go_on.set()

    assert payments.claimed() == 0
    seawall.Worker(payments.workflow).run_until_idle()
    payments.require_each_ran_once()
