"""Which schedules a worker reads, and which of its changes to them are stored."""

from seawall.core.audit import Actor, NewEntry
from seawall.work.storage import claims, outlook, schedules
from seawall.work.storage.schedules import ScheduleRow
from tests.work.storage.tables import NOW


def row(id, **columns):
    usual = ScheduleRow(id, "q", id, "t", "digest", "timing", 1, 0, NOW + 99, NOW + 50, 4)
    return usual._replace(**columns)


def changes(db, operation):
    return db.changes(operation, table="schedules")


def test_a_worker_reads_the_schedules_that_are_due_requested_or_about_to_be_undeclared(db):
    pending = [
        row("due", next_at=NOW),
        row("requested", requested_at=1, paused=1),
        row("undeclared", declared_until=NOW + 10, paused=1),
    ]
    others = [
        row("soon", next_at=NOW + 2, declared_until=NOW + 11),
        row("later"),
        row("paused and due", next_at=NOW, paused=1),
        row("paused", next_at=NOW + 1, paused=1),
        row("elsewhere and due", queue="r", next_at=NOW),
        row("elsewhere", queue="r", next_at=NOW + 1),
    ]
    db.do(schedules.insert(pending + others))
    db.do(claims.register(["q"]))

    assert db.do(schedules.read_pending(["q"], 10)) == (NOW, pending, {}, NOW + 2)
    assert db.do(outlook.read(claims.Subscription("q", ["t"], "me", 1))).next_at == NOW + 2


def test_a_schedule_is_read_with_the_time_of_its_unfinished_job(db):
    db.job("dead", "dead")
    db.job("running", "running", enqueued_at=5)
    a, b, c = (
        row("a", last_job="running"),
        row("b", last_job="dead"),
        row("c", removed_at=1, actions=2),
    )
    db.do(schedules.insert([a, b, c]))

    assert db.do(schedules.read_all()) == (NOW, [a, b], {"a": 5}, None)
    assert db.do(schedules.read_one("c")) == (NOW, [c], {}, None)


def test_a_change_is_stored_only_at_the_revision_that_it_was_made_from(db):
    db.do(schedules.insert([row("a"), row("b"), row("bystander")]))
    assert changes(db, schedules.insert([row("a", task="u")])) == {}
    rows = [row("a", task="u", name="ignored"), row("b", task="u", revision=3)]

    assert changes(db, schedules.update(rows)) == {"a": {"task": "u", "revision": 5}}
    assert db.result == {"a"}
    assert changes(db, schedules.delete([row("a"), row("b")])) == {"b": None}


def test_an_operators_change_is_counted_and_recorded_only_if_it_is_stored(db):
    db.do(schedules.insert([row("a"), row("bystander")]))
    entry = NewEntry(Actor.checked("ann", None), "pause", "schedule", "")
    pause = schedules.update_audited(row("a", paused=1), entry)

    assert changes(db, pause) == {"a": {"revision": 5, "paused": 1, "actions": 1}}
    assert (db.result, db.rows("audit", "name, id")) == (True, [("q", "a")])
    assert (changes(db, pause), db.result, len(db.rows("audit"))) == ({}, False, 1)
    assert db.rows("schedules", "skipped, actions") == [(0, 0), (0, 1)]


def test_a_worker_ends_only_the_declarations_of_its_own_definitions(db):
    db.do(schedules.insert([row("a"), row("b", digest="newer"), row("bystander")]))

    release = schedules.release([("a", "digest"), ("b", "digest")])

    assert changes(db, release) == {"a": {"declared_until": NOW, "revision": 5}}


def test_only_a_ticks_job_is_marked(db):
    db.job("a")
    db.job("bystander")

    changed = db.changes(schedules.mark_jobs([("a", 5, 6)]))

    assert changed == {"a": {"scheduled_for": 5, "retry_until": 6}}
