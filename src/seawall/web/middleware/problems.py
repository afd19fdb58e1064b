"""Refusals and time-outs as HTTP responses, with a problem+json body (RFC 9457)."""

import json
import math
from http import HTTPStatus
from typing import NamedTuple

from seawall.core import classify
from seawall.core.durations import DAY, SECOND
from seawall.core.errors import Rejected, RequestNotPermitted, StoreUnavailable, TimeLimitExceeded
from seawall.core.log import Throttle, log

_MAX_WAIT = 365 * DAY // SECOND
_MAX_CAUSES = 100
_THROTTLE = Throttle(per_minute=60)
# Of a group's statuses, the one that comes first here is the answer.
_DETAILS = {
    HTTPStatus.GATEWAY_TIMEOUT: "The request took too long.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The request cannot be served now.",
    HTTPStatus.TOO_MANY_REQUESTS: "The rate limit has been reached.",
    HTTPStatus.REQUEST_TIMEOUT: "The request's body did not arrive in time.",
}


class Problem(NamedTuple):
    """A response, in the order in which Flask, Django and Starlette all take its parts."""

    body: bytes
    status: int
    headers: dict[str, str]


def problem_for(error: BaseException) -> Problem:
    """429 for a rate limiter's refusal, 503 for any other or a store outage, 504 for a time-out.

    `error` may be a group of those. The response names no policy, because the names describe the
    inside of the service.
    """
    if (problem := find_problem(error)) is None:
        raise TypeError(f"a {type(error).__name__} is neither a refusal nor a time-out")
    return problem


def find_problem(error: BaseException) -> Problem | None:
    """Like `problem_for`, but returns `None` for an error that is the application's to report."""
    leaves = list(classify.leaves(error))
    statuses = {_status_for(leaf) for leaf in leaves}
    if None in statuses:
        return None
    for leaf in leaves:
        # Policies count their own refusals, but this would leave no trace.
        if isinstance(leaf, StoreUnavailable) and (more := _THROTTLE.admit(None)) is not None:
            log.warning("a request was answered with 503: %s%s", leaf, more)
    waits = (classify.requested_wait(leaf) for leaf in leaves if classify.is_refusal(leaf))
    status = next(each for each in _DETAILS if each in statuses)
    return problem_of(status, max((wait or 0 for wait in waits), default=0))


def _status_for(error: BaseException) -> HTTPStatus | None:
    if isinstance(error, TimeLimitExceeded):
        return HTTPStatus.GATEWAY_TIMEOUT
    if isinstance(error, StoreUnavailable):
        return HTTPStatus.SERVICE_UNAVAILABLE
    if not classify.is_refusal(error):
        return None
    # An SDK wraps the refusal of a protected client in an error of its own.
    for _ in range(_MAX_CAUSES):
        if isinstance(error, Rejected) or error.__cause__ is None:
            break
        error = error.__cause__
    is_limit = isinstance(error, RequestNotPermitted)
    return HTTPStatus.TOO_MANY_REQUESTS if is_limit else HTTPStatus.SERVICE_UNAVAILABLE


def problem_of(status: HTTPStatus, wait: float = 0) -> Problem:
    """The response with this status, which asks the client to `wait` that many seconds."""
    # Rounded up, so that a client that does as it is told is not refused again.
    seconds = max(math.ceil(min(wait, _MAX_WAIT)), 1)
    fields = {"type": "about:blank", "title": status.phrase, "status": status.value}
    body = json.dumps({**fields, "detail": _DETAILS[status], "retry_after": seconds}).encode()
    headers = {
        "Content-Type": "application/problem+json",
        "Content-Length": str(len(body)),
        "Retry-After": str(seconds),
        "Cache-Control": "no-store",
    }
    return Problem(body, status.value, headers)
