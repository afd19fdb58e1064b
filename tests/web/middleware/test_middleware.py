"""What both kinds of middleware do, on real servers."""

import http.client
import json
from contextlib import suppress
from functools import partial

import flask
import pytest
from fastapi import FastAPI, HTTPException
from werkzeug.exceptions import NotFound

import seawall
from seawall import Bulkhead, CircuitBreaker, ConfigError, Pipeline, RateLimiter, TimeLimiter
from seawall.core.gate import Gate
from seawall.core.guard import Guard
from seawall.testing import isolated_registry
from seawall.web.middleware import Limit, WSGIMiddleware
from tests.support.calls import eventually


@pytest.fixture
def allow(clock):
    def allow(permits, name="secret-name"):
        return RateLimiter(
            name,
            limit_for_period=permits,
            limit_refresh_period="7500ms",
            timeout_duration=0,
            clock=clock,
        )

    return allow


@pytest.fixture
def bulkhead():
    return Bulkhead("site", max_concurrent_calls=1)


def is_free(bulkhead):
    return bulkhead.metrics.available_concurrent_calls == 1


def group(*errors):
    return ExceptionGroup("secret-name", errors)


def limited(retry_after):
    return seawall.RequestNotPermitted("secret-name", retry_after=retry_after)


def caused(error, by):
    error.__cause__ = by
    return error


def assert_problem(response, status, retry_after):
    problem = json.loads(response.body)
    assert (response.status, response.headers["Retry-After"]) == (status, str(retry_after))
    assert response.headers["Content-Type"] == "application/problem+json"
    assert (problem["status"], problem["title"]) == (status, response.reason)
    assert b"secret-name" not in response.body and "X-From" not in response.headers


