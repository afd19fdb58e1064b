"""`Items`: one attempt's stream, such as an LLM's events or gRPC's messages.

The policies recognise `Items` as a stream: they hold their permits, and retry until the first item.
The caller reads it through an `SdkStream` (`streams.py`).

An *opening* item only announces the reply. Such items are held back until the *content* begins, so
that an attempt which fails before that can still be replaced.
"""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from seawall.clients.attempts import UsageError
from seawall.clients.sdk.call import SdkCall
from seawall.clients.sdk.request import Usage

# The most opening items that are held back.
_MAX_HELD = 1000


class ItemJudge:
    """Tells `Items` what the items of one attempt mean. By default, each one is content.

    `keep(item, usage)` sees each item, and returns false to hide it from the caller.
    """

    #: A failure that an item has reported. The caller gets the item, and the policies get this.
    failure: Exception | None = None

    def __init__(self, keep: Callable[[Any, Usage], bool] | None = None) -> None:
        self._keep = keep

    def keeps(self, item: Any, usage: Usage) -> bool:
        """Examine the next item. Returns whether the caller gets it."""
        return self._keep is None or self._keep(item, usage)

    def is_opening(self, item: Any) -> bool:
        """Whether `item` only announces the reply."""
        return False

    def check_end(self) -> None:
        """Raise if the stream, which has ended without an error, is not complete."""


class _BaseItems:
    """What `Items` and `AsyncItems` decide. They only read. `stop()` ends the SDK's stream.

    They must have no public member but `close`, or the policies would see an ordinary result.
    """

    def __init__(
        self,
        call: SdkCall,
        stream: Any,
        usage: Usage,
        stop: Callable[[], Any],
        judge: ItemJudge | None = None,
    ) -> None:
        self._call, self._stream, self._usage = call, stream, usage
        self._stop, self._judge = stop, judge or ItemJudge()
        self._iterator: Any = None
        self._held: deque[Any] = deque()
        self._has_content = self._is_exhausted = False

    def _must_read(self) -> bool:
        return not (self._is_exhausted or (self._has_content and self._held))

    def _accept(self, item: Any) -> None:
        if self._judge.keeps(item, self._usage):
            self._held.append(item)
            if not self._has_content:
                is_full = len(self._held) >= _MAX_HELD
                self._has_content = is_full or not self._judge.is_opening(item)

    def _accept_end(self) -> None:
        self._is_exhausted = self._usage.has_ended = True
        if self._judge.failure is not None:  # There was no content, so the policies can replace it.
            raise self._take_failure()
        if not self._call.is_stream_closed:
            self._judge.check_end()

    def _start_next(self) -> None:
        # Not in the constructor: an abandoned attempt may open a stream that nobody reads.
        self._call.stream = self._stream
        if self._call.has_stream_failed:
            raise self._take_failure()

    def _take_item(self, stop: type[Exception]) -> Any:
        if not self._held:
            raise stop
        item, self._usage.is_delivered = self._held.popleft(), self._has_content
        if self._judge.failure is not None and not self._held:
            self._call.has_stream_failed = True
        return item

    def _take_failure(self) -> Exception:
        # Its traceback will refer to this object, which must not refer to it.
        failure, self._judge.failure = self._judge.failure, None
        assert failure is not None
        return failure

    def _note_error(self, error: Exception) -> None:
        """Record that the stream has failed. Raises if the caller has closed it."""
        self._usage.has_ended = True
        if self._call.is_stream_closed:  # Another thread or task has interrupted this read.
            raise UsageError(error) from None
        if not self._has_content:
            self._call.note_failure(error, self._usage)


class Items(_BaseItems):
    """The items of a stream that is read with `for`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            self._start_next()
            self._read_ahead()
        except Exception as error:
            self._note_error(error)
            raise
        return self._take_item(StopIteration)

    def _read_ahead(self) -> None:
        """Read until there is an item for the caller, or the stream has ended."""
        if self._iterator is None:
            self._iterator = iter(self._stream)
        try:
            while self._must_read():
                self._accept(next(self._iterator))
            return
        except StopIteration:
            pass
        self._accept_end()

    def close(self) -> None:
        self._stop()


class AsyncItems(_BaseItems):
    """The items of a stream that is read with `async for`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            self._start_next()
            await self._read_ahead()
        except Exception as error:
            self._note_error(error)
            raise
        return self._take_item(StopAsyncIteration)

    async def _read_ahead(self) -> None:
        if self._iterator is None:
            self._iterator = aiter(self._stream)
        try:
            while self._must_read():
                self._accept(await anext(self._iterator))
            return
        except StopAsyncIteration:
            pass
        self._accept_end()

    async def aclose(self) -> None:
        if inspect.isawaitable(stopping := self._stop()):
            await stopping
