"""How each store counts the keys of a shared limiter, and holds them to `max_keys`."""

import pytest

from seawall.core.durations import SECOND
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimitSpec, OpCode
from tests.support.stores import on

TIMEOUT = 30 * SECOND
HOUR = 3_600_000_000


def spec_of(max_keys):
    return LimitSpec("m", AlgorithmCode.FIXED_WINDOW, 100, HOUR, max_keys)


def granted(shared, max_keys, *keys):
    """Reserves a permit for each key, in one batch, and returns the permits of each."""
    ops = [LimiterOp(str(key), OpCode.RESERVE, 1) for key in keys]
    return [each.permits for each in shared.apply_limiter_ops(spec_of(max_keys), ops, TIMEOUT)]


@pytest.mark.parametrize("code", [OpCode.RESERVE, OpCode.TAKE])
def test_a_key_has_its_place_until_it_is_idle(frozen, code):
    def ask(key, code=code):
        return frozen.shared.apply_limiter_ops(spec_of(2), [LimiterOp(key, code, 1)], TIMEOUT)[0]

    assert [ask(key).permits for key in ("", "a", "a", "b", "c", "a", "")] == [1, 1, 1, 1, 0, 1, 1]
    frozen.advance(HOUR - 1)
    assert ask("c") == (0, HOUR, frozen.now, 0, 0)
    assert ask("c", OpCode.READ) == (0, 0, frozen.now, 100, 0)

    frozen.advance(1)

    assert [ask(key).permits for key in "cda"] == [1, 1, 0]


def test_a_key_takes_one_place_however_often_a_batch_has_it(store):
    assert granted(store.shared, 3, "a") == [1]
    assert granted(store.shared, 3, "", "", *"aabbccd") == [1] * 8 + [0]


@on("sqlite", "redis")
def test_only_keys_that_are_in_use_are_counted(frozen):
    granted(frozen.shared, 10, "", "a")
    frozen.advance(1)
    granted(frozen.shared, 10, "b")
    frozen.advance(HOUR - 2)

    for expected in (2, 1, 0):
        assert [frozen.shared.count_keys(name, TIMEOUT) for name in "mn"] == [expected, 0]
        frozen.advance(1)


@on("redis")
def test_redis_drops_100_idle_keys_for_each_new_one_and_counts_none_of_them(frozen):
    granted(frozen.shared, 1000, *range(201))
    frozen.advance(HOUR)

    for key, permits, listed in [("a", 1, 102), ("b", 0, 2), ("b", 0, 1)]:
        assert granted(frozen.shared, 1, key) == [permits]
        assert frozen.client.zcard(f"{frozen.prefix}keys:m") == listed


@on("sqlite", "postgres")
@pytest.mark.parametrize("batch", [1, 3])
def test_a_process_counts_again_when_it_has_used_a_sixteenth_of_the_free_keys(site, store, batch):
    other = site.connect().shared
    granted(other, 116, *range(20))
    assert granted(store.shared, 116, "first") == [1]
    granted(other, 1000, *range(20, 116))

    # A sixteenth of 96 is 6. Keys that it already has are not new.
    found = []
    for first in range(0, 9, batch):
        assert granted(store.shared, 116, "first") == granted(store.shared, 116, "") == [1]
        found += granted(store.shared, 116, *(f"k{first + n}" for n in range(batch)))

    assert found == ([1] * 5 + [0] * 4 if batch == 1 else [1] * 3 + [0] * 6)


def add_keys(store, names):
    add = """INSERT INTO {shared} (board, name, text, expires, revision)
        SELECT 'meters:m', name, '', :expires, 0 FROM {each names(name TEXT)} AS n"""
    store.execute(add, {"names": [(str(name),) for name in names], "expires": 2**62})


@on("sqlite")
@pytest.mark.parametrize(("keys", "kept_for"), [(1000, 0), (1001, 10_010_000)])
def test_a_count_above_1000_is_kept_for_10_microseconds_a_key(store, local_clock, keys, kept_for):
    assert store.shared.count_keys("m", TIMEOUT) == 0
    add_keys(store, range(keys))
    assert store.shared.count_keys("m", TIMEOUT) == keys
    add_keys(store, ["more"])

    if kept_for:
        local_clock.advance((kept_for - 1) / SECOND)
        assert store.shared.count_keys("m", TIMEOUT) == keys
        local_clock.advance(1 / SECOND)

    assert store.shared.count_keys("m", TIMEOUT) == keys + 1


@on("sqlite", "postgres")
def test_a_process_adds_its_own_keys_to_a_count_that_it_keeps(store, local_clock):
    store.shared.count_keys("m", TIMEOUT)
    add_keys(store, range(2000))
    store.shared.count_keys("m", TIMEOUT)
    store.execute("DELETE FROM {shared}")

    assert granted(store.shared, 2003, "a") == [1]
    assert granted(store.shared, 2003, *"bcde") == [1, 1, 0, 0]
    assert granted(store.shared, 2003, "f") == [0]
    assert granted(store.shared, 2004, "f") == [1]
    assert granted(store.shared, 2004, "g") == [0]
    local_clock.advance("20ms")
    assert granted(store.shared, 2004, "g") == [1]
