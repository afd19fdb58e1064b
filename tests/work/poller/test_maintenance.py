"""The poller's periodic checks and sweeps, and how stores share a worker's slots."""

from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import MILLISECOND
from seawall.work.poller import maintenance
from seawall.work.poller.slots import SlotAllocator
from seawall.work.storage import claims
from seawall.work.storage.operations import Batch
from tests.work.poller.fakes import Sources


@pytest.fixture
def sources(tmp_path, clock):
    with seawall.connect(tmp_path / "store.db") as store:
        yield Sources(store, a={}, b={})


@pytest.fixture
def hints():
    return []


@pytest.fixture
def checks(sources, hints):
    return maintenance.Maintenance(sources, SimpleNamespace(hint=hints.append))


def run_round(checks, sources):
    """Returns whether it read, and whether it wrote."""
    sent = []
    for add in (lambda it: checks.add_reads(it, sources.range), checks.add_writes):
        add(batch := Batch())
        sent.append(bool(batch))
        if batch:
            batch.send(sources.store)()
    return tuple(sent)


def claim(sources, queue, count, **changes):
    sources.enqueue(queue, count)
    subscription = sources[queue].subscription._replace(**changes)
    return claims.claim(subscription, count, 1000).run(sources.store)


def next_in(checks, clock):
    return max(checks.next_at() - clock.now(), 0) / MILLISECOND


def test_a_check_comes_twice_a_second_and_twice_after_a_hint(checks, sources, clock):
    maintained, waits = [], []
    checks.check_soon()
    assert sources.wakes == 0
    sources.services[0] = SimpleNamespace(maintain=lambda: maintained.append(None))
    for is_hinted in (False, True, False):
        if is_hinted:
            checks.check_soon()
        waits.append(next_in(checks, clock))
        clock.advance(waits[-1] / 1000)
        assert (run_round(checks, sources), run_round(checks, sources)) == ((1, 0), (0, 0))

    assert (waits, next_in(checks, clock)) == ([0, 0, 25], 500)
    assert (len(maintained), sources.wakes) == (3, 1)


def test_a_large_sweep_goes_on_in_short_steps(checks, sources, hints, clock, monkeypatch):
    monkeypatch.setattr(maintenance, "SWEEP_SIZE", 4)
    claim(sources, "a", 7, worker="dead", lease=-MILLISECOND)
    claim(sources, "b", 1, worker="dead", lease=-MILLISECOND)

    assert (run_round(checks, sources), run_round(checks, sources)) == ((1, 1), (0, 0))
    while not checks.is_done():
        assert next_in(checks, clock) == 10
        clock.advance(0.01)
        run_round(checks, sources)

    assert [len(each.recovered) for each in sources["a"].runner.sweeps] == [2, 4, 1]
    assert sorted(hints) == ["a", "a", "a", "b"]


def test_after_an_outage_other_workers_get_a_second_to_renew(checks, sources, clock):
    run_round(checks, sources)
    claim(sources, "a", 1, worker="slow", lease=-MILLISECOND)

    checks.start(after_outage=True)

    assert run_round(checks, sources) == (True, False)
    clock.advance(0.999)
    assert run_round(checks, sources) == (True, False)
    clock.advance(0.001)
    assert run_round(checks, sources) == (False, True)


def test_a_claim_that_the_worker_never_received_goes_back_for_free(checks, sources):
    known, unknown = claim(sources, "a", 2)
    sources.held[known] = sources["a"]

    checks.add_reads(batch := Batch(), sources.range)
    batch.send(sources.store)()
    assert not checks.is_done()
    run_round(checks, sources)

    [again] = claims.claim(sources["a"].subscription, 2, 1000).run(sources.store)
    assert (again.id, again.attempt, again.recovered) == (unknown.id, 1, True)
    assert checks.is_done()


