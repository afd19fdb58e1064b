import asyncio

import psycopg
import pytest
import redis as redis_py

import seawall
from seawall import checks
from tests.support.calls import eventually
from tests.support.stores import on


def result_of(check):
    health = seawall.Health()
    health.add("it", check, timeout="30s")
    return health.run().checks["it"]


def test_breakers():
    registry, alone = seawall.Registry(), seawall.CircuitBreaker("stock")
    check = checks.breakers(registry, alone)
    pay = registry.add(seawall.CircuitBreaker("pay"))
    assert result_of(check).details == {"states": {"pay": "CLOSED", "stock": "CLOSED"}}

    pay.transition_to("OPEN")
    assert (result_of(check).status, result_of(check).error) == ("DEGRADED", "pay is OPEN")
    pay.update(allow_health_indicator_to_fail=True)
    assert result_of(check).status == "DOWN"
    pay.transition_to("FORCED_OPEN")
    assert result_of(check).status == "DEGRADED"


def test_limiters_takes_no_permit(clock):
    limiter = seawall.RateLimiter("api", clock=clock, limit_for_period=1, limit_refresh_period="1m")
    check = checks.limiters(limiter)

    assert [result_of(check).status for _ in range(2)] == ["UP", "UP"]
    limiter.acquire()
    assert (result_of(check).status, result_of(check).error) == ("DEGRADED", "api has no permits")


def test_backlog(sql_store):
    queue = seawall.Queue("mail", sql_store)

    @queue.task
    def send():
        raise seawall.PermanentError

    send.enqueue()
    send.enqueue()
    assert result_of(checks.backlog(queue, max_depth=2)).details["ready"] == 2
    assert result_of(checks.backlog(queue, max_depth=1)).error == "2 jobs are ready, over 1"
    eventually(lambda: result_of(checks.backlog(queue, max_age="1ms")).status == "DOWN")
    seawall.Worker(queue).run_until_idle()
    assert result_of(checks.backlog(queue)).status == "UP"
    assert result_of(checks.backlog(queue, max_dead=0)).error == "2 jobs are dead, over 0"


@on("postgres", "redis")
def test_a_server_that_dies(site):
    own = (
        checks.redis(site.url)
        if site.kind == "redis"
        else checks.sql(lambda: psycopg.connect(site.url))
    )
    both = [checks.store(site.connect()), own]
    assert [result_of(each).error for each in both] == [None, None]

    site.server.kill()

    results = [result_of(each) for each in both]
    assert [each.status for each in results] == ["DOWN", "DOWN"]
    assert "hunter2" not in repr(results)


def test_redis_clients(redis):
    assert result_of(checks.redis(redis_py.Redis.from_url(redis.url))).error is None

    async def main():
        health = seawall.Health()
        async with redis_py.asyncio.Redis.from_url(redis.url) as client:
            await client.ping()
            health.add("cache", checks.redis(client), timeout="30s")
            return await health.run_async()

    assert asyncio.run(main()).status == "UP"


@pytest.mark.parametrize("make", [checks.breakers, checks.limiters, checks.backlog, checks.store])
def test_a_name_in_place_of_the_object(make):
    with pytest.raises(seawall.ConfigError):
        make("pay")
