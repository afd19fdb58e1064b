"""What a worker reads, writes and starts for its runs in each round, and when it needs the next."""

import pytest

import seawall
from seawall import events
from seawall.core.durations import MILLISECOND, SECOND
from seawall.work.workflow.decider import Decision
from tests.support.calls import Script, record
from tests.support.notifications import record_notifications
from tests.work.workflow.rounds import started
from tests.work.workflow.shop import attempts, kinds


def due_in(worker):
    return worker.scheduler.due_in() / MILLISECOND


def test_a_new_run_needs_no_read_and_one_write_for_each_step(stepped):
    stepped.workflow("flight", "hotel").start(id="a")
    worker = stepped.rounds()
    assert (worker.scheduler.due_in(), worker.scheduler.spare()) == (None, 0)
    worker.claim()
    assert due_in(worker) == 0

    for step in ("flight", "hotel"):
        worker.round()
        assert (worker.running, worker.reads) == ([f"a {step}"], 0)
        worker.finish()
        assert due_in(worker) == 0
    worker.round()

    assert (worker.held, worker.wakes, worker.expected) == ([], 2, 2)
    assert worker.scheduler.due_in() is None
    times = {entry.time for entry in stepped.trip.get("a").history()}
    assert times == {stepped.clock.wall() / SECOND}


@pytest.mark.parametrize("end", ["commit", "failure"])
def test_the_slot_of_a_run_is_spare_while_its_end_is_being_written(stepped, end):
    stepped.workflow("flight", "hotel")
    worker, *_ = started(stepped, "a", "b")
    scheduler = worker.scheduler
    worker.finish()
    worker.round()
    assert (scheduler.spare(), scheduler.blocked()) == (0, 0)
    for attempt in worker.attempts:
        worker.finish(attempt)
    assert (scheduler.spare(), scheduler.blocked()) == (0, 2)

    assert worker.add() == 1
    assert (scheduler.spare(), scheduler.blocked(), scheduler.slots_soon_free()) == (1, 1, 1)

    worker.commit() if end == "commit" else scheduler.round_failed()
    assert (scheduler.spare(), scheduler.slots_soon_free()) == (0, 0)


def test_a_long_step_is_checked_twice_a_second_with_one_read(stepped):
    stepped.workflow("flight", lease="2s")
    stepped.clock.advance(0.1)
    worker, run = started(stepped, "a")
    stepped.clock.advance(0.399)
    assert due_in(worker) == 1
    worker.round()
    assert not worker.reads

    worker.round(after=0.001)
    assert (worker.reads, bool(worker.writes), due_in(worker)) == (1, False, 500)
    run.cancel()
    worker.round(after=0.5)
    worker.round()

    assert kinds(run)[-2:] == ["run_cancelled", "run_compensating"]


def test_a_new_claim_does_not_put_off_the_check_of_the_others(stepped):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")
    stepped.trip.start()
    stepped.clock.advance(0.5)

    worker.start()

    assert worker.reads == 1


def test_a_run_that_is_decided_anyway_is_not_checked(stepped):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")
    worker.finish()

    worker.round(after=0.5)

    assert not worker.reads


def test_an_attempt_that_ends_during_the_reads_is_written_in_the_same_round(stepped):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")

    assert worker.add(meanwhile=worker.finish) == 1


def test_a_step_whose_start_was_rejected_is_not_called(stepped):
    run, worker = stepped.workflow("flight").start(), stepped.rounds()
    worker.claim()
    run.cancel()

    worker.round()
    assert worker.running == []
    worker.round()

    assert run.status == "compensated"


def test_the_stores_time_is_estimated_from_the_last_claim_or_read(stepped):
    stepped.workflow("flight", "hotel", "car")
    worker, run = started(stepped, "a")
    stepped.clock.wall = lambda: 6003 * SECOND

    worker.step()
    worker.scheduler.lost(worker.held[0])
    worker.step()

    assert [each.time for each in run.history() if each.kind == "step_succeeded"] == [6000, 6003]


