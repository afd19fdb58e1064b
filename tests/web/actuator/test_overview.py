"""The overview's JSON: the problems of the headline, breakers' causes, and stale data."""

import json
import os
import socket
import time

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.core.shared_state import shared_state
from seawall.web.actuator import app
from seawall.work import loads
from seawall.work.poller import heartbeat
from seawall.work.schedules.records import list_schedules
from seawall.work.storage.loads import MAX_COUNTED
from tests.support import crowds
from tests.support.actuator import Operator, fail
from tests.support.calls import eventually
from tests.support.stores import on

READER = {"Authorization": "Bearer look"}
WINDOW = {"sliding_window_size": 4, "minimum_number_of_calls": 4}


class Overview:
    def __init__(self, registry, **options):
        self.registry = registry
        self.operator = Operator("wsgi", registry, read_token="look", **options)

    def read(self, **options):
        return self.operator.get("dashboard/data", **options).json()

    def problems(self):
        return [(it["tone"], it["text"]) for it in self.read(headers=READER)["problems"]]

    def breaker(self, name, state=None, **options):
        """Waits until the breaker is listed. With `state`, waits for that and for its cause."""
        found = []

        def look():
            found[:] = [it for it in self.read(**options)["policies"] if it["name"] == name]
            return found and (state is None or (found[0]["state"] == state and "cause" in found[0]))

        eventually(look)
        return found[0]

    def add(self, name, **settings):
        return self.registry.add(seawall.CircuitBreaker(name, **{**WINDOW, **settings}))


@pytest.fixture
def no_reuse(monkeypatch):
    monkeypatch.setattr(app, "_REUSE_STORE_DATA", 0)
    monkeypatch.setattr("seawall.web.actuator.shared_read._SLOW_READ", 3600 * SECOND)


@pytest.fixture
def overview(sql_store, no_reuse):
    with seawall.Registry(store=sql_store) as registry:
        yield Overview(registry)


@pytest.fixture
def local():
    with seawall.Registry() as registry:
        yield Overview(registry)


@pytest.fixture
def leave_row(monkeypatch):
    """A worker that has run until idle stays in the list, as if it were alive."""
    monkeypatch.setattr(heartbeat.Heartbeat, "remove", lambda self: None)


def queue_with(store, name, *tasks):
    queue = seawall.Queue(name, store)
    return queue, *(queue.task(name=task)(lambda: None) for task in tasks)


def workflow(store, version, **options):
    trip = seawall.Workflow("trip", store, version=version)
    trip.step(name="book", **options)(lambda ctx: None)
    return trip


def age(store, table, column, seconds):
    store.execute(f"UPDATE {{{table}}} SET {column} = {column} - :age", {"age": seconds * SECOND})


def test_a_backlog_is_a_problem_until_a_worker_has_its_task(overview, sql_store, leave_row):
    assert overview.problems() == []
    mail, send, fax = queue_with(sql_store, "mail", "send", "fax")
    send.enqueue_many([()] * 3)
    fax.enqueue_many([()] * 2)
    assert overview.problems() == [("bad", "5 jobs waiting in mail, with no worker")]

    seawall.Worker(queue_with(sql_store, "mail", "send")[0]).run_until_idle()
    assert overview.problems() == [("bad", "2 jobs waiting in mail, with no worker for fax")]
    [shown] = overview.read(headers=READER)["store"]["queues"]
    metrics = overview.operator.get("prometheus").text
    assert 'seawall_queue_jobs_without_worker{name="mail"} 2.0' in metrics
    assert 'seawall_store_workers{status="alive"} 1.0' in metrics
    assert (shown["workers"], shown["unserved"], shown["successRate"]) == (1, ["fax"], 3 / 60)

    seawall.Worker(mail).run_until_idle()
    send.enqueue()
    assert overview.problems() == []

    age(sql_store, "workers", "seen_at", 20)
    assert overview.problems() == [
        ("bad", f"No worker is alive: 2 lost workers on {socket.gethostname()}"),
        ("bad", "1 job waiting in mail, with no worker"),
    ]
    age(sql_store, "workers", "seen_at", 300)
    assert len(overview.problems()) == 1


@pytest.mark.parametrize("change", ["run_at = 0", "state = 'running', lease_until = 0"])
def test_work_that_only_a_worker_would_make_ready_counts(overview, sql_store, change):
    queue_with(sql_store, "mail", "send")[1].options(delay="1h").enqueue()
    sql_store.execute("INSERT INTO {queues} (name) VALUES ('mail') ON CONFLICT DO NOTHING")
    assert overview.problems() == []
    sql_store.execute(f"UPDATE {{jobs}} SET {change}")
    assert overview.problems() == [("bad", "1 job waiting in mail, with no worker")]


