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
from tests.work.workflow.shop import attempts
from tests.work.workflow.story import NONCE, Story

NO = seawall.PermanentError("no")
OPEN = seawall.CallNotPermitted("open", retry_after=0)
AFTER_A_LOST_REPLY = seawall.BulkheadFull("full")
AFTER_A_LOST_REPLY.__context__ = TimeoutError()


@pytest.fixture
def shop(storeless):
    return storeless


def attempts_until_it_gives_up(story, attempt, error):
    count = 1
    while not any("gave_up" in each for each in story.end(attempt, error)):
        count += 1
        assert count < 1000
        if not story.state.running:
            story.wake()
    return count


def test_the_deadline_limits_only_steps_before_the_pivot(shop):
    shop.workflow("reserve", complete_by=100, deadline=60)
    shop.step("pay", pivot=True, undo=False)
    shop.step("ship")
    story, undone = Story(shop.trip), Story(shop.trip)

    story.end("step reserve"), story.end("step pay")
    undone.end("step reserve", NO)

    whole = {"attempt": 1, "due": 100 * SECOND}
    assert story.data("step started reserve") == {**whole, "due": 60 * SECOND, "undoable": True}
    assert story.data("step started pay") == {**whole, "pivot": True}
    assert story.data("step started ship") == {**whole, "undoable": True}
    assert undone.data("undo started reserve") == whole


def test_an_attempt_ends_at_the_deadline_or_after_the_grace_period_whichever_is_first(shop):
    shop.workflow("flight", deadline=60, lease=10)
    early, late = Story(shop.trip), Story(shop.trip)
    late.clock.advance(55)

    for story, end in ((early, 10), (late, 60)):
        story.command(commands.cancel, None, even_if_completed=False)
        story.decide()
        assert story.decision.cutoff(story.agents["step flight"].action) == end * SECOND


def test_an_outcome_after_the_attempts_own_time_limit_is_not_taken(shop):
    story, taken = Story(shop.workflow("flight", retry=attempts(2))), []
    for is_overdue, entry in ((True, "step timed_out flight"), (False, "step succeeded flight")):
        outcome = story.outcome("step flight")._replace(overdue=is_overdue)
        entries = story.decide(before=lambda it, outcome=outcome: taken.append(it.record(outcome)))
        assert entries[0] == entry

    assert taken == [False, True]


def test_news_of_an_earlier_attempt_does_not_change_the_time_limit_of_the_next(shop):
    story = Story(shop.workflow("flight", complete_by=10, retry=attempts(2)))
    first = story.agents["step flight"]
    story.decide(after=10)
    second = story.agents["step flight"]

    def report(decision):
        decision.set_due(first.action, first.context.fence, 99 * SECOND)
        decision.await_start(first.action, first.context.fence)
        decision.await_start(second.action, second.context.fence)

    assert (story.decide(before=report), story.wakes_at) == ([], 20)


def test_an_attempt_that_is_found_overdue_late_is_not_extended_first(shop):
    story = Story(shop.workflow("flight", complete_by=10))
    agent = story.agents["step flight"]

    entries = story.decide(12, lambda it: it.set_due(agent.action, agent.context.fence, it.now))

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
    story, rejections = Story(shop.workflow("poll")), SimpleNamespace(wait=lambda *_: 7)
    decision = Decision(story.plan, story.state, 0, "worker", story.clock, rejections)

    decision.record(story.outcome("step poll", error))
    decision.advance()

    assert [each.data for each in decision.entries] == [data]
    assert (decision.wake_at, decision.retries) == (data["until"], data.get("awaited", True))


def test_an_attempt_that_cannot_load_its_values_is_not_called_and_not_awaited(shop):
    story, outcomes = Story(shop.workflow("read", input=date), "yesterday"), []
    first, state = story.agents["step read"], story.state.running["step", "read"]
    agent = Agent(first.action, state, first.context, lambda _, outcome: outcomes.append(outcome))

    assert not agent.enter()
    agent.not_started("it was withdrawn")

    story.decide(before=lambda decision: decision.record(*outcomes))
    assert "the stored input does not fit" in story.data("step postponed read")["error"]
    assert not story.decision.retries


def test_what_an_undo_returns_is_not_stored(shop):
    story = Story(shop.workflow("flight"))

    story.end("step flight", NO), story.end("undo flight", object())

    assert story.data("undo succeeded flight") == {}


def test_a_step_that_a_stopping_worker_did_not_start_is_due_at_once_and_awaited(shop):
    story = Story(shop.workflow("flight", "hotel"))
    story.clock.advance(1)

    story.end("step flight", may_start=False)

    assert (story.wakes_at, story.decision.retries) == (1, True)


