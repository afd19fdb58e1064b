"""Attempts that act after they were given up on, and pivots whose fate is unknown."""

import asyncio
import socket
import threading
import time

import httpx
import pytest
import requests

import seawall
from seawall.work.workflow import supervisor
from tests.support.claims import intercept
from tests.support.servers import until
from tests.work.workflow.shop import attempts, kinds


def take_back(store):
    """What the supervisor does to a worker that was paused for longer than its lease."""

    def lapsed_and_swept():
        store.execute("UPDATE {jobs} SET lease_until = 0")
        return supervisor.sweep(store, None, "another") or not store.read(
            "SELECT 1 FROM {jobs} WHERE state = 'running' AND fence = 1"
        )

    until(lapsed_and_swept)


def undos(shop):
    return shop.calls.count("undo hotel")


def test_a_coroutine_that_books_after_its_undo_and_is_then_cancelled_is_undone_again(shop):
    trip = shop.workflow()

    @trip.step(complete_by="500ms")
    async def hotel(ctx):
        shop.gate.wait(60)  # It holds up its loop, so nothing can cancel it yet.
        await asyncio.sleep(60)

    hotel.undo(shop.function("undo hotel"))
    run = trip.start()
    with shop.worker():
        assert run.wait(30) == "compensated"
        time.sleep(0.3)
        shop.gate.set()

        until(lambda: undos(shop) == 2, 10)
        assert run.wait(30) == "compensated"


def test_a_coroutine_that_outlived_its_claim_is_reported_when_it_is_cancelled(shop):
    trip, began = shop.workflow(), threading.Event()

    @trip.step
    async def hotel(ctx):
        began.set()
        await asyncio.sleep(60)

    run = trip.start()
    with shop.worker():
        assert began.wait(30)

        take_back(shop.store)

        until(lambda: "step_late" in kinds(run), 10)


def test_a_worker_that_was_paused_after_its_intent_does_not_make_the_call(shop, monkeypatch):
    run = shop.workflow("hotel", lease="500ms").start()

    def paused(send):
        monkeypatch.undo()
        results = send()
        take_back(shop.store)
        time.sleep(0.5)
        return results

    intercept(monkeypatch, shop.store, "UPDATE {runs} SET length", paused)

    shop.work()

    assert (run.status, shop.calls) == ("compensated", ["undo hotel"])


def test_a_late_result_is_not_written_into_another_run_of_the_same_id(shop):
    trip = shop.workflow("hotel", complete_by="500ms")
    shop.does["hotel"] = shop.hang
    with shop.worker():
        assert trip.start(id="r").wait(30) == "compensated"
        shop.store.batch(
            [(f"DELETE FROM {{{table}}}", {}) for table in ("jobs", "runs", "journal")]
        )
        second = threading.Event()
        shop.does["hotel"] = lambda ctx: second.wait(60)
        run = trip.start(id="r")
        assert run.wait(30) == "compensated"

        shop.gate.set()
        second.set()

        until(lambda: "step_late" in kinds(run))
    late = [entry.details["result"] for entry in run.history() if entry.kind == "step_late"]
    assert late == [True]


@pytest.fixture
def paid(shop):
    shop.workflow("reserve")
    shop.step("pay", pivot=True, undo=False, complete_by="500ms", retry=attempts(2))
    return shop


def test_a_pivot_that_lands_after_its_run_was_undone_goes_to_a_person(paid):
    def pay(ctx):
        if ctx.attempt == 2:
            raise seawall.PermanentError("declined")
        return paid.hang(ctx)

    paid.does["pay"] = pay
    run = paid.trip.start()
    with paid.worker():
        assert run.wait(30) == "compensated"

        paid.gate.set()

        until(lambda: run.status == "needs_attention", 10)
        assert "the pivot 'pay' did happen" in run.record().errors[-1]
        run.resolve(reason="refunded by hand")
        assert run.wait(30) == "compensated"
    assert paid.calls.count("undo reserve") == 1


def test_a_rejection_does_not_settle_a_pivot_that_is_known_to_have_happened(paid):
    def pay(ctx):
        if ctx.attempt == 1:
            return paid.hang(ctx)
        paid.gate.set()
        until(lambda: "step_late" in kinds(paid.trip.get("r")))
        raise seawall.PermanentError("a duplicate")

    paid.does["pay"] = pay
    run = paid.run(id="r")
    assert run.status == "needs_attention"
    assert "undo reserve" not in paid.calls

    run.resolve()
    paid.work()

    assert run.status == "completed"


@pytest.mark.parametrize("client", [httpx, requests], ids=["httpx", "requests"])
@pytest.mark.parametrize(
    ("server", "status"),
    [("silent", "needs_attention"), ("drops", "needs_attention"), ("down", "compensated")],
)
def test_a_pivot_whose_reply_was_lost_is_in_doubt(shop, client, server, status):
    shop.workflow("reserve")
    shop.step("pay", pivot=True, undo=False)

    def drop():
        with listener.accept()[0] as connection:
            connection.recv(4096)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if server != "down":
            listener.listen()
        if server == "drops":
            threading.Thread(target=drop, daemon=True).start()
        timeout = 0.1 if server == "silent" else 30
        shop.does["pay"] = lambda ctx: client.post(url, timeout=timeout)

        assert shop.run().status == status


def leaves_a_call(kind, book):
    """Returns a step that stops waiting for `book`, which runs on."""
    limited = seawall.TimeLimiter("hotel", timeout_duration="10ms")(book)

    def raises(ctx):
        limited()

    def catches(ctx):
        with pytest.raises(TimeoutError):
            limited()

    async def waits_for_a_thread(ctx):
        await asyncio.wait_for(asyncio.to_thread(book), 0.2)

    def hedges(ctx):
        calls = iter([book, lambda: None])
        seawall.Hedge("hotel", delay="10ms")(lambda: next(calls)())()

    return {each.__name__: each for each in (raises, catches, waits_for_a_thread, hedges)}[kind]


@pytest.mark.parametrize(
    ("kind", "each"),
    [(kind, None) for kind in ("raises", "catches", "waits_for_a_thread", "hedges")]
    + [("raises", lambda ctx: [1])],
)
def test_a_call_that_the_step_left_running_and_that_lands_after_the_undo_is_undone(
    shop, kind, each
):
    booked = []

    def book():
        shop.gate.wait(60)
        booked.append("room")

    hotel = shop.workflow().step(name="hotel", each=each)(leaves_a_call(kind, book))
    hotel.undo(shop.function("undo hotel"))
    shop.step("car")
    shop.does.update({"car": seawall.PermanentError(), "undo hotel": lambda ctx: booked.clear()})
    run = shop.trip.start()
    with shop.worker():
        assert run.wait(30) == "compensated"
        assert undos(shop) == 1
        shop.gate.set()

        until(lambda: undos(shop) == 2, 10)
        assert run.wait(30) == "compensated"

    assert not booked
    assert shop.context("undo hotel", 0).key != shop.context("undo hotel", 1).key


def test_a_call_that_the_step_left_running_changes_nothing_in_a_run_that_completed(shop):
    ended = threading.Event()
    step = leaves_a_call("catches", lambda: (shop.gate.wait(60), ended.set()))
    shop.workflow().step(step).undo(shop.function("undo hotel"))
    run = shop.trip.start()
    with shop.worker():
        assert run.wait(30) == "completed"
        shop.gate.set()
        assert ended.wait(30)

    assert kinds(run)[-1] == "run_completed"
