"""The provider's limit on LLM tokens, which `protect(tokens=...)` sets.

The number of tokens is known only after the reply. So each attempt first reserves an estimate.
Afterwards it *settles* the reservation: it returns the unused tokens, or takes the extra ones.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seawall.clients.sdk.request import SdkRequest, Usage
from seawall.core import classify
from seawall.core.errors import RequestNotPermitted
from seawall.core.shapes import NO_RESULT, Args
from seawall.core.waits import Steps
from seawall.policies.limiter.base import BaseLimiter, PermitSpec
from seawall.policies.limiter.permit_store import Reservation
from seawall.policies.limiter.quota import LimiterView, Quota

_CHARACTERS_PER_TOKEN = 4
_SEQUENCES = (list, tuple)
# The estimate for an image, a document or a recording. Its size in bytes says little.
_MEDIA_TOKENS = 1500
# Longer text than this, with no space at its start, is counted as encoded media.
_MAX_WORD = 2000
#: The output that is reserved for a request that sets no maximum.
DEFAULT_OUTPUT_TOKENS = 1024
# Providers report the tokens left in this minute, so `lower` skips limits with longer periods.
_MAX_LOWERED_PERIOD = 60.0
#: A larger count is a fault of the provider, and would block the limiter forever.
MAX_COUNT = 10**9


class TokenLimit(LimiterView):
    """Applies a rate limiter to an LLM call, with one permit for each token.

    Because it is a `LimiterView`, it and the limiters next to it in a pipeline all take their
    permits, or none does. Its ticket (see `gate_hooks.py`) is the reservation and the request.
    """

    __slots__ = ("_is_plain",)

    def __init__(self, tokens: Quota) -> None:
        spec, limiter, check = tokens.permit_spec, tokens.limiter, self.check_large_request

        def estimate(request: SdkRequest) -> int:
            # A request for more than the limit would never be admitted, though it may use little.
            wanted, limit = request._estimate or 1, limiter.current_settings.limit_for_period
            if wanted <= limit:
                return wanted
            check(limiter, request)
            return limit

        super().__init__(limiter, replace(spec, permits=estimate) if spec.permits == 1 else spec)
        # Whether it has neither keys nor the user's own estimate.
        self._is_plain = spec == PermitSpec()

    @staticmethod
    def check_large_request(limiter: BaseLimiter, request: SdkRequest) -> None:
        """Check a request whose estimate is above the whole limit. Only a budget refuses one."""

    def try_admit_call(self, args: Args) -> Any:
        request = args[0]
        reservation = self._is_plain and self.limiter.try_reserve(request._estimate or 1)
        return (reservation, request) if reservation else None

    def ticket_for(self, reservation: Reservation, args: Args) -> tuple[Reservation, SdkRequest]:
        return reservation, args[0]

    def note_rejection(self, error: RequestNotPermitted, args: Args) -> None:
        # The user has said how long a call may wait for tokens. A retry would wait much longer.
        if error.policy == self.limiter.name and not self.limiter.settings.has_default_timeout:
            args[0]._is_out_of_tokens = True

    def refund_ticket(self, ticket: Any) -> Steps[None]:
        return super().refund_ticket(ticket[0])

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        reservation, request = ticket
        usages, steps = request._usages, None
        # All attempts reserve the same estimate, so any ticket may settle any attempt.
        for usage in _ended_first(usages) if len(usages) > 1 else usages:
            # A hedged attempt on another thread may want the same one. `setdefault` decides.
            if request._claims.setdefault(usage, reservation) is reservation:
                if usage.tokens is not None:  # If the use is unknown, the estimate stays.
                    steps = self.settle_ticket(reservation, usage.tokens)
                if usage.remaining is not None:
                    steps = _in_order(steps, self.lower(request, usage))
                break
        else:  # Nothing was sent.
            steps = self.settle_ticket(reservation, 0)
        if self.limiter.current_settings.drain_permissions_on_result is None:
            return steps
        return _in_order(steps, super().on_success(reservation, result))

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None]:
        if classify.is_rejection(error):
            # A policy further in has rejected this attempt, so any usage is that of another one.
            yield from self.settle_ticket(ticket[0], 0) or ()
        else:
            yield from self.on_success(ticket, NO_RESULT) or ()
        yield from super().on_error(ticket[0], error) or ()

    def lower(self, request: SdkRequest, usage: Usage) -> Steps[None]:
        """Reduce the limiter's free tokens to the number that the provider reports as left."""
        remaining, usage.remaining, settings = usage.remaining, None, self.limiter.settings
        if (
            remaining is not None
            and remaining < settings.limit_for_period
            and settings.limit_refresh_period <= _MAX_LOWERED_PERIOD
        ):
            key, _ = self.permit_spec.demand((request,), {})
            yield from self.limiter.permit_store.drain(key, remaining)


def _in_order(first: Steps[None] | None, second: Steps[None] | None) -> Steps[None]:
    yield from first or ()
    yield from second or ()


def _ended_first(usages: list[Usage]) -> list[Usage]:
    return sorted(usages, key=lambda each: not each.has_ended)


def input_tokens(params: Mapping[str, Any]) -> int:
    """Estimate the tokens of a request's parameters, from the length of their text."""
    characters, values = 0, [*params.values()]
    for value in values:  # The loop also visits what it appends.
        if isinstance(value, str):
            is_short_text = (length := len(value)) <= _MAX_WORD and value.isascii()
            characters += length if is_short_text else _characters_in(value)
        elif isinstance(value, dict):
            values += value.values()
        elif isinstance(value, int):  # A prompt can be a list of token numbers.
            characters += _CHARACTERS_PER_TOKEN
        elif isinstance(value, _SEQUENCES):
            values += value
        elif isinstance(value, bytes):
            characters += _MEDIA_TOKENS * _CHARACTERS_PER_TOKEN
    return (characters + _CHARACTERS_PER_TOKEN - 1) // _CHARACTERS_PER_TOKEN


def _characters_in(text: str) -> int:
    """Return the length of the English text that has as many tokens as a long or foreign `text`."""
    if not text.isascii():
        # A token covers fewer characters outside ASCII, and about as many bytes.
        return len(text.encode(errors="replace"))
    start = text[:_MAX_WORD]
    # Base64 has both cases and digits. A data URL has it after its comma.
    is_media = " " not in start and start != start.lower() and not start.isalpha()
    return _MEDIA_TOKENS * _CHARACTERS_PER_TOKEN if is_media else len(text)


def count_in(values: Any, *names: str) -> int | None:
    """Return the first of these fields that is a count, from a dict or from an object."""
    is_dict = isinstance(values, dict)
    for name in names:
        value = values.get(name) if is_dict else getattr(values, name, None)
        if type(value) is int and 0 <= value <= MAX_COUNT:
            return value
    return None
