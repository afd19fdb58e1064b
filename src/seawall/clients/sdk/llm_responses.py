"""Tells the policies when an LLM's reply has begun, and when its response is closed or breaks."""

import functools
from collections.abc import AsyncIterator, Iterator
from importlib import import_module
from typing import Any

from seawall.clients.sdk.open_results import Hold
from seawall.clients.sdk.streams import AsyncSdkStream, SdkStream

_WITHOUT_CONTENT = frozenset(
    ("message_start", "response.created", "response.in_progress", "response.failed", "error")
)


def is_opening(event: Any) -> bool:
    """Whether a stream's event only announces the reply or its failure, and has no content."""
    fields = getattr(event, "__dict__", {})  # A pydantic model is slow to report a missing field.
    kind = fields.get("type")
    if kind is None:
        choices = fields.get("choices")
        return isinstance(choices, list) and all(map(_has_only_a_role, choices))
    if kind == "content_block_start":
        return getattr(fields.get("content_block"), "text", None) == ""
    if kind in _WITHOUT_CONTENT:
        # A background response outlives its stream, so the caller needs its id and its end.
        return "response" not in fields or not getattr(fields["response"], "background", False)
    if kind == "response.output_item.added":
        item: Any = fields.get("item")
        return getattr(item, "type", None) == "message" and not item.content
    return kind == "response.content_part.added" and getattr(fields.get("part"), "text", None) == ""


def failure_in(event: Any) -> dict[str, Any] | None:
    """Return the code and message of an event with which the Responses API reports a failure."""
    kind = getattr(event, "type", None)
    if kind not in ("response.failed", "error"):
        return None
    error = event if kind == "error" else getattr(event.response, "error", None)
    return {name: getattr(error, name, None) for name in ("code", "message")}


def _has_only_a_role(choice: Any) -> bool:
    delta: Any = getattr(choice, "delta", None)
    if not hasattr(delta, "model_extra") or delta.content or choice.finish_reason:
        return False
    # The extra fields are those that the SDK does not know, such as a provider's reasoning.
    fields = {**vars(delta), **(delta.model_extra or {}), "role": None}
    return not any(fields.values())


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
