"""One small application, as ASGI and as WSGI, behind the middleware on a loopback server.

/slow     answers when `go_on` is set        /stream   sends "a", then "b" when `go_on` is set
/raise    raises `error`                     /break    sends "a", then raises `error`
/endless  streams until the client leaves    /500      answers with that status
"""

import asyncio
import http.client
import socket
import threading
import time
from contextlib import ExitStack

import uvicorn
from werkzeug.serving import ThreadedWSGIServer

import seawall
from seawall.web.middleware import ASGIMiddleware, WSGIMiddleware
from tests.support.calls import eventually


class Site(ExitStack):
    def __init__(self):
        super().__init__()
        self.go_on = threading.Event()
        self.error = RuntimeError("a bug")
        # What `seawall.remaining()` gave as each request entered, and as each one left.
        self.entered, self.left = [], []

    def guard(self, *limits, **options):
        return self.serve(self.middleware(self.app, *limits, **options))

    def send(self, path="/", method="GET", headers=(), body=None):
        """Send a request, and give its connection without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        self.callback(connection.close)
        connection.request(method, path, body, dict(headers))
        return connection

    def get(self, *args, **kwargs):
        response = self.send(*args, **kwargs).getresponse()
        response.body = response.read()
        return response

    def statuses(self, *paths, **kwargs):
        return [self.get(path, **kwargs).status for path in paths]

    def __exit__(self, *details):
        self.go_on.set()
        return super().__exit__(*details)


class _QuickServer(uvicorn.Server):
    """Stops at once, where uvicorn takes two ticks of 0.1 s."""

    async def main_loop(self):
        while not self.should_exit:
            await asyncio.sleep(0.002)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)


class AsgiSite(Site):
    middleware = ASGIMiddleware

    def serve(self, app, lifespan="off"):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        settings = uvicorn.Config(
            app, log_config=None, lifespan=lifespan, proxy_headers=False, ws="none", loop="asyncio"
        )
        server = _QuickServer(settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        self.callback(thread.join, 30)
        self.callback(setattr, server, "should_exit", True)
        eventually(lambda: server.started)
        return self

    async def app(self, scope, receive, send):
        async def chunk(body, more=True):
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def pause():
            while not self.go_on.is_set():
                await asyncio.sleep(0.002)

        path = scope["path"]
        self.entered.append(seawall.remaining())
        try:
            if path == "/raise":
                raise self.error
            if path == "/slow":
                await pause()
            await send({"type": "http.response.start", "status": 500 if path == "/500" else 200})
            await chunk(b"a")
            if path == "/break":
                raise self.error
            if path == "/stream":
                await pause()
            while path == "/endless" and (await receive())["type"] != "http.disconnect":
                pass
            await chunk(b"b", more=False)
        finally:
            self.left.append(seawall.remaining())


class WsgiSite(Site):
    middleware = WSGIMiddleware

    def serve(self, app):
        server = ThreadedWSGIServer("127.0.0.1", 0, app)
        self.port = server.port
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        self.callback(server.shutdown)
        return self

    def app(self, environ, start_response):
        path = environ["PATH_INFO"]
        self.entered.append(seawall.remaining())
        try:
            start_response("500 Oops" if path == "/500" else "200 OK", [("X-From", "app")])
            if path == "/raise":
                raise self.error
            if path == "/slow":
                self.go_on.wait(30)
            yield b"a"
            if path == "/break":
                raise self.error
            if path == "/stream":
                self.go_on.wait(30)
            while path == "/endless":
                time.sleep(0.002)
                yield b"."
            yield b"b"
        finally:
            self.left.append(seawall.remaining())
