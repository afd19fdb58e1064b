"""The values that a step's functions see and return: their types, their copies and their limits."""

import asyncio
import itertools
from datetime import date
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid5

import pytest
from pydantic import AfterValidator

import seawall
from seawall import InvalidPayload
from seawall.work.conversion import Converter
from seawall.work.workflow.context import Scope
from seawall.work.workflow.plan import result_of
from tests.support.calls import Script
from tests.work.workflow.manual_run import NONCE, ManualRun

DAY = "0001-01-01"
ITEM = {"id": "r", "step": "pay", "index": 0, "item": True, "past_pivot": False}


@pytest.fixture
def shop(storeless):
    return storeless


def day(ctx) -> date: ...


def fan_out(shop, value, **settings):
    """Returns a function that gives an attempt at an item, of a run whose input is `value`."""
    shop.trip.step(name="pay", each=len, **settings)(len)
    parent = ManualRun(shop.trip, value)
    scope = Scope(parent.plan, parent.state, "pay")
    return lambda item=1: ManualRun(shop.trip, item, scope, parent=ITEM).agents["step pay"]


@pytest.mark.parametrize(("size", "is_shared"), [(2**14, False), (2**14 + 1, True)])
def test_items_share_the_nested_parts_only_of_an_input_over_16_kib(shop, size, is_shared):
    shop.workflow()
    attempt = fan_out(shop, [["x" * (size - len('[[""]]'))]])

    one, other = attempt().context.input, attempt().context.input

    assert (one == other, one is other, one[0] is other[0]) == (True, False, is_shared)


def test_a_typed_input_is_checked_once_for_all_items_and_each_item_by_itself(shop):
    loads = []
    shop.workflow(input=Annotated[date, AfterValidator(loads.append)])
    attempt = fan_out(shop, DAY, item=Decimal)

    assert [attempt(item).enter() for item in ("1", "2", "many")] == [True, True, False]
    assert (len(loads), attempt("1.10").context.item) == (1, Decimal("1.10"))


def test_items_do_not_start_while_the_input_of_their_run_does_not_fit(shop):
    shop.workflow(input=date)
    attempt = fan_out(shop, "yesterday")

    assert [attempt().enter() for _ in range(2)] == [False, False]


@pytest.mark.parametrize("is_item", [False, True])
def test_plain_values_are_copied_only_if_the_step_reads_them(shop, is_item, monkeypatch):
    shop.workflow(*[] if is_item else ["pay"])
    agent = fan_out(shop, [1])() if is_item else ManualRun(shop.trip, [1]).agents["step pay"]
    monkeypatch.setattr(Converter, "load", load := Script(None))

    assert (agent.enter(), load.calls) == (True, 0)


@pytest.mark.parametrize("typed", ["input", "signal", "item", "result", "each", "child", "nothing"])
def test_any_declared_type_has_the_stored_values_checked_before_a_step(shop, typed):
    child = shop.workflow(name="shipping")
    child.step(day if typed == "child" else len)
    types = {"input": {"input": date}, "signal": {"signals": {"go": date}}}
    trip = shop.workflow(**types.get(typed, {}))
    trip.step(name="first", signal="go")(day if typed == "result" else len)
    trip.step(name="pay", each=len, item=date if typed == "item" else None)(
        day if typed == "each" else len
    )
    trip.child(child), trip.child(trip)

    assert trip.plan_version.plan.has_typed_values is (typed != "nothing")


def test_a_typed_signal_or_result_that_was_not_given_is_none(shop):
    trip = shop.workflow(signals={"ok": date})
    trip.step(day), trip.step(name="pay", approval="ok")(len)
    manual = ManualRun(trip)
    manual.write("approval granted", approval="ok")
    manual.write("step succeeded day", result=None), manual.decide()

    context = manual.agents["step pay"].context
    assert (context.signal, context.results) == (None, {"day": None})


@pytest.mark.parametrize(
    ("last", "result"), [("plain", date.min), ("conditional", DAY), ("replaceable", DAY)]
)
def test_a_childs_result_has_its_type_only_if_one_function_can_have_returned_it(shop, last, result):
    child = shop.workflow("first", name="shipping")
    step = child.step(when=len if last == "conditional" else None)(day)
    if last == "replaceable":
        step.alternative(len)
    shop.workflow().child(child, name="one"), shop.trip.child(child, name="many", each=len)
    plan = shop.trip.plan_version.plan

    assert (plan.load_result("one", DAY), plan.load_result("many", [DAY])) == (result, [result])
    # A person may give any result for a step that is stuck.
    assert plan.load_result("many", DAY) == result


def test_a_child_whose_result_is_a_list_is_not_taken_for_a_fan_out(shop):
    def days(ctx) -> list[date]: ...

    child = shop.workflow(name="shipping")
    child.step(days)
    shop.workflow().child(child)

    assert shop.trip.plan_version.plan.load_result("shipping", [DAY]) == [date.min]


