"""Declaring, starting, listing and deploying."""

import sqlite3
import threading
import time
from contextlib import closing
from uuid import uuid4

import psycopg
import pytest

import seawall
from seawall import ConfigError, events
from seawall.work import RunConflict, RunNotFound, Workflow, WorkflowChanged
from seawall.work.storage.schema import RUNS
from seawall.work.workflow import (
    count_runs,
    find_run,
    list_runs,
    stranded_versions,
)
from tests.support.calls import eventually, record
from tests.support.stores import on


@pytest.fixture
def trip(tmp_path):
    with seawall.connect(str(tmp_path / "store.db")) as store:
        yield Workflow("trip", store)


def flight(ctx):
    return "booked"


def generator(ctx):
    yield


def test_a_step_can_be_called_like_its_function(trip):
    step = trip.step(flight)

    assert (step(None), step.__name__, step.name) == ("booked", "flight", "flight")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda t: [t.step(flight), t.step(flight)], "two steps named 'flight'"),
        (lambda t: t.step(flight).alternative(flight), "two steps named 'flight'"),
        (lambda t: t.step(lambda ctx: 1), "needs name="),
        (lambda t: t.step("flight"), "must be a plain or async function"),
        (lambda t: t.step(generator), "must be a plain or async function"),
        (lambda t: t.step(name="x")(lambda: 1), "takes one argument"),
        (lambda t: t.step(timeout="5s")(flight), "use complete_by"),
        (lambda t: t.step(retries=3)(flight), "Did you mean retry"),
        (lambda t: t.step(pivot=True, group="g")(flight), "pivot cannot run in parallel"),
        (
            lambda t: [t.step(name=n, group=g)(flight) for n, g in zip("abc", "xyx", strict=True)],
            "must follow one another",
        ),
        (lambda t: [(s := t.step(flight)).undo(flight), s.undo(flight)], "has an undo already"),
        (lambda t: t.start(), "has no steps"),
        (lambda t: [t.step(flight), t.start(), t.step(name="x")(flight)], "steps are fixed"),
        (lambda t: [t.step(flight), t.start({"at": {1, 2}})], r"the input\['at'\] is of type set"),
        (lambda t: [s := t.step(flight), t.start(), s.undo(flight)], "steps are fixed"),
        (lambda t: [t.step(flight), t.start(), t.child(t)], "steps are fixed"),
        (lambda t: t.step(flight).undo("flight"), "must be a plain or async function"),
        (lambda t: t.step(each=flight, timeout=1)(flight), "use complete_by"),
        (lambda t: t.child(t, max_running=1), "there is none"),
        (lambda t: t.child(t, retry=seawall.Retry("x")), "on its own workflow"),
        (
            lambda t: t.step(each=flight)(flight).alternative(name="b", approval="a")(flight),
            "cannot wait for a signal or approval",
        ),
        (lambda t: [t.step(flight), t.start(id=1.5)], "id is 1.5"),
        (lambda t: [t.step(flight), t.start(by=7)], "by is 7"),
        (lambda t: [t.step(flight), t.start().cancel(by="\n")], "by is"),
        (lambda t: [t.step(flight), t.start().children(step=7)], "step is 7"),
        (lambda t: [t.step(flight), t.start().children(status="done")], "status is 'done'"),
        (lambda t: [t.step(signal="a")(flight), t.signal(1, "a", by=7)], "by is 7"),
        (lambda t: [t.step(flight), t.signal(1, "a")], "no signal 'a'; it has none"),
        (lambda t: t.search(colour="red"), "colour"),
        (lambda t: [t.step(flight), t.start(deadline="soon")], "deadline is 'soon'"),
        (lambda t: [t.step(flight), t.start().cancel(reason=7)], "reason must be text"),
        (lambda t: Workflow("a:b", t.store), "colon"),
        (lambda t: Workflow("a", t.store, undo_order="flight"), "a list of step names"),
        (
            lambda t: [(w := Workflow("a", t.store, undo_order=["x"])).step(flight), w.start()],
            "undo_order names 'x'",
        ),
    ],
)
def test_mistakes_are_named(trip, declare, message):
    with pytest.raises(ConfigError, match=message):
        declare(trip)


def test_a_child_may_use_another_connection_to_the_same_store(trip):
    with seawall.connect(trip.store.path) as store:
        assert trip.child(Workflow("shipping", store)).name == "shipping"


def test_a_run_with_no_id_gets_one_that_rises_with_time(trip):
    trip.step(flight)
    before = time.time()

    id = trip.start().id

    assert (len(id), before - 0.001 <= int(id[:14], 16) / 1e6 <= time.time()) == (26, True)


@pytest.mark.parametrize(
    ("ordered", "partition", "warns"),
    [(True, None, True), (True, "a", False), (False, None, False)],
)
def test_a_run_with_no_place_in_the_order_is_logged(trip, caplog, ordered, partition, warns):
    flow = Workflow(uuid4().hex, trip.store, ordered=ordered)
    flow.step(flight)

    flow.start(partition=partition)

    assert ("a run with no partition= runs in any order" in caplog.text) is warns


