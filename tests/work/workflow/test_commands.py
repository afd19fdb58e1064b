"""Alternatives, approvals, pivots, and runs that need attention."""

import time

import pytest

import seawall
from seawall import events
from seawall.work import RunConflict
from tests.support.calls import Script, eventually, record
from tests.work.workflow.shop import attempts, kinds


@pytest.fixture
def full(shop):
    """A trip whose flight is full, and whose later flight needs an approval."""

    def build(**settings):
        shop.workflow("visa")
        flight = shop.step("flight")
        shop.step("later", instead_of=flight, approval="traveller", **settings)
        shop.step("hotel")
        shop.does["flight"] = ValueError("full")
        return flight

    return build


def test_an_alternative_waits_for_approval_across_restarts(shop, full, mode):
    full(timeout="1d")
    heard = record(shop.trip, events.ApprovalRequested)
    run = shop.run(id="r")
    assert (run.status, run.record().awaiting) == ("waiting", ["traveller"])
    assert [(each.step, each.approval, each.timeout) for each in heard] == [
        ("later", "traveller", 86_400)
    ]

    mode.method(mode.method(shop.trip, "get", "r"), "approve", "traveller", by="web")
    run.approve("traveller", by="a second click")
    shop.work()

    assert run.status == "completed"
    assert shop.calls == ["visa", "flight", "later", "hotel", "undo flight"]
    assert shop.context("hotel").results["flight"] == "LATER"
    assert [each.by for each in run.history() if each.kind == "approval_granted"] == ["web"]


def test_the_undo_of_a_replaced_step_does_not_see_its_replacement_as_its_own(shop, full):
    full()
    shop.trip.start(id="r").approve("traveller")
    shop.work()

    undo = shop.context("undo flight")
    assert undo.result is None
    assert "flight" not in undo.results


def test_an_unknown_keyword_names_the_action(shop, full):
    full()
    with pytest.raises(TypeError, match=r"cancel takes .* but not key=$"):
        shop.trip.start().cancel(why=1, key=2)


def test_an_early_approval_is_kept(shop, full):
    full()
    run, heard = shop.trip.start(), record(shop.trip, events.ApprovalRequested)
    run.approve("traveller")
    with pytest.raises(RunConflict, match="was already granted"):
        run.reject("traveller")

    shop.work()

    assert (run.status, heard) == ("completed", [])


def test_a_rejection_leads_to_the_next_alternative(shop, full, mode):
    shop.step("train", instead_of=full())
    shop.does["hotel"] = ValueError()
    run = shop.run()

    mode.method(run, "reject", "traveller")
    shop.work()

    assert shop.calls[2:] == [
        "train",
        "hotel",
        "undo hotel",
        "undo train",
        "undo flight",
        "undo visa",
    ]


def test_an_approval_that_times_out_undoes_the_run(shop, full):
    full(timeout="100ms")
    run = shop.trip.start()
    with shop.worker():
        assert run.wait(30) == "compensated"

    assert run.record().errors == [
        "step 'flight' failed: ValueError: full; approval 'traveller' expired"
    ]
    with pytest.raises(RunConflict, match="it is compensated, so the approval 'traveller' is too"):
        run.approve("traveller")


def test_an_approval_is_too_late_even_if_no_worker_has_seen_it_expire(shop, full):
    full(timeout="2s")
    run = shop.run()
    [until] = [each.details["until"] for each in run.history() if each.kind == "approval_requested"]
    eventually(lambda: time.time() > until + 0.01)

    with pytest.raises(RunConflict, match=r"expired|too late"):
        run.approve("traveller")


def test_the_deadline_ends_a_wait_for_approval(shop, full):
    full()
    run = shop.trip.start(deadline="300ms")
    with shop.worker():
        assert run.wait(30) == "compensated"


def test_an_unknown_approval_is_rejected(shop, full):
    full()

    with pytest.raises(RunConflict, match="no approval 'traveler'; it has traveller"):
        shop.trip.start().approve("traveler")


