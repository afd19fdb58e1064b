"""The rules, with every client, against a real server."""

import asyncio
import io
import pickle
import random
import threading
import time
from contextlib import suppress
from email.utils import formatdate

import pytest

import seawall
from seawall import CircuitBreaker, Pipeline, RateLimiter, Retry, TimeLimiter, events
from seawall.clients import BadStatus
from seawall.core.effects import EffectWatch
from seawall.core.guard import Guard, chain
from seawall.core.shapes import Shape, invoke
from tests.clients.scripted import DROP, HANG, LARGE, Reply, ScriptedServer
from tests.support.calls import eventually, record

KEY = {"Idempotency-Key": "order-17"}


@pytest.fixture
def retry(clock):
    return Retry("api", clock=clock)


def wait_until_closed(http, seen):
    """An event loop closes its sockets only while it runs."""
    eventually(lambda: (http.is_async and http.run(asyncio.sleep(0))) or seen.closed.is_set())


class TestFailures:
    def test_transient_statuses_are_retried(self, http, server, clock):
        server.script(408, 425, 429, 500, 502, 503, 504, 599, Reply(200, body=b"at last"))

        answer = http.protect(Retry("api", max_attempts=9, clock=clock)).get(server.url)

        assert answer[:2] == (200, b"at last")
        assert len(server.seen) == 9

    def test_other_4xx_are_answers(self, http, server, retry):
        breaker = CircuitBreaker("api")
        server.script(400, 401, 404, 409)
        http.protect(Pipeline(retry, breaker))

        assert [http.get(server.url).status for _ in range(4)] == [400, 401, 404, 409]
        assert (breaker.metrics.successful_calls, breaker.metrics.failed_calls) == (4, 0)

    @pytest.mark.parametrize("stream", [False, True])
    def test_the_caller_gets_the_last_response(self, http, server, retry, stream):
        server.script(500, 502, Reply(503, {"X-Try": "3"}, LARGE))

        answer = http.protect(retry).get(server.url, stream=stream)

        assert (answer.status, answer.response.headers["X-Try"]) == (503, "3")
        assert answer.body == LARGE

    def test_the_caller_gets_the_clients_own_error_after_all_attempts(self, http, server, retry):
        server.script(DROP)

        with pytest.raises(http.broken_error):
            http.protect(retry).get(server.url)

        assert len(server.seen) == 3

    def test_bad_statuses_open_a_breaker(self, http, server):
        server.script(500)
        http.protect(CircuitBreaker("api", sliding_window_size=2))

        assert [http.get(server.url).status for _ in range(2)] == [500, 500]
        with pytest.raises(seawall.CallNotPermitted):
            http.get(server.url)
        assert len(server.seen) == 2

    def test_a_body_that_breaks_off_is_retried_unless_streamed(self, http, server, retry):
        server.script(Reply(midway="drop"), Reply(midway="drop"), Reply(body=b"whole"))
        http.protect(retry)

        with pytest.raises(http.broken_error):
            http.get(server.url, stream=True)

        assert len(server.seen) == 1
        if not http.always_streams:
            assert http.get(server.url).body == b"whole"

    def test_a_malformed_request_is_neither_retried_nor_recorded(self, http, server, retry, clock):
        breaker = CircuitBreaker("api")

        with pytest.raises(http.header_error):
            http.protect(Pipeline(retry, breaker)).get(server.url, headers={"X-A": "1\r\nX-B: 2"})

        assert (breaker.metrics.buffered_calls, clock.sleeps, server.seen) == (0, [], [])

    def test_policies_see_an_error_without_secrets(self, http, server, retry, caplog):
        seen = record(retry, events.RetryScheduled)
        server.script(Reply(503, {"Retry-After": "2"}))

        http.protect(retry).get(f"http://me:hunter2@{server.host}/hunter2?token=hunter2")

        error = pickle.loads(pickle.dumps(seen[0].error))
        assert (type(error), error.status_code, error.retry_after) == (BadStatus, 503, 2)
        assert str(error) == f"a GET request to {server.host} was answered with 503"
        assert "gave up" in caplog.text and "hunter2" not in caplog.text


