"""Refusals and time-outs as HTTP responses, with a problem+json body (RFC 9457)."""

import json
import math
from http import HTTPStatus
from typing import NamedTuple

from seawall.core.durations import DAY, SECOND
from seawall.core.errors import Rejected, RequestNotPermitted, StoreUnavailable, TimeLimitExceeded
from seawall.core.log import log

ANSWERED = (Rejected, StoreUnavailable, TimeLimitExceeded)

_LONGEST_WAIT = 365 * DAY // SECOND


class Problem(NamedTuple):
    """A response, in the order in which Flask, Django and Starlette all take its parts."""

    body: bytes
    status: int
    headers: dict[str, str]


def problem_for(error: Rejected | StoreUnavailable | TimeLimitExceeded) -> Problem:
    """429 for a rate limiter's refusal, 503 for any other or a store outage, 504 for a time-out.

    The response names no policy, because the names describe the inside of the service.
    """
    if isinstance(error, RequestNotPermitted):
        status, detail = HTTPStatus.TOO_MANY_REQUESTS, "The rate limit has been reached."
    elif isinstance(error, Rejected | StoreUnavailable):
        status, detail = HTTPStatus.SERVICE_UNAVAILABLE, "The request cannot be served now."
    elif isinstance(error, TimeLimitExceeded):
        status, detail = HTTPStatus.GATEWAY_TIMEOUT, "The request took too long."
    else:
        raise TypeError(f"a {type(error).__name__} is neither a refusal nor a time-out")
    if isinstance(error, StoreUnavailable):
        # Policies count their own refusals, but this would leave no trace.
        log.warning("a request was answered with 503: %s", error)
    asked = error.retry_after if isinstance(error, Rejected) else None
    # Rounded up, so that a client that does as it is told is not refused again.
    seconds = max(math.ceil(min(asked or 0, _LONGEST_WAIT)), 1)
    fields = {"type": "about:blank", "title": status.phrase, "status": status.value}
    body = json.dumps({**fields, "detail": detail, "retry_after": seconds}).encode()
    headers = {
        "Content-Type": "application/problem+json",
        "Content-Length": str(len(body)),
        "Retry-After": str(seconds),
        "Cache-Control": "no-store",
    }
    return Problem(body, status.value, headers)
