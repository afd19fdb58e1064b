"""Takeover, fencing, and writes whose reply is lost."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import seawall
from seawall import events
from seawall.stores import leases
from seawall.work import RunNotFound
from seawall.work.storage import plans, run_deletion, runs
from seawall.work.workflow import journal, supervisor
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.state import RunState
from tests.support.calls import eventually, record
from tests.support.claims import Claimer, intercept
from tests.support.servers import until
from tests.support.stores import on
from tests.work.workflow.shop import Shop, attempts, kinds

HOUR = 3600 * 10**9


class Zombie:
    """A worker that claims a run, and then does only what the test has it do."""

    def __init__(self, trip, lease=HOUR):
        self.trip, self.lease = trip, lease
        claimer = Claimer(
            trip.store, "workflow:trip", [trip.plan_version.plan.task], "zombie", lease
        )
        [self.claim], _ = claimer.exchange(1)

    def decide(self):
        stored = journal.require(self.trip.store, self.claim.id)
        plan, state = self.trip.plan_version.plan, RunState.of(stored.entries)
        decision = Decision(plan, state, stored.now, "zombie", seawall.Clock())
        decision.advance()
        return decision

    def commit(self, decision):
        append = journal.claimed_write(self.claim, decision, self.lease)
        return bool(runs.append_claimed([append]).run(self.trip.store).accepted)


def supervising(store):
    return seawall.LeaderElection(supervisor.ELECTION, store).lead()


@pytest.mark.parametrize(("allowed", "status"), [(2, "completed"), (1, "compensated")])
def test_an_expired_run_is_retried_or_undone(shop, allowed, status):
    trip = shop.workflow("flight", retry=attempts(allowed))
    heard, run, zombie = record(trip, events.RunRecovered), trip.start(), Zombie(trip, lease=1)
    assert zombie.commit(zombie.decide())

    shop.work()

    assert run.status == status
    assert kinds(run)[1:4] == ["step_started", "step_lost", "run_recovered"]
    assert [event.reason for event in heard] == ["the worker zombie died, froze or lost the store"]


def test_an_overdue_step_is_taken_from_a_worker_that_still_renews(shop, monkeypatch):
    monkeypatch.setattr(supervisor, "LEEWAY", 0)
    trip = shop.workflow("flight", complete_by="1ms")
    run, zombie = trip.start(), Zombie(trip)
    zombie.commit(zombie.decide())

    with supervising(shop.store) as term:
        eventually(lambda: supervisor.sweep(shop.store, term, "me"))

    assert kinds(run)[2:] == ["step_timed_out", "run_recovered"]


def test_a_worker_stands_in_for_a_run_that_the_supervisor_neglects(shop):
    run = shop.workflow("flight").start()
    Zombie(shop.trip, lease=0)
    with supervising(shop.store):
        shop.store.execute("UPDATE {jobs} SET lease_until = {now}")
        assert supervisor.sweep(shop.store, None, "me") == 0
        shop.store.execute("UPDATE {jobs} SET lease_until = 0")

        shop.work()

    assert run.status == "completed"
    assert "taken back by a stand-in" in run.record().timeline()


def test_the_first_step_does_not_run_beside_the_first_election(shop, monkeypatch):
    acquire = leases.LeaseHandle.acquire
    monkeypatch.setattr(supervisor, "_SETTLES_WITHIN", HOUR)
    monkeypatch.setattr(leases.LeaseHandle, "acquire", lambda *a: time.sleep(0.2) or acquire(*a))
    shop.workflow("flight")
    shop.does["flight"] = lambda ctx: [each.name for each in seawall.leaders(shop.store)]

    assert shop.run().record().results == {"flight": [supervisor.ELECTION]}


def test_a_healthy_run_is_left_alone(shop):
    shop.workflow("flight").start()
    zombie = Zombie(shop.trip)
    zombie.commit(zombie.decide())

    with supervising(shop.store) as term:
        assert supervisor.sweep(shop.store, term, "me") == 0


def test_a_lease_that_is_renewed_during_the_sweep_is_kept(shop, monkeypatch):
    shop.workflow("flight").start()
    Zombie(shop.trip, lease=0)
    found = plans.find_expired_or_overdue(0, 0).run(shop.store)
    earlier = plans.find_expired_or_overdue(0, 0)._replace(result=lambda _: found)
    monkeypatch.setattr(plans, "find_expired_or_overdue", lambda *_: earlier)
    shop.store.execute("UPDATE {jobs} SET lease_until = {now} + :hour", {"hour": HOUR})

    with supervising(shop.store) as term:
        assert found
        assert supervisor.sweep(shop.store, term, "me") == 0


def test_a_deposed_supervisor_changes_nothing(shop):
    trip = shop.workflow("flight", retention=0)
    with supervising(shop.store) as term_expired:
        finished, run = shop.run(), trip.start()
    Zombie(trip, lease=0)

    with supervising(shop.store) as term:
        assert supervisor.sweep(shop.store, term_expired, "old") == 0
        run_deletion.prune(shop.store, (term_expired.name, term_expired.fence))
        assert (kinds(run), finished.status) == (["run_started"], "completed")

        assert supervisor.sweep(shop.store, term, "new") == 1


def test_a_supervisor_whose_term_has_expired_changes_nothing_even_with_no_successor(shop):
    shop.workflow("flight").start()
    Zombie(shop.trip, lease=0)

    with supervising(shop.store) as term:
        shop.store.execute("UPDATE {leases} SET expires_at = 0")

        assert supervisor.sweep(shop.store, term, "me") == 0


def test_a_worker_whose_run_was_taken_cannot_write(shop):
    run = shop.workflow("flight").start()
    zombie = Zombie(shop.trip, lease=0)
    with supervising(shop.store) as term:
        supervisor.sweep(shop.store, term, "me")

    assert not zombie.commit(zombie.decide())
    Zombie(shop.trip)
    assert not zombie.commit(zombie.decide())
    assert kinds(run) == ["run_started", "run_recovered"]


def test_a_run_is_not_parked_past_an_approval_that_it_has_not_seen(shop):
    shop.workflow()
    shop.step("pay", approval="manager")
    run, zombie = shop.trip.start(), Zombie(shop.trip)
    parking = zombie.decide()

    run.approve("manager")

    assert not zombie.commit(parking)
    assert zombie.decide().state.running


def test_only_finished_runs_are_deleted_after_their_retention(shop):
    trip = shop.workflow("flight", retention=0)
    with supervising(shop.store) as term:
        finished = shop.run()
        shop.does = {"flight": ValueError(), "undo flight": ValueError()}
        stuck, pending = shop.run(), trip.start()

        run_deletion.prune(shop.store, (term.name, term.fence))

    assert (stuck.status, pending.status) == ("needs_attention", "pending")
    with pytest.raises(RunNotFound):
        finished.record()
    for table in ("{runs}", "{journal}"):
        assert shop.store.read(f"SELECT count(DISTINCT job) FROM {table}") == [(2,)]


def test_a_run_that_is_reopened_during_the_pruning_is_kept(shop, monkeypatch):
    shop.workflow("flight", retention=0)
    batch = shop.store.batch

    def reopening(statements, **options):
        if any("DELETE" in sql for sql, _ in statements):
            monkeypatch.undo()
            run.compensate()
        return batch(statements, **options)

    with supervising(shop.store) as term:
        run = shop.run()
        monkeypatch.setattr(shop.store, "batch", reopening)

        run_deletion.prune(shop.store, (term.name, term.fence))

    assert run.status == "compensating"


def test_a_supervisor_that_hangs_is_replaced(shop, monkeypatch):
    monkeypatch.setattr(supervisor, "_HUNG_AFTER", 300_000_000)
    monkeypatch.setattr(supervisor, "LEASE", 500_000_000)
    sweep, hung = supervisor.sweep, []

    def hanging(store, term, by, is_own):
        if term is None:
            return 0
        hung.append(by)
        return shop.gate.wait(60) if by == hung[0] else sweep(store, term, by, is_own)

    monkeypatch.setattr(supervisor, "sweep", hanging)
    run = shop.workflow("flight").start()
    Zombie(shop.trip, lease=0)
    with shop.worker(), shop.worker():
        status = run.wait(30)
        shop.gate.set()

    assert status == "completed"


@pytest.mark.parametrize("arrives", [True, False], ids=["reply lost", "request lost"])
def test_a_write_of_unknown_fate_repeats_no_step_and_no_event(shop, monkeypatch, arrives):
    append, seen, bases = runs.append_claimed, set(), []

    def flaky(send):
        if bases[-1] in seen:
            return send()
        seen.add(bases[-1])
        if arrives:
            send()
        raise seawall.StoreUnavailable("injected")

    monkeypatch.setattr(
        runs, "append_claimed", lambda each: bases.append(each[0].summary.base) or append(each)
    )
    intercept(monkeypatch, shop.store, "UPDATE {runs} SET length", flaky)
    heard = record(shop.workflow("flight", "hotel"))

    run = shop.run()

    assert (run.status, shop.calls) == ("completed", ["flight", "hotel"])
    assert "step_late" not in kinds(run)
    assert [event.type for event in heard] == ["STEP_SUCCEEDED"] * 2 + ["RUN_COMPLETED"]


@on("postgres")
def test_a_result_outlives_an_outage(site, store):
    shop = Shop(store)
    run = shop.workflow("flight", "hotel").start()
    shop.does["flight"] = lambda ctx: site.server.kill()
    with shop.worker():
        until(lambda: not site.server.running)
        time.sleep(0.3)
        site.server.start()

        assert run.wait(60) == "completed"
    assert shop.calls == ["flight", "hotel"]


PAUSED_WORKER = """
import os, pathlib, signal, sys, seawall

