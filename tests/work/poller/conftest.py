import pytest

from seawall.work.poller import backlog, heartbeat, maintenance, poller, renewer, slots
from seawall.work.queues import permits, progress


@pytest.fixture
def clock(clock, monkeypatch):
    """Stands in for the system clock, which a poller's own timing always follows."""
    for module in (backlog, heartbeat, maintenance, poller, renewer, slots, permits, progress):
        monkeypatch.setattr(module, "SYSTEM_CLOCK", clock)
    clock.advance(1000)
    return clock
