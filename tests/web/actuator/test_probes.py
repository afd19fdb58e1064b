import asyncio
import threading
from contextlib import ExitStack

import httpx
import pytest

from seawall import ConfigError, Degraded, Health
from seawall.telemetry import PrometheusCollector, sources
from seawall.web import Actuator
from tests.support.actuator import BEARER, Scrape, fail
from tests.support.calls import Script

DRAFT = {"Accept": "application/health+json"}


@pytest.fixture
def health(clock):
    return Health(clock=clock)


@pytest.fixture
def operator(operate, registry, health):
    return operate(registry, health=health)


@pytest.mark.parametrize(
    ("outcome", "code", "spring", "draft"),
    [
        (None, 200, "UP", "pass"),
        (Degraded(), 200, "DEGRADED", "warn"),
        (OSError(), 503, "DOWN", "fail"),
    ],
)
def test_the_status_decides_the_code(operator, health, outcome, code, spring, draft):
    health.add("db", Script(outcome))

    plain, asked = operator.get("health", headers={}), operator.get("health", headers=DRAFT)

    assert (plain.status_code, plain.json()) == (code, {"status": spring})
    assert (asked.status_code, asked.json()) == (code, {"status": draft})
    assert asked.headers["content-type"] == "application/health+json"
    assert plain.headers["cache-control"] == "no-store"
    assert operator.request("HEAD", "health").status_code == code
    assert operator.get("health/liveness").status_code == 200


def test_details(operator, health):
    health.add("cdn", Script(OSError("refused")), critical=False)
    details = {"error": "OSError: refused", "critical": False, "responseTimeMs": 0}

    assert operator.read("health") == {
        "status": "DEGRADED",
        "components": {"cdn": {"status": "DOWN", "details": details}},
        "groups": ["liveness", "readiness"],
    }
    assert operator.get("health/cdn").status_code == 503
    assert operator.get("health/nothing").status_code == 404
    assert operator.get("health", headers=BEARER | DRAFT).json()["checks"] == {
        "cdn:responseTime": [
            {
                "status": "fail",
                "observedValue": 0,
                "observedUnit": "ms",
                "time": "1970-01-01T00:00:00.000Z",
                "output": "OSError: refused",
            }
        ]
    }


@pytest.mark.parametrize("path", ["health", "health/readiness"])
def test_a_hung_optional_check_does_not_hold_up_a_probe(operate, registry, path):
    health, release, ran = Health(), threading.Event(), []
    # Far longer than the test may take, so an answer proves that the probe did not wait for it.
    health.add("cdn", lambda: ran.append(release.wait()), critical=False, timeout="1h", cache="1h")
    operator = operate(registry, health=health)
    try:
        reply = operator.get(path, headers={})

        assert (reply.status_code, reply.json()) == (200, {"status": "DEGRADED"})
        assert health.run("readiness").checks["cdn"].error == "it has not answered yet"
    finally:
        release.set()
    assert operator.read("health/cdn")["status"] == operator.read(path)["status"] == "UP"
    assert ran == [True]


def test_draining(operator, health):
    health.drain()

    ready = operator.get("health/readiness", headers={})

    assert (ready.status_code, ready.json()) == (503, {"status": "OUT_OF_SERVICE"})
    assert operator.get("health/liveness").status_code == 200


def test_an_open_breaker_shows_and_fails_only_if_allowed(operator, registry):
    breaker = registry.circuit_breaker("pay")
    fail(breaker, times=4)
    assert operator.read("health")["components"] == {}

    breaker.update(register_health_indicator=True)
    shown = operator.read("health")
    assert (shown["status"], shown["components"]["circuitBreakers"]["status"]) == ("UP", "UNKNOWN")
    assert shown["components"]["circuitBreakers"]["details"]["pay"] == {
        "status": "CIRCUIT_OPEN",
        "details": operator.read("circuitbreakers")["circuitBreakers"]["pay"],
    }

    breaker.update(allow_health_indicator_to_fail=True)
    assert operator.get("health", headers={}).status_code == 503
    assert operator.get("health/liveness").status_code == 200


def test_a_limiter_shows(operator, registry):
    registry.rate_limiter("pay").update(register_health_indicator=True)

    assert operator.read("health/rateLimiters")["details"]["pay"] == {
        "status": "UP",
        "details": {"availablePermissions": 1, "numberOfWaitingThreads": 0},
    }


def test_a_thousand_probes_of_a_check_that_hangs_for_ever(registry):
    health, never, calls = Health(), threading.Event(), []
    health.add("share", lambda: calls.append(1) or never.wait(), timeout="300ms", cache=0)
    threads = []

    async def probe(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET /actuator/health HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        reply = await reader.read()
        writer.close()
        threads.append(threading.active_count())
        return reply.split()[1]

    async def flood(port):
        return [
            code
            for _ in range(10)
            for code in await asyncio.gather(*(probe(port) for _ in range(100)))
        ]

    with Actuator(registry, health=health).serve(0) as server:
        before = threading.active_count()
        codes = asyncio.run(asyncio.wait_for(flood(server.port), 60))
    never.set()

    assert (codes, calls) == ([b"503"] * 1000, [1])
    # One thread hangs in the check, and a few take turns at reading the policies.
    assert max(threads) <= before + 8


def test_serving_alone(registry):
    actuator = Actuator(registry)

    with actuator.serve(0) as server:
        for path in ("/health", "/actuator/health/"):
            assert httpx.get(server.url + path, trust_env=False).json() == {"status": "UP"}
        with pytest.raises(ConfigError, match=f"cannot listen on port {server.port}"):
            actuator.serve(server.port)

    assert server.url.startswith("http://127.0.0.1:")
    actuator.serve(server.port).close()


def test_the_dashboard_does_not_wait_for_a_slow_check(operator, health, clock):
    gate = threading.Semaphore(1)
    health.add("db", gate.acquire, timeout="1h", cache=0)

    def status():
        return operator.read("dashboard/data")["health"]["status"]

    assert [status(), status()] == ["UP", "UP"]
    clock.advance("1h")
    assert status() == "DOWN"
    gate.release()


def test_a_scrape_does_not_wait_out_a_check_with_a_long_timeout(operate, registry, monkeypatch):
    monkeypatch.setattr(sources, "CHECK_TIMEOUT", 1)
    health, gate = Health(), threading.Semaphore(1)
    health.add("db", gate.acquire, timeout="1h", cache=0)
    health.run()
    collector = PrometheusCollector(registry, health=health)

    scrape = Scrape(operate(registry, health=health).get("prometheus").text)

    assert scrape("seawall_health_check_status", status="up") == 1
    assert "seawall_health_check_status" in {family.name for family in collector.collect()}
    gate.release()


def test_on_a_port_of_its_own_async_checks_use_the_applications_loop(registry):
    health, loops = Health(), []

    async def ping():
        loops.append(asyncio.get_running_loop())

    def probe(server):
        return httpx.get(f"{server.url}/health", trust_env=False).json()["status"]

    async def application():
        server = stack.enter_context(Actuator(registry, health=health).serve(0))
        assert await asyncio.to_thread(probe, server) == "UP"
        assert loops == [asyncio.get_running_loop()]
        return server

    health.add("db", ping, timeout="1m", cache=0)
    with ExitStack() as stack:
        assert probe(asyncio.run(application())) == "UP"
