import gc

import pytest
from hypothesis import HealthCheck, settings

from seawall.testing import ManualClock
from seawall.work.execution.monitor import worker_statuses
from tests.support.modes import Async, Sync

pytest_plugins = ["tests.support.stores", "tests.support.stepped_fleet"]

# Seeded and quick. `--hypothesis-profile=deep` searches for new examples.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "deep", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the collected tests and their imports away from the garbage collector.

    Otherwise each full collection walks millions of objects, and stops all threads for a second.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _no_worker_is_left():
    """A worker that is left running would show in the health and the metrics of later tests."""
    before = len(worker_statuses())
    yield
    assert len(worker_statuses()) <= before


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture(params=[Sync, Async], ids=["sync", "async"])
def mode(request):
    """Runs a test once with plain functions and once with coroutine functions."""
    return request.param()
