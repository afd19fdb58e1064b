"""How many jobs and bytes a worker's round trip carries, and how that adapts to the network."""

from contextlib import suppress

import pytest

from seawall import StoreUnavailable
from seawall.core.durations import SECOND
from seawall.work.storage import operations
from seawall.work.storage.operations import MAX_BYTES, MAX_JOBS, Batch, BatchLimits, query


def test_a_batch_takes_what_fits_and_always_one_item():
    batch, many = Batch(10), Batch()

    assert [batch.admit(size) for size in (4, 6)] == [True, True]
    assert (batch.full, batch.admit(1), batch.full) == (False, False, True)
    assert Batch(10).admit(11)
    assert sum(many.admit(0) for _ in range(MAX_JOBS + 1)) == MAX_JOBS
    assert operations.size_of("ab", None, "é") == 4


class Network:
    """A store that only takes time."""

    def __init__(self, clock):
        self.clock, self.limits = clock, BatchLimits()

    def send(self, size, seconds, fails=False, may_be_large=False):
        """Returns the timeout that the batch had, and the size limit of the next."""
        self.seconds, self.fails, batch = seconds, fails, self.limits.new_batch()
        batch.admit(size)
        batch.may_be_large = may_be_large
        batch.add(query("SELECT 1", {}, list))
        with suppress(StoreUnavailable):
            self.limits.send(batch, self)
        return self.timeout // SECOND, self.limits.new_batch().max_bytes

    def read_batch(self, statements, timeout):
        self.timeout = timeout
        self.clock.advance(self.seconds)
        if self.fails:
            raise StoreUnavailable("timed out")
        return [[]]


@pytest.fixture
def network(clock, monkeypatch):
    monkeypatch.setattr(operations, "SYSTEM_CLOCK", clock)
    clock.advance("1h")
    return Network(clock)


def test_after_timeouts_batches_shrink_and_a_large_item_gets_more_time(network):
    assert network.send(MAX_BYTES, 1, fails=True) == (5, MAX_BYTES)  # An outage, not a timeout.
    assert network.send(1, 5, fails=True) == (5, MAX_BYTES // 8)

    slow = [network.send(MAX_BYTES, 100, fails=True) for _ in range(4)]
    assert slow == [(seconds, 2**14) for seconds in (5, 20, 80, 80)]
    assert network.send(1, 0) == (5, 2**14)


def test_batches_grow_again_when_large_ones_are_quick(network):
    network.send(MAX_BYTES, 5, fails=True)

    assert network.send(MAX_BYTES, 1) == (20, MAX_BYTES // 8)
    quick = [network.send(MAX_BYTES, 0.1) for _ in range(4)]
    assert quick == [(20, MAX_BYTES // 4), (5, MAX_BYTES // 2), (5, MAX_BYTES), (5, MAX_BYTES)]


@pytest.mark.parametrize(("seconds", "limit"), [(2.499, MAX_BYTES), (2.5, MAX_BYTES // 8)])
def test_a_failure_counts_as_a_timeout_from_half_the_time(network, seconds, limit):
    assert network.send(1, seconds, fails=True) == (5, limit)


@pytest.mark.parametrize(
    ("size", "may_be_large", "seconds", "timeout", "grows"),
    [
        (2**14, False, 0, 5, False),
        (2**14 + 1, False, 0, 20, False),
        (2**15, False, 0, 20, False),
        (2**15 + 1, False, 0.624, 20, True),
        (2**15 + 1, False, 0.625, 20, False),
        (0, True, 0, 20, True),
    ],
)
def test_a_batch_is_large_above_16_kb_and_shows_a_quick_network_above_a_quarter_of_the_limit(
    network, size, may_be_large, seconds, timeout, grows
):
    _, limit = network.send(MAX_BYTES, 5, fails=True)

    assert network.send(size, seconds, may_be_large=may_be_large) == (timeout, limit * (1 + grows))
