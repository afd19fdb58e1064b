"""Partitions: their turns, their limits and their order."""

import random
import threading
import uuid
from collections import Counter
from contextlib import closing
from dataclasses import astuple

import psycopg
import pytest

import seawall
from seawall.core.durations import DAY
from seawall.testing import ManualClock
from seawall.work.jobs.claims import JobResult
from seawall.work.storage import claims, partitions, sweeps
from seawall.work.storage.operations import MAX_BYTES
from tests.support.claims import Claimer, intercept
from tests.support.servers import until
from tests.support.stores import on


class PartitionWorker(Claimer):
    """A fake worker that claims from the partitions of `queue`."""

    def __init__(self, queue, tasks=None):
        settings = queue.settings
        tasks = tasks or list(queue.tasks)
        super().__init__(queue.store, queue.name, tasks, "me", DAY, settings.max_running)
        self.subscription = self.subscription._replace(partitions=settings.partition_limits)

    def claim(self, wanted):
        """Claims as a poller does: again, while that finds stale turns."""
        taken = []
        while len(taken) < wanted:
            left = wanted - len(taken)
            claim = partitions.claim(self.store.engine, self.subscription, left, MAX_BYTES)
            result = claim.run(self.store)
            taken += result.claims
            if not (result.claims or result.deleted):
                break
        return taken

    def end(self, held, state="succeeded", wait=0):
        results = [JobResult(each.id, each.fence, state, wait=wait) for each in held]
        claims.complete(results).run(self.store)

    def drain(self):
        """Returns the ids of the jobs, in the order in which they start."""
        ids = []
        while held := self.claim(1):
            ids.append(held[0].id)
            self.end(held)
        return ids


def recording(queue, name="note"):
    seen = []
    return queue.task(name=name)(lambda value=None: seen.append(value)), seen


def count_turns(store):
    return store.read("SELECT count(*) FROM {partitions} WHERE name <> ''")[0][0]


def test_partitions_and_the_jobs_with_none_take_turns(queue):
    note, seen = recording(queue)
    note.enqueue_many(["none"] * 30)
    for name in "abc":
        note.options(partition=name).enqueue_many([name] * 30)

    seawall.Worker(queue, concurrency=1).run_until_idle()

    assert len(seen) == 120
    assert all(len(set(seen[n : n + 4])) == 4 for n in range(0, 120, 4))
    assert count_turns(queue.store) == 0


@pytest.mark.parametrize("flood", ["flood", None])
def test_a_new_partition_does_not_wait_for_a_running_flood(queue, flood):
    seen = []

    @queue.task
    def work(n):
        seen.append(n)
        if n == 5:
            work.options(partition="small").enqueue("small")
        elif n == "small":
            worker.stop()

    work.options(partition=flood).enqueue_many(range(3000))
    worker = seawall.Worker(queue, concurrency=2)
    worker.run()

    assert seen.index("small") < 1000


def test_a_claim_divides_its_slots_and_keeps_priority_within_a_partition(queue):
    note, other = recording(queue)[0], recording(queue, "other")[0]
    note.options(partition="a").enqueue_many(range(10))
    urgent = other.options(partition="a", priority=5).enqueue()
    note.options(partition="b").enqueue_many(range(10))
    note.options(partition="c").enqueue()
    worker = PartitionWorker(queue)

    first = worker.claim(3)

    assert urgent.id in [each.id for each in first]
    assert Counter(each.partition for each in first + worker.claim(6)) == {"a": 4, "b": 4, "c": 1}


def test_the_cap_is_for_each_partition_and_not_for_jobs_with_none(build):
    queue = build(max_running_per_partition=2, max_running=10)
    note, _ = recording(queue)
    for partition in ("a", "b", None):
        note.options(partition=partition).enqueue_many(range(9))
    worker = PartitionWorker(queue)

    held = worker.claim(50)

    assert Counter(each.partition for each in held) == {"a": 2, "b": 2, "": 6}
    note.options(partition="b", delay="1d").enqueue()
    assert [astuple(each) for each in queue.partitions()] == [("b", 7, 1, 2), ("a", 7, 0, 2)]
    worker.end([each for each in held if each.partition != "b"])
    queue.pause()
    assert worker.claim(50) == []
    queue.resume()
    assert Counter(each.partition for each in worker.claim(50)) == {"a": 2, "": 3}


