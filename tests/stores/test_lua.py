"""The Lua scripts give the same answers as the Python arithmetic that the SQL stores use."""

import random
import uuid

import pytest
import redis as redis_py

from seawall.core.durations import SECOND
from seawall.core.sharing import Claim, Kind, Order, Tariff, Verb
from seawall.stores.metering import carry_out
from seawall.stores.redis import RedisStore, store
from seawall.stores.seating import seat

TIMEOUT = 30 * SECOND
EPOCH = 1_800_000_000_000_000
MS = 1000


class Frozen:
    """A Redis store whose scripts read the time from a key, and whose keys outlast the test."""

    def __init__(self, url):
        self.store = RedisStore(url, f"t{uuid.uuid4().hex[:12]}")
        self._client = redis_py.Redis.from_url(url)
        self.now = 0
        self.advance(EPOCH)

    def advance(self, duration):
        if duration:
            self.now += duration
            self._client.set("frozen-time", self.now)


@pytest.fixture
def frozen(redis, monkeypatch):
    for name, source in store.SCRIPTS.items():
        assert b"redis.call('TIME')" in source and b"+ 1000\n" in source
        source = source.replace(b"redis.call('TIME')", b"{0, redis.call('GET', 'frozen-time')}")
        monkeypatch.setitem(store.SCRIPTS, name, source.replace(b"+ 1000\n", b"+ 600000\n"))
    frozen = Frozen(redis.url)
    with frozen.store:
        yield frozen


def compare_meters(frozen, seed):
    chance = random.Random(seed)

    def some_tariff(kind):
        limit = chance.choice([1, 2, 3, 7, 50, 101, 250, 10_000])
        return Tariff(f"m{seed}", kind, limit, chance.choice([7, 1000, 1001, 60_000]) * MS, 10)

    tariff, stored, bookings = some_tariff(Kind(seed % 3 + 1)), None, []
    for step in range(60):
        period, few = tariff.period, chance.randint(1, max(tariff.limit // 2, 2))
        frozen.advance(chance.choice([0, 0, 0, 1, period // 150, period // 7, period // 2, period]))
        roll = chance.random()
        if roll < 0.03:
            tariff = some_tariff(chance.choice([tariff.kind, *Kind]))
        if roll < 0.6 or (roll < 0.85 and not bookings):
            order = Order("", Verb.BOOK, few, chance.choice([0, period, 20 * period, 20 * period]))
        elif roll < 0.85:
            permits, at = bookings.pop(chance.randrange(-min(len(bookings), 5), 0))
            order = Order("", Verb.REFUND, chance.choice([permits, 1]), at)
        else:
            verb = chance.choice([Verb.CHARGE, Verb.DRAIN, Verb.PAUSE, Verb.READ, Verb.TAKE])
            order = Order("", verb, few, chance.randrange(2 * period))

        written, expected = carry_out(order, tariff, stored, frozen.now, crowded=False)
        stored = written or stored

        assert frozen.store.meter(tariff, [order], TIMEOUT) == [expected], (seed, step, order)
        if order.verb is Verb.BOOK and expected.permits:
            bookings.append((expected.permits, expected.now + expected.wait))


def test_meters_agree(frozen):
    for seed in range(75):
        compare_meters(frozen, seed)


@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_meters_agree_at_length(frozen):
    first = random.randrange(10**9)
    for seed in range(first, first + 3000):
        compare_meters(frozen, seed)


def test_seats_agree(frozen):
    for seed in range(30):
        chance, seats, held = random.Random(seed), {}, dict.fromkeys("abcd", 0)
        for step in range(50):
            frozen.advance(chance.choice([0, 1, 20 * MS, 100 * MS, 400 * MS]))
            holder = chance.choice("abcd")
            held[holder] -= chance.randint(0, held[holder])
            wanted, waits = chance.randint(0, 3), chance.random() < 0.7
            claim = Claim(f"b{seed}", holder, held[holder], wanted, waits, 4, 1000 * MS)

            written, expected = seat(claim, seats, frozen.now)
            seats = seats if written is None else written

            assert frozen.store.hold(claim, TIMEOUT) == expected, (seed, step)
            held[holder] += expected.permits


@pytest.mark.parametrize("limit", [5, 100, 101, 5000])
def test_a_stored_sliding_log_stays_small_and_no_window_passes_the_limit(limit):
    chance, tariff = random.Random(limit), Tariff("m", Kind.SLIDING_LOG, limit, 1000 * MS, 1)
    stored, now, used = None, EPOCH, []
    while now < EPOCH + 3 * tariff.period:
        now += chance.randrange(tariff.period // limit)
        written, receipt = carry_out(Order("", Verb.BOOK, 1), tariff, stored, now, crowded=False)
        stored = written or stored
        used += [now] * receipt.permits
        assert len(stored.numbers) <= 2 * 102

    assert len(used) > 2.8 * limit
    assert min(b - a for a, b in zip(used, used[limit:], strict=False)) >= tariff.period
