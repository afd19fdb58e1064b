"""What a run does next in particular situations: its waits, its children, its errors and undos."""

from decimal import Decimal

import pytest

import seawall
from seawall.core.durations import MAX_DURATION, SECOND
from seawall.work import RunConflict, StoredValueMismatch
from seawall.work.conversion import Converter
from seawall.work.workflow import commands, messages, outbox
from seawall.work.workflow.messages import Message
from seawall.work.workflow.records import record_of
from tests.work.workflow.shop import attempts
from tests.work.workflow.story import NONCE, Story

NO = seawall.PermanentError("no")
FAILED = "failed: seawall.PermanentError: no"
PARENT = {"workflow": "order", "id": "o", "step": "s", "number": 0, "index": 0, "depth": 1}
CHILD = {"parent": {**PARENT, "item": False}}


@pytest.fixture
def shop(storeless):
    return storeless


def cancel(story):
    story.command(commands.cancel, None, even_if_completed=True)
    return story.decide()


def answer(story, event, approval="ok", **keywords):
    return story.command(commands.answer, story.plan.outline, approval, event, None, **keywords)


def receive(story, *message):
    return story.decide(before=lambda decision: decision.receive(Message(*message)))


def tell(story, command, number=7, **data):
    return receive(story, "command", command, {"command": command, "number": number, **data})


def test_a_run_wakes_for_the_first_of_its_start_its_timers_and_its_deadline(shop):
    shop.workflow(deadline=50)
    for name, delay in (("b", 20), ("a", 10), ("c", 90)):
        shop.step(name, group="g", delay=delay)
    shop.step("d", group="g", signal="paid")
    story, times = Story(shop.trip, delay=5 * SECOND), []

    while story.state.cause is None:
        times.append((story.wakes_at, str(story.state.status)))
        story.wake()
        for attempt in list(story.state.running):
            story.end(" ".join(attempt))

    assert times == [(5, "pending"), (15, "waiting"), (25, "waiting"), (55, "waiting")]


@pytest.mark.parametrize(("at", "until"), [(-5, 0), (2**70, MAX_DURATION)])
def test_a_timer_ends_at_a_time_that_the_store_can_hold(shop, at, until):
    shop.workflow()
    shop.step("remind", delay=lambda ctx: 0)
    story = Story(shop.trip)
    story.write("delay succeeded remind", result={"at": at})

    story.decide()

    assert story.data("timer started remind") == {"until": until}


def test_a_run_is_running_and_not_waiting_while_any_of_its_work_goes_on(shop):
    shop.workflow(retry=seawall.Retry("slow", wait_duration=1))
    shop.step("pay", group="g", each=lambda ctx: [1])
    shop.step("confirm", group="g", signal="paid", delay=0)
    story = Story(shop.trip)
    statuses = [story.state.status]

    for act in (
        lambda: story.end("items pay", [1]),
        lambda: story.hear("pay", 0, "completed"),
        lambda: receive(story, "signal", "paid", None),
        lambda: story.end("step confirm", ValueError()),
    ):
        act()
        statuses.append(story.state.status)

    assert statuses == ["running", "running", "waiting", "running", "running"]


def test_the_deadline_does_not_undo_a_run_that_only_has_a_replaced_step_to_undo(shop):
    shop.workflow(deadline=10)
    shop.step("train", instead_of=shop.step("flight"))
    story = Story(shop.trip)
    story.end("step flight", NO), story.end("step train")

    assert (story.decide(after=10), story.wakes_at) == ([], 300)
    assert story.end("undo flight")[-1] == "run completed"


def test_no_step_starts_in_the_decision_that_finds_the_deadline_passed(shop):
    story = Story(shop.workflow("flight", "hotel", deadline=10))
    story.clock.advance(10)

    assert story.end("step flight")[1:] == ["run compensating", "undo started flight"]


def test_a_pivot_with_an_undo_is_undone_even_if_it_is_in_doubt(shop):
    shop.workflow(deadline=10)
    shop.step("pay", pivot=True)
    for wait, cause in (
        (0, "step 'pay' failed: TimeoutError"),
        (10, "the run passed its deadline"),
    ):
        story = Story(shop.trip)
        story.clock.advance(wait)

        assert story.end("step pay", TimeoutError())[-1] == "undo started pay"
        assert story.state.cause.startswith(cause)


