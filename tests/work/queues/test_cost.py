"""A worker's round costs the same however many other jobs the table holds."""

import pytest

from seawall.core.durations import DAY
from seawall.work.jobs.claims import JobResult
from seawall.work.storage import claims, partitions, sweeps
from tests.support.claims import Claimer

CROWD = 6000


@pytest.fixture
def work_done(sql_site, sql_store, monkeypatch):
    """Runs a function, and gives a count of the rows or steps that its SQL took."""

    def on_sqlite(function):
        ticks = []
        for line in (sql_store._reader, sql_store._writer):
            line.connection.set_progress_handler(lambda: ticks.append(1), 5)
        function()
        return len(ticks)

    def on_postgres(function):
        counts, batch = [], sql_store.batch
        fetched = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
            WHERE relname LIKE :names"""
        counter = (fetched, {"names": f"seawall_{sql_site.namespace}__%"})

        def counting(statements, **options):
            before, *results, after = batch([counter, *statements, counter], **options)
            counts.append(after[0][0] - before[0][0])
            return results

        with monkeypatch.context() as patch:
            patch.setattr(sql_store, "batch", counting)
            patch.setattr(sql_store, "read_batch", counting)
            function()
        return sum(counts)

    return on_postgres if sql_site.server else on_sqlite


@pytest.mark.parametrize("analyzed", ["never", "when nearly empty", "when emptied", "when full"])
def test_a_round_does_not_read_the_crowd(queue, work_done, analyzed):
    store, mine, other = queue.store, *(queue.task(name=name)(lambda: None) for name in "ab")
    if analyzed == "when emptied":
        mine.enqueue_many([()] * 100)
        queue.purge("ready")
        store.execute("ANALYZE {jobs}")
    mine.options(key="k").enqueue()
    if analyzed == "when nearly empty":
        store.execute("ANALYZE {jobs}")
    for task in (other, mine.options(delay="1d", priority=1, expires="2d"), mine):
        task.enqueue_many([()] * CROWD)
    store.execute(
        "UPDATE {jobs} SET state = 'succeeded', finished_at = {now} WHERE task = 'a' "
        "AND state = 'ready' AND run_at % 2 = 0 AND key IS NULL"
    )
    if analyzed == "when full":
        store.execute("ANALYZE {jobs}")
    store.close()
    claimer = Claimer(store, "q", ["a", "c"], "me", DAY, max_running=100)
    claimer.exchange(0)

    def round_of_work():
        waiting = claims.find_waiting(claimer.span, 4, count_running=True).run(store)
        assert [(each.task, each.ready) for each in waiting.backlogs] == [("a", 4), ("b", 4)]
        held, _ = claimer.exchange(4)
        assert claimer.renew(held) == ([], [])
        states = ("succeeded", "dead", "ready", "delayed")
        ends = [JobResult(c.id, c.fence, state) for c, state in zip(held, states, strict=True)]
        assert len(claimer.exchange(4, ends)[1]) == 4
        assert claimer.completed_earlier(ends)
        claimer.sweep(DAY)
        assert claims.held_by("me", claimer.span).run(store)
        assert sweeps.find_queues_to_sweep(claimer.span, [("q", DAY)]).run(store) == []
        assert mine.options(key="k").enqueue().duplicate

    round_of_work()  # Marks the index entries of old row versions as dead.
    assert 0 < work_done(round_of_work) < CROWD / 2


@pytest.mark.chaos
@pytest.mark.parametrize("analyzed", ["never", "when nearly empty", "when full"])
@pytest.mark.parametrize("limits", [{"ordered": True}, {"max_running_per_partition": 3}])
def test_a_claim_from_partitions_does_not_read_the_crowd(build, work_done, analyzed, limits):
    queue, crowd = build(**limits), CROWD // 2
    store, task = queue.store, queue.task(name="a")(lambda: None)
    task.options(partition="flood").enqueue()
    analyze = [("ANALYZE {jobs}", {}), ("ANALYZE {partitions}", {})]
    if analyzed == "when nearly empty":
        store.batch(analyze)
    task.options(partition="flood").enqueue_many([()] * crowd)
    queue.enqueue_many(task.options(partition=n).prepare() for n in range(crowd))
    if analyzed == "when full":
        store.batch(analyze)
    store.close()
    claimer = Claimer(store, "q", ["a"], "me", DAY)
    subscription = claimer.subscription._replace(partitions=queue.settings.partition_limits)

    def round_of_work():
        assert claims.find_waiting(claimer.span, 4, count_running=True).run(store).backlogs
        assert partitions.has_turn(subscription).run(store)
        first, second = partitions.claim(store.engine, subscription, 2, 100).run(store).claims
        ends = [
            JobResult(first.id, first.fence, "ready"),
            JobResult(second.id, second.fence, "dead"),
        ]
        assert len(claims.complete(ends).run(store)) == 2
        assert partitions.delete_stale_turns(subscription, 2).run(store) == 0
        partitions.postpone("q", {first.partition: DAY}).run(store)
        assert sweeps.has_work([subscription]).run(store)
        task.options(partition="flood", key=first.id, debounce="1h").enqueue()

    round_of_work()
    assert 0 < work_done(round_of_work) < crowd / 2
