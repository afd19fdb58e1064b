"""Runs that go forward, and runs that are undone."""

import asyncio
import threading
import uuid
from contextlib import contextmanager

import pytest

import seawall
from seawall import events
from seawall.testing import ManualClock
from seawall.work import RunConflict, RunStatus, hooks
from tests.support.calls import Script, eventually, record, types_of
from tests.support.stores import on
from tests.work.workflow.shop import Shop, attempts, kinds

TRIP = ("flight", "hotel", "car")


def test_steps_run_in_order_and_see_the_results_so_far(shop, mode):
    shop.wrap = mode.function
    trip = shop.workflow(*TRIP)
    heard = record(trip)
    run = mode.method(trip, "start", {"to": "İzmir\0"}, id="order-17")
    assert run.status is RunStatus.PENDING

    shop.work()

    assert mode.method(run, "wait", 10) == "completed"
    assert shop.calls == list(TRIP)
    ctx = shop.context("car")
    assert (ctx.run_id, ctx.input, ctx.attempt) == ("order-17", {"to": "İzmir\0"}, 1)
    assert ctx.results == {"flight": "FLIGHT", "hotel": "HOTEL"}
    assert mode.method(run, "record").results["car"] == "CAR"
    assert kinds(run) == ["run_started", *["step_started", "step_succeeded"] * 3, "run_completed"]
    assert types_of(heard) == ["STEP_SUCCEEDED"] * 3 + ["RUN_COMPLETED"]


@on("pgbouncer")
def test_a_run_is_undone_behind_a_pooler(store):
    shop = Shop(store)
    shop.workflow(*TRIP)
    shop.does["car"] = ValueError()

    assert shop.run().status == "compensated"


def test_the_intent_is_stored_before_the_call(shop):
    trip = shop.workflow("flight", "hotel")
    shop.does["hotel"] = lambda ctx: kinds(trip.get(ctx.run_id))[-2:]

    assert shop.run().record().results["hotel"] == ["step_succeeded", "step_started"]


def test_every_started_step_is_undone_last_first(shop, mode):
    shop.wrap = mode.function
    heard = record(shop.workflow(*TRIP, "tour"), events.RunCompensating, events.RunCompensated)
    shop.does["car"] = ValueError("sold out")

    run = shop.run()

    assert run.status == "compensated"
    assert shop.calls == [*TRIP, "undo car", "undo hotel", "undo flight"]
    assert [shop.context(f"undo {name}").result for name in TRIP] == ["FLIGHT", "HOTEL", None]
    assert run.record().errors == [heard[0].cause] == ["step 'car' failed: ValueError: sold out"]
    assert len(heard) == 2


def test_keys_are_stable_and_fences_rise(shop):
    shop.workflow("flight", "hotel", retry=attempts(2))
    shop.does["hotel"] = ConnectionError()
    shop.run()
    shop.run()

    first, again, undo = shop.context("hotel"), shop.context("hotel", 1), shop.context("undo hotel")
    assert (first.attempt, again.attempt) == (1, 2)
    assert first.key == again.key == undo.step_key == str(uuid.UUID(first.key))
    others = [undo, shop.context("flight"), shop.context("hotel", 2)]
    assert len({first.key, *(ctx.key for ctx in others)}) == 4
    fences = [ctx.fence for ctx in shop.contexts[:5]]
    assert fences == sorted(set(fences))


def test_a_step_cannot_change_what_another_sees(shop):
    shop.workflow(*TRIP)
    shop.does["flight"] = lambda ctx: ctx.input.clear() or ["seat"]
    shop.does["hotel"] = lambda ctx: ctx.results["flight"].clear()

    shop.run({"to": "IST"})

    assert shop.context("car").input == {"to": "IST"}
    assert shop.context("car").results["flight"] == ["seat"]


def test_a_given_order_of_undoing_comes_first(shop):
    shop.workflow(*TRIP, undo_order=["flight"])
    shop.does["car"] = ValueError()

    shop.run()

    assert shop.calls[3:] == ["undo flight", "undo car", "undo hotel"]


@pytest.mark.parametrize(
    ("error", "calls"),
    [(ConnectionError(), 3), (SystemExit(), 3), (KeyError(), 1), (seawall.PermanentError(), 1)],
    ids=lambda value: type(value).__name__,
)
def test_the_retry_policy_decides(shop, error, calls):
    shop.workflow("flight", retry=attempts(3, ignore_exceptions=KeyError))
    shop.does["flight"] = error

    assert shop.run().status == "compensated"
    assert shop.calls.count("flight") == calls


def test_a_result_that_the_policy_rejects_is_retried(shop):
    shop.workflow("flight", retry=attempts(3, result_predicate=lambda result: result == "busy"))
    shop.does["flight"] = Script("busy", "booked")

    assert shop.run().record().results == {"flight": "booked"}


