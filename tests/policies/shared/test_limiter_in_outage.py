"""Each operation of a shared limiter while its store is down, and what the store learns later."""

import dataclasses

import pytest

import seawall
from seawall import RateLimiter
from seawall.core.durations import SECOND
from seawall.core.shared_state import MICROSECOND, LimiterOp, LimiterResult, Membership, OpCode
from seawall.core.waits import block
from seawall.policies.limiter.permit_store import NO_KEY
from seawall.policies.shared import local_share
from tests.support.calls import eventually, record
from tests.support.fleet import LONG_STORE_TIMEOUT


class Outage:
    """A limiter of 10 an hour, which has used one permit. Its store is then cut off."""

    def __init__(self, store, monkeypatch, **settings):
        settings = {"algorithm": "sliding_window", **LONG_STORE_TIMEOUT, **settings}
        self.limiter = RateLimiter(
            "a", store=store, limit_for_period=10, limit_refresh_period="1h", **settings
        )
        self.events = record(self.limiter, seawall.events.StoreLost, seawall.events.StoreRecovered)
        self._client, self._monkeypatch = self.limiter.permit_store.client, monkeypatch
        self.limiter.acquire()
        eventually(lambda: self._client.confirmed_membership)
        monkeypatch.setattr(self._client.state, "heartbeat", self._fail)
        self._client.monitor.recount_soon()
        eventually(lambda: self.events)

    def _fail(self, *args):
        raise seawall.StoreUnavailable("cut off")

    def end(self):
        self._monkeypatch.undo()
        eventually(lambda: len(self.events) == 2)

    def take(self, permits):
        """As a queue does. Returns the permits, and whether they may be used for a while."""
        reservation, valid_for = block(self.limiter.permit_store.take(NO_KEY, permits))
        assert reservation.granted == (reservation.permits > 0) == (valid_for > 0)
        assert (reservation.wait > 0) != reservation.granted
        return reservation.permits

    @property
    def available(self):
        return self.limiter.metrics.available_permissions


@pytest.fixture
def cut_off(tmp_path, monkeypatch):
    with seawall.connect(tmp_path / "store.db") as store:
        yield lambda **settings: Outage(store, monkeypatch, **settings)


def test_the_local_share_is_settled_and_then_charged_to_the_store(cut_off):
    outage, left = cut_off(), []
    for estimate, used in ((4, 1), (1, 3)):
        outage.limiter.weighted(estimate, actual=int).call(int, used)
        left.append(outage.available)
    assert (left, outage.take(2), outage.available) == ([8, 5], 2, 3)

    outage.end()

    assert outage.available == 3
    lost, recovered = outage.events
    assert (lost.reason, lost.on_store_error) == ("cut off", "local")
    assert 0 < recovered.outage < 60


def test_the_local_share_can_be_drained_and_paused(cut_off):
    outage = cut_off()
    drains = record(outage.limiter, seawall.events.RateLimiterDrained)

    outage.limiter.drain()
    outage.limiter.for_key("k").pause("10m")

    assert (drains[0].permits, outage.available, outage.take(1)) == (9, 0, 0)
    assert 500 < outage.limiter.for_key("k").metrics.seconds_to_wait <= 600


@pytest.mark.parametrize(("mode", "taken", "wait"), [("allow", 10, 0), ("reject", 0, 1)])
def test_without_a_share_all_or_nothing_is_free(cut_off, mode, taken, wait):
    outage = cut_off(on_store_error=mode)
    drains = record(outage.limiter, seawall.events.RateLimiterDrained)

    outage.limiter.drain()

    assert (outage.take(10), drains[0].permits) == (taken, 0)
    assert dataclasses.astuple(outage.limiter.metrics) == (taken, wait, 0, 0)


class TestLocalShare:
    HALF = Membership(members=2, rank=0, expires=0, oldest=0)

    @pytest.fixture
    def share(self, clock):
        settings = RateLimiter("a", limit_for_period=10, limit_refresh_period=60).settings
        clock.advance(1000)
        return local_share.LocalShare(settings, clock, clock)

    def status(self, share, key):
        local = share.permit_store_for(key or NO_KEY, key, self.HALF)
        available, wait, _ = block(local.read(key or NO_KEY))
        return max(available, 0), wait / SECOND

    @pytest.mark.parametrize("key", ["", "k"])
    @pytest.mark.parametrize(
        ("op", "left", "later", "expected"),
        [
            (OpCode.RESERVE, 10, 0, (5, 0)),
            (OpCode.RESERVE, 8, 0, (4, 0)),
            (OpCode.RESERVE, 1, 0, (1, 0)),
            (OpCode.RESERVE, 4, 59, (2, 0)),
            (OpCode.RESERVE, 4, 60, (5, 0)),
            (OpCode.RESERVE, -3, 10, (0, 80)),
            (OpCode.RESERVE, 0, 10, (0, 80)),
            (OpCode.TAKE, 0, 10, (0, 60)),
            (OpCode.PAUSE, 0, 10, (0, 190)),
        ],
    )
    def test_it_starts_from_what_the_store_last_said(
        self, share, clock, key, op, left, later, expected
    ):
        seconds = SECOND // MICROSECOND
        result = LimiterResult(1, 90 * seconds, 0, left)
        share.remember(LimiterOp(key, op, 1, 200 * seconds), result)
        clock.advance(later)

        assert self.status(share, key) == self.status(share, key) == expected

    def test_only_permits_of_the_last_period_are_charged(self, share, clock):
        share.count("old", 3), share.count("again", 3)
        clock.advance(60)
        for name, permits in (("again", 2), ("again", 2), ("refunded", 1), ("refunded", -1)):
            share.count(name, permits)

        assert share.take_charges([]) == [LimiterOp("again", OpCode.CHARGE, 4)]
        assert not share.unreported

    def test_a_permit_counts_for_one_period_from_the_first(self, share, clock):
        share.count("k", 1)
        clock.advance(59)
        share.count("k", 1), share.count("later", 1)
        clock.advance(1)

        assert share.take_charges([]) == [LimiterOp("later", OpCode.CHARGE, 1)]

    def test_keys_that_are_free_again_take_no_memory(self, share, clock):
        for key in "abc":
            share.remember(LimiterOp(key, OpCode.RESERVE), LimiterResult(1, 0, 0, 4))
            clock.advance(40)

        assert list(share._last_seen) == ["b", "c"]

    def test_a_take_that_got_nothing_knows_the_wait(self, share):
        share.remember(LimiterOp("k", OpCode.TAKE, 1), LimiterResult(0, 90_000_000, 0, 0))

        assert self.status(share, "k") == (0, 90)

    def test_a_batch_has_the_keys_in_use_and_a_few_others(self, share):
        for number in range(60):
            share.count(str(number), 1)

        charges = share.take_charges(["0", "unknown"])

        assert (charges[0].key, len(charges), len(share.unreported)) == ("0", 51, 9)

    def test_the_oldest_keys_are_forgotten(self, share, monkeypatch):
        monkeypatch.setattr(local_share, "MAX_REMEMBERED_KEYS", 2)
        for key in "abac":
            share.remember(LimiterOp(key, OpCode.RESERVE), LimiterResult(1, 0, 0, 4))
            share.count(key, 1)

        assert [self.status(share, key)[0] for key in "abc"] == [2, 5, 2]
        assert list(share.unreported) == ["a", "c"]
