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
