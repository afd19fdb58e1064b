"""The time limit of an attempt, its slot, and what becomes of an outcome that comes too late."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work import StoredValueMismatch
from seawall.work.execution.attempt import CURRENT
from seawall.work.execution.group import AttemptState
from seawall.work.workflow import journal, supervisor
from tests.support.calls import Script
from tests.work.workflow.manual_run import ManualRun
from tests.work.workflow.rounds import started
from tests.work.workflow.shop import attempts, kinds


def seconds_until(shop, time):
    return (time - shop.clock.now()) / SECOND


def coroutines(fn):
    async def call(ctx):
        return fn(ctx)

    return call


@pytest.mark.parametrize(
    ("deadline", "pivot", "limits"),
    [(None, False, (10.25, None)), (60, False, (10.25, 60)), (4, False, (4, 4)), (4, True, None)],
)
def test_an_attempt_must_start_before_it_is_overdue_and_end_by_the_deadline(
    stepped, deadline, pivot, limits
):
    stepped.workflow(deadline=deadline)
    stepped.step("pay", complete_by=10, pivot=pivot)

    [attempt] = started(stepped, "a")[0].attempts

    end = attempt.not_after and seconds_until(stepped, attempt.not_after)
    assert (seconds_until(stepped, attempt.start_by), end) == (limits or (10.25, None))


@pytest.mark.parametrize(("late", "entries"), [(0.5, []), (0.501, ["step_extended"])])
def test_the_time_limit_counts_from_the_call(stepped, late, entries):
    stepped.workflow(complete_by=10)
    stepped.step("flight", undo=False)
    worker, run = started(stepped, "a")
    stepped.clock.advance(late)
    worker.attempts[0].begin(stepped.clock)

    for seconds in (9.6, 0.399):
        worker.round(after=seconds)
    assert kinds(run)[2:] == entries
    worker.round(after=0.001)

    assert kinds(run)[2:][: len(entries) + 1] == [*entries, "step_timed_out"]


def test_an_attempt_that_waits_for_a_thread_does_not_time_out(stepped):
    stepped.workflow("flight", complete_by=0.3)
    worker, run = started(stepped, "a")

    worker.round(after=0.3)
    assert (worker.running, worker.scheduler.due_in()) == (["a flight"], SECOND // 8)
    worker.executor.groups.popitem()[0].not_started("it was stopped")
    worker.round()

    postponed = run.history()[-1]
    assert (postponed.kind, postponed.details["error"]) == ("step_postponed", "it was stopped")
    assert 0.01 <= postponed.details["until"] - postponed.time <= 0.011


def test_an_attempt_that_the_executor_finds_overdue_is_ended_at_once(stepped):
    stepped.workflow("flight")
    worker, run = started(stepped, "a")
    [attempt] = worker.attempts
    attempt.begin(stepped.clock)
    attempt.timed_out = True

    attempt.overdue()
    worker.round()

    assert kinds(run)[2] == "step_timed_out"


def test_a_result_that_comes_after_the_time_limit_is_a_late_one(stepped, caplog):
    stepped.workflow(complete_by=1)
    stepped.step("flight", undo=False)
    worker, run = started(stepped, "a")
    worker.attempts[0].begin(stepped.clock)
    stepped.clock.advance(1)

    worker.step()
    worker.join()

    assert (kinds(run)[2], run.history()[-1].details["result"]) == ("step_timed_out", "FLIGHT")
    assert "step 'flight' failed with TimeLimitExceeded at attempt 1, its last" in caplog.text


def test_a_cancellation_cuts_short_an_attempt_that_has_begun(stepped):
    stepped.workflow("flight", lease=2)
    worker, run = started(stepped, "a")
    worker.attempts[0].begin(stepped.clock)
    run.cancel()
    for seconds in (0.5, 0, 1.499):
        worker.round(after=seconds)
    assert kinds(run)[-1] == "run_compensating"

    worker.round(after=0.001)

    assert kinds(run)[4] == "step_timed_out"


@pytest.mark.parametrize(
    ("took", "error", "is_late"),
    [
        (0.25, asyncio.CancelledError(), False),
        (0.251, asyncio.CancelledError(), True),
        (0, ValueError(), True),
    ],
)
@pytest.mark.parametrize("noticed_after", [0, 0.1])
def test_a_coroutine_that_stops_within_250_ms_of_its_limit_leaves_no_entry(
    stepped, took, error, is_late, noticed_after
):
    stepped.wrap = coroutines
    stepped.workflow(complete_by=1)
    stepped.step("flight", undo=False)
    worker, run = started(stepped, "a")
    worker.attempts[0].begin(stepped.clock)
    worker.round(after=1 + noticed_after)
    stepped.clock.advance(max(took - noticed_after, 0))

    worker.finish(error=error)
    worker.join()

    assert ("step_late" in kinds(run)) is is_late


@pytest.mark.parametrize(
    ("is_ending", "error", "entry"),
    [
        (True, asyncio.CancelledError(), "step_interrupted"),
        (False, asyncio.CancelledError(), "step_failed"),
        (True, ValueError(), "step_failed"),
        (True, None, "step_succeeded"),
        (False, StoredValueMismatch("of another run's result"), "step_postponed"),
    ],
)
def test_which_errors_are_the_steps_own_fault(stepped, is_ending, error, entry):
    stepped.workflow("flight")
    worker, run = started(stepped, "a")
    worker.ending = is_ending

    worker.finish(error=error)
    worker.round()
    worker.join()

    assert (kinds(run)[2], "step_late" in kinds(run)) == (entry, False)


def test_a_plain_function_that_raises_a_cancellation_late_may_have_acted(stepped):
    stepped.workflow(complete_by=1)
    stepped.step("flight", undo=False)
    worker, run = started(stepped, "a")
    worker.attempts[0].begin(stepped.clock)
    worker.round(after=1)

    worker.finish(error=asyncio.CancelledError())
    worker.join()

    assert kinds(run)[-1] == "step_late"


def test_a_coroutine_that_somebody_else_cancels_has_failed(stepped):
    stepped.wrap = coroutines
    stepped.workflow("flight")
    worker, run = started(stepped, "a")

    worker.finish(error=asyncio.CancelledError())
    worker.round()

    assert kinds(run)[2] == "step_failed"


def test_a_worker_that_is_full_of_abandoned_attempts_starts_no_further_step(stepped):
    stepped.workflow("flight", "hotel", complete_by=1, max_abandoned_steps=1)
    worker, _, run = started(stepped, "a", "b")
    hung, slow = worker.attempts
    hung.begin(stepped.clock)
    worker.round(after=1)

    worker.finish(slow)
    worker.round()

    assert (worker.running, kinds(run)[-1]) == (["a flight"], "step_succeeded")


def test_a_retiring_worker_starts_no_further_step(stepped):
    stepped.workflow("flight", "hotel")
    worker, run = started(stepped, "a")
    worker.executor.max_attempts = 0

    worker.step()

    assert (worker.held, kinds(run)[-1]) == ([], "step_succeeded")


def test_parallel_steps_take_free_slots_and_give_them_back(stepped):
    stepped.workflow()
    for name in "xyz":
        stepped.step(name, group="g")
    worker, _ = started(stepped, "a", concurrency=2)
    assert (worker.running, worker.free()) == (["a x", "a y"], 0)
    assert worker.scheduler.due_in() == SECOND // 20

    worker.finish()
    worker.round()
    assert (worker.running, worker.free(), worker.wakes) == (["a y", "a z"], 0, 1)
    worker.finish()
    worker.round()

    assert (worker.free(), worker.wakes) == (1, 3)


def test_a_lost_run_gives_back_its_slots(stepped):
    stepped.workflow()
    for name in "xy":
        stepped.step(name, group="g")
    worker, _ = started(stepped, "a", concurrency=2)
    stepped.store.execute("UPDATE {jobs} SET fence = fence + 1")

    worker.scheduler.lost(worker.held[0])
    worker.round()

    assert (worker.running, worker.free()) == ([], 2)


@pytest.mark.parametrize(
    ("does", "details"),
    [
        ("booked", {"result": "booked"}),
        (ValueError("no"), {"error": "ValueError: no"}),
        ({1}, {"result": None}),
    ],
)
@pytest.mark.parametrize("is_taken_back", [False, True])
def test_an_outcome_that_its_worker_could_not_commit_is_kept(stepped, does, details, is_taken_back):
    stepped.workflow("flight")
    stepped.does["flight"] = does
    worker, run = started(stepped, "a")
    worker.finish(error=does if isinstance(does, Exception) else None)
    if is_taken_back:
        stepped.clock.advance(20)
        supervisor.sweep(stepped.store, None, "other")

    worker.join()

    assert kinds(run)[2] == ("step_lost" if is_taken_back else "step_interrupted")
    assert run.history()[-1].details.items() >= {"fence": 2, **details}.items()


def test_an_attempt_that_never_started_has_no_late_outcome(stepped):
    stepped.workflow("flight")
    worker, run = started(stepped, "a")
    worker.join()

    worker.attempts[0].not_started("it was stopped")
    worker.join()

    assert kinds(run)[-1] == "step_started"


@pytest.mark.parametrize(
    ("errors", "logged"),
    [
        (
            [seawall.StoreUnavailable("it is down")] * 2,
            ["waits to store its late result, because it is down", "stored its late result"],
        ),
        ([seawall.RunNotFound()], ["run 'a': a late result has no journal"]),
        ([KeyError()], ["step 'flight': its late result could not be stored"]),
    ],
)
def test_a_late_result_outlasts_an_outage_and_is_never_lost_silently(
    stepped, monkeypatch, caplog, errors, logged
):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")
    append, fault = journal.append_command, Script(*errors, None)
    monkeypatch.setattr(journal, "append_command", lambda *args: fault() or append(*args))
    worker.finish()

    worker.join()

    for message, part in zip(caplog.messages, logged, strict=False):
        assert part in message
    assert len(caplog.messages) >= len(logged)
    assert len(stepped.clock.sleeps) == (2 if len(errors) == 2 else 0)


def test_a_stopping_worker_waits_only_so_long_for_late_results_of_which_four_are_written_at_once(
    stepped, monkeypatch
):
    stepped.workflow("flight")
    worker, *_ = started(stepped, *"abcde")
    threads, four = set(), threading.Barrier(5, timeout=30)

    def slow(*arguments):
        if threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            four.wait()
        return append(*arguments)

    append = journal.append_command
    monkeypatch.setattr(journal, "append_command", slow)
    for attempt in worker.attempts:
        worker.finish(attempt)

    worker.scheduler.join(time.monotonic())
    four.wait()
    worker.join()

    assert len(threads) == 4
    for thread in threads:
        thread.join(2)
        assert not thread.is_alive()


def test_the_log_names_the_function_and_the_item_that_failed(stepped, caplog):
    caplog.set_level(logging.INFO, "seawall")
    stepped.workflow(retry=attempts(2))
    stepped.step("pay", each=lambda ctx: ["x"], undo=False)
    worker, _ = started(stepped, "a")
    worker.finish(error=KeyError())
    worker.round()
    worker.step()
    worker.start()

    worker.finish(error=ValueError())
    worker.round()

    assert caplog.messages == [
        "workflow 'trip', run 'a': list of 'pay' failed with KeyError at attempt 1",
        "workflow 'trip', run 'a': step 'pay', item 0 failed with ValueError at attempt 1",
    ]


def test_only_the_step_that_failed_is_logged(stepped, caplog):
    stepped.workflow()
    for name in ("flight", "hotel"):
        stepped.step(name, group="g", undo=False)
    worker, _ = started(stepped, "a")

    worker.finish(error=seawall.Later(1)), worker.finish(error=KeyError())
    worker.round()

    [failure] = [each for each in caplog.messages if "failed" in each]
    assert failure.endswith("step 'hotel' failed with KeyError at attempt 1, its last")


def leave_a_call(shop, attempt, call, error=None):
    """Runs the function of `attempt` as the executor does, with `call` among its threads' calls."""
    shop.does["flight"] = error or "booked"

    def run():
        CURRENT.set(AttemptState(attempt, None, None, thread_calls={call}))
        with suppress(ValueError):
            asyncio.run(attempt.run_async()) if attempt.is_async else attempt.run()

    Context().run(run)


