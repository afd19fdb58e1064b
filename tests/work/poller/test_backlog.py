"""When a worker polls, and from which queues it then claims."""

import pytest

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.work.poller.backlog import Backlog, prefetch_count
from seawall.work.queues.permits import QueuePermits
from seawall.work.storage import claims
from seawall.work.storage.operations import Batch
from seawall.work.storage.partitions import PartitionClaims
from tests.work.poller.fakes import Sources


class Rounds:
    def __init__(self, store, clock, **queues):
        self.sources, self.clock = Sources(store, **queues), clock
        self.backlog = Backlog(self.sources)

    def send(self, batch):
        if batch:
            batch.send(self.sources.store)()

    def poll(self, forced=True):
        polls = self.backlog.add_poll(batch := Batch(), self.sources.range, forced)
        self.send(batch)
        return polls

    def claim(self, slots, prefetch=0):
        """Returns how many jobs it asked for."""
        candidates = self.backlog.candidates(batch := Batch())
        asked = self.backlog.add_claims(batch, candidates, slots, prefetch)
        self.send(batch)
        self.clock.advance(1e-9)
        return asked

    def candidates(self):
        found = self.backlog.candidates(batch := Batch())
        self.send(batch)
        return {source.subscription.queue: count for source, count in found}

    def next_in(self, may_claim=False):
        """Milliseconds until the next round."""
        return round(max(self.backlog.next_at(may_claim) - self.clock.now(), 0) / MILLISECOND)

    def go_idle(self):
        for _ in range(12):
            self.poll()
        return self.next_in()


@pytest.fixture
def build(tmp_path, clock):
    with seawall.connect(tmp_path / "store.db") as store:
        store.poll_interval = 64 * MILLISECOND
        yield lambda **queues: Rounds(store, clock, **queues or {"a": {}, "b": {}})


def test_an_idle_worker_polls_ever_more_rarely_until_a_job_ends(build, clock):
    rounds, waits = build(), []
    for _ in range(7):
        assert rounds.poll(forced=False)
        assert not rounds.poll(forced=False)
        waits.append(rounds.next_in())
        clock.advance(waits[-1] / 1000)
    rounds.poll()

    rounds.backlog.ended(rounds.sources["a"], 1)

    assert (waits, rounds.next_in()) == ([2, 4, 8, 16, 32, 64, 64], 2)
    assert (rounds.poll(), rounds.next_in()) == (True, 2)


def test_a_hint_about_one_queue_claims_without_a_poll(build):
    rounds = build()
    rounds.go_idle()
    rounds.backlog.hint("not served")
    assert (rounds.sources.wakes, rounds.next_in()) == (0, 64)
    rounds.sources.enqueue("a", 5)

    rounds.backlog.hint("a")

    assert (rounds.sources.wakes, rounds.next_in()) == (1, 0)
    assert (rounds.claim(3), rounds.next_in(), rounds.candidates()) == (3, 2, {"a": 3})
    assert (rounds.claim(3), rounds.candidates(), len(rounds.sources.held)) == (3, {}, 5)


@pytest.mark.parametrize("reason", ["two hints", "another backlog", "permits", "partitions"])
def test_otherwise_a_hint_leads_to_a_poll(build, reason):
    rounds = build()
    rounds.sources.enqueue("b", reason == "another backlog")
    rounds.sources.enqueue("a", reason == "partitions", partition="p")
    rounds.go_idle()
    rounds.sources["a"].runner.must_poll_first = reason == "permits"

    for queue in "ab" if reason == "two hints" else "a":
        rounds.backlog.hint(queue)

    assert 0 not in rounds.candidates().values()
    assert rounds.next_in() == 0


