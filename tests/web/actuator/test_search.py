"""The endpoints that find and show jobs and runs."""

import json
from urllib.parse import urlencode

import pytest

import seawall
from seawall.web.actuator import jobs, selections
from tests.support import crowds
from tests.support.actuator import BEARER, Operator

BIG = 1234567890123456789
READER = {"Authorization": "Bearer look"}
ODD_NAMES = ["a", "a/", "a//", "..", "a%2F", "a ", " ", "a+b&id=c#d?", "😀" * 255]


@pytest.fixture
def store(tmp_path):
    with seawall.connect(str(tmp_path / "store.db")) as store:
        yield store


def asker(operator):
    def ask(path, expect=200, headers=BEARER, **query):
        query = urlencode({name: it for name, it in query.items() if it is not None}, doseq=True)
        reply = operator.get(f"{path}?{query}", headers=headers)
        assert reply.status_code == expect, reply.text
        return reply.json()

    return ask


@pytest.fixture
def ask(registry, store):
    return asker(Operator("wsgi", registry, store=store, read_token="look"))


def every(ask, path, field, **query):
    found, cursor = [], None
    while True:
        page = ask(path, cursor=cursor, **query)
        found += page[field]
        if (cursor := page["next"]) is None:
            return found


def test_an_empty_store(ask):
    lists = {"jobs": "jobs", "jobs/errors": "groups", "runs/search": "runs"}
    for path, field in {**lists, "partitions": "partitions", "schedules": "schedules"}.items():
        assert (ask(path)[field], ask(path)["next"]) == ([], None)
    ask("job", 404, id="1")
    ask("run", 404, workflow="order", id="1")


def test_every_job_and_run_can_be_reached(ask, store, monkeypatch):
    crowds.add_runs(store, 120)
    crowds.add_jobs(store, 1200)
    monkeypatch.setattr(jobs, "MAX_SCANNED", 100)

    dead = every(ask, "jobs", "jobs", state="dead")
    stopped = ask("jobs", error="ORDER 0", state="dead")
    (found,) = ask("jobs", error="ORDER 0", state="dead", cursor=stopped["next"])["jobs"]

    assert sorted(job["id"] for job in dead) == [crowds.job_id(n) for n in range(120)]
    assert (stopped["jobs"], stopped["partial"], stopped["scanned"]) == ([], True, 100)
    assert (found["argsPreview"], found["key"], found["errorType"]) == ("0", "key0", "OSError")
    assert len({run["id"] for run in every(ask, "runs/search", "runs")}) == 121
    assert len(ask("runs/search", tag=["customer=c3", "region=eu"])["runs"]) == 5
    assert ask("runs")["truncated"] and not ask("queues/queue1/jobs")["truncated"]


def test_a_selection_has_what_fits_the_filter_and_the_action(ask, store, monkeypatch):
    crowds.add_runs(store, 30)
    crowds.add_jobs(store, 300)
    listed = ask("jobs", state="dead", queue="queue1")["jobs"]
    stuck = ask("runs/search", status="needs_attention")["runs"]

    dead = ask("jobs/selection", action="retry", queue="queue1", errorType="OSError")

    assert (dead["count"], dead["next"]) == (10, None)
    assert dead["filter"] == "queue=queue1, errorType=OSError"
    assert dead["items"] == [{"id": it["id"], "revision": it["revision"]} for it in listed]
    assert ask("jobs/selection", action="cancel")["count"] == 90
    assert ask("jobs/selection", action="retry", state="ready")["count"] == 0
    assert ask("runs/selection", action="retry", tag="region=eu")["items"] == [
        {name: run[name] for name in ("workflow", "id", "revision")} for run in stuck
    ]
    assert ask("runs/selection", action="delete", tag="customer=c0")["count"] == 2
    for query in ({}, {"action": "purge"}, {"action": "delete", "queu": "queue1"}):
        ask("jobs/selection", 400, **query)

    monkeypatch.setattr(selections, "_MAX_ITEMS_BYTES", 3000)
    first = ask("jobs/selection", action="delete")
    assert first["next"] and 0 < len(json.dumps(first["items"])) <= 3000
    assert len({it["id"] for it in every(ask, "jobs/selection", "items", action="delete")}) == 300


