import pytest

from tests.clients.drivers import DRIVERS
from tests.clients.scripted import ScriptedServer


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(params=DRIVERS)
def http(request):
    """Runs a test once with each client."""
    driver = DRIVERS[request.param]()
    yield driver
    driver.close()
