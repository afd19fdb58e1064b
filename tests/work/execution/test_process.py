"""`seawall worker` as a process: it replaces itself, and it stops when it is told to."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import seawall
from tests.support.servers import until

APP = """
import asyncio, atexit, os, pathlib, threading, seawall

os.makedirs("elsewhere", exist_ok=True)
folder = pathlib.Path.cwd()
retry = seawall.Retry("quick", wait_duration="1ms")
store = seawall.connect(folder / "jobs.db")
queue = seawall.Queue("q", store, max_running=1, lease="1s", complete_by="300ms", retry=retry)
os.chdir("elsewhere")

def note(text):
    with open(folder / "notes", "a") as notes:
        print(text, file=notes)

note("imported")
atexit.register(note, "exited")

def hang_once():
    note("started")
    if (folder / "notes").read_text().count("started") == 1:
        threading.Event().wait()
    return os.getpid()

queue.task(name="plain")(hang_once)

@queue.task
async def to_thread():
    return await asyncio.to_thread(hang_once)
"""
COMMAND = [sys.executable, "-m", "seawall", "worker", "app"]


@contextmanager
def running(folder, command):
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def enqueue(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with seawall.connect(tmp_path / "jobs.db") as store:
        yield lambda name: seawall.Queue("q", store).task(name=name)(lambda: None).enqueue()


@pytest.mark.parametrize(("task", "processes"), [("plain", 1), ("plain", 2), ("to_thread", 1)])
def test_a_job_that_never_ends_is_ended_with_its_process(tmp_path, enqueue, task, processes):
    job = enqueue(task)

    with running(tmp_path, [*COMMAND, "--grace", "1", "-p", str(processes)]) as process:
        pid = job.result(60)
        notes = (tmp_path / "notes").read_text().split()
        process.terminate()
        assert process.wait(30) == 0

    assert job.record().attempts == 2
    assert (pid == process.pid) == (processes == 1)
    assert "so this process will be replaced" in (tmp_path / "log").read_text()
    if task == "plain":
        assert [each for each in notes if each != "imported"] == ["started", "exited", "started"]


def test_a_signal_during_the_restart_ends_the_worker(tmp_path, enqueue):
    enqueue("plain")
    with (tmp_path / "app.py").open("a") as app:
        app.write("atexit.register(os.kill, os.getpid(), 15)")

    with running(tmp_path, [*COMMAND, "--grace", "1"]) as process:
        assert process.wait(60) == 0

    assert (tmp_path / "notes").read_text().split() == ["imported", "started", "exited"]


@pytest.mark.parametrize("processes", ["1", "2"])
def test_the_first_process_of_a_container_stops_during_its_imports(tmp_path, processes):
    unshare = ["unshare", "--pid", "--kill-child"]
    if subprocess.run(f"{' '.join(unshare)} true", shell=True, capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    slow = "import pathlib, time; pathlib.Path('importing').touch(); time.sleep(100)"
    (tmp_path / "app.py").write_text(slow)

    with running(tmp_path, [*unshare, *COMMAND, "-p", processes]) as process:
        until((tmp_path / "importing").exists)
        # The one child of our own `unshare`, by its id outside the namespace.
        [pid] = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        assert f"NSpid:\t{pid}\t1\n" in Path(f"/proc/{pid}/status").read_text()
        os.kill(int(pid), signal.SIGTERM)

        assert process.wait(30) == 0
