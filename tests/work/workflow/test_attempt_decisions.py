"""The entries that start, end and retry one attempt. Their data is a stored format."""

from datetime import date
from types import SimpleNamespace
from uuid import UUID, uuid5

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work import RunConflict, StoredValueMismatch
from seawall.work.workflow import commands
from seawall.work.workflow.agent import Agent
from seawall.work.workflow.decider import Decision
from tests.work.workflow.manual_run import NONCE, ManualRun
from tests.work.workflow.shop import attempts

NO = seawall.PermanentError("no")
OPEN = seawall.CallNotPermitted("open", retry_after=0)
AFTER_A_LOST_REPLY = seawall.BulkheadFull("full")
AFTER_A_LOST_REPLY.__context__ = TimeoutError()


@pytest.fixture
def shop(storeless):
    return storeless


def attempts_until_it_gives_up(manual, attempt, error):
    count = 1
    while not any("gave_up" in each for each in manual.end(attempt, error)):
        count += 1
        assert count < 1000
        if not manual.state.running:
            manual.wake()
    return count


def test_the_deadline_limits_only_steps_before_the_pivot(shop):
    shop.workflow("reserve", complete_by=100, deadline=60)
    shop.step("pay", pivot=True, undo=False)
    shop.step("ship")
    manual, undone = ManualRun(shop.trip), ManualRun(shop.trip)

    manual.end("step reserve"), manual.end("step pay")
    undone.end("step reserve", NO)

    whole = {"attempt": 1, "due": 100 * SECOND}
    assert manual.data("step started reserve") == {**whole, "due": 60 * SECOND, "undoable": True}
    assert manual.data("step started pay") == {**whole, "pivot": True}
    assert manual.data("step started ship") == {**whole, "undoable": True}
    assert undone.data("undo started reserve") == whole


def test_an_attempt_ends_at_the_deadline_or_after_the_grace_period_whichever_is_first(shop):
    shop.workflow("flight", deadline=60, lease=10)
    early, late = ManualRun(shop.trip), ManualRun(shop.trip)
    late.clock.advance(55)

    for manual, end in ((early, 10), (late, 60)):
        manual.command(commands.cancel, None, even_if_completed=False)
        manual.decide()
        assert manual.decision.cutoff(manual.agents["step flight"].action) == end * SECOND


def test_an_outcome_after_the_attempts_own_time_limit_is_not_taken(shop):
    manual, taken = ManualRun(shop.workflow("flight", retry=attempts(2))), []
    for is_overdue, entry in ((True, "step timed_out flight"), (False, "step succeeded flight")):
        outcome = manual.outcome("step flight")._replace(overdue=is_overdue)
        entries = manual.decide(before=lambda it, outcome=outcome: taken.append(it.record(outcome)))
        assert entries[0] == entry

    assert taken == [False, True]


def test_news_of_an_earlier_attempt_does_not_change_the_time_limit_of_the_next(shop):
    manual = ManualRun(shop.workflow("flight", complete_by=10, retry=attempts(2)))
    first = manual.agents["step flight"]
    manual.decide(after=10)
    second = manual.agents["step flight"]

    def report(decision):
        decision.set_due(first.action, first.context.fence, 99 * SECOND)
        decision.await_start(first.action, first.context.fence)
        decision.await_start(second.action, second.context.fence)

    assert (manual.decide(before=report), manual.wakes_at) == ([], 20)


def test_an_attempt_that_is_found_overdue_late_is_not_extended_first(shop):
    manual = ManualRun(shop.workflow("flight", complete_by=10))
    agent = manual.agents["step flight"]

    entries = manual.decide(12, lambda it: it.set_due(agent.action, agent.context.fence, it.now))

    assert entries[0] == "step timed_out flight"


@pytest.mark.parametrize(
    ("error", "data"),
    [
        (seawall.Later(5), {"later": True, "doubt": True, "until": 5 * SECOND, "awaited": True}),
        (seawall.Later(6), {"later": True, "doubt": True, "until": 6 * SECOND, "awaited": False}),
        (AFTER_A_LOST_REPLY, {"error": "seawall.BulkheadFull: full", "doubt": True, "until": 7}),
        (OPEN, {"error": "seawall.CallNotPermitted: open", "until": 7}),
    ],
)
def test_a_postponed_attempt_says_when_the_next_starts(shop, error, data):
    manual, rejections = ManualRun(shop.workflow("poll")), SimpleNamespace(wait=lambda *_: 7)
    decision = Decision(manual.plan, manual.state, 0, "worker", manual.clock, rejections)

    decision.record(manual.outcome("step poll", error))
    decision.advance()

    assert [each.data for each in decision.entries] == [data]
    assert (decision.wake_at, decision.retries) == (data["until"], data.get("awaited", True))


