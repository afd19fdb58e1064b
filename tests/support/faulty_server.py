"""A real server on loopback that fails each request in one chosen way.

    with FaultyServer("reset in the body") as server:
        post(server)
        assert server.received == 1

A fault is a name in `NEVER_SENT`, `LOST_REPLIES` or `REDIRECTS`, or an HTTP status.
"""

import functools
import json
import socket
import ssl
import struct
import tempfile
import threading
from contextlib import ExitStack, suppress

import trustme

NEVER_SENT = [
    "refused",
    "connect timeout",
    "TLS cut in the handshake",
    "untrusted certificate",
    "proxy refuses CONNECT",
    "proxy is down",
]
LOST_REPLIES = [
    "closed before the reply",
    "reset before the reply",
    "closed in the status line",
    "closed in the body",
    "reset in the body",
    "closed in a chunk",
    "garbled reply",
    "timeout before the reply",
    "timeout in the body",
    "TLS cut before the reply",
    "TLS cut in the body",
    "TLS garbled",
]
# The request is carried out and answered with a 303. Then the request that follows fails.
REDIRECTS = ["redirect, then refused", "redirect, then 404"]

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
_HALF_A_BODY = _HEAD + b'Content-Length: 100\r\n\r\n{"charged"'
_LAST_WORDS = {
    "closed in the status line": b"HTTP/1.",
    "closed in a chunk": _HEAD + b'Transfer-Encoding: chunked\r\n\r\n40\r\n{"charged"',
    "garbled reply": b"\x00garbage\r\n\r\n",
}


@functools.cache
def _authority():
    authority, file = trustme.CA(), tempfile.NamedTemporaryFile(suffix=".pem")  # noqa: SIM115
    authority.cert_pem.write_to_path(file.name)
    return authority, file


@functools.cache
def _tls(trusted):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (_authority()[0] if trusted else trustme.CA()).issue_cert("127.0.0.1").configure_cert(context)
    return context


class FaultyServer:
    """`received` counts whole requests. With a status, `headers` and `body` are sent with it.

    A client uses `url`, trusts `ca_file`, goes through `proxy` if there is one, and waits no longer
    than `connect_timeout` and `read_timeout`, which are short only where the fault needs that.
    """

    def __init__(self, fault, headers=None, body=None):
        self.fault, self._headers, self._body = fault, headers or {}, body or {}
        name = str(fault)
        self.received = 0
        self.ca_file = _authority()[1].name
        self.connect_timeout = 0.05 if name == "connect timeout" else 30
        self.read_timeout = 0.3 if name.startswith("timeout") else 30
        self._resources = ExitStack()
        self._listener = self._bind()
        self.port = self._listener.getsockname()[1]
        self._nobody = f"127.0.0.1:{self._bind().getsockname()[1]}"
        self._is_tls = name.startswith(("TLS", "untrusted"))
        self.url = f"{'https' if self._is_tls else 'http'}://127.0.0.1:{self.port}"
        self.proxy = None
        if name.startswith("proxy"):
            self.url, self.proxy = f"https://{self._nobody}", self.url

    def __enter__(self):
        if self.fault == "connect timeout":
            # Linux drops a SYN while the listener's queue is full.
            self._listener.listen(0)
            self._resources.enter_context(socket.create_connection(("127.0.0.1", self.port)))
        elif self.fault not in ("refused", "proxy is down"):
            self._listener.listen()
            threading.Thread(target=self.check_function, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._resources.close()

    def _bind(self):
        bound = self._resources.enter_context(socket.socket())
        bound.bind(("127.0.0.1", 0))
        return bound

    def check_function(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, plain):
        with suppress(OSError), plain, ExitStack() as stack:
            plain.settimeout(30)
            if self.fault == "TLS cut in the handshake":
                plain.recv(65536)
                return
            connection = plain
            if self._is_tls:
                context = _tls(trusted=self.fault != "untrusted certificate")
                connection = stack.enter_context(context.wrap_socket(plain.dup(), server_side=True))
            if path := _read_request(connection):
                self._fail(connection, plain, path)

    def _fail(self, connection, plain, path):
        fault = self.fault
        if fault == "proxy refuses CONNECT":
            return connection.sendall(_response(403))
        if path == "/receipt":
            return connection.sendall(_response(404))
        self.received += 1
        if isinstance(fault, int):
            return connection.sendall(_response(fault, self._headers, self._body))
        if fault in REDIRECTS:
            host = self._nobody if fault.endswith("refused") else f"127.0.0.1:{self.port}"
            return connection.sendall(_response(303, {"Location": f"http://{host}/receipt"}))
        connection.sendall(_HALF_A_BODY if "in the body" in fault else _LAST_WORDS.get(fault, b""))
        if fault == "TLS garbled":
            plain.sendall(b"\x17\x03\x03\x00\x20" + bytes(32))
        if fault.startswith("reset"):
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if fault.startswith("timeout"):
            connection.recv(1)


def _read_request(connection):
    """Read one whole request and return its path, or `None` if the client has left."""
    with connection.makefile("rb") as stream:
        words, length = stream.readline().split(), 0
        while (line := stream.readline().lower()).strip():
            if line.startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        stream.read(length)
    return words[1].decode() if words else None


def _response(status, headers=None, body=None):
    content = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
    fields = {"Content-Type": "application/json", "Connection": "close", **(headers or {})}
    lines = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(content)}"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode() + content
