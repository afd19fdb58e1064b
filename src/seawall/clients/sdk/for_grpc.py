"""The adapter for gRPC's blocking channels.

It implements gRPC's public `Channel` interface around the user's channel. An interceptor would not
work: `grpc.intercept_channel` gives every error to the caller as the result of a finished call.
"""

from functools import partial
from typing import Any, Self

import grpc

from seawall.clients.sdk.grpc_calls import GrpcCall, Method, check_no_tokens
from seawall.clients.sdk.items import Items
from seawall.clients.sdk.open_results import Hold, OpenResult
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import Usage
from seawall.clients.sdk.streams import SdkStream

_OPTIONS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")


def install(channel: Any, protection: Protection, library: Any) -> Any:
    check_no_tokens(protection)
    return _Channel(channel, protection)


class _Channel(grpc.Channel):  # type: ignore[misc]
    """A channel whose calls go through policies."""

    def __init__(self, channel: Any, protection: Protection) -> None:
        self._channel, self._seawall = channel, protection

    def unary_unary(self, method: str, *args: Any, **kwargs: Any) -> Any:
        inner = self._channel.unary_unary(method, *args, **kwargs)
        return _UnaryUnary(inner, self._seawall, method)

    def unary_stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        inner = self._channel.unary_stream(method, *args, **kwargs)
        return _UnaryStream(inner, self._seawall, method)

    def stream_unary(self, method: str, *args: Any, **kwargs: Any) -> Any:
        inner = self._channel.stream_unary(method, *args, **kwargs)
        return _StreamUnary(inner, self._seawall, method)

    def stream_stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        inner = self._channel.stream_stream(method, *args, **kwargs)
        return _StreamStream(inner, self._seawall, method)

    def subscribe(self, callback: Any, try_to_connect: bool = False) -> None:
        self._channel.subscribe(callback, try_to_connect=try_to_connect)

    def unsubscribe(self, callback: Any) -> None:
        self._channel.unsubscribe(callback)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _UnaryCall(GrpcCall):
    @property
    def ends_at_deadline(self) -> bool:  # type: ignore[override]
        """gRPC's deadline covers the whole call, but not the code of a user's interceptor."""
        return type(getattr(self.inner, "__self__", self.inner)).__module__ == "grpc._channel"


class _CallWithStatus(_UnaryCall):
    #: Each reply that has come, with gRPC's object for its call.
    replies: list[tuple[Any, Any]]

    def send(self, seconds: float | None, usage: Usage) -> Any:
        self.replies.append(pair := super().send(seconds, usage))
        return pair[0]


class _FutureCall(GrpcCall):
    def send(self, seconds: float | None, usage: Usage) -> Any:
        future = super().send(seconds, usage)
        return OpenResult(future, future.cancel)


class _StreamCall(GrpcCall):
    def send(self, seconds: float | None, usage: Usage) -> Any:
        replies = super().send(seconds, usage)
        return Items(self, replies, usage, replies.cancel)


def _message(method: Method, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return the message among a call's arguments, and leave all the others in `options`."""
    first = "request_iterator" if method.streams_requests else "request"
    options.update(zip((first, *_OPTIONS), args, strict=False))
    if first not in options:
        raise TypeError(f"{method.name} needs the argument {first!r}")
    return options.pop(first)


class _UnaryReply(Method):
    def __call__(self, *args: Any, **options: Any) -> Any:
        message = args[0] if len(args) == 1 else _message(self, args, options)
        return _UnaryCall(self, message, options).run()

    def with_call(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        """Return the reply and gRPC's call. The call is `None` if a fallback has answered."""
        call = _CallWithStatus(self, _message(self, args, options), options)
        call.inner, call.replies = self.inner.with_call, []
        reply = call.run()
        return next((each for each in reversed(call.replies) if each[0] is reply), (reply, None))

    def future(self, *args: Any, **options: Any) -> Any:
        """Start one attempt, which holds its permits until it is done."""
        call = _FutureCall(self, _message(self, args, options), options)
        call.inner = self.inner.future
        if not isinstance(result := call.run(), OpenResult):
            return result
        future = (hold := Hold(result)).start()
        future.add_done_callback(partial(_end, hold))
        return future


def _end(hold: Hold, future: Any) -> None:
    hold.end(None if future.cancelled() else future.exception())


class _StreamedReply(Method):
    def __call__(self, *args: Any, **options: Any) -> Any:
        result = _StreamCall(self, _message(self, args, options), options).run()
        return _Replies(result) if isinstance(result, Items) else result


class _Replies(SdkStream):
    """A stream of replies, which the caller stops with `cancel`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._cancel if name == "cancel" else super().__getattr__(name)

    def __next__(self) -> Any:
        # After `cancel`, gRPC's own stream raises the error that the caller expects.
        return next(self._call.stream) if self._call.is_stream_closed else super().__next__()

    def _cancel(self) -> Any:
        self._mark_closed()
        try:
            return self._call.stream.cancel()
        finally:
            self.close()


class _UnaryUnary(_UnaryReply, grpc.UnaryUnaryMultiCallable):  # type: ignore[misc]
    pass


class _UnaryStream(_StreamedReply, grpc.UnaryStreamMultiCallable):  # type: ignore[misc]
    pass


class _StreamUnary(_UnaryReply, grpc.StreamUnaryMultiCallable):  # type: ignore[misc]
    streams_requests = True


class _StreamStream(_StreamedReply, grpc.StreamStreamMultiCallable):  # type: ignore[misc]
    streams_requests = True
