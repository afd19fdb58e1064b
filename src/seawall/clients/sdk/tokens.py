"""The limit that `tokens=` sets: reserves an estimate for each attempt, and settles it."""

from dataclasses import replace
from typing import Any, NamedTuple

from seawall.clients.sdk.request import SdkRequest, Usage
from seawall.core import classify
from seawall.core.errors import ConfigError
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.limiter.permit_store import Reservation
from seawall.policies.limiter.quota import LimiterView, Quota

_CHARACTERS_PER_TOKEN = 4
_SEQUENCES = (list, tuple)
# The estimate for an image, a document or a recording. Its size in bytes says little.
_MEDIA_TOKENS = 1500
# Longer text than this, with no space at its start, is taken for encoded media.
_MAX_WORD = 2000
#: The output that is reserved for a request that sets no maximum.
DEFAULT_OUTPUT_TOKENS = 1024
# Providers report what is left of one minute. That says nothing about a budget for a day.
_MAX_LOWERED_PERIOD = 60.0
# A larger count is a fault of the provider, and would block the limiter for good.
_MAX_COUNT = 10**9


class _TokenTicket(NamedTuple):
    reservation: Reservation
    request: SdkRequest


class TokenLimit(LimiterView):
    """A view of a rate limiter whose permits are tokens.

    As a view, it takes its permits together with the limiters beside it, or takes none.
    """

    __slots__ = ()

    def __init__(self, tokens: object) -> None:
        if not isinstance(tokens, Quota):
            raise ConfigError(f"tokens must be a RateLimiter, not a {type(tokens).__name__}")
        spec, limiter = tokens.permit_spec, tokens.limiter
        if spec.actual is not None:
            raise ConfigError("tokens= reads the usage by itself, so leave actual= out")

        def estimate(request: SdkRequest) -> int:
            # A request for more than the limit would never be admitted, though it may use little.
            return min(request._estimate or 1, limiter.settings.limit_for_period)

        super().__init__(limiter, replace(spec, permits=estimate) if spec.permits == 1 else spec)

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Any]:
        return self.ticket_for((yield from super().admit(args, kwargs)), args)

    def ticket_for(self, reservation: Reservation, args: Args) -> _TokenTicket:
        return _TokenTicket(reservation, args[0])

    def refund_ticket(self, ticket: Any) -> Steps[None]:
        return super().refund_ticket(ticket.reservation)

    def on_success(self, ticket: Any, result: Any) -> Steps[None]:
        yield from self._settle_attempt(ticket, _claim(ticket.request))
        yield from super().on_success(ticket.reservation, result) or ()

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None]:
        # A policy further in has rejected this attempt, so any usage is that of another one.
        usage = None if classify.is_rejection(error) else _claim(ticket.request)
        yield from self._settle_attempt(ticket, usage)
        yield from super().on_error(ticket.reservation, error) or ()

    def lower(self, request: SdkRequest, usage: Usage) -> Steps[None]:
        """Lower the free tokens to what the provider has said is left."""
        remaining, usage.remaining, settings = usage.remaining, None, self.limiter.settings
        if (
            remaining is not None
            and remaining < settings.limit_for_period
            and settings.limit_refresh_period <= _MAX_LOWERED_PERIOD
        ):
            key, _ = self.permit_spec.demand((request,), {})
            yield from self.limiter.permit_store.drain(key, remaining)

    def _settle_attempt(self, ticket: _TokenTicket, usage: Usage | None) -> Steps[None]:
        """With no `usage`, nothing was sent. If the use is unknown, the estimate stays."""
        used = 0 if usage is None else usage.tokens
        if used is not None:
            yield from self.settle_steps(ticket.reservation, used)
        if usage is not None and usage.remaining is not None:
            yield from self.lower(ticket.request, usage)


def _claim(request: SdkRequest) -> Usage | None:
    """Remove the usage of one attempt from `request`, preferring an attempt that has ended.

    All attempts reserve the same estimate, so it does not matter which ticket settles which.
    """
    usages = request._usages[:]
    for usage in sorted(usages, key=lambda each: not each.has_ended) if usages[1:] else usages:
        try:
            request._usages.remove(usage)
        except ValueError:  # A hedged attempt on another thread was first.
            continue
        return usage
    return None


def input_tokens(params: object) -> int:
    """Estimate the tokens of a request's parameters, from the length of their text."""
    characters, pending = 0, [params]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            if len(value) > _MAX_WORD and value.isascii() and _is_one_word(value):
                characters += _MEDIA_TOKENS * _CHARACTERS_PER_TOKEN
            else:
                # A token covers fewer characters outside ASCII, and about as many bytes.
                characters += len(value if value.isascii() else value.encode(errors="replace"))
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, _SEQUENCES):
            pending += value
        elif isinstance(value, bytes):
            characters += _MEDIA_TOKENS * _CHARACTERS_PER_TOKEN
        elif isinstance(value, int):  # A prompt can be a list of token numbers.
            characters += _CHARACTERS_PER_TOKEN
    return -(-characters // _CHARACTERS_PER_TOKEN)


def _is_one_word(text: str) -> bool:
    start = text[:_MAX_WORD]
    # Base64 has both cases and digits. A data URL has it after its comma.
    return " " not in start and start != start.lower() and not start.isalpha()


def count_in(values: object, *names: str) -> int | None:
    """Return the first of these fields that is a count, from a dict or from an object."""
    for name in names:
        value = values.get(name) if isinstance(values, dict) else getattr(values, name, None)
        if type(value) is int and 0 <= value <= _MAX_COUNT:
            return value
    return None
