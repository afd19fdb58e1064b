"""Runs the project in `project/`: its own test suite, and its commands, in real processes."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

import seawall

PROJECT = Path(__file__).parent / "project"
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--assert=plain")


class Project:
    """`url` is its development database, which starts empty."""

    def __init__(self, url, database):
        self.url, self.database = url, database

    def run(self, *args, status=0, **env):
        env = {**os.environ, "DATABASE": json.dumps(self.database), **env}
        env.pop("PYTEST_XDIST_WORKER", None)
        done = subprocess.run(
            [sys.executable, *args], cwd=PROJECT, env=env, text=True, capture_output=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def assert_untouched(self):
        if self.url.startswith("sqlite"):
            assert not Path(self.database["NAME"]).exists()
            return
        with psycopg.connect(self.url) as conn:
            assert conn.execute("SELECT relname FROM pg_stat_user_tables").fetchall() == []
            left = "SELECT datname FROM pg_database WHERE starts_with(datname, %s)"
            assert conn.execute(left, [f"test_{self.database['NAME']}"]).fetchall() == []


@pytest.fixture
def project(request, tmp_path):
    if request.param != "postgres":
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{tmp_path}/dev.db"}
        if request.param == "sqlite file":
            database["TEST"] = {"NAME": f"{tmp_path}/test.db"}
        yield Project(f"sqlite:///{tmp_path}/dev.db", database)
        return
    server, name = request.getfixturevalue("postgres"), f"dev{uuid.uuid4().hex[:12]}"
    server.sql(f"CREATE DATABASE {name}")
    url = urlsplit(server.url)._replace(path=name)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "USER": url.username}
    database.update(PASSWORD=url.password, HOST=url.hostname, PORT=url.port)
    yield Project(url.geturl(), database)
    server.sql(f"DROP DATABASE {name} WITH (FORCE)")


def on(*kinds):
    return pytest.mark.parametrize("project", kinds, indirect=True)


def slow(kind):
    return pytest.param(kind, marks=pytest.mark.chaos)


@on("postgres", slow("sqlite"), slow("sqlite file"))
def test_the_projects_suite_passes_and_leaves_nothing(project):
    # Real commits are slow on PostgreSQL. The next test runs all of those.
    quick = "not commits or starts_empty or join_atomic or its_transaction or joins_atomic_wait"
    project.run(*PYTEST, *["-k", quick] * project.url.startswith("postgres"))
    project.assert_untouched()


@pytest.mark.chaos
@on("sqlite", "postgres")
def test_so_it_does_with_xdist_and_with_djangos_own_runner(project):
    project.run(*PYTEST, "-n", "2")
    for parallel in ("1", "2"):
        output = project.run(
            "manage.py", "test", "--pattern=check_store.py", "--parallel", parallel
        )
        assert "Ran 3 tests" in output
    project.assert_untouched()


PRODUCE = """
import sys
from django.db import transaction
from shop import elsewhere, jobs, models
with transaction.atomic():
    models.Order.objects.create(name="a")
    jobs.pay.enqueue("a"), jobs.checkout.start("a", id="r"), elsewhere.create.enqueue("b")
    assert jobs.orders.stats().ready == 0
"""
WORKERS = {
    "manage.py": ("manage.py", "seawall", "worker"),
    "seawall": ("-m", "seawall", "worker", "shop.jobs", ":default"),
    "processes": ("manage.py", "seawall", "worker", "-p", "2", "--actuator", "0"),
}


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("project", "worker"),
    [("postgres", "manage.py"), ("sqlite", "seawall"), ("postgres", "processes")],
    indirect=["project"],
)
def test_migrate_makes_the_tables_and_the_worker_finds_every_task(project, worker):
    assert "seawall's workflow tables" in project.run("manage.py", "migrate", "--run-syncdb")
    project.run("manage.py", "shell", "-c", PRODUCE)

    project.run(*WORKERS[worker], "--until-idle", DJANGO_SETTINGS_MODULE="settings")

    with seawall.connect(project.url) as store:
        results = [seawall.Queue(name, store).jobs("succeeded") for name in ("orders", "default")]
        assert [job.result for [job] in results] == [1, 2]
        assert seawall.work.workflow.find_run(store, "r").status == "completed"


@on(slow("sqlite"))
def test_a_task_whose_worker_dies_runs_again(project):
    shell, worker = ("manage.py", "shell", "-c"), (*WORKERS["manage.py"], "--until-idle")
    enqueue = "from shop.elsewhere import *; print('id', die_once.enqueue().id)"
    job = project.run(*shell, enqueue).split()[-1]

    project.run(*worker, status=9)
    project.run(*worker)

    read = f"from shop.elsewhere import *; r = die_once.get_result({job!r})"
    assert "SUCCESSFUL 2" in project.run(*shell, f"{read}; print(r.status, r.attempts)")


@on(slow("sqlite"))
def test_commands_that_need_no_database_open_none(project):
    assert "seawall.W002" in project.run("manage.py", "check")
    assert "worker" in project.run("manage.py", "seawall")
    assert "no queue or workflow called 'x'" in project.run(
        "manage.py", "seawall", "worker", ":x", status=1
    )
    project.assert_untouched()


@pytest.mark.chaos
def test_a_project_whose_database_cannot_be_a_store_still_migrates():
    project = Project(None, {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"})
    assert "seawall.W001" in project.run("manage.py", "migrate")
