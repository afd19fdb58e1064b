from functools import partial

import pytest

from seawall import Registry
from tests.support.actuator import Operator


@pytest.fixture(params=["asgi", "wsgi"])
def operate(request):
    """Takes an actuator's arguments, and gives an `Operator`."""
    return partial(Operator, request.param)


@pytest.fixture
def registry(clock):
    def listed(**settings):
        return {"instances": {"pay": settings}}

    policies = {
        "circuitbreaker": {"configs": {"default": {}}, **listed(slidingWindowSize=4)},
        "retry": listed(maxAttempts=2),
        "ratelimiter": listed(limitForPeriod=1, limitRefreshPeriod="1m", timeoutDuration=0),
        "bulkhead": listed(maxConcurrentCalls=2),
        "thread-pool-bulkhead": {"instances": {"mail": {}}},
        "timelimiter": listed(timeoutDuration="1s"),
    }
    return Registry({"resilience4j": policies}, clock=clock)


@pytest.fixture
def operator(operate, registry):
    return operate(registry)
