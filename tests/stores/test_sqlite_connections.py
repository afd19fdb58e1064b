"""How a SQLite store opens, keeps, waits for and closes its connections."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.stores.calls import this_thread
from seawall.stores.schema import Schema
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import holds_after_fork
from tests.support.stores import on

NOTES = Schema("notes", [["CREATE TABLE {notes} (n BIGINT UNIQUE)"]])
ADD = "INSERT INTO {notes} (n) VALUES (NULL)"

pytestmark = on("sqlite")


class Time:
    """Stands in for the module `time`. It moves only when somebody sleeps."""

    def __init__(self):
        self.now, self.sleeps = time.monotonic_ns(), []

    def monotonic_ns(self):
        return self.now

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.now += round(seconds * SECOND)


@pytest.fixture
def still(monkeypatch):
    monkeypatch.setattr("seawall.stores.sqlite.time", still := Time())
    return still


@pytest.fixture
def store(trace, still, site):
    store = site.connect()
    store.ensure(NOTES)
    trace.statements.clear()
    return store


def count_open(trace):
    def is_open(connection):
        try:
            return connection.total_changes >= 0
        except sqlite3.ProgrammingError:
            return False

    return sum(map(is_open, trace.connections))


def checkpoints(trace):
    return sum("wal_checkpoint" in each for each in trace.statements)


def test_commits_are_small_and_flushed_to_the_drive(store, trace):
    names = ("page_size", "journal_mode", "synchronous", "fullfsync", "busy_timeout")
    assert [store.execute(f"PRAGMA {name}")[0][0] for name in names] == [2048, "wal", 2, 1, 0]
    assert store.execute("PRAGMA journal_size_limit") == [(16 * 2**20,)]


def test_a_build_of_sqlite_that_flushes_less_by_default_is_overruled(site, monkeypatch):
    def lax(*args, connect=sqlite3.connect, **kwargs):
        (connection := connect(*args, **kwargs)).execute("PRAGMA synchronous = NORMAL")
        return connection

    monkeypatch.setattr(sqlite3, "connect", lax)

    assert site.connect().execute("PRAGMA synchronous") == [(2,)]


def test_one_statement_needs_no_transaction_around_it(store, trace):
    store.ensure(NOTES)
    assert store.has(NOTES)
    store.execute(ADD)

    assert len(trace.statements) == 1


def test_a_connection_is_replaced_after_a_minute(store, trace, still):
    for passed, opened in [(0, 2), (60 * SECOND, 2), (1, 3), (0, 3)]:
        still.now += passed
        store.read("SELECT 1")
        assert (len(trace.connections), count_open(trace)) == (opened, 2)


def test_connections_close_after_an_error_and_with_the_store(store, trace):
    with pytest.raises(seawall.StoreUnavailable, match="no such table"):
        store.read("SELECT 1 FROM {absent}")
    assert count_open(trace) == 1

    with store:
        pass
    assert count_open(trace) == 0

    store.read("SELECT 1")
    assert count_open(trace) == 1


def test_no_connection_is_open_during_a_fork(store, trace):
    def works():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        return not count_open(trace) and store.execute(ADD) == store.dedicated().execute(ADD) == []

    assert holds_after_fork(works)

    assert count_open(trace) == 0
    assert store.read("SELECT count(*) FROM {notes}") == [(2,)]


def test_statistics_are_forgotten_for_seawalls_tables_only(store, trace):
    store.batch([(f"INSERT INTO {{notes}} (n) VALUES ({n})", {}) for n in range(2)])
    with closing(sqlite3.connect(store.path)) as db:
        db.executescript("CREATE TABLE own (n); INSERT INTO own VALUES (1); ANALYZE")
        for deletes in (1, 0):
            store.close()
            trace.statements.clear()
            plan = store.read(
                "EXPLAIN QUERY PLAN SELECT rowid FROM {notes} WHERE n IN (1, 2, 3, 4, 5)"
            )

            assert "SEARCH" in plan[0][-1]
            assert sum(each.startswith("DELETE") for each in trace.statements) == deletes
        assert db.execute("SELECT tbl FROM sqlite_stat1").fetchall() == [("own",)]


def test_the_log_is_copied_at_every_400th_commit(site, store, trace):
    store = site.connect()
    store.execute("PRAGMA synchronous = OFF")
    for commits, expected in [(398, 0), (1, 1), (399, 1), (1, 2)]:
        for _ in range(commits):
            store.execute(ADD)
        store.read("SELECT 1")
        assert checkpoints(trace) == expected


def test_the_size_of_the_log_is_measured_every_50_ms(store, trace, still, monkeypatch):
    monkeypatch.setattr("seawall.stores.sqlite._MAX_WAL_BYTES", 1)

    for passed, expected in [(50 * MILLISECOND - 1, 0), (1, 1), (0, 1)]:
        still.now += passed
        store.execute(ADD)
        assert checkpoints(trace) == expected


@pytest.mark.parametrize(("queued", "pauses"), [(0, [1] * 1000 + [10] * 50), (1400, [10] * 10)])
def test_a_locked_file_is_tried_often_for_a_second_and_then_less(
    store, still, monkeypatch, queued, pauses
):
    monkeypatch.setattr("seawall.stores.sqlite.SYSTEM_CLOCK.random", lambda: 0.5)
    monkeypatch.setattr(this_thread, "waited", queued * MILLISECOND)

    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(seawall.StoreUnavailable, match=r"locked for 1\.5s"):
            store.execute(ADD, timeout=1500 * MILLISECOND)

    assert [round(each * 1000) for each in still.sleeps] == pauses


def test_a_call_that_spent_its_timeout_in_a_queue_waits_for_no_other_writer(store, monkeypatch):
    def write_again(execute):
        monkeypatch.setattr(this_thread, "waited", 3601 * SECOND)
        store.execute(ADD, timeout=3600 * SECOND)

    with pytest.raises(seawall.StoreUnavailable, match="did not answer within 1h"):
        store.transaction(write_again)


def test_ping_fails_after_10_seconds_if_nothing_can_be_written(store, mode):
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(seawall.StoreUnavailable, match="locked for 10s"):
            mode.method(store, "ping")


def test_tables_that_were_dropped_are_created_again(store):
    store.batch([("DROP TABLE {notes}", {}), ("DROP TABLE {versions}", {})])
    with pytest.raises(seawall.StoreUnavailable):
        store.execute(ADD)

    store.ensure(NOTES)

    assert store.execute(ADD) == []


def test_a_file_that_may_not_be_written_gets_no_log(store, monkeypatch):
    store.close()
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # The tests may run as root.

    with pytest.raises(seawall.IncompatibleStore, match="read-only"):
        seawall.connect(store.path)
    assert list(store.path.parent.iterdir()) == [store.path]


def test_a_disk_that_cannot_have_a_log_is_refused(site, trace, monkeypatch):
    def without_shared_memory(path, connect=sqlite3.connect, **options):
        return connect(f"{path.as_uri()}?vfs=unix-dotfile", uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", without_shared_memory)

    with pytest.raises(seawall.StoreUnavailable, match="keep it on a local disk"):
        site.connect()
    assert count_open(trace) == 0


def test_a_missing_file_is_created_unless_that_is_forbidden(site):
    file = Path(site.url.removeprefix("sqlite:///"))
    with pytest.raises(seawall.StoreUnavailable, match="no such file"):
        seawall.connect(file, create=False)
    assert not file.exists()

    SqliteStore(str(file)).close()

    with seawall.connect(file, create=False) as store:
        assert repr(store) == f"<SqliteStore {site.url} namespace='default'>"
        assert repr(seawall.Queue("q", store)) == f"<Queue 'q' in {site.url}>"
