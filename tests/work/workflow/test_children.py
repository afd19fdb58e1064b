"""Fan-outs and child workflows, on real stores."""

import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest

import seawall
from seawall.work import RunConflict
from seawall.work.storage.runs import append_from_outside
from seawall.work.workflow import find_run, journal, step_functions
from seawall.work.workflow.state import JournalDraft, RunState
from tests.work.workflow.shop import kinds

NO = seawall.PermanentError("no")


def inputs(ctx):
    return ctx.input


def fails_for(*items):
    def call(ctx):
        if ctx.item in items:
            raise NO
        return ctx.item

    return call


def items_of(shop, name):
    pairs = zip(shop.calls, shop.contexts, strict=True)
    return [ctx.item for called, ctx in pairs if called == name]


def family(shop, *steps, **settings):
    """Returns a child workflow with these steps. `shop.trip` is then its parent, with none."""
    child = shop.workflow(*steps, name="shipping", **settings)
    shop.workflow("charge")
    return child


def test_each_item_has_its_own_key_and_the_results_are_in_order(shop):
    shop.workflow("first")
    shop.step("pay", each=lambda ctx: ctx.input["to"])
    shop.step("last")
    shop.does["pay"] = lambda ctx: [ctx.index, ctx.item, ctx.run_id, ctx.input["sum"], ctx.results]

    run = shop.run({"to": ["a", "b", "a"], "sum": 5}, id="p-1")

    expected = [[n, to, "p-1", 5, {"first": "FIRST"}] for n, to in enumerate("aba")]
    assert shop.context("last").results["pay"] == run.record().results["pay"] == expected
    assert len({ctx.key for ctx in shop.contexts}) == 5
    assert kinds(run).count("items_succeeded") == 1
    assert [each.id for each in shop.trip.runs()] == ["p-1"]


def test_an_empty_list_is_a_step_that_is_done(shop):
    shop.workflow()
    shop.step("pay", each=inputs)

    assert shop.run([]).record().results == {"pay": []}


def test_when_an_item_gives_up_no_more_start_and_the_started_ones_are_undone(shop):
    shop.workflow("first")
    shop.step("pay", each=inputs, max_running=1)
    shop.does["pay"] = fails_for(2)
    events = []
    shop.trip.subscribe(events.append)

    record = shop.run([0, 1, 2, 3, 4]).record()

    assert record.status == "compensated"
    assert "item 2 failed" in record.errors[0]
    assert (items_of(shop, "pay"), items_of(shop, "undo pay")) == ([0, 1, 2], [2, 1, 0])
    assert shop.calls[-1] == "undo first"
    undo = shop.context("undo pay", 1)
    assert (undo.step_key, undo.result) == (shop.context("pay", 1).key, 1)
    assert [each.type for each in events if each.type.startswith("RUN")] == [
        "RUN_COMPENSATING",
        "RUN_COMPENSATED",
    ]
    assert {each.run_id for each in events} == {record.id}


def test_items_that_are_queued_when_another_gives_up_never_run(shop):
    shop.workflow()
    shop.step("pay", each=inputs)
    shop.does["pay"] = NO
    run = shop.trip.start(list(range(10)))

    shop.worker(concurrency=1).run_until_idle(timeout=60)

    assert (run.status, shop.calls) == ("compensated", ["pay", "undo pay"])


def test_each_item_tries_the_alternatives_by_itself(shop):
    shop.workflow()
    shop.step("cheque", instead_of=shop.step("pay", each=inputs))
    shop.does["pay"] = fails_for("b")

    assert shop.run(["a", "b"]).record().results == {"pay": ["a", "CHEQUE"]}
    assert items_of(shop, "undo pay") == items_of(shop, "cheque") == ["b"]


