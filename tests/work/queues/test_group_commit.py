"""What happens to enqueues that wait for another one's commit, and then share the next."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall.stores.base import TIMEOUT
from seawall.work.queues import producer
from seawall.work.storage import inserts
from tests.support.calls import Script, eventually, record, settle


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


def test_the_first_of_a_group_get_the_room_that_is_left(define):
    task = define(max_depth=3)
    refusals = record(task.queue, seawall.events.QueueRefused)

    outcomes = enqueue_behind_a_commit(task, 5)
    with pytest.raises(seawall.QueueFull):
        task.enqueue_many([5, 6, 7])

    assert [type(each) for each in outcomes[3:]] == [seawall.QueueFull] * 2
    assert waiting(task) == [job.record().args[0] for job in outcomes[:3]] == [0, 1, 2]
    assert [(each.type, each.jobs) for each in refusals] == [("FULL", 1), ("FULL", 1), ("FULL", 3)]


@pytest.mark.parametrize(("cancel", "stored"), [([1], [0, 2]), ([0, 1, 2], [])])
def test_an_enqueue_that_is_cancelled_while_it_waits_stores_nothing(define, cancel, stored):
    task = define()

    enqueue_behind_a_commit(task, 3, cancel)
    task.enqueue(3)

    assert waiting(task) == [*stored, 3]


@pytest.mark.parametrize(("bound", "value"), [("_MAX_GROUP_JOBS", 2), ("MAX_BYTES", 16)])
def test_a_group_is_bounded(define, monkeypatch, bound, value):
    task, sizes, add = define(), [], inserts.add
    monkeypatch.setattr(producer, bound, value)
    monkeypatch.setattr("seawall.work.hooks.installed", ())  # Tracing would add to each size.
    monkeypatch.setattr(inserts, "add", lambda *args: sizes.append(len(args[1])) or add(*args))

    enqueue_behind_a_commit(task, 5)

    assert (sizes, waiting(task)) == ([2, 2, 1], [0, 1, 2, 3, 4])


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