class TestSendingTwice:
    def test_a_post_that_times_out_is_not_sent_twice(self, http, server, retry, clock):
        server.script(HANG, 200)

        with pytest.raises(http.timeout_error):
            http.protect(retry).request("POST", server.url, body=b"pay", timeout=0.05)

        assert clock.sleeps == []
        assert retry.metrics.failed_calls_without_retry == 1
        assert [seen.body for seen in eventually(lambda: server.seen)] == [b"pay"]

    def test_nor_one_that_a_time_limiter_ends(self, http, server, clock):
        retry, limiter = Retry("api", wait_duration=0), TimeLimiter("api", clock=clock)
        scheduled = record(retry, events.RetryScheduled)
        server.script(HANG, 200)
        threading.Thread(
            target=lambda: eventually(lambda: server.seen) and clock.advance(1)
        ).start()

        with pytest.raises(seawall.TimeLimitExceeded):
            http.protect(Pipeline(retry, limiter)).request("POST", server.url, body=b"pay")

        assert (len(server.seen), scheduled) == (1, [])

    def test_nor_one_whose_connection_breaks(self, http, server, retry):
        server.script(DROP, 200)

        with pytest.raises(http.broken_error):
            http.protect(retry).request("POST", server.url, body=b"pay")

        assert len(server.seen) == 1

    def test_nor_one_whose_result_a_predicate_dislikes(self, http, server, clock):
        http.protect(Retry("api", result_predicate=lambda response: True, clock=clock))

        assert http.request("POST", server.url).status == 200
        assert len(server.seen) == 1

    def test_nor_one_whose_redirect_cannot_connect(self, http, server, retry, clock):
        with ScriptedServer(listening=False) as down:
            server.script(Reply(303, {"Location": down.url}))

            with pytest.raises(http.connect_error):
                http.protect(retry).request("POST", server.url, body=b"pay")

        assert (len(server.seen), len(clock.sleeps)) == (1, 2)

    def test_nor_by_a_policy_that_does_not_ask(self, http, server):
        class Twice(Guard):
            chain_refs = {}  # noqa: RUF012

            def build_link(self, shape, rest):
                inner = chain(rest, shape) or invoke

                async def twice(*call):
                    return [await inner(*call), await inner(*call)]

                return twice if shape is Shape.COROUTINE else lambda *c: [inner(*c), inner(*c)]

        with pytest.raises(seawall.PermanentError, match="may not be sent again"):
            http.protect(Twice()).request("POST", server.url)

        assert len(server.seen) == 1

    def test_the_method_and_the_key_decide(self, http, server, retry):
        server.script(503)
        http.protect(retry)

        def times_sent(method, headers=None):
            server.seen.clear()
            assert http.request(method, server.url, body=b"1", headers=headers).status == 503
            assert {seen.body for seen in server.seen} == {b"1"}
            return len(server.seen)

        assert [times_sent(each) for each in ("PUT", "DELETE", "POST", "PATCH")] == [3, 3, 1, 1]
        assert times_sent("POST", {"Idempotency-Key": ""}) == 1
        assert times_sent("POST", {"idempotency-key": "order-17"}) == 3
        assert {seen.headers["Idempotency-Key"] for seen in server.seen} == {"order-17"}

    @pytest.mark.parametrize("method", ["PUT", "DELETE"])
    @pytest.mark.parametrize("slow", [HANG, 504])
    def test_a_write_that_may_still_land_needs_a_key_or_a_precondition(
        self, http, server, retry, method, slow
    ):
        http.protect(retry)

        def is_repeated(headers):
            scheduled = record(retry, events.RetryScheduled)
            server.script(slow)
            with suppress(http.timeout_error):
                timeout = 0.01 if slow == HANG else 30
                http.request(method, server.url, headers=headers, timeout=timeout)
            return bool(scheduled)

        assert not any(map(is_repeated, [{}, {"If-Match": "*"}, {"If-None-Match": '"v1"'}]))
        assert all(map(is_repeated, [KEY, {"If-Match": '"v1"'}, {"If-None-Match": "*"}]))

    def test_nor_is_a_put_repeated_that_a_time_limiter_ends(self, http, server, clock):
        retry, limiter = Retry("api", wait_duration=0), TimeLimiter("api", clock=clock)
        server.script(HANG, 200)
        threading.Thread(
            target=lambda: eventually(lambda: server.seen) and clock.advance(1)
        ).start()

        with pytest.raises(seawall.TimeLimitExceeded):
            http.protect(Pipeline(retry, limiter)).request("PUT", server.url, body=b"v1")

        assert len(server.seen) == 1

    def test_a_put_whose_connection_breaks_is_repeated(self, http, server, retry):
        server.script(DROP, 502, 200)

        assert http.protect(retry).request("PUT", server.url, body=b"v1").status == 200

    @pytest.mark.parametrize(("replies", "in_doubt"), [([400], False), ([DROP, 400], True)])
    def test_a_refusal_does_not_take_back_an_earlier_attempt(
        self, http, server, retry, replies, in_doubt
    ):
        server.script(*replies)

        with EffectWatch() as watch:
            assert http.protect(retry).request("POST", server.url, headers=KEY).status == 400

        assert watch.succeeded == in_doubt

    def test_a_post_that_never_left_is_retried_with_its_whole_stream(self, http, retry, clock):
        with ScriptedServer(listening=False) as server:
            retry.subscribe(lambda event: server.listen(), events.RetryScheduled)

            http.protect(retry).request("POST", server.url, body=http.chunks(b"a", b"b"))

            assert ([seen.body for seen in server.seen], len(clock.sleeps)) == ([b"ab"], 1)

    def test_a_post_that_a_limiter_refused_is_retried(self, http, server, retry, clock):
        limiter = RateLimiter(
            "api", limit_for_period=1, limit_refresh_period=2, timeout_duration=0, clock=clock
        )
        limiter.acquire()

        assert http.protect(Pipeline(retry, limiter)).request("POST", server.url).status == 200
        assert (len(server.seen), clock.sleeps) == (1, [2])

    def test_a_consumed_stream_is_never_resent(self, http, server, retry):
        server.script(503)
        body = http.chunks(b"a", b"b")

        assert http.protect(retry).request("PUT", server.url, body=body, headers=KEY).status == 503
        assert [seen.body for seen in server.seen] == [b"ab"]

    def test_a_form_is_resent_whole_or_not_at_all(self, http, server, retry):
        server.script(503)
        http.protect(retry).request("POST", server.url, files={"a": b"in memory"}, headers=KEY)
        assert [b"in memory" in seen.body for seen in server.seen] == [True] * 3

        server.seen.clear()
        http.request("POST", server.url, files={"a": io.BytesIO(b"from a file")}, headers=KEY)
        assert {b"from a file" in seen.body for seen in server.seen} == {True}


