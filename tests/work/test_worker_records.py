"""The list of a store's workers, and the heartbeats behind it."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

import seawall
from seawall import cli, list_workers
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.wording import rough_duration
from seawall.work.poller import heartbeat, maintenance
from seawall.work.storage.operations import Batch
from seawall.work.worker_records import read_coverage
from tests.support.actuator import Operator
from tests.support.calls import eventually

APP = """
import time, seawall
mail = seawall.Queue("mail", seawall.connect())
@mail.task
def send():
    time.sleep(60)
"""


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL", 10 * MILLISECOND)
    monkeypatch.setattr(maintenance, "INTERVAL", 10 * MILLISECOND)


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def mail(sql_store, gate):
    queue = seawall.Queue("mail", sql_store)
    queue.send = queue.task(name="send")(lambda: gate.wait(30))
    queue.task(name="bounce")(lambda: None)
    return queue


def trip(store, gate, version=1, step="hotel"):
    workflow = seawall.Workflow("trip", store, version=version)
    workflow.step(name=step)(lambda ctx: gate.wait(30))
    return workflow


def the_worker(store, condition=lambda worker: True):
    found = []

    def look():
        found[:] = list_workers(store)
        return len(found) == 1 and condition(found[0])

    eventually(look)
    return found[0]


def silence(store, seconds):
    store.execute("UPDATE {workers} SET seen_at = seen_at - :age", {"age": seconds * SECOND})


def without_goodbye(monkeypatch, *sources):
    with monkeypatch.context() as patch:
        patch.setattr(heartbeat.Heartbeat, "remove", lambda self: None)
        seawall.Worker(*sources).run_until_idle()


def test_a_worker_is_listed_with_what_it_takes_and_runs(sql_store, mail, gate, quick_beats):
    old, new = trip(sql_store, gate), trip(sql_store, gate, version=2)
    job = mail.send.enqueue()
    new.start({}, id="order:7/")
    assert list_workers(sql_store) == []

    with seawall.Worker(mail, old, new, concurrency=3, release="2.4.0 «b»"):
        worker = the_worker(sql_store, lambda it: sum(bool(w.since) for w in it.running) == 2)
        shown = Operator("wsgi", store=sql_store, token=None, read_token="right-token")
        [listed] = shown.read("workers")["workers"]
        assert job.record().worker == worker.id
        gate.set()

    assert (worker.status, worker.host, worker.pid) == ("alive", socket.gethostname(), os.getpid())
    assert (worker.release, worker.seawall_version) == ("2.4.0 «b»", seawall.__version__)
    assert (worker.queues, worker.workflows) == ({"mail": ("bounce", "send")}, {"trip": (1, 2)})
    running = {(it.id, it.queue, it.task, it.attempt, it.workflow) for it in worker.running}
    assert running == {(job.id, "mail", "send", 1, None), ("order:7/", None, None, None, "trip")}
    assert all(worker.started_at - 5 < it.since <= worker.seen_at for it in worker.running)
    assert listed["workflows"] == [{"name": "trip", "version": n} for n in (1, 2)]
    assert listed["queues"] == [{"name": "mail", "tasks": ["bounce", "send"]}]
    assert {(it["kind"], it["id"]) for it in listed["running"]} == {
        ("job", job.id),
        ("run", "order:7/"),
    }
    assert list_workers(sql_store) == []


def test_a_stopping_worker_is_listed_but_serves_nothing(sql_store, mail, gate):
    mail.send.enqueue()
    with seawall.Worker(mail) as worker:
        the_worker(sql_store, lambda it: it.running)
        coverage = read_coverage(sql_store)
        assert (coverage.serves("mail", "send"), coverage.serves("mail", "fax")) == (True, False)
        assert coverage.workers_of("mail") == 1
        worker.stop()
        the_worker(sql_store, lambda it: it.status == "stopping")
        assert not read_coverage(sql_store).serves("mail", "send")
        gate.set()


def test_a_workflow_whose_steps_have_changed_is_not_served(sql_store, mail, gate):
    trip(sql_store, gate).start({})
    with seawall.Worker(mail, trip(sql_store, gate, step="car")):
        assert the_worker(sql_store).workflows == {}
        assert read_coverage(sql_store).workers_of("workflow:trip") == 0


def test_a_silent_worker_is_lost_and_then_removed(sql_store, mail, monkeypatch):
    without_goodbye(monkeypatch, mail)
    assert the_worker(sql_store).status == "alive"

    silence(sql_store, 15)
    assert the_worker(sql_store).status == "lost"
    assert read_coverage(sql_store).workers_of("mail") == 0
    seawall.Worker(mail).run_until_idle()
    assert the_worker(sql_store).silent_for >= 15

    silence(sql_store, 3600)
    assert list_workers(sql_store) == []
    seawall.Worker(mail).run_until_idle()
    assert sql_store.read("SELECT count(*) FROM {workers}") == [(0,)]


def test_a_worker_whose_row_was_removed_comes_back(sql_store, mail, quick_beats):
    with seawall.Worker(mail):
        before = the_worker(sql_store)
        sql_store.execute("DELETE FROM {workers}")
        after = the_worker(sql_store)
    assert (after.id, after.queues) == (before.id, before.queues)


def test_a_busy_worker_sends_no_heartbeat_per_job(sql_store, mail, gate, monkeypatch):
    gate.set()
    mail.send.enqueue_many([()] * 100)
    monkeypatch.setattr(heartbeat, "INTERVAL", 3600 * SECOND)
    batches, original = [], sql_store.batch

    def recording(statements, **options):
        batches.append(["{workers}" in sql for sql, _ in statements])
        return original(statements, **options)

    monkeypatch.setattr(sql_store, "batch", recording)
    seawall.Worker(mail, concurrency=2).run_until_idle()

    first, *others, last = [each for each in batches if any(each)]
    assert not all(first), "the first heartbeat shares a round trip"
    assert last == [True]
    assert len(others) <= 1, "only one more, if it still held a job when it began to stop"


def test_a_heartbeat_that_is_not_answered_is_sent_again(tmp_path, monkeypatch):
    store = seawall.connect(tmp_path / "jobs.db")
    queue, send, failed = seawall.Queue("q", store), Batch.send, []
    queue.task(name="t")(lambda: None)

    def fail_first_heartbeat(batch, *arguments):
        if not failed and "INSERT INTO {workers}" in repr(batch._parts):
            failed.append(True)
            raise seawall.StoreUnavailable("the connection was lost")
        return send(batch, *arguments)

    monkeypatch.setattr(heartbeat, "INTERVAL", 3600 * SECOND)
    monkeypatch.setattr(Batch, "send", fail_first_heartbeat)
    with store, seawall.Worker(queue):
        assert the_worker(store).status == "alive"
    assert failed


def test_the_release_comes_from_the_environment(mail, monkeypatch):
    assert seawall.Worker(mail).settings.release is None
    monkeypatch.setenv("SEAWALL_RELEASE", "abc123\n")
    assert seawall.Worker(mail).settings.release == "abc123"
    assert seawall.Worker(mail, release="7").settings.release == "7"
    for wrong in ("", "a\0b", "x" * 201, 1.10):
        with pytest.raises(seawall.ConfigError, match="release"):
            seawall.Worker(mail, release=wrong)


def test_the_endpoint_pages_with_lost_workers_first(sql_store, mail, monkeypatch):
    without_goodbye(monkeypatch, mail)
    silence(sql_store, 60)
    for _ in range(2):
        without_goodbye(monkeypatch, mail)
    operator = Operator("asgi", store=sql_store)

    first = operator.read("workers?limit=2")
    rest = operator.read(f"workers?limit=2&cursor={first['next']}")

    listed = first["workers"] + rest["workers"]
    assert [it["status"] for it in listed] == ["lost", "alive", "alive"]
    assert (first["total"], rest["next"]) == (3, None)
    assert first["counts"] == {"alive": 2, "stopping": 0, "lost": 1}
    assert operator.read(f"workers?id={listed[2]['id']}")["total"] == 1
    assert operator.get("workers?cursor=-1").status_code == 400
    assert operator.get("workers", headers={}).status_code == 401


def test_the_command_lists_and_shows_workers(sql_site, sql_store, mail, gate):
    def run(*arguments):
        return CliRunner().invoke(cli.main, ["workers", *arguments], env=sql_site.env)

    job = mail.send.enqueue()
    assert "There is no worker" in run().output
    with seawall.Worker(mail, trip(sql_store, gate, version=3), release="[red]r1"):
        worker = the_worker(sql_store, lambda it: it.running)
        listing, details, as_json = run(), run(worker.host), run("--json")
        unknown = run(worker.id + "x")
        gate.set()

    [row] = listing.output.splitlines()[1:]
    assert all(part in row for part in (worker.id, "alive", "[red]r1", "1 of 8", "mail, trip v3"))
    assert "Queue mail: bounce, send" in details.output
    assert job.id in details.output
    assert json.loads(as_json.output)[0]["running"][0]["id"] == job.id
    assert unknown.exit_code == 1
    assert f"Did you mean {worker.id!r}" in unknown.output


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0s"), (59.9, "59s"), (200, "3m 20s"), (3605, "1h"), (190_000, "2d 4h")],
)
def test_durations_have_at_most_two_units(seconds, text):
    assert rough_duration(seconds) == text


@pytest.mark.chaos
def test_killed_and_paused_processes_are_lost(sql_site, sql_store, mail, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-m", "seawall", "worker", "app", "--release", "r9", "--grace", "0"]
    processes = [subprocess.Popen(command, cwd=tmp_path, env=sql_site.env) for _ in range(3)]
    killed, paused, healthy = (each.pid for each in processes)

    def statuses():
        return {each.pid: each.status for each in list_workers(sql_store)}

    try:
        eventually(lambda: len(statuses()) == 3, 60)
        assert {each.release for each in list_workers(sql_store)} == {"r9"}
        processes[0].kill()
        processes[1].send_signal(signal.SIGSTOP)
        eventually(lambda: statuses() == {killed: "lost", paused: "lost", healthy: "alive"}, 40)
        processes[1].send_signal(signal.SIGCONT)
        processes[2].terminate()
        eventually(lambda: statuses() == {killed: "lost", paused: "alive"}, 20)
    finally:
        for each in processes:
            each.kill()
            each.wait()


def test_a_worker_with_two_connections_to_one_store_is_one_worker(sql_site, mail, gate):
    bills = seawall.Queue("bills", sql_site.connect())
    bills.task(name="charge")(lambda: None)
    job = mail.send.enqueue()

    with seawall.Worker(mail, bills):
        worker = the_worker(mail.store, lambda it: len(it.queues) == 2 and it.running)
        coverage = read_coverage(mail.store)
        assert coverage.serves("mail", "send") and coverage.serves("bills", "charge")
        assert [each.id for each in worker.running] == [job.id]
        gate.set()

    assert list_workers(mail.store) == []
