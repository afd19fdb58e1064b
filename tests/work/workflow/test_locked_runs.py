"""The rounds of a worker whose run is locked, or whose message is for a run that is claimed."""

import pytest

from seawall.core.durations import MILLISECOND
from seawall.work.storage import locks, runs
from seawall.work.storage.operations import Operation
from tests.support.notifications import record_notifications
from tests.work.workflow.rounds import started
from tests.work.workflow.shop import kinds


@pytest.fixture
def locked(monkeypatch):
    """The ids of the runs that count as locked. SQLite itself has no locks on rows."""
    ids, append, find = set(), runs.append_claimed, locks.find_locked

    def jobs(_rows=None):
        return {f"workflow:trip:{id}" for id in ids}

    def append_to_others(appends):
        return append([each for each in appends if each.summary.job not in jobs()])

    monkeypatch.setattr(runs, "append_claimed", append_to_others)
    monkeypatch.setattr(locks, "find_locked", lambda wanted: find(wanted)._replace(result=jobs))
    return ids


def extensions(shop):
    return shop.store.read("SELECT job FROM {lease_extensions}")


def test_a_locked_run_only_asks_whether_the_lock_has_ended(stepped, locked):
    stepped.workflow()
    stepped.step("flight", group="g", complete_by=0.1)
    stepped.step("confirm", group="g", signal="paid")
    worker, run = started(stepped, "a")
    locked.add("a")
    worker.step()
    worker.round()
    assert (worker.scheduler.due_in(), worker.scheduler.spare()) == (2 * MILLISECOND, 1)

    worker.round(after=0.5)
    assert (worker.reads, bool(worker.writes)) == (1, False)
    assert worker.scheduler.due_in() == 62.5 * MILLISECOND
    assert extensions(stepped) == [("workflow:trip:a",)]

    locked.clear()
    worker.round(after=0.1)
    worker.round()
    assert (kinds(run)[-1], worker.scheduler.due_in()) == ("step_succeeded", None)


def test_a_locked_run_uses_a_slot_for_each_attempt_that_still_runs(stepped, locked):
    stepped.workflow()
    for name in "wxyz":
        stepped.step(name, group="g")
    worker, _ = started(stepped, "a", concurrency=4)
    locked.add("a")

    worker.finish()
    worker.attempts[0].timed_out = True
    worker.round(), worker.round()

    assert worker.free() == 2


def test_a_rejected_write_to_a_run_that_is_not_locked_is_made_again_at_once(stepped, locked):
    stepped.workflow("flight", "hotel")
    worker, *_ = started(stepped, "a", "b")
    locked.update("ab")
    worker.step()
    locked.remove("b")

    worker.round()

    assert (worker.running, extensions(stepped)) == (["b hotel"], [("workflow:trip:a",)])


def test_a_locked_run_that_was_claimed_ahead_is_not_handed_back_again_and_again(stepped, locked):
    stepped.workflow("flight").start(id="a")
    worker = stepped.rounds()
    worker.claim(ahead=True)
    locked.add("a")

    worker.round(after=0.02), worker.round()

    assert worker.scheduler.due_in() == 2 * MILLISECOND


@pytest.mark.parametrize("rounds", [0, 1], ids=["rejected", "found locked"])
def test_a_locked_run_that_is_claimed_anew_is_freed_from_its_earlier_claim(stepped, locked, rounds):
    stepped.workflow("flight", "hotel")
    worker, _ = started(stepped, "a")
    locked.add("a")
    worker.step()
    for _ in range(rounds):
        worker.round()
    stepped.store.execute("UPDATE {jobs} SET state = 'ready'")

    worker.claim()
    worker.add()

    assert worker.scheduler.spare() == 0
    worker.join()


@pytest.fixture
def reporter(stepped, monkeypatch):
    """A worker whose item has just reported to a parent that another worker has claimed."""
    append = runs.append_claimed

    def as_on_postgres(appends):
        write, sent = append(appends), {it.job for each in appends for it in each.messages}
        return Operation(
            [*write.statements, ("UPDATE {messages} SET announced = 0", {})],
            lambda rows: write.result(rows[:-1])._replace(unannounced=sent),
        )

    monkeypatch.setattr(runs, "append_claimed", as_on_postgres)
    stepped.workflow()
    stepped.step("pay", group="g", each=lambda ctx: [1, 2])
    stepped.step("slow", group="g")
    parent, _ = started(stepped, "a", id="other")
    parent.finish()
    parent.round()
    worker = stepped.rounds()
    worker.start(1)
    worker.step()
    return worker


def parents_state(shop, new=None):
    change = "UPDATE {jobs} SET state = coalesce(:new, state) WHERE id = 'workflow:trip:a'"
    return shop.store.execute(f"{change} RETURNING state", {"new": new})[0][0]


def test_a_claimed_run_that_was_sent_a_message_is_woken_once_it_is_parked(stepped, reporter):
    reporter.round()
    assert reporter.scheduler.due_in() == 2 * MILLISECOND
    notified = record_notifications(stepped.store)
    parents_state(stepped, "delayed")
    reporter.round(after=0.001)
    assert not reporter.writes

    reporter.round(after=0.001)

    assert (parents_state(stepped), notified()) == ("ready", ["workflow:trip"])
    assert reporter.scheduler.due_in() is None


def test_a_worker_tries_less_and_less_often_for_a_second_after_its_last_message(reporter):
    waits = []
    for seconds in (0.08, 0.92, 0.1):
        reporter.round(after=seconds)
        waits.append(reporter.scheduler.due_in())

    assert waits == [10 * MILLISECOND, 100 * MILLISECOND, None]


def test_a_new_message_is_tried_again_soon_even_if_an_old_one_is_given_up_on(reporter):
    reporter.round(after=0.8)
    reporter.start(1)
    assert reporter.scheduler.due_in() == 100 * MILLISECOND
    reporter.round(after=0.05)
    assert reporter.scheduler.due_in() == 50 * MILLISECOND
    reporter.finish()
    reporter.clock.advance(0.2)
    reporter.add()
    reporter.clock.advance(0.001)

    reporter.commit()

    assert reporter.scheduler.due_in() == 2 * MILLISECOND