class TestRetryAfter:
    def test_seconds_and_dates(self, http, server, clock):
        skewed = {"Date": "Sun, 06 Nov 1994 08:49:30 GMT"}
        server.script(
            Reply(429, {"Retry-After": "7"}),
            Reply(503, {"Retry-After": "Sun, 06 Nov 1994 08:49:39 GMT", **skewed}),
            Reply(503, {"Retry-After": "Sun Nov  6 08:49:41 1994", **skewed}),
            Reply(503, {"Retry-After": "60"}),
            Reply(503, {"Retry-After": formatdate(time.time() + 50, usegmt=True), "Date": "3"}),
            200,
        )

        assert http.protect(Retry("api", max_attempts=9, clock=clock)).get(server.url).status == 200
        assert clock.sleeps[:4] == [7, 9, 11, 60]
        assert 20 < clock.sleeps[4] <= 50

    def test_milliseconds(self, http, server, retry, clock):
        server.script(Reply(429, {"retry-after-ms": "2500", "Retry-After": "3"}), 200)

        assert http.protect(retry).get(server.url).status == 200
        assert clock.sleeps == [2.5]

    def test_a_garbled_one_leaves_the_usual_wait(self, http, server, clock):
        garbled = ["soon", "", "-5", "nan", "inf", "1e9", "0x10", "²", "Sun, 99 Nov 1994 08:49:37"]
        garbled += ["0", "Sun, 06 Nov 1994 08:49:37 GMT", "1 Jan 99999999999999999999 0:0 GMT"]
        server.script(*(Reply(503, {"Retry-After": each}) for each in garbled), 200)

        assert http.protect(Retry("api", max_attempts=99, clock=clock)).get(server.url)[0] == 200
        assert clock.sleeps == [0.5] * len(garbled)

    def test_a_huge_one_ends_the_attempts(self, http, server, retry, clock):
        http.protect(retry)
        for huge in ("61", "9" * 30, "9" * 5000, "Fri, 31 Dec 9999 23:59:59 GMT"):
            server.script(Reply(429, {"Retry-After": huge}), 200)

            assert http.get(server.url).status == 429
        assert clock.sleeps == []

    def test_one_past_the_deadline_ends_the_attempts(self, http, server, retry, clock):
        server.script(Reply(429, {"Retry-After": "40"}), 200)
        limiter = TimeLimiter("all", timeout_duration=30, clock=clock)

        assert http.protect(Pipeline(limiter, retry)).get(server.url).status == 429

    def test_pauses_the_requests_own_key_up_to_the_cap(self, http, server, clock):
        limiter = RateLimiter("api", limit_refresh_period=1, clock=clock)
        by_tenant = limiter.keyed_by(lambda request: request.headers["Tenant"])
        http.protect(by_tenant, pause_limiters_up_to="30s")
        for tenant, status, asked in [("a", 429, "20"), ("b", 503, "9" * 400), ("c", 500, "20")]:
            server.script(Reply(status, {"Retry-After": asked}))
            http.request("POST", server.url, headers={"Tenant": tenant})

        assert [limiter.for_key(key).metrics.seconds_to_wait for key in "abc"] == [20, 30, 0]
        with pytest.raises(seawall.RequestNotPermitted):
            http.get(server.url, headers={"Tenant": "a"})

    def test_pauses_nothing_unless_asked(self, http, server, clock):
        limiter = RateLimiter("api", limit_refresh_period=1, clock=clock)
        server.script(Reply(429, {"Retry-After": "20"}))

        http.protect(limiter).get(server.url)

        assert limiter.metrics.seconds_to_wait == 0


