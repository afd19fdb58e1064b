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
from tests.work.workflow.manual_run import NONCE, ManualRun
from tests.work.workflow.shop import attempts

NO = seawall.PermanentError("no")
FAILED = "failed: seawall.PermanentError: no"
PARENT = {"workflow": "order", "id": "o", "step": "s", "number": 0, "index": 0, "depth": 1}
CHILD = {"parent": {**PARENT, "item": False}}


@pytest.fixture
def shop(storeless):
    return storeless


def cancel(manual):
    manual.command(commands.cancel, None, even_if_completed=True)
    return manual.decide()


def answer(manual, event, approval="ok", **keywords):
    return manual.command(commands.answer, manual.plan.outline, approval, event, None, **keywords)


def receive(manual, *message):
    return manual.decide(before=lambda decision: decision.receive(Message(*message)))


def tell(manual, command, number=7, **data):
    return receive(manual, "command", command, {"command": command, "number": number, **data})


def test_a_run_wakes_for_the_first_of_its_start_its_timers_and_its_deadline(shop):
    shop.workflow(deadline=50)
    for name, delay in (("b", 20), ("a", 10), ("c", 90)):
        shop.step(name, group="g", delay=delay)
    shop.step("d", group="g", signal="paid")
    manual, times = ManualRun(shop.trip, delay=5 * SECOND), []

    while manual.state.cause is None:
        times.append((manual.wakes_at, str(manual.state.status)))
        manual.wake()
        for attempt in list(manual.state.running):
            manual.end(" ".join(attempt))

    assert times == [(5, "pending"), (15, "waiting"), (25, "waiting"), (55, "waiting")]


@pytest.mark.parametrize(("at", "until"), [(-5, 0), (2**70, MAX_DURATION)])
def test_a_timer_ends_at_a_time_that_the_store_can_hold(shop, at, until):
    shop.workflow()
    shop.step("remind", delay=lambda ctx: 0)
    manual = ManualRun(shop.trip)
    manual.write("delay succeeded remind", result={"at": at})

    manual.decide()

    assert manual.data("timer started remind") == {"until": until}


def test_a_run_is_running_and_not_waiting_while_any_of_its_work_goes_on(shop):
    shop.workflow(retry=seawall.Retry("slow", wait_duration=1))
    shop.step("pay", group="g", each=lambda ctx: [1])
    shop.step("confirm", group="g", signal="paid", delay=0)
    manual = ManualRun(shop.trip)
    statuses = [manual.state.status]

    for act in (
        lambda: manual.end("items pay", [1]),
        lambda: manual.hear("pay", 0, "completed"),
        lambda: receive(manual, "signal", "paid", None),
        lambda: manual.end("step confirm", ValueError()),
    ):
        act()
        statuses.append(manual.state.status)

    assert statuses == ["running", "running", "waiting", "running", "running"]


def test_the_deadline_does_not_undo_a_run_that_only_has_a_replaced_step_to_undo(shop):
    shop.workflow(deadline=10)
    shop.step("train", instead_of=shop.step("flight"))
    manual = ManualRun(shop.trip)
    manual.end("step flight", NO), manual.end("step train")

    assert (manual.decide(after=10), manual.wakes_at) == ([], 300)
    assert manual.end("undo flight")[-1] == "run completed"


def test_no_step_starts_in_the_decision_that_finds_the_deadline_passed(shop):
    manual = ManualRun(shop.workflow("flight", "hotel", deadline=10))
    manual.clock.advance(10)

    assert manual.end("step flight")[1:] == ["run compensating", "undo started flight"]


def test_a_pivot_with_an_undo_is_undone_even_if_it_is_in_doubt(shop):
    shop.workflow(deadline=10)
    shop.step("pay", pivot=True)
    for wait, cause in (
        (0, "step 'pay' failed: TimeoutError"),
        (10, "the run passed its deadline"),
    ):
        manual = ManualRun(shop.trip)
        manual.clock.advance(wait)

        assert manual.end("step pay", TimeoutError())[-1] == "undo started pay"
        assert manual.state.cause.startswith(cause)


def test_an_error_names_only_the_waits_that_failed(shop):
    shop.workflow()
    shop.step("pay", approval="ok", group="g")
    shop.step("ship", signal="packed", group="g")
    manual = ManualRun(shop.trip)
    answer(manual, "granted"), manual.decide()

    manual.end("step pay", NO)

    assert (manual.state.trouble, manual.state.awaiting) == ([f"step 'pay' {FAILED}"], [])
    assert manual.record().actions == []


