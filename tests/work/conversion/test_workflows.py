"""Typed inputs, results, signals and items of workflows."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest

import seawall

ID = UUID(int=7)


@dataclass
class Order:
    id: UUID
    tags: set[str]
    amounts: list[Decimal]


ORDER = Order(ID, set("abcdef"), [Decimal("1.10"), Decimal(2)])


@pytest.fixture
def store(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield store


def drain(*workflows):
    seawall.Worker(*workflows).run_until_idle(timeout=60)


def test_every_value_of_a_run_keeps_its_type(sql_store):
    shipping = seawall.Workflow("shipping", sql_store, input=UUID)
    flow = seawall.Workflow("order", sql_store, input=Order, signals={"paid": date})

    @shipping.step
    def ship(ctx) -> tuple[UUID, bool]:
        return ctx.input, type(ctx.input) is UUID

    @flow.step(signal="paid")
    def confirm(ctx) -> date:
        assert (ctx.input, type(ctx.signal)) == (ORDER, date)
        return ctx.signal

    def amounts(ctx) -> list[Decimal]:
        return ctx.input.amounts

    @flow.step(each=amounts)
    async def pay(ctx) -> Decimal:
        return ctx.item * 2

    flow.child(shipping, input=lambda ctx: ctx.input.id)

    @flow.step
    def summary(ctx) -> tuple[date, Decimal]:
        assert ctx.results["shipping"] == (ID, True)
        return ctx.results["confirm"], sum(ctx.results["pay"])

    run = flow.start(ORDER, id=ID)
    flow.signal(ID, "paid", date(2030, 1, 2), key=17)
    drain(flow, shipping)

    assert run.result(0) == flow.get(ID).result(0) == (date(2030, 1, 2), Decimal("6.20"))
    assert flow.start(ORDER, id=str(ID)).id == run.id
    assert run.record().results["pay"] == ["2.20", "4"]


def test_an_undo_gets_its_steps_typed_result(store):
    flow, undone = seawall.Workflow("order", store), []

    @flow.step
    def charge(ctx) -> Decimal:
        return Decimal("1.10")

    charge.undo(lambda ctx: undone.append(ctx.result))

    @flow.step
    def ship(ctx):
        raise seawall.PermanentError("no stock")

    flow.start()
    drain(flow)

    assert undone == [Decimal("1.10")]


def test_what_does_not_fit_is_refused(store):
    flow = seawall.Workflow("order", store, input=Order, signals={"paid": date})
    flow.step(name="confirm", signal="paid")(lambda ctx: None)

    with pytest.raises(seawall.InvalidPayload, match="the input does not fit"):
        flow.start({"id": "17"})
    with pytest.raises(seawall.InvalidPayload, match="signal 'paid' does not fit"):
        flow.signal(ID, "paid", "yesterday")
    assert flow.runs() == []


def test_a_run_whose_input_no_longer_fits_waits_and_is_not_undone(store, caplog):
    def declare(annotation):
        flow = seawall.Workflow("order", store, input=annotation)
        flow.step(name="read")(lambda ctx: calls.append(1) or str(ctx.input))
        return flow

    calls = []
    old, new = declare(str), declare(UUID)
    run = old.start("order-17")
    seawall.Worker(new).run_until_idle(timeout=10)

    assert (run.status, calls) == ("running", [])
    assert "the stored input does not fit its annotation" in str(run.history()[-1].details)
    assert "the stored input does not fit its annotation" in caplog.text
    with seawall.Worker(old):
        assert run.result(60) == "order-17"
