"""A real gRPC server on loopback that fails each call in one chosen way, and its clients.

A fault is "refused", a name in `LOST_REPLIES`, or the name of a status code, such as "NOT_FOUND".
"""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc

LOST_REPLIES = ["connection cut", "server stopped", "timeout before the reply"]

_METHOD = "/shop.Payments/Charge"
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class FaultyGrpcServer:
    """`received` counts calls. `trailers` and `details` are sent with a status."""

    def __init__(self, fault, trailers=(), details="no"):
        self.fault, self._trailers, self._details = fault, trailers, details
        self.received = 0
        self.timeout = 0.5 if fault.startswith("timeout") else 30
        self._resources, self._done, self._links = ExitStack(), threading.Event(), []

    def __enter__(self):
        front = self._resources.enter_context(socket.socket())
        front.bind(("127.0.0.1", 0))
        self.target = f"ipv4:127.0.0.1:{front.getsockname()[1]}"
        if self.fault != "refused":
            method = {"Charge": grpc.unary_unary_rpc_method_handler(self._charge)}
            handler = grpc.method_handlers_generic_handler("shop.Payments", method)
            self._server = grpc.server(ThreadPoolExecutor(2), [handler])
            port = self._server.add_insecure_port("127.0.0.1:0")
            self._server.start()
            self._resources.callback(self._server.stop, None)
            self._resources.callback(self._cut)
            self._links.append(front)
            front.listen()
            threading.Thread(target=self.check_function, args=(front, port), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._resources.close()

    def _charge(self, request, context):
        self.received += 1
        if self.fault not in LOST_REPLIES:
            context.set_trailing_metadata(self._trailers)
            context.abort(grpc.StatusCode[self.fault], self._details)
        if self.fault == "connection cut":
            self._cut(self._links[1:])
        if self.fault == "server stopped":
            self._server.stop(0)
        self._done.wait(30)
        return b""

    def check_function(self, front, port):
        with suppress(OSError):
            while True:
                pair = front.accept()[0], socket.create_connection(("127.0.0.1", port))
                self._links.extend(pair)
                for ends in (pair, pair[::-1]):
                    self._resources.callback(ends[0].close)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        self._cut([sink])

    def _cut(self, links=None):
        for link in links or self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)


def with_grpc(server):
    with grpc.insecure_channel(server.target, _OPTIONS) as channel:
        return channel.unary_unary(_METHOD)(b"", timeout=server.timeout)


async def _with_grpc_aio(server):
    async with grpc.aio.insecure_channel(server.target, _OPTIONS) as channel:
        return await channel.unary_unary(_METHOD)(b"", timeout=server.timeout)


GRPC_CLIENTS = {"grpc": with_grpc, "grpc.aio": lambda server: asyncio.run(_with_grpc_aio(server))}
