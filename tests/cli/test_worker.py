"""Finding a module's queues. Workers under signals are in tests/work/queues/test_fleet.py."""

import socket
import subprocess
import sys
from types import ModuleType

import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from seawall.work.storage.schema import RUNS

APP = """
import seawall
mail = seawall.Queue("mail", seawall.connect())
@mail.task
def send(to):
    return f"sent to {to}"
"""


def worker(folder, *arguments):
    (folder / "app.py").write_text(APP)
    (folder / "only_tasks.py").write_text("from app import send")
    (folder / "broken.py").write_text("import absent_dependency")
    (folder / "exits.py").write_text("raise SystemExit(0)")
    (folder / "watched.py").write_text("from app import *\nactuator = seawall.web.Actuator()")
    command = [sys.executable, "-P", "-m", "seawall", "worker", *arguments, "--store", "jobs.db"]
    return subprocess.run([*command, "--until-idle"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("arguments", ["app.py", "only_tasks app:mail --processes 2"])
def test_it_runs_what_it_finds(tmp_path, arguments):
    queue = seawall.Queue("mail", seawall.connect(tmp_path / "jobs.db", namespace="shop"))
    job = queue.task(name="send")(lambda to: None).enqueue("ada")

    run = worker(tmp_path, *arguments.split(), "--namespace", "shop", "--grace", "1.5")

    assert run.returncode == 0, run.stderr
    assert "working on 'mail', up to 8" in run.stderr
    assert job.result(0) == "sent to ada"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.jobs -p 2", "Error: there is no module 'absent.jobs'"),
        ("app:sms", "Error: app has no queue or workflow called 'sms'"),
        ("broken", "No module named 'absent_dependency'"),
        ("broken -p 3", "No module named 'absent_dependency'"),
        ("exits -p 2", "the first worker ended with status 0"),
        ("app --actuator 0", "Error: --actuator needs one seawall.web.Actuator in app"),
        ("app --around app:absent", "app has no 'absent'"),
        ("app --grace soon", "grace is 'soon'"),
    ],
)
def test_mistakes_are_explained(tmp_path, arguments, message):
    run = worker(tmp_path, *arguments.split())

    assert run.returncode == 1
    assert run.stderr.count(message) == 1


@pytest.mark.parametrize("processes", ["1", "2"])
def test_a_port_that_another_program_has_is_an_error(tmp_path, processes):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        run = worker(tmp_path, "watched", "-p", processes, "--actuator", f"127.0.0.1:{port}")

    assert run.returncode == 1
    assert f"cannot listen on port {port}" in run.stderr


def test_check_finds_changed_steps_and_runs_nothing(sql_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "flows", module := ModuleType("flows"))
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def check(step, **settings):
        module.trip = seawall.Workflow("trip", sql_store, **settings)
        module.trip.step(name=step)(lambda ctx: None)
        return CliRunner().invoke(main, ["worker", "flows", "--check"])

    assert check("flight").exit_code == 0
    assert not sql_store.has(RUNS)
    run = module.trip.start()

    changed = check("train")
    assert changed.exit_code == 1 and "has changed under version 1" in changed.output
    assert check("flight").exit_code == check("train", version=2).exit_code == 0
    assert run.status == "pending"
