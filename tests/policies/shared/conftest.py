import pytest

from tests.support.fleet import drop_policies


@pytest.fixture(autouse=True, scope="module")
def _drop_policies():
    yield
    drop_policies()