def test_an_error_names_only_the_waits_that_failed(shop):
    shop.workflow()
    shop.step("pay", approval="ok", group="g")
    shop.step("ship", signal="packed", group="g")
    story = Story(shop.trip)
    answer(story, "granted"), story.decide()

    story.end("step pay", NO)

    assert (story.state.trouble, story.state.awaiting) == ([f"step 'pay' {FAILED}"], [])
    assert story.record().actions == []


def test_the_deadline_does_not_undo_a_pivot_that_is_in_doubt(shop):
    shop.workflow(deadline=10)
    shop.step("pay", pivot=True, undo=False)
    story = Story(shop.trip)
    story.clock.advance(10)

    assert story.end("step pay", TimeoutError())[-1] == "run needs_attention"
    assert story.wakes_at is None


def test_a_signal_goes_only_to_a_step_that_waits_for_its_name(shop):
    shop.workflow()
    for name in ("paid", "packed"):
        shop.step(name, signal=name, group="g", timeout=10)
    story = Story(shop.trip)

    entries = receive(story, "signal", "packed", 7, "ann", "k")

    assert entries == ["signal received", "step started packed"]
    assert [each.by for each in story.decision.entries] == ["ann", "worker"]
    assert story.data("signal received") == {"signal": "packed", "data": 7, "key": "k"}
    asked = {"signal": "paid", "until": 10 * SECOND, "answered": False}
    assert story.data("signal requested paid") == asked


@pytest.mark.parametrize("event", ["granted", "refused"])
@pytest.mark.parametrize("early", [False, True])
def test_an_answer_for_a_step_that_was_skipped_is_a_conflict(shop, event, early):
    shop.workflow()
    shop.step("review", approval="ok", when=lambda ctx: False)
    shop.step("pay")
    story = Story(shop.trip)
    if early:
        assert answer(story, event) == [f"approval {event}"]
    story.end("condition review", False)

    with pytest.raises(RunConflict, match="no step that is left needs the approval 'ok'"):
        answer(story, event)
    story.end("step pay")
    assert story.data("run completed") == (
        {"unused": ["ok"]} if early and event == "refused" else {}
    )


def test_an_answer_for_an_alternative_is_a_conflict_once_its_step_is_done(shop):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight"), approval="ok")
    shop.step("hotel", approval="other")
    story = Story(shop.trip)
    story.end("step flight")

    with pytest.raises(RunConflict, match="no step that is left"):
        answer(story, "refused")


def test_an_item_of_a_fan_out_takes_no_answer(shop):
    shop.workflow()
    shop.step("s", each=lambda ctx: [1], approval="ok")
    story = Story(shop.trip, parent={**PARENT, "item": True, "past_pivot": False})

    with pytest.raises(RunConflict, match="no step that is left"):
        story.command(commands.answer, shop.trip.plan_version.plan.outline, "ok", "refused", None)


def test_a_repeated_answer_may_have_equal_data_in_another_form(shop):
    shop.workflow()
    shop.step("pay", approval="ok")
    story, converter = Story(shop.trip), Converter(dict[str, Decimal])
    answer(story, "granted", data={"total": "20"})

    assert answer(story, "granted", data={"total": "20.00"}, converter=converter) == []
    with pytest.raises(RunConflict, match=r"with other data at \['total'\]"):
        answer(story, "granted", data={"total": "21"}, converter=converter)


def test_a_wait_does_not_time_out_while_the_run_has_unread_messages(shop):
    shop.workflow()
    shop.step("confirm", signal="paid", timeout=10)
    story = Story(shop.trip)

    assert story.decide(10, lambda decision: setattr(decision, "has_unread", True)) == []
    story.decide()
    assert story.state.cause == "signal 'paid' did not come in time"

    receive(story, "signal", "paid", 1)
    assert story.data("signal received")["late"] is True


def test_a_late_signal_is_not_reported_as_unused_again_at_the_end(shop):
    shop.workflow("first")
    shop.step("confirm", signal="paid")
    story = Story(shop.trip)
    receive(story, "signal", "paid", 1), cancel(story), receive(story, "signal", "paid", 2)

    story.end("step first"), story.end("undo first")

    assert story.data("run compensated") == {"unused": ["paid"]}