def test_the_policy_judges_the_results_of_its_step_alone(shop):
    consumed = []
    retry = attempts(
        2,
        result_predicate=lambda result: result["busy"],
        consume_result_before_retry_attempt=lambda *seen: consumed.append(seen),
    )
    shop.workflow()
    shop.step("flight", when=lambda ctx: True, retry=retry)
    shop.does["flight"] = Script({"busy": True}, {"busy": False})

    run = shop.run()

    assert run.status == "completed"
    assert "condition_failed" not in kinds(run)
    assert consumed == [(1, {"busy": True})]


def test_a_retry_on_a_manual_clock_waits_on_that_clock(shop):
    clock = ManualClock()
    shop.workflow("flight", retry=seawall.Retry("slow", wait_duration="1h", clock=clock))
    shop.does["flight"] = Script(OSError(), OSError(), "booked")

    assert shop.run().status == "completed"
    assert clock.sleeps == [3600, 3600]


def test_a_rejection_spends_no_attempt(shop):
    shop.workflow("flight")
    rejection = seawall.CallNotPermitted("open", retry_after=0.01)
    shop.does["flight"] = Script(rejection, rejection, "booked")

    assert shop.run().status == "completed"
    assert [ctx.attempt for ctx in shop.contexts] == [1, 1, 1]


def test_a_backoff_holds_no_worker(shop):
    trip = shop.workflow("flight", retry=seawall.Retry("slow", wait_duration="1h"))
    shop.does["flight"] = Script(ConnectionError(), "booked")
    first, second = trip.start(), trip.start()

    seawall.Worker(trip, concurrency=1).run_until_idle(timeout=60)

    assert (first.status, second.status) == ("running", "completed")


def test_a_condition_is_asked_once_and_journaled(shop):
    shop.workflow("flight", retry=attempts(2))
    shop.step("visa", when=shop.function("needs visa"))
    shop.step("hotel", when=lambda ctx: ctx.results["flight"])
    shop.does |= {"needs visa": False, "hotel": ValueError()}

    run = shop.run()

    assert shop.calls == ["flight", "needs visa", "hotel", "hotel", "undo hotel", "undo flight"]
    assert "visa is skipped" in run.record().timeline()


def test_a_group_runs_and_is_undone_in_parallel(shop):
    shop.workflow("flight")
    shop.step("hotel", group="stay")
    shop.step("car", group="stay")
    shop.step("pay", undo=False)
    both = threading.Barrier(2, timeout=30)
    shop.does = dict.fromkeys(["hotel", "car", "undo hotel", "undo car"], lambda ctx: both.wait())
    shop.does["pay"] = ValueError()

    assert shop.run().status == "compensated"
    assert (shop.calls[3], shop.calls[6]) == ("pay", "undo flight")


def test_undoing_waits_for_a_step_that_runs_beside_the_failed_one(shop):
    trip = shop.workflow()
    shop.step("hotel", group="stay")
    shop.step("car", group="stay")
    shop.does["car"] = ValueError()
    shop.does["hotel"] = lambda ctx: eventually(lambda: trip.get("r").status == "compensating")

    run = shop.run(id="r")

    assert shop.context("undo hotel").result is True
    assert "step_late" not in kinds(run)


def test_a_result_that_is_not_json_needs_attention_and_says_why(shop):
    shop.workflow("flight", "hotel", retry=attempts(3))
    shop.does["flight"] = {"seats": {1: "A"}}

    run = shop.run()

    assert (run.status, shop.calls) == ("needs_attention", ["flight"])
    assert "the step ran, but its result['seats'] has a key of type int" in run.record().errors[0]

    run.resolve(result={"seats": ["A"]})
    shop.work()
    assert (run.status, shop.calls) == ("completed", ["flight", "hotel"])
    assert shop.context("hotel").results["flight"] == {"seats": ["A"]}


def test_a_plain_undo_that_returns_a_coroutine_is_not_taken_for_done(shop):
    shop.workflow("flight")
    shop.does = {"flight": ValueError(), "undo flight": lambda ctx: asyncio.sleep(0)}

    assert "returned a coroutine" in shop.run().record().errors[1]


def test_a_step_knows_its_time(shop, mode):
    shop.wrap = mode.function
    shop.workflow("flight", complete_by="100s")
    shop.does["flight"] = lambda ctx: seawall.remaining()

    assert 40 < shop.run().record().results["flight"] <= 100


def test_a_coroutine_that_hangs_is_cancelled_and_undone_once(shop):
    trip, cancelled = shop.workflow("flight"), []

    @trip.step(complete_by="300ms")
    async def hotel(ctx):
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    hotel.undo(shop.function("undo hotel"))

    assert shop.run().status == "compensated"
    assert (cancelled, shop.calls) == ([True], ["flight", "undo hotel", "undo flight"])