def test_a_partition_at_its_cap_costs_no_claims(build, monkeypatch):
    queue, gate, sent = build(max_running_per_partition=1), threading.Event(), []
    work = queue.task(name="work")(lambda: gate.wait(60)).options(partition="a")
    work.enqueue_many([()] * 3)
    reads, read_batch = [], queue.store.read_batch
    with seawall.Worker(queue):
        until(lambda: queue.stats().running == 1)
        monkeypatch.setattr(
            queue.store, "read_batch", lambda *a, **k: reads.append(1) or read_batch(*a, **k)
        )
        until(lambda: len(reads) > 2)
        intercept(monkeypatch, queue.store, "fence + 1", lambda send: sent.append(1) or send())
        last = work.enqueue()
        until(lambda: len(reads) > 10)
        assert sent == []
        gate.set()
        assert last.result(60) is True


def test_an_abandoned_job_keeps_its_slot_in_its_partition(build):
    queue, gate = (
        build(ordered=True, retry=seawall.Retry("once", max_attempts=1)),
        threading.Event(),
    )
    clock, started = ManualClock(), threading.Event()
    hang = queue.task(name="hang", complete_by="1s")(lambda: started.set() or gate.wait(60))
    note, seen = recording(queue)
    hung = hang.options(partition="a").enqueue()
    behind = note.options(partition="a").enqueue("behind")
    with seawall.Worker(queue, concurrency=1, clock=clock):
        assert started.wait(60)
        clock.advance("2s")
        note.options(partition="b").enqueue("other").result(60)
        assert (seen, hung.state) == (["other"], "running")
        gate.set()
        behind.result(60)
    assert hung.state == "dead"


def test_order_ignores_priority_and_delay_and_survives_retries(build):
    queue, seen = build(ordered=True), []

    @queue.task
    def work(n):
        seen.append(n)
        if n == 1 and seawall.current_job().attempt < 3:
            raise ValueError

    account = work.options(partition=uuid.UUID(int=7))
    last = None
    for n, options in enumerate([{"delay": "30ms"}, {}, {"priority": 9}, {"delay": "1ms"}, {}]):
        last = account.options(**options).enqueue(n)
    with seawall.Worker(queue, concurrency=4):
        last.result(60)

    assert seen == [0, 1, 1, 1, 2, 3, 4]
    assert last.record().partition == str(uuid.UUID(int=7))


@pytest.mark.parametrize("how", ["cancel", "delete", "purge", "expire"])
def test_an_ordered_partition_goes_on_when_its_delayed_head_is_removed(build, how):
    queue = build(ordered=True)
    note, seen = recording(queue)
    head = note.options(partition="a", delay="1d").enqueue(0)
    note.options(partition="a").enqueue(1)
    seawall.Worker(queue).run_until_idle()
    assert (seen, count_turns(queue.store)) == ([], 0)

    if how == "expire":
        queue.store.execute("UPDATE {jobs} SET expires_at = 1 WHERE id = :id", {"id": head.id})
    elif how == "purge":
        queue.purge("delayed")
    else:
        getattr(head, how)()
    seawall.Worker(queue).run_until_idle()

    assert seen == [1]


@pytest.mark.parametrize("how", ["retry_dead", "key"])
def test_a_dead_job_holds_up_nothing_and_joins_the_end(build, how):
    queue = build(ordered=True)
    note = recording(queue)[0].options(partition="a")
    first, second, third = (note.options(key=n).enqueue() for n in range(3))
    worker = PartitionWorker(queue)
    worker.end(worker.claim(5), "dead")

    queue.retry_dead() if how == "retry_dead" else note.options(key=0).enqueue()
    fourth = note.enqueue()

    assert worker.drain() == [second.id, third.id, first.id, fourth.id]