@pytest.mark.parametrize("repair", ["retry", "resolve"])
def test_past_the_pivot_the_other_items_go_on_and_a_person_repairs_the_rest(shop, repair):
    shop.workflow()
    shop.step("capture", pivot=True)
    shop.step("pay", each=inputs, max_running=1)
    shop.does["pay"] = fails_for(1)
    run = shop.run([0, 1, 2])
    assert run.status == "needs_attention"
    assert "item 1 needs attention" in run.record().errors[0]

    shop.does["pay"] = fails_for()
    run.retry() if repair == "retry" else run.resolve(result="by hand")
    shop.work()

    assert run.record().results["pay"] == [0, 1 if repair == "retry" else "by hand", 2]
    assert len({ctx.key for ctx in shop.contexts if ctx.item == 1}) == 1
    assert "undo pay" not in shop.calls


def test_items_spread_over_workers_that_never_saw_their_parent(shop):
    shop.workflow()
    shop.step("pay", each=lambda ctx: ctx.input["to"])
    both = threading.Barrier(2)
    shop.does["pay"] = lambda ctx: (both.wait(60), ctx.input["sum"])[1]
    run = shop.trip.start({"to": [1, 2], "sum": 5})

    with shop.worker(concurrency=1), shop.worker(concurrency=1):
        assert run.result(60) == [5, 5]


def test_an_item_cannot_change_the_input_of_another(shop):
    shop.workflow()
    shop.step("pay", each=lambda ctx: [1, 2], max_running=1)
    shop.does["pay"] = lambda ctx: ctx.input.pop("sum")

    for padding in ("", "x" * 20_000):
        assert shop.run({"sum": 5, "padding": padding}).result() == [5, 5]


def test_a_command_is_not_starved_by_a_run_that_writes_faster_than_it_can_be_read(
    shop, monkeypatch
):
    shop.workflow()
    shop.step("confirm", signal="paid")
    run, require, reads = shop.run(), journal.require, []

    def overtaken(store, job):
        reads.append(stored := require(store, job))
        assert len(reads) < 3
        draft = JournalDraft(RunState.of(stored.entries), stored.now, "worker")
        draft.write("run", "recovered", reason="anything")
        assert append_from_outside(journal.to_append(job, draft), False).run(store)
        return stored

    with monkeypatch.context() as patch:
        patch.setattr(journal, "require", overtaken)
        run.cancel()

    assert kinds(run)[-2:] == ["run_recovered", "run_cancelled"]


def test_a_parent_is_not_read_from_its_beginning_for_each_batch_of_items(shop, monkeypatch):
    shop.workflow()
    shop.step("pay", each=inputs, max_running=2)
    applied, apply = [], RunState.apply
    monkeypatch.setattr(RunState, "apply", lambda *args: (applied.append(0), apply(*args)))

    assert shop.run(list(range(70))).status == "completed"
    assert len(applied) < 70 * 10


@pytest.mark.parametrize(
    ("items", "error"),
    [
        (range(10**12), "more than 10,000 items"),
        ("abc", "must return a list, not a str"),
        ({1, 2}, "must return a list, not a set"),
        ([1, object()], "item 1 is of type object"),
        (["x" * 500_000] * 10_000, "over the limit of 4 MiB"),
    ],
    ids=["many", "text", "set", "not json", "large"],
)
def test_a_list_that_cannot_be_used_is_refused_before_any_item_starts(shop, items, error):
    shop.workflow("first")
    shop.step("pay", each=lambda ctx: items, retry=seawall.Retry("patient", max_attempts=9))

    record = shop.run().record()

    assert error in record.errors[0]
    assert shop.calls == ["first", "undo first"]


@dataclass
class Payee:
    name: str
    amount: Decimal


def test_items_inputs_and_results_have_their_types(sql_store):
    one = seawall.Workflow("one", sql_store, input=Payee)
    payout = seawall.Workflow("payout", sql_store, input=list[Payee])

    @one.step
    def halve(ctx) -> Decimal:
        return ctx.input.amount / 2

    async def payees(ctx) -> list[Payee]:
        return ctx.input

    @payout.step(each=payees)
    def pay(ctx) -> Decimal:
        return ctx.item.amount

    payout.child(one, each=inputs)
    payout.step(name="total")(lambda ctx: str(sum(ctx.results["pay"] + ctx.results["one"])))
    run = payout.start([Payee("a", Decimal("0.10")), Payee("b", Decimal("0.20"))])
    seawall.Worker(payout, one).run_until_idle(timeout=60)

    assert run.result() == "0.45"