def test_what_a_run_that_is_being_undone_refuses(shop):
    shop.workflow("first")
    shop.step("pay", approval="ok")
    story = Story(shop.trip)
    cancel(story)

    with pytest.raises(RunConflict, match="it is compensating, so the approval 'ok' is too late"):
        answer(story, "granted")
    with pytest.raises(RunConflict, match="it is compensating, and does not need attention"):
        story.command(commands.resolve, None, None)


def test_an_alternative_may_still_ask_for_its_approval_after_a_condition_has_held(shop):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight", when=len), approval="ok")
    story = Story(shop.trip)
    story.end("condition flight", True)

    assert answer(story, "granted") == ["approval granted"]


def test_a_child_that_has_not_completed_can_be_cancelled_by_itself(shop):
    assert cancel(Story(shop.workflow("pack"), **CHILD)) == ["run compensating", "run reported"]


def test_an_unused_approval_is_not_reported_as_an_unused_signal(shop):
    shop.workflow("first")
    shop.step("pay", approval="ok")
    story = Story(shop.trip)
    answer(story, "granted"), story.end("step first", NO), story.end("undo first")

    assert story.data("run compensated") == {}


@pytest.mark.parametrize(("by", "cause"), [("ann", "was refused by ann"), (None, "was refused")])
def test_a_refusal_names_who_gave_it(shop, by, cause):
    shop.workflow()
    shop.step("pay", approval="ok")
    story = Story(shop.trip)

    answer(story, "refused", by=by), story.decide()

    assert story.data("approval refused pay") == {"approval": "ok", "reason": None}
    assert story.state.cause == f"approval 'ok' {cause}"


def test_an_answer_is_too_late_from_the_moment_of_the_timeout(shop):
    shop.workflow()
    shop.step("pay", approval="ok", timeout=10)
    story = Story(shop.trip)
    story.clock.advance(10)

    with pytest.raises(RunConflict, match="the approval 'ok' has already expired"):
        answer(story, "granted")
    assert [each.action for each in story.record().actions] == ["cancel"]


def test_an_answer_is_compared_with_the_latest_one_of_its_approval(shop):
    shop.workflow()
    shop.step("second", instead_of=shop.step("first", approval="ok"), approval="ok")
    shop.step("third", approval="other")
    shop.step("fourth", approval="other")
    story = Story(shop.trip)
    answer(story, "refused"), story.decide(), answer(story, "granted")

    assert answer(story, "granted") == []
    assert [answer(story, "granted", "other") for _ in range(2)] == [["approval granted"], []]


def test_a_workflow_with_no_approvals_says_so(shop):
    with pytest.raises(RunConflict, match="it has none"):
        answer(Story(shop.workflow("flight")), "granted")


@pytest.mark.parametrize(
    ("repair", "entry"), [("retry", "signal requested ship"), ("resolve", "run completed")]
)
def test_a_person_repairs_a_wait_that_timed_out_after_the_pivot(shop, repair, entry):
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.step("ship", signal="packed", timeout=1)
    story = Story(shop.trip)
    story.end("step pay"), story.wake()

    story.write("run retried") if repair == "retry" else story.write("run resolved", result=7)

    assert story.decide() == [entry]
    assert story.record().results == {"pay": None} | ({"ship": 7} if repair == "resolve" else {})


@pytest.mark.parametrize("pivot", [False, True])
def test_a_step_that_a_person_resolves_keeps_the_options_that_it_tried(shop, pivot):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight", pivot=pivot))
    shop.step("hotel")
    story = Story(shop.trip)
    story.end("step flight", NO), story.end("step train", {1})
    [error] = story.state.errors
    assert error.startswith("step 'train' failed")

    story.command(commands.resolve, None, "by hand"), story.decide()

    results = story.agents["step hotel"].context.results
    assert results == dict.fromkeys(["flight", "train"] if pivot else ["flight"], "by hand")
    assert story.state.past_pivot is pivot
    assert story.end("step hotel") == ["step succeeded hotel", "run completed"]


