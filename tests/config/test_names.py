"""Java's exception names, against errors that real clients raise for a real server."""

import asyncio
import socket
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import httpx2
import pytest
import requests

import seawall
from seawall import Registry
from seawall.core.matchers import matches
from tests.support.calls import Script
from tests.support.configs import config, listed, refusal

SPRING = "org.springframework.web.client"
REACTIVE = "org.springframework.web.reactive.function.client"
TRANSPORT = {"refused", "dropped", "silent"}
STATUSES = {"404", "429", "503"}
MATCHES = {
    "java.lang.RuntimeException": TRANSPORT | STATUSES,
    "java.io.IOException": TRANSPORT,
    "java.net.SocketTimeoutException": {"silent"},
    "java.net.UnknownHostException": set(),
    f"{SPRING}.ResourceAccessException": TRANSPORT,
    f"{SPRING}.HttpServerErrorException": {"503"},
    f"{SPRING}.HttpClientErrorException": {"404", "429"},
    f"{SPRING}.HttpClientErrorException$TooManyRequests": {"429"},
    f"{REACTIVE}.WebClientResponseException": STATUSES,
    f"{REACTIVE}.WebClientResponseException.ServiceUnavailable": {"503"},
    "feign.FeignException": TRANSPORT | STATUSES,
    "feign.RetryableException": TRANSPORT,
}


def with_urllib(url, timeout):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout)


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=timeout).raise_for_status()


def with_httpx(url, timeout):
    httpx.get(url, timeout=timeout, trust_env=False, verify=False).raise_for_status()


def with_httpx2(url, timeout):
    httpx2.get(url, timeout=timeout, trust_env=False, verify=False).raise_for_status()


def with_aiohttp(url, timeout):
    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=timeout)) as it:
            await it.get(url, raise_for_status=True)

    asyncio.run(get())


@pytest.fixture(scope="module")
def urls():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/dropped":
                self.send_error(int(self.path[1:]))

        def log_message(self, *details):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.socket() as refusing,
    ):
        refusing.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        ports = {"refused": refusing.getsockname()[1], "silent": silent.getsockname()[1]}
        yield {
            case: f"http://127.0.0.1:{ports.get(case, server.server_port)}/{case}"
            for case in TRANSPORT | STATUSES
        }
        server.shutdown()


def retry_with(names=None, **settings):
    return Registry(config(retry=listed(a={"waitDuration": 0, **settings})), names=names).retry("a")


def is_matched(name, error):
    return matches(error, retry_with(retryExceptions=name).settings.retry_exceptions)


def attempts(retry, error):
    script = Script(error)
    with pytest.raises(type(error)):
        retry.call(script)
    return script.calls


@pytest.mark.parametrize("get", [with_urllib, with_requests, with_httpx, with_httpx2, with_aiohttp])
def test_java_names_match_what_each_client_raises(get, urls):
    errors = {}
    for case, url in urls.items():
        with pytest.raises(Exception) as caught:
            get(url, 0.1 if case == "silent" else 30)
        errors[case] = caught.value

    def matched(name):
        return {case for case, error in errors.items() if is_matched(name, error)}

    assert {name: matched(name) for name in MATCHES} == MATCHES
    assert matched("java.net.ConnectException") - {"dropped"} == {"refused"}


@pytest.mark.parametrize(
    ("name", "error", "expected"),
    [
        ("java.io.IOException", FileNotFoundError(), True),
        ("java.io.IOException", seawall.TimeLimitExceeded(), False),
        ("java.io.IOException", requests.exceptions.MissingSchema(), False),
        ("java.io.IOException", httpx.UnsupportedProtocol(""), False),
        ("java.util.concurrent.TimeoutException", seawall.TimeLimitExceeded(), True),
        ("java.net.UnknownHostException", socket.gaierror(), True),
        (f"{SPRING}.ResourceAccessException", FileNotFoundError(), False),
        (
            f"{SPRING}.HttpServerErrorException",
            type("Own", (Exception,), {"status_code": 502})(),
            True,
        ),
        ("httpx.TransportError", httpx.ReadTimeout(""), True),
        ("ConnectionError", requests.ConnectionError(), False),
        ("seawall.BulkheadFull", seawall.BulkheadFull(), True),
    ],
)
def test_edge_cases(name, error, expected):
    assert is_matched(name, error) is expected


def test_the_java_name_of_a_refusal_counts_as_naming_its_class():
    name = "io.github.resilience4j.circuitbreaker.CallNotPermittedException"

    assert attempts(retry_with(retryExceptions=name), seawall.CallNotPermitted()) == 3


def test_names_gives_classes_tuples_tests_and_functions():
    names = {
        "com.acme.Outer$Busy": (KeyError, IndexError),
        "com.acme.Flagged": lambda error: error.args == ("again",),
        "java.io.IOException": ZeroDivisionError,
        "com.acme.IsEmpty": lambda result: result == [],
    }
    listing = "com.acme.Outer.Busy, com.acme.Flagged, java.io.IOException"
    retry = retry_with(names, retryExceptions=listing, resultPredicate="com.acme.IsEmpty")
    errors = IndexError(), ValueError("again"), ZeroDivisionError(), OSError()

    assert [attempts(retry, error) for error in errors] == [3, 3, 3, 1]
    assert retry.call(Script([], [1])) == [1]


@pytest.mark.parametrize("key", ["retryExceptions", "retryExceptionPredicate"])
def test_a_name_mapped_to_none_matches_nothing_rather_than_everything(key):
    retry = retry_with({"com.acme.JavaOnly": None}, **{key: "com.acme.JavaOnly"})

    assert attempts(retry, OSError()) == 1


def test_a_name_mapped_to_the_wrong_thing_is_an_error():
    names = {"com.acme.X": KeyError, "com.acme.Y": "KeyError"}

    assert "plain function" in refusal(retry_with, names, resultPredicate="com.acme.X")
    assert "exception class" in refusal(retry_with, names, retryExceptions="com.acme.Y")


def test_a_file_may_name_a_class_whose_module_is_not_imported_yet(tmp_path, monkeypatch):
    (tmp_path / "shop_errors.py").write_text("class Busy(Exception): ...")
    monkeypatch.syspath_prepend(tmp_path)

    [cls] = retry_with(retryExceptions="shop_errors.Busy").settings.retry_exceptions

    assert cls is sys.modules.pop("shop_errors").Busy


def test_a_module_that_fails_to_import_breaks_only_the_instance_that_names_it(write, monkeypatch):
    write("raise RuntimeError('password is hunter2')", "unready.py")
    monkeypatch.syspath_prepend(".")
    instances = listed(pay={"retryExceptions": "unready.Error"}, fine={})

    registry = Registry(config(retry=instances))

    assert registry.retry("fine")
    message = refusal(registry.retry, "pay")
    assert "importing 'unready.Error' raised RuntimeError" in message
    assert "hunter2" not in message
