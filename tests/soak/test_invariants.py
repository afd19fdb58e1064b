"""A soak that passes means something only if its checks can fail."""

from collections import Counter

import pytest

from soak import invariants


def books(airline=1, hotel=1, bank=1, mails=("received", "confirmed")):
    counts = {"airline": airline, "hotel": hotel, "bank": bank}
    placed = {name: dict(enumerate([{"order": "17"}] * count)) for name, count in counts.items()}
    return placed | {"mail": {n: {"subject": f"Order 17: {it}"} for n, it in enumerate(mails)}}


@pytest.mark.parametrize(
    ("bookable", "status", "placed", "broken"),
    [
        (True, "completed", books(), False),
        (False, "compensated", books(0, 0, 0, ["received", "cancelled"]), False),
        (True, "lost", books(), True),
        (True, "expired", books(), False),
        (True, "expired", books(bank=0), True),
        (True, "completed", books(hotel=0), True),
        (True, "completed", books(bank=2), True),
        (True, "completed", books(mails=["received"]), True),
        (True, "completed", books(mails=["received", "confirmed", "confirmed"]), True),
        (False, "compensated", books(1, 0, 0, ["received", "cancelled"]), True),
    ],
)
def test_an_order_must_be_whole_or_wholly_undone(bookable, status, placed, broken):
    found = list(invariants.broken_orders([invariants.Order("17", bookable, status)], placed))

    assert bool(found) == broken


def test_reports_must_come_and_come_once():
    mail = {n: {"subject": f"Report 12:00: {n} orders need attention"} for n in range(2)}

    assert list(invariants.broken_reports({"mail": mail}, 10)) == [
        "Report 12:00 was sent 2 times",
        "only 1 reports were sent in 10 minutes",
    ]


def test_a_leak_is_told_from_a_warm_up():
    samples = [
        (n / 100, {"leaking MB": 60 + n / 10, "warming MB": 60 + min(n, 40), "some threads": n})
        for n in range(100)
    ]

    found = invariants.growth(invariants.quarters(samples))

    assert [line.split()[0] for line in found] == ["leaking", "some"]


def test_the_busiest_stretch_is_found():
    assert invariants.busiest(Counter({1: 5, 7: 4, 9: 3, 10: 9}), 3) == 12