class TestLimits:
    def test_keyed_breakers_and_bulkheads_admit_a_key_that_they_know(self, service, bulkhead):
        breaker = CircuitBreaker("site")
        by_path = [each.keyed_by(lambda request: request.path) for each in (breaker, bulkhead)]
        service.guard(Pipeline(*by_path))

        for _ in range(3):
            assert service.get().body == b"ab"
            eventually(lambda: bulkhead.metrics.keys == 0)
        assert breaker.metrics.keys == 1

    def test_a_custom_gate_may_return_its_ticket_without_waiting(self, service):
        released = []

        class Counting(Gate):
            def admit(self, args, kwargs):
                return "ticket"

            def on_success(self, ticket, result):
                released.append(ticket)

        service.guard(Counting())

        assert service.get().body == b"ab"
        eventually(lambda: released == ["ticket"])

    def test_a_rate_limit_gives_429_until_retry_after(self, service, allow, clock):
        service.guard(allow(1))

        assert service.get().body == b"ab"
        assert_problem(service.get(), 429, 8)
        assert len(service.entered) == 1
        clock.advance(8)
        assert service.get().status == 200

    def test_by_route_and_method(self, service, allow):
        service.guard(Limit(allow(1), path="/orders/{id}", methods="get"))

        assert service.statuses("/orders/1", "/orders/2", "/orders", "/orders/1/a") == [
            *(200, 429),
            *(200, 200),
        ]
        assert service.get("/orders/1", "POST").status == 200
        assert service.get("/orders/1", "HEAD").status == 429

    def test_other_spellings_of_a_path_match_the_same_limit(self, service, allow):
        service.guard(Limit(allow(1), path="/caf\u00e9/login")).get("/caf%C3%A9/login")
        endings = ["login/", "/login", "%6Cogin", "login?a=1", "login%0A"]

        assert service.statuses(*(f"/caf%C3%A9/{each}" for each in endings)) == [429] * 5

    def test_exempt_paths_are_not_limited(self, service, allow):
        service.guard(allow(1), exempt="/health/*")

        assert service.statuses("/", "/", "/health", "/health/a", "/healthy") == [
            *(200, 429),
            *(200, 200, 429),
        ]

    def test_a_rejection_by_one_limit_costs_no_permit_of_another(self, service, allow):
        service.guard(allow(2, "all"), Limit(allow(1), path="/login"))

        assert service.statuses("/login", "/login", "/login", "/", "/") == [200, 429, 429, 200, 429]

    def test_by_key_and_without_one_by_address(self, service, allow):
        service.guard(Limit(allow(1), key=lambda request: request.header("X-Api-Key")))
        keys = ["a", "b", "a", "127.0.0.1", "client:127.0.0.1"]

        assert [service.get(headers={"x-api-key": key}).status for key in keys] == [
            *(200, 200, 429),
            *(200, 200),
        ]
        assert service.statuses("/", "/") == [200, 429]

    @pytest.mark.parametrize(
        ("trusted", "statuses"),
        [
            ((), [200, 429, 429, 429, 429]),
            ("192.0.2.0/24", [200, 429, 429, 429, 429]),
            ("127.0.0.1", [200, 200, 429, 200, 429]),
        ],
    )
    def test_forwarded_for_counts_only_from_named_proxies(self, service, allow, trusted, statuses):
        service.guard(Limit(allow(1), key="client"), trusted_proxies=trusted)
        senders = ["192.0.2.1", "192.0.2.2", "192.0.2.3, 192.0.2.1", "2001:db8::1", "2001:db8::2"]

        assert [
            service.get(headers={"X-Forwarded-For": each}).status for each in senders
        ] == statuses

    @pytest.mark.parametrize("key", [lambda request: None, lambda request: request.client])
    @pytest.mark.parametrize(("trusted", "warnings"), [(None, 1), ([], 1), ("127.0.0.1", 0)])
    def test_a_proxy_that_is_not_listed_is_logged_once(
        self, service, allow, caplog, trusted, warnings, key
    ):
        service.guard(Limit(allow(9), key=key), trusted_proxies=trusted)

        service.statuses("/", "/", headers={"X-Forwarded-For": "192.0.2.1"})

        assert caplog.text.count("not in trusted_proxies") == warnings

    @pytest.mark.parametrize("beside", [0, 1], ids=["alone", "beside another limiter"])
    def test_a_request_waits_only_if_the_timeout_was_set(self, service, allow, clock, beside):
        limiter = RateLimiter("a", limit_for_period=1, limit_refresh_period="1s", clock=clock)
        service.guard(limiter, *[allow(9)] * beside)

        assert service.statuses("/", "/") == [200, 429]
        limiter.update(timeout_duration="5s")
        assert service.get().status == 200

    def test_a_preflight_takes_no_permit(self, service, allow):
        breaker = CircuitBreaker("site")
        service.guard(allow(1), breaker, Limit(allow(1, "b"), path="/named", methods="OPTIONS"))
        asks = {"Origin": "http://app.test", "Access-Control-Request-Method": "GET"}

        assert service.statuses("/", "/", method="OPTIONS", headers=asks) == [200, 200]
        assert breaker.metrics.buffered_calls == 0
        assert service.statuses("/", "/", headers=asks) == [200, 429]
        assert service.get("/", "OPTIONS", asks).status == 200
        assert service.get("/", "OPTIONS").status == 429
        assert service.get("/", "OPTIONS", asks, b"a body").status == 429
        assert service.get("/", "OPTIONS", {**asks, "Cookie": "session=1"}).status == 429
        assert service.statuses("/named", "/named", method="OPTIONS", headers=asks) == [200, 429]

    def test_a_rejection_can_carry_cors_headers(self, service, allow):
        name = "Access-Control-Allow-Origin"
        service.guard(allow(1), problem_headers=lambda request: {name: request.header("Origin")})

        replies = [service.get(headers={"Origin": "http://app.test"}) for _ in range(2)]

        assert [each.headers[name] for each in replies] == [None, "http://app.test"]

    def test_a_name_follows_its_configuration(self, service):
        def limited(**more):
            limit = {"limitForPeriod": 1, "limitRefreshPeriod": "1h", "timeoutDuration": 0}
            return {"resilience4j": {"ratelimiter": {"instances": {"site": limit}}, **more}}

        with isolated_registry():
            service.guard(Limit("site", key="client"), trusted_proxies=[])
            seawall.configure(limited())
            assert service.statuses("/", "/") == [200, 429]

            closed = {"instances": {"site": {"initialState": "FORCED_OPEN"}}}
            seawall.configure(limited(circuitbreaker=closed))
            assert service.get().status == 503

    @pytest.mark.parametrize("named", [str, seawall.protect], ids=["name", "guard"])
    def test_a_reload_that_would_fail_every_request_is_refused(self, service, named):
        source = {"resilience4j.bulkhead.instances.site": {}}
        with isolated_registry():
            service.guard(named("site"))
            registry = seawall.configure(source)

            source["resilience4j.retry.instances.site"] = {}
            with pytest.raises(seawall.ConfigError, match="cannot guard an incoming request"):
                registry.reload()
            with pytest.raises(seawall.ConfigError, match="cannot guard an incoming request"):
                registry.add(seawall.Retry("site"))
            assert registry.find("retry", "site") is None
            assert service.get().status == 200


