"""A store that commit 4a7ab51 wrote (see `released/write.py`) opens whole; its work finishes."""

import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from seawall.cli.commands.migrate import SCHEMAS
from seawall.stores.schema import AdditiveMigration, Schema
from tests.stores.released import checks
from tests.stores.released.application import Application
from tests.support.servers import until

FOLDER = Path(__file__).with_name("released")
KINDS = ("sql", "json")
# The seconds of a time since the epoch, whether it is in seconds, microseconds or nanoseconds.
TIME = re.compile(r"(?<![\w.])1[78]\d{8}(?=\.\d|\d{6}\b|\d{9}\b)")


@pytest.fixture
def load(sql_site):
    """Loads the store as if it had been written `age` seconds ago. Returns its URL and facts."""
    server, name = sql_site.server, sql_site.namespace

    def load(age):
        dump, facts = ((FOLDER / f"{sql_site.kind}.{each}").read_text("utf-8") for each in KINDS)
        shift = int(time.time()) - age - json.loads(facts)["written_at"] // 10**9
        dump, facts = (TIME.sub(lambda at: str(int(at[0]) + shift), each) for each in (dump, facts))
        if server is None:
            with closing(sqlite3.connect(sql_site.url.removeprefix("sqlite:///"))) as db:
                db.executescript(dump)
            return sql_site.url, json.loads(facts)
        server.sql(f"CREATE DATABASE {name}")
        url = f"{server.url.removesuffix('postgres')}{name}"
        with psycopg.connect(url) as db:
            db.execute(dump)
        return url, json.loads(facts)

    return load


def assert_whole(url, facts):
    with seawall.connect(url) as store:
        checks.assert_reads_as_before(Application(store), facts)


def add_a_column_to_every_table(url):
    """Migrates as the next release might."""
    with seawall.connect(url) as store:
        for schema in SCHEMAS:
            store.ensure(schema)
        tables = store.read(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'seawall%'"
            if store.engine == "sqlite"
            else "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
        )
    assert len(tables) > 10
    added = [f"ALTER TABLE {table} ADD later TEXT NOT NULL DEFAULT 'x'" for (table,) in tables]
    with seawall.connect(url) as store:
        for schema in SCHEMAS:
            store.ensure(Schema(schema.feature, [*schema.migrations, AdditiveMigration(added)]))
            added = []


def test_a_listing_does_not_lock_the_release_out(load):
    url, _ = load(0)

    def run(command):
        return CliRunner().invoke(main, [*command.split(), "--store", url])

    due, listings = run("migrate --check").output, ("queues", "runs list", "breakers list")
    for command in listings:
        result = run(command)
        assert result.exit_code == 1, command
        assert "run `seawall migrate`" in result.output, command
    assert run("lead").exit_code == 0  # It reads the old tables as they are.
    assert run("migrate --check").output == due

    assert run("migrate").exit_code == 0
    assert [run(command).exit_code for command in listings] == [0] * 3


def test_every_job_and_run_reads_as_it_did(load):
    assert_whole(*load(age=60))


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.chaos)])
def test_killing_the_migration_at_any_statement_loses_nothing(load, every):
    url, facts = load(age=60)
    program = """
import itertools, os, signal, sys
import seawall.stores.postgres, seawall.stores.sqlite
from seawall.cli.commands.migrate import SCHEMAS
from seawall.stores import migrations

def apply_and_die(store, schema, execute, apply=migrations.apply):
    count = itertools.count()
    def counted(sql, parameters):
        rows = execute(sql, parameters)
        if next(count) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return rows
    apply(store, schema, counted)

migrations.statements("", SCHEMAS[0], 0)  # Loads what it needs once, not in each child.
migrations.apply, kills = apply_and_die, 0
for schema in SCHEMAS:
    for fatal in itertools.count(0, int(sys.argv[2])):
        if not (child := os.fork()):
            migrations.migrate(seawall.connect(sys.argv[1]), schema, 60 * 10**9)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            break
        kills += 1
    assert status == 0
print(kills)
"""

    command = [sys.executable, "-c", program, url, str(every)]
    run = subprocess.run(command, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert int(run.stdout) > 40 / every
    assert_whole(url, facts)


@pytest.mark.parametrize("next_release", [False, True], ids=["alone", "beside the next release"])
class TestWork:
    @pytest.fixture
    def opened(self, load, next_release):
        url, facts = load(age=3600)
        if next_release:
            add_a_column_to_every_table(url)
        calls = []
        with seawall.connect(url) as store:
            yield Application(store, on_call=lambda *call: calls.append(call)), facts, calls

    def test_unfinished_work_finishes_under_the_same_keys(self, opened):
        checks.assert_work_finishes(*opened)

    def test_leases_policies_and_overrides_hold(self, opened):
        checks.assert_shared_state_holds(opened[0])

    def test_new_work_runs(self, opened):
        app, _, _ = opened
        store = app.store
        limit = seawall.RateLimiter("new", limit_for_period=1000, limit_refresh_period="1s")
        queue = seawall.Queue("new", store, max_depth=10, max_running=2, rate_limiter=limit)
        task, workflow = queue.task(name="t")(lambda n: n), seawall.Workflow("new", store)
        workflow.step(name="s")(lambda ctx: ctx.input)
        if store.engine == "sqlite":
            conn = sqlite3.connect(store.path)
        else:
            conn = psycopg.connect(store._url)

        queue.pause()
        jobs = [task.enqueue(0), *task.enqueue_many([1, 2]), task.options(key="k").enqueue(3)]
        with seawall.LeaderElection("e", store).lead() as term, closing(conn):
            jobs.append(task.options(conn=conn, term=term).enqueue(4))
            runs = [workflow.start(0, conn=conn)]
            conn.commit()
        runs.append(workflow.start(1))
        queue.resume()
        with seawall.Worker(queue, workflow):
            assert [job.result(60) for job in jobs] == [0, 1, 2, 3, 4]
            assert [run.wait(60) for run in runs] == ["completed"] * 2
            runs[0].compensate()
            until(lambda: runs[0].status == "compensated")

        assert queue.purge("succeeded") == 5
        assert seawall.CircuitBreaker("new", store=store).call(lambda: 1) == 1


def test_every_statement_names_its_columns():
    """Covers the statements that the tests above do not reach."""
    table = r"\{+\w+\}+(?: AS \w+)?"
    unnamed = re.compile(
        rf"INSERT INTO {table}\s+(VALUES|SELECT)"
        rf"|SELECT (\w+\.)?\*\s+FROM {table}|RETURNING (\w+\.)?\*"
    )
    assert unnamed.search("INSERT INTO {{plans}} AS p\n VALUES (1)")

    files = Path(seawall.__file__).parent.rglob("*.py")
    found = [(file.name, each[0]) for file in files for each in unnamed.finditer(file.read_text())]

    assert found == []
