import pytest

import seawall
from tests.work.queues.host import Host


@pytest.fixture
def build(sql_store):
    """Makes a queue on each durable store. Its failed jobs are retried at once, twice."""

    def build(name="q", store=sql_store, **settings):
        retry = seawall.Retry("quick", max_attempts=3, wait_duration="1ms")
        queue = seawall.Queue(name, store, **{"retry": retry, **settings})
        queue.events = []
        queue.subscribe(queue.events.append)
        return queue

    return build


@pytest.fixture
def queue(build):
    return build()


@pytest.fixture
def build_host(tmp_path, clock):
    hosts = []
    with seawall.connect(tmp_path / "store.db") as store:
        yield lambda **settings: hosts.append(Host(store, clock, **settings)) or hosts[-1]
        for each in hosts:
            each.close()


@pytest.fixture
def host(build_host):
    return build_host()