class TestShedding:
    def test_a_store_outage_gives_503_and_is_logged(self, service, bulkhead, caplog):
        service.guard(bulkhead).error = seawall.StoreUnavailable("secret-name is down")

        assert_problem(service.get("/raise"), 503, 1)
        assert "secret-name is down" in caplog.text

    @pytest.mark.parametrize("timers", [(), [TimeLimiter("site", timeout_duration=60)]])
    def test_a_permit_is_held_through_a_streamed_response(self, service, bulkhead, timers):
        stream = service.guard(bulkhead, *timers).send("/stream").getresponse()
        assert stream.read(1) == b"a"

        assert_problem(service.get(), 503, 1)

        service.go_on.set()
        assert stream.read() == b"b"
        eventually(lambda: is_free(bulkhead))

    @pytest.mark.parametrize("timers", [(), [TimeLimiter("site", timeout_duration=60)]])
    def test_a_client_that_leaves_frees_its_permit(self, service, bulkhead, timers):
        breaker = CircuitBreaker("site")
        connection = service.guard(breaker, bulkhead, *timers).send("/endless")
        with connection.getresponse() as response:
            response.read(1)
        connection.close()

        eventually(lambda: is_free(bulkhead))
        assert (len(service.left), breaker.metrics.failed_calls) == (1, 0)

    @pytest.mark.parametrize("timers", [(), [TimeLimiter("site", timeout_duration=60)]])
    def test_errors_and_5xx_open_a_breaker(self, service, bulkhead, clock, timers):
        breaker = CircuitBreaker(
            "secret-name", sliding_window_size=4, failure_rate_threshold=75, clock=clock
        )
        bulkhead.update(max_wait_duration=30)
        service.guard(breaker, bulkhead, *timers)

        assert service.statuses("/", "/500", "/raise") == [200, 500, 500]
        with pytest.raises(http.client.IncompleteRead):
            service.get("/break")

        eventually(lambda: breaker.state == "OPEN")
        assert_problem(service.get(), 503, 60)
        assert is_free(bulkhead)

    def test_low_priority_is_rejected_first(self, service):
        bulkhead = seawall.AdaptiveBulkhead("site", initial_limit=4, min_limit=4, max_limit=4)
        service.guard(bulkhead, priority=lambda request: request.header("X-Level"))

        low = [service.send("/stream", headers={"X-Level": "low"}).getresponse() for _ in range(4)]

        assert (low[0].status, low[-1].status) == (200, 503)
        assert service.get(headers={"X-Level": "critical"}).status == 200

    def test_rejections_and_timeouts_from_inside_are_answered_too(self, service):
        service.guard()
        for service.error, status, retry_after in [
            (seawall.CallNotPermitted("secret-name", retry_after=2.01), 503, 3),
            (seawall.QueueFull("secret-name"), 503, 1),
            (seawall.RequestNotPermitted(retry_after=float("inf")), 503, 31_536_000),
            (seawall.TimeLimitExceeded("secret-name"), 504, 1),
            (group(limited(2), group(limited(7))), 503, 7),
            (group(limited(2), seawall.BulkheadFull()), 503, 2),
            (group(limited(2), group(seawall.TimeLimitExceeded())), 504, 2),
            (caused(RuntimeError("secret-name"), by=limited(4)), 503, 4),
        ]:
            assert_problem(service.get("/raise"), status, retry_after)

        with pytest.raises(http.client.IncompleteRead):
            service.get("/break")

    def test_a_group_with_a_bug_in_it_is_the_servers_to_report(self, service):
        service.guard().error = group(limited(2), KeyError())

        assert service.get("/raise").status == 500

    def test_a_frameworks_4xx_is_no_failure(self, service, bulkhead):
        breaker = CircuitBreaker("site")
        service.guard(bulkhead, breaker)

        for service.error in (NotFound(), group(HTTPException(403)), HTTPException(503)):
            service.get("/raise")
            eventually(lambda: is_free(bulkhead))

        assert (breaker.metrics.successful_calls, breaker.metrics.failed_calls) == (2, 1)


class TestHungDependency:
    """It is behind its own time limiter, and never returns."""

    @pytest.mark.parametrize("site_limit", [None, "inline", "longer", "shorter"])
    @pytest.mark.parametrize("is_handled", [False, True], ids=["raised", "handled"])
    @pytest.mark.parametrize("kind", [Bulkhead, seawall.AdaptiveBulkhead])
    def test_keeps_no_permit_of_the_site(self, service, clock, kind, is_handled, site_limit):
        bulkhead = kind("site")
        free = bulkhead.metrics.available_concurrent_calls
        timer = TimeLimiter(
            "site",
            timeout_duration=9 if site_limit == "longer" else 0.5,
            inline=site_limit == "inline",
            clock=clock,
        )

        @TimeLimiter("ratings", clock=clock)
        def ratings():
            clock.advance(1)
            service.go_on.wait(30)

        def view():
            with suppress(*[seawall.TimeLimitExceeded] * is_handled):
                ratings()
            return "no ratings"

        if service.middleware is WSGIMiddleware:
            app = flask.Flask(__name__)
            app.testing = True
        else:
            app = FastAPI()
        app.get("/")(view)
        service.serve(service.middleware(app, bulkhead, *[timer] * bool(site_limit))).get()

        eventually(lambda: bulkhead.metrics.available_concurrent_calls == free)
        eventually(lambda: not timer.metrics.abandoned_calls)

    @pytest.mark.parametrize(
        "inner",
        [TimeLimiter, seawall.ThreadPoolBulkhead, partial(seawall.Hedge, delay="1m")],
        ids=["time limiter", "pool", "hedge"],
    )
    def test_keeps_no_permit_of_a_shared_bulkhead(self, service, tmp_path, inner):
        store = service.enter_context(seawall.connect(str(tmp_path / "store.db")))
        bulkhead = Bulkhead("site", max_concurrent_calls=1, store=store, store_timeout="30s")
        guard = Pipeline(
            TimeLimiter("ratings", timeout_duration="20ms"),
            *[inner("ratings")] * (inner is not TimeLimiter),
        )
        if service.middleware is WSGIMiddleware:
            app = flask.Flask(__name__)
            app.testing, app.wsgi_app = True, WSGIMiddleware(app.wsgi_app, bulkhead)
        else:
            app = FastAPI()
            app.add_middleware(service.middleware, bulkhead)
        app.get("/")(lambda: guard.call(service.go_on.wait, 30))

        assert service.serve(app).get().status == 504
        eventually(lambda: is_free(bulkhead))


