"""What happens to enqueues that wait for another one's commit, and then share the next."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.stores.base import TIMEOUT
from seawall.work.queues import producer
from seawall.work.storage import inserts
from tests.support.calls import Script, eventually, holds_after_fork, record, settle


@pytest.fixture
def define(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield lambda **settings: seawall.Queue("q", store, **settings).task(name="t")(lambda n: n)


def waiting(task):
    return [job.args[0] for job in task.queue.jobs("ready")]


def enqueue_behind_a_commit(task, count, cancel=()):
    """Enqueues the numbers below `count` while a commit runs. Returns each job or error."""

    async def main():
        task.queue._producer._committing.acquire()
        calls = [asyncio.create_task(task.enqueue_async(n)) for n in range(count)]
        await settle()
        for n in cancel:
            calls[n].cancel()
        await settle()
        task.queue._producer._release_lock()
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_first_of_a_group_get_the_room_that_is_left(define):
    task = define(max_depth=3)
    refusals = record(task.queue, seawall.events.QueueRefused)

    outcomes = enqueue_behind_a_commit(task, 5)
    with pytest.raises(seawall.QueueFull):
        task.enqueue_many([5, 6, 7])

    assert [type(each) for each in outcomes[3:]] == [seawall.QueueFull] * 2
    assert waiting(task) == [job.record().args[0] for job in outcomes[:3]] == [0, 1, 2]
    assert [(each.type, each.jobs) for each in refusals] == [("FULL", 1), ("FULL", 1), ("FULL", 3)]


def test_the_last_place_goes_to_the_first_of_two(define):
    task = define(max_depth=1)

    assert (type(enqueue_behind_a_commit(task, 2)[1]), waiting(task)) == (seawall.QueueFull, [0])


def test_a_leaders_job_is_not_grouped_with_jobs_that_have_no_fence(define):
    task = define()
    store = task.queue.store

    with pytest.raises(seawall.LeadershipLost), seawall.LeaderElection("a", store).lead() as term:
        store.execute("UPDATE {leases} SET fence = fence + 1, bid = 'successor'")
        task.options(term=term).enqueue(0)

    assert waiting(task) == []


@pytest.mark.parametrize(("cancel", "stored"), [([1], [0, 2]), ([0, 1, 2], [])])
def test_an_enqueue_that_is_cancelled_while_it_waits_stores_nothing(
    define, monkeypatch, cancel, stored
):
    task, sizes, add = define(), [], inserts.add
    monkeypatch.setattr(inserts, "add", lambda *args: sizes.append(len(args[1])) or add(*args))

    enqueue_behind_a_commit(task, 3, cancel)
    task.enqueue(3)

    assert (waiting(task), 0 in sizes) == ([*stored, 3], False)


@pytest.mark.parametrize(("bound", "value"), [("_MAX_GROUP_JOBS", 2), ("MAX_BYTES", 16)])
def test_a_group_is_bounded(define, monkeypatch, bound, value):
    task, sizes, add = define(), [], inserts.add
    monkeypatch.setattr(producer, bound, value)
    monkeypatch.setattr("seawall.work.hooks.installed", ())  # Tracing would add to each size.
    monkeypatch.setattr(inserts, "add", lambda *args: sizes.append(len(args[1])) or add(*args))

    enqueue_behind_a_commit(task, 5)

    assert (sizes, waiting(task)) == ([2, 2, 1], [0, 1, 2, 3, 4])


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_each_caller_in_a_failed_group_gets_an_error_of_its_own(define, monkeypatch):
    task = define()
    with monkeypatch.context() as patch:
        patch.setattr(inserts, "add", Script(seawall.StoreUnavailable("it is down")))
        first, second = enqueue_behind_a_commit(task, 2)

    task.enqueue(2)

    assert first is not second
    assert (str(first), str(second), waiting(task)) == ("it is down", "it is down", [2])


@pytest.mark.parametrize(("took", "stored"), [(TIMEOUT // 4 - 1, [1]), (TIMEOUT // 4, [])])
def test_only_a_slow_failure_also_fails_the_enqueue_behind_it(
    define, monkeypatch, clock, took, stored
):
    task, behind = define(), []

    def fail(*_):
        behind.append(pool.submit(task.enqueue, 1))
        eventually(lambda: task.queue._producer._pending)
        clock.sleep(took)
        raise seawall.StoreUnavailable("it is down")

    clock.advance(100)
    monkeypatch.setattr(producer, "SYSTEM_CLOCK", clock)
    monkeypatch.setattr(inserts, "add_plain", fail)
    with ThreadPoolExecutor(1) as pool, pytest.raises(seawall.StoreUnavailable):
        task.enqueue(0)

    assert isinstance(behind[0].exception(), seawall.StoreUnavailable) is not bool(stored)
    assert waiting(task) == stored


@pytest.mark.parametrize(
    ("bound", "value"), [("MAX_ENQUEUED_JOBS", 2), ("MAX_ENQUEUED_CHARACTERS", 16)]
)
def test_one_call_may_enqueue_exactly_its_limit(define, monkeypatch, bound, value):
    task = define()
    monkeypatch.setattr(producer, bound, value)

    task.enqueue_many([0, 1])
    with pytest.raises(seawall.InvalidPayload, match="one enqueue_many takes up to"):
        task.enqueue_many([2, 3, 4])

    assert waiting(task) == [0, 1]


def test_a_group_has_up_to_500_jobs(define, monkeypatch):
    task, sizes, add = define(), [], inserts.add
    monkeypatch.setattr(inserts, "add", lambda *args: sizes.append(len(args[1])) or add(*args))

    enqueue_behind_a_commit(task, 501)

    assert sizes == [500, 1]


def test_only_small_jobs_with_no_key_wait_for_a_group(define):
    task, small = define(), "x" * (16_384 - len('[[""],{}]'))

    async def main():
        task.queue._producer._committing.acquire()
        grouped = asyncio.create_task(task.enqueue_async(small))
        await task.enqueue_async(small + "x")
        await task.options(key="k").enqueue_async("key")
        await task.options(key="d", debounce="1h").enqueue_async("debounced")
        await task.enqueue_many_async(["a", "b"])
        assert (task.queue.stats().depth, grouped.done()) == (5, False)
        task.queue._producer._release_lock()
        await grouped

    asyncio.run(main())


def test_a_lone_enqueue_needs_no_other_thread_and_a_plain_one_no_conditions(define, monkeypatch):
    task, threads, add = define(), [], inserts.add
    monkeypatch.setattr(inserts, "add", lambda *a: threads.append(threading.get_ident()) or add(*a))

    task.enqueue(0), task.enqueue(1), task.options(priority=-1).enqueue(2)

    assert (threads, waiting(task)) == ([threading.get_ident()], [0, 1, 2])


def test_an_enqueue_that_has_given_up_on_its_group_stores_nothing(define, mode, monkeypatch, clock):
    task = define()
    monkeypatch.setattr(producer, "SYSTEM_CLOCK", clock)
    clock.advance(100), task.queue._producer._committing.acquire()

    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(mode.method, task, "enqueue", 0)
        clock.wait_for_waiters(), clock.advance(19.999)
        assert clock.waiting == 1
        clock.advance(0.001)
        with pytest.raises(seawall.StoreUnavailable, match="did not answer within 20s"):
            late.result(30)
    task.queue._producer._release_lock()

    assert (task.enqueue(1).duplicate, waiting(task)) == (False, [1])


class TestOneKey:
    """Each commit waits for the test's answer, as if an open transaction had its key."""

    @pytest.fixture
    def task(self, define, clock, monkeypatch):
        task = define().options(key="k")
        task.enqueue(0).cancel()
        store, self.timeouts, self.answers = task.queue.store, [], SimpleQueue()
        batch = store.batch

        def held(statements, timeout):
            self.timeouts.append(timeout / SECOND)
            if error := self.answers.get(timeout=30):
                raise error
            return batch(statements)

        clock.advance(100)
        monkeypatch.setattr(producer, "SYSTEM_CLOCK", clock)
        monkeypatch.setattr(store, "batch", held)
        return task

    @pytest.fixture
    def calls(self, task, clock):
        with ThreadPoolExecutor(3) as pool:
            first = pool.submit(task.enqueue, 1)
            eventually(lambda: self.timeouts)
            others = [pool.submit(task.enqueue, 2) for _ in range(2)]
            clock.wait_for_waiters(2)
            yield first, *others
            for _ in range(3):
                self.answers.put(None)

    def test_after_the_first_commit_the_others_go_together(self, calls, clock):
        clock.advance(4), self.answers.put(None)

        eventually(lambda: self.timeouts == [10, 6, 6])

    def test_another_key_does_not_wait(self, task, calls):
        with ThreadPoolExecutor(3) as pool:
            for key, debounce in (("a", None), ("b", 1), ("c", 1)):
                pool.submit(task.options(key=key, debounce=debounce).enqueue, 3)
            eventually(lambda: self.timeouts == [10] * 4)
            for _ in range(6):
                self.answers.put(None)

    def test_after_a_failed_commit_only_the_next_tries(self, calls, clock):
        clock.advance(9.9999), self.answers.put(seawall.StoreUnavailable())

        eventually(lambda: len(self.timeouts) == 2 and clock.waiting)
        assert self.timeouts == [10, 0.001]

    def test_the_others_wait_no_longer_than_a_commit(self, calls, clock):
        clock.advance(10)

        for each in calls[1:]:
            with pytest.raises(seawall.StoreUnavailable, match="did not answer within 10s"):
                each.result(30)
        assert self.timeouts == [10]


