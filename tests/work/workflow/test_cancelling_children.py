"""A cancel reaches a run's descendants in its own transaction, with no worker of the parent's."""

import pytest

import seawall
from seawall.work import RunConflict
from seawall.work.workflow import commands
from tests.work.workflow.manual_run import ManualRun


class Family:
    """The workflows `top`, `middle` and `refund`. Each is a child of the one before."""

    def __init__(self, store):
        self.paid = []
        self.all = [seawall.Workflow(name, store) for name in ("top", "middle", "refund")]
        self.top, self.middle, self.refund = self.all

    def start(self, **waits):
        self.refund.step(name="pay", pivot=True, **waits)(lambda ctx: self.paid.append(ctx.run_id))
        self.middle.child(self.refund)
        self.top.child(self.middle)
        return self.top.start()

    def work(self, *workflows):
        seawall.Worker(*(workflows or self.all)).run_until_idle(timeout=60)


@pytest.fixture
def family(sql_store):
    return Family(sql_store)


def test_an_approval_after_the_cancel_is_too_late(family):
    top = family.start(approval="finance")
    family.work()
    [middle] = top.children()
    [refund] = middle.children()

    assert top.cancel(by="customer")
    with pytest.raises(RunConflict, match="too late"):
        refund.approve("finance")
    family.work(family.refund)
    assert refund.record().errors == ["its parent is being undone: cancelled by customer"]
    assert refund.status == "compensated"

    family.work()
    assert (top.status, middle.status, family.paid) == ("compensated", "compensated", [])


@pytest.mark.parametrize("was_undoing", [False, True])
def test_a_grandchild_that_is_ready_starts_no_pivot(family, was_undoing):
    family.top.step(name="check", group="g", approval="risk")(lambda ctx: None)
    family.refund.step(name="pay", pivot=True)(lambda ctx: family.paid.append(ctx.run_id))
    family.middle.child(family.refund)
    family.top.child(family.middle, group="g")
    top = family.top.start()
    family.work(family.top, family.middle)
    if was_undoing:
        top.reject("risk")
        family.work(family.top)

    assert top.cancel() is not was_undoing
    family.work(family.refund)
    family.work()
    assert (top.status, family.paid) == ("compensated", [])


def test_a_child_that_is_past_its_pivot_keeps_its_own_children(family):
    family.middle.step(name="commit", pivot=True)(lambda ctx: None)
    top = family.start(approval="finance")
    family.work(family.top)
    family.work(family.middle, family.refund)
    [refund] = top.children()[0].children()

    assert top.cancel()
    assert refund.approve("finance")
    family.work()
    assert (top.status, family.paid) == ("needs_attention", [refund.id])


def test_a_stuck_child_that_is_resolved_after_the_cancel_starts_no_pivot(family):
    family.refund.step(name="quote")(lambda ctx: object())
    top = family.start(approval="finance")
    family.work()
    [refund] = top.children()[0].children()
    assert refund.status == "needs_attention"

    top.cancel()
    with pytest.raises(RunConflict, match="its parent is being undone"):
        refund.approve("finance")
    refund.resolve()
    family.work(family.refund)
    assert refund.status == "compensated"
    family.work()
    assert (top.status, family.paid) == ("compensated", [])


def test_a_pivot_that_times_out_after_the_cancel_gets_no_alternative(storeless):
    once = seawall.Retry("once", max_attempts=1)
    refund = seawall.Workflow("refund", storeless.store, retry=once, complete_by=1)
    pay = refund.step(name="pay", pivot=True)(lambda ctx: None)
    pay.undo(lambda ctx: None)
    pay.alternative(name="cheque")(lambda ctx: None)
    manual = ManualRun(refund)

    assert manual.command(commands.tell_of_cancel, "cancelled") == ["run told"]
    entries = manual.decide(after=2)
    assert "undo started pay" in entries
    assert "step started cheque" not in entries
