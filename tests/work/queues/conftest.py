import pytest

import seawall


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
