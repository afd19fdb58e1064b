"""Finding and managing runs: tags, results, deletion, delays and priorities."""

import asyncio
import random
import time
import uuid

import pytest

import seawall
from seawall import ConfigError, PermanentError, RunConflict, RunFailed, RunNotFound
from seawall.work.storage import run_deletion
from seawall.work.workflow import list_runs
from tests.support.servers import until
from tests.work.workflow.test_supervisor import supervising

TABLES = ("jobs", "runs", "journal", "run_tags", "messages")


def ids(runs):
    return [run.id for run in runs]


def rows_left(store):
    counts = {table: store.read(f"SELECT count(*) FROM {{{table}}}")[0][0] for table in TABLES}
    return {table: count for table, count in counts.items() if count}


def test_a_search_finds_the_runs_with_all_the_tags_and_the_status(shop):
    trip, rng, started = shop.workflow("flight"), random.Random(1), {}
    shop.does["flight"] = lambda ctx: 1 / ctx.input
    for n in range(24):
        tags = {"region": rng.choice("ab"), "customer": rng.choice("xyz"), "all": "yes"}
        trip.start(n % 4, id=n, tags=tags)
        started[str(n)] = tags, "completed" if n % 4 else "compensated"
    shop.work()

    for wanted in ({"all": "yes"}, {"customer": "x"}, {"all": "yes", "region": "a"}, {"no": "x"}):
        for status in (None, "completed", "compensated", "waiting"):
            expected = [
                id
                for id, (tags, ending) in reversed(started.items())
                if wanted.items() <= tags.items() and status in (None, ending)
            ]
            assert ids(trip.runs(status, tags=wanted)) == expected
            first = trip.runs(status, 2, tags=wanted)
            rest = first and trip.runs(status, tags=wanted, before=first[-1].started_at)
            assert ids(first + rest) == expected


def test_tags_are_kept_as_text_and_a_repeated_start_does_not_change_them(shop):
    other, trip, customer = shop.workflow("a", name="other"), shop.workflow("a"), uuid.uuid4()
    run = trip.start(id="t", tags={"customer": customer, "shop": 7})
    trip.start(id="t", tags={"shop": 8})
    other.start(id="o", tags={"shop": "7"})

    stored = {"customer": str(customer), "shop": "7"}
    assert run.record().tags == trip.runs()[0].tags == stored
    assert ids(asyncio.run(trip.runs_async(tags={"customer": customer}))) == ["t"]
    assert ids(list_runs(shop.store, tags={"shop": 7})) == ["o", "t"]
    assert trip.runs(tags={"shop": 8}) == []


def test_bad_options_start_nothing(shop):
    trip, many = shop.workflow("flight"), {f"t{n}": "x" for n in range(21)}
    bad_tags = (["a"], {"a": None}, {"a": ""}, {"a": "\0"}, {1: "x"}, {"a=b": "x"}, many)
    for options in (*({"tags": it} for it in bad_tags), {"delay": -1}, {"priority": 1.5}):
        with pytest.raises(ConfigError):
            trip.start(**options)
    assert trip.runs() == []


def test_the_result_is_that_of_the_last_declared_step_that_ran(shop):
    trip = shop.workflow()
    shop.step("flight", when=lambda ctx: ctx.input >= 1)
    hotel = shop.step("hotel", when=lambda ctx: ctx.input >= 2)
    shop.step("hostel", instead_of=hotel)
    shop.does["hotel"] = lambda ctx: 6 // (3 - ctx.input)
    runs = [trip.start(n) for n in range(4)]
    with pytest.raises(TimeoutError):
        runs[0].result(timeout=0)
    shop.work()

    assert [run.result(60) for run in runs] == [None, "FLIGHT", 6, "HOSTEL"]
    assert asyncio.run(runs[2].result_async()) == 6


@pytest.mark.parametrize("status", ["compensated", "needs_attention"])
def test_a_run_that_did_not_complete_has_no_result(shop, status):
    shop.workflow("flight")
    shop.does["flight"] = PermanentError("password=hunter2")
    if status == "needs_attention":
        shop.does["undo flight"] = PermanentError("closed")

    with pytest.raises(RunFailed, match=status) as failed:
        shop.run().result()

    assert failed.value.record.status == status
    assert "hunter2" in failed.value.record.errors[0]
    assert "hunter2" not in str(failed.value)


def test_delete_leaves_nothing_and_frees_the_id(shop):
    trip = shop.workflow("flight")
    run = shop.run(1, id="t", tags={"customer": "c"})

    asyncio.run(run.delete_async())

    assert rows_left(shop.store) == {}
    with pytest.raises(RunNotFound):
        run.delete()
    assert shop.run(2, id="t").record().input == 2
    assert trip.runs(tags={"customer": "c"}) == []


def test_delete_rejects_a_run_that_is_unfinished_or_needs_attention(shop):
    run = shop.workflow("flight").start()
    shop.does["flight"] = shop.does["undo flight"] = PermanentError()
    for status in ("pending", "needs_attention"):
        with pytest.raises(RunConflict, match=f"it is {status}"):
            run.delete()
        assert run.record().status == status
        shop.work()


def test_higher_priorities_start_first_and_a_begun_run_leads_its_own(shop):
    trip = shop.workflow()
    shop.step("flight", approval="boss")
    begun = shop.run(id="begun")
    for name, priority in (("low", -1), ("usual", 0), ("high", 1), ("highest", 10**6)):
        trip.start(id=name, priority=priority).approve("boss")
    begun.approve("boss")

    seawall.Worker(trip, concurrency=1).run_until_idle(timeout=60)

    assert [ctx.run_id for ctx in shop.contexts] == ["highest", "high", "begun", "usual", "low"]