def test_a_wait_does_not_time_out_while_its_signal_may_be_among_the_unread(stepped):
    stepped.workflow()
    stepped.step("confirm", signal="paid", timeout=1)
    stepped.step("ship", signal="packed")
    worker, run = started(stepped, "a")
    for name in ("packed", "paid"):
        run.signal(name, "x" * 3000)
    stepped.clock.advance(1)

    for _ in range(2):
        worker.claim()
        worker.round(max_bytes=4000)

    assert worker.running == ["a confirm"]


def test_a_signal_for_a_step_beside_a_running_one_is_looked_for_every_25_ms(stepped):
    stepped.workflow()
    stepped.step("slow", group="g")
    stepped.step("confirm", group="g", signal="paid")
    worker, run, _ = started(stepped, "a", "b")
    worker.round()
    assert (worker.reads, due_in(worker)) == (2, 25)
    run.signal("paid")
    worker.round(after=0.024)
    assert (worker.reads, due_in(worker)) == (0, 1)

    worker.round(after=0.001)
    assert due_in(worker) == 0
    worker.round()
    assert (worker.running[-1], worker.reads, worker.journals) == ("a confirm", 1, [])

    stepped.trip.get("b").signal("paid")
    worker.round(after=0.025)
    worker.round()
    assert due_in(worker) == 450


def test_a_parent_with_a_running_step_listens_for_its_items(stepped):
    stepped.workflow()
    stepped.step("pay", group="g", each=lambda ctx: [1])
    stepped.step("slow", group="g")
    worker, _ = started(stepped, "a")
    assert due_in(worker) == 500

    worker.finish()
    worker.round()
    worker.round()

    assert due_in(worker) == 25


def test_a_timer_beside_a_running_step_fires_on_time(stepped):
    stepped.workflow()
    stepped.step("slow", group="g")
    stepped.step("remind", group="g", delay=0.2)
    worker, _ = started(stepped, "a")
    stepped.clock.advance(0.199)
    stepped.trip.start(id="b")
    worker.start()
    assert (worker.running, due_in(worker)) == (["a slow", "b slow"], 1)

    worker.round(after=0.001)

    assert worker.running[2:] == ["a remind"]


def test_a_claimed_runs_timer_fires_although_the_stores_manual_clock_stands_still(stepped):
    stepped.workflow()
    stepped.step("slow", group="g")
    stepped.step("remind", group="g", delay=0.2)
    stepped.clock.is_manual, stepped.clock.wall = True, lambda: SECOND
    worker, run = started(stepped, "a")
    worker.scheduler.lost(worker.held[0])
    worker.round()
    assert (worker.running, due_in(worker)) == (["a slow"], 5)

    worker.round(after=0.2)

    assert worker.running == ["a slow", "a remind"]
    assert run.history()[-1].time == 1.2


def test_a_commit_renews_the_lease_only_when_a_quarter_of_it_has_passed(stepped):
    stepped.workflow("a", "b", "c", "d", lease="8s")
    (worker, _), began, leases = started(stepped, "r"), stepped.clock.wall(), []
    for seconds in (2, 0.5, 7):
        stepped.clock.advance(seconds)
        worker.step()
        [(until,)] = stepped.store.read("SELECT lease_until FROM {jobs}")
        leases.append((until - began) / SECOND)

    assert (leases, worker.running) == ([8, 10.5, 17.5], ["r d"])
    assert stepped.store.read("SELECT worker FROM {jobs}") == [("me",)]


@pytest.mark.parametrize(("undo", "state"), [(None, "succeeded"), (KeyError(), "dead")])
def test_the_job_of_a_run_that_needs_attention_is_dead(stepped, undo, state):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")
    for error in (KeyError(), undo):
        worker.finish(error=error)
        worker.round()

    assert stepped.store.read("SELECT state FROM {jobs}") == [(state,)]


@pytest.mark.parametrize("error", [None, KeyError()])
def test_a_parent_goes_ahead_of_its_ready_items_only_if_one_has_failed(stepped, error):
    stepped.workflow()
    stepped.step("pay", each=lambda ctx: [1, 2], undo=False)
    worker, _ = started(stepped, "a")
    worker.step()
    worker.start(1)
    worker.finish(error=error)
    worker.round(after=1)

    [claim] = worker.claim(1)

    assert (claim.id == "workflow:trip:a") is (error is not None)


