"""The base classes of the web middleware, which choose the policies for each request.

`RequestLimits` checks the user's arguments, and matches requests against them. The gRPC
interceptors and the limits on single routes extend it. `Middleware` adds the error responses, for
ASGI and WSGI.

- A `Limit` pairs some policies with the paths and methods that they apply to. Its *layers* are
  those policies, one by one.
- A *plan* is the gates and time limiters of all the limits that match one request.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from seawall import config
from seawall.config.named_pipeline import NamedPipeline
from seawall.core.errors import ConfigError
from seawall.core.gate import Gate
from seawall.core.guard import Guard
from seawall.core.settings import Boolean, Function
from seawall.policies.adaptive import priorities
from seawall.policies.limiter.quota import Quota
from seawall.policies.pipeline import Pipeline
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.limits import Limit
from seawall.web.middleware.paths import PathPattern, segments_of
from seawall.web.middleware.permits import RequestPermits, RequestPlan
from seawall.web.middleware.problems import Problem, find_problem, problem_of
from seawall.web.middleware.proxies import Proxies
from seawall.web.middleware.request import Incoming

A = TypeVar("A", bound=Callable[..., Any])


class RequestLimits:
    """Holds the limits, and finds the gates and time limiters that apply to each request."""

    # Whether responses get `RateLimit` headers. A subclass for HTTP sets it.
    _sends_headers = False

    def __init__(
        self,
        *limits: Limit | Guard | str,
        exempt: str | Iterable[str] = (),
        priority: Callable[[Incoming], priorities.Priority | str | None] | None = None,
        trusted_proxies: str | Iterable[str] | None = None,
        forwarded_header: str = "X-Forwarded-For",
        registry: "config.Registry | None" = None,
    ) -> None:
        """Apply every limit that matches a request, in the order given.

        `ASGIMiddleware` explains the arguments. The path of a gRPC call is
        `/package.Service/Method`, and its headers are its metadata.
        """
        if priority is not None:
            Function("request").check("priority", priority)
        self._priority = priority
        self._exempt = [
            PathPattern(each) for each in ([exempt] if isinstance(exempt, str) else exempt)
        ]
        self._proxies = Proxies(trusted_proxies, forwarded_header)
        self._limits: list[tuple[Limit, Guard]] = []
        # A cache of plans, by the set of limits that match. Each is kept with the layers that it
        # was built from.
        self._plans: dict[
            tuple[tuple[int, bool], ...], tuple[list[Sequence[Guard]], RequestPlan]
        ] = {}
        for each in limits:
            limit = each if isinstance(each, Limit) else Limit(each)
            guard = limit._policies
            if isinstance(guard, str):
                guard = (registry or config).protect(guard)
            if isinstance(guard, NamedPipeline):
                # Check each reload too. A retry that is added under this name would otherwise fail
                # every request.
                guard.add_layer_check(partial(_checked_layers, limit))
            elif not (isinstance(guard, Pipeline) and guard.late_members):
                _checked_layers(limit, guard.layers())
            if limit._key == "client" and trusted_proxies is None:
                raise ConfigError(
                    'key="client" needs trusted_proxies, because behind a proxy all clients have '
                    "its address and would share one limit. List your proxies, as "
                    'in trusted_proxies="10.0.0.0/8", or trusted_proxies=[] if there are none.'
                )
            self._limits.append((limit, guard))

    def _priority_of(self, request: Incoming) -> AbstractContextManager[None]:
        level = None if self._priority is None else self._priority(request)
        return nullcontext() if level is None else priorities.priority(level)

    def _plan(self, request: Incoming) -> RequestPlan:
        """Return the gates and time limiters for this request, from the cache if possible."""
        segments = segments_of(request.path)
        # The index of each matching limit, and whether the request must take its permits.
        matching: tuple[tuple[int, bool], ...] = ()
        if not any(pattern.matches(segments) for pattern in self._exempt):
            is_preflight = request._is_preflight()
            matching = tuple(
                (index, not is_preflight or limit._methods is not None)
                for index, (limit, _) in enumerate(self._limits)
                if limit._matches(request.method, segments)
            )
        # Reloading the configuration can change the layers that a name stands for.
        sources = [self._limits[index][1].layers() for index, _ in matching]
        cached = self._plans.get(matching)
        if cached is None or cached[0] != sources:
            layers = [
                layer
                for (index, needs_permits), source in zip(matching, sources, strict=True)
                for layer in _checked_layers(self._limits[index][0], source)
                if needs_permits or isinstance(layer, TimeLimiter)
            ]
            cached = self._plans[matching] = sources, _plan_of(layers, self._sends_headers)
        return cached[1]


class Middleware(RequestLimits, Generic[A]):
    """Limits in front of an application, and the responses to their rejections."""

    def __init__(
        self,
        app: A,
        *limits: Limit | Guard | str,
        exempt: str | Iterable[str] = (),
        priority: Callable[[Incoming], priorities.Priority | str | None] | None = None,
        trusted_proxies: str | Iterable[str] | None = None,
        forwarded_header: str = "X-Forwarded-For",
        problem_headers: Callable[[Incoming], Mapping[str, str] | None] | None = None,
        rate_limit_headers: bool = True,
        registry: "config.Registry | None" = None,
    ) -> None:
        """Apply every limit that matches a request, in the order given.

        A bare policy, pipeline or name applies to all requests. No limit applies to the paths in
        `exempt`.

        `priority(request)` tells adaptive bulkheads which requests to reject first. This includes
        the bulkheads inside the application.

        `forwarded_header` is used only if the request comes from one of `trusted_proxies`. A limit
        with `key="client"` requires `trusted_proxies`; pass `[]` if there is no proxy.

        `problem_headers(request)` returns extra headers, such as CORS headers, for the error
        responses that the middleware sends.

        With `rate_limit_headers`, responses tell the client how much of its rate limits is left.
        """
        if not callable(app) or isinstance(app, Guard):
            raise ConfigError("the first argument of the middleware must be the application")
        if problem_headers is not None:
            Function("request").check("problem_headers", problem_headers)
        self.app = app
        self._problem_headers = problem_headers
        self._sends_headers = Boolean().check("rate_limit_headers", rate_limit_headers)
        super().__init__(
            *limits,
            exempt=exempt,
            priority=priority,
            trusted_proxies=trusted_proxies,
            forwarded_header=forwarded_header,
            registry=registry,
        )

    def _problem(
        self, request: Incoming, permits: RequestPermits, error: Exception
    ) -> Problem | None:
        """Return the middleware's response to `error`, or `None` if the server must report it."""
        if permits.upload_timed_out:
            problem = problem_of(HTTPStatus.REQUEST_TIMEOUT)
        elif (found := find_problem(error)) is not None:
            problem = found
        else:
            return None
        extra = self._problem_headers and self._problem_headers(request)
        return problem._replace(headers={**(extra or {}), **problem.headers, **permits.headers})


