"""When a shared bulkhead and its keys use the store, and what they do if it does not answer."""

from contextlib import ExitStack

import pytest

from seawall import Bulkhead, BulkheadFull, StoreUnavailable
from tests.support.calls import holds_after_fork
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted

CLAIM, COUNT = "lease_permits seawall-bulkhead", "lease_permits seawall-store-monitor"


@pytest.fixture
def bulkheads(stepped):
    """Processes that have counted each other. The stopwatch starts at a heartbeat."""

    def start(count, limit=1, **settings):
        settings = {"max_concurrent_calls": limit, **LONG_STORE_TIMEOUT, **settings}
        started = [
            Bulkhead("db", store=stepped.process(), clock=stepped, **settings) for _ in range(count)
        ]
        for each in started:
            each.call(int)
        stepped.run("1800ms")
        for each in started:
            each.store.forget_trips()
        return started

    return start


@pytest.fixture(params=["whole", "whole beside keys", "key"])
def part(request):
    """Picks what a test calls through."""

    def pick(bulkhead):
        if request.param == "whole beside keys":
            bulkhead.for_key("other").metrics  # noqa: B018
            bulkhead.store.trips.clear()
        return bulkhead.for_key("k") if request.param == "key" else bulkhead

    return pick


def claims(bulkhead):
    """For each claim: its time, and the permits that it holds and wants."""
    return [(it.ms, it.args[0].held, it.args[0].wanted) for it in bulkhead.store.sent(CLAIM)]


def cut_off(stepped, bulkhead, is_cut_off=True):
    bulkhead.store.is_cut_off = is_cut_off
    stepped.run("1s")


@pytest.mark.parametrize(("lease", "renewals"), [(10, [1000, 2000]), (2.4, [800, 1600])])
def test_a_call_makes_two_claims_and_renews_its_lease_between(
    stepped, bulkheads, part, lease, renewals
):
    [a] = bulkheads(1, lease=lease)

    part(a).call(stepped.run, "2100ms")
    stepped.run("2s")

    assert claims(a) == [(0, 0, 1), *((at, 1, 0) for at in renewals), (2100, 0, 0)]
    assert {each.args[0].lease for each in a.store.sent(CLAIM)} == {lease * 1_000_000}


def test_a_key_makes_no_claim_for_the_whole_bulkhead(bulkheads):
    [a] = bulkheads(1)

    a.for_key("k").call(int)

    assert [each.args[0].name[:3] for each in a.store.sent(CLAIM)] == ["db:"] * 2


def test_a_waiter_polls_ever_more_slowly_and_a_rejected_call_not_at_all(stepped, bulkheads, part):
    holder, waiter, hasty = bulkheads(3, max_wait_duration=1)
    hasty.update(max_wait_duration=0)
    waiting, rejected = part(waiter), part(hasty)
    stepped.run()
    hasty.store.forget_trips()

    with part(holder).guard():
        assert admitted(rejected, 1) == 0
        call = stepped.start(waiting.call, lambda: stepped.ms)
        stepped.run("100ms")
        times = waiter.store.times(CLAIM)
        assert waiting.metrics.waiting_calls == 1
        assert waiter.metrics.keys == (waiting is not waiter)
    stepped.run("100ms")

    assert times in ([0, 4, 12, 28, 53, 78], [0, 8, 24, 49, 74, 99])
    assert (call.outcome, claims(hasty)) == (125, [(0, 0, 1)])


def test_each_key_has_its_own_times(stepped, bulkheads):
    a, b = bulkheads(2, max_wait_duration=5)

    with a.guard(), a.for_key("held").guard():
        with b.for_key("k").guard():
            call = stepped.start(a.for_key("k").call, lambda: stepped.ms)
            stepped.run("100ms")
        stepped.run("100ms")

    held = a.store.sent(CLAIM)[1].args[0].name
    assert [each.ms for each in a.store.sent(CLAIM) if each.args[0].name == held] == [0, 200]
    assert call.outcome == 103


def test_a_free_permit_goes_to_the_process_that_has_waited_longest(stepped, bulkheads):
    a, b = bulkheads(2, max_wait_duration=1)
    order = []

    with a.guard():
        for each in (b, a):
            stepped.start(each.call, order.append, each)
            stepped.run("1ms")
    stepped.run("100ms")

    assert order == [b, a]


