"""Each action is recorded once, with who and why, and is refused if its object has changed."""

from urllib.parse import urlencode

import pytest

import seawall
from tests.support.actuator import Operator
from tests.support.calls import eventually, record
from tests.support.stores import on

CONFIG = {"seawall": {"circuitbreaker": {"instances": {"pay": {}}}}}


class Console(Operator):
    """Sends the requests that the dashboard sends."""

    def __init__(self, registry, store=None):
        super().__init__("wsgi", registry, store=store, read_token="look")

    def act(self, path, by="ada", **fields):
        reply = self.post(path, by=by, reason=f"{by}'s reason", source="dashboard", **fields)
        return reply.status_code, reply.json()["message"]

    def trail(self, **filters):
        entries = self.read(f"audit?{urlencode(filters)}")["entries"]
        return [(it["by"].split()[0], it["text"]) for it in reversed(entries)]

    def run(self, run):
        """Return the fields that name the run as it is now, and the actions that apply."""
        named = {"workflow": run.workflow, "id": run.id}
        shown = self.read(f"run?{urlencode(named)}")
        return {**named, "ifRevision": shown["revision"]}, [it["action"] for it in shown["actions"]]


@pytest.fixture
def console(sql_store):
    with seawall.Registry() as registry:
        yield Console(registry, sql_store)


def work(*sources):
    seawall.Worker(*sources).run_until_idle()


def dead_jobs(store, count):
    queue = seawall.Queue("mail", store)

    @queue.task
    def send():
        raise seawall.PermanentError("refused")

    jobs = [send.enqueue() for _ in range(count)]
    work(queue)
    return queue, jobs


def test_an_override_has_one_entry_everywhere_and_a_second_release_is_refused(site):
    def seen(console):
        return {"name": "pay", "ifRevision": console.read("overrides")["revisions"]["pay"]}

    with seawall.Registry(CONFIG, store=site.connect()) as registry:
        console = Console(registry)
        eventually(lambda: console.read("overrides")["revisions"])
        free = seen(console)
        assert console.act("actions/breaker/force-open", **free, **{"for": "30m"})[0] == 200
        assert console.act("actions/breaker/force-open", "bo", **free)[0] == 409
        held = seen(console)
        assert console.act("actions/breaker/release", **held)[0] == 200
        status, message = console.act("actions/breaker/release", "bo", **held)
        assert (status, message[:16]) == (409, "Already released")
        assert "by 'ada (token)': \"ada's reason\"" in message
        assert console.act("actions/breaker/release", "bo", name="pay") == (
            200,
            "Nothing changed: circuit breaker pay has no override",
        )

    with seawall.Registry(store=site.connect()) as restarted:
        console = Console(restarted)
        assert console.trail() == [
            ("ada", "forced open circuit breaker 'pay' for 30m"),
            ("ada", "released circuit breaker 'pay'"),
        ]
        newest = console.read("audit?limit=1")["entries"][0]
        assert (newest["reason"], newest["source"]) == ("ada's reason", "dashboard")


def test_without_a_store_the_trail_is_in_memory(registry):
    console = Console(registry)
    events = record(console.actuator, seawall.events.OperatorAction)
    free = console.read("overrides")["revisions"]["pay"]

    registry.overrides.force("pay", by="lin", reason="from code")
    assert console.act("actions/breaker/disable", name="pay", ifRevision=free)[0] == 409
    assert console.act("actions/breaker/force-open", name="pay")[1].startswith("Nothing changed")

    assert console.trail() == [("lin", "forced open circuit breaker 'pay'")]
    assert (registry.overrides.status().overrides["pay"].by, events) == ("lin", [])
    assert console.read("audit")["scope"] == "process"


def test_a_refresh_is_recorded_if_it_changes_something(tmp_path):
    path = tmp_path / "application.yml"
    path.write_text("seawall.retry.instances.pay.maxAttempts: 2")
    with seawall.Registry(path) as registry:
        console = Console(registry)
        console.post("refresh", by="bo")
        path.write_text("seawall.retry.instances.pay.maxAttempts: 5")
        (key,) = console.post("refresh", by="ada").json()

        assert console.trail() == [("ada", "refreshed the configuration")]
        assert console.read("audit")["entries"][0]["details"] == {"changed": key}


@pytest.mark.parametrize("name", ["/orders", "/orders/"])
@pytest.mark.parametrize("where", ["path", "body"])
def test_a_slash_at_the_end_is_part_of_a_breakers_name(operator, registry, name, where):
    breakers = [registry.circuit_breaker(each) for each in ("/orders", "/orders/")]

    if where == "path":
        operator.post(f"circuitbreakers/{name}", updateState="FORCE_OPEN")
    else:
        operator.post("actions/breaker/force-open", name=name, reason="down")

    assert [it.name for it in breakers if it.state == "FORCED_OPEN"] == [name]
    events = operator.read(f"circuitbreakerevents/{name}")["circuitBreakerEvents"]
    assert [it["circuitBreakerName"] for it in events] == [name]


