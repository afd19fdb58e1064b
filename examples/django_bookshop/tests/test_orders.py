import pytest
from orders import tasks
from orders.models import Order

import seawall

ORDER = {"title": "Middlemarch", "email": "ada@example.org"}

pytestmark = pytest.mark.django_db


def test_an_order_is_confirmed(client, mailoutbox):
    order = client.post("/orders", ORDER).json()["order"]

    seawall.Worker(tasks.emails).run_until_idle()

    assert client.get(f"/orders/{order}").json() == {"confirmed": True}
    assert [mail.to for mail in mailoutbox] == [["ada@example.org"]]


def test_an_order_that_fails_halfway_leaves_no_job(client, monkeypatch):
    monkeypatch.delattr(tasks, "ask_for_review")

    with pytest.raises(AttributeError):
        client.post("/orders", ORDER)

    assert (Order.objects.count(), tasks.emails.stats().depth) == (0, 0)


def test_a_review_is_asked_for_after_two_weeks(client, mailoutbox, isolated_store):
    client.post("/orders", ORDER)

    isolated_store.advance("13d", tasks.emails)
    assert [mail.subject for mail in mailoutbox] == ["Your order"]
    isolated_store.advance("1d", tasks.emails)
    assert [mail.subject for mail in mailoutbox] == ["Your order", "Your review"]


def test_a_client_may_place_five_orders_an_hour(client):
    statuses = [client.post("/orders", ORDER).status_code for _ in range(6)]
    assert statuses == [201] * 5 + [429]


def test_an_open_breaker_gives_503(client):
    breaker = seawall.default_registry().circuit_breaker("supplier")
    breaker.transition_to("open")
    try:
        assert client.get("/stock/Emma").status_code == 503
    finally:
        breaker.reset()