def test_slots_go_first_to_the_queue_that_was_served_longest_ago(build):
    rounds = build()
    rounds.sources.enqueue("a", 5), rounds.sources.enqueue("b", 4)
    rounds.go_idle()
    assert (rounds.next_in(may_claim=True), rounds.candidates()) == (0, {"a": 5, "b": 4})

    assert rounds.claim(2) == 2
    assert list(rounds.candidates().items()) == [("b", 4), ("a", 3)]
    assert rounds.next_in() == 64
    assert (rounds.claim(5), rounds.candidates(), rounds.next_in()) == (5, {"a": 2}, 2)
    assert (rounds.claim(9), rounds.candidates()) == (2, {})


def test_only_a_deep_backlog_of_one_queue_is_prefetched(build):
    rounds, counts = build(), []
    for queue, jobs in (("a", 31), ("a", 1), ("b", 1)):
        rounds.sources.enqueue(queue, jobs)
        rounds.go_idle()
        counts.append(prefetch_count(rounds.backlog.candidates(Batch())))
    runner = rounds.sources["a"].runner

    assert (counts, rounds.claim(2, prefetch=3)) == ([0, 7, 0], 5)
    assert (len(runner.taken), len(runner.prefetched)) == (2, 3)
    rounds.backlog.ended(rounds.sources["a"], 1)
    assert rounds.next_in() == 64


def test_at_max_running_only_an_ended_job_makes_room(build):
    rounds = build(a={"max_running": 3}, b={})
    rounds.sources.enqueue("a", 1)
    rounds.poll(), rounds.claim(9), rounds.sources.enqueue("a", 9)
    rounds.go_idle()

    assert (rounds.claim(9), rounds.candidates(), rounds.next_in()) == (2, {}, 64)
    assert (rounds.poll(), rounds.candidates()) == (True, {})
    for _ in range(2):
        rounds.backlog.ended(rounds.sources["a"], 1)
    assert rounds.candidates() == {"a": 2}


def test_a_queue_that_cannot_be_claimed_from_is_not_asked_again_at_once(build, clock):
    rounds = build(a={}, b={}, c={}, d={})
    gone, *_ = (rounds.sources.enqueue(queue, 1)[0] for queue in "abcd")
    rounds.sources["b"].runner.allowance = lambda *_: 0
    rounds.sources["c"].runner.resume_at = clock.now() + 10 * MILLISECOND
    rounds.sources["d"].runner.error = seawall.SeawallError()
    rounds.go_idle()
    gone.cancel()

    assert (rounds.claim(9), rounds.candidates(), rounds.next_in(may_claim=True)) == (1, {}, 10)
    rounds.sources.enqueue("a", 1), rounds.poll(), clock.advance(0.063)
    assert rounds.candidates() == {"c": 1}
    clock.advance(0.001)
    assert rounds.candidates() == {"a": 1, "b": 1, "c": 1}


def test_due_jobs_wake_the_poller_once_and_are_then_claimed(build):
    rounds = build()
    rounds.sources.enqueue("a", 2, delay=1e-6)
    rounds.sources.store.execute(f"UPDATE {{jobs}} SET run_at = run_at - {SECOND}")

    rounds.poll(), rounds.poll()

    assert (rounds.sources.wakes, rounds.claim(9), len(rounds.sources.held)) == (1, 9, 2)
    assert (rounds.backlog.candidates(batch := Batch()), bool(batch)) == ([], False)
    assert (rounds.poll(), rounds.sources.wakes) == (True, 1)


def test_partitions_are_claimed_from_only_while_one_has_a_turn(build):
    rounds = build(a={"max_running_per_partition": 2})
    rounds.sources.enqueue("a", 5, partition="p")
    rounds.go_idle()

    assert (rounds.claim(1), list(rounds.candidates()), rounds.next_in()) == (1, ["a"], 64)
    assert (rounds.claim(4), rounds.candidates(), rounds.next_in()) == (4, {}, 0)
    assert (rounds.poll(), rounds.candidates(), len(rounds.sources.held)) == (True, {}, 2)
    rounds.backlog.ended(rounds.sources["a"], 2)
    assert rounds.candidates() == {"a": 2}


