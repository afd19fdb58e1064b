"""`SdkStream`: the stream that the caller of a protected SDK gets.

It wraps what the policies return for an attempt's `Items` (`items.py`). It has the attributes of
the latest attempt's stream, and reports to the policies when it is closed.
"""

import sys
from contextlib import suppress
from typing import Any, Self

from seawall.clients.attempts import UsageError
from seawall.core.unfinished import start_in_background


class _BaseStream:
    """The caller's stream. `guarded` is what the policies have returned for `Items`.

    It has no public member but `close`, so that policies around the caller see a stream.
    """

    __slots__ = ("__weakref__", "_call", "_guarded", "_source")

    def __init__(self, guarded: Any) -> None:
        self._guarded, self._call = guarded, guarded._call
        # Where the next item comes from. Once the policies have seen a failure, it is the SDK.
        self._source = guarded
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

    def _must_report_failure(self) -> bool:
        """Whether the item just read reports a failure, which one more read shows the policies.

        That read cannot be left to the caller, who may stop at this item.
        """
        if not self._call.has_stream_failed or self._source is not self._guarded:
            return False
        self._source = self._call.stream
        return True

    def _error_for_caller(self, error: BaseException) -> BaseException | None:
        """Record that a read has raised `error`. Returns another error to raise in its place."""
        if isinstance(error, UsageError):
            carried: BaseException = error.args[0]
            return carried
        self._call.has_stream_ended = True
        return None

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
            item = next(self._source)
        except (Exception, UsageError) as raised:
            if (error := self._error_for_caller(raised)) is None:
                raise
        else:
            if self._must_report_failure():
                with suppress(Exception, UsageError):
                    next(self._guarded)
            return item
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
            item = await anext(self._source)
        except (Exception, UsageError) as raised:
            if (error := self._error_for_caller(raised)) is None:
                raise
        else:
            if self._must_report_failure():
                with suppress(Exception, UsageError):
                    await anext(self._guarded)
            return item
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
