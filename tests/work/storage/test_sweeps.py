"""The moment at which a sweep recovers, expires or deletes a job, and when a worker is idle."""

import pytest

from seawall.core.durations import MILLISECOND, SECOND
from seawall.work.jobs.claims import PartitionLimits
from seawall.work.jobs.schema import FRONT
from seawall.work.storage import claims, outlook, sweeps
from seawall.work.storage.claims import QueueRange, Subscription
from tests.work.storage.tables import NOW, RUNS

MINE = Subscription("q", ["t"], "me", 7)
ORDERED = MINE._replace(partitions=PartitionLimits(1, True))
LOST = "the worker me died, froze or lost the store during the attempt"
RECOVERED = {"state": "ready", "rank": FRONT, "worker": None, "error": LOST}
CANCELLED = RECOVERED | {"state": "cancelled", "finished_at": NOW}
EXPIRED = {"state": "expired", "finished_at": NOW}
UNCHANGED = {}


@pytest.mark.parametrize(
    ("state", "columns", "change"),
    [
        ("running", {"lease_until": NOW}, RECOVERED),
        ("running", {"lease_until": NOW, "cancelling": 1}, CANCELLED),
        ("running", {"lease_until": NOW + 1, "expires_at": NOW}, UNCHANGED),
        ("delayed", {"lease_until": NOW, "expires_at": NOW + 1}, UNCHANGED),
        ("delayed", {"expires_at": NOW}, EXPIRED),
        ("succeeded", {"finished_at": NOW - 10}, None),
        ("succeeded", {"finished_at": NOW - 9, "expires_at": NOW}, UNCHANGED),
        ("dead", {"finished_at": NOW - 10}, UNCHANGED),
    ],
)
def test_a_sweep_is_needed_from_the_moment_when_it_would_change_a_job(db, state, columns, change):
    for queue in "abcde":
        db.job(queue, state, queue=queue, **columns)
        db.job(f"bystander {queue}", queue=queue, expires_at=NOW + 1)
    search = sweeps.find_queues_to_sweep(QueueRange("b", "d"), [(name, 10) for name in "bcd"])

    assert db.do(search) == ([] if change is UNCHANGED else ["b", "c", "d"])
    assert db.changes(sweeps.sweep("c", 10)) == ({} if change is UNCHANGED else {"c": change})
    assert db.do(search) == ([] if change is UNCHANGED else ["b", "d"])


@pytest.mark.parametrize(
    ("extension", "is_lost"),
    [({}, False), ({"valid_until": NOW}, True), ({"claim": 2}, True), ({"job": "b"}, True)],
)
def test_a_valid_extension_of_its_claim_keeps_a_job_from_being_recovered(db, extension, is_lost):
    db.job("a", "running", lease_until=NOW)
    valid = {"job": "a", "claim": 1, "added_at": 0, "valid_until": NOW + 1}
    db.add("lease_extensions", **valid | extension)

    assert db.do(sweeps.sweep("q", 10)).recovered == [("a", "t")] * is_lost


def test_a_sweep_changes_a_thousand_jobs_at_a_time(db):
    db.crowd(1001, "succeeded", finished_at=1)

    assert (db.do(sweeps.sweep("q", 10)), len(db.rows("jobs", "id"))) == (([], [], True), 1)


def test_a_run_past_its_deadline_leaves_its_partition_only_if_it_has_not_begun(db):
    late = {"partition_key": "p", "expires_at": NOW}
    db.run("early", job=late | {"expires_at": NOW + 1}, status="pending")
    db.run("claimed", "running", late, status="pending")
    db.job("elsewhere", queue="other", **late)
    assert db.do(sweeps.find_late_runs([RUNS])) == []

    db.run("new", job=late, status="pending")
    db.run("begun", job=late)
    assert db.do(sweeps.find_late_runs([RUNS, "empty"])) == [RUNS]
    assert (db.changes(sweeps.release_late_runs(RUNS)), db.result) == (
        {"new": {"expires_at": None, "partition_key": ""}, "begun": {"expires_at": None}},
        2,
    )


