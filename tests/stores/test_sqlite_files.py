"""A SQLite store whose files are deleted or replaced while it is open."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import seawall
from tests.support.servers import until


def remove(*suffixes):
    return lambda file: [Path(f"{file}{suffix}").unlink() for suffix in suffixes]


def restore_a_backup(file):
    with closing(sqlite3.connect(file)) as live, closing(sqlite3.connect(f"{file}.old")) as backup:
        live.backup(backup)
    remove("-wal", "-shm")(file)
    Path(f"{file}.old").replace(file)


def replace_the_folder(file):
    file.parent.rename(f"{file.parent}.old")
    shutil.copytree(f"{file.parent}.old", file.parent)


LOSSES = {
    "all": remove("", "-wal", "-shm"),
    "database": remove(""),
    "log": remove("-wal"),
    "index": remove("-shm"),
    "renamed": lambda file: file.rename(f"{file}.old"),
    "restored": restore_a_backup,
    "folder removed": lambda file: shutil.rmtree(file.parent),
    "folder replaced": replace_the_folder,
}


@pytest.fixture
def task(tmp_path):
    (tmp_path / "data").mkdir()
    with seawall.connect(tmp_path / "data/store.db") as store:
        task = seawall.Queue("q", store).task(name="t")(lambda: None)
        task.enqueue()
        yield task


@pytest.mark.parametrize("loss", LOSSES)
def test_no_write_is_acknowledged_after_the_loss(task, loss, mode):
    store = task.queue.store

    LOSSES[loss](store.path)

    for _ in range(3):
        with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
            mode.method(task, "enqueue")
    with store.dedicated() as dedicated:
        for use in (store.ping, dedicated.ping, task.queue.stats):
            with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
                use()


@pytest.mark.parametrize("loss", ["all", "database", "log", "restored"])
def test_nor_is_one_in_a_transaction_of_the_callers(task, loss):
    with closing(sqlite3.connect(task.queue.store.path)) as conn:
        task.options(conn=conn).enqueue()
        conn.commit()

        LOSSES[loss](task.queue.store.path)

        with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
            task.options(conn=conn).enqueue()


@pytest.mark.parametrize("loss", LOSSES)
def test_an_advisory_read_soon_notices_the_loss(task, loss):
    def is_refused():
        try:
            task.queue.store.read_advisory("SELECT 1", {})
        except seawall.IncompatibleStore as error:
            return "deleted or replaced" in str(error)

    assert not is_refused()

    LOSSES[loss](task.queue.store.path)

    until(is_refused, 10)


@pytest.mark.parametrize("loss", LOSSES)
def test_an_advisory_read_fails_at_once_when_a_write_has_noticed_the_loss(task, loss):
    store = task.queue.store
    store.read_advisory("SELECT 1", {})

    LOSSES[loss](store.path)

    for use in (task.enqueue, lambda: store.read_advisory("SELECT 1", {})):
        with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
            use()


def test_a_file_that_was_emptied_in_place_is_soon_noticed(task):
    def is_refused():
        try:
            task.enqueue()
        except seawall.IncompatibleStore as error:
            return "deleted or replaced" in str(error)

    os.truncate(task.queue.store.path, 0)

    until(is_refused, 10)


def test_backups_vacuums_and_neighbours_are_no_loss(task):
    file = task.queue.store.path
    with closing(sqlite3.connect(file)) as other:
        other.execute("VACUUM")
        other.execute(f"VACUUM INTO '{file}.copy'")
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    task.enqueue()
    task.queue.store.close()  # SQLite itself deletes the log and its index.

    task.enqueue()

    assert task.queue.stats().ready == 3


def test_a_closed_store_accepts_a_new_file(task):
    LOSSES["all"](task.queue.store.path)

    task.queue.store.close()
    task.enqueue()

    assert task.queue.stats().ready == 1


def test_a_loss_within_one_tick_of_the_file_systems_clock_is_noticed(task, monkeypatch):
    for name in ("_CLOCK_TICK", "_CHECK_EVERY"):
        monkeypatch.setattr(f"seawall.stores.sqlite_files.{name}", 3600 * 10**9)
    file = task.queue.store.path
    tick = (file.parent.stat().st_mtime_ns - 10 * 10**9,) * 2
    os.utime(file.parent, ns=tick)
    task.enqueue()

    LOSSES["log"](file)
    os.utime(file.parent, ns=tick)

    with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
        task.enqueue()