def test_after_an_outage_or_new_settings_it_forgets_and_polls(build):
    rounds = build()
    rounds.sources.enqueue("a", 3), rounds.go_idle(), rounds.claim(1), rounds.backlog.hint("b")
    source = rounds.sources["a"]
    source.subscription = source.subscription._replace(max_running=2)

    rounds.backlog.apply_settings()

    assert (rounds.candidates(), rounds.next_in()) == ({}, 0)
    assert (rounds.poll(), rounds.candidates()) == (True, {"a": 1})


@pytest.mark.parametrize("partition", [None, "p"])
def test_after_an_outage_an_ended_job_promises_no_other(build, partition):
    rounds = build(a={"max_running_per_partition" if partition else "max_running": 1})
    rounds.sources.enqueue("a", 3, **{"partition": partition} if partition else {})
    rounds.poll(), rounds.claim(1), rounds.poll()

    rounds.backlog.start()
    rounds.backlog.ended(rounds.sources["a"], 1)

    assert (len(rounds.sources.held), rounds.candidates(), rounds.next_in()) == (1, {}, 0)


def test_one_round_claims_from_only_so_many_queues_and_the_next_goes_on(build, monkeypatch):
    monkeypatch.setattr("seawall.work.poller.backlog._MAX_QUEUES", 2)
    rounds = build(a={}, b={}, c={})
    for queue in "abc":
        rounds.sources.enqueue(queue, 1)
    rounds.poll()

    assert [rounds.claim(9), rounds.claim(9), len(rounds.sources.held)] == [2, 1, 3]


def test_one_round_asks_for_at_most_a_thousand_jobs(build):
    rounds = build()
    rounds.sources.enqueue("a", 32), rounds.poll()

    assert rounds.claim(900, prefetch=900) == 1000


def test_one_round_claims_from_at_most_32_queues(build):
    rounds = build(**{f"q{n}": {} for n in range(33)})
    for queue in rounds.sources.tasks:
        rounds.sources.enqueue(queue, 1)
    rounds.poll()

    assert len(rounds.candidates()) == 32


def test_a_poll_that_shares_a_round_trip_counts_its_interval_from_the_last_ones_start(build, clock):
    rounds = build()
    rounds.go_idle(), clock.advance(0.064)
    rounds.backlog.add_poll(slow := Batch(), rounds.sources.range, False)
    clock.advance(0.06), rounds.send(slow)

    def polls_beside_another_statement():
        (batch := Batch()).add(claims.probe())
        return rounds.backlog.add_poll(batch, rounds.sources.range, False)

    assert not polls_beside_another_statement()
    clock.advance(0.004)
    assert (rounds.poll(forced=False), polls_beside_another_statement()) == (False, True)


def test_a_hint_that_came_too_early_does_not_delay_the_next_claim(build):
    rounds = build()
    rounds.go_idle(), rounds.backlog.hint("a"), rounds.claim(1)

    rounds.sources.enqueue("a", 1), rounds.poll()

    assert rounds.candidates() == {"a": 1}


def test_a_claim_after_a_hint_stands_for_a_poll(build, clock):
    rounds = build()
    rounds.go_idle(), clock.advance(0.01), rounds.backlog.hint("a")
    assert rounds.candidates() == {"a": 0}
    (batch := Batch()).add(claims.probe())

    assert not rounds.backlog.add_poll(batch, rounds.sources.range, False)


@pytest.mark.parametrize(("wait", "candidates"), [(0, {"a": 0}), (1, {})])
def test_a_hint_leads_to_no_claim_while_the_rate_limit_allows_none(build, clock, wait, candidates):
    rounds = build()
    rounds.go_idle(), rounds.backlog.hint("a")
    rounds.sources["a"].runner.resume_at = clock.now() + wait

    assert rounds.candidates() == candidates