@pytest.mark.parametrize(
    "wrong",
    [
        {"reason": " \n"},
        {"reason": None},
        {"ifRevision": ""},
        {"ifRevision": None},
        {"source": "cli"},
    ],
    ids=str,
)
def test_a_blank_reason_or_revision_is_refused(registry, wrong):
    console, fields = Console(registry), {"name": "pay", "reason": "down", **wrong}

    assert console.post("actions/breaker/force-open", **fields).status_code == 400
    assert console.post("circuitbreakers/pay", updateState="DISABLE", reason="").status_code == 400
    assert (registry.circuit_breaker("pay").state, console.trail()) == ("CLOSED", [])


def test_queues_and_jobs(console, sql_store):
    queue, (job,) = dead_jobs(sql_store, 1)
    running = {"queue": "mail", "ifRevision": queue.stats().revision}
    dead = {"queue": "mail", "id": job.id, "ifRevision": job.record().revision}

    assert console.act("actions/job/retry", **dead)[0] == 200
    work(queue)
    status, message = console.act("actions/job/delete", "bo", **dead)
    assert status == 409 and "has run again, and is dead now" in message
    assert console.act("actions/job/cancel", "bo", queue="mail", id=job.id)[0] == 409
    assert console.act("actions/job/delete", queue="mail", id=job.id)[0] == 200
    assert console.act("actions/job/delete", "bo", queue="mail", id=job.id)[0] == 404
    assert console.act("actions/queue/pause", **running)[0] == 200
    assert console.act("actions/queue/pause", "bo", queue="mail")[1].startswith("Nothing changed")
    assert queue.resume(by="lin") and not queue.resume(by="bo")
    assert console.act("actions/queue/pause", "bo", **running)[0] == 409

    assert console.trail() == [
        ("ada", f"retried job '{job.id}' of queue 'mail'"),
        ("ada", f"deleted job '{job.id}' of queue 'mail'"),
        ("ada", "paused queue 'mail'"),
        ("lin", "resumed queue 'mail'"),
    ]


def test_an_action_on_many_jobs_has_one_entry_and_skips_what_has_changed(console, sql_store):
    queue, jobs = dead_jobs(sql_store, 3)
    selection = console.read("jobs/selection?action=delete&queue=mail")
    queue.retry_dead(jobs[0].id, by="lin")

    status, message = console.act("jobs/delete", items=selection["items"], filter="queue=mail")

    assert status == 200 and message.startswith("Deleted 2 jobs. Skipped 1")
    assert console.act("jobs/delete", "bo", items=selection["items"])[1].startswith("Nothing")
    assert console.act("jobs/delete", "bo", items=[{"id": jobs[0].id}])[0] == 400
    assert jobs[0].state == "ready"
    assert console.trail()[1:] == [("ada", "deleted 2 jobs of queue 'mail'")]
    assert console.trail(id=jobs[1].id) == [("ada", f"deleted job '{jobs[1].id}' of queue 'mail'")]


def test_schedules(console, sql_store):
    schedule = seawall.Queue("mail", sql_store).task(name="digest")(lambda: 1).schedule(every="1h")
    assert schedule.pause(by="lin") and not schedule.pause(by="bo")
    named = {"queue": "mail", "name": "digest"}
    paused = {**named, "ifRevision": schedule.record().revision}

    assert console.act("actions/schedule/fire", **paused)[0] == 200
    assert console.act("actions/schedule/fire", "bo", **paused)[1].startswith("Already fired")
    assert console.act("actions/schedule/fire", "bo", **named)[1].startswith("Nothing changed")
    assert console.act("actions/schedule/resume", **named)[0] == 200
    assert console.act("actions/schedule/forget", **named)[0] == 200
    assert console.act("actions/schedule/forget", "bo", **named)[0] == 404

    assert [(by, text.split()[0]) for by, text in console.trail(kind="schedule")] == [
        *(("lin", "paused"), ("ada", "fired"), ("ada", "resumed"), ("ada", "removed"))
    ]


def test_a_stale_approval_does_not_answer_the_next_step(console, sql_store):
    order = seawall.Workflow("order", sql_store)
    for name in ("discount", "refund"):
        order.step(name=name, approval="boss")(lambda ctx: None)
    other, run = order.start(None, id="17"), order.start(None, id="17/")
    work(order)
    seen, actions = console.run(run)
    assert actions == ["approve", "reject", "cancel"]

    assert console.act("actions/run/approve", approval="boss", **seen)[0] == 200
    work(order)
    status, message = console.act("actions/run/approve", "bo", approval="boss", **seen)
    work(order)

    assert status == 409 and message.startswith("Already answered") and "ada" in message
    assert (list(run.record().results), other.record().results) == (["discount"], {})
    assert console.read("runs/order/17/")["id"] == "17/"
    assert console.trail() == [("ada", "approved 'boss' for run '17/' of workflow 'order'")]