trip = seawall.Workflow("trip", seawall.connect(), lease="1s")

@trip.step
def hotel(ctx):
    os.kill(os.getpid(), signal.SIGSTOP)
    os.read(0, 1)
    pathlib.Path(sys.argv[1]).touch()

@hotel.undo
def cancel(ctx):
    pathlib.Path(sys.argv[1]).unlink(missing_ok=True)

seawall.Worker(trip).run()
"""


@on("postgres")
def test_a_booking_made_by_a_worker_that_was_paused_does_not_survive(site, store, tmp_path):
    shop, booking = Shop(store), Path(tmp_path, "booking")
    shop.does["undo hotel"] = lambda ctx: booking.unlink(missing_ok=True)
    run = shop.workflow("hotel").start()
    command = [sys.executable, "-c", PAUSED_WORKER, booking]
    with subprocess.Popen(command, env=site.env, stdin=subprocess.PIPE) as paused:
        try:
            os.waitid(os.P_PID, paused.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            with shop.worker():
                assert run.wait(60) == "compensated"
                paused.stdin.close()
                paused.send_signal(signal.SIGCONT)
                until(lambda: "step_late" in kinds(run))

                assert run.wait(60) == "compensated"
        finally:
            paused.kill()
    assert kinds(run).count("undo_succeeded") == 2
    assert not booking.exists()


def test_a_listener_that_hangs_holds_up_no_run(shop):
    shop.workflow("flight", "hotel").subscribe(lambda event: shop.gate.wait(60))
    with shop.worker():
        status = shop.trip.start().wait(30)
        shop.gate.set()

    assert status == "completed"


def test_a_damaged_journal_holds_up_no_other_run(shop, caplog):
    trip = shop.workflow("flight", retry=attempts(2), lease="1s")
    trip.start(id="abandoned")
    Zombie(trip, lease=0)
    trip.start(id="damaged")
    shop.store.execute(
        "INSERT INTO {journal} VALUES ('workflow:trip:damaged', 1, 0, :entries)",
        {"entries": '[["step", "succeeded", "unheard of", null, {}]]'},
    )
    trip.start(id="sound")

    with shop.worker():
        assert {trip.get(name).wait(30) for name in ("abandoned", "sound")} == {"completed"}
    assert "'damaged': cannot be read" in caplog.text


@on("postgres")
def test_no_write_reads_a_whole_table_that_was_small_when_analyzed(store, monkeypatch):
    shop, batch, seen = Shop(store), store.batch, {}
    monkeypatch.setattr(
        store, "batch", lambda sql, **options: seen.update(sql) or batch(sql, **options)
    )
    run = shop.workflow("flight").start()
    Zombie(shop.trip, lease=0)
    shop.work()
    run.compensate()
    monkeypatch.undo()
    store.execute("ANALYZE {jobs}, {runs}, {journal}")

    batched = [sql for sql in seen if "{each" in sql and ("{runs}" in sql or "{journal}" in sql)]
    assert len(batched) >= 7
    for sql in batched:
        plan = [line for (line,) in store.execute("EXPLAIN " + sql, seen[sql])]
        for line, following in zip(plan, [*plan[1:], ""], strict=True):
            if "Scan" in line and re.search(r"__(jobs|runs|journal)\b", line):
                assert "Index Cond" in following, "\n".join(plan)
