"""What only PostgreSQL has: row locks, other open transactions, and triggers of its own."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from seawall.core.audit import Actor, NewEntry
from seawall.core.audit.actors import Bulk
from seawall.core.durations import SECOND
from seawall.stores.adapters import adapt
from seawall.stores.joined import JoinedStore
from seawall.work.jobs.claims import Claim, JobResult, PartitionLimits
from seawall.work.jobs.new_job import NewJob
from seawall.work.storage import (
    claims,
    held_slots,
    inserts,
    job_actions,
    locks,
    messages,
    partitions,
    run_deletion,
    runs,
    schedules,
    sweeps,
    workers,
)
from tests.support.servers import until
from tests.support.stores import on
from tests.work.storage.tables import RUNS, Tables, migrate

pytestmark = on("postgres")

ANN = Actor.checked("ann", None)
ENTRY = NewEntry(ANN, "delete", "run", "w", "a")
MINE = claims.Subscription("q", ["t"], "me", 7)
SCHEDULE = schedules.ScheduleRow("s", "q", "s", "t", "d", "", 1, 0, 0, 0, 1)
LATER = 2**62


@pytest.fixture
def db(store):
    migrate(store)
    claims.register(["q"]).run(store)
    return Tables(store)


@pytest.fixture
def other(site):
    with psycopg.connect(site.url) as conn:
        yield conn


def append(job, **more):
    return runs.Append(runs.RunRow(job, 1, 1, 2, "running", 0, None, None, None), "[]", **more)


def test_a_worker_passes_over_every_row_that_is_locked(db, other):
    db.job("ready")
    db.job("partitioned", partition_key="p")
    db.job("due", "delayed", expires_at=1)
    db.job("debounced", "delayed", debounce_key="k", awaited="none", run_at=LATER)
    db.job("running", "running")
    db.job("old", "succeeded")
    db.job("dead", "dead", key="k")
    db.run("late", job={"expires_at": 1})
    db.run("claimed", "running")
    db.run("parked", "delayed")
    db.run("orphan", "succeeded", parent=run_deletion.ORPHAN)
    for job in ("parked", "not started"):
        db.message(job, announced=0)
    db.add("held_slots", queue="q", partition_key="", job="a", worker="me", lease_until=1)
    db.add("lease_extensions", job="a", claim=1, added_at=1, valid_until=1)
    db.do(schedules.insert([SCHEDULE]))
    identity = workers.Identity("w", "", 1, "", None, 1, "", "")
    db.do(workers.register(identity, "x", workers.Activity(0, 0, ""), 0))
    db.set("workers", seen_at=1)
    tables = ("jobs", "runs", "messages", "held_slots", "lease_extensions", "schedules", "workers")
    for table in tables:
        other.execute(db.store.sql_text(f"SELECT FROM {{{table}}} FOR UPDATE"))
    before = [db.rows(table) for table in tables]

    for action in [
        claims.promote("q"),
        claims.claim(MINE, 9, 0),
        claims.release_debounced("q", [("t", "k")]),
        claims.complete([JobResult("running", 1, state) for state in ("succeeded", "dead")]),
        partitions.claim("postgresql", MINE, 9, 0),
        partitions.claim("postgresql", MINE._replace(partitions=PartitionLimits(1, True)), 9, 0),
        sweeps.sweep("q", 0),
        sweeps.release_late_runs(RUNS),
        locks.extend_leases({}),
        held_slots.replace("q", "me", [], 1),
        inserts.add("q", [NewJob("new", "t", "", None, "k", 0, 0, None)]),
        runs.append_claimed([append("claimed", seen=0)]),
        runs.append_from_outside(append("parked"), True, may_wait=False),
        messages.announce(["parked", "not started"]),
        schedules.update([SCHEDULE]),
        schedules.release([("s", "d")]),
        schedules.delete([SCHEDULE]),
        workers.prune(),
        lambda store: run_deletion.prune(store, ("none", 1)),
        lambda store: job_actions.apply_to_state(store, "retry", "q", "dead", ANN),
    ]:
        db.do(action)

    assert [db.rows(table) for table in tables] == before
    results = [JobResult(id, 1, "ready") for id in ("running", "gone")]
    assert db.do(claims.hand_back(results)) == results[:1]
    assert db.do(claims.set_progress([("running", 1, "1"), ("gone", 1, "1")])) == {"running"}
    claim = Claim("running", 1, 1, "t", None, None, None, False, LATER)
    assert db.do(claims.renew, {claim: SECOND}) == ([], [])
    assert db.rows("lease_extensions", "job") == ["a", "running"]


def test_an_action_waits_for_a_locked_row_and_then_sees_what_became_of_it(db, other):
    def after(sql, action, *args):
        other.execute(db.store.sql_text(sql))
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(db.do, action, *args)
            until(lambda: result.done() or db.store.read("SELECT FROM pg_locks WHERE NOT granted"))
            other.commit()
        return result.result()

    def lock(id):
        return f"SELECT FROM {{jobs}} WHERE id = '{id}' FOR UPDATE"

    def move(id, state):
        return f"UPDATE {{jobs}} SET state = '{state}' WHERE id = '{id}'"

    for id in "ab":
        db.job(id)
    another_claim = f"SELECT FROM {{served_queues}} FOR UPDATE; {move('a', 'running')}"
    assert after(another_claim, claims.claim(MINE._replace(max_running=1), 1, 0)) == []
    assert after(move("b", "running"), job_actions.apply, "delete", "q", [("b", None)], ANN) == {}

    db.add("queues", name="q", paused=1)
    resume = "UPDATE {queues} SET paused = 0, revision = 1"
    assert after(resume, job_actions.set_paused, "q", False, None, ANN) == (False, False, "1")
    db.do(schedules.insert([SCHEDULE]))
    assert after("SELECT FROM {schedules} FOR UPDATE", schedules.update_audited(SCHEDULE, ENTRY))

    db.run("run", "running")
    assert after(lock("run"), runs.append_from_outside(append("run"), False))
    after(move("run", "delayed"), messages.send_signal("run", "n", None, None, "1", may_lock=True))
    assert dict(db.rows("jobs", "id, state"))["run"] == "ready"
    take = f"{lock('run')}; UPDATE {{messages}} SET taken_at = 1"
    assert after(take, messages.lock_for_signal("run", "n")) == (2, 0)

    for locked in ("parent", "child"):
        db.run("parent", "succeeded", status="completed")
        db.run("child", "succeeded", status="completed", parent="parent")
        assert after(lock(locked), run_deletion.delete, "parent", None, ENTRY)
        assert db.rows("runs", "job") == ["run"]


def test_a_message_to_a_locked_or_claimed_run_is_left_to_be_announced(db, other):
    for id, state in {"a": "running", "claimed": "running", "free": "delayed"}.items():
        db.run(id, state)
    db.run("locked", "delayed")
    other.execute(db.store.sql_text("SELECT FROM {jobs} WHERE id = 'locked' FOR UPDATE"))
    targets = ("claimed", "free", "locked")
    sent = [messages.NewMessage(job, "report", "s", None, "1", False) for job in targets]

    written = db.do(runs.append_claimed([append("a", messages=sent)]))

    assert written == ({"a"}, {"claimed", "locked"})
    assert list(db.do(messages.find_unannounced)) == [{"claimed", "locked"}]
    assert db.do(messages.announce(targets)) == {"claimed", "locked"}
    assert db.store.read("SELECT id FROM {jobs} WHERE state = 'ready'") == [("free",)]


def test_a_stale_turn_is_deleted_only_once_no_producer_holds_it(db, other):
    db.add("partitions", queue="q", name="p", source=0, turn_at=0)
    other.execute(db.store.sql_text("SELECT FROM {partitions} FOR KEY SHARE"))
    assert db.do(partitions.delete_stale_turns(MINE, 9)) == 0

    other.commit()
    assert db.do(partitions.delete_stale_turns(MINE, 9)) == 1


def test_a_worker_locks_only_the_rows_that_it_works_on(db, other):
    db.do(claims.register(["r"]))
    for id in ("a", "bystander"):
        db.job(id, "running")
    uncommitted = JoinedStore(db.store, adapt(other), adapt(other))

    claims.complete([JobResult("a", 1, "succeeded")]).run(uncommitted)
    claims.claim(MINE._replace(max_running=9), 1, 0).run(uncommitted)

    assert db.store.read("SELECT id FROM {jobs} {skip_locked}") == [("bystander",)]
    assert db.store.read("SELECT name FROM {served_queues} {skip_locked}") == [("r",)]


def test_the_promises_of_an_open_transaction_add_up_in_their_own_queue(db, other):
    [xid] = other.execute("SELECT CAST(pg_current_xact_id() AS TEXT)").fetchone()
    db.do(inserts.promise("r", 9, xid))

    assert [db.do(inserts.reserve("q", count, 5, xid)) for count in (2, 2, 2, 1)] == [1, 1, 0, 1]
    assert db.rows("queue_promises", "queue, jobs") == [("q", 5), ("r", 9)]


def test_an_action_in_a_transaction_promises_room_only_for_the_jobs_that_it_retries(db, other):
    for id in "abc":
        db.job(id, "dead")
    db.job("elsewhere", "dead", queue="r")
    db.do(job_actions.apply, "retry", "r", [("elsewhere", None)], ANN)
    db.add("queue_depths", name="q", held=1, recount_at=0)
    joined, bulk = JoinedStore(db.store, adapt(other), adapt(other)), Bulk("token", {})

    job_actions.apply(joined, "delete", "q", [("a", None)], ANN._replace(bulk=bulk))
    assert db.store.read("SELECT held FROM {queue_depths} {skip_locked}") == [(1,)]
    job_actions.apply(joined, "retry", "q", [("b", None), ("c", None)], ANN)

    assert db.rows("queue_promises", "queue, jobs") == [("q", 2)]


def test_a_job_joins_the_end_of_its_partition_even_if_the_clock_was_set_back(db):
    def now():
        return db.store.read("SELECT {now}")[0][0]

    began = now()
    db.job("timed", "delayed", partition_key="p")
    [at] = db.rows("jobs", "partition_position")
    assert began <= at <= now()
    assert db.rows("partitions", "name") == [""]

    db.job("ahead", "delayed", partition_key="p", partition_position=LATER)
    db.job("dead", "dead", partition_key="p", partition_position=0)
    db.job("last", partition_key="p")
    db.set("jobs", "id = 'dead'", state="ready", finished_at=None)

    positions = [(at, "timed"), (LATER, "ahead"), (LATER + 1, "last"), (LATER + 2, "dead")]
    assert db.rows("jobs", "partition_position, id") == positions
    assert db.rows("partitions", "name") == ["", "p"]


def test_removing_a_delayed_job_gives_a_turn_and_keeps_the_callers_search_path(db, other):
    for name in "ab":
        db.job(name, "delayed", partition_key=name)
    before = other.execute("SHOW search_path").fetchone()

    other.execute(db.store.sql_text("UPDATE {jobs} SET state = 'cancelled' WHERE id = 'a'"))
    other.execute(db.store.sql_text("DELETE FROM {jobs} WHERE id = 'b'"))
    other.commit()

    assert db.rows("partitions", "name") == ["", "a", "b"]
    assert other.execute("SHOW search_path").fetchone() == before