def test_a_stale_signal_does_not_reach_the_next_step(console, sql_store):
    order = seawall.Workflow("order", sql_store)
    for name in ("deposit", "rest"):
        order.step(name=name, signal="paid")(lambda ctx: ctx.signal)
    run = order.start(None, id="17")
    work(order)
    seen, actions = console.run(run)

    assert console.act("actions/run/signal", signal="paid", data=5, **seen)[0] == 200
    assert (actions, console.run(run)[1]) == (["signal", "cancel"], ["cancel"])
    for _ in ("before a worker takes it", "after"):
        status, message = console.act("actions/run/signal", "bo", signal="paid", **seen)
        assert status == 409 and message.startswith("Already sent") and "ada" in message
        work(order)
    run.signal("paid", 7, by="webhook")

    assert run.record().results == {"deposit": 5}
    text = "signalled 'paid' to run '17' of workflow 'order'"
    assert console.trail() == [("ada", text), ("webhook", text)]


def test_the_actions_tell_a_stuck_undo_from_its_step(sql_store):
    def refuse(ctx):
        raise seawall.PermanentError("refused")

    order = seawall.Workflow("order", sql_store)
    order.step(name="charge")(lambda ctx: None).undo(refuse)
    order.step(name="ship")(refuse)
    run = order.start(None)
    work(order)

    actions = [(it.action, it.steps, it.undos) for it in run.record().actions]
    assert actions == [("retry", ["charge"], ["charge"]), ("resolve", ["charge"], ["charge"])]


def test_a_pivot_in_doubt_has_exactly_the_actions_that_apply(console, sql_store):
    order = seawall.Workflow("order", sql_store)

    @order.step(pivot=True, retry=seawall.Retry("once", max_attempts=1))
    def charge(ctx):
        raise ValueError("no reply")

    order.step(name="ship", approval="boss")(lambda ctx: ctx.results["charge"])
    charged, uncharged = order.start(None), order.start(None)
    work(order)
    seen, actions = console.run(charged)
    assert actions == ["retry", "resolve", "cancel"]
    assert charged.record().actions[1].takes_result

    assert console.act("actions/run/resolve", result="ch_1", **seen)[0] == 200
    assert console.act("actions/run/cancel", "bo", **seen)[1].startswith("Already resolved")
    assert console.act("actions/run/cancel", **console.run(uncharged)[0])[0] == 200
    assert (console.run(uncharged)[1], uncharged.cancel(by="bo")) == ([], False)
    work(order)
    assert console.run(charged)[1] == ["approve", "reject"]
    charged.approve("boss", by="lin")
    work(order)
    assert (charged.result(), console.run(charged)[1]) == ("ch_1", ["delete"])

    assert console.act("actions/run/delete", "bo", **seen)[0] == 409
    selection = console.read("runs/selection?action=delete&workflow=order")
    assert console.act("runs/delete", items=selection["items"]) == (200, "Deleted 2 runs")
    assert [(by, text.split()[0]) for by, text in console.trail()] == [
        *(("ada", "resolved"), ("ada", "cancelled"), ("lin", "approved"), ("ada", "deleted"))
    ]


@on("redis")
def test_the_trails_of_two_stores_are_paged_as_one(site, tmp_path):
    with (
        seawall.connect(str(tmp_path / "jobs.db")) as jobs,
        seawall.Registry(CONFIG, store=site.connect()) as registry,
    ):
        console, queue = Console(registry, jobs), seawall.Queue("mail", jobs)
        queue.pause(by="1")
        registry.overrides.force("pay", by="2")
        registry.overrides.release("pay", by="3")
        queue.resume(by="4")
        queue.pause(by="5")
        pages, cursor = [], ""
        while cursor is not None:
            page = console.read(f"audit?limit=2&before={cursor}")
            pages.append([it["by"] for it in page["entries"]])
            cursor = page["next"]

        assert pages == [["5", "4"], ["3", "2"], ["1"]]
        for query in ("before=5", "before=x-y", "before=0-0", "kind=cat", "by=1", "name=%00"):
            assert console.get(f"audit?{query}").status_code == 400, query


def test_two_connections_to_one_database_show_each_entry_once(sql_site):
    with seawall.Registry(CONFIG, store=sql_site.connect()) as registry:
        console = Console(registry, sql_site.connect())
        registry.overrides.force("pay", by="ada", reason="card 4111")

        assert len(console.trail()) == 1
        reader = {"Authorization": "Bearer look"}
        (entry,) = console.get("audit", headers=reader).json()["entries"]
        assert (entry["by"], "reason" in entry) == ("ada", False)
        assert console.post("actions/breaker/release", reader, name="pay").status_code == 403
