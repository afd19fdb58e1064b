"""Each test runs twice: in a transaction as `TestCase` has it, and with real commits."""

import json
from io import StringIO
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import AsyncClient, SimpleTestCase, TestCase
from shop.jobs import (
    change_its_mind,
    checkout,
    delivery,
    limiter,
    name_the_database,
    orders,
    pay,
    pay_async,
    refund,
)
from shop.models import Order

import seawall
from seawall.cli.worker_modules import find_sources
from seawall.django import actuator

TOKEN = {"authorization": "Bearer secret"}


def waiting():
    return [job.args[0] for job in orders.jobs("ready")]


def work():
    seawall.Worker(orders, checkout).run_until_idle(timeout=30)


def test_a_test_without_the_database_cannot_enqueue():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        pay.enqueue("live")
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        checkout.start("live")
    assert limiter(lambda: "it needs no database")()


class WithoutDatabase(SimpleTestCase):
    def test_it_cannot_enqueue(self):
        with self.assertRaisesRegex((AssertionError, RuntimeError), "not allowed"):
            pay.enqueue("live")


class InDjangosStyle(TestCase):
    @classmethod
    def setUpTestData(cls):
        Order.objects.create(name="shared")
        pay.enqueue("shared")

    def test_first(self):
        self.assertEqual(waiting(), ["shared"])
        run = checkout.start("shared", id="same")
        work()
        self.assertEqual(run.record().status, "completed")
        self.assertTrue(Order.objects.get().paid)

    test_second = test_first


@pytest.mark.parametrize("repeat", [1, 2])
def test_every_test_starts_empty_and_its_jobs_see_its_rows(database, repeat):
    assert (orders.stats().depth, orders.jobs("succeeded"), checkout.runs()) == (0, [], [])
    for name in "abc":
        Order.objects.create(name=name)
    jobs = [pay.options(partition="p").enqueue("a"), pay_async.enqueue("b")]
    run = checkout.start("c", id="same")

    work()

    assert [job.result() for job in jobs] == [1, 1]
    assert run.record().status == "completed"
    assert Order.objects.filter(paid=True).count() == 3
    pay.enqueue("left behind")


def test_jobs_and_runs_join_atomic_and_its_savepoints(database):
    with transaction.atomic():
        pay.enqueue("kept")
        with transaction.atomic():
            pay.enqueue("undone")
            pay.options(key="k", conn=connection).enqueue("undone")
            pay.enqueue_many(["undone"])
            async_to_sync(pay.enqueue_async)("undone")
            checkout.start("undone")
            async_to_sync(checkout.start_async)("undone")
            transaction.set_rollback(True)
        async_to_sync(pay.enqueue_async)("also kept")

    assert (waiting(), checkout.runs()) == (["kept", "also kept"], [])


def test_a_signal_joins_atomic(database):
    run = delivery.start(id="d", partition="p")
    for keep in (False, True):
        with transaction.atomic():
            delivery.signal("d", "arrived", keep)
            transaction.set_rollback(not keep)
    with seawall.Worker(delivery):
        assert run.result(timeout=30) is True


def test_conditional_signals_join_atomic(database):
    run = delivery.start(id="d", partition="p")
    for keep in (False, True):
        with transaction.atomic():
            assert run.signal("arrived", keep, by="ada", if_revision=run.record().revision)
            transaction.set_rollback(not keep)
    with seawall.Worker(delivery):
        assert run.result(timeout=30) is True
    assert [each.by for each in seawall.audit_trail(delivery.store)] == ["ada"]


def test_answers_and_reads_join_atomic(database):
    run = refund.start()
    for answer in (run.reject, async_to_sync(run.reject_async)):
        with transaction.atomic():
            assert answer("manager")
            assert not answer("manager")
            transaction.set_rollback(True)
    with transaction.atomic():
        assert pay.enqueue("a").state == "ready"
        new = refund.get(refund.start().id)
        assert (new.status, new.record().status) == ("pending", "pending")
        assert new.approve("manager", 1) and run.approve("manager", 2)
        with pytest.raises(seawall.RunConflict, match="already granted"):
            run.reject("manager")
    with seawall.Worker(refund):
        assert (new.result(timeout=30), run.result(timeout=30)) == (1, 2)
    assert [each.action for each in seawall.audit_trail(refund.store)] == ["approve"] * 2


def test_actions_join_atomic(database):
    run, job = refund.start(), pay.enqueue("a")
    for keep in (False, True):
        assert (run.status, job.state, orders.stats().paused) == ("pending", "ready", False)
        with transaction.atomic():
            Order.objects.create(name="holds SQLite's write lock")
            assert run.cancel() and not async_to_sync(run.cancel_async)()
            assert job.cancel() and orders.pause()
            assert async_to_sync(pay.enqueue("b").delete_async)()
            transaction.set_rollback(not keep)
    assert (job.state, orders.stats().paused, waiting()) == ("cancelled", True, [])
    seawall.Worker(refund).run_until_idle(timeout=30)
    assert run.status == "compensated"
    with transaction.atomic():
        run.delete()
        assert orders.purge("cancelled") == 1
        transaction.set_rollback(True)
    assert (run.status, job.state) == ("compensated", "cancelled")