def test_the_deadline_does_not_undo_a_pivot_that_is_in_doubt(shop):
    shop.workflow(deadline=10)
    shop.step("pay", pivot=True, undo=False)
    manual = ManualRun(shop.trip)
    manual.clock.advance(10)

    assert manual.end("step pay", TimeoutError())[-1] == "run needs_attention"
    assert manual.wakes_at is None


def test_a_signal_goes_only_to_a_step_that_waits_for_its_name(shop):
    shop.workflow()
    for name in ("paid", "packed"):
        shop.step(name, signal=name, group="g", timeout=10)
    manual = ManualRun(shop.trip)

    entries = receive(manual, "signal", "packed", 7, "ann", "k")

    assert entries == ["signal received", "step started packed"]
    assert [each.by for each in manual.decision.entries] == ["ann", "worker"]
    assert manual.data("signal received") == {"signal": "packed", "data": 7, "key": "k"}
    asked = {"signal": "paid", "until": 10 * SECOND, "answered": False}
    assert manual.data("signal requested paid") == asked


@pytest.mark.parametrize("event", ["granted", "refused"])
@pytest.mark.parametrize("early", [False, True])
def test_an_answer_for_a_step_that_was_skipped_is_a_conflict(shop, event, early):
    shop.workflow()
    shop.step("review", approval="ok", when=lambda ctx: False)
    shop.step("pay")
    manual = ManualRun(shop.trip)
    if early:
        assert answer(manual, event) == [f"approval {event}"]
    manual.end("condition review", False)

    with pytest.raises(RunConflict, match="no step that is left needs the approval 'ok'"):
        answer(manual, event)
    manual.end("step pay")
    assert manual.data("run completed") == (
        {"unused": ["ok"]} if early and event == "refused" else {}
    )


def test_an_answer_for_an_alternative_is_a_conflict_once_its_step_is_done(shop):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight"), approval="ok")
    shop.step("hotel", approval="other")
    manual = ManualRun(shop.trip)
    manual.end("step flight")

    with pytest.raises(RunConflict, match="no step that is left"):
        answer(manual, "refused")


def test_an_item_of_a_fan_out_takes_no_answer(shop):
    shop.workflow()
    shop.step("s", each=lambda ctx: [1], approval="ok")
    manual = ManualRun(shop.trip, parent={**PARENT, "item": True, "past_pivot": False})

    with pytest.raises(RunConflict, match="no step that is left"):
        manual.command(commands.answer, shop.trip.plan_version.plan.outline, "ok", "refused", None)


def test_a_repeated_answer_may_have_equal_data_in_another_form(shop):
    shop.workflow()
    shop.step("pay", approval="ok")
    manual, converter = ManualRun(shop.trip), Converter(dict[str, Decimal])
    answer(manual, "granted", data={"total": "20"})

    assert answer(manual, "granted", data={"total": "20.00"}, converter=converter) == []
    with pytest.raises(RunConflict, match=r"with other data at \['total'\]"):
        answer(manual, "granted", data={"total": "21"}, converter=converter)


def test_a_wait_does_not_time_out_while_the_run_has_unread_messages(shop):
    shop.workflow()
    shop.step("confirm", signal="paid", timeout=10)
    manual = ManualRun(shop.trip)

    assert manual.decide(10, lambda decision: setattr(decision, "has_unread", True)) == []
    manual.decide()
    assert manual.state.cause == "signal 'paid' did not come in time"

    receive(manual, "signal", "paid", 1)
    assert manual.data("signal received")["late"] is True


def test_a_late_signal_is_not_reported_as_unused_again_at_the_end(shop):
    shop.workflow("first")
    shop.step("confirm", signal="paid")
    manual = ManualRun(shop.trip)
    receive(manual, "signal", "paid", 1), cancel(manual), receive(manual, "signal", "paid", 2)

    manual.end("step first"), manual.end("undo first")

    assert manual.data("run compensated") == {"unused": ["paid"]}


