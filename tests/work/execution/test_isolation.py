"""`isolation="process"`, with real processes. Each takes a while to start, so tests share them."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

import seawall
from tests.support.servers import until
from tests.work.execution import isolated_tasks as tasks
from tests.work.execution.subjects import attempts


@pytest.fixture
def queue(store):
    return seawall.Queue("q", store, isolation="process")


def processes_in(path):
    until(path.exists)
    return [psutil.Process(int(each)) for each in path.read_text().split()]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_job_has_what_it_has_on_a_thread(queue, caplog):
    caplog.set_level(logging.INFO, "shop")
    describe, loop_id = queue.task(complete_by="1h")(tasks.describe), queue.task(tasks.loop_id)

    with seawall.Worker(queue, concurrency=1, around=tasks.around):
        job = describe.enqueue(Decimal("1.5"))
        pid, amount, job_id, around, remaining = job.result(60)
        process = psutil.Process(pid)
        loops = [loop_id.enqueue() for _ in range(2)]
        until(lambda: loops[1].state in ("succeeded", "dead"))

    assert (amount, job_id, around) == (Decimal(3), job.id, job.id)
    assert 3500 < remaining < 3600
    assert job.record().progress == {"done": 1}
    assert "doubling 1.5" in caplog.messages
    assert loops[0].result(0) == loops[1].result(0)
    assert loops[0].result(0)[0] == pid != os.getpid()
    assert not process.is_running()


@pytest.mark.parametrize("limits", [{}, pytest.param({"max_running": 1}, marks=pytest.mark.chaos)])
def test_a_job_is_killed_at_complete_by_with_what_it_started(store, tmp_path, limits):
    queue = seawall.Queue("q", store, retry=attempts(1), **limits)
    act = queue.task(isolation="process", complete_by="1s")(tasks.act)

    with seawall.Worker(queue):
        job = act.enqueue("hold the GIL", str(tmp_path / "pids"))
        with pytest.raises(seawall.JobFailed, match="passed its complete_by"):
            job.result(60)
        for pid in map(int, (tmp_path / "pids").read_text().split()):
            with suppress(psutil.NoSuchProcess):
                until(partial(has_ended, psutil.Process(pid)))


def test_a_crash_takes_only_its_own_job(store, tmp_path):
    retry = attempts(2, retry_exceptions=[ConnectionError])
    queue = seawall.Queue("q", store, isolation="process", retry=retry)
    act = queue.task(tasks.act)

    with seawall.Worker(queue, concurrency=2):
        neighbour = act.enqueue("wait for a file", str(tmp_path / "pids"))
        process, _ = processes_in(tmp_path / "pids")
        process.terminate()  # As systemd does to all processes of a service.
        crash = act.enqueue("crash")
        with pytest.raises(seawall.JobFailed, match=r"ProcessDied: .* killed by SIGSEGV"):
            crash.result(60)
        (tmp_path / "pids.go").touch()
        assert neighbour.result(60) == process.pid

        process.kill()  # The death of an idle process is no job's failure.
        until(lambda: has_ended(process))
        after = act.enqueue("nothing")
        assert after.result(60) != process.pid

    assert [each.record().attempts for each in (crash, neighbour, after)] == [2, 1, 1]


class Responder(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:]))
        self.send_header("Retry-After", "7200")
        self.end_headers()

    def log_message(self, *_): ...


def test_errors_mean_what_they_mean_on_a_thread(store):
    def outcomes(isolation):
        queue, events = seawall.Queue(isolation, store, isolation=isolation), {}
        queue.subscribe(lambda event: events.update({event.job: event}))
        fail = queue.task(tasks.fail)
        only_51 = attempts(2, retry_exception_predicate=lambda error: error.code == 51)
        jobs = [queue.task(name="own", retry=only_51)(tasks.fail).enqueue("own")]
        jobs += fail.enqueue_many(["local", "permanent", "later", "rejected", "group"])
        jobs.append(fail.enqueue("", f"http://127.0.0.1:{server.server_port}/503"))
        not_retried = queue.task(name="listed", retry=attempts(2))(tasks.fail)
        jobs.append(not_retried.enqueue("", f"http://127.0.0.1:{server.server_port}/404"))
        jobs.append(not_retried.enqueue("", f"http://127.0.0.1:{closed.getsockname()[1]}"))
        seawall.Worker(queue, concurrency=1).run_until_idle(timeout=100)
        assert "isolated_tasks.py" in jobs[0].record().traceback
        return [
            (record.state, record.attempts, record.error, getattr(events[job.id], "wait", 0) > 3000)
            for job in jobs
            for record in [job.record()]
        ]

    with HTTPServer(("127.0.0.1", 0), Responder) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert outcomes("process") == outcomes("thread")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("return a lock", "the task ran, but its result"),
        ("exit", "exited with status 3"),
        ("sys.exit", "SystemExit: 3"),
    ],
)
@pytest.mark.chaos
def test_other_endings_are_explained(queue, what, message):
    job = queue.task(retry=attempts(1))(tasks.act).enqueue(what)
    seawall.Worker(queue).run_until_idle(timeout=60)

    assert message in job.record().error


@pytest.mark.chaos
def test_a_cancelled_job_is_told_to_stop(store, tmp_path):
    queue = seawall.Queue("q", store, isolation="process", lease="2s")
    act, sleep = queue.task(tasks.act), queue.task(tasks.sleep)
    plain = act.enqueue("wait until inactive", str(tmp_path / "pids"))
    coroutine = sleep.enqueue(str(tmp_path / "sleeps"))

    with seawall.Worker(queue):
        until(lambda: (tmp_path / "pids").exists() and (tmp_path / "sleeps").exists())
        plain.cancel()
        coroutine.cancel()
        until(lambda: (plain.state, coroutine.state) == ("succeeded", "cancelled"))

    assert (tmp_path / "sleeps").read_text() == "cleaned up"


def test_after_the_grace_period_a_job_is_killed_and_handed_back(store, tmp_path):
    queue = seawall.Queue("q", store, isolation="process", max_running=1)
    job = queue.task(tasks.act).enqueue("hold the GIL", str(tmp_path / "pids"))

    with seawall.Worker(queue, grace=0):
        processes = processes_in(tmp_path / "pids")

    until(lambda: all(map(has_ended, processes)))
    assert (job.state, job.record().attempts) == ("ready", 0)


def test_a_job_cannot_escape_an_isolated_store(queue):
    act = queue.task(tasks.act)

    with seawall.testing.isolated_store() as store:
        job = act.enqueue("nothing")
        store.advance(0, queue)
        assert job.result(0) == os.getpid()


SCRIPT = """
import dataclasses, sys, seawall
from tests.work.execution import isolated_tasks