def test_a_condition_that_cannot_load_its_values_needs_a_person_and_one_that_fails_does_not(shop):
    shop.workflow()
    shop.step("visa", when=lambda ctx: True)
    failing, stuck = Story(shop.trip), Story(shop.trip)

    failing.end("condition visa", NO)
    while not stuck.state.ended:
        stuck.end(
            "condition visa", StoredValueMismatch("x")
        ) if stuck.state.running else stuck.wake()

    assert failing.state.cause == f"the condition of step 'visa' {FAILED}"
    assert (stuck.state.status, stuck.state.cause) == ("needs_attention", None)


def test_a_failure_after_the_pivot_waits_for_the_running_steps_of_its_group(shop):
    shop.workflow()
    shop.step("pay", pivot=True)
    for name in ("ship", "mail"):
        shop.step(name, group="g")
    story = Story(shop.trip)
    story.end("step pay")

    assert story.end("step ship", NO)[-1] == "step gave_up ship"
    story.end("step mail")
    assert story.state.errors == [f"step 'ship' {FAILED}"]


def test_two_groups_run_one_after_the_other(shop):
    shop.workflow(undo_order=["x"])
    for name, group in zip("xyz", "aab", strict=True):
        shop.step(name, group=group)
    story = Story(shop.trip)
    assert story.first == ["step started x", "step started y"]
    story.end("step x"), story.end("step y")

    assert story.end("step z", NO)[-1] == "undo started x"
    assert story.end("undo x")[1:] == ["undo started z"]


def test_a_run_sleeps_only_until_its_start_delay_has_ended(shop):
    delayed = Story(shop.workflow("flight"), delay=5 * SECOND)
    assert delayed.record().sleeps_until == 5
    pending = record_of("trip", "r", 1, delayed.plan.outline, Story(shop.trip).entries[:1])
    assert (pending.status, pending.sleeps_until) == ("pending", None)

    delayed.wake()

    assert delayed.record().sleeps_until is None


def test_the_options_of_a_step_are_undone_one_at_a_time_and_last_first(shop):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight"))
    story = Story(shop.trip)
    story.end("step flight", NO)

    assert story.end("step train", NO)[-2:] == ["run compensating", "undo started train"]
    assert story.end("undo train")[1:] == ["undo started flight"]


@pytest.mark.parametrize("other", [{"undoable": True}, {}], ids=["had one", "began one"])
def test_a_pivot_that_another_worker_could_undo_is_not_called_late(shop, other):
    shop.workflow()
    shop.step("pay", pivot=True, undo=False)
    story = Story(shop.trip)
    story.write("step started pay", attempt=1, due=SECOND, pivot=True, **other)
    story.write("step failed pay", error="x", doubt=False), story.write("run cancelled")
    if other:
        story.write("step late pay", result=1)
    else:
        (
            story.write("undo started pay", attempt=1, due=SECOND),
            story.write("undo lost pay", error=""),
        )

    story.decide()

    assert story.state.errors == ["cancelled", "worker has no undo for 'pay'"]


@pytest.fixture
def payout(shop):
    """A run that has started two of its three items."""
    shop.workflow("first")
    shop.step("pay", each=lambda ctx: [], max_running=2)
    shop.step("last")
    story = Story(shop.trip)
    story.end("step first"), story.end("items pay", list("abc"))
    return story


def test_items_start_and_are_undone_only_as_others_make_room(payout):
    assert payout.decide() == []
    assert payout.hear("pay", 1, "completed") == ["children started pay"]
    payout.hear("pay", 2, "completed"), payout.hear("pay", 0, "completed")
    assert payout.decide() == []

    payout.end("step last", NO), payout.end("undo last")

    assert payout.data("children told pay") == {"command": "undo", "numbers": [0, 2]}
    assert payout.decide() == []
    assert payout.hear("pay", 0, "compensated") == ["children told pay"]


def test_a_cancelled_parent_tells_each_child_once_and_does_not_finish_their_step(payout):
    payout.hear("pay", 0, "completed")
    assert cancel(payout) == ["run compensating", "children told pay"]
    assert payout.hear("pay", 1, "completed") == []

    assert payout.hear("pay", 2, "completed") == ["children told pay"]