def test_an_attempt_that_cannot_load_its_values_is_not_called_and_not_awaited(shop):
    manual, outcomes = ManualRun(shop.workflow("read", input=date), "yesterday"), []
    first, state = manual.agents["step read"], manual.state.running["step", "read"]
    agent = Agent(first.action, state, first.context, lambda _, outcome: outcomes.append(outcome))

    assert not agent.enter()
    agent.not_started("it was withdrawn")

    manual.decide(before=lambda decision: decision.record(*outcomes))
    assert "the stored input does not fit" in manual.data("step postponed read")["error"]
    assert not manual.decision.retries


def test_what_an_undo_returns_is_not_stored(shop):
    manual = ManualRun(shop.workflow("flight"))

    manual.end("step flight", NO), manual.end("undo flight", object())

    assert manual.data("undo succeeded flight") == {}


def test_a_step_that_a_stopping_worker_did_not_start_is_due_at_once_and_awaited(shop):
    manual = ManualRun(shop.workflow("flight", "hotel"))
    manual.clock.advance(1)

    manual.end("step flight", may_start=False)

    assert (manual.wakes_at, manual.decision.retries) == (1, True)


def test_the_wait_doubles_only_with_rejections_in_a_row(shop):
    manual, waits = ManualRun(shop.workflow("poll", retry=attempts(9))), []
    manual.clock.random = lambda: 0
    for error in (OPEN, OPEN, OPEN, seawall.Later(1), OPEN, OPEN, ValueError(), OPEN):
        manual.end("step poll", error)
        if error is OPEN:
            waits.append((manual.decision.wake_at - manual.clock.now()) // 10**6)
        if not manual.state.running:
            manual.wake()

    assert waits == [10, 20, 40, 10, 20, 10]


def test_a_stored_value_that_does_not_fit_needs_a_person_after_about_an_hour(shop):
    manual = ManualRun(shop.workflow("read", retry=attempts(9)))

    count = attempts_until_it_gives_up(manual, "step read", StoredValueMismatch("x"))

    assert (count, manual.state.status) == (26, "needs_attention")
    assert 3000 < manual.clock.elapsed < 4500
    assert manual.data("step failed read").items() > {"doubt": True, "ran": True}.items()


def test_transient_errors_spend_no_attempt_and_only_the_first_few_are_awaited(shop):
    manual, entries, awaited = ManualRun(shop.workflow("pay", retry=None)), [], []
    manual.clock.random = lambda: 0.5
    for error in [ConnectionError()] * 3 + [ValueError()] * 2:
        manual.end("step pay", error)
        data = dict(manual.data("step retrying pay"))
        entries.append(((data.pop("until") - manual.clock.now()) / SECOND, data))
        awaited.append(manual.decision.retries)
        manual.wake()

    transient = {"transient": True}
    assert entries[:3] == [(0.5, transient), (1, transient), (2, {**transient, "awaited": False})]
    assert (entries[3:], awaited) == ([(0.5, {})] * 2, [True, True, False, True, True])
    assert "step gave_up pay" in manual.end("step pay", ValueError())


@pytest.mark.parametrize(
    ("pivot", "retry", "low", "high"),
    [(False, None, 900, 1500), (True, None, 86_400, 130_000), (True, attempts(2), 0, 0)],
)
def test_how_long_an_outage_is_retried(shop, pivot, retry, low, high):
    shop.workflow(retry=retry)
    shop.step("pay", pivot=pivot)
    shop.step("ship")
    manual = ManualRun(shop.trip)
    manual.end("step pay")

    attempts_until_it_gives_up(manual, "step ship", ConnectionError())

    assert low <= manual.clock.elapsed <= high


def test_a_persons_retry_gives_a_whole_new_set_of_attempts(shop):
    shop.workflow(retry=None)
    shop.step("pay", pivot=True)
    shop.step("ship")
    manual = ManualRun(shop.trip)
    manual.end("step pay"), manual.end("step ship", ConnectionError()), manual.wake()
    assert attempts_until_it_gives_up(manual, "step ship", ValueError()) == 3

    manual.command(commands.retry, None)
    manual.decide()

    assert attempts_until_it_gives_up(manual, "step ship", ValueError()) == 3
    manual.command(commands.retry, None), manual.decide()
    manual.end("step ship", ConnectionError()), manual.wake()
    for last in ("step started ship", "step started ship", "run needs_attention"):
        manual.command(commands.revoke_claim, "w", True)
        assert manual.decide()[-1] == last


def test_a_retrys_own_function_sees_a_timeout_and_its_fault_ends_the_retries(shop, caplog):
    seen = []

    def interval(attempt, error):
        seen.append((attempt, type(error), str(error)))
        return {1: 4}[attempt]

    retry = seawall.Retry("own", max_attempts=9, interval_bi_function=interval)
    manual = ManualRun(shop.workflow("flight", complete_by=1, retry=retry))
    manual.wake()
    assert (seen, manual.wakes_at) == (
        [(1, seawall.TimeLimitExceeded, "it did not finish in time")],
        5,
    )
    manual.wake()

    assert "step gave_up flight" in manual.end("step flight", ValueError())
    assert "the retry of step 'flight' failed" in caplog.text


@pytest.mark.parametrize(("subject", "more"), [("step", {"ran": True}), ("undo", {})])
def test_a_fault_after_the_function_has_returned_leaves_doubt(shop, subject, more):
    retry = attempts(2, result_predicate=lambda result: 1 / 0)
    manual = ManualRun(shop.workflow("flight", retry=retry, undo_retry=retry))
    if subject == "undo":
        manual.end("step flight", NO)

    entries = manual.end(f"{subject} flight")

    data = manual.data(f"{subject} failed flight")
    assert {key: data[key] for key in data.keys() - {"error", "traceback"}} == {
        "doubt": True,
        **more,
    }
    assert entries[1] == ("step gave_up flight" if more else "undo retrying flight")


@pytest.mark.parametrize("expired", [False, True])
def test_the_supervisor_times_out_only_the_overdue_attempts_of_a_live_worker(shop, expired):
    shop.workflow()
    shop.step("short", group="g", complete_by=1)
    shop.step("long", group="g")
    manual = ManualRun(shop.trip)
    assert manual.state.due == SECOND
    manual.clock.advance(1)

    entries = manual.command(commands.revoke_claim, "w", expired)

    short = "step lost short" if expired else "step timed_out short"
    assert entries == [short, "step lost long", "run recovered"]
    assert manual.data("run recovered")["stand_in"] is False


def test_a_late_outcome_is_written_once_and_only_for_an_attempt_that_was_given_up_on(shop):
    manual = ManualRun(shop.workflow("flight", complete_by=1, retry=attempts(3)))
    timed_out = manual.outcome("step flight", "booked")
    manual.wake()
    failed = manual.outcome("step flight", ValueError())
    manual.end("step flight", ValueError())

    entries = [
        manual.command(commands.record_late_outcome, outcome, NONCE)
        for outcome in (failed, timed_out, timed_out)
    ]

    assert entries == [[], ["step late flight"], []]


def test_a_step_that_lands_during_its_undo_is_undone_again_after_it(shop):
    manual = ManualRun(shop.workflow("flight", complete_by=10))
    late = manual.outcome("step flight", "booked")
    manual.wake()
    first = manual.agents["undo flight"].context

    manual.command(commands.record_late_outcome, late, NONCE)

    assert manual.decide() == []
    assert manual.end("undo flight") == ["undo succeeded flight", "undo started flight"]
    second = manual.agents["undo flight"].context
    assert (first.result, second.result) == (None, "booked")
    assert second.key == str(uuid5(UUID(NONCE), "undo:1:flight"))
    assert manual.end("undo flight")[-1] == "run compensated"


def test_an_undo_gets_a_result_that_came_late_but_before_it_began(shop):
    manual = ManualRun(shop.workflow("flight", complete_by=10))
    late = manual.outcome("step flight", "booked")
    manual.decide(10, may_start=False)

    manual.command(commands.record_late_outcome, late, NONCE), manual.decide()

    assert manual.agents["undo flight"].context.result == "booked"


def test_an_undo_gets_the_result_of_the_attempt_that_it_is_for(shop):
    manual = ManualRun(shop.workflow("flight", "hotel", complete_by=10, retry=attempts(3)))
    late = manual.outcome("step flight", "first")
    manual.wake()
    later = manual.outcome("step flight", "second")
    manual.wake()
    manual.end("step flight", "third")
    manual.command(commands.record_late_outcome, late, NONCE)
    manual.end("step hotel", NO), manual.end("undo hotel")
    assert manual.agents["undo flight"].context.result == "third"
    manual.end("undo flight")

    manual.command(commands.record_late_outcome, later, NONCE)
    manual.decide()

    assert manual.agents["undo flight"].context.result == "second"


@pytest.mark.parametrize(("pivot", "status"), [(False, "compensated"), (True, "needs_attention")])
def test_a_late_result_with_nothing_to_undo_leaves_its_run_as_it_ended(shop, pivot, status):
    shop.workflow(complete_by=10)
    shop.step("mail", undo=False, pivot=pivot)
    manual = ManualRun(shop.trip)
    late = manual.outcome("step mail")
    manual.wake()

    manual.command(commands.record_late_outcome, late, NONCE)

    assert (manual.decide(), manual.state.status) == ([], status)


def test_an_undo_that_comes_back_late_is_not_repeated(shop):
    manual = ManualRun(shop.workflow("flight", complete_by=10, undo_retry=attempts(2)))
    manual.end("step flight", NO)
    late = manual.outcome("undo flight")
    manual.wake(), manual.end("undo flight")

    assert manual.command(commands.record_late_outcome, late, NONCE) == ["undo late flight"]
    assert manual.state.status == "compensated"


def test_a_call_that_an_earlier_run_of_the_id_left_running_undoes_nothing(shop):
    manual = ManualRun(shop.workflow("flight"))
    manual.end("step flight", NO), manual.end("undo flight")

    assert manual.command(commands.record_leftover_call, "flight", "cd" * 16) == []
    assert manual.command(commands.record_leftover_call, "flight", NONCE) == ["step late flight"]
    assert manual.data("step late flight") == {"leftover": True}


def at_the_pivot(shop):
    shop.workflow("reserve", complete_by=10, retry=attempts(3))
    shop.step("pay", pivot=True, undo=False)
    manual = ManualRun(shop.trip)
    manual.end("step reserve")
    return manual


@pytest.mark.parametrize(
    ("endings", "status"),
    [
        # The release that wrote a `failed` entry with no `doubt` could not tell.
        (["failed", "gave_up"], "compensating"),
        (["failed", "failed", "gave_up"], "compensating"),
        (["failed"] * 3, "compensating"),
        (["timed_out", "failed", "gave_up"], "needs_attention"),
        (["failed", "timed_out", "gave_up"], "needs_attention"),
        (["failed", "doubtful", "gave_up"], "needs_attention"),
        (["failed", "harmless", "gave_up"], "needs_attention"),
        (["failed", "later", "failed", "gave_up"], "needs_attention"),
        (["failed", "late", "failed", "gave_up"], "needs_attention"),
    ],
)
def test_a_pivot_that_an_earlier_release_attempted(shop, endings, status):
    manual = at_the_pivot(shop)
    written = {
        "doubtful": ("failed", {"doubt": True}),
        "harmless": ("failed", {"doubt": None}),
        "later": ("postponed", {"doubt": True, "later": True, "until": 0}),
        "late": ("late", {"result": 1}),
    }
    for number, ending in enumerate(endings, 1):
        event, data = written.get(ending, (ending, {}))
        if not manual.state.running and event not in ("gave_up", "late"):
            manual.write("step started pay", attempt=number, due=SECOND, pivot=True)
        manual.write(f"step {event} pay", error="x", **data)

    manual.decide()

    assert manual.state.status == status


@pytest.mark.parametrize(
    ("ending", "may_cancel"),
    [(ConnectionRefusedError(), True), (OPEN, True), (TimeoutError(), False), ({1}, False)],
    ids=["not sent", "rejected", "retried in doubt", "result lost"],
)
def test_a_run_can_be_cancelled_between_attempts_at_its_pivot_only_if_none_took_effect(
    shop, ending, may_cancel
):
    manual = at_the_pivot(shop)
    manual.end("step pay", ending, may_start=False)

    if may_cancel:
        assert manual.command(commands.cancel, None, even_if_completed=False) == ["run cancelled"]
        assert manual.state.cause == "cancelled"
    else:
        with pytest.raises(RunConflict, match="pivot"):
            manual.command(commands.cancel, None, even_if_completed=False)


@pytest.mark.parametrize(
    ("late", "meanwhile", "status"),
    [
        ("paid", "an alternative succeeds", "needs_attention"),
        (ValueError(), "an alternative succeeds", "completed"),
        ("paid", "a retry succeeds", "completed"),
        ("paid", "a person resolves it", "completed"),
    ],
)
def test_a_pivot_that_lands_after_its_run_has_completed(shop, late, meanwhile, status):
    shop.workflow(complete_by=10, retry=attempts(2))
    shop.step("invoice", instead_of=shop.step("pay", pivot=True, undo=False), undo=False)
    manual = ManualRun(shop.trip)
    outcome = manual.outcome("step pay", late)
    manual.wake()
    if meanwhile == "a retry succeeds":
        manual.end("step pay")
    elif meanwhile == "an alternative succeeds":
        manual.end("step pay", NO), manual.end("step invoice")
    else:
        manual.wake(), manual.command(commands.resolve, None, None), manual.decide()
    assert manual.state.status == "completed"

    manual.command(commands.record_late_outcome, outcome, NONCE)

    assert (manual.state.ended is None) is (status == "needs_attention")
    manual.decide()
    assert manual.state.status == status