@pytest.mark.parametrize(("pause", "running"), [(7.5, ["a flight"]), (8, [])])
def test_a_step_does_not_start_after_a_pause_as_long_as_the_lease(stepped, pause, running):
    stepped.workflow("flight", lease="8s").start(id="a")
    worker = stepped.rounds()
    worker.claim()
    stepped.clock.advance(1)
    worker.add()
    stepped.clock.advance(pause - 1)

    worker.commit()

    assert worker.running == running
    worker.round()
    assert (worker.running, len(worker.journals)) == (["a flight"], int(not running))
    assert not worker.writes


def test_a_batch_is_bounded_in_bytes(stepped):
    stepped.workflow("flight", "hotel")
    stepped.does["flight"] = "x" * 600
    worker, *_ = started(stepped, "a", "b", "c")
    for attempt in worker.attempts:
        worker.finish(attempt)

    worker.round(max_bytes=1000)

    assert (worker.running, worker.writes.full) == (["a hotel", "b hotel"], True)
    worker.round()
    assert len(worker.running) == 3


def test_the_inputs_and_results_of_children_count_toward_a_batch_and_are_announced(stepped):
    child = stepped.workflow("pack", name="shipping")
    stepped.does["pack"] = "x" * 5000
    stepped.workflow().child(child)
    stepped.trip.start("y" * 5000)
    parent = stepped.rounds()
    parent.start()
    notified = record_notifications(stepped.store)

    parent.step()
    assert (parent.writes.size // 5000, notified()) == (2, ["workflow:shipping"])
    stepped.trip = child
    worker = stepped.rounds()
    worker.start()
    worker.step()

    assert (worker.writes.size // 5000, notified()) == (2, ["workflow:trip"])


def test_a_claim_that_may_be_lost_is_checked_at_once(stepped):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")
    [claim] = worker.held
    worker.scheduler.lost(claim)
    assert (worker.wakes, due_in(worker)) == (1, 0)
    worker.round()
    assert (worker.running, len(worker.journals)) == (["a flight"], 1)

    stepped.store.execute("UPDATE {jobs} SET fence = fence + 1")
    worker.scheduler.lost(claim)
    worker.round()

    assert (worker.running, worker.held, worker.scheduler.due_in()) == ([], [], None)


def test_a_run_that_is_claimed_again_is_freed_from_its_earlier_claim(stepped):
    stepped.workflow()
    stepped.step("flight", group="g")
    stepped.step("confirm", group="g", signal="paid")
    worker, _ = started(stepped, "a")
    [first] = worker.held
    stepped.store.execute("UPDATE {jobs} SET state = 'ready'")

    assert worker.claim() == worker.held
    assert worker.running == []
    worker.round()
    worker.scheduler.lost(first)
    worker.round()
    assert worker.journals == []
    stepped.store.execute("UPDATE {jobs} SET fence = fence + 1")
    worker.scheduler.lost(worker.held[0])
    worker.round()
    worker.round(after=0.1)
    assert not worker.reads


def test_a_run_whose_decision_raises_is_let_go_and_holds_up_no_other(stepped, monkeypatch, caplog):
    advance, fault = Decision.advance, Script(KeyError(), None)
    monkeypatch.setattr(Decision, "advance", lambda *a, **k: fault() or advance(*a, **k))
    stepped.workflow("flight")

    worker, *_ = started(stepped, "a", "b")

    assert (worker.running, len(worker.held)) == (["b flight"], 1)
    assert "workflow 'trip', run 'a': cannot be read" in caplog.text


def test_a_write_that_was_not_answered_is_made_once(stepped):
    heard = record(stepped.workflow("flight", "hotel", "car"), events.StepSucceeded)
    worker, run = started(stepped, "a")
    for arrives in (True, False):
        worker.finish()
        worker.add()
        if arrives:
            worker.writes.send(stepped.store)
        worker.scheduler.round_failed()
        worker.round()
        assert worker.journals == [("a", 0)]

    worker.join()
    assert [each.step for each in heard] == ["flight", "hotel"]
    assert kinds(run)[1:] == ["step_started", "step_succeeded"] * 2 + ["step_started"]


def test_after_the_grace_period_no_step_is_called_and_each_run_is_handed_back(stepped):
    stepped.workflow("flight", "hotel")
    worker, *runs = started(stepped, "a", "b")
    worker.finish()
    worker.scheduler.abandon()
    worker.round()
    assert worker.running == ["b flight"]

    worker.scheduler.close()
    worker.round()

    assert (worker.running, worker.held) == ([], [])
    assert [kinds(run)[-1] for run in runs] == ["step_interrupted"] * 2
    assert stepped.store.read("SELECT DISTINCT state FROM {jobs}") == [("ready",)]


def test_a_run_that_may_not_start_its_next_step_does_not_keep_its_worker_busy(stepped):
    stepped.workflow(retry=attempts(2))
    stepped.step("slow", group="g")
    stepped.step("flaky", group="g")
    worker, _ = started(stepped, "a")
    worker.ending = True

    worker.finish(worker.attempts[1], ValueError())
    worker.round()
    assert (worker.running, due_in(worker)) == (["a slow"], 500)

    worker.ending = False
    worker.round(after=0.499)
    assert worker.running == ["a slow"]
    worker.round(after=0.001)
    assert worker.running == ["a slow", "a flaky"]


def test_a_worker_may_have_one_workflow_twice_unless_its_functions_differ(stepped):
    def declare(item):
        stepped.workflow().step(name="pay", each=len)(item)
        return stepped.trip

    declare(ascii)
    worker = stepped.rounds()

    assert declare(ascii).create_runner(worker)
    with pytest.raises(seawall.ConfigError, match="defined twice"):
        declare(repr).create_runner(worker)


def test_a_worker_that_cannot_run_the_workflow_claims_nothing(stepped):
    stepped.workflow("flight")
    scheduler = stepped.rounds().scheduler
    assert scheduler.allowance(3, 10) == 3

    scheduler.error = seawall.work.WorkflowChanged()

    assert scheduler.allowance(3, 10) == 0


def test_a_new_limit_on_abandoned_steps_applies_to_a_running_worker(stepped):
    trip = stepped.workflow("flight", complete_by=1)
    worker, _ = started(stepped, "a")
    worker.attempts[0].begin(stepped.clock)
    worker.round(after=1)
    assert worker.scheduler.allowance(1, 1) == 1

    trip.settings = trip.settings.build("", {"max_abandoned_steps": 1}, base=trip.settings)
    worker.scheduler.apply_settings()

    assert worker.scheduler.allowance(1, 1) == 0


@pytest.fixture
def limited(stepped):
    """A workflow with three permits, and the list of those that were used."""
    limiter = seawall.RateLimiter("starts", limit_for_period=3, limit_refresh_period="1000d")
    stepped.workflow(rate_limiter=limiter)
    stepped.step("pay", signal="paid")
    return record(limiter)


def permits_of_a_claim(worker, used):
    used.clear()
    assert worker.scheduler.allowance(2, 2) == 2
    worker.start()
    worker.round()
    return len(used)


def test_a_run_that_is_woken_during_its_start_delay_takes_a_permit_to_begin(stepped, limited):
    run, worker = stepped.trip.start(delay=10), stepped.rounds()
    run.signal("paid")
    assert permits_of_a_claim(worker, limited) <= 1
    stepped.clock.advance(10)

    assert (permits_of_a_claim(worker, limited), len(worker.running)) == (1, 1)


def test_a_run_takes_a_permit_to_begin_and_none_to_go_on(stepped, limited):
    run, worker = stepped.trip.start(), stepped.rounds()
    assert permits_of_a_claim(worker, limited) == 1

    run.signal("paid")

    assert (permits_of_a_claim(worker, limited), len(worker.running)) == (0, 1)


@pytest.mark.parametrize("is_closing", [False, True])
def test_unused_permits_are_given_back_soon_or_when_the_worker_stops(stepped, limited, is_closing):
    worker, other = stepped.rounds(), stepped.rounds()
    assert worker.scheduler.allowance(3, 3) == 3
    worker.round(after=0.049)
    assert due_in(worker) == 1

    if is_closing:
        worker.scheduler.close()
    worker.round(after=0 if is_closing else 0.001)

    assert other.scheduler.allowance(3, 3) == 3


@pytest.fixture
def backlog(stepped):
    """A worker with two slots, whose runs `a` and `b` are in their last step."""
    stepped.workflow("flight")
    for id in "abcdef":
        stepped.trip.start(id=id)
        stepped.clock.advance(1)
    worker = stepped.rounds(concurrency=2)
    worker.claim(2)
    worker.add()
    assert worker.scheduler.slots_soon_free() == 0
    worker.commit()
    return worker


@pytest.mark.parametrize(("took", "ahead"), [(0.0049, 1), (0.005, 0)])
def test_runs_are_claimed_ahead_only_after_a_last_step_of_under_5_ms(backlog, took, ahead):
    backlog.clock.advance(took)
    backlog.finish()
    backlog.round()
    backlog.claim(1)

    backlog.add()

    assert backlog.scheduler.slots_soon_free() == ahead


def test_a_run_that_was_claimed_ahead_starts_in_the_commit_that_frees_a_slot(backlog):
    backlog.claim(3, ahead=True)
    backlog.round()
    assert not backlog.writes
    for attempt in backlog.attempts:
        backlog.finish(attempt)

    backlog.add()
    assert backlog.scheduler.slots_soon_free() == 1  # `e` still waits for the other.
    backlog.commit()

    assert backlog.running == ["c flight", "d flight"]


def test_a_run_that_was_claimed_ahead_waits_20_ms_for_a_slot(backlog):
    backlog.claim(1, ahead=True)
    backlog.round(after=0.019)
    assert (len(backlog.held), due_in(backlog)) == (3, 1)
    backlog.finish()

    backlog.round(after=0.001)

    assert (backlog.running, len(backlog.held), due_in(backlog)) == (["b flight"], 1, 480)


def test_a_run_that_is_handed_back_has_no_slot_to_pass_on(backlog):
    backlog.claim(1, ahead=True)
    backlog.clock.advance(0.005)
    backlog.claim(1, ahead=True)
    assert due_in(backlog) == 15

    backlog.round(after=0.015)

    assert (backlog.running, due_in(backlog)) == (["a flight", "b flight"], 5)


def test_a_worker_that_holds_only_a_run_without_a_slot_just_waits_to_hand_it_back(backlog):
    backlog.step()
    backlog.clock.advance(1)
    backlog.claim(1, ahead=True)
    assert due_in(backlog) == 20

    backlog.round()

    assert (backlog.reads, bool(backlog.writes)) == (0, False)


def test_no_more_runs_are_claimed_ahead_than_a_worker_has_slots(backlog):
    backlog.claim(4, ahead=True)
    backlog.finish()

    backlog.add()

    assert backlog.scheduler.slots_soon_free() == 0


def test_no_more_runs_are_claimed_ahead_after_one_was_handed_back(backlog):
    backlog.finish()
    backlog.round()
    backlog.claim(1, ahead=True)
    backlog.round(after=0.02)
    backlog.claim(1)

    backlog.add()

    assert backlog.scheduler.slots_soon_free() == 0


def test_a_lost_run_that_was_claimed_ahead_is_forgotten(backlog):
    [claim] = backlog.claim(1, ahead=True)
    backlog.store.execute("UPDATE {jobs} SET fence = 7 WHERE id = :id", {"id": claim.id})

    backlog.scheduler.lost(claim)
    backlog.round()

    assert (len(backlog.held), due_in(backlog)) == (2, 500)


def test_a_workflow_with_a_rate_limit_claims_nothing_ahead(stepped, limited):
    stepped.workflow("flight", rate_limiter=stepped.trip.settings.rate_limiter, version=2)
    worker, _ = started(stepped, "a")
    worker.step()
    stepped.trip.start()
    worker.claim()

    worker.add()

    assert worker.scheduler.slots_soon_free() == 0