def test_a_rate_limit_that_names_its_time_is_asked_again_then(build, clock):
    rounds = build()
    rounds.sources.enqueue("a", 1), rounds.go_idle()
    runner = rounds.sources["a"].runner
    runner.allowance = lambda *_: setattr(runner, "resume_at", clock.now() + 7 * MILLISECOND)

    assert (rounds.claim(1), rounds.next_in(may_claim=True)) == (0, 7)


def test_a_queue_is_claimed_from_at_the_very_time_that_its_rate_limit_names(build, clock):
    rounds = build()
    rounds.sources.enqueue("a", 1), rounds.go_idle()
    runner = rounds.sources["a"].runner
    runner.resume_at, runner.allowance = clock.now(), lambda *_: 0

    assert rounds.candidates() == {"a": 1}
    assert (rounds.claim(1), rounds.next_in(may_claim=True)) == (0, 64)


def test_a_queue_that_gets_no_slot_is_not_asked_for_permits(build):
    rounds = build()
    rounds.sources.enqueue("a", 2), rounds.sources.enqueue("b", 2), rounds.go_idle()
    rounds.sources["b"].runner.allowance = None

    assert (rounds.claim(2), rounds.candidates()) == (2, {"b": 2})


def test_the_claims_of_one_round_share_its_bytes(build):
    rounds = build()
    rounds.sources.tasks["a"].enqueue_many(["x" * 300, "x" * 600]), rounds.poll()

    rounds.backlog.add_claims(batch := Batch(1000), rounds.backlog.candidates(batch), 5, 0)
    rounds.send(batch)

    assert [each.payload is None for each in rounds.sources["a"].runner.taken] == [False, True]


def test_the_queues_of_other_workers_are_left_alone(build):
    rounds = build(a={}, c={})
    others = seawall.Queue("b", rounds.sources.store).task(name="work")(lambda: None)
    others.enqueue(), others.options(delay=1e-6).enqueue()

    rounds.poll()

    assert (rounds.candidates(), rounds.sources.wakes) == ({}, 0)


def test_a_capped_queue_whose_backlog_has_gone_is_polled_again(build):
    rounds = build(a={"max_running": 2})
    rounds.sources.enqueue("a", 3), rounds.go_idle(), rounds.sources.tasks["a"].queue.purge("ready")
    rounds.claim(9)

    rounds.backlog.ended(rounds.sources["a"], 1)

    assert (rounds.next_in(), rounds.poll(), rounds.candidates()) == (2, True, {})


