"""`ConfigServer` against an HTTP server that speaks Spring Cloud Config's format."""

import base64
import json
import socket
import ssl
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from seawall import ConfigError, ConfigServer, Registry, events
from tests.support.calls import eventually, record, types_of
from tests.support.configs import config, listed, refusal

PAY = "resilience4j.retry.instances.pay"
LOCAL = config(retry=listed(pay={"maxAttempts": 1}))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        with suppress(OSError):
            self.server.answer(self)

    def reply(self, body, status=200, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


def environment(*sources):
    named = [
        {"name": f"https://bot:hunter2@git.example/repo/{number}.yml", "source": source}
        for number, source in enumerate(sources)
    ]
    body = {"name": "shop", "profiles": [], "version": "", "propertySources": named or None}
    return lambda handler: handler.reply(json.dumps(body).encode())


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.answer = [], environment({f"{PAY}.maxAttempts": 5})
        server.url = f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def dead_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def attempts(registry):
    return registry.retry("pay").settings.max_attempts


def test_the_first_property_source_wins_and_lists_are_replaced(server):
    server.answer = environment(
        {f"{PAY}.max-attempts": 7, f"{PAY}.retryExceptions[0]": "KeyError", "app.wait": "2s"},
        {
            f"{PAY}.maxAttempts": 2,
            f"{PAY}.waitDuration": "${app.wait}",
            f"{PAY}.retryExceptions[0]": "OSError",
            f"{PAY}.retryExceptions[1]": "ValueError",
        },
    )

    settings = Registry(LOCAL, ConfigServer(server.url, "shop")).retry("pay").settings

    assert (settings.max_attempts, settings.wait_duration) == (7, 2)
    assert settings.retry_exceptions == (KeyError,)
    assert server.requests[0][0] == "/shop/default"


def test_the_second_shape_of_reply_gives_values_and_lines(server):
    server.answer = environment(
        {
            f"{PAY}.maxAttempts": {"value": 6, "origin": "[shop.yml] - 4:22"},
            f"{PAY}2.maxAttempts": {"value": 0, "origin": "[shop.yml] - 12:22"},
        }
    )

    registry = Registry(ConfigServer(server.url, "shop"))

    assert attempts(registry) == 6
    message = refusal(registry.retry, "pay2")
    assert "0.yml):12" in message and "hunter2" not in message


def test_profiles_and_labels_go_in_the_path_and_a_missing_label_gives_way(server):
    found = server.answer
    server.answer = lambda it: it.reply(b"", 404) if "gone" in it.path else found(it)
    source = ConfigServer(f"{server.url}/config/", "my shop", label="gone, release/1")

    assert attempts(Registry(source, profiles=["prod", "eu"])) == 5
    assert server.requests[-1][0] == "/config/my%20shop/prod,eu/release(_)1"


def test_credentials_are_sent_and_explicit_ones_win(server):
    url = server.url.replace("//", "//ann:p%40ss@")

    Registry(ConfigServer(url, "shop"))
    Registry(ConfigServer(url, "shop", auth=("bob", "word"), token="t0k", headers={"X-Team": "a"}))

    first, second = (headers for _, headers in server.requests)
    sent = [base64.b64decode(each["Authorization"][6:]) for each in (first, second)]
    assert sent == [b"ann:p@ss", b"bob:word"]
    assert (second["X-Config-Token"], second["X-Team"]) == ("t0k", "a")


def test_urls_are_tried_in_order(server, dead_url):
    assert attempts(Registry(ConfigServer([dead_url, server.url], "shop"))) == 5
    assert attempts(Registry(ConfigServer(f"{dead_url}, {server.url}", "shop"))) == 5
    assert "refused" in refusal(Registry, ConfigServer(dead_url, "shop"))


def test_a_certificate_is_verified():
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)

    with serving(context) as server:
        assert "CERTIFICATE" in refusal(Registry, ConfigServer(server.url))
        assert attempts(Registry(ConfigServer(server.url, ssl_context=trusting))) == 5


def trickle(start):
    def answer(handler):
        handler.wfile.write(start)
        for _ in range(3000):
            handler.wfile.write(b" ")
            threading.Event().wait(0.01)

    return answer


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda it: it.reply(b"wrong password hunter2", 401), "answered 401"),
        (lambda it: it.reply(b"", 302), "Redirects"),
        (lambda it: it.reply(b"<html>hunter2"), "not valid JSON"),
        (lambda it: it.reply(b"[]"), "not a Spring environment"),
        (lambda it: it.reply(b'{"propertySources": [1]}'), "not a Spring environment"),
        (lambda it: it.reply(b"[" * 100_000), "nested"),
        (lambda it: it.reply(b" " * 5_000_001), "5 MB"),
        (lambda it: it.reply(b"{}", length=50), "IncompleteRead"),
        (lambda it: it.wfile.write(b"hunter2\r\n"), "BadStatusLine"),
        (trickle(b"HTTP/1.0 200 OK\r\nX-Slow:"), "within 200ms"),
        (trickle(b"HTTP/1.0 200 OK\r\n\r\n"), "within 200ms"),
        (environment(), "no resilience settings"),
        (environment({f"invalid.{PAY}.maxAttempts": "<n/a>"}), "could not decrypt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_is_an_error_that_shows_no_credential(server, caplog, answer, cause):
    server.answer = answer
    url, timeout = server.url.replace("//", "//ann:hunter2@"), 0.2 if "within" in cause else 30
    source = ConfigServer(url, "shop", token="hunter2", timeout=timeout)

    with pytest.raises(ConfigError, match=cause) as caught:
        Registry(source)

    shown = "".join(traceback.format_exception(caught.value)) + repr(source) + caplog.text
    assert "hunter2" not in shown
    assert len(server.requests) <= 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "file:///hunter2"},
        {"url": "http://ann:hunter2/x@127.0.0.1"},
        {"url": "http://127.0.0.1?token=hunter2"},
        {"token": "hunter2\r\nX: y"},
        {"auth": "hunter2"},
    ],
)
def test_bad_arguments_are_refused_without_being_quoted(arguments):
    assert "hunter2" not in refusal(ConfigServer, **{"url": "http://127.0.0.1", **arguments})


