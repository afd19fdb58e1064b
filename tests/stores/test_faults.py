"""Stores on bad disks, behind frozen servers, and across processes."""

import asyncio
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.waits import wait
from seawall.stores.base import DEFAULT_POOL_SIZE
from seawall.stores.sql import Schema
from tests.support.servers import until
from tests.support.stores import on

NOTES = Schema("notes", [["CREATE TABLE {notes} (note TEXT)"]])
ADD = "INSERT INTO {notes} VALUES (:note)"
COUNT = "SELECT count(*) FROM {notes}"
PRELUDE = f"""
import os, sys, seawall, seawall.stores.sqlite
from seawall.stores.sql import Schema
NOTES, ADD, COUNT = {NOTES!r}, {ADD!r}, {COUNT!r}
"""

every_engine = on("sqlite", "postgres", "pgbouncer")


def python(program, *arguments, **options):
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **options)


def test_a_file_that_is_no_store_is_left_as_it_is(tmp_path):
    file = tmp_path / "orders.csv"
    file.write_text("id,total\n" * 500)

    with pytest.raises(seawall.IncompatibleStore, match=r"orders\.csv is not a seawall store"):
        seawall.connect(file)

    assert file.read_text() == "id,total\n" * 500
    assert list(tmp_path.iterdir()) == [file]


def test_a_path_that_cannot_be_a_file(tmp_path):
    with pytest.raises(seawall.StoreUnavailable, match="folder does not exist"):
        seawall.connect(tmp_path / "absent" / "store.db")
    with pytest.raises(seawall.StoreUnavailable, match="cannot be opened"):
        seawall.connect(tmp_path)


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o666, 0o555)])
def test_a_read_only_disk(file_mode, folder_mode):
    program = """
connect = seawall.connect  # While Python's own files can still be read.
if os.geteuid() == 0:
    os.setuid(65534)
connect(sys.argv[1]).ping()
"""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "store.db")
        with seawall.connect(file) as store:
            store.ensure(NOTES)
        file.chmod(file_mode)
        file.parent.chmod(folder_mode)

        last_line = python(program, file).communicate()[1].splitlines()[-1]

    assert re.search("StoreUnavailable|IncompatibleStore", last_line)
    assert "read-only" in last_line


@on("sqlite")
def test_a_full_disk_loses_nothing_that_was_acknowledged(site, store):
    program = """
import resource
store = seawall.connect()
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
try:
    for stored in range(1000):
        store.execute(ADD, {"note": "x" * 5000})
except seawall.StoreUnavailable as error:
    print(stored, error)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
store.execute(ADD, {"note": "room again"})
"""
    store.ensure(NOTES)

    stored, message = python(program, env=site.env).communicate()[0].split(" ", 1)

    assert "disk is full" in message
    assert store.read(COUNT) == [(int(stored) + 1,)]


@on("postgres")
def test_a_read_only_database(site):
    with seawall.connect(f"{site.url}?options=-c%20default_transaction_read_only%3Don") as store:
        for use in (store.ping, partial(store.ensure, NOTES)):
            with pytest.raises(seawall.StoreUnavailable, match="read-only"):
                use()


@on("postgres")
def test_a_stricter_default_isolation_changes_nothing(site):
    option = "-c%20default_transaction_isolation%3Dserializable"
    with seawall.connect(f"{site.url}?options={option}") as store:
        assert store.read("SHOW transaction_isolation") == [("read committed",)]


@on("sqlite")
def test_a_newer_store_is_not_written_to(site):
    with site.connect() as newer:
        newer.ensure(Schema("queue", [[]] * 99))
    before = newer.path.read_bytes()

    with site.connect() as store:
        queue = seawall.Queue("q", store)
        task = queue.task(name="t")(lambda: None)
        for use in (task.enqueue, queue.stats, seawall.Worker(queue).run):
            with pytest.raises(seawall.IncompatibleStore, match="Upgrade seawall"):
                use()

    assert newer.path.read_bytes() == before


