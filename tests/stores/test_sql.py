"""The SQL interface means the same on every engine."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.sql import Schema
from tests.support.servers import until
from tests.support.stores import on

pytestmark = on("sqlite", "postgres", "pgbouncer")

FIRST = ["CREATE TABLE {notes} (id {serial}, n BIGINT UNIQUE, note TEXT, share DOUBLE PRECISION)"]
NOTES = Schema("notes", [FIRST])
ADD = "INSERT INTO {notes} (n, note) VALUES (:n, :note) RETURNING n"
ALL = "SELECT n, note FROM {notes} ORDER BY n"


@pytest.fixture
def notes(store):
    store.ensure(NOTES)
    return store


def test_values_come_back_as_they_went(notes):
    row = {"n": 2**63 - 1, "note": "it's :n {now} %s $1 ?1 \\ é🌊", "share": 0.1}
    sql = "INSERT INTO {notes} (n, note, share) VALUES (:n, :note, :share)"

    notes.execute(sql, row)
    notes.execute(sql, {"n": 1, "note": "", "share": None})

    found = notes.read("SELECT n, note, share, ':n {now}' FROM {notes} ORDER BY id")
    assert found == [(*row.values(), ":n {now}"), (1, "", None, ":n {now}")]


def test_a_list_of_rows_is_a_table(notes):
    rows = [(1, '{"a": "\\u0000"}'), (2**62, None), (3, "é\n🌊"), (4, "x" * 3_000_000)]

    notes.execute(
        "INSERT INTO {notes} (n, note) SELECT n, note FROM {each rows(n BIGINT, note TEXT)} AS r",
        {"rows": rows},
    )

    assert notes.read(ALL) == sorted(rows)


def test_now_is_nanoseconds_since_the_epoch(store):
    [(now,)] = store.read("SELECT {now}")

    assert abs(now - time.time_ns()) < 30 * SECOND


def test_several_reads_go_together(notes):
    notes.execute(ADD, {"n": 1, "note": "é🌊"})

    found = notes.read_batch([("SELECT {bytes note} FROM {notes}", {}), (ALL, {})])

    assert found == [[(6,)], [(1, "é🌊")]]


def test_a_batch_is_all_or_nothing(notes):
    one, two = (ADD, {"n": 1, "note": "a"}), (ADD, {"n": 2, "note": "b"})

    with pytest.raises(seawall.StoreUnavailable, match=r"(?i)unique"):
        notes.batch([one, two, one])

    assert notes.batch([two, (ALL, {})]) == [[(2,)], [(2, "b")]]


def test_an_error_rolls_a_transaction_back(notes):
    def body(execute):
        execute(ADD, {"n": 1, "note": "a"})
        raise KeyError

    with pytest.raises(KeyError):
        notes.transaction(body)

    assert notes.read(ALL) == []


def test_a_locked_row_loses_no_update(notes):
    notes.execute(ADD, {"n": 0, "note": ""})
    stores = [notes, notes.dedicated()]

    def add_one(execute):
        [(n,)] = execute("SELECT n FROM {notes} {for_update}", {})
        execute("UPDATE {notes} SET n = :n", {"n": n + 1})

    with ThreadPoolExecutor(12) as pool, stores[1]:
        list(pool.map(lambda n: stores[n % 2].transaction(add_one), range(120)))

    assert notes.read(ALL) == [(120, "")]


def test_namespaces_share_nothing(notes, site):
    notes.execute(ADD, {"n": 1, "note": "a"})

    with seawall.connect(site.url, namespace=f"{site.namespace}-b") as other:
        assert not other.has(NOTES)
        other.ensure(NOTES)
        assert other.read(ALL) == []


def test_a_migration_keeps_rows_and_shuts_out_the_older_release(notes, site):
    notes.execute(ADD, {"n": 1, "note": "a"})

    site.connect().ensure(Schema("notes", [FIRST, ["ALTER TABLE {notes} ADD extra TEXT"]]))

    with pytest.raises(seawall.IncompatibleStore, match=r"newer release.*version 2"):
        site.connect().ensure(NOTES)
    assert notes.read("SELECT n, extra FROM {notes}") == [(1, None)]
    assert notes.read("SELECT * FROM {versions}") == [("notes", 2)]


def test_a_migration_that_fails_leaves_nothing(store):
    with pytest.raises(seawall.StoreUnavailable):
        store.ensure(Schema("notes", [FIRST, ["ALTER TABLE {absent} ADD extra TEXT"]]))

    store.ensure(NOTES)

    assert store.read(ALL) == []


def test_an_interrupt_rolls_a_transaction_back_and_frees_its_locks(notes):
    def body(execute):
        execute(ADD, {"n": 1, "note": "interrupted"})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        notes.transaction(body)
    notes.execute(ADD, {"n": 1, "note": "next"})

    assert notes.read(ALL) == [(1, "next")]


def test_a_statement_is_translated_once_for_a_store_and_its_dedicated_ones(notes, monkeypatch):
    notes.read(ALL)
    notes.has(Schema("other", []))

    monkeypatch.setattr("seawall.stores.dialect.translate", None)

    with notes.dedicated() as dedicated:
        assert not dedicated.has(Schema("other", []))
        assert dedicated.read(ALL) == []
        monkeypatch.setattr(dedicated, "read", None)
        dedicated.ensure(NOTES)


def test_numbers_keep_their_type(store):
    each = "SELECT share, n FROM {each rows(share DOUBLE PRECISION, n SMALLINT)} AS r"
    sums = "SELECT sum(n), avg(n), 1 < 2, 2 < 1 FROM {each rows(n BIGINT)} AS r"

    [first] = store.read(each, {"rows": [(0.5, 2)]})
    [second] = store.read(sums, {"rows": [(1,), (2,)]})
    [third] = store.read(
        "SELECT :n + 1, :flag + 1, :share + 1, CAST(:share AS REAL), CAST(:n AS INTEGER)",
        {"n": 7, "flag": True, "share": 0.5},
    )

    assert repr([first, second, third]) == "[(0.5, 2), (3, 1.5, 1, 0), (8, 2, 1.5, 0.5, 7)]"


def test_listening_can_be_stopped_on_every_engine(store):
    before = set(threading.enumerate())

    stop = store.listen(print)
    started = [each for each in set(threading.enumerate()) - before if "listen" in each.name]
    stop()

    until(lambda: not any(each.is_alive() for each in started), 20)
