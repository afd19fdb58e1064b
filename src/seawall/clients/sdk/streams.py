"""Guards an SDK's stream of items, such as an LLM's events or gRPC's messages.

An attempt returns `Items`, which the policies recognise as a stream: they hold their permits, and
retry until the first item. The caller gets an `SdkStream` around what the policies return. It has
the attributes of the latest attempt's stream, and reports to the policies when it is closed.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Self

from seawall.clients.attempts import UsageError
from seawall.clients.sdk.call import SdkCall
from seawall.clients.sdk.request import Usage
from seawall.core.unfinished import start_in_background

# The most opening items that are held back.
_MAX_HELD = 8


class _BaseItems:
    """One attempt's items. `keep(item, usage)` sees each, and returns false to hide it.

    `is_opening(item)` says that an item only announces the reply. Such items are held back until
    another one comes, so that an attempt which fails before that can still be replaced.

    `stop()` ends the SDK's stream. This class must have no public member but `close`, or the
    policies would treat it as an ordinary result.
    """

    def __init__(
        self,
        call: SdkCall,
        stream: Any,
        usage: Usage,
        stop: Callable[[], Any],
        keep: Callable[[Any, Usage], bool] | None = None,
        is_opening: Callable[[Any], bool] | None = None,
    ) -> None:
        self._call, self._stream, self._usage = call, stream, usage
        self._stop, self._keep, self._is_opening = stop, keep, is_opening
        self._iterator: Any = None
        self._held: list[Any] = []
        self._has_item = False

    def _start(self, iterator: Any) -> None:
        # Not in the constructor: an abandoned attempt may open a stream that nobody reads.
        self._call.stream, self._iterator = self._stream, iterator

    def _hold(self, item: Any) -> bool:
        """Hold one of the first items. Returns whether to read another one first."""
        if self._keep is not None and not self._keep(item, self._usage):
            return True
        self._held.append(item)
        is_opening = self._is_opening
        return is_opening is not None and is_opening(item) and len(self._held) < _MAX_HELD

    def _note_end(self, error: Exception) -> None:
        """Record the end of the stream, or its failure. Raises if the caller has closed it."""
        self._usage.has_ended = True
        if isinstance(error, StopIteration | StopAsyncIteration):
            return
        if self._call.is_stream_closed:  # Another thread or task has interrupted this read.
            raise UsageError(error) from None
        if not self._has_item:
            self._call.note_failure(error, self._usage)


class Items(_BaseItems):
    """The items of a stream that is read with `for`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if not self._has_item:
                if self._iterator is None:
                    self._start(iter(self._stream))
                try:
                    while self._hold(next(self._iterator)):
                        pass
                except StopIteration:
                    if not self._held:
                        raise
                    self._call.check_empty_stream(self._held[-1])
                self._has_item = True
            if self._held:
                return self._held.pop(0)
            while True:
                item = next(self._iterator)
                if self._keep is None or self._keep(item, self._usage):
                    return item
        except Exception as error:
            self._note_end(error)
            raise

    def close(self) -> None:
        self._stop()


class AsyncItems(_BaseItems):
    """The items of a stream that is read with `async for`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            if not self._has_item:
                if self._iterator is None:
                    self._start(aiter(self._stream))
                try:
                    while self._hold(await anext(self._iterator)):
                        pass
                except StopAsyncIteration:
                    if not self._held:
                        raise
                    self._call.check_empty_stream(self._held[-1])
                self._has_item = True
            if self._held:
                return self._held.pop(0)
            while True:
                item = await anext(self._iterator)
                if self._keep is None or self._keep(item, self._usage):
                    return item
        except Exception as error:
            self._note_end(error)
            raise

    async def aclose(self) -> None:
        if inspect.isawaitable(stopping := self._stop()):
            await stopping


class _BaseStream:
    """The caller's stream. `guarded` is what the policies have returned for `Items`.

    It too has no public member but `close`, so that policies around the caller see a stream.
    """

    __slots__ = ("__weakref__", "_call", "_guarded")

    def __init__(self, guarded: Any) -> None:
        self._guarded, self._call = guarded, guarded._call
        self._call.stream = guarded._stream

    # `isinstance` reads this, so that code which tests for the SDK's class keeps working.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._call.stream.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_call").stream, name)

    def __repr__(self) -> str:
        return f"<guarded {self._call.stream!r}>"

    def _is_open(self) -> bool:
        return not (
            self._call.is_stream_closed or self._call.has_stream_ended or sys.is_finalizing()
        )

    def _mark_closed(self) -> None:
        """Record that the caller ends the stream, so that nothing is retried or counted."""
        self._call.is_stream_closed = self._call.is_final = True


class SdkStream(_BaseStream):
    """The caller's stream, for `for`."""

    __slots__ = ()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._guarded)
        except UsageError as carrier:
            error = carrier.args[0]
        except Exception:
            self._call.has_stream_ended = True
            raise
        raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the stream, and release its permits."""
        self._mark_closed()
        self._guarded.close()

    def __del__(self) -> None:
        # The errors of earlier attempts can keep `_guarded` alive, and so delay its release.
        if self._is_open():
            self.close()


class AsyncSdkStream(_BaseStream):
    """The caller's stream, for `async for`."""

    __slots__ = ()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._guarded)
        except UsageError as carrier:
            error = carrier.args[0]
        except Exception:
            self._call.has_stream_ended = True
            raise
        raise error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the stream, and release its permits."""
        self._mark_closed()
        await self._guarded.aclose()

    aclose = close

    def __del__(self) -> None:
        if self._is_open():
            self._mark_closed()
            if not start_in_background(closing := self._guarded.aclose()):
                closing.close()
