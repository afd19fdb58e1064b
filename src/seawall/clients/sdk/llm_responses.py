"""The streams and response bodies of a protected LLM client, which report how they end."""

import functools
from collections.abc import AsyncIterator, Iterator
from importlib import import_module
from typing import Any

from seawall.clients.sdk.open_results import Hold
from seawall.clients.sdk.streams import AsyncSdkStream, SdkStream


class LlmStream(SdkStream):
    """The caller's stream of events."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return _StreamResponse(self) if name == "response" else super().__getattr__(name)


class AsyncLlmStream(AsyncSdkStream):
    """The caller's stream of events, for an asyncio client."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return _StreamResponse(self) if name == "response" else super().__getattr__(name)


class _StreamResponse:
    """A proxy for `stream.response`. The SDK's helpers close it, which must close the stream."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._owner._call.stream.response.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_owner")._call.stream.response, name)

    def __repr__(self) -> str:
        return repr(self._owner._call.stream.response)

    def close(self) -> Any:
        return self._owner.close()

    aclose = close


class _WatchedBody:
    """The body of a response that the caller reads by itself, as bytes or with `parse()`."""

    def __init__(self, body: Any, hold: Hold) -> None:
        self._body, self._hold = body, hold

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_body"), name)

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._body
        except Exception as error:
            self._hold.end(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._body:
                yield chunk
        except Exception as error:
            await self._hold.end_async(error)
            raise

    def close(self) -> None:
        try:
            self._body.close()
        finally:
            self._hold.end()

    async def aclose(self) -> None:
        try:
            await self._body.aclose()
        finally:
            await self._hold.end_async()


def watch_body(response: Any, hold: Hold) -> None:
    """End `hold` when the body of `response` has been read, has broken, or is closed."""
    response.stream = _body_class(type(response).__module__)(response.stream, hold)


@functools.cache
def _body_class(module: str) -> type:
    """Return a `_WatchedBody` that also has the base classes which httpx or httpx2 requires."""
    library = import_module(module.partition(".")[0])
    return type("WatchedBody", (_WatchedBody, library.SyncByteStream, library.AsyncByteStream), {})
