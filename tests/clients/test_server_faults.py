"""Every client gives the same verdict on the same fault of a server."""

import socket
import threading
from contextlib import suppress

import h2.config
import h2.connection
import h2.events
import httpx
import httpx2
import pytest

from seawall import CircuitBreaker, Pipeline, Retry
from seawall.clients import protect
from tests.clients.drivers import TLS
from tests.support.faulty_server import FaultyServer


@pytest.fixture
def breaker():
    return CircuitBreaker("api")


@pytest.fixture
def policies(breaker, clock):
    return Pipeline(Retry("api", clock=clock), breaker)


@pytest.mark.parametrize(("method", "attempts"), [("GET", 3), ("POST", 1)])
@pytest.mark.parametrize(
    "fault", ["garbled reply", "closed in the status line", "reset before the reply"]
)
def test_a_broken_reply_is_the_servers_failure(http, policies, breaker, fault, method, attempts):
    with FaultyServer(fault) as server, pytest.raises(http.broken_error):
        http.protect(policies).request(method, server.url)

    assert server.received == breaker.metrics.failed_calls == attempts


@pytest.mark.parametrize("fault", ["proxy refuses CONNECT", "proxy is down"])
def test_a_post_that_a_proxy_never_passed_on_is_retried(http, policies, breaker, fault):
    with FaultyServer(fault) as server, pytest.raises(http.broken_error):
        http.proxy = server.proxy
        http.protect(policies).request("POST", server.url, body=b"pay")

    assert breaker.metrics.failed_calls == 3


def test_a_post_whose_tls_handshake_is_cut_is_retried(http, policies, breaker):
    with FaultyServer("TLS cut in the handshake") as server, pytest.raises(http.broken_error):
        http.protect(policies).request("POST", server.url, body=b"pay")

    assert breaker.metrics.failed_calls == 3


def short_body(connection, stream):
    connection.send_headers(stream, [(":status", "200"), ("content-length", "10")])
    connection.send_data(stream, b"12345", end_stream=True)


def reset_stream(connection, stream):
    connection.send_headers(stream, [(":status", "200")])
    connection.reset_stream(stream, error_code=2)


def serve_http2(listener, answer):
    def serve(peer):
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        with peer, suppress(OSError, h2.exceptions.ProtocolError):
            while data := peer.recv(65536):
                for event in connection.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        answer(connection, event.stream_id)
                peer.sendall(connection.data_to_send())

    with suppress(OSError):
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("answer", [short_body, reset_stream])
def test_a_broken_http2_reply_is_the_servers_failure(policies, breaker, library, answer):
    client = library.Client(http1=False, http2=True, trust_env=False, verify=TLS)
    with socket.create_server(("127.0.0.1", 0)) as listener, protect(client, policies):
        threading.Thread(target=serve_http2, args=(listener, answer), daemon=True).start()

        with pytest.raises(library.ProtocolError):
            client.get(f"http://127.0.0.1:{listener.getsockname()[1]}")
        listener.shutdown(socket.SHUT_RDWR)

    assert breaker.metrics.failed_calls == 3