def test_a_delayed_run_waits_in_the_store(shop):
    trip = shop.workflow("flight")
    later, soon = trip.start(delay="1h"), trip.start(delay="50ms")

    with shop.worker():
        assert soon.result(60) == "FLIGHT"
        assert later.status == "pending"
        later.cancel()
        assert later.wait(60) == "compensated"

    started, first_step = soon.history()[:2]
    assert first_step.time - started.time >= 0.05
    assert shop.calls == ["flight"]


def test_an_early_signal_does_not_end_the_start_delay(shop):
    trip = shop.workflow()
    shop.step("pay", signal="paid")
    run = trip.start(delay="1h", deadline="1ms")

    run.signal("paid")
    shop.work()

    record = run.record()
    assert (record.status, shop.calls) == ("pending", [])
    assert record.sleeps_until == pytest.approx(record.started_at + 3600, abs=0.001)


@pytest.mark.parametrize(
    ("limit", "expected"), [("max_running", 2), ("max_running_per_partition", 4)]
)
def test_a_limit_of_running_runs_holds_across_workers(shop, limit, expected):
    trip = shop.workflow("flight", **{limit: 2})
    shop.does["flight"] = shop.hang
    runs = [trip.start(partition=n % 2) for n in range(8)]

    with shop.worker(), shop.worker():
        until(lambda: len(shop.calls) >= expected)
        time.sleep(0.15)  # For a claim that must not come.
        assert len(shop.calls) == expected
        shop.gate.set()
        assert [run.wait(60) for run in runs] == ["completed"] * 8


def test_a_waiting_run_holds_up_its_ordered_partition_but_not_its_own_items(shop):
    trip = shop.workflow(ordered=True, max_running=1)
    shop.step("pay", signal="paid", each=lambda ctx: [1, 2])
    first, second, other = (trip.start(id=id, partition=id[0]) for id in ("a1", "a2", "b1"))
    second.signal("paid")
    other.signal("paid")
    shop.work()
    assert [run.status for run in (first, second, other)] == ["waiting", "pending", "completed"]

    first.signal("paid")
    shop.work()

    assert [ctx.run_id for ctx in shop.contexts] == ["b1", "b1", "a1", "a1", "a2", "a2"]


def test_a_run_takes_one_permit_however_often_it_waits(shop):
    limiter = seawall.RateLimiter("starts", limit_for_period=3, limit_refresh_period="1000d")
    trip = shop.workflow("flight", rate_limiter=limiter)
    for name in ("hotel", "car", "train"):
        shop.step(name, delay="1ms")

    with shop.worker():
        assert [trip.start().wait(60) for _ in range(2)] == ["completed"] * 2
        last, extra = trip.start(), trip.start()
        until(lambda: last.status != "pending")
        time.sleep(0.15)  # For a claim that must not come.
        assert extra.status == "pending"


def test_a_parent_gives_its_children_and_takes_them_along_when_it_is_pruned(shop):
    shipping = shop.workflow("label", name="shipping", retention=0)
    order = shop.workflow(name="order")
    pay = shop.step("pay", each=lambda ctx: [1, 0])
    shop.step("cheque", instead_of=pay)
    shop.does["pay"] = lambda ctx: 6 // ctx.item
    order.child(shipping)
    run = order.start(tags={"customer": "c"})
    shop.work(shipping)

    def prune():
        with supervising(shop.store) as term:
            while run_deletion.prune(shop.store, (term.name, term.fence)):
                pass

    prune()
    assert [child.result(0) for child in run.children()] == [6, "CHEQUE", "LABEL"]
    assert ids(order.runs()) == [run.id]
    assert ids(shipping.runs()) == ids(run.children("shipping", "completed"))
    assert shipping.get(shipping.runs()[0].id).record().parent["id"] == run.id
    shop.store.execute("UPDATE {plans} SET retention = 0")
    prune()
    assert rows_left(shop.store) == {}


def test_a_run_that_waits_for_its_ordered_partition_ends_at_its_deadline(sql_store):
    order, calls = seawall.Workflow("order", sql_store, ordered=True), []
    order.step(name="pay", signal="paid")(lambda ctx: calls.append(ctx.run_id))
    first = order.start(id="first", partition="a", deadline="1h")
    late = order.start(id="late", partition="a", deadline="1ms")
    last = order.start(id="last", partition="a", deadline="1h")

    with seawall.Worker(order):
        assert late.wait(30) == "compensated"
        until(lambda: first.status == "waiting")
        later = order.start(id="later", partition="a", deadline="1ms")
        assert (later.wait(30), last.status) == ("compensated", "pending")
        # A run that has begun keeps its deadline in its journal, and its place in the partition.
        expiring = sql_store.read("SELECT id FROM {jobs} WHERE expires_at IS NOT NULL")
        assert expiring == [("workflow:order:last",)]
        last.signal("paid")
        first.signal("paid")
        assert last.wait(30) == "completed"

    assert calls == ["first", "last"]
    assert "deadline" in late.record().errors[0]


def test_a_run_that_waits_for_its_ordered_partition_is_cancelled_at_once(shop):
    trip = shop.workflow(ordered=True)
    shop.step("pay", signal="paid")
    delayed = trip.start(partition="a", delay="1d")
    first, second, third = (trip.start(partition="a") for _ in range(3))
    third.signal("paid")
    shop.work()

    delayed.cancel()
    second.cancel()
    shop.work()

    statuses = [run.status for run in (delayed, first, second, third)]
    assert statuses == ["compensated", "waiting", "compensated", "pending"]
    first.signal("paid")
    shop.work()
    assert [ctx.run_id for ctx in shop.contexts] == [first.id, third.id]
