"""The budgets that `protect(budget=...)` sets: limits of the user's own on the tokens of an LLM.

The provider's limit (`tokens.py`) counts each attempt. A budget counts only what the caller gets.
So it is outside the retries and the fail-over: a call reserves once, and is settled once.
"""

from collections.abc import Hashable
from typing import Any

from seawall.clients.sdk.request import SdkRequest
from seawall.clients.sdk.tokens import TokenLimit, input_tokens
from seawall.core.errors import RequestNotPermitted
from seawall.core.fork import call_after_fork
from seawall.core.shapes import NO_RESULT, Args
from seawall.core.waits import Steps
from seawall.policies.limiter.base import BaseLimiter
from seawall.policies.limiter.errors import InvalidRequest
from seawall.policies.limiter.events import RateLimiterFailedAcquire
from seawall.policies.limiter.permit_store import Reservation
from seawall.policies.limiter.quota import Quota

# The `retry_after` of a rejection while running calls may still give tokens back.
_SECONDS_TO_SETTLE = 5.0
# The limiter and key of each reservation of this process that has not been settled.
_UNSETTLED: dict[object, tuple[BaseLimiter, Hashable]] = {}
call_after_fork(_UNSETTLED.clear)


class Budget(TokenLimit):
    """Applies a budget to a call.

    Its ticket is the reservation, the request, and the reservation's key in `_UNSETTLED`.
    """

    __slots__ = ()

    @staticmethod
    def check_large_request(limiter: BaseLimiter, request: SdkRequest) -> None:
        """Refuse a request that would overspend the whole budget, however short its reply is."""
        needed, limit = input_tokens(request.params), limiter.current_settings.limit_for_period
        if needed > limit:
            limiter.emit(RateLimiterFailedAcquire, needed)
            raise InvalidRequest(
                f"{limiter.title} can never admit this request: its input alone is about {needed} "
                f"tokens, and the whole budget is {limit}. Shorten the input, or raise the budget",
                policy=limiter.name,
            )

    def try_admit_call(self, args: Args) -> None:
        return None

    def ticket_for(self, reservation: Reservation, args: Args) -> Any:
        _UNSETTLED[entry := object()] = self.limiter, reservation.key
        return reservation, args[0], entry

    def note_rejection(self, error: RequestNotPermitted, args: Args) -> None:
        if error.policy != self.name or (error.retry_after or 0) <= _SECONDS_TO_SETTLE:
            return
        key, _ = self.permit_spec.demand(args, {})
        if (self.limiter, key) in _UNSETTLED.copy().values():
            error.retry_after = _SECONDS_TO_SETTLE
            error.args = (f"{self.limiter.title} has too few tokens while other calls are running",)

    def refund_ticket(self, ticket: Any) -> Steps[None]:
        _UNSETTLED.pop(ticket[2], None)
        return super().refund_ticket(ticket)

    def on_success(self, ticket: Any, result: Any) -> Steps[None]:
        # A stream has no result, and ends in the same way if it is closed before its first item.
        yield from self._settle(ticket, has_reply=result is not NO_RESULT)
        yield from Quota.on_success(self, ticket[0], result) or ()

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None]:
        yield from self._settle(ticket, has_reply=False)
        yield from Quota.on_error(self, ticket[0], error) or ()

    def _settle(self, ticket: Any, has_reply: bool) -> Steps[None]:
        """Charge the last attempt's usage, or its estimate, if the caller has got anything."""
        reservation, request, entry = ticket
        usage = request._usages[-1] if request._usages else None
        # The reply may be from a fallback of the spare.
        has_reply = has_reply and usage is not None and not (usage.is_running or usage.has_failed)
        try:
            if usage is None or not (has_reply or usage.is_delivered):
                yield from self.settle_ticket(reservation, 0) or ()
            elif usage.tokens is not None:
                yield from self.settle_ticket(reservation, usage.tokens) or ()
        finally:
            _UNSETTLED.pop(entry, None)
