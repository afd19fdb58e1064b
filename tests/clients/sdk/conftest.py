import pytest

import seawall
from tests.support.llm_drivers import LLMS, Llm
from tests.support.llm_server import LlmServer


@pytest.fixture(scope="module")
def _llm_server():
    with LlmServer() as server:
        yield server


@pytest.fixture
def provider(_llm_server):
    yield _llm_server
    _llm_server.reset()


@pytest.fixture(params=LLMS)
def llm(request, provider):
    driver = Llm(request.param, provider.url)
    yield driver
    driver.close()


@pytest.fixture
def retry():
    return seawall.Retry("sdk", wait_duration=0)


@pytest.fixture
def breaker():
    return seawall.CircuitBreaker("sdk")


@pytest.fixture
def bulkhead():
    return seawall.Bulkhead("sdk", max_concurrent_calls=1)


@pytest.fixture
def outcomes(breaker):
    """Returns how many successes and failures the breaker has recorded."""
    return lambda: (
        breaker.metrics.successful_calls,
        breaker.metrics.failed_calls,
    )


@pytest.fixture
def is_held(bulkhead):
    """Returns whether a call holds the bulkhead's permit."""
    return lambda: bulkhead.metrics.available_concurrent_calls == 0
