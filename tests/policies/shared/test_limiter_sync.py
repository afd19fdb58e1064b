"""What a shared limiter sends to its store, also after a late reply or an outage."""

import pytest

from seawall import RateLimiter, RequestNotPermitted, StoreUnavailable
from seawall.core.durations import SECOND
from seawall.core.shared_state import OpCode
from seawall.core.waits import block
from seawall.policies.limiter.permit_store import NO_KEY
from tests.support.calls import holds_after_fork
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted

OPS, REFRESH = "apply_limiter_ops seawall-rate-limiter", "apply_limiter_ops seawall-store-monitor"
SETTINGS = {
    "limit_for_period": 4,
    "limit_refresh_period": 60,
    "timeout_duration": 0,
    "algorithm": "sliding_window",
    **LONG_STORE_TIMEOUT,
}


@pytest.fixture
def limiters(stepped):
    """Processes that have counted each other. The stopwatch starts at a heartbeat."""

    def start(count, **settings):
        started = [
            RateLimiter("api", store=stepped.process(), clock=stepped, **SETTINGS | settings)
            for _ in range(count)
        ]
        for each in started:
            each.for_key("first").acquire()
        stepped.run("1800ms")
        for each in started:
            each.store.forget_trips()
        return started

    return start


def batches(limiter):
    return [[(op.code.name, op.permits) for op in it.args[1]] for it in limiter.store.sent(OPS)]


def reserve(limiter, permits=1, max_wait=0):
    return block(limiter.permit_store.reserve(NO_KEY, permits, max_wait * SECOND))


def take(limiter, permits):
    reservation, valid_for = block(limiter.permit_store.take(NO_KEY, permits))
    return reservation.permits, reservation.granted, reservation.wait / SECOND, valid_for / SECOND


def available(limiter):
    return limiter.metrics.available_permissions


def cut_off(stepped, limiter):
    limiter.store.is_cut_off = True
    stepped.run("1s")


def reconnect(stepped, limiter):
    limiter.store.is_cut_off = False
    limiter.store.forget_trips()
    stepped.run("250ms")


class TestRequests:
    def test_a_decision_is_one_request_and_nothing_follows_it(self, stepped, limiters):
        [a] = limiters(1)

        a.acquire(2)
        stepped.run("900ms")

        assert (len(a.store.trips), batches(a)) == (1, [[("RESERVE", 2)]])

    def test_only_a_process_that_takes_permits_is_counted(self, stepped):
        a = RateLimiter("api", store=stepped.process(), **SETTINGS)

        a.metrics, a.drain()
        assert not a.store.sent("rate_limiter:api")
        take(a, 1)
        assert a.store.sent("rate_limiter:api")

    def test_times_are_rounded_up_to_the_stores_microseconds(self, limiters):
        [a] = limiters(1, limit_refresh_period=60.0000001)

        block(a.permit_store.pause(NO_KEY, 1001))

        [(spec, [op], _)] = (each.args for each in a.store.sent(OPS))
        assert (spec.period, op[1:]) == (60_000_001, (OpCode.PAUSE, 0, 2, 0))

    def test_taken_permits_can_be_refunded(self, stepped, limiters):
        [a] = limiters(1, algorithm="atomic")
        taken, valid_for = block(a.permit_store.take(NO_KEY, 9))
        stepped.run("1s")

        refused, _ = block(a.permit_store.take(NO_KEY, 9))
        assert (taken.permits, taken.granted, taken.wait, valid_for) == (4, True, 0, 60 * SECOND)
        assert (take(a, 9), refused.at - taken.at) == ((0, False, 59, 0), 60_000_000)
        assert refused.made_at - taken.made_at == 1_000_000
        block(a.permit_store.refund(taken))
        assert available(a) == 4

    def test_a_reservation_moves_forward_after_a_refund(self, limiters):
        [a] = limiters(1)
        spent, waiting = reserve(a, 4), reserve(a, 2, max_wait=60)
        assert not reserve(a, max_wait=59).granted
        assert (waiting.wait, waiting.at - spent.at) == (60 * SECOND, 60_000_000)
        block(a.permit_store.refund(spent))

        moved = block(a.permit_store.advance(waiting))

        assert (moved.granted, moved.wait, moved.permits, available(a)) == (True, 0, 2, 2)

    @pytest.mark.parametrize(
        ("period", "key", "reads"), [(1.001, None, [1000, 2000]), (1, None, []), (60, "k", [])]
    )
    def test_what_the_peers_spend_of_a_long_period_is_read(
        self, stepped, limiters, period, key, reads
    ):
        a, _ = limiters(2, limit_refresh_period=period)
        (a.for_key(key) if key else a).acquire()
        a.store.reply_once(REFRESH, [None])

        stepped.run("2s")

        assert a.store.times(REFRESH) == reads