def test_what_a_run_that_is_being_undone_refuses(shop):
    shop.workflow("first")
    shop.step("pay", approval="ok")
    manual = ManualRun(shop.trip)
    cancel(manual)

    with pytest.raises(RunConflict, match="it is compensating, so the approval 'ok' is too late"):
        answer(manual, "granted")
    with pytest.raises(RunConflict, match="it is compensating, and does not need attention"):
        manual.command(commands.resolve, None, None)


def test_an_alternative_may_still_ask_for_its_approval_after_a_condition_has_held(shop):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight", when=len), approval="ok")
    manual = ManualRun(shop.trip)
    manual.end("condition flight", True)

    assert answer(manual, "granted") == ["approval granted"]


def test_a_child_that_has_not_completed_can_be_cancelled_by_itself(shop):
    assert cancel(ManualRun(shop.workflow("pack"), **CHILD)) == ["run compensating", "run reported"]


def test_an_unused_approval_is_not_reported_as_an_unused_signal(shop):
    shop.workflow("first")
    shop.step("pay", approval="ok")
    manual = ManualRun(shop.trip)
    answer(manual, "granted"), manual.end("step first", NO), manual.end("undo first")

    assert manual.data("run compensated") == {}


@pytest.mark.parametrize(("by", "cause"), [("ann", "was refused by ann"), (None, "was refused")])
def test_a_refusal_names_who_gave_it(shop, by, cause):
    shop.workflow()
    shop.step("pay", approval="ok")
    manual = ManualRun(shop.trip)

    answer(manual, "refused", by=by), manual.decide()

    assert manual.data("approval refused pay") == {"approval": "ok", "reason": None}
    assert manual.state.cause == f"approval 'ok' {cause}"


def test_an_answer_is_too_late_from_the_moment_of_the_timeout(shop):
    shop.workflow()
    shop.step("pay", approval="ok", timeout=10)
    manual = ManualRun(shop.trip)
    manual.clock.advance(10)

    with pytest.raises(RunConflict, match="the approval 'ok' has already expired"):
        answer(manual, "granted")
    assert [each.action for each in manual.record().actions] == ["cancel"]


def test_an_answer_is_compared_with_the_latest_one_of_its_approval(shop):
    shop.workflow()
    shop.step("second", instead_of=shop.step("first", approval="ok"), approval="ok")
    shop.step("third", approval="other")
    shop.step("fourth", approval="other")
    manual = ManualRun(shop.trip)
    answer(manual, "refused"), manual.decide(), answer(manual, "granted")

    assert answer(manual, "granted") == []
    assert [answer(manual, "granted", "other") for _ in range(2)] == [["approval granted"], []]


def test_a_workflow_with_no_approvals_says_so(shop):
    with pytest.raises(RunConflict, match="it has none"):
        answer(ManualRun(shop.workflow("flight")), "granted")


@pytest.mark.parametrize(
    ("repair", "entry"), [("retry", "signal requested ship"), ("resolve", "run completed")]
)
def test_a_person_repairs_a_wait_that_timed_out_after_the_pivot(shop, repair, entry):
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.step("ship", signal="packed", timeout=1)
    manual = ManualRun(shop.trip)
    manual.end("step pay"), manual.wake()

    manual.write("run retried") if repair == "retry" else manual.write("run resolved", result=7)

    assert manual.decide() == [entry]
    assert manual.record().results == {"pay": None} | ({"ship": 7} if repair == "resolve" else {})


@pytest.mark.parametrize("pivot", [False, True])
def test_a_step_that_a_person_resolves_keeps_the_options_that_it_tried(shop, pivot):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight", pivot=pivot))
    shop.step("hotel")
    manual = ManualRun(shop.trip)
    manual.end("step flight", NO), manual.end("step train", {1})
    [error] = manual.state.errors
    assert error.startswith("step 'train' failed")

    manual.command(commands.resolve, None, "by hand"), manual.decide()

    results = manual.agents["step hotel"].context.results
    assert results == dict.fromkeys(["flight", "train"] if pivot else ["flight"], "by hand")
    assert manual.state.past_pivot is pivot
    assert manual.end("step hotel") == ["step succeeded hotel", "run completed"]


def test_a_condition_that_cannot_load_its_values_needs_a_person_and_one_that_fails_does_not(shop):
    shop.workflow()
    shop.step("visa", when=lambda ctx: True)
    failing, stuck = ManualRun(shop.trip), ManualRun(shop.trip)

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
    manual = ManualRun(shop.trip)
    manual.end("step pay")

    assert manual.end("step ship", NO)[-1] == "step gave_up ship"
    manual.end("step mail")
    assert manual.state.errors == [f"step 'ship' {FAILED}"]