queue = seawall.Queue("q", seawall.connect("jobs.db"), isolation="process")

@dataclasses.dataclass
class Request:
    path: str

@queue.task
def hang(request: Request):
    isolated_tasks.act("hold the GIL", request.path)

def main():
    hang.enqueue(Request("pids"))
    seawall.Worker(queue).run()
"""


def start_script(folder, ending):
    (folder / "script.py").write_text(SCRIPT + ending)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "script.py"]
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the job must release the GIL")
def test_a_job_does_not_outlive_its_killed_worker(tmp_path):
    with start_script(tmp_path, "if __name__ == '__main__': main()") as worker:
        try:
            processes = processes_in(tmp_path / "pids")
        finally:
            worker.send_signal(signal.SIGKILL)

    until(lambda: all(map(has_ended, processes)))


def test_a_script_with_no_main_guard_is_not_run_again(tmp_path):
    with start_script(tmp_path, "main()") as worker:
        try:
            assert "Move the task to a module" in worker.communicate(timeout=60)[1]
        finally:
            worker.kill()


def test_what_a_process_cannot_import_is_refused_when_the_worker_starts(store, queue):
    queue.task(name="local")(lambda: None)
    with pytest.raises(seawall.ConfigError, match="task 'local' runs in another process"):
        seawall.Worker(queue).run_until_idle()

    other = seawall.Queue("other", store, isolation="process")
    other.task(tasks.act)
    with pytest.raises(seawall.ConfigError, match="around runs in another process"):
        seawall.Worker(other, around=lambda: None).run_until_idle()