class TestOnTheCallersThread:
    @pytest.fixture
    def direct(self, stepped):
        """Gives a limiter's store the optional fast path. Returns the list of its uses."""

        def enable(limiter):
            def reserve_at_once(spec, op, timeout):
                uses.append(timeout)
                return limiter.store.apply_limiter_ops(spec, [op], timeout)[0]

            limiter.store.reserve_at_once, uses = reserve_at_once, []
            return uses

        return enable

    def test_it_is_used_once_the_process_has_joined_and_while_the_store_is_open(
        self, stepped, direct
    ):
        a = RateLimiter("api", store=stepped.process(), **SETTINGS)
        uses = direct(a)

        a.acquire(), a.acquire()
        a.store.close()
        a.acquire()

        assert (uses, len(batches(a)), available(a)) == ([30 * SECOND], 2, 1)

    @pytest.mark.parametrize(("mode", "calls"), [("local", 4), ("reject", 0)])
    def test_its_failure_starts_an_outage_without_it(self, limiters, direct, mode, calls):
        [a] = limiters(1, on_store_error=mode)
        uses, a.store.is_cut_off = direct(a), True

        assert (admitted(a, 5), len(uses), batches(a)) == (calls, 1, [])

    def test_it_waits_until_the_outage_is_charged(self, stepped, limiters, direct):
        [a] = limiters(1, limit_for_period=1)
        cut_off(stepped, a)
        for number in range(120):
            a.for_key(number).acquire()
        uses = direct(a)

        with a.store.holding(OPS):
            reconnect(stepped, a)
            call = stepped.start(admitted, a.for_key(0), 1)
        stepped.run()

        assert (call.outcome, uses, list(map(len, batches(a)))) == (0, [], [50, 52, 19])