@every_engine
def test_eight_processes_migrate_at_once(site):
    program = """
connect = seawall.connect  # Loaded before the fork, so that the children really start together.
if "postgres" in os.environ["SEAWALL_STORE"]:
    import seawall.stores.postgres
start, go = os.pipe()
for _ in range(8):
    if not os.fork():
        os.read(start, 1)
        connect().ensure(Schema("notes", [*NOTES[1], ["INSERT INTO {notes} VALUES ('')"]]))
        os._exit(0)
os.write(go, b"12345678")
print([os.wait()[1] for _ in range(8)])
"""

    assert python(program, env=site.env).communicate() == (f"{[0] * 8}\n", "")
    assert site.connect().read(COUNT) == [(1,)]


@every_engine
def test_a_child_keeps_its_writes_after_its_parent_has_gone(site):
    program = """
import asyncio
store = seawall.connect()
store.ensure(NOTES)
asyncio.run(store.ping_async())
(parent_gone, held_by_parent), (child_began, tell_parent) = os.pipe(), os.pipe()
is_parent = os.fork()
asyncio.run(store.ping_async())
for _ in range(20):
    store.execute(ADD, {"note": "both"})
if is_parent:
    os.read(child_began, 1)
    store.close()
else:
    os.close(held_by_parent)
    os.write(tell_parent, b".")
    os.read(parent_gone, 1)
    store.execute(ADD, {"note": "orphan"})
    os._exit(0)
"""

    errors = python(program, env=site.env | {"PYTHONWARNINGS": "ignore"}).communicate()[1]

    assert errors == ""
    assert site.connect().read(COUNT) == [(41,)]


@on("postgres", "pgbouncer")
def test_the_first_call_after_a_restart_works(site, store):
    store.ensure(NOTES)
    store.execute(ADD, {"note": "before"})

    site.server.restart()
    assert store.read(COUNT) == [(1,)]

    site.server.kill()
    with pytest.raises(seawall.StoreUnavailable):
        store.read(COUNT)
    site.server.start()
    assert store.read(COUNT) == [(1,)]


@on("postgres", "pgbouncer")
def test_a_frozen_server_holds_nobody(site, store):
    store.ensure(NOTES)
    earlier_threads = set(threading.enumerate())
    site.server.pause()

    # An open connection whose buffer fills, then new ones, until no more may be opened.
    for note in ["x" * 20_000_000] + [""] * (DEFAULT_POOL_SIZE + 3):
        with pytest.raises(seawall.StoreUnavailable, match="did not answer within 20ms"):
            store.execute(ADD, {"note": note}, timeout=20 * MILLISECOND)
    connecting = [each for each in threading.enumerate() if each.name == "seawall-connect"]
    assert 0 < len(set(connecting) - earlier_threads) <= DEFAULT_POOL_SIZE

    site.server.resume()
    assert store.read(COUNT) == [(0,)]


@on("postgres", "pgbouncer")
def test_a_client_that_stalls_in_a_transaction_loses_its_locks(store):
    store.ensure(NOTES)
    store.execute(ADD, {"note": "first"})

    def stall(execute):
        execute("UPDATE {notes} SET note = 'stalled'", {})
        store.execute("UPDATE {notes} SET note = 'other'")

    with pytest.raises(seawall.StoreUnavailable):
        store.transaction(stall, timeout=500 * MILLISECOND)

    assert store.read("SELECT note FROM {notes}") == [("other",)]


@on("sqlite")
def test_a_locked_file_times_out_and_can_still_be_read(store):
    store.ensure(NOTES)

    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(seawall.StoreUnavailable, match="locked for 50ms"):
            store.execute(ADD, {"note": ""}, timeout=50 * MILLISECOND)
        assert store.read(COUNT) == [(0,)]


