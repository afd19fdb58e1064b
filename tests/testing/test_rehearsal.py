import itertools
from datetime import UTC, datetime, timedelta

import pytest

import seawall
from seawall.testing import rehearse
from seawall.work import Workflow


class Agency:
    def __init__(self, store, wrap=lambda fn: fn):
        self.held, self.wrap = {}, wrap
        self.trip = Workflow("trip", store, retry=seawall.Retry("slow", wait_duration="1h"))

    def step(self, name, book=None, undo=None, instead_of=None, **settings):
        def by_key(ctx):
            self.held[ctx.key] = name
            return ctx.key

        declare = self.trip.step if instead_of is None else instead_of.alternative
        step = declare(name=name, **settings)(self.wrap(book or by_key))
        if undo is not False:
            step.undo(self.wrap(undo or (lambda ctx: self.held.pop(ctx.step_key, None))))
        return step

    def rehearse(self, bookings, **options):
        def all_or_nothing(run):
            return len(self.held) == (bookings if run.status == "completed" else 0)

        return rehearse(self.trip, invariant=all_or_nothing, setup=self.held.clear, **options)


@pytest.fixture
def agency(tmp_path, mode):
    with seawall.connect(str(tmp_path / "store.db")) as store:
        yield Agency(store, mode.function)


def test_a_sound_workflow_meets_every_fault_everywhere(agency):
    flight = agency.step("flight")
    agency.step("later", instead_of=flight, approval="traveller")
    agency.step("hotel", group="stay", when=lambda ctx: True)
    agency.step("car", group="stay")
    agency.step("pay", pivot=True, undo=False)
    agency.step("tickets")

    runs = agency.rehearse(5)

    met = {run.faults[-1] for run in runs[1:]}
    for kind in ("crash", "hang", "failure", "lost reply"):
        for name in ("flight", "later", "hotel", "car"):
            assert {(kind, "step", name), (kind, "undo", name)} <= met
    assert {run.status for run in runs} == {"completed", "compensated"}
    assert not agency.trip.store.read("SELECT name FROM sqlite_master")


def test_a_step_that_is_not_idempotent_is_caught(agency):
    agency.step("flight", book=lambda ctx: agency.held.update({f"{ctx.key}{ctx.attempt}": 1}))

    with pytest.raises(AssertionError, match=r"(?s)crash at flight.*invariant is false.*started"):
        agency.rehearse(1)


def test_an_undo_that_needs_a_result_is_caught(agency):
    agency.step("flight", undo=lambda ctx: agency.held.pop(ctx.results["flight"]))

    with pytest.raises(AssertionError, match=r"still needs_attention.*KeyError"):
        agency.rehearse(1)


def test_an_undo_that_skips_a_step_without_a_result_is_caught(agency):
    agency.step("flight", undo=lambda ctx: agency.held.pop(ctx.result, None))

    with pytest.raises(AssertionError, match="With lost reply at flight"):
        agency.rehearse(1)


def test_a_missing_undo_is_caught(agency):
    agency.step("flight", undo=False)
    agency.step("hotel")

    with pytest.raises(AssertionError, match="failure at hotel"):
        agency.rehearse(2)


def test_approvals_can_be_refused(agency):
    agency.step("flight")
    agency.step("hotel", approval="boss")

    assert {run.status for run in agency.rehearse(2, approvals={"boss": False})} == {"compensated"}
    with pytest.raises(seawall.ConfigError, match="no approval 'bos'"):
        agency.rehearse(2, approvals={"bos": False})


def test_waits_items_and_children_meet_their_faults(agency):
    order = agency.trip
    shipping = agency.trip = Workflow("shipping", order.store)
    agency.step("label", delay=lambda ctx: datetime.now(UTC) + timedelta(days=1))
    agency.trip = order
    confirm = agency.step("confirm", signal="paid", timeout="1h")
    agency.step("remind", instead_of=confirm, delay="3d")
    agency.step("pay", each=lambda ctx: ["a", "b", "c"], max_running=1)
    order.child(shipping, each=lambda ctx: [1, 2])

    rehearsed = {str(run): run for run in agency.rehearse(6, signals={"paid": {"amount": 5}})}

    endings = {
        "timeout at the signal of confirm": "completed",
        "cancel at the signal of confirm": "compensated",
        "crash at pay[1]": "completed",
        "hang at pay[1]": "compensated",
        "failure at pay[1], then lost reply at the undo of pay[0]": "compensated",
        "failure at the items of shipping": "compensated",
        "cancel at the timer of shipping[1]/label": "compensated",
        "lost reply at shipping[1]/label": "compensated",
    }
    assert {faults: rehearsed[faults].status for faults in endings} == endings
    failed = rehearsed["failure at pay[1]"].record
    assert failed.children == {"pay": {"compensated": 2, "skipped": 1}}
    for text in (
        "confirm waits for signal paid, for up to 1h",
        'signal paid received from a service: {"amount": 5}',
        "list of pay has 3 inputs",
        "pay started item 1",
        "pay: item 1 is undone: step 'pay' failed: ConnectionRefusedError",
        "pay told item 0 to undo",
    ):
        assert text in failed.timeline()
    assert "remind waits for 3d" in rehearsed["failure at confirm"].record.timeline()
    assert "shipping started 2 runs of shipping" in rehearsed["no fault"].record.timeline()


def test_an_item_whose_undo_needs_its_result_is_found(agency):
    agency.step("pay", each=lambda ctx: [1, 2, 3], undo=lambda ctx: agency.held.pop(ctx.result, 0))

    with pytest.raises(AssertionError, match=r"rehearsals: lost reply at pay\[1\]"):
        agency.rehearse(3)
    with pytest.raises(seawall.ConfigError, match="no signal 'paid'"):
        agency.rehearse(3, signals={"paid": 1})


def test_a_pivot_in_a_child_and_a_step_that_polls_are_rehearsed(agency):
    order, answers = agency.trip, itertools.cycle([False, True])
    payment = agency.trip = Workflow("payment", order.store)
    agency.step("capture", pivot=True)
    agency.trip = order
    order.child(payment)

    @order.step
    def poll(ctx):
        if not next(answers):
            raise seawall.Later("10s")

    rehearsed = {str(run): run for run in agency.rehearse(1)}

    assert rehearsed["cancel at payment/capture"].status == "completed"
    assert "poll asked to come back in 10s" in rehearsed["no fault"].record.timeline()