def test_one_approval_does_not_answer_two_requests(shop):
    shop.workflow()
    shop.step("quote", approval="manager")
    shop.step("pay", approval="manager")
    run = shop.run()
    run.approve("manager")
    with pytest.raises(RunConflict, match="not asked for again"):
        run.approve("manager")

    shop.work()

    assert (run.status, shop.calls) == ("waiting", ["quote"])


def test_an_approval_is_noticed_while_another_step_runs(shop):
    trip = shop.workflow()
    shop.step("hotel", group="stay")
    shop.step("car", group="stay", approval="driver")
    shop.does["hotel"] = lambda ctx: trip.get("r").approve("driver") or shop.gate.wait(30)
    shop.does["car"] = lambda ctx: shop.gate.set()

    assert shop.run(id="r").record().results["hotel"] is True


def test_an_undo_that_gives_up_needs_attention_and_holds_up_no_other(shop, mode, caplog):
    heard = record(shop.workflow("flight", "hotel", "car"), events.RunNeedsAttention)
    shop.does = {"car": ValueError("sold out"), "undo hotel": Script(OSError("s3cret"), None)}

    run = shop.run()

    assert run.wait(0) == "needs_attention"
    assert shop.calls[3:] == ["undo car", "undo hotel", "undo flight"]
    assert [*heard[0].errors] == run.record().errors == shop.trip.runs()[0].errors
    assert heard[0].errors == (
        "step 'car' failed: ValueError: sold out",
        "the undo of step 'hotel' failed: OSError: s3cret",
    )
    assert "needs attention" in caplog.text
    assert "s3cret" not in caplog.text

    mode.method(run, "retry", by="ann")
    assert run.status == "compensating"
    shop.work()

    assert (run.status, shop.calls[6:]) == ("compensated", ["undo hotel"])
    assert shop.context("undo hotel").key == shop.context("undo hotel", 1).key
    with pytest.raises(RunConflict, match="does not need attention"):
        run.retry()


def test_a_resolved_undo_is_not_run_again(shop, mode):
    shop.workflow("flight")
    shop.does = {"flight": ValueError(), "undo flight": OSError()}
    run = shop.run()
    with pytest.raises(RunConflict, match="a result needs one step"):
        run.resolve(result="x")

    mode.method(run, "resolve", by="ann", reason="cancelled by phone")
    shop.work()

    assert (run.status, shop.calls) == ("compensated", ["flight", "undo flight"])


@pytest.fixture
def paid(shop):
    shop.workflow("reserve", retry=attempts(2))
    shop.step("pay", pivot=True, undo=False)
    shop.step("ship")
    shop.step("notify")
    return shop


def test_after_the_pivot_a_run_only_moves_forward(paid):
    paid.does["ship"] = OSError()
    run = paid.run()
    assert run.status == "needs_attention"
    with pytest.raises(RunConflict, match="pivot"):
        run.cancel()
    run.retry()
    paid.work()

    run.resolve(result="by courier")
    paid.work()

    assert paid.calls == ["reserve", "pay", *["ship"] * 4, "notify"]
    assert paid.context("notify").results["ship"] == "by courier"
    with pytest.raises(RunConflict, match="pivot"):
        run.compensate()


def test_a_pivot_that_fails_undoes_the_run(paid):
    paid.does["pay"] = Script(TimeoutError(), seawall.PermanentError("declined"))

    assert paid.run().status == "compensated"


def test_a_running_pivot_cannot_be_cancelled(paid):
    def cancel(ctx):
        with pytest.raises(RunConflict, match="pivot"):
            paid.trip.get("r").cancel()

    paid.does["pay"] = cancel

    assert paid.run(id="r").status == "completed"


@pytest.mark.parametrize(
    ("verdict", "status"), [("resolve", "completed"), ("cancel", "compensated")]
)
def test_a_pivot_that_may_have_happened_goes_to_a_person(paid, verdict, status):
    paid.does["pay"] = TimeoutError()
    run = paid.run()
    assert "may have happened" in run.record().errors[0]
    assert "undo_started" not in kinds(run)

    getattr(run, verdict)()
    paid.work()

    assert run.status == status
