"""What the statistics and the dashboard count, how far they count, and how jobs are read."""

import pytest

from seawall.core.durations import SECOND
from seawall.work.storage import job_search, jobs, loads, run_search
from tests.work.storage.tables import NOW, RUNS, STATES

MINUTE_AGO = NOW - 60 * SECOND


@pytest.fixture
def busy(db):
    """Three queues each have a job on both sides of every limit in time."""
    for queue in "qrs":
        for n, (state, columns) in enumerate(
            [
                ("ready", {"run_at": MINUTE_AGO}),
                ("ready", {"run_at": MINUTE_AGO + 1}),
                ("ready", {"task": "u"}),
                ("delayed", {"run_at": NOW - 3, "task": "v"}),
                ("delayed", {"run_at": NOW}),
                ("delayed", {"run_at": NOW + 1}),
                ("running", {"lease_until": NOW - 4, "run_at": MINUTE_AGO}),
                ("running", {"lease_until": NOW}),
                ("running", {"lease_until": NOW + 1}),
                ("succeeded", {"finished_at": MINUTE_AGO}),
                ("succeeded", {"finished_at": MINUTE_AGO + 1, "run_at": MINUTE_AGO}),
                ("succeeded", {}),
                ("dead", {"finished_at": MINUTE_AGO}),
                ("dead", {}),
                ("cancelled", {}),
            ]
        ):
            db.job(f"{queue}{n}", state, queue=queue, **columns)
    db.add("queues", name="q", paused=1, revision=5)
    db.add("queues", name="r", paused=0, revision=6)
    return db


def test_statistics_count_the_last_minute_of_one_queue(busy):
    [rows] = busy.do(jobs.stats, ["q"])

    assert sorted(rows) == [
        ("dead", "", 2, 0, 0),
        ("delayed", "", 3, 0, 0),
        ("lately dead", "", 1, 1, 0),
        ("lately succeeded", "", 2, 1, 0),
        ("paused", "", 1, 0, 0),
        ("ready", "t", 2, 1, 60 * SECOND),
        ("ready", "u", 1, 1, 100),
        ("revision", "", 5, 0, 0),
        ("running", "", 3, 2, 0),
    ]


def test_a_load_has_the_counts_and_the_ages_of_one_queue(busy):
    [rows] = busy.do(loads.of_queues, ["q"])

    assert sorted(rows) == [
        ("dead", "", 2, 0),
        ("delayed", "", 3, 0),
        ("due", "", 2, 3),
        ("paused", "", 1, 0),
        ("revision", "", 5, 0),
        ("running", "", 3, 0),
        ("succeeded", "", 2, 60 * SECOND - 1),
        ("task", "t", 0, 0),
        ("task", "u", 0, 0),
        ("unheld", "", 2, 4),
    ]
    tasks = [("q", "t", 9), ("q", "t", 1), ("q", "v", 9)]
    assert busy.do(loads.of_tasks, tasks) == [(2, 60 * SECOND), (1, 60 * SECOND), (0, None)]


def test_the_load_of_a_workflow_has_its_parked_runs_by_plan_and_its_runs_by_status(db):
    db.run("a", "delayed", status="waiting")
    db.run("b", "delayed", {"run_at": 2**62, "task": "new"}, status="waiting")
    db.run("c")
    db.run("d", "delayed", {"queue": "workflow:other"}, workflow="other")

    [rows] = db.do(loads.of_queues, [RUNS])

    assert [row[1:] for row in rows if row[0] == "delayed task"] == [("new", 1, 0), ("p", 1, 0)]
    statuses = [("waiting", 2), ("running", 1), ("completed", 0)]
    assert db.do(loads.of_workflows, ["w"], list(dict(statuses))) == [statuses]
    assert db.do(run_search.count, ["w", "none"]) == [dict(statuses[:2]), {}]


def test_a_load_counts_only_the_latest_1500_successes(db):
    db.crowd(1501, "succeeded", finished_at=f"{NOW} - n")

    assert ("succeeded", "", 1500, 1500) in db.do(loads.of_queues, ["q"])[0]


@pytest.mark.parametrize(("tasks", "limit"), [(0, 1500), (2, 1500), (3, 1000), (16, 200)])
def test_the_tasks_of_a_queue_share_how_far_they_are_counted(tasks, limit):
    assert loads.limit_per_task([("task",)] * tasks + [("dead",)] * 5) == limit


def test_reading_nothing_costs_no_round_trip():
    store = None
    assert jobs.stats(store, []) == jobs.first_in_partitions(store, "q", []) == []
    assert loads.of_queues(store, []) == loads.of_tasks(store, []) == []
    assert loads.of_workflows(store, [], ["running"]) == run_search.count(store, []) == []


