"""Which jobs a retry, a cancellation or a deletion changes, and how a queue is paused."""

import pytest

import seawall
from seawall.core.audit import Actor, NewEntry
from seawall.core.audit.actors import Bulk
from seawall.work.storage import features, job_actions, job_metadata, run_deletion, schema
from tests.work.storage.tables import NOW, STATES, Tables

ANN = Actor.checked("ann", None)
BULK = Bulk("token", {})
CANCELLED = {"cancelling": 1, "state": "cancelled", "finished_at": NOW}
DUE = {"state": "ready", "run_at": NOW}


def apply(db, action, *ids, revision=None, actor=ANN, **options):
    wanted = [(id, revision) for id in ids]
    return db.changes(job_actions.apply, action, "q", wanted, actor, **options)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("retry", {"delayed": DUE, "dead": DUE | {"finished_at": None}}),
        ("cancel", {"ready": CANCELLED, "delayed": CANCELLED, "running": {"cancelling": 1}}),
        ("delete", {state: None for state in STATES if state != "running"}),
    ],
)
def test_an_action_changes_the_named_jobs_of_its_queue_in_the_states_for_it(db, action, expected):
    for state in STATES:
        db.job(state, state)
        db.job(f"bystander {state}", state)
    db.job("stopping", "running", cancelling=1)
    db.job("elsewhere", "delayed", queue="r")
    db.run("run", "delayed")

    assert apply(db, action, *STATES, "stopping", "elsewhere") == expected
    assert db.rows("audit", "id") == sorted(db.result) == sorted(expected)
    assert db.changes(job_actions.apply, action, None, [("run", None)], ANN) == {}


def test_a_retry_keeps_a_delayed_jobs_attempts_and_a_new_debounced_job_delayed(db):
    db.job("retried", "delayed", fence=1, attempts=1, worker="me", debounce_key="k")
    db.job("new", "delayed", debounce_key="k")

    assert apply(db, "retry", "retried", "new", only="dead") == {}
    assert apply(db, "retry", "retried", "new") == {"retried": DUE, "new": {"run_at": NOW}}


@pytest.mark.parametrize(("replacements", "revision"), [(0, "waiting-2"), (1, "waiting-2.1")])
def test_an_action_needs_the_jobs_current_revision(db, replacements, revision):
    db.job("a", "delayed", fence=2, replacements=replacements)

    assert apply(db, "delete", "a", revision="waiting-1") == {}
    assert apply(db, "delete", "a", revision=revision) == {"a": None}


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_removing_a_debounced_job_releases_only_the_one_that_waited_for_it(db, action):
    for key in "ab":
        db.job(key, "delayed", fence=1, debounce_key=key)
        db.job(f"next {key}", "delayed", debounce_key=key, awaited="none")

    changes = apply(db, action, "a")

    assert (changes.keys(), changes["next a"]) == ({"a", "next a"}, {"run_at": NOW})
    assert db.result.keys() == {"a"}


@pytest.mark.parametrize(
    ("action", "bulk", "kept"),
    [("retry", None, "r"), ("delete", BULK, "r"), ("delete", None, "qr"), ("cancel", BULK, "qr")],
)
def test_a_retry_or_a_purge_makes_the_producers_count_their_queue_again(db, action, bulk, kept):
    db.job("a", "delayed")
    db.do(job_actions.set_paused, "r", True, None, ANN)
    for name in "qr":
        db.add("queue_depths", name=name, held=1, recount_at=0)

    apply(db, action, "a", actor=ANN._replace(bulk=bulk))

    assert db.rows("queue_depths", "name") == list(kept)


@pytest.mark.parametrize(("action", "time"), [("retry", "finished_at"), ("delete", "enqueued_at")])
def test_an_action_on_a_state_takes_several_rounds_and_no_later_job(db, monkeypatch, action, time):
    monkeypatch.setattr(job_actions, "SWEEP_SIZE", 2)
    for id, at in (("a", NOW), ("b", 1), ("later", NOW + 1)):
        db.job(id, "dead", **{time: at})
    db.job("elsewhere", "dead", queue="r")
    db.job("succeeded", "succeeded")
    sent = db.writes()

    assert db.changes(job_actions.apply_to_state, action, "q", "dead", ANN).keys() == {"a", "b"}
    assert (db.result, len(sent)) == (2, 2)


def test_a_pause_or_resume_changes_its_queue_once_and_at_the_revision_that_was_seen(db):
    db.add("queues", name="a", paused=0, revision=7)

    def set_paused(paused, revision=None):
        changes = db.changes(job_actions.set_paused, "q", paused, revision, ANN, table="queues")
        return changes, db.result

    assert set_paused(False) == ({}, (False, False, "0"))
    assert set_paused(True, "0") == ({"q": {"paused": 1, "revision": 1}}, (True, False, "0"))
    assert set_paused(True) == set_paused(False, "0") == ({}, (False, True, "1"))
    assert set_paused(False, "1") == ({"q": {"paused": 0, "revision": 2}}, (True, True, "1"))
    assert db.rows("audit", "action, name") == [("pause", "q"), ("resume", "q")]


def test_only_a_current_claim_changes_a_jobs_metadata(db):
    for id, state in (("a", "running"), ("bystander", "running"), ("recovered", "ready")):
        db.job(id, state, fence=1)

    assert db.changes(job_metadata.write, "a", 2, {"k": "v"}) == {}
    assert db.changes(job_metadata.write, "recovered", 1, {"k": "v"}) == {}
    assert db.changes(job_metadata.write, "a", 1, {"k": "v"}).keys() == {"a"}
    found = [db.do(job_metadata.read, id) for id in ("a", "bystander", "gone")]
    assert found == [{"k": "v"}, {}, {}]


def test_deleting_all_work_keeps_the_leases_of_elections(db):
    db.elect()
    db.run("a")
    db.add("queues", name="q")

    db.do(features.delete_all_work)

    assert [len(db.rows(table)) for table in ("jobs", "runs", "queues", "leases")] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("action", "arguments"),
    [
        (job_actions.set_paused, ("q", True, None, ANN)),
        (job_actions.apply, ("cancel", "q", [("a", None)], ANN)),
        (run_deletion.delete, ("run", None, NewEntry(ANN, "delete", "run", "w", "run"))),
    ],
    ids=["pause", "cancel", "delete a run"],
)
def test_the_first_action_in_a_store_creates_its_audit_trail(tmp_path, action, arguments):
    with seawall.connect(tmp_path / "store.db") as store:
        store.ensure(schema.JOBS), store.ensure(schema.RUNS)
        db = Tables(store)
        db.job("a")
        db.run("run", "succeeded")

        assert db.do(action, *arguments)
        assert db.rows("audit", "actor") == ["ann"]
