"""`seawall migrate`, roles that may not migrate, and releases that share a store."""

import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psycopg
import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from seawall.cli.commands.migrate import SCHEMAS
from seawall.core.durations import MILLISECOND, SECOND
from seawall.stores import migrations
from seawall.stores.base import LockTimeout
from seawall.stores.schema import AdditiveMigration, EngineStatement, Schema
from tests.support.calls import holds_after_fork
from tests.support.servers import program, until
from tests.support.stores import on

FIRST = ["CREATE TABLE {notes} (n BIGINT PRIMARY KEY, note TEXT)"]
ADDS = AdditiveMigration(["ALTER TABLE {notes} ADD author TEXT"])
BREAKS = ["ALTER TABLE {notes} RENAME note TO body"]
ADD = "INSERT INTO {notes} (n, note) VALUES (:n, 'kept')"

every_engine = on("sqlite", "postgres", "pgbouncer")


def notes(*later):
    return Schema("notes", [FIRST, *later])


def migrate(url, *options, namespace="default"):
    return CliRunner().invoke(main, ["migrate", "--store", url, "--namespace", namespace, *options])


def create_released_tables(store):
    for schema in SCHEMAS:
        store.ensure(Schema(schema.feature, schema.migrations[:1]))


def use_every_feature(store):
    queue, workflow = seawall.Queue("q", store), seawall.Workflow("w", store)
    workflow.step(name="step")(lambda ctx: 1)
    task = queue.task(name="task")(lambda: 2)
    with seawall.LeaderElection("e", store).lead(timeout=30) as term:
        job, run = task.options(term=term).enqueue(), workflow.start()
    store.ping()
    with seawall.Worker(queue, workflow):
        assert (job.result(30), run.wait(30)) == (2, "completed")
    shared = {"store": store, "store_timeout": "30s", "on_store_error": "reject"}
    assert seawall.Bulkhead("b", **shared).call(lambda: 3) == 3
    limiter = seawall.RateLimiter("r", limit_for_period=9, limit_refresh_period="1h", **shared)
    assert limiter.call(lambda: 4) == 4


@every_engine
def test_check_fails_until_the_store_is_migrated(site, store):
    before = migrate(site.url, "--check", namespace=site.namespace)
    assert (before.exit_code, before.stdout.count("needs to be created")) == (1, len(SCHEMAS))
    assert not any(store.has(schema) for schema in SCHEMAS)

    assert migrate(site.url, namespace=site.namespace).exit_code == 0

    for options in (["--check"], []):
        again = migrate(site.url, *options, namespace=site.namespace)
        assert (again.exit_code, again.stdout.count("up to date")) == (0, len(SCHEMAS))


def test_only_a_real_migration_creates_a_file(tmp_path):
    file = tmp_path / "store.db"

    assert migrate(str(file), "--check").exit_code == 1
    assert migrate(str(file), "--check", "--sql").exit_code != 0
    assert not file.exists()
    assert migrate(str(file)).exit_code == 0
    assert migrate(str(file), "--check", "--sql").exit_code == 2


def test_redis_has_nothing_to_migrate(redis):
    result = migrate(redis.url, "--check")

    assert (result.exit_code, "no tables" in result.stdout) == (0, True)


@pytest.mark.parametrize("start", ["empty", "released"])
def test_the_printed_script_migrates_once(sql_site, start):
    store = sql_site.connect()
    if start == "released":
        create_released_tables(store)
    script = migrate(sql_site.url, "--sql", namespace=sql_site.namespace).stdout
    assert migrate(sql_site.url, "--check", namespace=sql_site.namespace).exit_code == 1

    def run_script():
        if sql_site.kind == "postgres":
            command = [program("psql"), "-X", "-v", "ON_ERROR_STOP=1", sql_site.url]
        else:
            run = (
                "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.stdin.read())"
            )
            command = [sys.executable, "-c", run, store.path]
        return subprocess.run(command, input=script, text=True, capture_output=True)

    assert run_script().stderr.count("ERROR") == 0
    assert "unique" in run_script().stderr.lower()
    assert migrate(sql_site.url, "--check", namespace=sql_site.namespace).exit_code == 0
    use_every_feature(sql_site.connect())


