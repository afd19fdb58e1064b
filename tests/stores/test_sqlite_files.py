"""A SQLite store whose files are deleted or replaced while it is open."""

import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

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


def test_the_loss_is_named_even_if_a_statement_fails_for_it_first(task):
    store = task.queue.store
    LOSSES["all"](store.path)

    with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
        store.execute("SELECT 1 FROM {absent}")


def test_a_connection_that_is_opened_again_does_not_hide_a_lost_log(tmp_path, monkeypatch):
    monkeypatch.setattr("seawall.stores.sqlite._REOPEN_EVERY", 0)
    with seawall.connect(tmp_path / "store.db") as store:
        LOSSES["log"](store.path)

        with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
            store.read("SELECT 1")


def test_a_new_connection_refuses_a_file_that_was_replaced_while_none_was_open(task):
    store = task.queue.store
    store.close()
    shutil.copy(store.path, f"{store.path}.old")
    Path(f"{store.path}.old").replace(store.path)

    for _ in range(2):
        with store.dedicated() as dedicated, pytest.raises(match="deleted or replaced"):
            dedicated.ping()


def test_after_a_close_an_older_connection_does_not_write_to_the_lost_file(task):
    store = task.queue.store
    with store.dedicated() as dedicated:
        dedicated.execute("DELETE FROM {jobs}")
        LOSSES["all"](store.path)
        store.close()
        task.enqueue()

        with pytest.raises(seawall.IncompatibleStore, match="deleted or replaced"):
            dedicated.execute("DELETE FROM {jobs}")
        task.enqueue()


def test_the_files_are_looked_at_every_50_ms_and_their_folder_at_each_use(task, monkeypatch):
    store, looked_at, stat = task.queue.store, [], os.stat
    now = SimpleNamespace(monotonic_ns=lambda: moment, time_ns=time.time_ns)
    for module in ("sqlite", "sqlite_files"):
        monkeypatch.setattr(f"seawall.stores.{module}.time", now)
    monkeypatch.setattr(os, "stat", lambda path, **kw: looked_at.append(path) or stat(path, **kw))
    monkeypatch.setattr(Path, "stat", lambda path, **kw: os.stat(path, **kw))  # noqa: PTH116
    os.utime(store.path.parent, (0, 0))
    moment = time.monotonic_ns() + 10**9

    def looks(read):
        looked_at.clear()
        read("SELECT 1", {})
        return len(looked_at)

    assert looks(store.read) == 4
    moment += 50_000_000 - 1
    assert (looks(store.read_advisory), looks(store.read)) == (0, 1)
    moment += 1
    assert (looks(store.read_advisory), looks(store.read)) == (4, 1)
