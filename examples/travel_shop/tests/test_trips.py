"""The workflow, with every fault at every step and undo."""

from shop import fake_partners
from shop.trips import trip

from seawall.testing import rehearse


def all_or_nothing(run):
    held = [len(fake_partners.placed[partner]) for partner in ("airline", "hotel", "bank")]
    assert held == ([1, 1, 1] if run.status == "completed" else [0, 0, 0])


def test_no_fault_leaves_a_trip_half_booked():
    order = {"city": "Lisbon", "email": "ada@example.org", "card": "tok_1"}

    runs = rehearse(trip, order, setup=fake_partners.placed.clear, invariant=all_or_nothing)

    assert {run.status for run in runs} == {"completed", "compensated"}