def test_a_backlog_that_its_workers_do_not_start_is_named(overview, sql_store, leave_row):
    mail, send = queue_with(sql_store, "mail", "send")
    seawall.Worker(mail).run_until_idle()
    mail.pause()
    assert overview.problems() == []
    send.enqueue()
    age(sql_store, "jobs", "run_at", 7200)
    assert overview.problems() == [("held", "Queue mail is paused, with 1 job waiting")]
    mail.resume()
    assert overview.problems() == [
        ("refused", "1 job waiting in mail for up to 2h, and none is running")
    ]


def test_runs_of_a_version_that_no_worker_has_are_stranded(overview, sql_store, leave_row):
    old = workflow(sql_store, 1, approval="boss")
    run = old.start({})
    seawall.Worker(old).run_until_idle()
    assert overview.problems() == []

    sql_store.execute("DELETE FROM {workers}")
    seawall.Worker(workflow(sql_store, 2)).run_until_idle()
    text = "1 run of trip stranded: no worker has version 1"
    assert overview.problems() == [("refused", text)]
    run.approve("boss")
    assert overview.problems() == [("bad", text)]


def test_a_schedule_without_a_worker_is_named(overview, sql_store):
    mail, send = queue_with(sql_store, "mail", "send")
    schedule = send.schedule(every="1h", name="digest")
    with seawall.Worker(mail):
        eventually(lambda: list_schedules(sql_store))
    age(sql_store, "schedules", "declared_until", 3600)
    sql_store.execute("UPDATE {schedules} SET next_at = {now} + :hour", {"hour": 3600 * SECOND})
    sql_store.execute("DELETE FROM {jobs}")
    assert overview.problems() == [("refused", "Schedule digest has no worker")]
    age(sql_store, "schedules", "next_at", 3 * 3600)
    assert overview.problems() == [("bad", "Schedule digest is 2h overdue, and has no worker")]
    schedule.pause()
    assert overview.problems() == []


def test_a_schedule_whose_task_seems_deleted_is_only_a_warning(overview, sql_store, leave_row):
    mail, send = queue_with(sql_store, "mail", "send")
    send.schedule(cron="0 2 29 2 *", name="digest")
    seawall.Worker(mail).run_until_idle()
    age(sql_store, "schedules", "declared_until", 3600)
    sql_store.execute("UPDATE {schedules} SET next_at = {now} - :hour", {"hour": 3600 * SECOND})
    age(sql_store, "workers", "seen_at", 600)
    seawall.Worker(queue_with(sql_store, "mail", "other")[0]).run_until_idle()
    # The worker that had the task is lost, so this is an outage.
    assert overview.problems() == [("bad", "Schedule digest is 1h overdue, and has no worker")]

    sql_store.execute("DELETE FROM {workers} WHERE seen_at < {now} - :ago", {"ago": 500 * SECOND})
    assert overview.problems() == [
        ("refused", "Schedule digest has no worker for send. Forget it if that task was deleted")
    ]
    overview.operator.post("actions/schedule/forget", queue="mail", name="digest", reason="gone")
    assert overview.problems() == []


def test_every_queue_counts_and_a_cut_list_says_so(overview, sql_store, monkeypatch):
    for number in range(60):
        queue_with(sql_store, f"q{number:02}", "send")[1].enqueue()
    page = overview.read()
    assert (len(page["problems"]), page["problemsOmitted"]) == (50, 10)

    sql_store.execute(
        "INSERT INTO {queues} (name) SELECT queue FROM {jobs} WHERE 1 = 1 ON CONFLICT DO NOTHING"
    )
    sql_store.execute("UPDATE {jobs} SET state = 'dead', finished_at = {now}")
    monkeypatch.setattr("seawall.web.dashboard.store_data._MAX_QUEUES", 25)
    store = overview.read(headers=READER)["store"]
    assert overview.problems() == [("refused", "60 dead jobs in 60 queues")]
    assert (len(store["queues"]), store["queuesOmitted"], store["totals"]["dead"]) == (25, 35, 60)

    monkeypatch.setattr(loads, "MAX_SOURCES", 58)
    assert ("refused", "Too many queues and workflows: 2 were not checked") in overview.problems()