class TestClosing:
    def test_a_discarded_response_frees_its_connection_for_the_retry(self, http, server, retry):
        server.script(Reply(503, body=LARGE), Reply(503, body=LARGE), 200)

        assert http.protect(retry, connections=1).get(server.url, stream=True).status == 200

    def test_a_response_is_returned_when_the_next_attempt_is_refused(self, http, server, retry):
        server.script(Reply(503, body=LARGE))
        http.protect(Pipeline(retry, CircuitBreaker("api", sliding_window_size=1)))

        assert http.get(server.url, stream=True)[:2] == (503, LARGE)
        assert len(server.seen) == 1

    def test_a_result_that_a_predicate_dislikes_is_closed(self, http, server, clock):
        judged = []

        def is_first(response):
            judged.append(response)
            return len(judged) == 1

        server.script(Reply(202, body=LARGE), 200)
        http.protect(Retry("api", result_predicate=is_first, clock=clock))

        assert http.get(server.url, stream=True).status == 200
        wait_until_closed(http, server.seen[0])


class TestHedging:
    def test_the_loser_is_closed(self, http, server):
        kept, go_on = [], threading.Event()
        hedge = seawall.Hedge("api", delay="30ms", discard_result=kept.append)
        server.script(Reply(body=LARGE, after=go_on), Reply(body=b"second"))

        assert http.protect(hedge).get(server.url, stream=True).body == b"second"

        go_on.set()
        wait_until_closed(http, server.seen[0])

    def test_only_reads_are_hedged(self, http, server):
        hedge = seawall.Hedge("api", delay="1ms")
        http.protect(hedge)
        for method, headers in [("POST", None), ("POST", KEY), ("PUT", None)]:
            server.script(Reply(after=(go_on := threading.Event())))
            threading.Timer(0.03, go_on.set).start()

            assert http.request(method, server.url, headers=headers).status == 200
        assert (len(server.seen), hedge.metrics.started_hedges) == (3, 0)

    def test_when_all_fail_the_response_can_be_read(self, http, server):
        first, second = threading.Event(), threading.Event()
        hedge = seawall.Hedge("api", delay="30ms", max_hedges=2)
        hedge.subscribe(lambda event: first.set(), events.HedgeStarted)
        threading.Timer(0.1, second.set).start()
        server.script(Reply(503, body=LARGE, after=first), Reply(503, body=LARGE, after=second))

        assert http.protect(hedge).get(server.url, stream=True)[:2] == (503, LARGE)


