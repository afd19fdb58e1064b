"""Which runs are deleted, by a user or after their retention, and how many at a time."""

import pytest

from seawall.core.audit import Actor, NewEntry
from seawall.work.storage import run_deletion
from seawall.work.storage.run_deletion import ORPHAN
from tests.work.storage.tables import NOW, TERM

ENTRY = NewEntry(Actor.checked("ann", None), "delete", "run", "w", "a")
CHILD = {"workflow": "''", "plan": "''", "status": "'completed'", "writer": "''"}
CHILD |= {"length": 1, "started_at": 1, "updated_at": 1}


def ended(db, id, at=NOW - 10, state="succeeded", **columns):
    usual = {"status": "completed", "ended_at": None if "parent" in columns else at}
    db.run(id, state, {"finished_at": at}, **usual | columns)


def test_deleting_a_run_leaves_the_rows_of_other_runs(db):
    ended(db, "bystander")
    ended(db, "a")
    ended(db, "child", parent="a")
    ended(db, "other child", parent="bystander")
    for job in ("a", "child", "bystander"):
        db.page(job, 0)
        db.message(job)
        db.add("run_tags", workflow="w", name="k", value="v", started_at=1, job=job)

    assert db.changes(run_deletion.delete, "a", "1-2", ENTRY) == {"a": None, "child": None}
    assert db.rows("runs", "job, parent") == [("bystander", None), ("other child", "bystander")]
    assert [db.rows(it, "job") for it in ("journal", "messages", "run_tags")] == [["bystander"]] * 3
    assert (db.result, db.rows("audit", "id")) == (True, ["a"])
    standing = [db.do(run_deletion.status_and_parent, job) for job in ("other child", "a")]
    assert standing == [("completed", "bystander"), None]


@pytest.mark.parametrize(
    ("job", "revision"),
    [("a", "1-3"), ("open", None), ("parent", None), ("child", None), ("not started", None)],
)
def test_a_deletion_that_is_refused_changes_and_records_nothing(db, job, revision):
    ended(db, "a")
    ended(db, "open", state="ready")
    ended(db, "parent")
    ended(db, "child", parent="parent", status="compensating")
    ended(db, "bystander", updated_at=3)
    db.message(job)

    assert db.changes(run_deletion.delete, job, revision, ENTRY) == {}
    assert (db.result, db.rows("audit")) == (False, [])
    assert (len(db.rows("runs")), len(db.rows("messages"))) == (5, 1)


def test_pruning_deletes_the_runs_and_orphans_that_are_over_and_then_reports_no_more(db):
    db.elect()
    db.plan()
    db.plan("kept", retention=99)
    db.plan(workflow="other", retention=99)
    ended(db, "stale")
    ended(db, "recent", NOW - 9)
    ended(db, "other plan", NOW - 11, plan="kept")
    ended(db, "other workflow", NOW - 11, workflow="other")
    ended(db, "reopened", state="ready")
    ended(db, "parent")
    ended(db, "child", parent="parent", status="compensating")
    ended(db, "open orphan", state="ready", parent=ORPHAN)
    ended(db, "ended again", NOW - 9, ended_at=NOW - 10)

    assert (db.changes(run_deletion.prune, (TERM[0], 0)), db.result) == ({}, False)
    assert (db.changes(run_deletion.prune, TERM), db.result) == ({"stale": None}, True)
    ended(db, "orphan", parent=ORPHAN)
    assert (db.changes(run_deletion.prune, (TERM[0], 0)), db.result) == ({"orphan": None}, True)
    assert (db.changes(run_deletion.prune, TERM), db.result) == ({}, False)


def test_pruning_writes_nothing_while_no_run_can_be_deleted(db):
    db.plan()
    ended(db, "recent", NOW - 9)
    ended(db, "reopened", state="ready")
    ended(db, "open orphan", state="ready", parent=ORPHAN)
    ended(db, "parent")
    ended(db, "child", parent="parent", status="compensating")
    ended(db, "ended child", parent="recent")
    ended(db, "other plan", plan="other")
    ended(db, "other workflow", workflow="other")
    sent = db.writes()

    assert (db.do(run_deletion.prune, TERM), sent) == (False, [])


def test_ten_plans_with_stale_runs_share_the_200_runs_of_one_pruning(db):
    db.elect()
    for workflow, plan in (("a", "p0"), ("w", "new")):
        db.plan(plan, workflow=workflow)
        ended(db, plan, NOW - 9, workflow=workflow, plan=plan)
    for n in range(11):
        db.plan(f"p{n}")
    db.crowd(11 * 21, "succeeded", finished_at=1)
    times = {"started_at": 1, "updated_at": 1, "ended_at": "n", "length": 1, "writer": "''"}
    run = {"job": "'succeeded' || n", "workflow": "'w'", "status": "'completed'"}
    db.repeat("runs", 11 * 21, plan="'p' || (n % 11)", **run, **times)

    deleted = [int(job.removeprefix("succeeded")) for job in db.changes(run_deletion.prune, TERM)]

    assert (len(deleted), len({n % 11 for n in deleted})) == (200, 10)
    assert max(deleted) <= 11 * 20


def test_orphans_are_deleted_200_at_a_time(db):
    db.crowd(201, "succeeded")
    db.repeat("runs", 201, job="'succeeded' || n", parent="''", **CHILD)

    assert len(db.changes(run_deletion.prune, TERM)) == 200


@pytest.mark.parametrize(("children", "deleted"), [((10_001, 0), "a"), ((1, 9_999, 1, 0), "ab")])
def test_one_pruning_deletes_its_first_run_and_more_up_to_10_000_children(db, children, deleted):
    db.elect()
    db.plan()
    for at, (job, count) in enumerate(zip("abcd", children, strict=False)):
        ended(db, job, at)
        if count:
            db.repeat("runs", count, job=f"'{job}' || n", parent=f"'{job}'", **CHILD)

    assert db.changes(run_deletion.prune, TERM).keys() == set(deleted)
