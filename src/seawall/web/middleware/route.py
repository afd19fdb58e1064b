"""`RouteLimiter`: a rate limit on one route, as opposed to middleware for a whole application.

The `rate_limit` helpers for FastAPI, Flask and Django each wrap this class. It supports only rate
limiters, because they need no report when the response ends.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypedDict, Unpack

from seawall import config
from seawall.core.errors import ConfigError, RequestNotPermitted
from seawall.core.settings import Boolean
from seawall.core.waits import Steps
from seawall.policies.limiter.quota import Quota
from seawall.policies.pipeline import Pipeline
from seawall.web.http import RequestHead
from seawall.web.middleware.base import RequestLimits
from seawall.web.middleware.limits import Limit
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.problems import Problem, problem_for
from seawall.web.middleware.request import Incoming


class RouteKeywords(TypedDict, total=False):
    """The options of a route's rate limit. They mean what they do for `Limit` and middleware."""

    key: Callable[[Incoming], object] | Literal["client"] | None
    trusted_proxies: str | Iterable[str] | None
    forwarded_header: str
    rate_limit_headers: bool
    registry: "config.Registry | None"


class Admission(NamedTuple):
    """The `problem` to answer with, or else the `headers` to add to the route's own response."""

    problem: Problem | None
    headers: dict[str, str]


class RouteLimiter(RequestLimits):
    """Admits the requests of one route. A rate limiter's permit needs no release afterwards."""

    def __init__(self, *limiters: Quota | str, **options: Unpack[RouteKeywords]) -> None:
        if not limiters or not all(isinstance(each, Quota | str) for each in limiters):
            raise ConfigError(
                "rate_limit takes rate limiters or their names, as in @rate_limit(limiter). Give "
                "other policies to the middleware, or decorate the function with them"
            )
        registry = options.get("registry") or config
        guards = [
            registry.protect(each, kinds="rate_limiter") if isinstance(each, str) else each
            for each in limiters
        ]
        limit = Limit(Pipeline(*guards), key=options.pop("key", None))
        sends_headers = options.pop("rate_limit_headers", True)
        self._sends_headers = Boolean().check("rate_limit_headers", sends_headers)
        super().__init__(limit, **options)  # type: ignore[misc]

    def admit(self, head: RequestHead) -> Steps[Admission]:
        """Take the request's permits."""
        request = Incoming(head, self._proxies)
        permits = RequestPermits(self._plan(request))
        try:
            yield from permits.acquire(request)
        except RequestNotPermitted as error:
            problem = problem_for(error)
            return Admission(problem._replace(headers={**problem.headers, **permits.headers}), {})
        return Admission(None, permits.headers)