def test_two_groups_run_one_after_the_other(shop):
    shop.workflow(undo_order=["x"])
    for name, group in zip("xyz", "aab", strict=True):
        shop.step(name, group=group)
    manual = ManualRun(shop.trip)
    assert manual.first == ["step started x", "step started y"]
    manual.end("step x"), manual.end("step y")

    assert manual.end("step z", NO)[-1] == "undo started x"
    assert manual.end("undo x")[1:] == ["undo started z"]


def test_a_run_sleeps_only_until_its_start_delay_has_ended(shop):
    delayed = ManualRun(shop.workflow("flight"), delay=5 * SECOND)
    assert delayed.record().sleeps_until == 5
    pending = record_of("trip", "r", 1, delayed.plan.outline, ManualRun(shop.trip).entries[:1])
    assert (pending.status, pending.sleeps_until) == ("pending", None)

    delayed.wake()

    assert delayed.record().sleeps_until is None


def test_the_options_of_a_step_are_undone_one_at_a_time_and_last_first(shop):
    shop.workflow()
    shop.step("train", instead_of=shop.step("flight"))
    manual = ManualRun(shop.trip)
    manual.end("step flight", NO)

    assert manual.end("step train", NO)[-2:] == ["run compensating", "undo started train"]
    assert manual.end("undo train")[1:] == ["undo started flight"]


@pytest.mark.parametrize("other", [{"undoable": True}, {}], ids=["had one", "began one"])
def test_a_pivot_that_another_worker_could_undo_is_not_called_late(shop, other):
    shop.workflow()
    shop.step("pay", pivot=True, undo=False)
    manual = ManualRun(shop.trip)
    manual.write("step started pay", attempt=1, due=SECOND, pivot=True, **other)
    manual.write("step failed pay", error="x", doubt=False), manual.write("run cancelled")
    if other:
        manual.write("step late pay", result=1)
    else:
        (
            manual.write("undo started pay", attempt=1, due=SECOND),
            manual.write("undo lost pay", error=""),
        )

    manual.decide()

    assert manual.state.errors == ["cancelled", "worker has no undo for 'pay'"]


