"""Turns rejections and timeouts into HTTP responses with a problem+json body (RFC 9457).

The middleware uses this when a policy rejects a request, or when the application lets such an error
through. Users call `problem_for` in their own error handlers. A *rejection* is the error of a
policy that did not let a call run, such as an open breaker. It is *inbound* if the policy limits
incoming requests, and not the application's calls to a dependency.
"""

import json
import math
from http import HTTPStatus
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.core.durations import DAY, SECOND
from seawall.core.errors import Rejected, RequestNotPermitted, StoreUnavailable, TimeLimitExceeded
from seawall.core.log import Throttle, log
from seawall.web.http import response_start

_MAX_WAIT = 365 * DAY // SECOND
_MAX_CAUSES = 100
_INBOUND = "seawall_inbound"
_THROTTLE = Throttle(per_minute=60)
# If the errors in a group have different statuses, the first one here is used.
_DETAILS = {
    HTTPStatus.GATEWAY_TIMEOUT: "The request took too long.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The request cannot be served now.",
    HTTPStatus.TOO_MANY_REQUESTS: "The rate limit has been reached.",
    HTTPStatus.REQUEST_TIMEOUT: "The request's body did not arrive in time.",
}


class Problem(NamedTuple):
    """An error response, which an error handler of Flask, FastAPI or Starlette can return.

    Its fields are in the order that the frameworks' response classes take them.
    """

    body: bytes
    status: int
    headers: dict[str, str]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Send the response, as an ASGI application."""
        await send(response_start(self.status, self.headers.items()))
        await send({"type": "http.response.body", "body": self.body})


def problem_for(error: BaseException, *, inbound: bool = False) -> Problem:
    """Return the HTTP response for a rejection, a store outage or a timeout, or a group of them.

    The status is 504 for a timeout, and otherwise 503. It is 429 only if a rate limiter of incoming
    requests rejected this one: a client is not at fault when the service has used up its own quota
    with a dependency. Pass `inbound=True` if your own code has applied such a limiter. A limiter
    that rejects a request because its store is unavailable always gives 503.

    The response does not name the policy, because names reveal the service's internals. Raises
    `TypeError` for any other error.
    """
    if (problem := find_problem(error, inbound=inbound)) is None:
        raise TypeError(f"a {type(error).__name__} is neither a rejection nor a timeout")
    return problem


def mark_inbound(error: RequestNotPermitted) -> None:
    """Record that `error` rejected an incoming request, and not a call to a dependency."""
    vars(error)[_INBOUND] = True


def find_problem(error: BaseException, *, inbound: bool = False) -> Problem | None:
    """Like `problem_for`, but returns `None` for any other error."""
    leaves = list(classify.leaves(error))
    statuses = {_status_for(leaf, inbound) for leaf in leaves}
    if None in statuses:
        return None
    for leaf in leaves:
        # Policies count their own rejections, but nothing else would record this error.
        if isinstance(leaf, StoreUnavailable) and (suffix := _THROTTLE.admit(None)) is not None:
            log.warning("a request was answered with 503: %s%s", leaf, suffix)
    waits = (classify.requested_wait(leaf) for leaf in leaves if classify.is_rejection(leaf))
    status = next(each for each in _DETAILS if each in statuses)
    return problem_of(status, max((wait or 0 for wait in waits), default=0))


def _status_for(error: BaseException, inbound: bool) -> HTTPStatus | None:
    if isinstance(error, TimeLimitExceeded):
        return HTTPStatus.GATEWAY_TIMEOUT
    if isinstance(error, StoreUnavailable):
        return HTTPStatus.SERVICE_UNAVAILABLE
    if not classify.is_rejection(error):
        return None
    # An SDK may wrap a policy's rejection in its own error.
    for _ in range(_MAX_CAUSES):
        if isinstance(error, Rejected) or error.__cause__ is None:
            break
        error = error.__cause__
    if isinstance(error.__cause__, StoreUnavailable):
        return HTTPStatus.SERVICE_UNAVAILABLE
    is_limit = isinstance(error, RequestNotPermitted) and (inbound or _INBOUND in vars(error))
    return HTTPStatus.TOO_MANY_REQUESTS if is_limit else HTTPStatus.SERVICE_UNAVAILABLE


def problem_of(status: HTTPStatus, wait: float = 0) -> Problem:
    """Return the response with this status. It asks the client to retry after `wait` seconds."""
    # Rounded up, so that a client that waits this long is not rejected again.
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
