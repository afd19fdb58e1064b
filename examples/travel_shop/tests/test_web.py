"""From the request to the e-mail, on a real store."""

from datetime import UTC, datetime

import pytest
from fastapi.testclient import TestClient
from shop import fake_partners
from shop.emails import emails
from shop.reports import report, reporter
from shop.settings import OPERATOR_TOKEN
from shop.trips import trip
from shop.web import app

import seawall

ORDER = {"city": "Lisbon", "email": "ada@example.org", "card": "tok_1"}
client = TestClient(app)


def work():
    seawall.Worker(trip, emails).run_until_idle(timeout=60)


def subjects(about):
    mails = fake_partners.placed["mail"].values()
    return sorted(mail["subject"] for mail in mails if about in mail["subject"])


def test_an_order_that_is_sent_twice_is_booked_once():
    assert client.put("/orders/twice", json=ORDER).status_code == 202
    assert client.put("/orders/twice", json=ORDER).status_code == 202
    assert client.put("/orders/twice", json=ORDER | {"city": "Oslo"}).status_code == 409
    work()

    assert client.get("/orders/twice").json()["status"] == "completed"
    assert len(fake_partners.placed["bank"]) == 1
    assert subjects("twice") == ["Order twice: confirmed", "Order twice: received"]


def test_a_declined_card_frees_the_seat_and_the_room():
    client.put("/orders/declined", json=ORDER | {"card": "expired"})
    work()

    assert client.get("/orders/declined").json()["status"] == "compensated"
    assert fake_partners.placed["airline"] == fake_partners.placed["hotel"] == {}
    assert subjects("declined") == ["Order declined: cancelled", "Order declined: received"]


def test_an_unknown_order_is_not_found():
    assert client.get("/orders/unknown").status_code == 404


def test_a_minute_has_one_report_and_a_former_leader_sends_none():
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    for _ in range(2):
        with reporter.lead() as term:
            report(term, noon)
    with pytest.raises(seawall.LeadershipLost):
        report(term, noon.replace(minute=1))
    work()

    assert subjects("Report") == ["Report 2030-01-01 12:00: 0 orders need attention"]


def test_anyone_sees_the_health_and_only_operators_see_the_orders():
    operator = {"Authorization": f"Bearer {OPERATOR_TOKEN}"}

    assert client.get("/actuator/health").json() == {"status": "UP"}
    assert client.get("/actuator/runs").status_code == 401
    assert client.get("/actuator/runs", headers=operator).status_code == 200
