"""A job process, and the messages that it exchanges with its worker."""

import asyncio
import logging
import os
import pickle
import signal
import sys
from types import SimpleNamespace

import pytest

import seawall
from seawall.work.isolation import pool, references
from seawall.work.isolation.messages import Call, Loaded, Progress, Status
from seawall.work.jobs.claims import Claim
from tests.support.calls import eventually, holds_after_fork
from tests.work.execution import isolated_tasks as tasks

FOREVER = 2**62


class Conversation:
    def __init__(self):
        self.process = pool.JobProcess()

    def load(self, function):
        return self.process.load(pool.load_request(function, "task", None))

    def start(self, function, *args, trusted_until=FOREVER):
        """Returns the job's first message."""
        self.load(function)
        claim = Claim("7", 1, 2, "work", None, None, None, False, trusted_until)
        self.process.send(Call("q", claim, pickle.dumps((args, {})), None))
        return self.next() if trusted_until else None

    def next(self):
        return eventually(lambda: self.process.receive(1), 30)


@pytest.fixture(scope="module")
def job():
    """One process for most tests, because it takes a while to start."""
    yield (conversation := Conversation())
    conversation.process.close()


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the open files")
def test_what_a_job_starts_has_nothing_of_the_worker(job):
    seen = pickle.loads(job.start(tasks.surroundings).result)

    assert seen == {"inherited": False, "fork is detached": True, "loading": (True, False)}


def test_only_the_current_job_reports_progress(job):
    for value in (1, 2):
        assert job.start(tasks.report, value) == Progress(str(value))
        assert pickle.loads(job.next().result) is None


def test_a_job_learns_of_a_renewal_and_of_a_stop(job):
    job.start(tasks.wait_until_active, trusted_until=0)

    job.process.send(Status(False, FOREVER))
    assert job.next() == Progress('"active"')
    job.process.send(Status(True, FOREVER))

    assert pickle.loads(job.next().result) is None


def test_a_coroutine_is_cancelled_once_and_spoils_its_process(job):
    assert job.start(tasks.clean_up_slowly) == Progress('"started"')

    for renewal in range(3):
        job.process.send(Status(True, FOREVER + renewal))

    assert job.next() == Progress('"cleaned up"')
    failure = job.next()
    assert (type(failure.error()), failure.is_tainted) == (asyncio.CancelledError, True)


@pytest.mark.parametrize(
    ("call", "message", "is_tainted"),
    [
        ((tasks.fail, "permanent"), "PermanentError: no", False),
        ((tasks.act, "return a lock"), "its result, a lock, cannot be pickled", False),
        ((tasks.leave_a_call,), "TimeLimitExceeded", True),
    ],
)
def test_only_a_failure_that_leaves_work_running_spoils_the_process(job, call, message, is_tainted):
    failure = job.start(*call)

    assert (message in failure.description[0], failure.is_tainted) == (True, is_tainted)


def test_a_task_that_cannot_be_imported_is_a_failure(job):
    request = pool.load_request(tasks.act, "task", None)

    failure = job.process.load(request._replace(function=b"cno_such_module\nwork\n."))

    assert (type(failure.error()), failure.is_tainted) == (ModuleNotFoundError, False)


