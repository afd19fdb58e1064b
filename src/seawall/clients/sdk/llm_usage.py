"""Reads token counts from the requests, replies and headers of OpenAI's and Anthropic's APIs."""

from collections.abc import Mapping
from typing import Any

from seawall.clients.sdk.request import Usage
from seawall.clients.sdk.tokens import DEFAULT_OUTPUT_TOKENS, MAX_COUNT, count_in, input_tokens

_GENERATING = ("/completions", "/responses", "/responses/compact", "/messages", "/complete")
_REMAINING = (b"x-ratelimit-remaining-tokens", b"anthropic-ratelimit-tokens-remaining")
# The events of the Responses API whose `response` has the final usage.
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def estimate(path: str, body: Mapping[str, Any]) -> int | None:
    """Return the most tokens that a POST is likely to use, or `None` if its endpoint uses none."""
    if not path.endswith(_GENERATING):
        return input_tokens(body) if path.endswith("/embeddings") else None
    # A message can also be added to a stored thread, which runs no model.
    if "model" not in body and path.endswith("/messages"):
        return None
    output = (
        body.get("max_completion_tokens")
        or body.get("max_output_tokens")
        or body.get("max_tokens")
        or body.get("max_tokens_to_sample")
    )
    if type(output) is not int or not 0 < output <= MAX_COUNT:
        output = DEFAULT_OUTPUT_TOKENS
    if "n" in body or "best_of" in body:
        output *= count_in(body, "best_of", "n") or 1
    return input_tokens(body) + output


def remaining_in(headers: Any) -> int | None:
    """Return the tokens that a response's headers say are left."""
    # httpx's public methods would copy or decode every header.
    for _, name, text in headers._list:
        # Some gateways send -1 for "no limit".
        if name in _REMAINING and text.isdigit() and len(text) < 19:
            return int(text)
    return None


def tokens_in(usage: object) -> int | None:
    """Return the tokens that a reply's `usage` counts against the provider's limit."""
    usage = getattr(usage, "__dict__", usage)  # A pydantic model is slow to report a missing field.
    if not isinstance(usage, dict):
        return None
    if type(total := usage.get("total_tokens")) is int and 0 <= total <= MAX_COUNT:
        return total
    output = usage.get("output_tokens", usage.get("completion_tokens"))
    if type(output) is not int or not 0 <= output <= MAX_COUNT:
        return None
    return output + _input_in(usage)


def _input_in(usage: object) -> int:
    fields, total = usage if isinstance(usage, dict) else getattr(usage, "__dict__", {}), 0
    # Anthropic reports cached input separately. Writing it counts, and reading it does not.
    written = fields.get("cache_creation_input_tokens")
    for count in (written, fields.get("input_tokens") or fields.get("prompt_tokens")):
        if type(count) is int and 0 <= count <= MAX_COUNT:
            total += count
    return total


class StreamUsage:
    """Finds the usage among one attempt's events.

    `hides_usage` is true if seawall, not the caller, has asked for the chunk that has the usage.
    """

    __slots__ = ("_hides_usage", "_input")

    def __init__(self, hides_usage: bool) -> None:
        self._hides_usage, self._input = hides_usage, 0

    def __call__(self, event: Any, usage: Usage) -> bool:
        """Record the usage in `event`. Returns whether the caller gets the event."""
        # A missing attribute of a pydantic model is slow to find, and most events have no usage.
        fields = getattr(event, "__dict__", {})
        kind, reported = fields.get("type"), fields.get("usage")
        if kind == "message_start":
            self._input = _input_in(getattr(fields.get("message"), "usage", None))
        elif kind == "message_delta":
            if (output := count_in(reported, "output_tokens")) is not None:
                usage.tokens = output + max(self._input, _input_in(reported))
        elif kind in _LAST_EVENTS:
            usage.tokens = tokens_in(getattr(fields.get("response"), "usage", None))
        elif reported is not None:
            usage.tokens = tokens_in(reported)
            return not self._hides_usage or bool(fields.get("choices"))
        return True
