"""The rows in which workers report that they are alive."""

from seawall.core.durations import SECOND
from seawall.work.storage import workers
from seawall.work.storage.workers import Activity, Identity
from tests.work.storage.tables import NOW

IDLE = Activity(0, 0, "[1]")
HOUR_AGO = NOW - 3600 * SECOND


def register(db, id, poller, seen_at=1, digest="d"):
    identity = Identity(id, "host", 7, "1.0", None, 4, digest, f"sources of {digest}")
    result = db.do(workers.register(identity, poller, IDLE, 30))
    db.set("workers", f"poller = '{poller}' AND id = '{id}'", seen_at=seen_at)
    return result


def test_a_heartbeat_and_a_stop_change_only_the_row_of_their_own_poller(db):
    assert all(register(db, id, poller) for id, poller in ("ax", "ay", "bx"))

    assert db.do(workers.beat("a", "x", IDLE._replace(stopping=1)))
    assert db.rows("workers", "id, poller, stopping, started_at, seen_at") == [
        ("a", "x", 1, NOW - 30, NOW),
        ("a", "y", 0, NOW - 30, 1),
        ("b", "x", 0, NOW - 30, 1),
    ]
    db.do(workers.remove("a", "x"))
    assert not db.do(workers.beat("a", "x", IDLE))
    assert db.rows("workers", "id, poller") == [("a", "y"), ("b", "x")]


def test_a_worker_is_listed_for_an_hour_and_equal_sources_are_sent_once(db):
    register(db, "a", "w", HOUR_AGO)
    register(db, "b", "x", HOUR_AGO + 1)
    register(db, "c", "y", NOW)
    register(db, "d", "z", NOW, digest="e")

    def read(with_attempts):
        return [(row[0], row[7], row[10]) for row in db.do(workers.read_all(with_attempts))]

    sources = {"b": "sources of d", "c": None, "d": "sources of e"}
    assert read(True) == [(*each, "[1]") for each in sources.items()]
    assert read(False) == [(*each, "[]") for each in sources.items()]
    assert db.changes(workers.prune(), table="workers") == {"a": None}


def test_a_thousand_old_rows_are_deleted_at_a_time(db):
    columns = dict.fromkeys((*Identity._fields, *Activity._fields, "poller", "started_at"), "n")
    db.repeat("workers", 1001, seen_at=1, **columns)

    db.do(workers.prune())

    assert len(db.rows("workers")) == 1


def test_the_claims_of_workers_are_their_running_jobs(db):
    db.job("a", "running", attempts=3)
    db.job("left behind", "running", worker=None)
    db.job("retry", "delayed", worker="me")

    assert db.do(workers.read_claims()) == [("me", "a", "q", "t", 3)]