def test_the_others_are_cancelled_as_soon_as_one_item_is_being_undone(payout):
    assert payout.hear("pay", 0, "compensating") == ["run compensating", "children told pay"]
    assert payout.hear("pay", 1, "compensated") == []

    assert payout.hear("pay", 0, "stuck_compensating", errors=["x"]) == ["undo started first"]
    payout.end("undo first")
    assert payout.state.errors[1:] == ["step 'pay': item 0 needs attention: x"]


@pytest.mark.parametrize("pivot", [False, True])
def test_a_run_asks_for_a_person_only_when_the_children_of_all_its_steps_are_at_rest(shop, pivot):
    shop.workflow()
    shop.step("first", pivot=pivot)
    for name in ("pay", "mail"):
        shop.step(name, each=len, group="g")
    story = Story(shop.trip)
    story.end("step first"), story.end("items pay", [1]), story.end("items mail", [1])
    if not pivot:
        cancel(story), story.hear("mail", 0, "compensating")

    assert story.hear("pay", 0, "needs_attention") == []
    assert (
        story.hear("mail", 0, "completed" if pivot else "compensated")[-1] == "run needs_attention"
    )


def test_a_stuck_item_may_be_past_a_pivot_so_nothing_is_undone_around_it(payout):
    cancel(payout)

    assert payout.hear("pay", 0, "needs_attention", errors=["x"]) == []
    assert payout.hear("pay", 1, "compensating") == []
    assert payout.hear("pay", 1, "compensated") == ["run needs_attention"]
    assert payout.state.errors == ["cancelled", "step 'pay': item 0 needs attention: x"]
    assert payout.record().actions[0].undos == ["pay"]


def test_a_parent_that_has_ended_goes_on_when_a_child_is_undone_again(payout):
    cancel(payout)
    payout.hear("pay", 0, "compensated"), payout.hear("pay", 1, "compensated")
    payout.end("undo first")

    assert (payout.hear("pay", 0, "compensating"), payout.state.status) == ([], "compensating")
    assert payout.hear("pay", 0, "compensated") == ["run compensated"]


def test_a_report_from_before_the_latest_command_is_dropped(payout):
    cancel(payout)
    report = {"number": 0, "status": "completed"}

    assert receive(payout, "report", "pay", {**report, "seen": len(payout.entries) - 1}) == []
    assert receive(payout, "report", "pay", {**report, "seen": len(payout.entries)})


def test_a_retry_past_the_pivot_starts_failed_children_again_in_their_order(shop):
    child = shop.workflow("pack", name="shipping")
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.trip.child(child, each=len, max_running=1)
    story = Story(shop.trip)
    story.end("step pay"), story.end("items shipping", ["a", "b"])
    assert story.hear("shipping", 0, "compensated") == ["children started shipping"]
    story.hear("shipping", 1, "compensated")

    story.command(commands.retry, None), story.decide()
    story.hear("shipping", 2, "completed", result="A")
    story.hear("shipping", 3, "completed", result="B")

    assert story.record().results["shipping"] == ["A", "B"]


def test_a_child_that_a_person_has_replaced_counts_only_while_it_is_busy_again(shop):
    child = shop.workflow("pack", name="shipping")
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.trip.child(child)
    story = Story(shop.trip)
    story.end("step pay"), story.end("items shipping", [None])
    story.hear("shipping", 0, "compensated")
    story.command(commands.resolve, None, "by hand"), story.decide()

    assert story.hear("shipping", 0, "compensating") == []
    assert story.record().children == {"shipping": {"completed": 1, "compensating": 1}}
    assert story.hear("shipping", 0, "compensated") == ["run completed"]
    assert story.record().children == {"shipping": {"completed": 1}}
    assert story.record().results["shipping"] == "by hand"


def test_a_child_past_its_pivot_that_a_person_has_undone_stays_undone(shop):
    child = shop.workflow("pack", name="shipping")
    shop.workflow().child(child)
    story = Story(shop.trip)
    story.end("items shipping", [None]), cancel(story)
    story.hear("shipping", 0, "completed", past_pivot=True)
    story.command(commands.retry, None)
    assert story.decide()[-1] == "run needs_attention"
    story.command(commands.resolve, None, None)
    assert story.decide()[-1] == "run compensated"

    assert story.hear("shipping", 0, "completed", past_pivot=True) == ["run compensated"]


