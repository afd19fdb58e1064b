"""One browser and one large service for all these tests, and an empty service for some."""

import inspect
from functools import partial

import pytest

from tests.web.dashboard.browser import Browser
from tests.web.dashboard.service import Service, fill


@pytest.fixture(scope="package", autouse=True)
def _fresh_store_data():
    """The page polls faster in these tests, so the actuator reads the store sooner too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seawall.web.actuator.app._REUSE_STORE_DATA", 0.1)
        yield


@pytest.fixture(scope="package")
def browser():
    """A test that asks for this runs on the browser's thread."""
    browser = Browser()
    yield browser
    browser.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "browser" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    arguments["browser"].run(partial(pyfuncitem.obj, **arguments))
    return True


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """The shared service: see `fill`. A test changes only what it has added itself."""
    with Service(str(tmp_path_factory.mktemp("dashboard") / "shop.db")) as service:
        yield fill(service)


@pytest.fixture
def empty_service(tmp_path):
    with Service(str(tmp_path / "shop.db")) as service:
        yield service
