"""`--max-jobs`, `--max-memory`, and the replacement of processes that die."""

import subprocess
import sys
import threading
from collections import Counter

import pytest
from click.testing import CliRunner

import seawall
from seawall.cli.commands.worker import command
from seawall.cli.worker_lifecycle import RESTART_STATUS
from seawall.cli.worker_processes import Replacement
from tests.support.servers import until

APP = """
import os, pathlib, time, uuid, seawall

if pathlib.Path("broken").exists():
    raise SystemExit(3)
queue = seawall.Queue("q", seawall.connect("jobs.db"))
PROCESS, LEAKED = uuid.uuid4().hex, []

@queue.task
def work(leak=0, until_logged=''):
    LEAKED.append(b"x" * leak)
    while until_logged not in pathlib.Path("log").read_text():
        time.sleep(0.01)
    time.sleep(0.3 if until_logged else 0)  # Time in which a grace period of 0 would end.
    return PROCESS

isolated = queue.task(name="isolated", isolation="process")(work.fn)

@queue.task
def die():
    pathlib.Path("broken").touch()
    os._exit(3)
"""
COMMAND = [sys.executable, "-m", "seawall", "worker", "app"]
chaos = pytest.mark.chaos


@pytest.fixture
def queue(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with seawall.connect(tmp_path / "jobs.db") as store:
        yield seawall.Queue("q", store)


def drain(folder, *options):
    arguments = [*COMMAND, "--until-idle", "--grace", "0", *options]
    with (folder / "log").open("w") as log:
        run = subprocess.run(arguments, cwd=folder, stderr=log, timeout=100)
    assert run.returncode == 0, (folder / "log").read_text()
    return (folder / "log").read_text()


@pytest.mark.parametrize("processes", ["1", pytest.param("2", marks=chaos)])
def test_no_process_runs_more_than_max_jobs(tmp_path, queue, processes):
    jobs = queue.task(name="work")(lambda: None).enqueue_many([()] * 5)

    log = drain(tmp_path, "--max-jobs", "3", "-p", processes)

    assert max(Counter(job.result(0) for job in jobs).values()) <= 3
    assert {job.record().fence for job in jobs} == {1}
    assert "WARNING" not in log


@pytest.mark.parametrize("task", ["work", pytest.param("isolated", marks=chaos)])
def test_a_process_over_max_memory_finishes_its_jobs_and_takes_no_more(tmp_path, queue, task):
    work = queue.task(name=task)(lambda leak, until_logged: None)
    long = work.enqueue(0, "--max-memory")
    jobs = work.enqueue_many([(150_000_000, ""), (0, "--max-memory"), (0, "")])

    log = drain(tmp_path, "--max-memory", "140MB", "-c", "2")

    assert log.count("over --max-memory") == 1
    assert jobs[-1].result(0) not in (long.result(0), jobs[0].result(0))
    assert {job.record().fence for job in (long, *jobs)} == {1}


@pytest.mark.parametrize("size", ["500", "0MB", "lots", "-1GB"])
def test_a_size_needs_its_unit(size):
    result = CliRunner().invoke(command, ["app", "--max-memory", size])

    assert "such as 500MB" in result.output


def test_a_worker_stops_at_max_jobs_but_not_while_a_job_waits_for_another(queue):
    child = queue.task(name="child")(lambda: 1)
    parent = queue.task(name="parent")(lambda: sum(child.enqueue().result(60) for _ in range(3)))
    job = parent.enqueue()

    seawall.Worker(queue, max_jobs=1, grace=0).run()

    assert (job.result(0), job.record().fence) == (3, 1)


def test_an_abandoned_attempt_counts_and_is_not_waited_for(queue):
    gate = threading.Event()
    jobs = queue.task(name="hang", complete_by="20ms")(gate.wait).enqueue_many([60, 60])

    seawall.Worker(queue, max_jobs=1, grace=0).run()
    gate.set()

    assert sorted(job.record().attempts for job in jobs) == [0, 1]


def test_a_run_continues_in_the_next_worker(queue):
    workflow, calls = seawall.Workflow("w", queue.store), []
    for name in "abcde":
        workflow.step(name=name)(lambda ctx: calls.append(ctx.step))
    run = workflow.start()

    seawall.Worker(workflow, max_jobs=2).run()
    assert len(calls) == 2
    seawall.Worker(workflow).run_until_idle(timeout=60)

    assert (run.status, calls) == ("completed", list("abcde"))


def test_the_wait_doubles_while_processes_fail_early():
    replacement, waits = Replacement(0.0, 0.0), []
    for status, uptime in [*[(1, 5)] * 7, (-9, 60), (1, 5), (RESTART_STATUS, 1), (0, 1)]:
        replacement = replacement.next(status, replacement.at + uptime)
        waits.append(replacement.wait)

    assert waits == [1, 2, 4, 8, 16, 30, 30, 1, 2, 0, 1]


@chaos
def test_a_child_that_keeps_failing_is_started_less_often(tmp_path, queue):
    queue.task(name="die")(lambda: None).enqueue()
    log = tmp_path / "log"

    with (
        log.open("w") as file,
        subprocess.Popen([*COMMAND, "-p", "2"], cwd=tmp_path, stderr=file) as parent,
    ):
        try:
            until(lambda: "replacing it in 4s" in log.read_text())
            (tmp_path / "broken").unlink()
            assert queue.task(name="work")(lambda: None).enqueue().result(60)
        finally:
            parent.terminate()
        assert parent.wait(30) == 0
