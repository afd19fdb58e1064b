import os
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import pytest
from shop import fake_partners

from seawall.testing import ManualClock, isolated_registry


def pytest_configure(config):
    """Point the shop at a store and partners of its own, before any test imports it."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    os.environ["SEAWALL_STORE"] = f"{stack.enter_context(TemporaryDirectory())}/shop.db"
    os.environ["SHOP_PARTNERS"] = stack.enter_context(fake_partners.serving())
    os.environ["SHOP_TOKEN"] = "only-for-the-tests"


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture(autouse=True)
def policies(clock):
    """The real application.yml, with fresh policies for each test and no real waiting."""
    from shop.settings import POLICIES

    with isolated_registry(POLICIES, clock=clock) as registry:
        yield registry


@pytest.fixture(autouse=True)
def fresh_partners():
    fake_partners.placed.clear()
    fake_partners.down.clear()
