"""When a worker sends a heartbeat, and what an operator then sees of it."""

from dataclasses import astuple
from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.sqlite import SqliteStore
from seawall.work.poller.heartbeat import Heartbeat
from seawall.work.storage import claims
from seawall.work.storage.operations import Batch
from seawall.work.worker_records import read_coverage
from tests.work.poller.fakes import Sources


class Beating:
    """One poller's heartbeats. `attempts` has the queue, id, number and age in seconds of each."""

    def __init__(self, store, id="::1:7:abc", queue="a"):
        self.sources, self.attempts = Sources(store, **{queue: {}}), []
        self.is_ending = self.is_stalled = False
        monitor = SimpleNamespace(
            status=lambda: SimpleNamespace(concurrency=3, stalled=self.is_stalled),
            oldest=lambda limit: [
                (SimpleNamespace(queue=queue, id=id, attempt=number), age * SECOND)
                for queue, id, number, age in self.attempts[:limit]
            ],
        )
        self.sources.worker = SimpleNamespace(
            id=id,
            app_release=None,
            is_ending=lambda: self.is_ending,
            executor=SimpleNamespace(monitor=monitor),
        )
        self.heartbeat = Heartbeat(self.sources)

    def round(self):
        """Returns the first word of each statement."""
        words, store = [], self.sources.store

        def send(statements, timeout):
            words.extend(sql.split()[0] for sql, _ in statements)
            return store.batch(statements)

        self.heartbeat.add_to(batch := Batch())
        if batch:
            batch.send(SimpleNamespace(batch=send))()
        return words

    def claim(self, queue, count):
        self.sources.enqueue(queue, count)
        subscription = self.sources[queue].subscription._replace(worker=self.sources.worker.id)
        return [each.id for each in claims.claim(subscription, count, 0).run(self.sources.store)]


@pytest.fixture
def store(tmp_path, clock):
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield store


def test_it_beats_every_five_seconds_and_removes_old_rows_once_a_minute(store, clock):
    worker, sent = Beating(store), []
    for seconds in (0, 4.999, 0.001, 54, 5, 55, 5):
        clock.advance(seconds)
        sent.append(worker.round())

    beat, prune = ["UPDATE"], ["UPDATE", "WITH"]
    assert sent == [["INSERT", "WITH"], [], beat, beat, prune, beat, prune]


def test_old_rows_are_removed_after_exactly_a_minute(store, clock):
    worker = Beating(store)
    worker.round(), clock.advance(60)

    assert worker.round() == ["UPDATE", "WITH"]


def test_a_row_that_is_gone_is_added_again_at_once(store, clock):
    worker = Beating(store)
    worker.round(), store.execute("DELETE FROM {workers}"), clock.advance(5)

    assert [worker.round() for _ in range(3)] == [["UPDATE"], ["INSERT"], []]


@pytest.mark.parametrize("has_jobs", [True, False])
def test_a_worker_that_stops_with_jobs_says_so_at_once(store, has_jobs):
    worker = Beating(store)
    worker.sources.held = {1: None} if has_jobs else {}
    worker.round()
    assert worker.round() == []

    worker.is_ending = True

    assert [worker.round(), worker.round()] == [["UPDATE"] * has_jobs, []]


def test_a_worker_that_never_reached_the_store_has_no_row_to_remove(store):
    worker = Beating(store)
    store.batch = lambda *_, **__: pytest.fail("it used the store")

    worker.heartbeat.remove()


def test_a_worker_is_lost_after_fifteen_seconds_of_silence(store, clock):
    worker = Beating(store)
    worker.is_stalled = True
    clock.advance(2), worker.round(), clock.advance(15)

    [record] = seawall.list_workers(store)
    clock.advance(1e-9)

    assert (record.status, record.host) == ("alive", "::1")
    assert astuple(record)[6:] == (1000, 1002, 15, 3, True, {"a": ("work",)}, {}, ())
    assert seawall.list_workers(store)[0].status == "lost"


def test_the_twenty_oldest_attempts_have_their_start_and_come_first(store):
    worker = Beating(store)
    jobs = sorted(worker.claim("a", 23), reverse=True)
    worker.attempts = [("a", job, 1, 100 - n) for n, job in enumerate(jobs)]
    worker.attempts[0] = ("a", jobs[0], 2, 100)  # Not the attempt that the store knows of.

    worker.round()

    [record] = seawall.list_workers(store)
    known = [(job, 900 + n) for n, job in enumerate(jobs)][1:20]
    unknown = [(job, None) for job in sorted([jobs[0], *jobs[20:]])]
    assert [(each.id, each.since) for each in record.running] == known + unknown


def test_the_rows_of_a_workers_two_pollers_are_combined(store, clock):
    silent, other = Beating(store), Beating(store, queue="b")
    [first], [second] = silent.claim("a", 1), other.claim("b", 1)
    silent.attempts = other.attempts = [("b", second, 1, 9), ("a", first, 1, 5)]
    silent.round(), clock.advance(16), other.round()

    [record] = seawall.list_workers(store)

    assert (record.status, record.silent_for, list(record.queues)) == ("lost", 16, ["a", "b"])
    assert [(each.id, each.since) for each in record.running] == [(first, 995), (second, 1007)]


def test_each_live_worker_counts_for_its_queues(store, tmp_path):
    for id, queue in (("b:1:x", "a"), ("a:1:x", "a"), ("c:1:x", "b")):
        Beating(store, id, queue).round()

    coverage = read_coverage(store)

    assert [coverage.workers_of(queue) for queue in "abc"] == [2, 1, 0]
    assert [each.host for each in coverage.workers] == ["a", "b", "c"]
    with seawall.connect(tmp_path / "unused.db") as unused:
        assert read_coverage(unused).workers == []