def test_events_of_what_joins_atomic_wait_for_the_commit(database):
    letters, events = seawall.Queue("letters", seawall.django.store()), []
    post = letters.task(name="post")(lambda: None)
    first, second = post.enqueue(), post.enqueue()
    letters.subscribe(lambda event: events.append((event.type, event.job)))
    with transaction.atomic():
        with transaction.atomic():
            assert first.cancel() and post.enqueue()
            transaction.set_rollback(True)
        assert async_to_sync(second.cancel_async)()
        third = post.enqueue()
        # `TestCase` never commits, so there they come at once.
        assert events == [] or letters.store.ignores_conn
    assert events[-2:] == [("CANCELLED", second.id), ("ENQUEUED", third.id)]
    assert len(events) == (4 if letters.store.ignores_conn else 2)


def test_a_schedules_actions_join_atomic(database):
    reports = seawall.Queue("reports", seawall.django.store())
    schedule = reports.task(name="send")(lambda: None).schedule(every="1h")
    for action, paused in ((schedule.pause, True), (schedule.fire, True), (schedule.resume, False)):
        for keep in (False, True):
            with transaction.atomic():
                Order.objects.create(name=action.__name__)  # It holds SQLite's write lock.
                assert action() and not action()
                transaction.set_rollback(not keep)
        assert not action()
        assert schedule.record().paused is paused
    actions = [each.action for each in seawall.audit_trail(reports.store)]
    assert actions == ["resume", "fire", "pause"]


def test_repairs_of_a_run_join_atomic(database):
    shipping, carriers = seawall.Workflow("shipping", seawall.django.store()), []
    shipping.step(name="pay", pivot=True)(lambda ctx: None)

    @shipping.step
    def ship(ctx):
        if not carriers:
            raise seawall.PermanentError("no carrier")
        return carriers[0]

    done, retried, resolved = checkout.start("a"), shipping.start(), shipping.start()
    runs, worker = (done, retried, resolved), seawall.Worker(checkout, shipping)
    worker.run_until_idle(timeout=30)
    carriers.append("by post")
    for keep in (False, True):
        assert [run.status for run in runs] == ["completed", "needs_attention", "needs_attention"]
        assert seawall.audit_trail(shipping.store) == []
        with transaction.atomic():
            Order.objects.create(name="holds SQLite's write lock")
            assert done.compensate() and retried.retry() and resolved.resolve(result="by hand")
            assert not any(run.status.is_final for run in runs)
            transaction.set_rollback(not keep)
    worker.run_until_idle(timeout=30)
    assert done.status == "compensated"
    assert (retried.result(timeout=30), resolved.result(timeout=30)) == ("by post", "by hand")
    actions = [each.action for each in seawall.audit_trail(shipping.store)]
    assert actions == ["resolve", "retry", "compensate"]


