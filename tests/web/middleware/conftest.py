import pytest

from tests.web.middleware.sites import AsgiSite, WsgiSite


@pytest.fixture(params=[AsgiSite, WsgiSite], ids=["asgi", "wsgi"])
def service(request):
    """Runs a test once under each kind of middleware, on a real server."""
    with request.param() as service:
        yield service


@pytest.fixture
def asgi():
    with AsgiSite() as service:
        yield service


@pytest.fixture
def wsgi():
    with WsgiSite() as service:
        yield service