class TestPartitions:
    def test_jobs_with_no_partition_are_claimed_while_no_partition_has_a_turn(self, build):
        rounds = build(a={"max_running_per_partition": 1})
        rounds.sources.enqueue("a", 2, partition="p"), rounds.poll(), rounds.claim(1)
        assert (rounds.poll(), rounds.candidates()) == (True, {})
        rounds.backlog.hint("a")
        assert (rounds.candidates(), rounds.next_in()) == ({}, 0)

        rounds.sources.enqueue("a", 1), rounds.poll()

        assert (rounds.claim(2), len(rounds.sources.held)) == (2, 2)

    def test_a_hint_claims_from_the_partitions_of_a_queue_that_has_had_some(self, build):
        rounds = build()
        rounds.sources.enqueue("a", 1, partition="p"), rounds.poll(), rounds.claim(9)
        rounds.go_idle(), rounds.sources.enqueue("a", 1, partition="p"), rounds.backlog.hint("a")

        assert (rounds.claim(1), len(rounds.sources.held)) == (1, 2)
        assert (rounds.candidates(), rounds.next_in()) == ({}, 2)

    def test_the_last_expected_job_is_followed_by_a_poll(self, build):
        rounds = build(a={"max_running": 2})
        rounds.sources.enqueue("a", 5, partition="p"), rounds.go_idle()

        assert [(rounds.claim(1), rounds.candidates(), rounds.next_in()) for _ in range(2)] == [
            (1, {"a": 1}, 64),
            (1, {}, 2),
        ]

    @pytest.mark.parametrize(("turns", "deleted", "millis"), [(1, 0, 64), (1, 1, 0), (0, 0, 0)])
    def test_only_locked_jobs_make_it_wait_before_the_next_claim(
        self, build, monkeypatch, turns, deleted, millis
    ):
        rounds = build()
        rounds.sources.enqueue("a", 1, partition="p"), rounds.go_idle()
        nothing = claims.probe()._replace(result=lambda _: PartitionClaims([], turns, deleted))
        monkeypatch.setattr("seawall.work.storage.partitions.claim", lambda *_: nothing)

        rounds.claim(1)
        assert rounds.next_in() == (0 if deleted else 64)
        rounds.go_idle()

        assert rounds.next_in(may_claim=True) == millis

    def test_a_rate_limit_soon_claims_little_more_than_it_has_permits(self, build, clock):
        pace = seawall.RateLimiter("a", limit_for_period=4, limit_refresh_period=60, clock=clock)
        rounds = build(a={"rate_limiter_per_partition": pace})
        jobs, counts = rounds.sources.enqueue("a", 30, partition="p"), []
        rounds.sources.store.execute("UPDATE {jobs} SET attempts = 1")  # A retry needs one too.
        for _ in range(3):
            rounds.sources.store.execute("UPDATE {partitions} SET turn_at = 0")
            rounds.poll(), rounds.claim(20)
            counts.append((sum(job.record().fence for job in jobs), len(rounds.sources.held)))

        assert counts == [(2, 2), (2 + 5, 4), (2 + 5 + 5, 8)]

    def test_a_claim_takes_many_jobs_of_one_partition_and_then_looks_for_no_stale_turn(
        self, build, monkeypatch
    ):
        rounds = build()
        rounds.sources.enqueue("a", 9, partition="p"), rounds.poll(), rounds.claim(5)
        monkeypatch.setattr("seawall.work.storage.partitions.delete_stale_turns", None)

        assert (rounds.claim(1), len(rounds.sources.held)) == (1, 6)

    def test_only_a_partition_that_lacks_permits_loses_its_turn_and_its_jobs_go_back(
        self, build, monkeypatch
    ):
        pace = seawall.RateLimiter("a", limit_for_period=1, limit_refresh_period=60)
        monkeypatch.setattr(QueuePermits, "use", lambda _, name, count: (int(name), 60 * SECOND))
        rounds = build(a={"rate_limiter_per_partition": pace})
        store, queue = rounds.sources.store, rounds.sources.tasks["a"].queue
        for partition, count in (("0", 2), ("2", 9), (None, 1)):
            rounds.sources.enqueue("a", count, partition=partition)
        rounds.poll(), rounds.claim(20)

        postponed = store.read(
            f"SELECT name FROM {{partitions}} WHERE turn_at > {{now}} + {SECOND}"
        )
        assert sorted(each.partition for each in rounds.sources.held) == ["", "2", "2"]
        assert (postponed, {job.attempts for job in queue.jobs("ready")}) == ([("0",)], {0})
        assert queue.stats().running == 3
        rounds.poll(), rounds.claim(20)
        assert sum(job.fence for job in queue.jobs("ready") if job.partition == "2") == 5 - 2

    def test_stale_turns_are_deleted_in_growing_steps(self, build):
        rounds, left = build(), []
        task, store = rounds.sources.tasks["a"], rounds.sources.store
        task.queue.enqueue_many(task.options(partition=n).prepare() for n in range(40))
        task.queue.purge("ready"), rounds.sources.enqueue("a", 1, partition="new")
        store.execute("UPDATE {partitions} SET turn_at = turn_at + 1000000 WHERE name = 'new'")
        for _ in range(3):
            rounds.poll(), rounds.claim(1)
            left += store.read("SELECT count(*) FROM {partitions} WHERE name NOT IN ('', 'new')")[0]

        # Each claim looks at four times as many turns as the last one found stale.
        assert left == [40 - 1, 40 - 1 - 4, 40 - 1 - 4 - 16]