def test_an_alternative_waits_until_the_child_that_it_replaces_is_undone(shop):
    child = shop.workflow("pack", name="shipping")
    shop.step("collect", instead_of=shop.workflow().child(child))
    story = Story(shop.trip)
    story.end("items shipping", [None])

    assert story.hear("shipping", 0, "compensating") == []
    assert story.hear("shipping", 0, "compensated") == ["step started collect"]


def test_a_child_reports_each_change_and_answers_each_command(shop):
    story, reports = Story(shop.workflow("pack"), **CHILD), []
    assert story.first == ["step started pack"]
    tell(story, "retry", 6)
    [(_, _, report)] = outbox.collect(story.plan, "trip", "r", story.decision).messages
    assert report.data == {"number": 0, "status": "running", "seen": 6}

    for act in (
        lambda: tell(story, "retry"),
        lambda: story.end("step pack", NO),
        lambda: tell(story, "undo", 8, cause="its parent is being undone: x"),
        lambda: story.end("undo pack", NO),
        lambda: tell(story, "resolve", 9, result=1),
    ):
        assert act().count("run reported") == 1
        reports.append(story.data("run reported")["status"])

    assert reports == ["running", *["compensating"] * 2, "stuck_compensating", "compensated"]
    assert story.state.cause == f"step 'pack' {FAILED}"
    assert story.data("run resolved") == {"reason": "the parent was resolved", "result": None}


@pytest.mark.parametrize(
    ("ending", "status", "more"),
    [
        (None, "completed", {"past_pivot": True}),
        (TimeoutError(), "needs_attention", {}),
        (NO, "compensated", {}),
    ],
)
def test_a_child_obeys_its_parent_only_if_its_pivot_did_not_happen(shop, ending, status, more):
    shop.workflow()
    shop.step("send", pivot=True, undo=False)
    story = Story(shop.trip, **CHILD)

    assert "run cancelled" not in tell(story, "undo", cause="its parent is being undone: x")
    story.end("step send", ending)

    assert story.data("run reported") == {"status": status, **more}
    if ending is None:
        [(_, _, report)] = outbox.collect(story.plan, "trip", "r", story.decision).messages
        assert report.data == {"number": 0, "status": status, "seen": 7, "result": None, **more}
    assert story.state.cause == ("its parent is being undone: x" if ending is NO else None)


def test_a_child_that_has_completed_is_not_undone_by_itself_even_when_it_is_open_again(shop):
    shop.workflow(complete_by=1, retry=attempts(1))
    shop.step("train", instead_of=shop.step("flight"))
    story = Story(shop.trip, **CHILD)
    late = story.outcome("step flight")
    story.wake(), story.end("step train"), story.end("undo flight")
    story.command(commands.record_late_outcome, late, NONCE)

    with pytest.raises(RunConflict, match="it has completed a step of run 'o'"):
        cancel(story)


def test_a_signal_to_a_run_that_has_completed_is_late(shop):
    shop.workflow("first")
    story = Story(shop.trip)
    story.end("step first")

    story.command(messages.receive, Message("signal", "paid", 1))

    assert story.data("signal received")["late"] is True


def test_a_run_that_has_ended_gets_no_checkpoint(shop):
    story = Story(shop.workflow("flight"))
    for _ in range(50):
        story.write("run recovered", reason="x")

    story.end("step flight")

    assert story.decision.checkpoint is None


def test_a_checkpoint_is_made_only_for_a_long_run_that_is_parked_with_new_entries(shop):
    shop.workflow()
    shop.step("pay", each=lambda ctx: [], signal="go")
    story, saved = Story(shop.trip), []
    for _ in range(37):
        story.write("run recovered", reason="x")

    for act in (
        story.decide,
        lambda: receive(story, "signal", "go", 1),
        lambda: story.end("items pay", list("abc")),
        lambda: receive(story, "signal", "go", 2),
    ):
        act()
        saved.append(story.decision.checkpoint is not None)

    assert saved == [False, False, False, True]