def _plan_of(layers: Sequence[Guard], sends_headers: bool) -> RequestPlan:
    time_limiters = tuple(layer for layer in layers if isinstance(layer, TimeLimiter))
    # Do not wait by default: a waiting request holds one of the server's threads or connections.
    rest: Sequence[Guard] = [
        layer.without_default_wait() if isinstance(layer, Quota) else layer
        for layer in layers
        if isinstance(layer, Gate)
    ]
    quotas = tuple(layer for layer in rest if sends_headers and isinstance(layer, Quota))
    gates = []
    while rest and isinstance(rest[0], Gate):
        gate, rest = rest[0].merge_adjacent(rest[1:])
        gates.append(gate)
    return RequestPlan(tuple(gates), time_limiters, quotas)


def _checked_layers(limit: Limit, layers: Sequence[Guard]) -> list[Guard]:
    """Return a limit's layers with its key applied. Raises `ConfigError` for an unusable layer."""
    for layer in layers:
        if not isinstance(layer, Gate | TimeLimiter) or layer.repeats_calls or layer.offloads_calls:
            raise ConfigError(
                f"a {type(layer).__name__} cannot guard an incoming request, which the server runs "
                "once. Use time limiters and gates: rate limiters, bulkheads and circuit breakers."
            )
    if limit._key is None:
        return list(layers)
    if not any(isinstance(layer, Quota) for layer in layers):
        raise ConfigError(
            "a limit with a key needs a rate limiter, because the key applies only to those. "
            "For a breaker or a bulkhead, use its keyed_by"
        )
    return [each.keyed_by(limit._key_of) if isinstance(each, Quota) else each for each in layers]
