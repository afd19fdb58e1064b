"""The versions of workflows, and the runs that the supervisor finds lost or stranded."""

import pytest

from seawall.core.durations import SECOND
from seawall.work.storage import plans
from seawall.work.storage.plans import PlanRow
from tests.work.storage.tables import NOW

NEW = PlanRow("w", "p", 1, "steps", 10)


def test_a_plan_is_declared_once_and_only_a_declared_plan_is_served(db):
    db.do(plans.declare([NEW, NEW._replace(workflow="a", plan="x")]))
    db.do(plans.declare([NEW._replace(outline="other", retention=11)]))
    assert db.rows("plans") == [("a", "x", 1, "steps", 10, 0), (*NEW, 0)]

    db.do(plans.serve([NEW._replace(retention=12), NEW._replace(plan="x")], 5))

    assert db.rows("plans") == [("a", "x", 1, "steps", 10, 0), ("w", "p", 1, "steps", 12, NOW + 5)]
    assert db.do(plans.workflows) == ["a", "w"]


@pytest.mark.parametrize(
    ("old", "used", "is_conflict"),
    [
        ({}, [("w", "old")], True),
        ({}, [("w", "old"), ("other", "p")], True),
        ({}, [("w", "old"), ("w", "p")], False),
        ({}, [("other", "old"), ("w", "third")], False),
        ({"version": 2}, [("w", "old")], False),
        ({"workflow": "other"}, [("other", "old"), ("w", "old")], False),
    ],
)
def test_a_plan_conflicts_if_its_version_has_runs_only_with_other_steps(db, old, used, is_conflict):
    db.plan("p")
    db.plan("old", **old)
    for n, (workflow, plan) in enumerate(used):
        db.run(n, workflow=workflow, plan=plan)

    assert db.do(plans.find_conflicts([NEW])) == [("w", "p", "old")] * is_conflict


def test_a_run_and_an_item_have_the_plan_of_their_own_workflow(db):
    db.plan("a", version=7)
    db.plan("p", workflow="other", version=8)
    db.plan("p", version=9)
    db.run("bystander", plan="a")
    db.run("run")
    db.run("item", workflow="w:items")

    found = [db.do(plans.plan_of, job) for job in ("run", "item", "gone")]
    assert found == [(9, "p"), (9, "p"), None]


def test_a_plan_is_served_up_to_and_including_its_time(db):
    db.plan("a", served_until=NOW)
    db.plan("b", served_until=NOW - 1, version=2)

    assert db.do(plans.versions) == {("w", "a"): (1, False), ("w", "b"): (2, True)}


@pytest.mark.parametrize(
    ("state", "job", "is_stranded"),
    [
        ("ready", {"run_at": NOW + 1}, True),
        ("delayed", {"run_at": NOW}, True),
        ("delayed", {"run_at": NOW + 1}, False),
        ("running", {}, False),
        *((state, {it: "x"}, False) for state in ("ready", "delayed") for it in ("queue", "task")),
    ],
)
def test_a_run_is_stranded_if_it_could_go_on_and_has_no_worker(db, state, job, is_stranded):
    db.plan(served_until=NOW)
    db.run("a", state, job)
    assert db.do(plans.stranded) == []

    db.set("plans", served_until=NOW - 1)
    assert db.do(plans.stranded) == [("w", 1)] * is_stranded


def test_a_claim_is_found_once_it_has_been_expired_or_overdue_for_long_enough(db):
    db.run("expired", "running", {"lease_until": NOW - 10})
    db.run("just expired", "running", {"lease_until": NOW - 9})
    db.run("overdue", "running", due=NOW - 13)
    db.run("just overdue", "running", due=NOW - 12)
    db.run("parked", "delayed", {"lease_until": 0}, due=0)
    db.job("no run", "running", lease_until=0)
    for job, age in (("locked", 4 * SECOND - 1), ("was locked", 4 * SECOND)):
        db.run(job, "running", {"lease_until": 0}, due=0)
        db.add("lease_extensions", job=job, claim=1, added_at=NOW - age, valid_until=NOW + 1)

    found = db.do(plans.find_expired_or_overdue(leeway=3, age=10))

    expected = {"expired": 1, "overdue": 0, "was locked": 0}
    assert sorted(found) == [(job, 1, "me", is_expired) for job, is_expired in expected.items()]


def test_the_supervisor_finds_200_claims_at_a_time(db):
    db.crowd(201, "running", queue="'workflow:w'", lease_until=0)

    assert len(db.do(plans.find_expired_or_overdue(0, 0))) == 200
