"""`rate_limit` for FastAPI and Flask, the `RateLimit` headers, and a worker in a lifespan."""

import asyncio
import threading

import fastapi
import flask
import pytest
from fastapi.testclient import TestClient

import seawall
from seawall import Bulkhead, ConfigError, RateLimiter
from seawall.web import Limit, problem_for
from seawall.web.fastapi import rate_limit as as_dependency
from seawall.web.flask import rate_limit as as_decorator


@pytest.fixture
def allow(clock):
    def allow(permits, period=60, name="secret-name", **settings):
        return RateLimiter(
            name, limit_for_period=permits, limit_refresh_period=period, clock=clock, **settings
        )

    return allow


def fastapi_site(*limiters, **options):
    app = fastapi.FastAPI()
    app.get("/limited/{n}", dependencies=[as_dependency(*limiters, **options)])(lambda n: n)
    app.get("/free")(lambda: "")
    return TestClient(app, client=("127.0.0.1", 1))


def flask_site(*limiters, **options):
    app = flask.Flask(__name__)
    app.get("/limited/<n>", endpoint="a")(as_decorator(*limiters, **options)(lambda n: n))
    app.get("/free", endpoint="b")(lambda: "")
    return app.test_client()


@pytest.fixture(params=[fastapi_site, flask_site])
def framework(request):
    return request.param


def statuses(client, *headers):
    return [client.get("/limited/1", headers=each).status_code for each in headers]


class TestRoute:
    def test_it_answers_429_by_itself_without_waiting(self, framework, allow, clock):
        client = framework(allow(1, 4))
        admitted, rejected = client.get("/limited/7"), client.get("/limited/7")

        assert "7" in admitted.text
        assert (
            admitted.headers["RateLimit"] == rejected.headers["RateLimit"] == '"1-per-4s";r=0;t=4'
        )
        assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "4")
        assert "secret-name" not in rejected.text + str(rejected.headers)
        assert client.get("/free").status_code == 200
        clock.advance(4)
        assert statuses(client, {}) == [200]

    def test_keys(self, framework, allow):
        by_user = framework(allow(1), key=lambda request: request.header("User"))
        assert statuses(by_user, *({"User": each} for each in "aba")) == [200, 200, 429]
        by_client = framework(allow(1), key="client", trusted_proxies="127.0.0.1")
        senders = ({"X-Forwarded-For": f"192.0.2.{each}"} for each in "121")
        assert statuses(by_client, *senders) == [200, 200, 429]

    def test_a_request_takes_from_all_limiters_or_none(self, framework, allow):
        daily, burst = allow(5, "1d", "daily"), allow(1, 1, "burst")

        assert statuses(framework(daily, burst), {}, {}, {}) == [200, 429, 429]
        assert daily.metrics.available_permissions == 4

    def test_a_name_may_be_configured_later(self, framework, isolated_registry):
        client = framework("api")
        settings = {"limitForPeriod": 1, "limitRefreshPeriod": "1d"}
        seawall.configure({"resilience4j.ratelimiter.instances.api": settings})

        assert statuses(client, {}, {}) == [200, 429]

    def test_mistakes_are_reported_at_once(self, framework, allow):
        for limiters in ([], [Bulkhead("b")], [lambda: "a view"]):
            with pytest.raises(ConfigError, match="takes rate limiters"):
                framework(*limiters)
        with pytest.raises(ConfigError, match="trusted_proxies"):
            framework(allow(1), key="client")

    def test_an_async_flask_view(self, allow):
        async def view():
            return "done"

        app = flask.Flask(__name__)
        app.get("/")(as_decorator(allow(1))(view))
        assert app.test_client().get("/").text == "done"