def test_a_job_is_readable_in_full(ask, store):
    queue, long = seawall.Queue("mail", store), "x" * 20_000 + "end"

    @queue.task
    def send(number, text, **options):
        if text:
            raise seawall.PermanentError("y" * 1000 + "end password=hunter2")
        return number

    dead = send.options(partition="acme").enqueue(BIG, long, password="hunter2", ids=[0] * 1500)
    done = send.enqueue(BIG, "", token="hunter2")
    seawall.Worker(queue).run_until_idle()

    page, rows = ask("job", id=dead.id), ask("jobs")["jobs"]

    assert json.loads(page["argsJson"]) == [BIG, long]
    assert json.loads(page["kwargsJson"]) == {"password": "***", "ids": [0] * 1500}
    assert page["error"].endswith("end password=***") and "in send" in page["traceback"]
    assert (page["partition"], page["resultJson"]) == ("acme", None)
    assert ask("job", id=done.id)["resultJson"] == str(BIG)
    assert [row["argsPreview"] for row in rows] == [f'{BIG}, "", token="***"', '"…"']
    assert rows[1]["error"].endswith("y…") and rows[1]["actions"] == ["retry", "delete"]
    ask("job", 404, id=dead.id, queue="other")


def test_dead_jobs_are_grouped_by_error(ask, store, monkeypatch):
    crowds.add_jobs(store, 600)
    store.execute("UPDATE {jobs} SET error = 'lost' WHERE id = :id", {"id": crowds.job_id(0)})

    groups = ask("jobs/errors")["groups"]

    assert [group["count"] for group in groups] == [10] * 5 + [9, 1]
    for group in groups:
        where = {name: group[name] for name in ("queue", "task", "errorType")}
        members = ask("jobs", state="dead", **where)["jobs"]
        assert (len(members), members[0]["id"]) == (group["count"], group["example"]["id"])
    assert groups[-1]["messages"] == [{"start": "lost", "count": 1}]
    assert "messages" not in ask("jobs/errors", 200, READER)["groups"][0]
    assert ask("jobs/errors", limit=2)["omitted"] == 5
    monkeypatch.setattr(jobs, "MAX_SCANNED", 25)
    assert ask("jobs/errors")["partial"]
    assert sum(group["count"] for group in every(ask, "jobs/errors", "groups")) == 60


def test_partitions_and_schedules(ask, store):
    queue, order = seawall.Queue("mail", store), seawall.Workflow("order", store)
    send = queue.task(name="send")(lambda: None)
    order.step(name="pay")(lambda ctx: None)
    for schedule in (send.schedule(every="1d"), order.schedule(every="1d")):
        schedule.fire()
    seawall.Worker(queue, order).run_until_idle()
    send.options(partition="big").enqueue_many([()] * 3)
    order.start(partition="small")

    of_job, of_run = every(ask, "schedules", "schedules", limit=1)
    largest = ask("partitions", limit=1)

    assert ask("job", id=of_job["lastJob"])["schedule"] == {"queue": "mail", "name": of_job["name"]}
    assert ask("run", **of_run["lastRun"])["status"] == "completed"
    assert of_job["lastTick"] is None and of_job["nextTick"].endswith("Z")
    assert [(it["name"], it["ready"]) for it in largest["partitions"]] == [("big", 3)]
    assert largest["omitted"] == 1
    assert ask("partitions", queue="workflow:order")["partitions"][0]["name"] == "small"


