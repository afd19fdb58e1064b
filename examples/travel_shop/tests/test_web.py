"""From the request to the e-mail, on a real store."""

from datetime import UTC, datetime

from fastapi.testclient import TestClient
from shop import fake_partners, reports  # noqa: F401 - declares its schedule
from shop.emails import emails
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
    return [mail["subject"] for mail in mails if about in mail["subject"]]


def test_an_order_that_is_sent_twice_is_booked_once():
    assert client.put("/orders/twice", json=ORDER).status_code == 202
    assert client.put("/orders/twice", json=ORDER).status_code == 202
    assert client.put("/orders/twice", json=ORDER | {"city": "Oslo"}).status_code == 409
    work()

    assert client.get("/orders/twice").json()["status"] == "completed"
    assert len(fake_partners.placed["bank"]) == 1
    assert subjects("twice") == ["Order twice: received", "Order twice: confirmed"]


def test_a_declined_card_frees_the_seat_and_the_room():
    client.put("/orders/declined", json=ORDER | {"card": "expired"})
    work()

    assert client.get("/orders/declined").json()["status"] == "compensated"
    assert fake_partners.placed["airline"] == fake_partners.placed["hotel"] == {}
    assert subjects("declined") == ["Order declined: received", "Order declined: cancelled"]


def test_an_unknown_order_is_not_found():
    assert client.get("/orders/unknown").status_code == 404


def test_the_staff_get_one_report_each_morning():
    with seawall.testing.isolated_store(start=datetime(2030, 1, 1, tzinfo=UTC)) as store:
        store.advance("2d", emails)

    assert subjects("attention") == ["Orders that need attention: none"] * 2


def test_anyone_sees_the_health_and_only_operators_see_the_orders():
    operator = {"Authorization": f"Bearer {OPERATOR_TOKEN}"}

    assert client.get("/actuator/health").json() == {"status": "UP"}
    assert client.get("/actuator/runs").status_code == 401
    assert client.get("/actuator/runs", headers=operator).status_code == 200