class TestHeaders:
    @pytest.mark.parametrize(
        ("algorithm", "waits"),
        [("atomic", (50, 45)), ("sliding_window", (60, 55)), ("token_bucket", (30, 25))],
    )
    def test_they_count_down(self, service, allow, clock, algorithm, waits):
        service.guard(Limit(allow(2, algorithm=algorithm), key="client"), trusted_proxies=[])
        clock.advance(10)
        first = service.get()
        clock.advance(5)
        second, third = service.get(), service.get()

        assert first.headers["RateLimit-Policy"] == '"2-per-60s";q=2;w=60'
        assert first.headers["RateLimit"] == f'"2-per-60s";r=1;t={waits[0]}'
        assert second.headers["RateLimit"] == f'"2-per-60s";r=0;t={waits[1]}'
        assert third.headers["RateLimit"] == second.headers["RateLimit"]
        assert (third.status, third.headers["Retry-After"]) == (429, str(waits[1]))

    def test_several_limits_and_a_short_period(self, service, allow):
        service.guard(allow(100, "1h"), Bulkhead("between"), allow(3, "250ms"))
        headers = service.get().headers

        assert headers["RateLimit-Policy"] == '"12-per-1s";q=12;w=1, "100-per-3600s";q=100;w=3600'
        assert headers["RateLimit"] == '"12-per-1s";r=2;t=1, "100-per-3600s";r=99;t=3600'

    def test_a_shared_limiter(self, framework, store):
        settings = {"limit_for_period": 5, "limit_refresh_period": "1d", "store_timeout": 30}
        client = framework(RateLimiter("api", store=store, algorithm="sliding_window", **settings))

        assert [client.get("/limited/1").headers["RateLimit"] for _ in range(2)] == [
            f'"5-per-86400s";r={left};t=86400' for left in (4, 3)
        ]

    def test_they_can_be_left_out(self, service, allow):
        service.guard(allow(1), rate_limit_headers=False)

        assert [service.get().headers["RateLimit"] for _ in range(2)] == [None, None]


def test_a_limiter_on_a_dependency_is_a_503(service, allow):
    outbound = allow(1, timeout_duration=0)
    outbound.acquire()
    with pytest.raises(seawall.RequestNotPermitted) as caught:
        outbound.acquire()
    service.guard(allow(5)).error = caught.value

    response = service.get("/raise")

    assert (response.status, response.headers["Retry-After"]) == (503, "60")
    assert response.headers["RateLimit"] == '"5-per-60s";r=4;t=60'
    assert problem_for(caught.value).status == 503
    assert problem_for(caught.value, inbound=True).status == 429


def test_a_worker_runs_on_the_applications_loop_and_finishes_its_job_at_shutdown(tmp_path):
    store, started, loops = seawall.connect(f"sqlite:///{tmp_path}/a.db"), threading.Event(), []
    queue = seawall.Queue("q", store)
    worker, jobs = seawall.Worker(queue), []
    app = fastapi.FastAPI(lifespan=worker.lifespan)

    @queue.task
    async def work():
        loops.append(asyncio.get_running_loop())
        started.set()
        while not worker._run.stopping:
            await asyncio.sleep(0.002)
        return "finished"

    @app.post("/")
    async def enqueue():
        loops.append(asyncio.get_running_loop())
        jobs.append(await work.enqueue_async())

    with store:
        with TestClient(app) as client:
            client.post("/")
            assert started.wait(30)
        assert not worker.running
        assert jobs[0].result(timeout=0) == "finished"
    assert loops[0] is loops[1]


class TestKeyInFastAPI:
    @staticmethod
    def tenant(x_tenant: str = fastapi.Header("")):
        if not x_tenant:
            raise fastapi.HTTPException(401)
        return x_tenant.lower()

    def test_it_can_be_a_dependency(self, allow):
        client = fastapi_site(allow(1), key=fastapi.Depends(self.tenant))
        tenants = [{"X-Tenant": each} for each in ("a", "b", "A")]

        assert statuses(client, {}, {}, *tenants) == [401, 401, 200, 200, 429]

    def test_a_dependency_without_depends_is_explained(self, allow):
        def tenant(x_tenant: str = fastapi.Header()):
            return x_tenant

        with pytest.raises(TypeError, match=r"key=Depends\(function\)"):
            statuses(fastapi_site(allow(1), key=tenant), {})

    def test_an_attribute_of_the_frameworks_request_is_explained(self, allow):
        with pytest.raises(AttributeError, match=r"no 'headers'.* has header\(name\)"):
            statuses(fastapi_site(allow(1), key=lambda request: request.headers["a"]), {})


def test_a_fastapi_error_handler_can_return_a_problem(allow):
    app, limiter = fastapi.FastAPI(), allow(1, timeout_duration=0)
    app.get("/")(lambda: limiter.acquire())
    app.add_exception_handler(seawall.Rejected, lambda _, error: problem_for(error, inbound=True))

    first, second = (TestClient(app).get("/") for _ in range(2))

    assert (first.status_code, second.status_code) == (200, 429)
    assert (second.headers["Retry-After"], second.json()["retry_after"]) == ("60", 60)
