"""How much of the store a worker reads to continue a run, and what it keeps of parents."""

import pytest

import seawall
from seawall import events
from seawall.work.storage.runs import CHECKPOINT
from seawall.work.workflow import checkpoints, supervisor
from tests.support.calls import record
from tests.work.workflow.rounds import started
from tests.work.workflow.shop import attempts, kinds


def declare_parent(shop):
    """A run's input is the number of its child runs, which no worker runs."""
    child = shop.workflow("pack", name="shipping")
    shop.workflow().child(child, each=lambda ctx: range(ctx.input), max_running=1)


def park(worker, shop, children, ids):
    runs = [shop.trip.start(children, id=id) for id in ids]
    worker.start()
    worker.step()
    return runs


@pytest.mark.parametrize(("children", "first_page"), [(63, CHECKPOINT), (64, 2)])
def test_of_a_large_parent_only_the_new_pages_are_read(stepped, children, first_page):
    declare_parent(stepped)
    worker = stepped.rounds()
    [run] = park(worker, stepped, children, "a")
    run.cancel()

    worker.start()

    assert (worker.journals, worker.may_be_large) == ([("a", first_page)], True)
    assert kinds(run)[-3:] == ["run_cancelled", "run_compensating", "children_told"]


@pytest.mark.parametrize(("signals", "is_kept"), [(58, False), (59, True)])
def test_a_parent_with_64_entries_counts_as_large(stepped, signals, is_kept):
    declare_parent(stepped)
    stepped.step("confirm", signal="paid")
    worker = stepped.rounds()
    [run] = park(worker, stepped, 1, "a")
    for _ in range(signals + 1):
        run.signal("paid")
    worker.start()
    run.cancel()

    worker.start()

    assert worker.journals == [("a", 4 if is_kept else CHECKPOINT)]


def test_a_parent_that_was_woken_for_nothing_is_still_kept(stepped):
    declare_parent(stepped)
    worker = stepped.rounds()
    park(worker, stepped, 64, "a")

    for _ in range(2):
        stepped.store.execute("UPDATE {jobs} SET state = 'ready'")
        worker.start()

    assert worker.journals == [("a", 2)]


def test_only_the_latest_32_parents_are_kept(stepped):
    declare_parent(stepped)
    worker = stepped.rounds()
    for ids in (["first"], range(32)):
        park(worker, stepped, 64, ids)
    stepped.store.execute("UPDATE {jobs} SET state = 'ready'")

    worker.start()

    assert [id for id, page in worker.journals if page == CHECKPOINT] == ["first"]


def test_a_kept_parent_is_not_taken_for_a_later_run_with_its_id(stepped):
    declare_parent(stepped)
    worker = stepped.rounds()
    park(worker, stepped, 64, "a")
    stepped.store.batch([(f"DELETE FROM {{{it}}}", {}) for it in ("jobs", "runs", "journal")])
    stepped.clock.advance(1)
    [run] = park(stepped.rounds(id="other"), stepped, 1, "a")
    run.cancel()

    worker.start()
    assert not worker.writes
    worker.round()

    assert (worker.journals, kinds(run)[-1]) == ([("a", CHECKPOINT)], "children_told")


@pytest.fixture
def polled(stepped):
    """A worker, and a function that has the step of its run ask to come back."""
    stepped.workflow("poll").start(id="a")
    worker = stepped.rounds()

    def poll():
        stepped.clock.advance(1)
        worker.start()
        worker.finish(error=seawall.Later(1))
        worker.round()
        return stepped.store.read(f"SELECT at FROM {{journal}} WHERE base = {CHECKPOINT}")

    return worker, poll


def test_a_checkpoint_is_stored_once_in_35_entries_of_a_run_with_one_step(polled):
    _, poll = polled

    found = [poll() for _ in range(35)]

    assert found == [[]] * 16 + [[(35,)]] * 18 + [[(71,)]]


def test_a_checkpoint_of_another_release_is_ignored(stepped, polled, monkeypatch):
    (worker, poll), run = polled, stepped.trip.get("a")
    while not poll():
        pass
    monkeypatch.setattr(checkpoints, "_FORMAT", ["another"])
    stepped.clock.advance(1)

    worker.start()
    worker.round()
    assert (worker.journals, worker.running) == ([("a", 0)], ["a poll"])

    stepped.clock.advance(20)
    assert supervisor.sweep(stepped.store, None, "other") == 1
    assert kinds(run)[-2:] == ["step_lost", "run_recovered"]