def test_a_check_leaves_no_connection_that_prevents_the_drop(db, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", 600)
    health = seawall.Health()
    health.add("database", seawall.checks.sql(connection), timeout=30)
    assert health.run().status == "UP"  # `assert_untouched` finds a database that was left.


def test_a_job_in_its_own_process_uses_the_test_database(db):
    job = name_the_database.enqueue()
    work()
    assert job.result() == connection.settings_dict["NAME"]


def test_the_rollback_of_a_job_undoes_nothing_of_the_workers(database):
    jobs = change_its_mind.enqueue_many(list("abcdef"))
    work()
    assert [job.record().attempts for job in jobs] == [1] * 6
    assert (len(orders.jobs("succeeded")), Order.objects.count()) == (6, 0)


def test_a_call_on_another_thread_cannot_escape_the_transaction(database):
    limited = seawall.TimeLimiter("t", timeout_duration=30)(lambda: pay.enqueue("escaped"))
    with transaction.atomic(), pytest.raises(seawall.OutsideTransaction):
        limited()
    assert waiting() == []


def test_a_rejection_becomes_a_response_and_rolls_the_request_back(database, client):
    assert client.get("/orders/kept").status_code == 200
    response = client.get("/orders/rejected")
    with pytest.raises(KeyError):
        client.get("/orders/bug")

    assert (response.status_code, response["Retry-After"]) == (503, "3")
    assert response["Content-Type"] == "application/problem+json"
    assert waiting() == ["kept"]


@pytest.mark.parametrize("url", ["/limited", "/limited-async"])
def test_a_view_has_a_limit_for_each_user(db, client, url):
    first, second, other = (client.get(url, {"user": f"{url} {name}"}) for name in "aab")
    assert [each.status_code for each in (first, second, other)] == [200, 429, 200]
    assert "r=0" in first["RateLimit"]
    assert int(second["Retry-After"]) > 0


def test_an_isolated_store_skips_time_and_its_jobs_see_the_tests_rows(database):
    Order.objects.create(name="a")
    with seawall.testing.isolated_store() as store:
        with transaction.atomic():
            job = pay.options(delay="3d").enqueue("a")
        store.advance("3d", orders)
        assert job.result(timeout=30) == 1
    assert orders.jobs("succeeded") == []


def test_the_actuator_shows_the_settings_and_the_store(database, client):
    client.handler.enforce_csrf_checks = True
    pay.enqueue("a")
    seawall.default_registry().circuit_breaker("partner")

    assert client.get("/ops/health").json() == {"status": "UP"}
    assert client.get("/ops/queues").status_code == 401
    assert client.get("/ops/", headers=TOKEN).json()["_links"]["health"]["href"] == "/ops/health"
    assert "partner" in client.get("/ops/circuitbreakers", headers=TOKEN).content.decode()
    paused = client.post(
        "/ops/queues/orders/pause", {"reason": "é"}, "application/json", headers=TOKEN
    )
    assert paused.status_code == 200, paused.content
    assert orders.stats().paused


def test_authorize_sees_djangos_request(db, client, monkeypatch):
    def authorize(request):
        return request.raw["django.request"].COOKIES.get("user")

    monkeypatch.setattr(actuator, "_built", [actuator._build({"authorize": authorize})])
    assert client.get("/ops/queues").status_code == 401
    client.cookies["user"] = "ada"
    assert client.get("/ops/queues").status_code == 200


def test_the_dashboard_sends_a_visitor_to_the_login_page(db, rf, settings, monkeypatch):
    options = {"authorize": lambda request: None}
    monkeypatch.setattr(actuator, "_built", [actuator._build(options)])
    settings.SEAWALL = {"ACTUATOR": options}

    def visit(path="dashboard", signed_in=False):
        request = rf.get(f"/ops/{path}", headers={"accept": "text/html"})
        request.user = SimpleNamespace(is_authenticated=signed_in)
        response = actuator.view(request, path)
        return response.get("Location", response.status_code)

    assert visit() == 401  # The project has no login page.
    settings.LOGIN_URL = "/login"
    assert visit() == "/login?next=/ops/dashboard"
    assert visit("queues") == visit(signed_in=True) == 401
    options["token"] = "secret"
    assert visit() == 401  # The page asks for the token.


def test_a_newcomers_mistakes_say_what_to_do(db):
    mistakes = {
        "unknown key 'tokn'. It takes .*token": lambda: actuator._build({"tokn": "a"}),
        "the settings name 'shop.no.health'": lambda: actuator._build({"health": "shop.no.health"}),
        "Use its pk": lambda: pay.enqueue(Order()),
        "Use a list of primary keys": lambda: pay.enqueue(Order.objects.all()),
        r"or seawall.django.store\(\)": lambda: seawall.Queue("q", seawall.django.store),
        "no module 'orders'.* write :NAME": lambda: find_sources(["orders"]),
        "shop has no queue or workflow.* give no module": lambda: find_sources(["shop"]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(seawall.ConfigError, match=message):
            mistake()


def test_runs_lists_by_default(db):
    checkout.start("a", id="order-17")
    call_command("seawall", "runs", stdout=(out := StringIO()))
    assert "order-17" in out.getvalue()


def test_the_actuator_streams_under_asgi(db):
    async def first_part():
        response = await AsyncClient().get("/ops/streamcircuitbreakerevents", headers=TOKEN)
        assert response.is_async
        parts = aiter(response.streaming_content)
        try:
            return response["Content-Type"], await anext(parts)
        finally:
            await parts.aclose()

    content_type, part = async_to_sync(first_part)()
    assert content_type.startswith("text/event-stream")
    assert part


def test_the_command_uses_the_projects_store(database, monkeypatch, tmp_path):
    monkeypatch.setenv("SEAWALL_STORE", str(tmp_path / "other.db"))
    pay.enqueue("a")
    call_command("seawall", "queues", "--json", stdout=(out := StringIO()))
    assert [(each["name"], each["ready"]) for each in json.loads(out.getvalue())] == [("orders", 1)]
    with pytest.raises(CommandError, match="No such command"):
        call_command("seawall", "nothing")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"DATABSE": "default"}, "seawall.E001"),
        ({"DATABASE": "missing"}, "seawall.E002"),
        ({"NAMESPACE": "Not Valid"}, "seawall.E002"),
        ([], "seawall.E002"),
    ],
)
def test_a_mistake_in_the_settings_fails_a_check(settings, given, expected):
    call_command("check", stdout=StringIO())
    settings.SEAWALL = given
    with pytest.raises(CommandError, match=expected):
        call_command("check")
