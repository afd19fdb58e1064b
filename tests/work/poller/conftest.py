import pytest

from seawall.work.poller import backlog, maintenance, slots
from seawall.work.queues import permits, progress


@pytest.fixture
def clock(clock, monkeypatch):
    """Stands in for the system clock, which a poller's own timing always follows."""
    for module in (backlog, maintenance, slots, permits, progress):
        monkeypatch.setattr(module, "SYSTEM_CLOCK", clock)
    clock.advance(1000)
    return clock
