"""A gRPC service of bytes on loopback, and one blocking interface to grpc and grpc.aio clients."""

import asyncio
import inspect

import grpc

KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def service(**behaviours):
    """The handler of `test.Service`. Each method is named after its kind."""
    methods = {
        kind: getattr(grpc, f"{kind}_rpc_method_handler")(behaviour)
        for kind, behaviour in behaviours.items()
    }
    return grpc.method_handlers_generic_handler("test.Service", methods)


class GrpcClient:
    """`wrap(channel)` returns the channel to use."""

    def __init__(self, port, is_async=False, wrap=lambda channel: channel):
        self.is_async, self._runner = is_async, asyncio.Runner()

        async def connect():
            library = grpc.aio if is_async else grpc
            return library.insecure_channel(f"ipv4:127.0.0.1:{port}", OPTIONS)

        self.channel = wrap(self.run(connect()))

    def run(self, result):
        """Return `result`, awaited if it needs to be."""

        async def awaited():
            return await result

        return self._runner.run(awaited()) if inspect.isawaitable(result) else result

    def start(self, kind, request=b"", **options):
        """Return what the stub's method returns."""
        return getattr(self.channel, kind)(f"/test.Service/{kind}")(request, **options)

    def next(self, stream):
        """Return the next reply, or `None` at the end."""
        if not self.is_async:
            return next(stream, None)
        reply = self.run(stream.read())
        return None if reply is grpc.aio.EOF else reply

    def call(self, kind, request=b"", **options):
        """Return all replies to a call, joined."""
        request = iter([request]) if kind.startswith("stream") else request
        call = self.start(kind, request, **options)
        if kind.endswith("unary"):
            return self.run(call)
        return b"".join(iter(lambda: self.next(call), None))

    def close(self):
        self.run(self.channel.close())
        self._runner.close()