def test_the_wait_doubles_only_with_rejections_in_a_row(shop):
    story, waits = Story(shop.workflow("poll", retry=attempts(9))), []
    story.clock.random = lambda: 0
    for error in (OPEN, OPEN, OPEN, seawall.Later(1), OPEN, OPEN, ValueError(), OPEN):
        story.end("step poll", error)
        if error is OPEN:
            waits.append((story.decision.wake_at - story.clock.now()) // 10**6)
        if not story.state.running:
            story.wake()

    assert waits == [10, 20, 40, 10, 20, 10]


def test_a_stored_value_that_does_not_fit_needs_a_person_after_about_an_hour(shop):
    story = Story(shop.workflow("read", retry=attempts(9)))

    count = attempts_until_it_gives_up(story, "step read", StoredValueMismatch("x"))

    assert (count, story.state.status) == (26, "needs_attention")
    assert 3000 < story.clock.elapsed < 4500
    assert story.data("step failed read").items() > {"doubt": True, "ran": True}.items()


def test_transient_errors_spend_no_attempt_and_only_the_first_few_are_awaited(shop):
    story, entries, awaited = Story(shop.workflow("pay", retry=None)), [], []
    story.clock.random = lambda: 0.5
    for error in [ConnectionError()] * 3 + [ValueError()] * 2:
        story.end("step pay", error)
        data = dict(story.data("step retrying pay"))
        entries.append(((data.pop("until") - story.clock.now()) / SECOND, data))
        awaited.append(story.decision.retries)
        story.wake()

    transient = {"transient": True}
    assert entries[:3] == [(0.5, transient), (1, transient), (2, {**transient, "awaited": False})]
    assert (entries[3:], awaited) == ([(0.5, {})] * 2, [True, True, False, True, True])
    assert "step gave_up pay" in story.end("step pay", ValueError())


@pytest.mark.parametrize(
    ("pivot", "retry", "low", "high"),
    [(False, None, 900, 1500), (True, None, 86_400, 130_000), (True, attempts(2), 0, 0)],
)
def test_how_long_an_outage_is_retried(shop, pivot, retry, low, high):
    shop.workflow(retry=retry)
    shop.step("pay", pivot=pivot)
    shop.step("ship")
    story = Story(shop.trip)
    story.end("step pay")

    attempts_until_it_gives_up(story, "step ship", ConnectionError())

    assert low <= story.clock.elapsed <= high


def test_a_persons_retry_gives_a_whole_new_set_of_attempts(shop):
    shop.workflow(retry=None)
    shop.step("pay", pivot=True)
    shop.step("ship")
    story = Story(shop.trip)
    story.end("step pay"), story.end("step ship", ConnectionError()), story.wake()
    assert attempts_until_it_gives_up(story, "step ship", ValueError()) == 3

    story.command(commands.retry, None)
    story.decide()

    assert attempts_until_it_gives_up(story, "step ship", ValueError()) == 3
    story.command(commands.retry, None), story.decide()
    story.end("step ship", ConnectionError()), story.wake()
    for last in ("step started ship", "step started ship", "run needs_attention"):
        story.command(commands.revoke_claim, "w", True)
        assert story.decide()[-1] == last


def test_a_retrys_own_function_sees_a_timeout_and_its_fault_ends_the_retries(shop, caplog):
    seen = []

    def interval(attempt, error):
        seen.append((attempt, type(error), str(error)))
        return {1: 4}[attempt]

    retry = seawall.Retry("own", max_attempts=9, interval_bi_function=interval)
    story = Story(shop.workflow("flight", complete_by=1, retry=retry))
    story.wake()
    assert (seen, story.wakes_at) == (
        [(1, seawall.TimeLimitExceeded, "it did not finish in time")],
        5,
    )
    story.wake()

    assert "step gave_up flight" in story.end("step flight", ValueError())
    assert "the retry of step 'flight' failed" in caplog.text


@pytest.mark.parametrize(("subject", "more"), [("step", {"ran": True}), ("undo", {})])
def test_a_fault_after_the_function_has_returned_leaves_doubt(shop, subject, more):
    retry = attempts(2, result_predicate=lambda result: 1 / 0)
    story = Story(shop.workflow("flight", retry=retry, undo_retry=retry))
    if subject == "undo":
        story.end("step flight", NO)

    entries = story.end(f"{subject} flight")

    data = story.data(f"{subject} failed flight")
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
    story = Story(shop.trip)
    assert story.state.due == SECOND
    story.clock.advance(1)

    entries = story.command(commands.revoke_claim, "w", expired)

    short = "step lost short" if expired else "step timed_out short"
    assert entries == [short, "step lost long", "run recovered"]
    assert story.data("run recovered")["stand_in"] is False


def test_a_late_outcome_is_written_once_and_only_for_an_attempt_that_was_given_up_on(shop):
    story = Story(shop.workflow("flight", complete_by=1, retry=attempts(3)))
    timed_out = story.outcome("step flight", "booked")
    story.wake()
    failed = story.outcome("step flight", ValueError())
    story.end("step flight", ValueError())

    entries = [
        story.command(commands.record_late_outcome, outcome, NONCE)
        for outcome in (failed, timed_out, timed_out)
    ]

    assert entries == [[], ["step late flight"], []]


def test_a_step_that_lands_during_its_undo_is_undone_again_after_it(shop):
    story = Story(shop.workflow("flight", complete_by=10))
    late = story.outcome("step flight", "booked")
    story.wake()
    first = story.agents["undo flight"].context

    story.command(commands.record_late_outcome, late, NONCE)

    assert story.decide() == []
    assert story.end("undo flight") == ["undo succeeded flight", "undo started flight"]
    second = story.agents["undo flight"].context
    assert (first.result, second.result) == (None, "booked")
    assert second.key == str(uuid5(UUID(NONCE), "undo:1:flight"))
    assert story.end("undo flight")[-1] == "run compensated"


def test_an_undo_gets_a_result_that_came_late_but_before_it_began(shop):
    story = Story(shop.workflow("flight", complete_by=10))
    late = story.outcome("step flight", "booked")
    story.decide(10, may_start=False)

    story.command(commands.record_late_outcome, late, NONCE), story.decide()

    assert story.agents["undo flight"].context.result == "booked"


def test_an_undo_gets_the_result_of_the_attempt_that_it_is_for(shop):
    story = Story(shop.workflow("flight", "hotel", complete_by=10, retry=attempts(3)))
    late = story.outcome("step flight", "first")
    story.wake()
    later = story.outcome("step flight", "second")
    story.wake()
    story.end("step flight", "third")
    story.command(commands.record_late_outcome, late, NONCE)
    story.end("step hotel", NO), story.end("undo hotel")
    assert story.agents["undo flight"].context.result == "third"
    story.end("undo flight")

    story.command(commands.record_late_outcome, later, NONCE)
    story.decide()

    assert story.agents["undo flight"].context.result == "second"


@pytest.mark.parametrize(("pivot", "status"), [(False, "compensated"), (True, "needs_attention")])
def test_a_late_result_with_nothing_to_undo_leaves_its_run_as_it_ended(shop, pivot, status):
    shop.workflow(complete_by=10)
    shop.step("mail", undo=False, pivot=pivot)
    story = Story(shop.trip)
    late = story.outcome("step mail")
    story.wake()

    story.command(commands.record_late_outcome, late, NONCE)

    assert (story.decide(), story.state.status) == ([], status)


def test_an_undo_that_comes_back_late_is_not_repeated(shop):
    story = Story(shop.workflow("flight", complete_by=10, undo_retry=attempts(2)))
    story.end("step flight", NO)
    late = story.outcome("undo flight")
    story.wake(), story.end("undo flight")

    assert story.command(commands.record_late_outcome, late, NONCE) == ["undo late flight"]
    assert story.state.status == "compensated"


def test_a_call_that_an_earlier_run_of_the_id_left_running_undoes_nothing(shop):
    story = Story(shop.workflow("flight"))
    story.end("step flight", NO), story.end("undo flight")

    assert story.command(commands.record_leftover_call, "flight", "cd" * 16) == []
    assert story.command(commands.record_leftover_call, "flight", NONCE) == ["step late flight"]
    assert story.data("step late flight") == {"leftover": True}


def pivot_story(shop):
    shop.workflow("reserve", complete_by=10, retry=attempts(3))
    shop.step("pay", pivot=True, undo=False)
    story = Story(shop.trip)
    story.end("step reserve")
    return story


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
    story = pivot_story(shop)
    written = {
        "doubtful": ("failed", {"doubt": True}),
        "harmless": ("failed", {"doubt": None}),
        "later": ("postponed", {"doubt": True, "later": True, "until": 0}),
        "late": ("late", {"result": 1}),
    }
    for number, ending in enumerate(endings, 1):
        event, data = written.get(ending, (ending, {}))
        if not story.state.running and event not in ("gave_up", "late"):
            story.write("step started pay", attempt=number, due=SECOND, pivot=True)
        story.write(f"step {event} pay", error="x", **data)

    story.decide()

    assert story.state.status == status


@pytest.mark.parametrize(
    ("ending", "may_cancel"),
    [(ConnectionRefusedError(), True), (OPEN, True), (TimeoutError(), False), ({1}, False)],
    ids=["not sent", "rejected", "retried in doubt", "result lost"],
)
def test_a_run_can_be_cancelled_between_attempts_at_its_pivot_only_if_none_took_effect(
    shop, ending, may_cancel
):
    story = pivot_story(shop)
    story.end("step pay", ending, may_start=False)

    if may_cancel:
        assert story.command(commands.cancel, None, even_if_completed=False) == ["run cancelled"]
        assert story.state.cause == "cancelled"
    else:
        with pytest.raises(RunConflict, match="pivot"):
            story.command(commands.cancel, None, even_if_completed=False)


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
    story = Story(shop.trip)
    outcome = story.outcome("step pay", late)
    story.wake()
    if meanwhile == "a retry succeeds":
        story.end("step pay")
    elif meanwhile == "an alternative succeeds":
        story.end("step pay", NO), story.end("step invoice")
    else:
        story.wake(), story.command(commands.resolve, None, None), story.decide()
    assert story.state.status == "completed"

    story.command(commands.record_late_outcome, outcome, NONCE)

    assert (story.state.ended is None) is (status == "needs_attention")
    story.decide()
    assert story.state.status == status