def test_its_output_and_logs_arrive_and_it_exits_when_idle(capfd, caplog, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    job = Conversation()
    try:
        job.start(tasks.write)
        printed = capfd.readouterr()
        traces = [job.load(tasks.trace), job.start(tasks.trace) and job.load(tasks.trace)]
        job.start(tasks.leave_a_thread)
        with pytest.raises(seawall.ProcessDied, match="killed by SIGKILL"):
            job.next()
    finally:
        job.process.close()

    [record] = caplog.records
    assert (printed.out, "Logging error" in printed.err) == ("printed", True)
    assert (record.getMessage(), record.exc_text) == ("100% of it", "KeyError: 'k'")
    assert (record.queue, record.job, record.attempt, record.order) == ("q", "7", 2, 7)
    assert traces == [Loaded(False), Loaded(True)]


@pytest.fixture
def start(monkeypatch):
    """Starts a job process that runs `code` in place of seawall's program."""
    processes = []

    def start(code):
        monkeypatch.setattr(pool, "_PROGRAM", f"import os, sys; {code}")
        processes.append(pool.JobProcess())
        return processes[-1]

    yield start
    for each in processes:
        each.close()


@pytest.mark.parametrize(
    ("code", "how"),
    [
        ("os._exit(0)", "exited with status 0"),
        (f"os.kill(os.getpid(), {signal.NSIG - 2})", f"was killed by signal {signal.NSIG - 2}"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="it needs a real-time signal")
def test_the_error_says_how_a_process_ended_and_no_file_stays_open(start, monkeypatch, code, how):
    process = start(code)
    files = set(os.listdir("/dev/fd"))  # noqa: PTH208

    with pytest.raises(seawall.ProcessDied, match=f"the job's process {how}$"):
        process.receive(30)

    assert len(files - set(os.listdir("/dev/fd"))) >= 2  # noqa: PTH208
    with monkeypatch.context() as patch:
        patch.setattr(os, "killpg", lambda *_: pytest.fail("its id may be another's by now"))
        process.kill()


def test_an_import_gets_two_minutes_however_much_it_logs(start, monkeypatch, clock):
    process, waits = start("os.read(int(sys.argv[3]), 1)"), []
    assert not process.is_reused
    process.is_reused = True
    clock.advance(1000)
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: clock.elapsed))
    monkeypatch.setattr(process, "receive", lambda left: waits.append(left) or clock.advance(59.75))

    with pytest.raises(seawall.ProcessDied, match="did not import the task in 120s"):
        process.load(None)

    assert (waits, process.is_reused) == ([120, 60.25, 0.5], False)


def test_a_fork_of_the_worker_neither_kills_a_process_nor_keeps_it_alive(start):
    process = start("os.read(int(sys.argv[3]), 1)")

    def is_let_go():
        process.kill()
        return process._pipe.closed and process._connection.closed

    assert holds_after_fork(is_let_go)
    assert process.receive(0.02) is None


def test_idle_processes_get_a_second_to_exit(monkeypatch, clock):
    waits, closed = [], []

    class Slow:
        send, close = staticmethod(lambda message: None), staticmethod(lambda: closed.append(1))
        receive = staticmethod(lambda left: waits.append(left) or clock.advance(0.5))

    clock.advance(1000)
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: clock.elapsed))
    monkeypatch.setattr(pool, "JobProcess", Slow)
    processes = pool.ProcessPool()
    for each in [processes.acquire(), processes.acquire()]:
        processes.release(each, reuse=True)

    processes.close()

    assert (waits, closed) == ([1, 0.5], [1, 1])


def test_where_no_job_process_can_be_started(monkeypatch):
    monkeypatch.setenv(pool.LOADING_VARIABLE, "1")
    with pytest.raises(seawall.ConfigError, match="importing a task's module starts a worker"):
        pool.ProcessPool()

    monkeypatch.setattr(pool, "os", SimpleNamespace(name="nt", environ={}))
    with pytest.raises(seawall.ConfigError, match="not available on Windows"):
        pool.ProcessPool()


@pytest.mark.parametrize(
    ("ready", "module", "databases"),
    [(True, "a", {"main": "1"}), (False, "a", None), (True, "", None)],
)
def test_a_process_gets_the_workers_log_levels_and_databases(
    monkeypatch, caplog, ready, module, databases
):
    caplog.set_level(logging.INFO, "shop.orders"), logging.getLogger("shop.unset")
    settings = SimpleNamespace(DATABASES={"main": {"NAME": 1}, "unused": {}})
    monkeypatch.setitem(
        sys.modules, "django.apps", SimpleNamespace(apps=SimpleNamespace(ready=ready))
    )
    monkeypatch.setitem(sys.modules, "django.conf", SimpleNamespace(settings=settings))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", module)

    request = pool.load_request(tasks.act, "task", None)

    assert (request.django_databases, request.main) == (databases, {})
    assert (request.log_levels["shop.orders"], request.log_levels.get("shop.unset")) == (20, None)


def test_a_function_with_no_name_of_its_own_is_sent_as_a_value():
    assert pickle.loads(references.dump(",".join, "task"))("ab") == "a,b"


GUARDED = "if __name__ == '__main__': pass"


@pytest.mark.parametrize(
    ("file", "code", "module", "how"),
    [
        ("app.py", GUARDED, None, "init_main_from_path"),
        ("app.py", GUARDED, "shop.app", "init_main_from_name"),
        ("app.py", "if DEBUG: pass", None, None),
        ("__main__.py", GUARDED, "shop.__main__", None),
        ("<stdin>", None, None, None),
    ],
)
def test_the_main_script_is_imported_only_if_that_does_not_run_it(
    tmp_path, monkeypatch, file, code, module, how
):
    if code:
        (tmp_path / file).write_text(code)
    main = SimpleNamespace(
        __file__=str(tmp_path / file), __spec__=module and SimpleNamespace(name=module)
    )
    monkeypatch.setitem(sys.modules, "__main__", main)

    if how is None:
        with pytest.raises(seawall.ConfigError, match="defined in the main script"):
            references.main_script_for(b"shop", b"__main__")
    else:
        found = references.main_script_for(b"shop", b"__main__")
        assert found == {how: module or main.__file__, "sys_argv": sys.argv}
