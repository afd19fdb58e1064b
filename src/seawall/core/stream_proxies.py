"""Proxies for a library's stream object. They keep its attributes, and guard its iteration.

When a guarded function returns a stream, such as the `Stream` of an LLM SDK, `returned_work.py`
gives the caller one of these proxies. Items are read through the policies. Everything else, such as
`stream.response`, goes to the library's object. Closing the proxy releases the `HeldPermit`s, which
tells each policy that admitted the call that it has ended.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from seawall.core.unfinished import HeldPermit


class HasStream(Protocol):
    """Holds the stream that a proxy forwards to."""

    # The library's own object. A retry replaces it.
    current: Any


class _Proxy:
    """Forwards attributes to the library's object. Items come from the guarded `items`."""

    __slots__ = ("__weakref__", "_items", "_permits", "_source")

    _items: Any
    _permits: Sequence[HeldPermit]
    _source: HasStream

    def __init__(self, items: Any, source: HasStream, permits: Sequence[HeldPermit]) -> None:
        for name, value in (("_items", items), ("_source", source), ("_permits", permits)):
            object.__setattr__(self, name, value)

    # `isinstance` reads this, so that code which tests for the library's class keeps working.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._source.current.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source").current, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source.current, name, value)

    def __repr__(self) -> str:
        return f"<guarded {self._source.current!r}>"


class GuardedStream(_Proxy):
    """The proxy for a stream that is read with `for`."""

    __slots__ = ()

    def __iter__(self) -> "GuardedStream":
        return self

    def __next__(self) -> Any:
        return next(self._items)

    def __enter__(self) -> Any:
        stream = self._source.current
        entered = stream.__enter__()
        return self if entered is stream else entered

    def __exit__(self, *exc_info: Any) -> Any:
        try:
            return self._source.current.__exit__(*exc_info)
        finally:
            self._stop()

    def close(self) -> None:
        try:
            if hasattr(self._source.current, "close"):
                self._source.current.close()
        finally:
            self._stop()

    def _stop(self) -> None:
        # If another thread is reading, it sees the stream end and releases the permits itself.
        if not self._items.gi_running:
            self._items.close()
            for permit in self._permits:  # They are still held if nothing was read.
                permit.__exit__(None, None, None)


class GuardedAsyncStream(_Proxy):
    """The proxy for a stream that is read with `async for`."""

    __slots__ = ()

    def __aiter__(self) -> "GuardedAsyncStream":
        return self

    async def __anext__(self) -> Any:
        return await anext(self._items)

    async def __aenter__(self) -> Any:
        stream = self._source.current
        entered = await stream.__aenter__()
        return self if entered is stream else entered

    async def __aexit__(self, *exc_info: Any) -> Any:
        try:
            return await self._source.current.__aexit__(*exc_info)
        finally:
            await self._stop()

    async def aclose(self) -> None:
        stream = self._source.current
        try:
            close = getattr(stream, "aclose", None) or getattr(stream, "close", None)
            if close is not None and inspect.isawaitable(closing := close()):
                await closing
        finally:
            await self._stop()

    close = aclose

    async def _stop(self) -> None:
        if not self._items.ag_running:
            await self._items.aclose()
            for permit in self._permits:
                await permit.__aexit__(None, None, None)