def test_with_nothing_to_sweep_claims_are_compared_only_once_after_an_outage(sources, clock):
    for queue in "ab":
        sources[queue].runner.retention = None
    checks, reads = maintenance.Maintenance(sources, None), []
    [unknown] = claim(sources, "a", 1)
    for after_outage in (None, False, True, None):
        clock.advance(1) if after_outage is None else checks.start(after_outage)
        reads.append(run_round(checks, sources)[0])

    assert reads == [False, False, True, False]
    assert sources.tasks["a"].get(unknown.id).state == "ready"


def test_a_job_within_its_retention_causes_no_sweep(checks, sources):
    sources.enqueue("a", 1)[0].cancel()

    assert run_round(checks, sources) == (True, False)


def test_a_queue_with_no_retention_is_neither_swept_nor_compared(sources):
    sources["a"].runner.retention = None
    checks = maintenance.Maintenance(sources, None)
    claim(sources, "a", 1, lease=-MILLISECOND)

    assert run_round(checks, sources) == (True, False)


def test_many_queues_are_checked_fifty_and_swept_ten_at_a_time(tmp_path, clock, hints):
    with seawall.connect(tmp_path / "many.db") as store:
        sources = Sources(store, **{f"q{n:02}": {"retention": 0} for n in range(60)})
        checks = maintenance.Maintenance(sources, SimpleNamespace(hint=hints.append))
        for queue in list(sources.tasks)[39:]:
            sources.enqueue(queue, 1)[0].cancel()
        swept = []
        for seconds in (0, 0.01, 0.01, 0.48):
            clock.advance(seconds), run_round(checks, sources)
            swept.append(sum(len(each.runner.sweeps) for each in sources.all))

    assert (swept, hints) == ([10, 11, 11, 21], [])


class TestSlots:
    @pytest.fixture
    def slots(self, clock):
        return SlotAllocator(SimpleNamespace(capacity=8))

    def share(self, slots, held=0, spare=0, blocked=0):
        class Source:
            runner = SimpleNamespace(spare=lambda: spare, blocked=lambda: blocked)

        wakes = []
        held = dict.fromkeys(range(held), Source)
        share = slots.add(
            SimpleNamespace(held=held, wakeup=SimpleNamespace(set=lambda: wakes.append(1)))
        )
        share.wakes = wakes
        return share

    def test_a_store_that_does_not_answer_keeps_only_the_slots_that_run(self, slots, clock):
        share = self.share(slots, held=5, spare=1, blocked=2)
        assert (slots.reserve(share), slots.free(), slots.has_turn(share)) == (4, 0, False)

        share.asked_at = clock.now()
        clock.advance(0.249)
        assert slots.free() == 0
        clock.advance(0.001)
        assert slots.free() == 6

    def test_free_slots_go_to_the_store_that_was_served_longest_ago(self, slots, clock):
        first, second = self.share(slots), self.share(slots)
        assert not slots.has_competitor(first)
        assert (slots.reserve(first), slots.reserve(second)) == (8, 0)
        assert (slots.has_competitor(first), slots.has_competitor(second)) == (True, False)
        slots.offer(first)

        first.reserved = 0
        assert (slots.has_turn(first), slots.reserve(first)) == (False, 0)
        slots.offer(second), slots.offer(first)
        assert (first.wakes, second.wakes) == ([], [1])

        second.asked_at = clock.now()
        assert slots.has_turn(first)

    def test_a_store_is_woken_only_for_a_slot_that_is_free(self, slots, clock):
        full, older, newer = self.share(slots), self.share(slots), self.share(slots)
        for share in (older, newer, full):
            full.reserved = older.reserved = newer.reserved = 0
            slots.reserve(share), clock.advance(1)
        assert (slots.reserve(newer), slots.reserve(older)) == (0, 0)

        slots.offer(full)
        assert older.wakes == []
        full.reserved = 7
        slots.offer(full)

        assert (older.wakes, newer.wakes) == ([1], [])
        assert (slots.has_turn(older), slots.has_turn(newer)) == (True, False)
        older.asked_at = clock.now()
        slots.offer(full)
        assert (older.wakes, newer.wakes) == ([1], [1])

    def test_more_claims_than_slots_leave_none_free(self, slots):
        assert slots.reserve(self.share(slots, held=9)) == 0
