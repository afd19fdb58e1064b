import pytest

from tests.runtimes.runtimes import Asyncio, Threads, Trio


@pytest.fixture(params=[Threads, Asyncio, Trio], ids=["threads", "asyncio", "trio"])
def runtime(request):
    runtime = request.param()
    yield runtime
    runtime.test_ended.set()


@pytest.fixture(params=[Asyncio, Trio], ids=["asyncio", "trio"])
def loop(request):
    return request.param()