def test_a_process_that_only_reads_is_not_counted(stepped):
    bulkhead = Bulkhead("db", store=stepped.process(), max_concurrent_calls=1)

    assert bulkhead.metrics.available_concurrent_calls == 1
    assert not bulkhead.store.sent("bulkhead:db")


def test_a_caller_that_has_gone_leaves_the_queue_and_frees_nothing(stepped, bulkheads):
    [a] = bulkheads(1, on_store_error="reject")

    with a.guard():
        next(steps := a.backend.acquire(0))
        steps.close()

        assert (a.metrics.waiting_calls, a.metrics.available_concurrent_calls) == (0, 0)
        with pytest.raises(BulkheadFull, match="is full"):
            a.call(int)


def test_a_process_asks_for_no_more_than_the_limit(stepped, bulkheads):
    [a] = bulkheads(1, limit=2, max_wait_duration=1)

    with a.store.holding(CLAIM):
        calls = [stepped.start(a.call, lambda: stepped.run("50ms") or stepped.ms) for _ in range(5)]
    stepped.run("1s")

    assert max(wanted for *_, wanted in claims(a)) == 2
    assert [each for each in claims(a) if each[0] == 50] == [(50, 0, 2)]
    assert [each.outcome for each in calls] == [50, 50, 100, 100, 150]


def test_a_claim_that_lost_a_race_is_made_again(bulkheads, part):
    [a] = bulkheads(1)
    guard = part(a)
    a.store.reply_once(CLAIM, None)

    assert admitted(guard, 1) == 1
    assert claims(a) == [(0, 0, 1), (0, 0, 1), (0, 0, 0)]


@pytest.mark.parametrize(("ms", "tries"), [(500, 1), (501, 2)])
def test_a_permit_is_not_used_if_half_its_lease_has_passed(stepped, bulkheads, ms, tries):
    [a] = bulkheads(1, lease=1)

    with a.store.holding(CLAIM):
        call = stepped.start(a.call, int)
        stepped.run(f"{ms}ms")
    stepped.run()

    assert (call.outcome, sum(wanted for *_, wanted in claims(a))) == (0, tries)


@pytest.mark.parametrize("has_arrived", [False, True])
def test_the_permit_of_a_caller_that_has_gone_returns_at_once(
    stepped, bulkheads, part, has_arrived
):
    a, b = bulkheads(2)
    backend = a.backend if part(a) is a else a._key_backends().get("k")
    steps = backend.acquire(0)
    with a.store.holding(CLAIM):
        next(steps)
        stepped.run()
    if has_arrived:
        stepped.run()

    steps.close()
    stepped.run()

    assert (claims(a), admitted(part(b), 1)) == ([(0, 0, 1), (0, 0, 0)], 1)


@pytest.mark.parametrize(("max_wait", "message"), [(0, "more requests than"), (3, "is full")])
def test_a_store_that_is_too_busy_rejects_without_an_outage(stepped, bulkheads, max_wait, message):
    [a] = bulkheads(1, store_timeout="2s", max_wait_duration=max_wait)

    with a.store.holding(CLAIM), pytest.raises(BulkheadFull, match=message):
        a.call(int)

    assert stepped.ms == 4000


def test_a_higher_limit_reaches_the_waiters_at_once(stepped, bulkheads, part):
    [a] = bulkheads(1, max_wait_duration=1)

    with part(a).guard():
        call = stepped.start(part(a).call, lambda: stepped.ms)
        a.update(max_concurrent_calls=2)
        stepped.run()

        assert call.outcome == 0


class TestWhatTheOthersHold:
    def test_an_idle_process_reads_it_every_second_and_changes_nothing(self, stepped, bulkheads):
        a, b = bulkheads(2, limit=2)

        stepped.run("300ms")
        with b.guard():
            stepped.run("200ms")
            a.metrics  # noqa: B018
            stepped.run("1001ms")
            a.metrics  # noqa: B018
            stepped.run("1500ms")

        assert (a.store.times(COUNT), b.store.times(COUNT)) == ([1000, 3000], [])
        assert {each.args[0][1:] for each in a.store.sent(COUNT)} == {("", 0, 0, False, 2, 0)}

    def test_a_count_that_is_lost_or_old_is_not_used(self, stepped, bulkheads):
        a, b = bulkheads(2, limit=4)
        a.store.reply_once(COUNT, None)
        stepped.run("1s")

        with ExitStack() as calls:
            with a.store.holding(COUNT):
                stepped.run("1s")
                for _ in range(2):
                    calls.enter_context(b.guard())
                assert a.metrics.available_concurrent_calls == 2
            stepped.run()
            a.store.is_cut_off = True

            assert a.metrics.available_concurrent_calls == 1


