"""The first migration is the released one, and the second keeps what it made."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.schema import Schema
from seawall.work.storage import features
from seawall.work.storage.schema import JOBS, RUNS, is_used
from tests.work.storage.tables import Tables

RELEASED = Path(__file__).parents[2] / "stores/released/sqlite.sql"
DEFINITIONS = "SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL"


@pytest.fixture
def old(tmp_path):
    """Tables after the first migration."""
    with seawall.connect(tmp_path / "store.db") as store:
        for schema in (JOBS, RUNS):
            store.ensure(Schema(schema.feature, schema.migrations[:1]))
        yield Tables(store)


def test_the_first_migration_makes_the_tables_and_indexes_that_were_released(old):
    with closing(sqlite3.connect(":memory:")) as dump:
        dump.executescript(RELEASED.read_text("utf-8"))
        released = dict(dump.execute(DEFINITIONS))

    for name, sql in old.store.read(DEFINITIONS):
        if name.startswith(("seawall_job", "seawall_queue", "seawall_run", "seawall_jour")):
            assert sql.split() == released[name].split()


def test_the_second_migration_keeps_every_index_and_finds_when_each_run_ended(old):
    names = {name for name, _ in old.store.read(DEFINITIONS)}
    old.run("a", "dead", {"finished_at": 1}, status="needs_attention")
    old.run("b", "succeeded", {"finished_at": 2}, status="completed")
    old.run("c", "succeeded", {"finished_at": 3}, status="compensated")

    with seawall.connect(old.store.path) as store:
        assert is_used(store, RUNS, 60 * SECOND)

        assert Tables(store).rows("runs", "job, ended_at") == [("a", None), ("b", 2), ("c", 3)]
        assert Tables(store).rows("jobs", "partition_key") == [""] * 3
        assert names < {name for name, _ in store.read(DEFINITIONS)}


def test_deleting_all_work_leaves_a_new_store_ready_for_use(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        features.delete_all_work(store)

        assert store.has(JOBS) and store.has(RUNS)


def test_asking_whether_tables_are_used_creates_no_others(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        store.ensure(JOBS)

        assert [is_used(store, schema, 60 * SECOND) for schema in (JOBS, RUNS)] == [True, False]
