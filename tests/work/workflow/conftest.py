import pytest

from tests.work.workflow.shop import Shop


@pytest.fixture
def shop(sql_store):
    shop = Shop(sql_store)
    yield shop
    shop.gate.set()
