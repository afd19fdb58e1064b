"""A live service on the last release is upgraded by the changelog's steps, and loses nothing."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import psycopg
import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from tests.stores.released import checks
from tests.support.doc_tables import ROOT
from tests.support.servers import PASSWORD, program
from tests.upgrade.old_service import application

SLOW = pytest.mark.chaos


@pytest.fixture
def old_service(release):
    """Returns a function that starts a command of the service."""
    processes = []

    def start(*arguments):
        env = {**os.environ, "PYTHONPATH": str(release / "src")}
        command = [sys.executable, "-m", "tests.upgrade.old_service", *arguments]
        processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def own_database(site, suffix=""):
    if site.kind == "sqlite":
        return site.url + suffix
    site.server.sql(f"CREATE DATABASE {site.namespace}{suffix}")
    return f"{site.url.removesuffix('postgres')}{site.namespace}{suffix}"


def own_role(site, url):
    """Returns the URL of a role that may create tables, and a function that takes that right."""
    if site.kind == "sqlite":
        return url, lambda: None

    def sql(statement):
        with psycopg.connect(url) as admin:
            admin.execute(statement)

    role = site.namespace
    sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT CREATE ON SCHEMA public TO {role}")
    revoke = f"REVOKE CREATE ON SCHEMA public FROM {role}, PUBLIC"
    return url.replace("//seawall:", f"//{role}:"), partial(sql, revoke)


def back_up(site, url):
    """Returns the URL of a store that was restored from a backup."""
    copy = own_database(site, "_copy")
    if site.kind == "sqlite":
        paths = [each.removeprefix("sqlite:///") for each in (url, copy)]
        with closing(sqlite3.connect(paths[0])) as db, closing(sqlite3.connect(paths[1])) as target:
            db.backup(target)
    else:
        dump = subprocess.check_output([program("pg_dump"), "-Fc", url])
        subprocess.run([program("pg_restore"), "-d", copy], input=dump, check=True)
    return copy


@pytest.mark.parametrize(
    ("sql_site", "uses_redis", "stop"),
    [
        ("sqlite", False, signal.SIGTERM),
        ("postgres", True, signal.SIGTERM),
        pytest.param("postgres", False, signal.SIGTERM, marks=SLOW),
        # The jobs of a killed worker wait for its leases.
        pytest.param("sqlite", True, signal.SIGKILL, marks=SLOW),
        pytest.param("postgres", False, signal.SIGKILL, marks=SLOW),
    ],
    indirect=["sql_site"],
)
def test_an_upgrade_loses_nothing(
    request, monkeypatch, release, old_service, sql_site, uses_redis, stop
):
    monkeypatch.setenv("SEAWALL_NAMESPACE", sql_site.namespace)
    admin_url = own_database(sql_site)
    url, forbid_new_tables = own_role(sql_site, admin_url)
    urls = [url, request.getfixturevalue("redis").url if uses_redis else url]
    service = old_service("serve", *urls)
    facts = json.loads(service.stdout.readline())
    assert facts["source"].startswith(str(release))

    service.send_signal(stop)
    service.wait()
    facts |= json.load(old_service("read", *urls).stdout)
    forbid_new_tables()
    backup = back_up(sql_site, admin_url)
    migration = CliRunner().invoke(main, ["migrate", "--store", admin_url])
    assert migration.exit_code == 0, migration.output
    calls = []
    app = application(*urls, on_call=lambda *call: calls.append(call))

    with app.store, app.shared:
        checks.assert_reads_as_before(app, facts)
        checks.assert_work_finishes(
            app, facts, calls, stop == signal.SIGKILL, delayed=("due soon", "due in a month")
        )
        checks.assert_shared_state_holds(app)
        assert seawall.audit_trail(app.store, kind="run", id="waiting")[0].action == "approve"
    if stop == signal.SIGKILL:  # The way back: the backup opens, and the migrated store does not.
        assert json.load(old_service("read", backup, backup).stdout)["runs"] == facts["runs"]
        assert old_service("read", *urls).wait() == 1