RETRY = {"state": "delayed", "worker": "me", "run_at": NOW + 60 * SECOND}


@pytest.mark.parametrize(
    ("columns", "unpaused", "paused"),
    [
        ({"state": "running"}, True, True),
        ({"state": "ready"}, True, False),
        ({"state": "ready", "queue": "r"}, False, False),
        ({"state": "ready", "task": "u"}, False, False),
        ({"state": "dead"}, False, False),
        ({"state": "delayed", "run_at": NOW}, True, False),
        ({"state": "delayed", "run_at": NOW + 1}, False, False),
        (RETRY, True, False),
        (RETRY | {"run_at": NOW + 60 * SECOND + 1}, False, False),
        (RETRY | {"awaited": "others"}, False, False),
        (RETRY | {"awaited": "others", "worker": "you"}, True, False),
        (RETRY | {"awaited": "none", "worker": "you"}, False, False),
    ],
)
def test_a_pause_leaves_a_worker_only_its_running_jobs_to_wait_for(db, columns, unpaused, paused):
    db.job("a", **columns)
    db.add("queues", name="r", paused=1)
    assert db.do(sweeps.has_work([MINE])) is unpaused

    db.add("queues", name="q", paused=1)
    assert db.do(sweeps.has_work([MINE])) is paused


def test_a_job_behind_another_tasks_is_no_work_in_an_ordered_partition(db):
    db.job("first", task="u", partition_key="p", partition_position=1)
    db.job("second", partition_key="p", partition_position=2)
    db.job("elsewhere", queue="r", partition_key="p")
    assert (db.do(sweeps.has_work([MINE])), db.do(sweeps.has_work([ORDERED]))) == (True, False)

    db.job("in no partition")
    assert db.do(sweeps.has_work([ORDERED]))
    db.set("jobs", "id <> 'second'", state="dead", finished_at=NOW)
    assert db.do(sweeps.has_work([ORDERED]))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"state": "ready", "expires_at": NOW + 1}, (True, False, NOW + 1)),
        ({"state": "ready", "partition_key": "p"}, (True, False, None)),
        ({"state": "ready", "run_at": NOW + 1, "queue": "r"}, (False, False, None)),
        ({"state": "delayed", "run_at": NOW}, (False, True, None)),
        ({"state": "delayed", "run_at": NOW + 1, "expires_at": NOW + 2}, (False, False, NOW + 1)),
        ({"state": "delayed", "run_at": NOW + 1, "expires_at": NOW}, (False, True, NOW + 1)),
        ({"state": "running", "run_at": NOW + 1, "expires_at": NOW}, (False, False, None)),
        ({"state": "dead", "expires_at": NOW}, (False, False, None)),
        ({"state": "dead", "expires_at": NOW + 1}, (False, False, None)),
    ],
)
def test_the_outlook_tells_what_is_due_now_from_what_is_due_next(db, columns, expected):
    db.do(claims.register(["q"]))
    db.add("queues", name="r", paused=1)
    db.job("a", **columns)

    assert db.do(outlook.read(MINE)) == expected


def test_the_outlook_has_the_next_turn_of_a_partition_that_must_wait(db):
    db.do(claims.register(["q"]))
    db.job("a", partition_key="p")
    db.set("partitions", "name = 'p'", turn_at=NOW + MILLISECOND + 2)
    db.add("partitions", queue="r", name="p", source=0, turn_at=NOW + MILLISECOND + 1)
    db.set("partitions", "name = ''", turn_at=NOW + MILLISECOND)
    assert db.do(outlook.read(MINE)) == (False, False, NOW + MILLISECOND + 2)

    db.job("in no partition")
    db.set("partitions", "name = ''", turn_at=NOW + SECOND)
    assert db.do(outlook.read(MINE)) == (True, False, NOW + MILLISECOND + 2)


def test_a_message_that_is_not_announced_is_due_only_for_workflows(db):
    db.do(claims.register(["q", RUNS]))
    for announced in (1, 0):
        db.message("a", announced=announced)
        due = [db.do(outlook.read(MINE._replace(queue=name))).has_due for name in ("q", RUNS)]
        assert due == [False, not announced]
