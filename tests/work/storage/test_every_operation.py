"""What holds for all operations: both engines agree, reads are sent as reads, and cost is local.

The tables have two rows of every kind. Where a subquery gives several rows in place of one, SQLite
takes the first, and PostgreSQL fails.
"""

from seawall.stores.postgres import PostgresStore
from seawall.work.jobs.claims import JobResult, PartitionLimits
from seawall.work.jobs.new_job import NewJob
from seawall.work.storage import (
    claims,
    inserts,
    jobs,
    loads,
    messages,
    outlook,
    partitions,
    plans,
    run_deletion,
    run_search,
    runs,
    schedules,
    sweeps,
)
from tests.support.stores import on
from tests.work.storage.tables import NOW, RUNS, STATES, TERM, Tables, migrate

SPAN = claims.QueueRange("q", RUNS)
MINE = claims.Subscription("q", ["ready", "partitioned", "delayed"], "me", 7)
ORDERED = MINE._replace(tasks=["partitioned"], partitions=PartitionLimits(1, True))
WORKFLOW = MINE._replace(queue=RUNS, tasks=["p"])


def fill(db):
    db.do(claims.register(["q", RUNS]))
    db.elect()
    for n in (1, 2):
        for state in STATES:
            times = {"run_at": n, "expires_at": NOW + 1 - (state == "delayed")}
            db.job(f"{state} {n}", state, task=state, **times)
        for name in "ab":
            place = {"partition_key": name, "partition_position": n}
            db.job(f"{name} {n}", task="partitioned", run_at=n, **place)
        db.job(f"c {n}", task=MINE.tasks[n - 1], partition_key="c", partition_position=n)
        db.add("partitions", queue="q", name="a", source=2**60 + n, turn_at=n)
        db.job(f"earlier {n}", "running", debounce_key="k", lease_until=1)
        db.add("lease_extensions", job="earlier 1", claim=1, added_at=NOW, valid_until=NOW + 1)
        db.run(f"late {n}", job={"expires_at": 1, "run_at": n})
        db.page("begun", n - 1)
        db.plan(f"old {n}", outline="old")
        db.run(f"parked {n}", "delayed", plan=f"old {n}")
        db.run(f"ended {n}", "succeeded", plan="old 1", status="completed", ended_at=n)
        db.run(f"child {n}", "running", parent="ended 1", parent_step="s", item=n)
        for job in ("parked 1", "child 1"):
            db.message(job, announced=0, data="1")
        db.message("never started", sent_at=n)
    db.run("begun")
    db.job("debounced", "delayed", debounce_key="k")


def reads():
    return [
        claims.probe(),
        claims.find_waiting(SPAN, 9, True),
        claims.completed_earlier([JobResult("running 1", 1, "dead")], "me"),
        claims.held_by("you", SPAN),
        sweeps.find_queues_to_sweep(SPAN, [("q", 0)]),
        sweeps.find_late_runs([RUNS]),
        *(sweeps.has_work([MINE._replace(tasks=[task])]) for task in STATES[:4]),
        sweeps.has_work([ORDERED]),
        *(outlook.read(each) for each in (MINE, ORDERED, WORKFLOW)),
        partitions.has_turn(ORDERED),
        runs.read([("begun", 0)], 9),
        messages.waiting(["parked 1"]),
        plans.find_conflicts([plans.PlanRow("w", "new", 1, "", 0)]),
        plans.find_expired_or_overdue(0, 0),
        schedules.read_all(),
        schedules.read_one("s"),
        schedules.read_pending(["q"], 0),
        plans.stranded,
        lambda store: list(messages.find_unannounced(store)),
        jobs.queue_names,
        lambda store: jobs.stats(store, ["q"]),
        lambda store: jobs.largest_partitions(store, "q", 9),
        lambda store: jobs.first_in_partitions(store, "q", ["a"]),
        lambda store: len(jobs.in_state(store, "q", "dead", 9)),
        lambda store: loads.of_queues(store, ["q", RUNS]),
        lambda store: run_search.children_of(store, "ended 1", None, None),
    ]


def writes():
    def from_partitions(store, subscription):
        claimed = partitions.claim(store.engine, subscription, 99, 0).run(store).claims
        return [each.id for each in claimed]

    return [
        claims.promote("q"),
        lambda store: [each.id for each in claims.claim(WORKFLOW, 1, 9).run(store)],
        partitions.postpone("q", {"a": 0}),
        lambda store: from_partitions(store, ORDERED),
        lambda store: from_partitions(store, MINE),
        inserts.add("q", [NewJob("new", "t", "", None, "k", 0, 0, None)]),
        sweeps.sweep("q", 1),
        messages.announce(["parked 1", "child 1"]),
        lambda store: run_deletion.prune(store, TERM),
    ]


def in_order(result):
    """Sorts the lists in `result`, because most queries promise no order."""
    if isinstance(result, list):
        return sorted(map(in_order, result), key=repr)
    return tuple(map(in_order, result)) if isinstance(result, tuple) else result


@on("postgres")
def test_postgresql_gives_the_same_results_as_sqlite(db, site, monkeypatch):
    monkeypatch.setitem(PostgresStore._dialect.macros, "now", f"CAST({NOW} AS BIGINT)")
    server = Tables(site.connect())
    migrate(server.store)
    fill(db), fill(server)

    for number, action in enumerate(reads() + writes()):
        assert in_order(server.do(action)) == in_order(db.do(action)), number

    for table, columns in [("jobs", "id, state, rank, run_at"), ("messages", "job, announced")]:
        assert server.rows(table, columns) == db.rows(table, columns)


def test_no_read_is_sent_as_a_write(db):
    fill(db)
    sent = db.writes()

    for action in reads():
        db.do(action)

    assert sent == []


def test_no_operation_reads_other_queues_other_workflows_or_taken_messages(db):
    crowd, steps = 2000, []
    fill(db)
    for state in ("ready", "delayed", "dead"):
        finished = "1" if state == "dead" else "NULL"
        db.crowd(
            crowd,
            state,
            queue="'z'",
            partition_key="'p'",
            finished_at=finished,
            partition_position=1,
        )
    run = {"workflow": "'z'", "plan": "''", "status": "''", "length": 1, "writer": "''"}
    db.repeat("runs", crowd, job="n", started_at=1, updated_at=1, **run)
    db.plan(workflow="z")
    db.repeat("messages", crowd, job="'parked 1'", kind="'signal'", name="n", sent_at=1, taken_at=1)
    db.repeat("messages", crowd, job="n", kind="'signal'", name="''", sent_at=NOW)
    for handle in (db.store._reader, db.store._writer):
        handle.connection.set_progress_handler(lambda: steps.append(1), 10)

    for number, action in enumerate(reads() + writes()):
        steps.clear()
        db.do(action)
        # Passing over a row takes at least three of SQLite's instructions.
        assert 10 * len(steps) < 3 * crowd, number