def test_a_task_that_the_worker_lacks_holds_up_only_an_ordered_partition(build):
    for ordered in (False, True):
        queue = build(f"q{ordered}", ordered=ordered)
        unknown, known = (recording(queue, name)[0].options(partition="a") for name in "uk")
        ids = [unknown.enqueue().id, known.enqueue().id]

        assert PartitionWorker(queue, ["k"]).drain() == ([] if ordered else ids[1:])
        assert not sweeps.has_work([PartitionWorker(queue, ["k"]).subscription]).run(queue.store)
        assert PartitionWorker(queue).drain() == (ids if ordered else ids[:1])


@on("postgres")
@pytest.mark.parametrize("level", ["READ_COMMITTED", "REPEATABLE_READ", "SERIALIZABLE"])
def test_the_order_is_that_of_commit_and_an_open_transaction_holds_up_nobody(site, store, level):
    queue = seawall.Queue("q", store, ordered=True)
    note = recording(queue)[0].options(partition="a")
    first = note.enqueue()
    worker = PartitionWorker(queue)
    with closing(psycopg.connect(site.url)) as one, closing(psycopg.connect(site.url)) as two:
        one.isolation_level = two.isolation_level = psycopg.IsolationLevel[level]
        late = note.options(conn=one).enqueue_many([(), ()])
        early = note.options(conn=two).enqueue()
        # This deletes the turn that both transactions may still see.
        assert worker.drain() == [first.id]
        two.commit()
        between = note.enqueue()
        one.commit()

    assert worker.drain() == [early.id, between.id, late[0].id, late[1].id]
    assert count_turns(store) == 0


@on("postgres")
def test_a_turn_that_a_committing_producer_relies_on_is_kept(site, store):
    queue = seawall.Queue("q", store)
    note = recording(queue)[0].options(partition="a")
    first = note.enqueue()
    worker = PartitionWorker(queue)
    with closing(psycopg.connect(site.url)) as conn:
        second = note.options(conn=conn).enqueue()
        conn.execute("SET CONSTRAINTS ALL IMMEDIATE")  # As in the middle of its commit.
        assert worker.drain() == [first.id]
        conn.commit()

    assert worker.drain() == [second.id]


def test_each_partition_has_its_own_rate(build):
    limiter = seawall.RateLimiter(
        "tenant", limit_for_period=3, limit_refresh_period="1d", algorithm="sliding_window"
    )
    queue = build(rate_limiter_per_partition=limiter)
    note, seen = recording(queue)
    for partition in ("a", "b", None):
        note.options(partition=partition).enqueue_many([partition] * 8)

    with seawall.Worker(queue), seawall.Worker(queue):
        until(lambda: len(seen) >= 14)
        note.options(partition="c").enqueue("c").result(60)
        worker = PartitionWorker(queue)
        until(lambda: not partitions.has_turn(worker.subscription).run(queue.store))

    assert Counter(seen) == {"a": 3, "b": 3, None: 8, "c": 1}
    assert [job.attempts for job in queue.jobs("ready")] == [0] * 10


def test_a_rate_limited_partition_goes_on_in_order_with_its_next_permit(build):
    limiter = seawall.RateLimiter("tenant", limit_for_period=2, limit_refresh_period="30ms")
    queue = build(rate_limiter_per_partition=limiter, ordered=True)
    note, seen = recording(queue)
    note.options(partition=17).enqueue_many(range(7))

    seawall.Worker(queue).run_until_idle()

    assert seen == list(range(7))


