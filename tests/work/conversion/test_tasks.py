"""Typed arguments and results of tasks. All annotations in this file are postponed."""

from __future__ import annotations

import asyncio
import functools
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import NotRequired, TypedDict
from uuid import UUID

import pytest

import seawall
from seawall.work.conversion import Converter

ID = UUID(int=7)
DUE = datetime(2030, 1, 2, tzinfo=UTC)


@dataclass
class Receipt:
    order: UUID
    amount: Decimal
    due: datetime


@pytest.fixture
def queue(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield seawall.Queue("orders", store)


def drain(queue):
    seawall.Worker(queue).run_until_idle(timeout=60)


def test_arguments_and_results_keep_their_types(sql_store):
    queue = seawall.Queue("orders", sql_store)

    @queue.task
    def settle(order: UUID, amount: Decimal, *, due: datetime) -> Receipt:
        return Receipt(order, amount * 2, due)

    @queue.task
    @seawall.Retry("wrapped")
    async def settle_async(receipt: Receipt) -> list[Receipt]:
        return [receipt]

    expected = Receipt(ID, Decimal("2.20"), DUE)
    job = settle.enqueue(ID, Decimal("1.10"), due=DUE)
    [other] = settle_async.enqueue_many([expected])
    drain(queue)

    assert job.result(0) == queue.get(job.id).result(0) == settle.get(job.id).result(0) == expected
    assert asyncio.run(other.result_async(0)) == [expected]
    record, stored = (
        job.record(),
        {"order": str(ID), "amount": "2.20", "due": "2030-01-02T00:00:00Z"},
    )
    assert (list(record.args), record.result) == ([str(ID), "1.10"], stored)
    assert seawall.Queue("orders", sql_store).get(job.id).result(0) == stored


def test_every_kind_of_parameter_is_converted(queue):
    seen = []

    def call(bound, a: UUID, /, b, c: date = None, *rest: Decimal, **named: UUID):  # noqa: RUF013
        seen.append((a, b, c, rest, named))

    queue.task(name="call")(functools.partial(call, 0)).enqueue(ID, [1], None, Decimal(1), x=ID)
    drain(queue)

    assert seen == [(ID, [1], None, (Decimal(1),), {"x": ID})]


def test_classes_may_be_local_to_a_function_that_has_returned(queue):
    def declare():
        class Line(TypedDict):
            price: Decimal
            note: NotRequired[str]

        @dataclass
        class Item:
            line: Line

        @dataclass
        class Cart:
            items: list[Item]

        @queue.task
        def echo(cart: Cart) -> Cart:
            return cart

        return echo, Cart([Item({"price": Decimal(1)})])

    echo, cart = declare()
    job = echo.enqueue(cart)
    drain(queue)

    assert job.result(0) == cart


@pytest.mark.parametrize(
    ("args", "kwargs", "name"),
    [(["x"], {}, "order"), ([ID, 1, "x"], {}, r"amounts\[1\]"), ([ID], {"a": "x"}, r"days\['a'\]")],
)
def test_a_refusal_names_the_argument_and_stores_nothing(queue, args, kwargs, name):
    @queue.task
    def settle(order: UUID, *amounts: Decimal, **days: date): ...

    with pytest.raises(seawall.InvalidPayload, match=f"task 'settle': the argument {name} does"):
        settle.enqueue(*args, **kwargs)
    assert queue.stats().ready == 0


@pytest.mark.parametrize("result", ["text", None])
def test_a_result_that_does_not_fit_is_not_computed_again(queue, result):
    @queue.task
    def settle() -> Receipt:
        return result

    job = settle.enqueue()
    drain(queue)

    record = job.record()
    assert (record.state, record.attempts) == ("dead", 1)
    assert "the task ran, but its result does not fit" in record.error


def test_stored_values_that_no_longer_fit_are_kept(queue, caplog):
    @queue.task(name="settle")
    def old(order: str) -> str:
        return order

    changed = seawall.Queue("orders", queue.store)

    @changed.task(name="settle")
    def new(order: UUID) -> UUID:
        return order

    job = old.enqueue("secret-17")
    drain(changed)

    record = job.record()
    assert (record.attempts, list(record.args)) == (0, ["secret-17"])
    assert "the stored argument order does not fit its annotation" in record.error
    assert "secret-17" not in record.error + caplog.text

    with seawall.Worker(queue):
        assert job.result(60) == "secret-17"
    with pytest.raises(seawall.StoredValueMismatch, match=r"stored result of job .* valid UUID"):
        new.get(job.id).result(0)


@pytest.mark.parametrize("key", [ID, 17])
def test_a_key_may_be_a_uuid_or_an_int(queue, key):
    task = queue.task(name="call")(lambda: None)

    assert task.options(key=key).enqueue() == task.options(key=str(key)).enqueue()


@pytest.mark.parametrize("key", [True, 1.0, b"a", "", 10**300])
def test_other_keys_are_refused(queue, key):
    with pytest.raises(seawall.ConfigError, match="a UUID, an int, or printable text"):
        queue.task(name="call")(lambda: None).options(key=key)


def test_pydantic_is_loaded_only_for_an_annotation_that_needs_it(tmp_path):
    code = """if True:
        import sys, uuid, seawall
        queue = seawall.Queue("q", seawall.connect("jobs.db"))
        @queue.task
        def plain(a: "dict[str, list[int]] | None") -> int: return 1
        @queue.task
        def typed(a: uuid.UUID): ...
        job = plain.enqueue(None)
        seawall.Worker(queue).run_until_idle()
        assert job.result() == 1 and "pydantic" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_an_option_given_to_enqueue_is_explained(tmp_path):
    with seawall.connect(tmp_path / "jobs.db") as store:
        task = seawall.Queue("mail", store).task(name="send")(lambda to, key=None: None)

        with pytest.raises(seawall.InvalidPayload, match=r"write \.options\(conn=\.\.\.\)"):
            task.enqueue("ada", conn=object())
        with pytest.raises(seawall.InvalidPayload, match=r"argument: 'to'$"):
            task.enqueue(key="its own parameter")


def test_plain_arguments_are_stored_and_loaded_without_a_conversion(queue, monkeypatch):
    calls = []

    @queue.task
    def note(number: int, *, names: list[str]):
        calls.append((number, names))

    monkeypatch.delattr(Converter, "dump")
    monkeypatch.delattr(Converter, "load")
    note.enqueue(1, names=["a"])
    drain(queue)

    assert calls == [(1, ["a"])]


def test_a_wrong_call_is_refused_each_time_whatever_came_before(queue):
    task = queue.task(name="t")(lambda a, *, b: None)
    task.enqueue(1, b=2)

    for args, kwargs in [((1,), {"c": 2})] * 2 + [((1, 2), {"b": 2}), ((), {"b": 2})]:
        with pytest.raises(seawall.InvalidPayload, match="cannot take these arguments"):
            task.enqueue(*args, **kwargs)