class TestOutages:
    @pytest.mark.parametrize(
        ("mode", "mine", "theirs", "available"),
        [
            *[("local", 0, 0, 4), ("local", 2, 0, 2), ("local", 2, 4, 1), ("local", 6, 0, 0)],
            *[("local", 0, 8, 0), ("reject", 0, 0, 0), ("allow", 2, 4, 6)],
        ],
    )
    def test_what_is_available(self, stepped, bulkheads, mode, mine, theirs, available):
        a, b = bulkheads(2, limit=8, on_store_error=mode)

        with ExitStack() as calls:
            for each, count in ((b, theirs), (a, mine)):
                stepped.run("1s")
                for _ in range(count):
                    calls.enter_context(each.guard())
            cut_off(stepped, a)

            assert a.metrics.available_concurrent_calls == available

    @pytest.mark.parametrize(
        ("mode", "outcome", "ms"),
        [("allow", "ran", 4), ("local", "ran", 100), ("reject", BulkheadFull, 4)],
    )
    def test_a_waiter(self, stepped, bulkheads, part, mode, outcome, ms):
        def wait():
            try:
                return guard.call(lambda: ("ran", stepped.ms))
            except BulkheadFull as error:
                assert isinstance(error.__cause__, StoreUnavailable)
                return BulkheadFull, stepped.ms

        [a] = bulkheads(1, on_store_error=mode, max_wait_duration=1)
        guard = part(a)

        with guard.guard():
            call = stepped.start(wait)
            a.store.is_cut_off = True
            stepped.run("100ms")
        stepped.run()

        assert call.outcome == (outcome, ms)

    def test_a_share_that_is_in_use_is_full_and_not_unavailable(self, stepped, bulkheads):
        [a] = bulkheads(1)
        cut_off(stepped, a)

        with a.guard(), pytest.raises(BulkheadFull, match="is full"):
            a.call(int)

    def test_a_permit_that_arrives_in_an_outage_is_not_added_to_the_share(self, stepped, bulkheads):
        a, _ = bulkheads(2, limit=2, max_wait_duration=5)
        running = []

        with a.store.holding(CLAIM):
            for _ in range(2):
                stepped.start(a.call, lambda: running.append(1) or stepped.run("5s"))
            cut_off(stepped, a)
        stepped.run()

        assert running == [1]

    @pytest.mark.parametrize("call", ["began in it", "ended in it", "waits"])
    def test_the_store_learns_at_once_what_runs_afterwards(self, stepped, bulkheads, part, call):
        a, b = bulkheads(2, limit=2, max_wait_duration=5, lease=60)
        guard = part(a)
        with ExitStack() as calls:
            if call == "ended in it":
                with guard.guard():
                    cut_off(stepped, a)
            else:
                if call == "waits":
                    with part(b).guard(), part(b).guard():
                        assert guard.metrics.available_concurrent_calls == 0
                        cut_off(stepped, a)
                        stepped.start(guard.call, stepped.run, "1m")
                else:
                    cut_off(stepped, a)
                    calls.enter_context(guard.guard())
            a.store.is_cut_off = False
            stepped.run("250ms")

            assert part(b).metrics.available_concurrent_calls == 1 + (call == "ended in it")

    def test_a_key_that_ends_in_a_short_one_does_not_wait_for_its_renewal(self, stepped, bulkheads):
        a, b = bulkheads(2)
        with a.for_key("k").guard():
            a.store.reply_once(CLAIM, StoreUnavailable("lost"))
            a.metrics  # noqa: B018

        stepped.run("250ms")

        assert admitted(b.for_key("k"), 1) == 1

    def test_keys_that_come_and_go_in_it_are_not_kept(self, stepped, bulkheads):
        [a] = bulkheads(1)
        cut_off(stepped, a)
        for name in "klm":
            a.for_key(name).call(int)
        a.store.forget_trips()

        cut_off(stepped, a, False)

        assert claims(a) == []


def test_a_forked_child_does_not_release_its_parents_key(stepped, bulkheads):
    [a] = bulkheads(1)

    def child():
        block.__exit__(None, None, None)
        return len(claims(a)) == 1 and a.metrics.keys == 0

    with a.for_key("k").guard() as block:
        assert holds_after_fork(child)