def test_a_breaker_that_is_left_out_is_counted_and_can_be_found(local, monkeypatch):
    monkeypatch.setattr("seawall.web.dashboard.overview._MAX_POLICIES", 2)
    for name in ("a-pay", "b-pay", "c", "pay"):
        local.add(name)(lambda: None)()

    def names(text):
        data = local.operator.get(f"dashboard/data?breaker={text}", headers=READER).json()
        assert data["allBreakers"]["series"][0]["total"] == 4
        return [it["name"] for it in data["policies"]], data["breakersOmitted"]

    assert names("") == (["a-pay", "b-pay"], 2)
    assert names("C") == (["c"], 0)
    assert names("pay") == (["a-pay", "pay"], 1)


def test_a_count_that_stops_says_so(overview, sql_store):
    crowds.add_runs(sql_store, 2 * MAX_COUNTED)
    queue_with(sql_store, "mail", "send")[1].enqueue_many([()] * (MAX_COUNTED + 1))
    store = overview.read(headers=READER)["store"]
    assert overview.problems() == [
        ("bad", f"{MAX_COUNTED:,}+ jobs waiting in mail, with no worker"),
        ("bad", f"{MAX_COUNTED // 5} runs need attention"),
    ]
    assert store["queues"][0]["atLeast"] == ["ready", "depth"]
    assert (store["totals"]["atLeast"], store["runCountsAtLeast"]) == (["ready"], ["completed"])


