"""What is particular to one client library."""

import asyncio

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3

import seawall
from seawall import Bulkhead, CircuitBreaker, Pipeline, Retry, TimeLimiter
from seawall.clients import BadStatus, protect
from tests.clients.drivers import TLS, Aiohttp, Requests
from tests.clients.scripted import DROP, HANG, Reply, ScriptedServer
from tests.support.calls import eventually


@pytest.fixture
def retry(clock):
    return Retry("api", clock=clock)


@pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])
class TestHttpx:
    def test_the_response_is_as_the_client_gives_it(self, library, server, retry):
        hooked = []
        server.script(503, Reply(503, {"Set-Cookie": "a=1"}))
        client = library.Client(verify=TLS, trust_env=False, timeout=50)
        client.event_hooks["response"].append(hooked.append)

        with protect(client, Pipeline(retry, TimeLimiter("api", timeout_duration=20))):
            response = client.get(server.url)

        assert hooked == [response]
        assert (response.text, client.cookies["a"]) == ("body", "1")
        assert response.elapsed.total_seconds() > 0
        assert response.request.extensions["timeout"]["read"] == 50
        with pytest.raises(library.HTTPStatusError):
            response.raise_for_status()

    def test_requests_through_a_proxy_are_guarded(self, library, server, retry):
        server.script(502, 200)

        with ScriptedServer(listening=False) as target:
            client = protect(
                library.Client(verify=TLS, proxy=server.url), hosts={target.host: retry}
            )
            with client, client.stream("GET", target.url) as response:
                assert response.read() == b"body"

        assert [seen.path for seen in server.seen] == [f"{target.url}/"] * 2

    def test_a_fallback_gives_the_response(self, library, server):
        def stand_in(error, request):
            return library.Response(200, json=[error.status_code, request.url.path])

        server.script(500)
        guard = Pipeline(fallback={BadStatus: stand_in})
        with protect(library.Client(verify=TLS, trust_env=False), guard) as client:
            assert client.get(f"{server.url}/a").raise_for_status().json() == [500, "/a"]


def test_a_fallback_that_gives_no_response_is_named(http, server):
    server.script(500)

    with pytest.raises(TypeError, match="returned a dict, but must return a response"):
        http.protect(Pipeline(fallback=lambda error, request: {})).get(server.url)


class TestRequests:
    @pytest.fixture
    def http(self):
        yield (driver := Requests())
        driver.close()

    def test_an_adapter_mounted_later_is_guarded_and_can_be_changed(self, http, server, retry):
        adapter = requests.adapters.HTTPAdapter()
        http.protect(retry).client.mount(server.url, adapter)
        http.client.get_adapter(server.url).config = {"a": 1}
        server.script(503, 200)

        assert http.get(server.url).status == 200
        assert http.client.get_adapter(server.url).config == adapter.config == {"a": 1}

    def test_the_second_request_of_digest_authentication_is_guarded(self, http, server, retry):
        server.script(Reply(401, {"WWW-Authenticate": 'Digest realm="r", nonce="n"'}), 503, 200)
        auth = requests.auth.HTTPDigestAuth("me", "secret")

        assert http.protect(retry).get(server.url, auth=auth).status == 200

    @pytest.mark.parametrize("timeout", [(50, 50), (None, None), urllib3.Timeout(read=50)])
    def test_every_form_of_timeout_is_bounded(self, http, server, timeout):
        server.script(HANG)
        http.protect(TimeLimiter("api", timeout_duration=0.05, inline=True))

        with pytest.raises(seawall.TimeLimitExceeded):
            http.get(server.url, timeout=timeout)

    def test_a_header_that_cannot_be_encoded_is_not_recorded(self, http, server, retry, clock):
        breaker = CircuitBreaker("api")

        with pytest.raises(UnicodeEncodeError):
            http.protect(Pipeline(retry, breaker)).get(server.url, headers={"Name": "名"})

        assert (breaker.metrics.buffered_calls, clock.sleeps) == (0, [])

    def test_a_post_is_retried_only_if_it_did_not_reach_the_proxy(self, http, server, retry, clock):
        server.script(DROP)
        http.protect(retry)
        with ScriptedServer(listening=False) as down:
            for proxy, waits in [(server, 0), (down, 2)]:
                with pytest.raises(requests.ConnectionError):
                    http.request("POST", down.url, proxies={"http": proxy.url})

                assert len(clock.sleeps) == waits

    def test_a_fallback_gives_the_response(self, http, server):
        def stand_in(error, request):
            response = requests.Response()
            response.status_code = 204
            return response

        server.script(500)

        assert http.protect(Pipeline(fallback=stand_in)).get(server.url).status == 204


class TestAiohttp:
    @pytest.fixture
    def http(self):
        yield (driver := Aiohttp())
        driver.close()

    def test_a_request_with_its_own_middlewares_is_guarded(self, http, server, retry):
        async def sign(request, handler):
            request.headers["Signature"] = "s"
            return await handler(request)

        server.script(503, 200)

        assert http.protect(retry).get(server.url, middlewares=(sign,)).status == 200
        assert [seen.headers["Signature"] for seen in server.seen] == ["s", "s"]

    def test_the_total_timeout_is_recorded_and_ends_the_attempts(self, http, server, retry, clock):
        breaker = CircuitBreaker("api")
        server.script(HANG)

        with pytest.raises(TimeoutError):
            http.protect(Pipeline(retry, breaker)).get(
                server.url, timeout=aiohttp.ClientTimeout(total=0.1)
            )

        assert (breaker.metrics.failed_calls, clock.sleeps) == (1, [])

    def test_without_a_retry_it_still_makes_its_own_second_try(self, http, server):
        server.script(DROP, 200)

        assert http.protect(CircuitBreaker("api")).get(server.url).status == 200

    def test_raise_for_status_sees_only_the_last_response(self, http, server, retry):
        server.script(500, 502, 503)

        with pytest.raises(aiohttp.ClientResponseError) as caught:
            http.protect(retry).get(server.url, raise_for_status=True)

        assert caught.value.status == 503


@pytest.mark.parametrize("http", ["httpx-async", "httpx2-async", "aiohttp"], indirect=True)
def test_cancelling_returns_the_permit_and_the_connection(http, server, retry):
    breaker, bulkhead = CircuitBreaker("api"), Bulkhead("api", max_concurrent_calls=1)
    server.script(HANG, 200)
    http.protect(Pipeline(retry, breaker, bulkhead), connections=1)

    async def cancel_one():
        task = asyncio.create_task(http.send("GET", server.url))
        await asyncio.to_thread(eventually, lambda: server.seen)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert http.run(cancel_one())
    assert breaker.metrics.buffered_calls == 0
    assert http.get(server.url).status == 200
