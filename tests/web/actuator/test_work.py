from functools import partial

import pytest

import seawall
from tests.support.actuator import Operator, Scrape
from tests.support.stores import on
from tests.support.tools import promtool_complaints


@pytest.fixture
def operator(sql_store):
    with seawall.Registry() as registry:
        yield Operator("asgi", registry, store=sql_store)


@pytest.fixture
def emails(sql_store):
    queue = seawall.Queue("mail/out", sql_store)

    @queue.task
    def send(to, api_key):
        raise seawall.PermanentError(f"smtp://me:hunter2@mail refused {to}")

    jobs = [send.enqueue(to, api_key="hunter2") for to in "ab"]
    seawall.Worker(queue).run_until_idle()
    return jobs


@pytest.fixture
def trip(sql_store):
    trip = seawall.Workflow("trip", sql_store)

    @trip.step()
    def flight(ctx):
        return {"token": "hunter2"}

    @trip.step(approval="boss")
    def hotel(ctx):
        return "booked"

    trip.start({"to": "IST"}, id="orders/17")
    seawall.Worker(trip).run_until_idle()
    return trip


def test_an_unused_store(operator):
    assert operator.read("queues") == {"queues": {}}
    assert operator.read("runs") == {"counts": {}, "runs": [], "truncated": False}
    assert operator.read("leaders") == {"leaders": {}}
    assert operator.post("queues/typo/pause").status_code == 404
    assert operator.read("queues") == {"queues": {}}


def test_without_a_store(registry):
    assert (
        Operator("asgi", registry).get("queues").json()["message"] == "this actuator has no store"
    )


def test_dead_jobs_are_shown_without_secrets_and_redriven(operator, emails):
    listing = operator.get("queues/mail/out/jobs?state=dead")
    assert {job["args"][0] for job in listing.json()["jobs"]} == {"a", "b"}
    assert "hunter2" not in listing.text + operator.get("dashboard/data").text

    for missing in ("nothing", "", None):
        assert operator.post("queues/mail/out/retry", job=missing).status_code == 404
    assert operator.post("queues/mail/out/retry", job=emails[0].id).json()["retried"] == 1
    stats = operator.read("queues")["queues"]["mail/out"]
    assert (stats["ready"], stats["dead"]) == (1, 1)
    assert operator.post("queues/mail/out/retry").json()["retried"] == 1

    for verb in ("pause", "resume"):
        operator.post(f"queues/mail/out/{verb}")
        assert operator.read("queues")["queues"]["mail/out"]["paused"] == (verb == "pause")
    for query in ("state=gone", "limit=0", "limit=x"):
        assert operator.get(f"queues/mail/out/jobs?{query}").status_code == 400


def test_a_run_is_shown_and_approved(operator, trip):
    (listed,) = operator.read("runs?status=waiting")["runs"]
    assert (listed["id"], listed["awaiting"]) == ("orders/17", ["boss"])
    assert "hunter2" not in operator.get("runs/trip/orders/17").text

    act = partial(operator.post, "runs/trip/orders/17/approve", by="ada", reason="fine")
    assert [
        act(**each).status_code for each in ({}, {"approval": "cfo"}, {"approval": "boss"})
    ] == [400, 409, 200]
    seawall.Worker(trip).run_until_idle()

    run = operator.read("runs/trip/orders/17")
    assert run["status"] == "completed"
    assert "approval boss granted by ada (token): fine" in [each["text"] for each in run["history"]]
    assert [(each["about"], each["name"], each["outcome"]) for each in run["attempts"]] == [
        ("step", "flight", "succeeded"),
        ("approval", "hotel", "granted"),
        ("step", "hotel", "succeeded"),
    ]
    assert operator.post("runs/trip/orders/17/cancel").status_code == 409
    assert operator.post("runs/trip/other/cancel").status_code == 404
    assert operator.get("runs/trip/other").status_code == 404