def test_a_late_booking_is_undone_again_under_a_new_key(shop):
    trip = shop.workflow("flight")
    shop.step("hotel", complete_by="300ms")
    shop.does["hotel"] = shop.hang
    heard = record(trip, events.StepLate)
    run = trip.start()
    with shop.worker():
        assert run.wait(30) == "compensated"
        shop.gate.set()
        eventually(lambda: heard)

        assert run.wait(30) == "compensated"
    assert shop.calls[2:] == ["undo hotel", "undo flight", "undo hotel"]
    first, second = shop.context("undo hotel"), shop.context("undo hotel", 1)
    assert (first.result, second.result) == (None, "late")
    assert first.step_key == second.step_key
    assert first.key != second.key


def test_a_late_result_does_not_replace_that_of_the_retry(shop):
    trip = shop.workflow(retry=attempts(20))
    shop.step("hotel", complete_by="300ms")
    shop.does["hotel"] = lambda ctx: shop.hang(ctx) if ctx.attempt == 1 else "in time"
    run = trip.start()
    with shop.worker():
        run.wait(30)
        shop.gate.set()
        eventually(lambda: "step_late" in kinds(run))

    assert (run.status, run.record().results) == ("completed", {"hotel": "in time"})
    assert "undo hotel" not in shop.calls


def test_the_deadline_holds_without_a_supervisor(shop):
    trip = shop.workflow(*TRIP)
    shop.does["hotel"] = shop.hang
    with seawall.LeaderElection("seawall.supervisor", shop.store).lead(), shop.worker():
        run = trip.start(deadline="1s")

        assert run.wait(30) == "compensated"
    assert run.record().errors == ["the run passed its deadline of 1s"]
    assert "car" not in shop.calls


def test_a_worker_full_of_hung_steps_takes_no_more(shop, caplog):
    trip = shop.workflow(max_abandoned_steps=1)
    shop.step("hotel", complete_by="300ms", undo=False)
    shop.does["hotel"] = shop.hang
    with shop.worker():
        trip.start().wait(30)
        eventually(lambda: "takes no more" in caplog.text)
        shop.does.clear()
        second = trip.start()
        with pytest.raises(TimeoutError, match="still pending"):
            second.wait("200ms")
        shop.gate.set()

        assert second.wait(30) == "completed"


def test_cancelling_lets_the_running_step_end_first(shop, mode):
    trip = shop.workflow(*TRIP)
    shop.does["hotel"] = lambda ctx: mode.method(trip.get("r"), "cancel", by="ann", reason="ill")

    run = shop.run(id="r")
    run.cancel()

    assert shop.calls == ["flight", "hotel", "undo hotel", "undo flight"]
    [entry] = [entry for entry in run.history() if entry.kind == "run_cancelled"]
    assert (entry.by, entry.text) == ("ann", "cancelled by ann: ill")


def test_cancelling_gives_a_hung_step_one_lease(shop):
    run = shop.workflow("flight", lease="500ms").start()
    shop.does["flight"] = shop.hang
    with shop.worker():
        eventually(lambda: shop.calls)
        run.cancel()

        assert run.wait(30) == "compensated"


def test_a_cancelled_run_that_had_not_begun_runs_nothing(shop):
    run = shop.workflow(*TRIP).start()
    run.cancel()
    shop.work()

    assert (run.status, shop.calls) == ("compensated", [])


def test_a_completed_run_is_compensated_on_request(shop, mode):
    shop.workflow("flight", "hotel")
    run = shop.run()
    with pytest.raises(RunConflict, match="has completed; compensate it"):
        run.cancel()

    mode.method(run, "compensate", by="ann")
    assert run.status == "compensating"
    shop.work()

    assert (run.status, shop.calls[2:]) == ("compensated", ["undo hotel", "undo flight"])


def test_a_stopping_worker_finishes_its_step_and_hands_back_the_rest(shop):
    run = shop.workflow(*TRIP).start()
    worker = shop.worker(grace=30)
    shop.does["flight"] = lambda ctx: worker.stop() or shop.gate.wait(0.3)

    worker.run()
    assert shop.calls == ["flight"]
    shop.work()

    assert (run.status, shop.calls) == ("completed", list(TRIP))


def test_a_step_that_outlasts_the_grace_spends_no_attempt(shop):
    run = shop.workflow("flight").start()
    shop.does["flight"] = shop.hang
    with shop.worker():
        eventually(lambda: shop.calls)
    shop.does.clear()

    shop.work()

    assert run.status == "completed"
    assert [ctx.attempt for ctx in shop.contexts] == [1, 1]


def test_tracing_follows_a_run_into_its_steps_and_undos(shop):
    seen = []

    @contextmanager
    def around(execution):
        seen.append((execution.id, execution.queue, execution.task, dict(execution.metadata)))
        yield

    shop.workflow("flight")
    shop.does["flight"] = ValueError()
    uninstall = hooks.install(lambda queue, task: {"traceparent": "abc"}, around)
    try:
        shop.run(id="r")
    finally:
        uninstall()

    assert seen == [
        ("r", "workflow:trip", task, {"traceparent": "abc"}) for task in ("flight", "undo flight")
    ]
