import subprocess
import sys

import httpx
import pytest
import requests

import seawall
from seawall import CircuitBreaker, ConfigError, Pipeline, Retry
from seawall.clients import protect
from seawall.clients.router import Router
from seawall.testing import isolated_registry
from tests.clients.scripted import Reply, ScriptedServer

CONFIG = {"resilience4j": {"retry": {"instances": {"api": {"maxAttempts": 2, "waitDuration": 0}}}}}


def test_each_host_has_its_own_policies_even_after_a_redirect(http, server):
    breakers = {}
    http.protect(hosts=lambda host: breakers.setdefault(host, CircuitBreaker(host)))
    with ScriptedServer() as other:
        server.script(Reply(302, {"Location": other.url}))
        other.script(500)

        assert http.get(server.url).status == 500

    failures = {host: each.metrics.failed_calls for host, each in breakers.items()}
    assert failures == {server.host: 0, other.host: 1}


@pytest.mark.parametrize("url", ["", "/hook"])
def test_a_url_with_no_host_gets_the_clients_own_error(url):
    client = protect(httpx.Client(trust_env=False), hosts=CircuitBreaker)

    with client, pytest.raises(httpx.UnsupportedProtocol):
        client.post(url)


def test_a_host_that_is_not_listed_is_left_alone(http, server, clock):
    server.script(503, 200)

    assert http.protect(hosts={"a.test": Retry("a", clock=clock)}).get(server.url).status == 503


def test_a_name_in_a_registry(http, server):
    server.script(503)

    http.protect("api", registry=seawall.Registry(CONFIG)).get(server.url)

    assert len(server.seen) == 2


def test_a_name_may_be_configured_after_the_client_is_protected(http, server):
    server.script(503)
    with isolated_registry():
        http.protect(hosts={server.host: "api"})
        seawall.configure(CONFIG)

        http.get(server.url)

    assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("address", "entry"),
    [
        (("https", "api.a.test", None), "API.a.test"),
        (("https", "Api.A.Test.", 444), "API.a.test"),
        (("https", "api.a.test", 8443), "api.a.test:8443"),
        (("https", "x.y.a.test", None), "*.a.test"),
        (("https", "x.eu.a.test", None), "*.eu.a.test:443"),
        (("http", "x.eu.a.test", None), "*.a.test"),
        (("http", "::1", 81), "[::1]"),
        (("https", "a.test", None), None),
        (("https", "nota.test", None), None),
        (("file", "", None), None),
    ],
)
def test_the_most_specific_entry_wins(address, entry):
    entries = ["*.a.test", "API.a.test", "api.a.test:8443", "*.eu.a.test:443", "[::1]"]
    guards, default = {each: Pipeline() for each in entries}, Pipeline()

    assert Router(default, guards, None, None).route(*address)[1] is guards.get(entry, default)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs policies, hosts, tokens, budget or failover"),
        ({"hosts": {"https://me:hunter2@a.test": Pipeline()}}, "no scheme or path"),
        ({"hosts": {"a.test": [Pipeline()]}}, "not a list"),
        ({"hosts": Pipeline()}, "hosts must map"),
        ({"hosts": {"a.test": Pipeline()}, "pause_limiters_up_to": True}, "must be a duration"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message) as caught:
        protect(requests.Session(), **arguments)

    assert "hunter2" not in str(caught.value)


def test_a_client_is_protected_once(http):
    with pytest.raises(ConfigError, match="protected already"):
        protect(http.protect(Pipeline()).client, Pipeline())


def test_only_clients_are_protected():
    with pytest.raises(TypeError, match="not a module"):
        protect(requests, Pipeline())


def test_importing_loads_no_client_library():
    code = "import sys, seawall.clients; print({'httpx', 'requests', 'aiohttp'} & {*sys.modules})"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_mock_put_on_the_class_after_protect_keeps_requests_off_the_network(
    http, server, monkeypatch
):
    class Mocked(Exception): ...

    def mock(*args, **options):
        raise Mocked

    client = http.protect(seawall.Bulkhead("api")).client
    patched = next(each for each in ("get_adapter", "send", "_request") if hasattr(client, each))
    monkeypatch.setattr(type(client), patched, mock)

    with pytest.raises(Mocked):
        http.get(server.url)
    assert not server.seen