@on("redis")
def test_redis_is_rejected(store):
    with pytest.raises(ConfigError, match="Use SQLite or PostgreSQL"):
        Workflow("trip", store)


def test_the_same_id_and_input_is_the_same_run(shop):
    trip = shop.workflow("flight")
    first = shop.run({"a": 1, "b": 2}, id="order:17")

    assert shop.run({"b": 2, "a": 1}, id="order:17") == first
    for other in ({"a": 2}, {"a": True, "b": 2}):
        with pytest.raises(RunConflict, match="already has a run 'order:17', with another input"):
            trip.start(other, id="order:17")
    assert (shop.calls, first.record().input) == (["flight"], {"a": 1, "b": 2})


def test_racing_starts_give_one_run(shop):
    trip, start, won = shop.workflow("flight"), threading.Barrier(6), []

    def race(number):
        start.wait()
        try:
            trip.start(number, id="r")
            won.append(number)
        except RunConflict:
            won.append(None)

    threads = [threading.Thread(target=race, args=(n,)) for n in range(6)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    assert sorted(won, key=lambda n: n is None) == [trip.get("r").record().input, *[None] * 5]


def test_a_start_commits_with_the_callers_transaction(shop, sql_site):
    trip = shop.workflow("flight")
    conn = psycopg.connect(sql_site.url) if sql_site.server else sqlite3.connect(shop.store.path)
    with closing(conn):
        trip.start(id="rolled back", conn=conn)
        conn.rollback()
        run = trip.start(id="kept", conn=conn)
        with pytest.raises(RunNotFound, match="not committed"):
            trip.get("kept")
        conn.commit()

    shop.work()

    assert [each.id for each in trip.runs()] == ["kept"]
    assert run.status == "completed"


def test_runs_are_listed_and_found_without_their_code(shop):
    store = shop.store
    assert (list_runs(store), count_runs(store), stranded_versions(store)) == ([], {}, [])
    assert not store.has(RUNS)
    shop.workflow("flight")
    shop.run(id="a")
    shop.trip.start(id="b")
    shop.workflow("refund", name="return").start(id="b")

    newest = list_runs(store, limit=2)
    assert [(run.workflow, run.id) for run in newest] == [("return", "b"), ("trip", "b")]
    assert [run.id for run in list_runs(store, before=newest[-1].started_at)] == ["a"]
    assert [run.id for run in list_runs(store, status="completed")] == ["a"]
    assert count_runs(store)["trip"]["pending"] == 1
    assert find_run(store, "a").workflow == "trip"
    with pytest.raises(RunConflict, match="return, trip each have a run 'b'"):
        find_run(store, "b")
    with pytest.raises(RunNotFound):
        find_run(store, "c")


def test_two_versions_run_side_by_side(shop):
    old = shop.workflow("flight")
    new = shop.workflow("visa", "flight", version=2)
    first, second = old.start(), new.start()

    shop.work()
    assert (first.status, second.status) == ("pending", "completed")
    third = new.start()
    shop.work(old)

    assert [*first.record().results] == ["flight"]
    assert [*third.record().results] == ["visa", "flight"]


def test_changed_steps_under_one_version_are_rejected(shop):
    old = shop.workflow("flight", "hotel")
    run = old.start()
    new = shop.workflow("hotel", "flight")

    with pytest.raises(WorkflowChanged, match=r"\[flight, hotel\].*\[hotel, flight\]"):
        new.start()
    with pytest.raises(WorkflowChanged):
        shop.work()

    assert (shop.calls, len(old.runs())) == ([], 1)
    shop.workflow("flight", "hotel", complete_by="1m")
    shop.work()
    assert run.status == "completed"


def test_a_worker_that_lacks_an_undo_does_not_skip_one_that_has_begun(shop):
    shop.workflow("flight")
    shop.does = {"flight": ValueError(), "undo flight": OSError()}
    run = shop.run()
    shop.workflow()
    shop.step("flight", undo=False)

    run.retry()
    shop.work()

    assert run.status == "needs_attention"
    assert "has no undo for 'flight'" in run.record().errors[1]


def test_steps_may_change_while_they_have_no_runs(shop):
    shop.workflow("flight")
    shop.work()
    shop.workflow("train")

    assert shop.run().status == "completed"


def test_runs_that_no_worker_can_take_are_reported(shop, caplog):
    shop.workflow("flight").start()
    new = shop.workflow("flight", version=2)
    heard = record(new, events.RunsStranded)
    with shop.worker():
        eventually(lambda: heard, 30)

    assert [event.version for event in heard] == [1]
    assert "version 1, which no worker has" in caplog.text
    assert stranded_versions(shop.store) == [("trip", 1)]
    assert new.runs()[0].stranded