def test_a_child_whose_type_does_not_fit_the_input_of_its_parent_is_not_started(shop):
    child = family(shop, "pack", input=Payee)
    shop.trip.child(child)

    assert "with input=" in shop.run({"name": "a"}).record().errors[0]
    assert child.runs() == []


def test_parents_and_their_children_share_one_slot(shop):
    child = family(shop, "pack")
    shop.trip.child(child, input=lambda ctx: ctx.input * 2)
    shop.does["pack"] = inputs
    runs = [shop.trip.start(n) for n in range(5)]

    seawall.Worker(shop.trip, child, concurrency=1).run_until_idle(timeout=60)

    assert [run.result() for run in runs] == [0, 2, 4, 6, 8]


def test_a_child_that_is_compensated_fails_its_step_so_an_alternative_can_follow(shop):
    child = family(shop, "pack")
    shop.step("collect", instead_of=shop.trip.child(child))
    shop.does["pack"] = NO
    run = shop.trip.start()

    shop.work(child)

    assert shop.calls == ["charge", "pack", "undo pack", "collect"]
    assert run.record().results["shipping"] == "COLLECT"


def test_undoing_a_parent_compensates_its_child_in_its_turn(shop):
    child = family(shop, "pack")
    shop.trip.child(child)
    shop.step("mail")
    run = shop.trip.start()
    shop.work(child)
    [summary] = child.runs()
    with pytest.raises(RunConflict, match="cancel or compensate that run"):
        child.get(summary.id).compensate()

    run.compensate()
    shop.work(child)

    assert shop.calls[3:] == ["undo mail", "undo pack", "undo charge"]
    assert (run.status, child.get(summary.id).status) == ("compensated", "compensated")


def test_a_child_that_is_cancelled_before_it_begins_runs_nothing(shop):
    child = family(shop, "pack")
    shop.trip.child(child)
    run = shop.run()
    run.cancel()
    shop.work()
    assert run.status == "compensating"

    shop.work(child)

    assert (run.status, shop.calls) == ("compensated", ["charge", "undo charge"])


def test_a_child_that_needs_attention_shows_on_its_parent_and_can_be_repaired_itself(shop):
    child = family(shop, "pack")
    shop.trip.child(child)
    shop.does["pack"] = lambda ctx: object()
    run = shop.trip.start()
    shop.work(child)
    [summary] = child.runs("needs_attention")
    assert run.status == "needs_attention"
    assert summary.id in run.record().errors[0]

    find_run(shop.store, summary.id).resolve(result="packed")
    shop.work(child)

    assert run.result() == "packed"


def test_a_pivot_of_a_child_is_a_pivot_of_its_parent(shop):
    child = shop.workflow(name="shipping")
    shop.step("send", pivot=True, undo=False)
    shop.workflow("charge").child(child)
    shop.step("mail")
    shop.does["mail"] = NO
    run = shop.trip.start()

    shop.work(child)

    assert (run.status, shop.calls) == ("needs_attention", ["charge", "send", "mail"])
    with pytest.raises(RunConflict, match="pivot"):
        run.cancel()


def test_a_parent_that_is_cancelled_during_the_pivot_of_its_child_undoes_nothing(shop):
    child = shop.workflow(name="shipping")
    shop.step("send", pivot=True, undo=False)
    shop.workflow("charge").child(child)
    run = shop.trip.start()
    shop.does["send"] = lambda ctx: run.cancel()

    shop.work(child)
    assert (run.status, shop.calls) == ("needs_attention", ["charge", "send"])
    assert "is past its pivot" in run.record().errors[1]

    run.resolve(reason="the parcel was fetched back")
    shop.work(child)
    assert (run.status, shop.calls[2:]) == ("compensated", ["undo charge"])


def test_a_workflow_that_starts_itself_without_end_is_stopped(shop, monkeypatch):
    monkeypatch.setattr(step_functions, "MAX_DEPTH", 2)
    shop.workflow("first").child(shop.trip)

    record = shop.run().record()

    assert "nested at most 2 deep" in record.errors[0]
    assert shop.calls == ["first"] * 3 + ["undo first"] * 3