def test_a_run_that_skips_all_its_steps_has_no_result(shop):
    shop.workflow()
    shop.step("visa", when=len)
    manual = ManualRun(shop.trip)
    manual.end("condition visa", [])

    assert (manual.state.status, result_of(manual.plan.outline, manual.state)) == (
        "completed",
        None,
    )


def inputs_of(shop, mode, value, depth=None, **functions):
    """Returns the inputs of a step's child runs, in a run whose own input is `value`."""
    child = shop.workflow("pack", name="shipping")
    shop.workflow().child(child, **{name: mode.function(fn) for name, fn in functions.items()})
    link = {"parent": {"workflow": "w", "id": "p", "item": False, "depth": depth}} if depth else {}
    found = ManualRun(shop.trip, value, **link).agents["items shipping"].call()
    return asyncio.run(found) if asyncio.iscoroutine(found) else found


def test_the_input_of_a_child_comes_from_the_item_or_from_a_function(shop, mode):
    def placed(ctx):
        return [ctx.index, ctx.item, ctx.input]

    assert inputs_of(shop, mode, 7, each=lambda ctx: ["a", "b"]) == ["a", "b"]
    assert inputs_of(shop, mode, 7, input=placed) == [[None, None, 7]]
    assert inputs_of(shop, mode, 7, each=lambda ctx: ["a"], input=placed) == [[0, "a", 7]]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"each": lambda ctx: 7}, "each must return a list, not a int"),
        ({"each": lambda ctx: [1, {2}]}, "^item 1 is of type set"),
        ({"input": lambda ctx: {2}}, "^the child's input is of type set"),
    ],
)
def test_an_input_that_cannot_be_stored_is_named(shop, mode, functions, message):
    with pytest.raises(InvalidPayload, match=message):
        inputs_of(shop, mode, 7, **functions)


def test_the_items_of_a_list_may_have_4_mib(shop, mode):
    quarter = "x" * (2**20 - 2)

    assert len(inputs_of(shop, mode, 7, each=lambda ctx: [quarter] * 4)) == 4
    with pytest.raises(InvalidPayload, match="over the limit of 4 MiB"):
        inputs_of(shop, mode, 7, each=lambda ctx: [quarter] * 4 + [1])


def test_an_endless_list_is_read_only_to_one_item_past_the_limit(shop, mode):
    numbers = itertools.count()

    with pytest.raises(InvalidPayload, match="more than 10,000 items"):
        inputs_of(shop, mode, 7, each=lambda ctx: numbers)
    assert next(numbers) == 10_001


def test_children_nest_10_deep_and_items_are_not_a_level(shop, mode):
    assert inputs_of(shop, mode, 7, depth=9, input=lambda ctx: 1) == [1]
    with pytest.raises(seawall.PermanentError, match="at most 10 deep"):
        inputs_of(shop, mode, 7, depth=10, input=lambda ctx: 1)

    shop.workflow().step(name="pay", each=lambda ctx: [1])(len)
    deepest = ManualRun(shop.trip, parent={"item": False, "depth": 10})
    assert deepest.agents["items pay"].call() == [1]


def test_only_the_result_of_a_step_is_converted(shop):
    def when(ctx) -> date: ...

    shop.workflow().step(name="pay", when=when)(len).undo(when)

    assert not shop.trip.plan_version.plan.has_typed_values


def test_a_step_can_be_the_function_of_another_and_keeps_its_types(shop):
    first = shop.workflow(name="other").step(day)
    shop.workflow().step(first)

    assert (repr(first), shop.trip.plan_version.plan.load_result("day", DAY)) == (
        "<Step 'day'>",
        date.min,
    )


def test_an_item_has_the_tick_of_its_parent(shop):
    shop.workflow().step(name="pay", each=len)(len)
    parent = ManualRun(shop.trip, scheduled_for=0, tz="Asia/Tokyo")
    scope = Scope(parent.plan, parent.state, "pay")

    context = ManualRun(shop.trip, 1, scope, parent=ITEM).agents["step pay"].context

    assert context.scheduled_for.isoformat() == "1970-01-01T09:00:00+09:00"


def test_an_item_with_no_undo_is_no_pivot(shop):
    shop.workflow().step(name="pay", each=len)(len)
    manual = ManualRun(shop.trip, parent=ITEM)

    manual.end("step pay", TimeoutError())

    assert manual.state.status == "compensated"


def test_an_async_step_stays_async_as_the_undo_of_another(shop):
    async def refund(ctx): ...

    step = shop.workflow(name="refunds").step(refund)

    assert shop.workflow().step(day).undo(step) is step
    assert shop.trip.plan_version.plan.actions["undo", "day"].is_async


def test_a_context_has_the_names_and_the_cause_of_its_undo(shop):
    manual = ManualRun(shop.workflow("flight"))
    manual.end("step flight", seawall.PermanentError("no"))

    context = manual.agents["undo flight"].context

    assert (context.workflow, context.step, context.cause) == ("trip", "flight", manual.state.cause)
    assert (context.key, context.step_key) == tuple(
        str(uuid5(UUID(NONCE), f"{subject}:0:flight")) for subject in ("undo", "step")
    )