@pytest.fixture
def payout(shop):
    """A run that has started two of its three items."""
    shop.workflow("first")
    shop.step("pay", each=lambda ctx: [], max_running=2)
    shop.step("last")
    manual = ManualRun(shop.trip)
    manual.end("step first"), manual.end("items pay", list("abc"))
    return manual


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
    manual = ManualRun(shop.trip)
    manual.end("step first"), manual.end("items pay", [1]), manual.end("items mail", [1])
    if not pivot:
        cancel(manual), manual.hear("mail", 0, "compensating")

    assert manual.hear("pay", 0, "needs_attention") == []
    assert (
        manual.hear("mail", 0, "completed" if pivot else "compensated")[-1] == "run needs_attention"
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
    manual = ManualRun(shop.trip)
    manual.end("step pay"), manual.end("items shipping", ["a", "b"])
    assert manual.hear("shipping", 0, "compensated") == ["children started shipping"]
    manual.hear("shipping", 1, "compensated")

    manual.command(commands.retry, None), manual.decide()
    manual.hear("shipping", 2, "completed", result="A")
    manual.hear("shipping", 3, "completed", result="B")

    assert manual.record().results["shipping"] == ["A", "B"]


def test_a_child_that_a_person_has_replaced_counts_only_while_it_is_busy_again(shop):
    child = shop.workflow("pack", name="shipping")
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.trip.child(child)
    manual = ManualRun(shop.trip)
    manual.end("step pay"), manual.end("items shipping", [None])
    manual.hear("shipping", 0, "compensated")
    manual.command(commands.resolve, None, "by hand"), manual.decide()

    assert manual.hear("shipping", 0, "compensating") == []
    assert manual.record().children == {"shipping": {"completed": 1, "compensating": 1}}
    assert manual.hear("shipping", 0, "compensated") == ["run completed"]
    assert manual.record().children == {"shipping": {"completed": 1}}
    assert manual.record().results["shipping"] == "by hand"


def test_a_child_past_its_pivot_that_a_person_has_undone_stays_undone(shop):
    child = shop.workflow("pack", name="shipping")
    shop.workflow().child(child)
    manual = ManualRun(shop.trip)
    manual.end("items shipping", [None]), cancel(manual)
    manual.hear("shipping", 0, "completed", past_pivot=True)
    manual.command(commands.retry, None)
    assert manual.decide()[-1] == "run needs_attention"
    manual.command(commands.resolve, None, None)
    assert manual.decide()[-1] == "run compensated"

    assert manual.hear("shipping", 0, "completed", past_pivot=True) == ["run compensated"]


def test_an_alternative_waits_until_the_child_that_it_replaces_is_undone(shop):
    child = shop.workflow("pack", name="shipping")
    shop.step("collect", instead_of=shop.workflow().child(child))
    manual = ManualRun(shop.trip)
    manual.end("items shipping", [None])

    assert manual.hear("shipping", 0, "compensating") == []
    assert manual.hear("shipping", 0, "compensated") == ["step started collect"]


def test_a_child_reports_each_change_and_answers_each_command(shop):
    manual, reports = ManualRun(shop.workflow("pack"), **CHILD), []
    assert manual.first == ["step started pack"]
    tell(manual, "retry", 6)
    [(_, _, report)] = outbox.collect(manual.plan, "trip", "r", manual.decision).messages
    assert report.data == {"number": 0, "status": "running", "seen": 6}

    for act in (
        lambda: tell(manual, "retry"),
        lambda: manual.end("step pack", NO),
        lambda: tell(manual, "undo", 8, cause="its parent is being undone: x"),
        lambda: manual.end("undo pack", NO),
        lambda: tell(manual, "resolve", 9, result=1),
    ):
        assert act().count("run reported") == 1
        reports.append(manual.data("run reported")["status"])

    assert reports == ["running", *["compensating"] * 2, "stuck_compensating", "compensated"]
    assert manual.state.cause == f"step 'pack' {FAILED}"
    assert manual.data("run resolved") == {"reason": "the parent was resolved", "result": None}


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
    manual = ManualRun(shop.trip, **CHILD)

    assert "run cancelled" not in tell(manual, "undo", cause="its parent is being undone: x")
    manual.end("step send", ending)

    assert manual.data("run reported") == {"status": status, **more}
    if ending is None:
        [(_, _, report)] = outbox.collect(manual.plan, "trip", "r", manual.decision).messages
        assert report.data == {"number": 0, "status": status, "seen": 7, "result": None, **more}
    assert manual.state.cause == ("its parent is being undone: x" if ending is NO else None)


def test_a_child_that_has_completed_is_not_undone_by_itself_even_when_it_is_open_again(shop):
    shop.workflow(complete_by=1, retry=attempts(1))
    shop.step("train", instead_of=shop.step("flight"))
    manual = ManualRun(shop.trip, **CHILD)
    late = manual.outcome("step flight")
    manual.wake(), manual.end("step train"), manual.end("undo flight")
    manual.command(commands.record_late_outcome, late, NONCE)

    with pytest.raises(RunConflict, match="it has completed a step of run 'o'"):
        cancel(manual)


def test_a_signal_to_a_run_that_has_completed_is_late(shop):
    shop.workflow("first")
    manual = ManualRun(shop.trip)
    manual.end("step first")

    manual.command(messages.receive, Message("signal", "paid", 1))

    assert manual.data("signal received")["late"] is True


def test_a_run_that_has_ended_gets_no_checkpoint(shop):
    manual = ManualRun(shop.workflow("flight"))
    for _ in range(50):
        manual.write("run recovered", reason="x")

    manual.end("step flight")

    assert manual.decision.checkpoint is None


def test_a_checkpoint_is_made_only_for_a_long_run_that_is_parked_with_new_entries(shop):
    shop.workflow()
    shop.step("pay", each=lambda ctx: [], signal="go")
    manual, saved = ManualRun(shop.trip), []
    for _ in range(37):
        manual.write("run recovered", reason="x")

    for act in (
        manual.decide,
        lambda: receive(manual, "signal", "go", 1),
        lambda: manual.end("items pay", list("abc")),
        lambda: receive(manual, "signal", "go", 2),
    ):
        act()
        saved.append(manual.decision.checkpoint is not None)

    assert saved == [False, False, False, True]
