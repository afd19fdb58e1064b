"""Finds the failures of an LLM provider that come with the status 200, and that no SDK raises.

- The Responses API reports a failure in its reply, or as an event.
- A stream can end, with no error from the connection, before the reply is complete.

See `items.py` for *opening* and *content*.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from seawall.clients.sdk.items import ItemJudge
from seawall.clients.sdk.request import Usage
from seawall.core import classify, effects
from seawall.core.deadline import Deadline

_FAILURES = ("response.failed", "error")
_WITHOUT_CONTENT = frozenset(
    ("message_start", "response.created", "response.in_progress", "keepalive", *_FAILURES)
)
_FINAL = frozenset(("message_stop", "response.completed", "response.incomplete", *_FAILURES))
_DONE = re.compile(rb"[\r\n]data: ?\[DONE\]")
_REPLY = "seawall_reply"


class WatchedDecoder:
    """Wraps the SDK's decoder of a stream, to see the pings and the `[DONE]` that it hides."""

    #: While this is set, reading fails after it. Each ping restarts the SDK's own timeout.
    limit: Deadline | None = None
    has_seen_done = False

    def __init__(self, decoder: Any) -> None:
        # `_tail` is the end of the last chunk, because `[DONE]` can be split between two.
        self._decoder, self._tail = decoder, b"\n"

    def iter_bytes(self, chunks: Iterator[bytes]) -> Any:
        return self._decoder.iter_bytes(map(self._examine, chunks))

    def aiter_bytes(self, chunks: AsyncIterator[bytes]) -> Any:
        return self._decoder.aiter_bytes(self._examine(chunk) async for chunk in chunks)

    def _examine(self, chunk: bytes) -> bytes:
        if self.limit is not None and self.limit.left() <= 0:
            raise self.limit.error()
        recent = self._tail + chunk
        self._tail = recent[-16:]
        self.has_seen_done = self.has_seen_done or _DONE.search(recent) is not None
        return chunk


class EventJudge(ItemJudge):
    """Judges one attempt's events. `library` is the SDK's package.

    `operation` is the path of a POST, and empty for other requests. Those only replay a stored
    response, which may have failed long ago, and from any point.
    """

    def __init__(
        self,
        library: Any,
        operation: str,
        stream: Any,
        keep: Callable[[Any, Usage], bool] | None,
    ) -> None:
        super().__init__(keep)
        self._library, self._operation, self._request = library, operation, stream.response.request
        self.decoder = stream._decoder = WatchedDecoder(stream._decoder)
        self._has_final_event = False
        # For each choice of a completion, by its index: whether it has its `finish_reason`.
        self._choices: dict[object, bool] = {}

    def keeps(self, item: Any, usage: Usage) -> bool:
        fields = getattr(item, "__dict__", {})
        if (kind := fields.get("type")) in _FINAL:
            self._has_final_event = True
            if kind == "error" or (kind == "response.failed" and self._operation):
                error = item if kind == "error" else getattr(fields.get("response"), "error", None)
                self.failure = self.failure or _provider_error(self._library, self._request, error)
        for choice in fields.get("choices") or ():
            index = getattr(choice, "index", None)
            if not self._choices.get(index):
                self._choices[index] = bool(getattr(choice, "finish_reason", None))
        return super().keeps(item, usage)

    def is_opening(self, item: Any) -> bool:
        return is_opening(item)

    def check_end(self) -> None:
        if self._operation.endswith("/completions"):
            # Some compatible servers send only `[DONE]`, and some only `finish_reason`.
            has_reasons = bool(self._choices) and all(self._choices.values())
            is_complete = has_reasons or self.decoder.has_seen_done
        else:
            needs_event = self._operation.endswith(("/responses", "/messages"))
            is_complete = self._has_final_event or not needs_event
        if not is_complete:
            message = "The stream ended before the reply was complete."
            raise self._library.APIConnectionError(message=message, request=self._request)


def check_reply(library: Any, result: Any, response: Any) -> None:
    """Raise for the policies if the provider has failed to create a response of the Responses API.

    `failed_reply` gets `result` back from the error.
    """
    # The result of `with_raw_response` has not been parsed.
    fields = vars(result) if isinstance(result, library.BaseModel) else json_of(response)
    if fields.get("status") == "failed":
        error = _provider_error(library, response.request, fields.get("error"))
        if error is not None:
            vars(error)[_REPLY] = result
            try:
                raise error
            finally:
                del error  # The traceback holds this frame, which must not hold the error.


def failed_reply(error: Exception) -> Any:
    """Return the SDK's own result if `check_reply` has raised `error`, and otherwise `None`."""
    if (reply := vars(error).get(_REPLY)) is not None:
        effects.note_hidden_error(error)
    return reply


def json_of(response: Any) -> dict[str, Any]:
    """Return the JSON object in a response's body. It is empty if there is none."""
    try:
        return dict(response.json())
    except Exception:  # There is no response, or it is not a JSON object.
        return {}


def _provider_error(library: Any, request: Any, reported: Any) -> Exception | None:
    """Return the SDK's error for a `reported` failure, unless it is the request's own fault."""
    fields = reported if isinstance(reported, dict) else getattr(reported, "__dict__", {})
    body = {"code": fields.get("code") or "server_error", "message": fields.get("message")}
    message = body["message"] or "The response failed"
    error: Exception = library.APIError(message, request, body=body)
    return error if classify.is_transient(error) else None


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


def _has_only_a_role(choice: Any) -> bool:
    delta: Any = getattr(choice, "delta", None)
    if not hasattr(delta, "model_extra") or delta.content or choice.finish_reason:
        return False
    # The extra fields are those that the SDK does not know, such as a provider's reasoning.
    fields = {**vars(delta), **(delta.model_extra or {}), "role": None}
    return not any(fields.values())