def test_a_long_journal_is_read_in_several_rounds(stepped):
    stepped.workflow("flight")
    stepped.step("pay", approval="ok")
    worker, run = started(stepped, "a")
    worker.step()
    run.approve("ok")
    worker.claim()
    pages = []

    while not worker.running:
        worker.round(max_bytes=1)
        pages += [page for _, page in worker.journals]

    assert (pages, worker.running) == ([CHECKPOINT, 1, 2, 4], ["a pay"])


def test_a_run_whose_signal_did_not_fit_into_a_read_waits_for_the_next(stepped):
    stepped.workflow()
    stepped.step("pay", signal="paid")
    worker, *runs = started(stepped, "a", "b")
    for run in runs:
        run.signal("paid", "x" * 3000)
    worker.claim()

    for running in (["a pay"], ["a pay", "b pay"]):
        worker.round(max_bytes=4000)
        assert (worker.running, len(worker.held)) == (running, 2)


def test_a_takeover_is_reported_once_however_often_the_journal_is_read(stepped):
    heard = record(stepped.workflow("flight", retry=attempts(2)), events.RunRecovered)
    started(stepped, "a", id="dead")
    stepped.clock.advance(20)
    supervisor.sweep(stepped.store, None, "me")
    worker = stepped.rounds()
    worker.claim()
    worker.add()
    worker.scheduler.round_failed()

    worker.round()

    assert worker.running == ["a flight"]
    worker.join()
    assert len(heard) == 1


def test_a_run_that_was_deleted_under_its_claim_is_let_go(stepped, caplog):
    stepped.workflow("flight")
    worker, _ = started(stepped, "a")
    stepped.store.batch([(f"DELETE FROM {{{it}}}", {}) for it in ("jobs", "runs", "journal")])

    worker.round(after=0.5)
    worker.round()

    assert (worker.held, worker.running, caplog.messages) == ([], [], [])


def fan_out(shop, *ids):
    """Returns the worker that has stored the items of these runs, two of each."""
    shop.workflow("first")
    shop.step("pay", each=lambda ctx: [1, 2])
    worker, *_ = started(shop, *ids)
    worker.step()
    worker.step()
    return worker


def test_the_worker_that_listed_the_items_reads_nothing_for_them(stepped):
    worker = fan_out(stepped, "a")

    worker.start()

    assert (worker.running, worker.reads) == (["a pay"] * 2, 0)


def test_another_worker_reads_the_parent_once_and_only_as_far_as_its_list(stepped):
    fan_out(stepped, "a")
    stepped.trip.get("a").cancel()
    stepped.store.execute("UPDATE {jobs} SET state = 'dead' WHERE id = 'workflow:trip:a'")
    worker, pages = stepped.rounds(id="other"), []
    worker.claim(1)
    while not worker.running:
        worker.round(max_bytes=1)
        pages += [page for _, page in worker.journals]

    worker.start()

    assert (pages, worker.reads) == ([0, 1, 2, 4], 0)
    assert [each.context.results for each in worker.attempts] == [{"first": "FIRST"}] * 2


def test_each_fan_out_of_a_run_has_its_own_view_of_the_results(stepped):
    stepped.workflow()
    for name in ("pay", "mail"):
        stepped.step(name, each=lambda ctx: [1])
    worker, _ = started(stepped, "a")
    for _ in range(2):
        worker.step()
        worker.start()
    worker.step()
    other = stepped.rounds(id="other")

    other.start()

    assert [(it.name, it.context.results) for it in other.attempts] == [("mail", {"pay": ["PAY"]})]


def test_the_parents_whose_items_were_run_last_are_kept(stepped):
    worker = fan_out(stepped, *(f"{n:02}" for n in range(32)))
    worker.start(1)
    assert worker.running == ["00 pay"]
    worker.step()
    stepped.trip.start(id="new", priority=1)
    worker.start(1)
    worker.step()
    worker.step()

    worker.start()

    assert [id for id, page in worker.journals if page == 0] == ["01"]


def test_an_item_whose_parent_is_missing_is_let_go_and_holds_up_no_other(stepped, caplog):
    fan_out(stepped, "a", "b")
    stepped.store.execute("DELETE FROM {journal} WHERE job = 'workflow:trip:a'")
    worker = stepped.rounds(id="other")

    worker.start()

    assert (worker.running, len(worker.held)) == (["b pay"] * 2, 2)
    assert caplog.text.count("cannot be read") == 2