class TestALateReply:
    def abandon(self, stepped, limiter, steps):
        """Returns what is sent after the reply."""
        with limiter.store.holding(OPS):
            next(steps)
            stepped.run()
            steps.close()
        limiter.store.forget_trips()
        stepped.run()
        return batches(limiter)

    @pytest.mark.parametrize(("spent", "sent"), [(1, [[("REFUND", 3)]]), (4, [])])
    def test_taken_permits_go_back(self, stepped, limiters, spent, sent):
        [a] = limiters(1, algorithm="atomic")
        a.acquire(spent)

        assert self.abandon(stepped, a, a.permit_store.take(NO_KEY, 9)) == sent
        assert available(a) == 4 - spent
        refunds = [it.args[1][0].time for it in a.store.sent(OPS)[: len(sent)]]
        assert refunds == [stepped.wall() // 1000] * len(sent)

    def test_reserved_permits_go_back_to_their_time(self, stepped, limiters):
        [a] = limiters(1)
        at = reserve(a, 4).at + 60_000_000
        steps = a.permit_store.reserve(NO_KEY, 3, 60 * SECOND)
        next(steps)

        assert self.abandon(stepped, a, steps) == [[("REFUND", 3)]]
        assert a.store.sent(OPS)[0].args[1][0].time == at

    @pytest.mark.parametrize(("can_move", "sent"), [(True, [[("CHARGE", 2)]]), (False, [])])
    def test_permits_that_were_moved_count_at_both_times(self, stepped, limiters, can_move, sent):
        [a] = limiters(1)
        spent, waiting = reserve(a, 4), reserve(a, 2, max_wait=60)
        if can_move:
            block(a.permit_store.refund(spent))

        assert self.abandon(stepped, a, a.permit_store.advance(waiting)) == sent


class TestOutages:
    @pytest.mark.parametrize("reply", [[None], StoreUnavailable("lost")])
    def test_a_charge_that_fails_is_sent_again(self, stepped, limiters, reply):
        [a] = limiters(1)
        cut_off(stepped, a)
        assert admitted(a, 5) == 4
        a.store.reply_once(OPS, reply)

        reconnect(stepped, a)
        stepped.run("500ms")

        assert batches(a) == [[("CHARGE", 4)]] * 2

    def test_if_nothing_was_spent_nothing_is_sent_afterwards(self, stepped, limiters):
        [a] = limiters(1)
        cut_off(stepped, a)

        reconnect(stepped, a)

        assert stepped.runs["rate-limiter"] == 0

    def test_the_share_starts_from_the_last_answer_of_any_kind(self, stepped, limiters):
        a, b = limiters(2, limit_for_period=12)
        a.acquire(), b.acquire(7), b.for_key("k").acquire(10)
        assert available(a.for_key("k")) == 2
        stepped.run("1s")

        cut_off(stepped, a)

        assert (admitted(a, 9), admitted(a.for_key("k"), 9)) == (2, 1)

    def test_only_the_share_moves_and_refunds_its_reservations(self, stepped, limiters):
        [a] = limiters(1)
        counted = reserve(a)
        cut_off(stepped, a)
        spent, waiting = reserve(a, 3), reserve(a, 2, max_wait=90)

        block(a.permit_store.refund(counted))
        assert block(a.permit_store.advance(counted)) is None
        block(a.permit_store.refund(spent))
        assert block(a.permit_store.advance(waiting))[1:4] == (2, True, 0)
        a.update(on_store_error="allow")
        block(a.permit_store.refund(reserve(a)))

        reconnect(stepped, a)
        assert batches(a) == [[("CHARGE", 2)]]

    def test_without_a_share_nothing_waits_for_a_time_in_the_store(self, stepped, limiters):
        [a] = limiters(1, on_store_error="allow")
        cut_off(stepped, a)

        granted = reserve(a, 9)
        assert (granted[1:5], take(a, 9)) == ((9, True, 0, 0), (9, True, 0, 1))
        assert block(a.permit_store.advance(granted)) is None
        a.update(on_store_error="reject")
        assert (take(a, 9), reserve(a)[1:5]) == ((0, False, 1, 0), (1, False, SECOND, 0))
        assert reserve(a, max_wait=5).wait == 5 * SECOND + 1

    def test_taking_permits_earns_a_share_even_of_one(self, stepped):
        a = RateLimiter("api", store=stepped.process(), clock=stepped, **SETTINGS)
        a.update(limit_for_period=1)
        block(a.permit_store.take("other", 1))
        cut_off(stepped, a)

        assert take(a, 9)[:2] == (1, True)

    def test_the_share_follows_new_settings_and_keeps_what_was_spent(self, stepped, limiters):
        a, _ = limiters(2)
        cut_off(stepped, a)
        assert admitted(a, 9) == 2

        a.update(limit_for_period=10)

        assert admitted(a, 9) == 3

    def test_a_token_buckets_share_refills_steadily(self, stepped, limiters):
        [a] = limiters(1, algorithm="token_bucket")
        cut_off(stepped, a)
        assert admitted(a, 9) == 4

        stepped.advance(15)

        assert admitted(a, 9) == 1

    def test_a_busy_store_gives_no_share(self, stepped, limiters):
        [a] = limiters(1, store_timeout=2)

        with a.store.holding(OPS), pytest.raises(RequestNotPermitted, match="more requests"):
            a.acquire()

    def test_a_forked_child_does_not_charge_what_its_parent_spent(self, stepped, limiters):
        [a] = limiters(1)
        cut_off(stepped, a)
        a.acquire()

        assert holds_after_fork(lambda: reconnect(stepped, a) or batches(a) == [])