def test_no_wait_for_an_approval_is_left_open_once_it_is_over(operator, trip):
    trip.start({}, id="early").approve("boss")
    operator.post("runs/trip/orders/17/cancel")
    seawall.Worker(trip).run_until_idle()

    waits = [operator.read(f"runs/trip/{run}")["attempts"][1] for run in ("early", "orders/17")]

    assert [each["outcome"] for each in waits] == ["granted", "withdrawn"]


def test_metrics_and_leaders(operator, sql_store, emails, trip):
    with seawall.LeaderElection("billing", sql_store).lead() as term:
        scrape = Scrape(operator.get("prometheus").text)
        assert operator.read("leaders")["leaders"]["billing"]["fence"] == term.fence

    assert scrape("seawall_store_up") == 1
    assert scrape("seawall_queue_jobs", name="mail/out", state="dead") == 2
    assert scrape("seawall_workflow_runs", name="trip", status="waiting") == 1
    assert scrape("seawall_leader_fence", name="billing") == term.fence
    assert promtool_complaints(scrape.text) == ""


@on("postgres", "redis")
def test_policies_stay_visible_while_the_store_is_down(site, registry):
    with registry:
        operator = Operator("asgi", registry, store=site.connect())
        assert Scrape(operator.get("prometheus").text)("seawall_store_up") == 1
        site.server.kill()

        scrape, page = Scrape(operator.get("prometheus").text), operator.read("dashboard/data")
        refused = operator.post("circuitbreakers/pay", updateState="FORCE_OPEN")

    assert scrape("seawall_store_up") == 0
    assert scrape("resilience4j_circuitbreaker_state", state="closed") == 1
    assert "unavailable" in page["store"]["error"] and page["policies"]
    assert refused.status_code == 503 and "hunter2" not in refused.text


def test_a_workflow_and_a_run_may_have_slashes_in_their_names(operate, tmp_path):
    with seawall.connect(str(tmp_path / "store.db")) as store, seawall.Registry(store=store) as own:
        operator = operate(own)
        shop, refund = (seawall.Workflow(name, store) for name in ("shop", "shop/refund"))
        for workflow in (shop, refund):
            workflow.step(name="pay")(lambda ctx: None)
        refund.start({}, id="eu/1")

        assert operator.read("runs/shop%2Frefund/eu%2F1")["id"] == "eu/1"
        assert operator.post("runs/shop%2Frefund/eu%2F1/cancel").status_code == 200
        shop.start({}, id="refund/eu/1")
        assert operator.post("runs/shop/refund/eu/1/cancel").status_code == 409


def test_a_run_is_signalled_and_its_waits_and_items_are_shown(operate, tmp_path):
    with seawall.connect(str(tmp_path / "store.db")) as store:
        operator, order = operate(seawall.Registry(), store=store), seawall.Workflow("order", store)
        order.step(name="pay", signal="paid", each=lambda ctx: ctx.signal)(lambda ctx: ctx.item)
        order.step(name="ship", signal="paid", delay="1d")(lambda ctx: None)
        run, worker = order.start(id="o"), seawall.Worker(order)
        worker.run_until_idle()
        assert operator.read("runs/order/o")["awaitingSignals"] == ["paid"]

        send = partial(operator.post, "runs/order/o/signal", data=[1, 2], key="a")
        replies = [send(), send(signal="other"), send(signal="paid"), send(signal="paid")]
        assert [reply.status_code for reply in replies] == [400, 400, 200, 200]
        worker.run_until_idle()

        shown = operator.read("runs/order/o")
        assert (shown["children"], shown["results"]) == ({"pay": {"completed": 2}}, {"pay": [1, 2]})
        assert shown["sleepsUntil"] > shown["updatedAt"]
        assert [(each["about"], each["outcome"]) for each in shown["attempts"]] == [
            *(("signal", "received"), ("items", "succeeded")),
            *(("children", "succeeded"), ("timer", "waiting")),
        ]
        run.cancel()
        assert send(signal="paid", key="b").status_code == 409