class TestTimeLimit:
    def test_gives_504_and_keeps_the_permit_until_the_work_ends(self, service, bulkhead, clock):
        timer = TimeLimiter("secret-name", cancel_running_future=False, clock=clock)
        breaker = CircuitBreaker("site")
        connection = service.guard(breaker, timer, bulkhead).send("/slow")
        eventually(lambda: service.entered)

        clock.advance(1)

        response = connection.getresponse()
        response.body = response.read()
        assert_problem(response, 504, 1)
        assert (timer.metrics.timed_out_calls, timer.metrics.abandoned_calls) == (1, 1)
        assert (is_free(bulkhead), breaker.metrics.failed_calls) == (False, 1)
        service.go_on.set()
        eventually(lambda: is_free(bulkhead) and not timer.metrics.abandoned_calls)
        assert (service.entered, service.left) == ([1], [0])

    def test_ends_when_the_response_starts(self, service, clock):
        timer = TimeLimiter("site", clock=clock)
        stream = service.guard(timer).send("/stream").getresponse()

        clock.advance(60)
        service.go_on.set()

        assert stream.read() == b"ab"
        assert eventually(lambda: service.left) == [None]
        assert (timer.metrics.successful_calls, timer.metrics.timed_out_calls) == (1, 0)

    def test_the_shortest_of_several_counts(self, service, clock):
        service.guard(
            TimeLimiter("all", timeout_duration=9, clock=clock),
            Limit(TimeLimiter("search", timeout_duration=2, clock=clock), path="/search"),
        )

        assert service.statuses("/", "/search") == [200, 200]
        assert service.entered == [9, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda app: WSGIMiddleware(app, seawall.Retry("a")), "a Retry cannot guard"),
        (lambda app: WSGIMiddleware(app, seawall.Hedge("a")), "a Hedge cannot guard"),
        (lambda app: WSGIMiddleware(app, seawall.ThreadPoolBulkhead("a")), "cannot guard"),
        (lambda app: WSGIMiddleware(app, Pipeline(fallback=app)), "a Fallback cannot guard"),
        # It is no gate, so the middleware could only ignore it.
        (lambda app: WSGIMiddleware(app, type("Own", (Guard,), {})()), "Own cannot guard"),
        (lambda app: WSGIMiddleware(app, Limit(Bulkhead("a"), key="client")), "needs a rate lim"),
        (lambda app: WSGIMiddleware(app, Limit("a", key="client")), "needs trusted_proxies"),
        (lambda app: WSGIMiddleware(app, problem_headers={}), "problem_headers is"),
        (lambda app: WSGIMiddleware(app, [Bulkhead("a")]), "not a list"),
        (lambda app: WSGIMiddleware(Bulkhead("a")), "must be the application"),
        (lambda app: WSGIMiddleware(app, trusted_proxies="*"), "trusted_proxies takes"),
        (lambda app: WSGIMiddleware(app, forwarded_header="a b"), "name of a header"),
        (lambda app: WSGIMiddleware(app, priority="low"), "priority is 'low'"),
        (lambda app: Limit("a", key="X-Api-Key"), "must be 'client' or a function"),
        (lambda app: Limit("a", methods="GET, POST"), "methods is"),
        (lambda app: Limit("a", path="orders"), "must be like"),
        (lambda app: Limit("a", path="/orders/<int:id>"), "must be like"),
        (lambda app: Limit("a", path="/files/{rest:path}"), "must be like"),
        (lambda app: Limit("a", path="/*/items"), "must be like"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ConfigError, match=message):
        build(print)
