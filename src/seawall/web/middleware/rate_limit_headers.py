"""Builds the response headers that tell a client how much of its rate limit is left.

The middleware adds them to each response. They follow draft-ietf-httpapi-ratelimit-headers-11:

    RateLimit-Policy: "100-per-60s";q=100;w=60
    RateLimit: "100-per-60s";r=42;t=7

Here 42 requests remain, and more are allowed within 7 seconds. A `Reservation` is what a rate
limiter returned when it admitted the request.

An item is named after its limit and period, because a limiter's own name reveals the service's
internals. Building the headers costs no round trip to a store.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from seawall.core.durations import SECOND, nanos
from seawall.core.errors import RequestNotPermitted, StoreUnavailable
from seawall.core.waits import block
from seawall.policies.limiter.permit_store import QUOTE, Reservation
from seawall.policies.limiter.quota import Quota

# The largest integer that a structured field may hold (RFC 9651).
_MAX_INTEGER = 10**15 - 1


class _Status(NamedTuple):
    """A client has `remaining` permits of `quota`, and gets more within `wait` nanoseconds."""

    quota: Quota
    remaining: int
    wait: int


def for_admitted(quotas: Sequence[Quota], reservations: Sequence[Reservation]) -> dict[str, str]:
    """Return the headers for a request that has one of `reservations` from each of `quotas`."""
    statuses = (_status(*pair) for pair in zip(quotas, reservations, strict=True))
    return _headers(each for each in statuses if each is not None)


def for_rejected(quotas: Sequence[Quota], error: RequestNotPermitted) -> dict[str, str]:
    """Return the headers for a request that one of `quotas` has rejected with `error`."""
    quota = next((each for each in quotas if each.limiter.name == error.policy), None)
    is_outage = isinstance(error.__cause__, StoreUnavailable)
    if quota is None or error.retry_after is None or is_outage:
        return {}
    return _headers([_Status(quota, 0, nanos(error.retry_after))])


def _status(quota: Quota, reservation: Reservation) -> _Status | None:
    """Returns `None` if the numbers are unknown, because the limiter's store is unavailable."""
    limiter, key = quota.limiter, reservation.key
    if limiter.store is not None:
        if reservation.available is None:
            return None
        # The store does not say when the next permit comes. It takes a period at most.
        return _Status(quota, reservation.available, nanos(limiter.settings.limit_refresh_period))
    remaining = max(block(limiter.permit_store.read(key)).available, 0)
    one_more = min(remaining + 1, limiter.settings.limit_for_period)
    return _Status(quota, remaining, block(limiter.permit_store.reserve(key, one_more, QUOTE)).wait)


def _headers(statuses: Iterable[_Status]) -> dict[str, str]:
    # Limiters with equal settings share a name. The client must obey the one with less left.
    policies: dict[str, str] = {}
    limits: dict[str, str] = {}
    for quota, remaining, wait in sorted(statuses, key=lambda each: each.remaining):
        settings = quota.limiter.settings
        # The draft counts in whole seconds, so any other period is scaled up.
        period = nanos(settings.limit_refresh_period)
        window = math.ceil(period / SECOND)
        limit = min(settings.limit_for_period * window * SECOND // period, _MAX_INTEGER)
        name, seconds = f'"{limit}-per-{window}s"', max(math.ceil(wait / SECOND), 1)
        policies.setdefault(name, f"{name};q={limit};w={window}")
        limits.setdefault(name, f"{name};r={min(max(remaining, 0), _MAX_INTEGER)};t={seconds}")
    if not limits:
        return {}
    return {
        "RateLimit-Policy": ", ".join(policies.values()),
        "RateLimit": ", ".join(limits.values()),
    }
