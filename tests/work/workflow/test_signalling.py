"""Sending signals: keys, ended runs, callers' transactions, types and limits."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import psycopg
import pytest

import seawall
from seawall import ConfigError, PermanentError, RunConflict, RunEnded
from seawall.work.storage import messages
from seawall.work.workflow import find_run
from tests.support.servers import until
from tests.support.stores import on
from tests.work.workflow.shop import Shop
from tests.work.workflow.test_managing import rows_left


@dataclass
class Payment:
    amount: Decimal


@pytest.fixture
def order(shop):
    order = shop.workflow()
    shop.step("confirm", signal="paid")
    shop.does["confirm"] = lambda ctx: ctx.signal
    return order


@pytest.fixture
def conn(sql_site, sql_store):
    is_sqlite = sql_site.kind == "sqlite"
    with closing(
        sqlite3.connect(sql_store.path) if is_sqlite else psycopg.connect(sql_site.url)
    ) as it:
        yield it


def received(run):
    return [entry.text for entry in run.history() if entry.kind == "signal_received"]


def test_a_repeated_key_is_harmless_and_a_new_one_after_the_end_is_journaled(shop, order):
    order.signal("o", "paid", 1, key="a")
    asyncio.run(order.signal_async("o", "paid", 2, key="a"))
    run = shop.run(id="o")
    run.signal("paid", 3, key="a")

    with pytest.raises(RunEnded, match="is completed") as ended:
        asyncio.run(run.signal_async("paid", 4, key="b", by="bank"))

    assert (run.result(), ended.value.status) == (1, "completed")
    assert received(run) == [
        "signal paid received: 1",
        "signal paid received too late from bank: 4",
    ]
    run.delete()
    assert rows_left(shop.store) == {}


@pytest.mark.parametrize("pivot", [False, True])
def test_a_stuck_run_takes_signals_unless_it_is_being_undone(shop, pivot):
    shop.workflow()
    shop.step("first", pivot=pivot)
    shop.step("second")
    shop.step("confirm", signal="paid")
    shop.does["second"] = shop.does["undo first"] = PermanentError()
    run = shop.run()
    assert run.status == "needs_attention"

    if pivot:
        run.signal("paid")
    else:
        with pytest.raises(RunEnded, match="is being undone"):
            run.signal("paid")
    shop.work()
    assert (run.status, len(received(run))) == ("needs_attention", 1)
    run.resolve()
    shop.work()
    assert run.status == ("completed" if pivot else "compensated")


def test_a_signal_in_an_open_transaction_counts_only_once_it_commits(shop, order, conn):
    run = shop.run(id="o")
    order.signal("o", "paid", "rolled back", key="a", conn=conn)
    conn.rollback()
    run.signal("paid", "committed", key="a", conn=conn)
    assert received(run) == []
    conn.commit()

    shop.work()

    assert run.result(0) == "committed"
    with pytest.raises(RunEnded):
        run.signal("paid", "late", conn=conn)
    conn.commit()
    shop.work()
    assert "too late" in received(run)[-1]


def test_a_run_is_started_and_signalled_in_one_transaction(shop, order, conn):
    run = order.start(conn=conn, tags={"a": "b"})
    run.signal("paid", 5, conn=conn)
    conn.commit()
    shop.work()

    assert run.result(0) == 5


def test_input_signals_and_results_have_their_declared_types(shop):
    types = {"paid": Payment, "boss": Decimal}
    order = seawall.Workflow("order", shop.store, input=Payment, signals=types)
    order.step(name="check", approval="boss")(lambda ctx: str(ctx.signal * 2))

    @order.step(signal="paid")
    def confirm(ctx) -> Payment:
        return Payment(ctx.input.amount + ctx.signal.amount + Decimal(ctx.results["check"]))

    run = order.start(Payment(Decimal("0.10")))
    with pytest.raises(seawall.InvalidPayload, match="the signal 'paid'"):
        run.signal("paid", {"sum": 1})
    run.approve("boss", Decimal(1))
    order.signal(run.id, "paid", Payment(Decimal("0.20")))
    seawall.Worker(order).run_until_idle(timeout=60)

    assert order.get(run.id).result(0) == Payment(Decimal("2.30"))
    assert find_run(shop.store, run.id).result(0) == {"amount": "2.30"}


def test_a_name_is_checked_against_the_code_and_the_runs_own_version(shop, order):
    old = order.start(id="old")
    new = shop.workflow(version=2)
    shop.step("confirm", signal="settled")
    shop.step("ship", approval="boss")

    new.signal("old", "paid")
    for send, message in (
        (lambda: new.signal("new", "paid"), "no signal 'paid'; it has settled"),
        (lambda: new.signal("new", "boss"), "is an approval"),
        (lambda: new.signal("old", "payed"), "no signal 'payed'; it has paid"),
        (lambda: find_run(shop.store, "old").signal("payed"), "no signal 'payed'; it has paid"),
        (lambda: old.signal("payed"), "no signal 'payed'; it has paid"),
        (lambda: old.signal("paid", key=""), "key"),
        (lambda: shop.workflow("a", signals={"payed": int}).start(), "no step waits for it"),
    ):
        with pytest.raises(ConfigError, match=message):
            send()
    assert rows_left(shop.store)["messages"] == 1


def test_a_signal_past_the_limit_is_rejected_and_a_repeat_is_not(shop, order):
    order.signal("o", "paid", key="first")
    copies = [(str(n),) for n in range(messages.MAX_SIGNALS - 2)]
    shop.store.execute(
        """INSERT INTO {messages} (job, kind, name, key, sent_at, data)
        SELECT job, kind, name, n, sent_at, data FROM {messages}, {each copies(n TEXT)} AS c""",
        {"copies": copies},
    )
    order.signal("o", "paid", key="last")

    with pytest.raises(RunConflict, match="at most 1,000 signals"):
        order.signal("o", "paid", key="one more")
    order.signal("o", "paid", key="first")


@on("postgres")
def test_an_open_transaction_with_a_signal_holds_up_no_worker(site):
    shop = Shop(site.connect())
    order = shop.workflow()
    shop.step("confirm", signal="paid")
    run = shop.run(id="o")
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'"

    with ThreadPoolExecutor(1) as pool, psycopg.connect(site.url) as conn:
        run.signal("paid", key="a", conn=conn)
        repeat = pool.submit(order.signal, "o", "paid", key="a")
        until(lambda: shop.store.read(waiting))
        run.cancel()
        shop.work()
        assert (run.status, repeat.done()) == ("compensated", False)

    repeat.result()
    shop.work()
    assert received(run) == ["signal paid received too late"]