@pytest.mark.parametrize("error", [None, ValueError()], ids=["returns", "raises"])
@pytest.mark.parametrize("is_abandoned", [False, True], ids=["in time", "abandoned"])
@pytest.mark.parametrize("is_done", [False, True], ids=["running", "done"])
def test_the_end_of_a_call_that_a_step_left_running_is_reported_once(
    storeless, mode, error, is_abandoned, is_done
):
    storeless.wrap = mode.function
    manual, call = ManualRun(storeless.workflow("flight")), Future()
    attempt, reports = manual.agents["step flight"], manual.leftovers
    attempt.abandoned_at = 1 if is_abandoned else None
    if is_done:
        call.set_result(None)

    leave_a_call(storeless, attempt, call, error)
    assert reports == []
    if not is_done:
        call.set_result(None)

    # The outcome of an abandoned attempt that raises is itself held back until the call ends.
    is_held_back = is_abandoned and error is not None
    assert attempt.may_overlap is (is_held_back and not is_done)
    assert reports == ([] if is_done or is_held_back else [attempt])


def test_a_call_that_a_step_with_no_undo_left_running_is_not_watched(storeless):
    storeless.workflow()
    storeless.step("flight", undo=False)
    manual, call = ManualRun(storeless.trip), Future()

    leave_a_call(storeless, manual.agents["step flight"], call)
    call.set_result(None)

    assert manual.leftovers == []