def test_a_queue_is_listed_if_it_has_had_a_worker_or_a_pause_or_has_jobs_that_wait(db):
    for state in STATES:
        db.job(state, state, queue=state)
    db.add("queues", name="paused")
    db.add("served_queues", name="served")

    assert sorted(db.do(jobs.queue_names)) == ["delayed", "paused", "ready", "served"]


def test_partitions_are_counted_by_their_unfinished_jobs(db):
    for n, state in enumerate(["ready"] * 3 + ["delayed"] * 2 + ["running", "dead"]):
        db.job(f"b{n}", state, partition_key="b")
    for name in ("c", "a", ""):
        db.job(name, partition_key=name)
    db.job("elsewhere", queue="r", partition_key="a")
    db.job("finished", "dead", queue="s", partition_key="a")
    a, b, c = ("a", 1, 0, 0), ("b", 3, 2, 1), ("c", 1, 0, 0)

    assert db.do(jobs.largest_partitions, "q", 2) == [b, a]
    assert db.do(job_search.count_partitions, "q", "") == ([a, b, c], False)
    assert db.do(job_search.count_partitions, "q", "b") == ([c], False)
    assert db.do(job_search.partitioned_queues) == ["q", "r"]
    assert [db.do(job_search.partition_of, id) for id in ("c", "gone")] == ["c", None]


@pytest.mark.parametrize(("size", "rows"), [(2, [("a", 1, 0, 0)]), (9, [])])
def test_the_last_partition_that_is_reached_is_counted_by_itself(db, monkeypatch, size, rows):
    monkeypatch.setattr(job_search, "MAX_COUNTED", 3)
    db.job("a", partition_key="a")
    db.crowd(size, partition_key="'b'")

    found = db.do(job_search.count_partitions, "q", "" if rows else "a")

    assert found == ([*rows, ("b", min(size, 3), 0, 0)], True)


def test_partitions_are_counted_up_to_10_000_jobs(db):
    db.crowd(10_001, "delayed", partition_key="'p'", partition_position=1)

    assert db.do(job_search.count_partitions, "q", "") == ([("p", 0, 10_000, 0)], True)


def test_the_first_job_of_a_partition_is_the_earliest_and_of_equals_the_running_one(db):
    for id, state, position in [
        ("a1", "delayed", 2),
        ("a2", "ready", 3),
        ("a3", "ready", 1),
        ("b1", "ready", 0),
        ("b2", "running", 0),
        ("c1", "dead", 0),
    ]:
        db.job(id, state, partition_key=id[0], partition_position=position)

    assert db.do(jobs.first_in_partitions, "q", ["b", "c", "a"]) == ["b2", "a3"]


def test_a_brief_record_leaves_out_values_above_16_kb(db):
    fits = "x" * 16_384
    for id, text in (("small", fits), ("large", fits + "x")):
        db.job(id, payload=text, progress=text, result="r", traceback="t")

    def texts(brief):
        rows = db.do(jobs.load, ["small", "gone", "large"], brief=brief)
        return [(row[4], row[17], row[5], row[15]) for row in rows]

    assert texts(True) == [(fits, fits, None, None), ('[["…"],{}]', None, None, None)]
    assert texts(False) == [(fits, fits, "r", "t"), (fits + "x", fits + "x", "r", "t")]


def test_jobs_are_loaded_200_at_a_time(db, monkeypatch):
    db.crowd(201)
    ids, sizes, read = db.rows("jobs", "id")[::-1], [], db.store.read
    monkeypatch.setattr(db.store, "read", lambda *it: sizes.append(len(read(*it))) or read(*it))

    assert ([row[0] for row in db.do(jobs.load, ids, brief=True)], sizes) == (ids, [200, 1])


def test_a_job_is_found_by_its_id_and_has_a_result_only_if_it_has_succeeded(db):
    db.job("a", "succeeded", result="1")
    db.job("b", "dead", result="1")
    db.run("run")

    assert (db.do(jobs.find, "b")[0], db.do(jobs.find, "run")) == ("b", None)
    outcomes = [db.do(jobs.outcome, queue, id, SECOND) for queue, id in ("qa", "qb", "ra")]
    assert outcomes == [("succeeded", "1", "t"), ("dead", None, "t"), None]


@pytest.mark.parametrize(
    ("state", "order"), [("ready", "cb"), ("delayed", "ba"), ("running", "ba"), ("dead", "ac")]
)
def test_waiting_jobs_are_listed_in_their_order_and_finished_ones_latest_first(db, state, order):
    for id, rank, run_at, end in (("a", 0, 2, 3), ("b", 0, 1, 1), ("c", -1, 3, 2)):
        db.job(id, state, rank=rank, run_at=run_at, finished_at=end if state == "dead" else None)
    db.job("elsewhere", state, queue="r", rank=-9, run_at=0)

    assert "".join(row[0] for row in db.do(jobs.in_state, "q", state, 2)) == order