def test_a_store_that_is_too_new_for_one_feature_is_not_changed(sql_site):
    store = sql_site.connect()
    store.ensure(Schema(SCHEMAS[-1].feature, [[]] * 99))

    result = migrate(sql_site.url, namespace=sql_site.namespace)

    assert (result.exit_code, "Upgrade seawall" in result.stderr) == (1, True)
    assert not store.has(SCHEMAS[0])


def test_a_role_that_may_not_create_tables(role):
    with seawall.connect(role.url) as store:
        task = seawall.Queue("q", store).task(name="task")(lambda: None)
        for use in (store.ping, task.enqueue):
            with pytest.raises(seawall.IncompatibleStore, match="seawall migrate") as refusal:
                use()
            assert not seawall.is_transient(refusal.value)

        assert migrate(role.admin_url).exit_code == 0
        with pytest.raises(seawall.IncompatibleStore, match="grant this role"):
            store.ping()

        role.server.sql(f"""GRANT SELECT, INSERT, UPDATE, DELETE
            ON ALL TABLES IN SCHEMA {role.schema} TO {role.name}""")
        use_every_feature(store)


@pytest.mark.parametrize("owner", ["application", "administrator"])
def test_the_tables_of_an_upgrade_get_the_rights_of_the_old_ones(role, owner):
    if owner == "application":
        role.let_create()
    with seawall.connect(role.url if owner == "application" else role.admin_url) as store:
        create_released_tables(store)
    if owner == "administrator":
        role.server.sql(f"""GRANT SELECT, INSERT, UPDATE, DELETE
            ON ALL TABLES IN SCHEMA {role.schema} TO {role.name}""")
    rights = f"""SELECT DISTINCT relowner, array(SELECT CAST(given AS text) FROM
        unnest(coalesce(relacl, acldefault('r', relowner))) AS given ORDER BY 1) FROM pg_class
        WHERE relkind = 'r' AND relnamespace = CAST('{role.schema}' AS regnamespace)"""
    before = role.server.sql(rights)

    role.server.sql("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
    try:
        assert migrate(role.admin_url).exit_code == 0
    finally:
        role.server.sql("ALTER DEFAULT PRIVILEGES GRANT EXECUTE ON FUNCTIONS TO PUBLIC")

    assert role.server.sql(rights) == before
    with seawall.connect(role.url) as store:
        use_every_feature(store)


@pytest.mark.parametrize("due", ["created", "migrated"])
@pytest.mark.parametrize("kind", [seawall.LeaderElection, seawall.Queue, seawall.Workflow])
def test_ping_fails_while_a_feature_waits_for_a_migration(role, due, kind):
    with seawall.connect(role.admin_url) as admin:
        admin.ensure(notes())
        if due == "migrated":
            create_released_tables(admin)
            role.let_create()  # Altering a table takes its owner.
    role.server.sql(f"GRANT ALL ON ALL TABLES IN SCHEMA {role.schema} TO {role.name}")

    with seawall.connect(role.url) as store:
        kind("name", store)
        with pytest.raises(seawall.IncompatibleStore, match=f"tables must be {due}"):
            store.ping()
        migrate(role.admin_url)
        store.ping()


@every_engine
def test_a_migration_that_only_adds_lets_the_previous_release_work_on(site):
    running = site.connect()
    running.ensure(notes())
    running.execute(ADD, {"n": 1})

    site.connect().ensure(notes(ADDS))

    running.execute(ADD, {"n": 2})
    restarted = site.connect()
    restarted.ensure(notes())
    restarted.execute(ADD, {"n": 3})
    assert restarted.read("SELECT count(*), count(author) FROM {notes}") == [(3, 0)]
    assert restarted.read("SELECT version FROM {versions}") == [(2,)]


@every_engine
def test_an_addition_after_a_break_admits_only_releases_that_know_the_break(site):
    site.connect().ensure(notes(BREAKS, ADDS))

    site.connect().ensure(notes(BREAKS))
    with pytest.raises(seawall.IncompatibleStore, match=r"newer release of seawall \(.*version 2"):
        site.connect().ensure(notes())


@every_engine
def test_ping_tells_a_running_process_that_it_has_been_locked_out(site, store):
    store.ensure(notes())
    site.connect().ensure(notes(ADDS))
    store.ping()

    site.connect().ensure(notes(ADDS, BREAKS))

    for use in (store.ping, lambda: store.ensure(notes())):
        with pytest.raises(seawall.IncompatibleStore, match="Upgrade seawall"):
            use()


def test_no_migration_admits_the_release_that_cannot_read_the_record():
    # That release does not know the audit trail, so it never opens those tables.
    assert [schema.feature for schema in SCHEMAS if schema.oldest_compatible < 2] == ["audit"]


@every_engine
def test_a_migration_that_is_killed_half_way_loses_nothing(site, store, tmp_path):
    store.ensure(notes())
    store.batch([(ADD, {"n": n}) for n in range(100)])
    half = [
        "CREATE TABLE {copy} (n BIGINT PRIMARY KEY, note TEXT, author TEXT)",
        "INSERT INTO {copy} (n, note) SELECT n, note FROM {notes}",
        "DROP TABLE {notes}",
    ]
    rest = ["ALTER TABLE {copy} RENAME TO {notes}"]
    endless = [
        # More than SQLite's cache holds, so that uncommitted pages reach the disk.
        EngineStatement(
            "sqlite", "INSERT INTO {copy} (n, note) VALUES (-1, hex(zeroblob(4000000)))"
        ),
        EngineStatement(
            "sqlite", "WITH c(n) AS (VALUES (1) UNION ALL SELECT 1 FROM c) SELECT sum(n) FROM c"
        ),
        EngineStatement("postgresql", f"SELECT pg_sleep(600), '{site.namespace}'"),
    ]
    source = f"""import seawall; from seawall.stores.schema import *
seawall.connect().ensure({notes([*half, *endless, *rest])!r}, timeout=10**12)"""

    def is_half_way():
        if site.kind == "sqlite":
            return (tmp_path / "store.db-wal").stat().st_size > 4_000_000
        sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND query ~ :name"
        return store.read(sleeping, {"name": site.namespace})

    with subprocess.Popen([sys.executable, "-c", source], env=site.env) as process:
        try:
            until(is_half_way)
        finally:
            process.kill()

    assert store.read("SELECT count(*) FROM {notes} WHERE note = 'kept'") == [(100,)]
    assert store.read("SELECT version FROM {versions}") == [(1,)]
    site.connect().ensure(notes([*half, *rest]))
    assert store.read("SELECT count(*), count(author) FROM {notes}") == [(100, 0)]


@on("postgres")
def test_a_migration_behind_an_open_transaction_holds_up_nobody_for_long(site, store, caplog):
    store.ensure(notes())
    newer = site.connect()

    with psycopg.connect(site.url) as conn:
        conn.execute(store.sql_text("SELECT FROM {notes}"))
        with pytest.raises(seawall.StoreUnavailable, match="being migrated"):
            newer.ensure(notes(ADDS), timeout=500 * MILLISECOND)
        until(lambda: store.read("SELECT 1 FROM pg_locks WHERE NOT granted"))
        store.execute(ADD, {"n": 1})
        until(lambda: "waits for an open transaction" in caplog.text)

    until(lambda: "seawall-migrate" not in [thread.name for thread in threading.enumerate()])
    assert store.read("SELECT n, author FROM {notes}") == [(1, None)]


@on("sqlite")
def test_tables_that_are_up_to_date_are_only_read_and_then_not_at_all(site, store, trace):
    store.ensure(notes())
    later = site.connect()
    later.protect_older_releases()
    later.register_schemas(notes())

    def statements_of(use):
        trace.statements.clear()
        use()
        return [
            each.split()[0]
            for each in trace.statements
            if "seawall_" in each and "stat1" not in each
        ]

    assert statements_of(partial(site.connect().ensure, notes())) == ["SELECT"] * 2
    assert statements_of(partial(migrations.migrate, later, notes(), SECOND)) == ["SELECT"] * 2
    assert statements_of(later.ping) == ["SELECT"] * 2
    assert statements_of(later.ping) == ["SELECT"]
    assert statements_of(partial(later.ensure, notes())) == []
    store.close()
    site.connect().ensure(notes(ADDS))
    later.ping()
    assert statements_of(partial(later.ensure, notes())) == []


@on("sqlite")
def test_a_command_that_protects_older_releases_runs_only_additions(site, store):
    store.ensure(notes())

    for schema in (notes(ADDS), notes(ADDS, BREAKS)):
        (command := site.connect()).protect_older_releases()
        with suppress(seawall.IncompatibleStore):
            command.ensure(schema)
        assert store.read("SELECT version FROM {versions}") == [(2,)]


def test_a_newer_version_without_a_record_admits_no_older_release(sql_site):
    store = sql_site.connect()
    store.ensure(notes(ADDS))
    store.execute("DROP TABLE {migrations}")

    with pytest.raises(seawall.IncompatibleStore, match="by a newer release of seawall: "):
        sql_site.connect().ensure(notes())


@on("sqlite")
def test_callers_share_one_upgrade_and_one_that_failed_is_tried_again(site, store, monkeypatch):
    store.ensure(notes())
    newer, gate, started = site.connect(), threading.Event(), []

    def fail(*arguments):
        started.append(arguments[-1])
        gate.wait(60)
        raise seawall.StoreUnavailable("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(migrations, "migrate", fail)
        for _ in range(3):
            with pytest.raises(seawall.StoreUnavailable, match="being migrated"):
                newer.ensure(notes(ADDS), timeout=MILLISECOND)
        assert until(lambda: started) == [600 * SECOND]
        patch.undo()
        # A child has no thread of its parent's to wait for.
        assert holds_after_fork(lambda: newer.ensure(notes(ADDS)) is None)
        store.execute("UPDATE {versions} SET version = 1")
        gate.set()

    until(lambda: "seawall-migrate" not in [thread.name for thread in threading.enumerate()])
    with pytest.raises(seawall.StoreUnavailable, match="duplicate column"):
        newer.ensure(notes(ADDS))


def test_a_migration_behind_a_lock_tries_each_second_until_its_timeout(clock, caplog, monkeypatch):
    def transaction(body, timeout):
        timeouts.append(timeout / SECOND)
        clock.advance(2)
        raise LockTimeout("locked")

    timeouts, store = [], SimpleNamespace(transaction=transaction, description="db")
    monkeypatch.setattr(
        migrations, "time", SimpleNamespace(monotonic_ns=clock.now, sleep=clock.advance)
    )

    with pytest.raises(LockTimeout):
        migrations.migrate(store, notes(), 9 * SECOND)

    assert timeouts == [9, 6, 3]
    assert caplog.messages == ["the migration of db waits for an open transaction"]


@on("postgres")
def test_a_migration_has_its_own_limits(site):
    names = ["lock_timeout", "statement_timeout", "enable_seqscan", "enable_hashjoin"]
    if sys.platform == "linux" and int(site.server.sql("SHOW server_version_num")[0][0]) >= 140000:
        names.append("client_connection_check_interval")
    settings = ", ".join(f"current_setting('{name}') AS {name}" for name in names)
    url = f"{site.url}?options=-cstatement_timeout%3D1h"

    with seawall.connect(url, namespace=site.namespace, pool_size=1) as store:
        before = store.read(f"SELECT {settings}")
        store.ensure(Schema("seen", [[f"CREATE TABLE {{seen}} AS SELECT {settings}"]]))

        assert store.read("SELECT * FROM {seen}") == [("2s", "0", "on", "on", "1s")[: len(names)]]
        assert store.read(f"SELECT {settings}") == before


def test_an_upgrade_gives_rights_to_what_it_adds_and_to_nothing_else(role):
    function = "CREATE FUNCTION %s() RETURNS int LANGUAGE sql AS 'SELECT 1'"

    def objects(prefix):
        return [
            f"CREATE TABLE {prefix}_table (n BIGINT)",
            f"CREATE TYPE {prefix}_type AS (n BIGINT)",
            function % f"{prefix}_function",
        ]

    role.let_create()
    with seawall.connect(role.url) as store, seawall.connect(role.admin_url) as admin:
        store.ensure(notes())
        store.execute("GRANT SELECT ON {versions} TO PUBLIC")
        admin.batch([(sql, {}) for sql in objects("seawall_old")])
        elsewhere = objects(f"{role.name}.seawall_elsewhere")
        admin.ensure(
            notes(
                [*objects("seawall_new"), *objects("app"), f"CREATE SCHEMA {role.name}", *elsewhere]
            )
        )

    granted = role.server.sql(f"""
        SELECT name, owner = CAST('{role.name}' AS regrole), CAST(rights AS text) ~ '[{{,]=r/'
        FROM (SELECT relname, relowner, relacl FROM pg_class
            UNION SELECT proname, proowner, proacl FROM pg_proc) AS o (name, owner, rights)
        WHERE name ~ '^(seawall_(old|new|elsewhere)|app)_' ORDER BY name""")
    assert len(granted) == 12
    assert [name for name, is_owned, _ in granted if is_owned] == [
        *("seawall_new_function", "seawall_new_table", "seawall_new_type")
    ]
    assert [name for name, _, is_public in granted if is_public] == ["seawall_new_table"]


def test_only_a_role_that_may_write_gets_the_new_functions(role):
    with seawall.connect(role.admin_url) as admin, seawall.connect(role.admin_url) as newer:
        admin.ensure(notes())
        admin.execute(f"GRANT SELECT ON {{versions}} TO {role.name}")
        # The owner may not create in the schema, so it cannot be given new objects.
        admin.execute("ALTER TABLE {versions} OWNER TO pg_monitor")
        newer.ensure(notes(["CREATE FUNCTION {one}() RETURNS int LANGUAGE sql AS 'SELECT 1'"]))

        [(owner, rights)] = admin.read("""SELECT pg_get_userbyid(proowner), CAST(proacl AS text)
            FROM pg_proc WHERE oid = CAST('seawall_one' AS regproc)""")

    assert (owner, "pg_monitor=X" in rights, role.name in rights) == ("seawall", True, False)


def test_ping_judges_a_role_by_the_tables_of_its_namespace_on_its_path(role):
    def grant(rights, namespace):
        with seawall.connect(role.admin_url, namespace=namespace) as admin:
            admin.ensure(notes())
            tables = "{notes}, {versions}, {migrations}"
            admin.execute(f"GRANT {rights} ON {tables} TO {role.name}")

    role.server.sql(f"""CREATE SCHEMA {role.name}; CREATE TABLE {role.name}.seawall_off_path ();
        CREATE TABLE {role.schema}.a (); CREATE TABLE {role.schema}.z ();
        CREATE VIEW {role.schema}.seawall_view AS SELECT;
        GRANT ALL ON ALL TABLES IN SCHEMA {role.schema}, {role.name} TO {role.name}""")
    grant("ALL", "other")

    with seawall.connect(role.url) as store:
        with pytest.raises(seawall.IncompatibleStore, match="no tables yet"):
            store.ping()
        grant("SELECT", "default")
        with pytest.raises(seawall.IncompatibleStore, match="may not write to its tables"):
            store.ping()


def test_ping_passes_for_a_role_that_can_run_the_pending_migration(role):
    role.let_create()
    with seawall.connect(role.url) as store, seawall.connect(role.url) as newer:
        store.ensure(notes())
        newer.register_schemas(notes(ADDS), Schema("other", [[]]))

        newer.ping()

        assert store.read("SELECT version FROM {versions}") == [(1,)]