class TestDeadline:
    def test_bounds_the_socket_of_a_call_that_nothing_interrupts(self, http, server):
        limiter = TimeLimiter("api", timeout_duration=0.2, cancel_running_future=False)
        server.script(HANG)

        def is_over():
            return not limiter.metrics.abandoned_calls and all(
                seen.closed.is_set() for seen in server.seen
            )

        with pytest.raises(seawall.TimeLimitExceeded):
            http.protect(limiter).get(server.url, timeout=None)

        eventually(lambda: (http.is_async and http.run(asyncio.sleep(0))) or is_over())

    def test_of_the_caller_bounds_the_socket_and_stops_retries(self, http, server):
        limiter = TimeLimiter("caller", timeout_duration=0.1, inline=True)
        retry = Retry("api", wait_duration=0)
        scheduled = record(retry, events.RetryScheduled)
        server.script(HANG)

        with pytest.raises(seawall.TimeLimitExceeded):
            http.protect(retry).get(server.url, timeout=None, within=limiter)

        assert (limiter.metrics.timed_out_calls, scheduled) == (1, [])

    def test_bounds_the_reads_of_a_streamed_body(self, http, server, clock):
        server.script(Reply(midway="stall"))
        http.protect(TimeLimiter("api", timeout_duration=0.2, clock=clock))

        with pytest.raises(http.broken_error):
            http.get(server.url, timeout=None, stream=True)

    def test_leaves_a_shorter_timeout_alone(self, http, server):
        server.script(HANG)

        with pytest.raises(http.timeout_error):
            http.protect(TimeLimiter("api", timeout_duration=60)).get(server.url, timeout=0.03)

    def test_is_fresh_for_each_attempt(self, http, server, clock):
        limiter = TimeLimiter("api", timeout_duration=0.1)
        retry = Retry("api", wait_duration=0, max_attempts=50)
        server.script(HANG, 200)

        assert http.protect(Pipeline(retry, limiter)).get(server.url).status == 200
        assert limiter.metrics.timed_out_calls >= 1


def test_random_outcomes_resend_no_write_and_keep_no_connection(http, server, clock):
    """The client has one connection, so a single leak would stop every later request."""
    chance, writes = random.Random(8), []
    bad = [DROP, Reply(503, body=LARGE), Reply(429, {"Retry-After": "1"}), Reply(midway="drop")]
    server.script(*chance.choices([*bad, 200, 404], k=200))
    inner = Retry("inner", max_attempts=2, clock=clock)
    http.protect(Pipeline(Retry("outer", max_attempts=2, clock=clock), inner), connections=1)

    for number in range(30):
        method = chance.choice(["GET", "PUT", "POST", "PATCH"])
        writes += [f"/{number}"] * (method in ("POST", "PATCH"))
        with suppress(http.broken_error):
            http.request(method, f"{server.url}/{number}", stream=chance.random() < 0.5)

    assert [seen.path for seen in server.seen if seen.method in ("POST", "PATCH")] == writes
    assert len(server.seen) > 40


@pytest.mark.parametrize("http", ["requests", "aiohttp"], indirect=True)
def test_retry_after_pauses_everyone_who_shares_the_limiter(http, server, site):
    ours, theirs = (
        RateLimiter(
            "api",
            limit_refresh_period=1,
            timeout_duration=0,
            store=site.connect(),
            store_timeout=30,
        )
        for _ in range(2)
    )
    server.script(Reply(429, {"Retry-After": "600"}))

    assert http.protect(ours, pause_limiters_up_to=120).get(server.url).status == 429

    with pytest.raises(seawall.RequestNotPermitted) as refusal:
        theirs.acquire()
    assert 60 < refusal.value.retry_after <= 120


def test_a_response_that_a_retry_finds_wanting_gives_up_its_connection(http, server, clock):
    def is_pending(response):
        return "X-Pending" in response.headers

    server.script(Reply(202, {"X-Pending": "yes"}, LARGE), 200)
    http.protect(Retry("api", result_predicate=is_pending, clock=clock), connections=1)

    answer = http.get(server.url, stream=True, within=TimeLimiter("test", timeout_duration=10))

    assert answer.status == 200


def test_a_malformed_response_counts_against_the_server(http, server):
    server.script(Reply(200, {"Content-Length": "4, 5"}))
    breaker = CircuitBreaker("api")

    with pytest.raises(http.broken_error):
        http.protect(breaker).get(server.url)
    assert breaker.metrics.failed_calls == 1
