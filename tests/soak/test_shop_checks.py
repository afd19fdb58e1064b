"""A soak that passes means something only if its checks can fail: those of the travel shop."""

from collections import Counter

import pytest

from soak.shop import checks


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
    found = list(checks.broken_orders([checks.Order("17", bookable, status)], placed))

    assert bool(found) == broken


def test_the_airlines_quota_must_hold():
    calls = Counter({1: 5, 7: 4, 10: 3, 11: 5})

    assert list(checks.broken_quota(calls, 1)) == []
    assert list(checks.broken_quota(calls + Counter({9: 1}), 1))


def test_no_request_may_get_a_500():
    assert list(checks.server_errors(Counter([200, 503]))) == []
    assert list(checks.server_errors(Counter([200, 500])))
