"""A real HTTP server on loopback that gives scripted replies and records what reaches it."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Larger than any client's read buffer, so that a response holds its connection until it is read.
LARGE = b"x" * 2_000_000


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b"body"
    # Sent only when this is set.
    after: threading.Event | None = None
    # Send half of the body, then "stall" or "drop".
    midway: str | None = None


HANG, DROP = "hang", "drop"


@dataclass
class Seen:
    method: str
    path: str
    headers: object
    body: bytes
    # Set when the connection has ended.
    closed: threading.Event


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.closed = threading.Event()
        self.server.sockets.append(self.connection)
        with suppress(OSError):
            super().handle()
        self.closed.set()

    def answer(self):
        seen = Seen(self.command, self.path, self.headers, self.read_body(), self.closed)
        reply = self.server.reply_to(seen)
        if reply in (HANG, DROP):
            return self.break_off(stall=reply == HANG)
        if reply.after is not None:
            reply.after.wait(30)
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body[: len(reply.body) // 2] if reply.midway else reply.body)
        if reply.midway:
            self.break_off(stall=reply.midway == "stall")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def break_off(self, stall):
        self.close_connection = True
        if stall:
            self.rfile.read()

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body


class ScriptedServer(ThreadingHTTPServer):
    """With `listening=False` it holds its port but refuses connections until `listen()`."""

    def __init__(self, listening=True):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.seen, self.sockets = [], []
        self._replies = [Reply()]
        self._lock = threading.Lock()
        self._thread = None
        if listening:
            self.listen()

    def server_bind(self):
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def listen(self):
        if self._thread is None:
            self.server_activate()
            self._thread = threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True)
            self._thread.start()

    def script(self, *replies):
        """Give these replies in turn, and repeat the last. A number stands for a status."""
        self._replies = [Reply(each) if isinstance(each, int) else each for each in replies]

    def reply_to(self, seen):
        with self._lock:
            self.seen.append(seen)
            return self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]

    def __exit__(self, *details):
        if self._thread is not None:
            self.shutdown()
        for each in self.sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.server_close()
