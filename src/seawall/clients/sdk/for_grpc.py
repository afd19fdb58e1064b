"""The adapter for gRPC's blocking channels.

It implements gRPC's public `Channel` interface around the user's channel. An interceptor would not
do: `grpc.intercept_channel` hands every error to the caller as the result of a finished call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import grpc

from seawall.clients.sdk.grpc_calls import GrpcCall, check_no_tokens
from seawall.clients.sdk.open_results import Hold, OpenResult
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import Usage
from seawall.clients.sdk.streams import Items, SdkStream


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


class _Call(GrpcCall):
    """One remote call. `start(call, invoke, usage)` makes an attempt, where `invoke` takes one of
    gRPC's own callables and calls it with the attempt's arguments.
    """

    def __init__(
        self,
        method: "_Method",
        start: "Callable[[_Call, Callable[[Any], Any], Usage], Any]",
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if len(args) != 1:
            first = "request_iterator" if method.streams_requests else "request"
            kwargs.update(zip((first, *_OPTIONS), args, strict=False))
            if first not in kwargs:
                raise TypeError(f"{method.name} needs the argument {first!r}")
            args = (kwargs.pop(first),)
        self._start, self._message, self._options = start, args[0], kwargs
        #: Each reply that has come, with gRPC's object for its call.
        self.replies: list[tuple[Any, Any]] = []
        super().__init__(
            method.protection,
            method.name,
            self._message,
            kwargs.pop("timeout", None),
            kwargs.get("metadata"),
            method.streams_requests,
        )

    def send(self, seconds: float | None, usage: Usage) -> Any:
        timeout = self.timeout(seconds)
        return self._start(self, lambda fn: fn(self._message, timeout, **self._options), usage)


_OPTIONS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")


class _Method:
    """One method of a stub. `inner` is gRPC's own callable."""

    streams_requests = False

    def __init__(self, inner: Any, protection: Protection, name: str) -> None:
        self.inner, self.protection, self.name = inner, protection, name


class _UnaryReply(_Method):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Call(self, lambda _, invoke, __: invoke(self.inner), *args, **kwargs).run()

    def with_call(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Return the reply and gRPC's call. The call is `None` if a fallback has answered."""
        call = _Call(self, self._start_with_call, *args, **kwargs)
        reply = call.run()
        return next((each for each in reversed(call.replies) if each[0] is reply), (reply, None))

    def future(self, *args: Any, **kwargs: Any) -> Any:
        """Start one attempt, which holds its permits until it is done."""
        result = _Call(self, self._start_future, *args, **kwargs).run()
        if not isinstance(result, OpenResult):
            return result
        future = (hold := Hold(result)).start()
        future.add_done_callback(partial(_end, hold))
        return future

    def _start_with_call(self, call: _Call, invoke: Callable[[Any], Any], usage: Usage) -> Any:
        call.replies.append(pair := invoke(self.inner.with_call))
        return pair[0]

    def _start_future(self, call: _Call, invoke: Callable[[Any], Any], usage: Usage) -> Any:
        future = invoke(self.inner.future)
        return OpenResult(future, future.cancel)


def _end(hold: Hold, future: Any) -> None:
    hold.end(None if future.cancelled() else future.exception())


class _StreamedReply(_Method):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = _Call(self, self._start, *args, **kwargs).run()
        return _Replies(result) if isinstance(result, Items) else result

    def _start(self, call: _Call, invoke: Callable[[Any], Any], usage: Usage) -> Any:
        replies = invoke(self.inner)
        return Items(call, call.stream_state, replies, usage, replies.cancel)


class _Replies(SdkStream):
    """A stream of replies, which the caller stops with `cancel`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._cancel if name == "cancel" else super().__getattr__(name)

    def __next__(self) -> Any:
        # After `cancel`, gRPC's own stream raises the error that the caller expects.
        return next(self._state.stream) if self._state.is_closed else super().__next__()

    def _cancel(self) -> Any:
        self._mark_closed()
        try:
            return self._state.stream.cancel()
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