def test_the_tasks_of_a_queue_share_the_limit_of_its_count(overview, sql_store):
    queue, send = queue_with(sql_store, "mail", "send")
    send.enqueue_many([()] * (MAX_COUNTED // 2 + 9))
    for name in "abc":
        queue.task(name=name)(lambda: None).enqueue()
    (shown,) = overview.read()["store"]["queues"]
    assert (shown["ready"], shown["atLeast"]) == (MAX_COUNTED // 2 + 3, ["ready", "depth"])


def test_pages_share_one_reading_until_somebody_acts(sql_store, monkeypatch):
    monkeypatch.setattr(app, "_REUSE_STORE_DATA", 3600)
    monkeypatch.setattr("seawall.web.actuator.shared_read._SLOW_READ", 3600 * SECOND)
    _, send = queue_with(sql_store, "mail", "send")
    send.enqueue()
    with seawall.Registry(store=sql_store) as registry:
        overview = Overview(registry)
        first = overview.read()["store"]
        send.enqueue()
        assert overview.read()["store"] == first
        overview.operator.post("queues/mail/pause", reason="a test")
        [queue] = overview.read()["store"]["queues"]
    assert (queue["paused"], queue["ready"]) == (True, 2)


def test_a_worker_whose_store_the_actuator_lacks_is_missing_data(local, tmp_path):
    store = seawall.connect(tmp_path / "jobs.db")
    with store, seawall.Worker(queue_with(store, "mail", "send")[0]):
        eventually(lambda: "Queues are not shown" in str(local.problems()))


@on("postgres", "redis")
def test_what_was_known_is_kept_while_the_store_is_down(site, no_reuse):
    store = site.connect()
    with seawall.Registry(store=store) as registry:
        watched, unwatched = Overview(registry), Overview(registry)
        watched.add("pay")
        registry.overrides.force("pay", by="ann", reason="bad deploy")
        if store.is_durable:
            queue_with(store, "mail", "send")[1].enqueue()
        before = watched.read()["store"]
        site.server.kill()

        for overview in (watched, unwatched):
            assert overview.problems()[0] == ("bad", "The store does not answer")
            held = overview.breaker("pay")["override"]
            assert ("ann" in held["by"], held["reason"]) == (True, "bad deploy")
        changes = watched.operator.read("changes")
        after, unknown = watched.read()["store"], unwatched.read()["store"]

    assert changes["error"] and changes["changes"][0]["reason"] == "bad deploy"
    assert after == {**before, "stale": True, "error": after["error"]}
    assert (unknown["stale"], unknown["readAt"], unknown["queues"]) == (True, None, [])


def test_a_breaker_that_slow_calls_opened_does_not_blame_an_error(local):
    breaker = local.add("pay", slow_call_duration_threshold="1ms", wait_duration_in_open_state="1h")
    fail(breaker, OSError("an old error"))
    while breaker.state == "CLOSED":
        breaker.call(time.sleep, 0.002)

    shown = local.breaker("pay", "OPEN", headers=READER)

    assert shown["cause"]["text"] == "4 of 4 calls were slow"
    assert (shown["cause"]["host"], shown["cause"]["pid"]) == (socket.gethostname(), os.getpid())
    assert "lastError" not in shown
    assert local.problems() == [("bad", "Breaker pay is open")]


def test_the_cause_follows_the_breaker(local):
    clock = seawall.testing.ManualClock()
    breaker = local.add("pay", clock=clock, permitted_number_of_calls_in_half_open_state=2)
    fail(breaker, OSError("refused"), times=4)
    clock.advance(3600)
    first = local.breaker("pay")
    fail(breaker)
    assert local.breaker("pay")["cause"] == first["cause"]
    fail(breaker)
    second = local.breaker("pay")["cause"]
    breaker.reset()
    assert "cause" not in local.breaker("pay")
    breaker.transition_to("OPEN")

    assert (first["cause"]["text"], first["lastError"]) == (
        "4 of 4 calls failed",
        "OSError: refused",
    )
    assert (second["text"], second["time"] > first["cause"]["time"]) == (
        "2 of 2 probes failed",
        True,
    )
    assert local.breaker("pay")["cause"]["text"] == "it was opened by hand"


@pytest.mark.parametrize("state", ["DISABLED", "METRICS_ONLY"])
def test_a_breaker_that_cannot_open_is_a_problem_while_its_calls_fail(local, state):
    breaker = local.add("pay", initial_state=state)
    assert local.problems() == []
    fail(breaker, times=5)
    words = state.lower().replace("_", " ")
    assert local.problems() == [("bad", f"Breaker pay is {words}, and 4 of 4 calls failed")]
    for _ in range(4):
        breaker.call(int)
    assert local.problems() == []


def test_another_host_reports_its_cause(site, no_reuse, monkeypatch):
    with (
        seawall.Registry(store=site.connect()) as here,
        seawall.Registry(store=site.connect()) as there,
    ):
        overview = Overview(here)
        overview.add("pay").call(int)
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "web-2")
            fail(there.add(seawall.CircuitBreaker("pay", **WINDOW)), times=4)
        fail(there.add(seawall.CircuitBreaker("off", initial_state="DISABLED")), times=10)

        shown = overview.breaker("pay", "OPEN")
        overview.breaker("off", "DISABLED")
        problems = overview.problems()

    assert (shown["cause"]["text"], shown["cause"]["host"]) == ("4 of 4 calls failed", "web-2")
    assert "rates" not in shown
    assert ("bad", "Breaker off is disabled, and 10 of 10 calls failed") in problems


def test_a_shared_breaker_keeps_the_cause_of_a_process_that_has_gone(site, no_reuse, monkeypatch):
    with monkeypatch.context() as patch, site.connect() as store:
        patch.setattr(socket, "gethostname", lambda: "web-2")
        fail(seawall.CircuitBreaker("pay", store=store, **WINDOW), times=4)
    with seawall.Registry(store=site.connect()) as here:
        breaker = Overview(here).add("pay", store=here.store)
        state, cause = breaker.backend.state_and_cause()
    assert (state, cause.text, cause.host) == ("OPEN", "4 of 4 calls failed", "web-2")


def test_open_keys_are_shown_only_to_the_full_token(overview, sql_store, caplog):
    hooks = overview.add("hooks")
    for number in range(25):
        fail(hooks.for_key(f"https://ann:hunter2@tenant-{number}.test"), times=4)

    def stored():
        records = (
            shared_state(sql_store, "a test").read("breaker-reports", None, 5 * SECOND).records
        )
        return [each.text for each in records.values() if "25" in each.text]

    eventually(stored)
    full, limited = overview.breaker("hooks"), overview.read(headers=READER)

    assert (full["openKeyCount"], len(full["openKeys"])) == (25, 20)
    assert all("tenant-" in it["key"] and it["state"] == "OPEN" for it in full["openKeys"])
    assert "hunter2" not in json.dumps(full)
    assert "tenant-" not in json.dumps(limited) + str(stored()) + caplog.text
    assert overview.problems() == [("refused", "Breaker hooks is open for 25 keys")]


def test_recent_changes_are_newest_first(local):
    breaker = local.add("pay")
    fail(breaker, times=4)
    breaker.reset()
    fail(breaker, times=4)
    changes = local.operator.get("changes?limit=2", headers=READER).json()["changes"]
    assert [(it["extras"]["stateTransition"], it["count"]) for it in changes] == [
        ("CLOSED_TO_OPEN", 1),
        ("OPEN_TO_CLOSED", 1),
    ]


def test_an_override_is_one_change_with_its_author(overview):
    overview.add("pay")
    overview.registry.overrides.force("pay", by="ann", reason="bad deploy")
    [change] = overview.operator.read("changes")["changes"]
    [limited] = overview.operator.get("changes", headers=READER).json()["changes"]
    assert (change["type"], change["name"], change["reason"]) == ("ACTION", "pay", "bad deploy")
    assert ("ann" in limited["by"], "reason" in limited) == (True, False)