@on("sqlite")
def test_the_log_is_only_checkpointed_under_the_write_lock_and_stays_short(store, monkeypatch):
    connect, locked = sqlite3.connect, []

    def watch(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(store.path, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    locked.append(False)
                except sqlite3.OperationalError:
                    locked.append(True)

    def watched(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.set_trace_callback(watch)
        return connection

    monkeypatch.setattr(sqlite3, "connect", watched)
    store.ensure(NOTES)
    for _ in range(900):
        store.execute(ADD, {"note": "x" * 3000})

    assert locked == [True, True]
    assert Path(f"{store.path}-wal").stat().st_size < 6_000_000
    assert store.execute("PRAGMA wal_autocheckpoint") == [(0,)]
    assert store.execute("PRAGMA synchronous") == [(2,)]


@on("postgres")
def test_a_listener_gets_notifications_even_after_a_restart(site, store):
    topics = set()
    stop = store.listen(topics.add)

    def notify(topic):
        until(lambda: store.batch(store.notify_statements(topic)) and topic in topics, pause=0.03)

    notify("before")
    site.server.restart()
    notify("after")
    stop()


@on("sqlite")
def test_a_coroutine_that_gives_up_has_its_operation_undone(store):
    gate, ran, returned = threading.Event(), [], []

    def slow(n):
        ran.append(n)
        gate.wait(60)
        return n

    def steps(n):
        yield store.call(partial(slow, n), timeout=SECOND // 2, abandoned=returned.append)

    async def main():
        calls = [asyncio.create_task(wait(steps(n))) for n in range(50)]
        while len(ran) < 8:
            await asyncio.sleep(0.001)
        calls[0].cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    outcomes = asyncio.run(main())
    gate.set()
    asyncio.run(store.ping_async())

    assert {type(each) for each in outcomes[1:]} == {seawall.StoreUnavailable}
    until(lambda: sorted(returned) == list(range(8)))
    assert sorted(ran) == list(range(8))


@on("sqlite")
def test_a_connection_that_is_in_use_at_close_closes_when_its_call_ends(store):
    log = Path(f"{store.path}-wal")  # SQLite deletes it when the last connection closes.
    store.ensure(NOTES)

    def add_and_close(execute):
        execute(ADD, {"note": ""})
        store.close()
        assert log.exists()

    store.transaction(add_and_close)

    assert not log.exists()
    assert store.read(COUNT) == [(1,)]


@on("sqlite")
def test_a_write_behind_one_of_the_same_process_times_out_and_a_read_does_not_wait(store):
    store.ensure(NOTES)

    def hold_the_writer(execute):
        execute(ADD, {"note": "first"})
        with pytest.raises(seawall.StoreUnavailable, match="did not answer within 10ms"):
            store.execute(ADD, {"note": "second"}, timeout=10 * MILLISECOND)
        assert store.read(COUNT) == [(0,)]

    store.transaction(hold_the_writer)

    assert store.read("SELECT note FROM {notes}") == [("first",)]


@on("sqlite")
def test_a_few_large_commits_do_not_make_the_log_long(site, monkeypatch):
    monkeypatch.setattr("seawall.stores.sqlite._MAX_WAL_BYTES", 100_000)
    monkeypatch.setattr("seawall.stores.sqlite._MEASURE_EVERY", 0)
    store = site.connect()
    store.ensure(NOTES)

    for size in [500_000, *[40_000] * 10]:
        store.execute(ADD, {"note": "x" * size})

    assert Path(f"{store.path}-wal").stat().st_size < 250_000
    assert store.read(COUNT) == [(11,)]


@on("sqlite", "postgres")
def test_a_fork_during_the_transaction_of_another_thread_loses_no_write(site):
    program = """
import threading, time
store, has_begun = seawall.connect(), threading.Event()
store.ensure(NOTES)
def slow(execute):
    execute(ADD, {"note": "thread"})
    has_begun.set()
    time.sleep(0.05)
thread = threading.Thread(target=store.transaction, args=(slow,))
thread.start()
has_begun.wait()
if not os.fork():
    store.execute(ADD, {"note": "child"})
    os._exit(0)
os.wait()
thread.join()
store.execute(ADD, {"note": "parent"})
"""

    errors = python(program, env=site.env | {"PYTHONWARNINGS": "ignore"}).communicate()[1]

    assert errors == ""
    assert site.connect().read(COUNT) == [(3,)]


def test_sqlite_must_be_3_35_or_newer(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(seawall.ConfigError, match=r"needs SQLite 3\.35"):
        seawall.connect(tmp_path / "store.db")

    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 35, 0))
    with seawall.connect(tmp_path / "store.db") as store:
        assert store.read("SELECT 1") == [(1,)]