@pytest.mark.parametrize("keys", ["a", "abc"])
def test_a_job_whose_keys_holder_has_just_ended_is_stored_after_all(
    define, monkeypatch, clock, keys
):
    task, add, sizes = define(), inserts.add, []
    holder, seen = task.options(key="a").enqueue("old"), record(task.queue)

    def racing(queue, jobs, *others):
        def result(rows):
            found = operation.result(rows)
            if holder.id in found.ids:
                holder.cancel()
            return found._replace(ids=[None if it == holder.id else it for it in found.ids])

        sizes.append(len(jobs))
        operation = add(queue, jobs, *others)
        return operation._replace(result=result)

    (
        monkeypatch.setattr(inserts, "add", racing),
        monkeypatch.setattr(producer, "SYSTEM_CLOCK", clock),
    )

    jobs = task.queue.enqueue_many(task.options(key=key).prepare(key) for key in keys)

    assert [(job.record().key, job.duplicate) for job in jobs] == [(key, False) for key in keys]
    assert (sizes, clock.sleeps) == ([len(keys), 1], [0.001])
    assert sorted(it.job for it in seen if it.type == "ENQUEUED") == sorted(it.id for it in jobs)


@pytest.mark.parametrize(
    ("count", "size", "seconds"),
    [(2, 10, 10), (20_000, 10, 20), (4, 2**20 - 1, 10), (4, 2**20, 20), (32, 2**20, 90)],
)
def test_a_large_commit_gets_more_time(define, monkeypatch, count, size, seconds):
    task, timeouts = define(), []
    job = task.prepare("x" * (size - len('[[""],{}]')))
    operation = SimpleNamespace(notifying=lambda *_: operation)
    operation.run = lambda store, timeout: timeouts.append(timeout / SECOND) or 1 / 0
    monkeypatch.setattr(inserts, "add", lambda *_: operation)

    with pytest.raises(ZeroDivisionError):
        task.queue.enqueue_many([job] * count)

    assert timeouts == [seconds]
    if count == 32:
        with pytest.raises(seawall.InvalidPayload, match="32 MiB"):
            task.queue.enqueue_many([job] * 32 + [task.prepare(0)])


def test_a_forked_child_does_not_wait_for_its_parents_commit(define):
    task = define()
    task.queue._producer._committing.acquire()

    assert holds_after_fork(lambda: not task.queue._producer._committing.locked())