def test_a_server_imports_nothing_even_through_a_placeholder(server, tmp_path, monkeypatch):
    (tmp_path / "remote_errors.py").write_text("class Busy(Exception): ...")
    monkeypatch.syspath_prepend(tmp_path)
    server.answer = environment(
        {f"{PAY}.retryExceptions": "remote_errors.Busy", "app.errors": "remote_errors.Busy"}
    )
    local = config(retry=listed(other={"retryExceptions": "${app.errors}"}))

    registry = Registry(local, ConfigServer(server.url))

    assert "cannot import" in refusal(registry.retry, "pay")
    assert "not a known name" in refusal(registry.retry, "other")
    assert "remote_errors" not in sys.modules


def test_a_server_or_the_file_beside_it_may_have_no_settings(server, write):
    path = write("spring.profiles.active: prod")
    assert attempts(Registry(path, ConfigServer(server.url))) == 5
    assert server.requests[0][0] == "/application/prod"

    server.answer = environment()

    assert attempts(Registry(LOCAL, ConfigServer(server.url))) == 1


def test_an_optional_server_may_be_absent_until_it_has_answered(server, caplog):
    up, down = server.answer, lambda it: it.reply(b"", 503)
    server.answer = down
    registry = Registry(LOCAL, ConfigServer(server.url, optional=True))
    assert (attempts(registry), registry.reload()) == (1, [])
    assert "answered 503" in caplog.text

    server.answer = up
    registry.reload()
    for server.answer in (down, environment()):
        refusal(registry.reload)

    assert attempts(registry) == 5


def test_polling_follows_the_server_and_reports_an_outage_once(server):
    with Registry(ConfigServer(server.url), watch="5ms") as registry:
        heard = record(registry, events.ConfigReloaded, events.ConfigReloadFailed)

        server.answer = lambda it: it.reply(b"", 503)
        polls = len(server.requests)
        eventually(lambda: len(server.requests) > polls + 3)
        assert attempts(registry) == 5
        server.answer = environment({f"{PAY}.maxAttempts": 8})
        eventually(lambda: attempts(registry) == 8)

    assert types_of(heard) == ["RELOAD_FAILED", "RELOADED"]


def test_a_url_or_label_with_no_sources_is_passed_over(server, dead_url):
    with serving() as empty:
        empty.answer = environment()
        assert attempts(Registry(LOCAL, ConfigServer([empty.url, server.url], "shop"))) == 5
        assert attempts(Registry(LOCAL, ConfigServer([empty.url, empty.url], "shop"))) == 1
        # The one that is down may be the one with the settings.
        assert "failed" in refusal(Registry, LOCAL, ConfigServer([empty.url, dead_url], "shop"))

    full = server.answer
    server.answer = lambda handler: (full if "main" in handler.path else environment())(handler)
    assert attempts(Registry(LOCAL, ConfigServer(server.url, "shop", label="new,main"))) == 5


def test_a_server_may_choose_the_profiles_but_imports_no_file(server, write):
    secret = write(f"{PAY}.maxAttempts: 9", "secret.yml")
    server.answer = environment(
        {"spring.profiles.active": "prod", "spring.config.import": secret, f"{PAY}.tags.a": "b"}
    )
    write(f"{PAY}.maxAttempts: 7", "application-prod.yml")

    assert attempts(Registry(write(f"{PAY}.maxAttempts: 2"), ConfigServer(server.url, "shop"))) == 7
    assert [path for path, _ in server.requests] == ["/shop/default", "/shop/prod"]


def test_a_server_may_let_local_sources_win(server):
    server.answer = environment({"spring.cloud.config.overrideNone": True, f"{PAY}.maxAttempts": 5})

    assert attempts(Registry(LOCAL, ConfigServer(server.url, "shop"))) == 1


def test_a_poll_does_not_apply_a_reply_that_has_lost_a_file(server):
    common = {f"{PAY}.maxAttempts": 2}
    server.answer = environment({f"{PAY}.maxAttempts": 7}, common)
    with Registry(ConfigServer(server.url, "shop"), watch="5ms") as registry:
        heard = record(registry, events.ConfigReloadFailed)

        server.answer = environment(common)
        eventually(lambda: heard)

        assert attempts(registry) == 7
        registry.reload()
        assert attempts(registry) == 2