def test_a_run_with_its_waits_signals_children_and_journal(ask, store):
    order = seawall.Workflow("order", store)
    order.step(name="get_token")(lambda ctx: "hunter2")
    order.step(name="pack", signal="paid", each=lambda ctx: [1, 2, 3])(lambda ctx: BIG)
    order.step(name="ship", approval="boss")(lambda ctx: None)
    run = order.start({"n": BIG}, id="1", partition="acme")
    run.signal("paid", {"n": BIG}, by="bank")
    where = {"workflow": "order", "id": "1"}
    assert [it["outcome"] for it in ask("run", **where)["signals"]] == ["pending"]
    seawall.Worker(order).run_until_idle()

    page = ask("run", **where)
    journal = every(ask, "run/journal", "journal", limit=4, **where)
    items = every(ask, "run/children", "runs", limit=2, step="pack", **where)

    (wait,), (signal,) = page["waits"], page["signals"]
    assert (wait["kind"], wait["name"], wait["step"]) == ("approval", "boss", "ship")
    assert (signal["name"], signal["outcome"], signal["by"]) == ("paid", "received", "bank")
    assert json.loads(signal["dataJson"]) == json.loads(page["inputJson"]) == {"n": BIG}
    assert json.loads(page["resultsJson"]["pack"]) == [BIG] * 3
    assert (page["partition"], page["children"]) == ("acme", {"pack": {"completed": 3}})
    assert [it["number"] for it in journal] == list(range(1, page["scanned"] + 1))
    assert every(ask, "run/journal", "journal", limit=4, order="newest", **where) == journal[::-1]
    assert "hunter2" not in json.dumps([page, journal])
    assert [(it["step"], it["index"]) for it in items] == [("pack", n) for n in range(3)]
    assert ask("run", workflow="order", id=items[1]["id"])["parent"]["index"] == 1
    assert ask("run/children", status="waiting", **where)["runs"] == []


def test_a_name_with_any_characters_reaches_its_object(operate, registry, store):
    ask = asker(operate(registry, store=store))
    for name in ODD_NAMES:
        workflow = seawall.Workflow(name[:100], store)
        workflow.step(name="pay")(lambda ctx: None)
        for id in (name, "a/b"):
            workflow.start([name, id], id=id)
        seawall.Queue(name, store).task(name=name)(lambda: None).options(key=name).enqueue()

    for name in ODD_NAMES:
        run = ask("run", workflow=name[:100], id=name)
        (job,) = ask("jobs", queue=name, task=name, key=name)["jobs"]
        assert (json.loads(run["inputJson"]), job["queue"]) == ([name, name], name)


def test_the_read_token_learns_no_hidden_text_from_a_search(ask, store):
    crowds.add_jobs(store, 100)

    for path in ("jobs", "jobs/errors", "runs/search"):
        for name in ("error", "text", "partition", "tag" if "runs" in path else "key"):
            ask(path, 403, READER, **{name: "a=b"})
    for path in ("jobs/selection", "runs/selection"):
        ask(path, 403, READER, action="retry")
    ask("partitions", 403, READER, cursor="any")
    assert len(ask("jobs", 200, READER, errorType="OSError")["jobs"]) == 10
    assert ask("jobs", 200, READER, errorType="OSError: order 1")["jobs"] == []
    assert {it["example"]["error"] for it in ask("jobs/errors", 200, READER)["groups"]} == {
        "OSError"
    }


@pytest.mark.parametrize(
    ("path", "query"),
    [
        ("jobs", {"stat": "dead"}),
        ("jobs", {"queue": ["a", "b"]}),
        ("jobs", {"since": "yesterday"}),
        ("jobs", {"since": "2030-01-01T00:00:00"}),
        ("jobs", {"task": "a\0"}),
        ("jobs/errors", {"state": "ready"}),
        ("job", {}),
        ("runs/search", {"status": "dead"}),
        ("runs/search", {"tag": "customer"}),
        ("run", {"id": "1"}),
        ("schedules", {"cursor": "W10"}),
    ],
)
def test_bad_parameters(ask, path, query):
    ask(path, 400, **query)