@on("sqlite")
def test_a_run_needs_its_partitions_permit_only_to_begin(store):
    limiter = seawall.RateLimiter("tenant", limit_for_period=1, limit_refresh_period="1000d")
    trip = seawall.Workflow("trip", store, rate_limiter_per_partition=limiter)
    trip.step(name="pay", signal="paid")(lambda ctx: None)
    run = trip.start(id=1, partition="a")

    with seawall.Worker(trip):
        until(lambda: run.status == "waiting")
        trip.signal(1, "paid")
        assert run.wait(20) == "completed"


def test_the_turns_of_purged_partitions_are_deleted_in_few_claims(queue, monkeypatch):
    note, seen = recording(queue)
    queue.enqueue_many(note.options(partition=n).prepare() for n in range(300))
    queue.purge("ready")
    note.options(partition="new").enqueue("new")
    sent = []
    intercept(monkeypatch, queue.store, "fence + 1", lambda send: sent.append(1) or send())

    seawall.Worker(queue, concurrency=1).run_until_idle()

    assert seen == ["new"]
    assert len(sent) < 12


@pytest.mark.parametrize("limits", [{"ordered": True}, {"max_running_per_partition": 2}])
def test_random_operations_start_exactly_what_a_model_allows(build, limits):
    queue, rng = build(**limits), random.Random(5)
    note, _ = recording(queue)
    worker, cap = PartitionWorker(queue), queue.settings.partition_limits.max_running
    lines, states, held, dead = {name: [] for name in "abc"}, {}, [], []

    def may_start(line):
        free = cap - [states[job] for job in line].count("running")
        ready = [job for job in line[: 1 if cap == 1 else None] if states[job] == "ready"]
        return ready, min(free, len(ready))

    for _ in range(150):
        name, action = rng.choice("abc"), rng.randrange(7)
        waiting = [job for job in lines[name] if states[job] != "running"]
        if action < 2:
            delay = rng.choice([0, 0, 0, "1d"])
            job = note.options(partition=name, delay=delay).enqueue().id
            lines[name].append(job)
            states[job] = "delayed" if delay else "ready"
        elif action == 2 and held:
            claim = held.pop(rng.randrange(len(held)))
            states[claim.id] = rng.choice(["succeeded", "dead", "ready", "delayed"])
            worker.end([claim], states[claim.id], DAY)
            if states[claim.id] in ("succeeded", "dead"):
                lines[claim.partition].remove(claim.id)
                dead += [claim] * (states[claim.id] == "dead")
        elif action == 3 and waiting:
            job = queue.get(rng.choice(waiting))
            assert rng.choice([job.cancel, job.delete])()
            lines[name].remove(job.id)
        elif action == 4 and dead:
            queue.retry_dead((claim := dead.pop()).id)
            lines[claim.partition].append(claim.id)
            states[claim.id] = "ready"
        elif action == 5:
            queue.store.execute("UPDATE {jobs} SET run_at = 1 WHERE state = 'delayed'")
            claims.promote(queue.name).run(queue.store)
            states.update({job: "ready" for job in states if states[job] == "delayed"})
        elif action == 6:
            taken = worker.claim(50)
            for each, line in lines.items():
                ready, count = may_start(line)
                ids = {claim.id for claim in taken if claim.partition == each}
                assert len(ids) == count
                assert ids <= set(ready)
            states.update({claim.id: "running" for claim in taken})
            held += taken
    assert list(states.values()).count("succeeded") > 0


@pytest.mark.parametrize("partition", ["", "a\0b", "x" * 256, 1.5, True, ("a",)])
def test_a_bad_partition_is_rejected(tmp_path, partition):
    note, _ = recording(seawall.Queue("q", seawall.connect(tmp_path / "store.db")))
    with pytest.raises(seawall.ConfigError, match="partition"):
        note.options(partition=partition)


def test_an_ordered_queue_takes_no_larger_cap(tmp_path):
    store = seawall.connect(tmp_path / "store.db")
    with pytest.raises(seawall.ConfigError, match="one at a time"):
        seawall.Queue("q", store, ordered=True, max_running_per_partition=2)
