import pytest

from seawall.core.errors import StoreUnavailable
from seawall.core.outage import RETRY_INTERVAL, OutageTracker
from seawall.stores.base import IncompatibleStore


def test_each_outage_is_reported_once_at_its_start_and_once_at_its_end(caplog):
    changes, first, second = [], StoreUnavailable("it is down"), StoreUnavailable("it is slow")
    outage = OutageTracker("100% keeps trying", "it works again", changes.append)

    outage.succeeded()
    for _ in range(2):
        outage.failed(first)
        outage.retry_delay(second)
        assert outage.error is second
        outage.succeeded()
        outage.succeeded()

    assert caplog.messages == ["100% keeps trying, because it is down", "it works again"] * 2
    assert changes == [first, None] * 2


def test_retry_delays_have_jitter():
    outage = OutageTracker("down", "up")

    delays = {outage.retry_delay(StoreUnavailable("down")) for _ in range(20)}

    assert len(delays) > 1
    assert all(0.5 <= each / RETRY_INTERVAL <= 1.5 for each in delays)


def test_a_permanent_error_is_not_retried():
    outage = OutageTracker("down", "up")

    with pytest.raises(IncompatibleStore):
        outage.retry_delay(IncompatibleStore("a newer release wrote it"))

    assert outage.error is None
