"""What the two kinds of middleware share: their arguments, and the plan for a request."""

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
from seawall.core.settings import Function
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


class Middleware(Generic[A]):
    def __init__(
        self,
        app: A,
        *limits: Limit | Guard | str,
        exempt: str | Iterable[str] = (),
        priority: Callable[[Incoming], priorities.Priority | str | None] | None = None,
        trusted_proxies: str | Iterable[str] | None = None,
        forwarded_header: str = "X-Forwarded-For",
        problem_headers: Callable[[Incoming], Mapping[str, str] | None] | None = None,
        registry: "config.Registry | None" = None,
    ) -> None:
        """Apply every limit that matches a request, in the order given.

        A policy, a pipeline or a name applies to all requests. Paths in `exempt` meet no limit.
        `priority` tells adaptive bulkheads, here and in the application, whom to refuse first.
        `forwarded_header` is believed only when it comes from one of `trusted_proxies`, which
        a limit with `key="client"` requires: `[]` says that there is no proxy. `problem_headers`
        returns more headers, such as CORS's, for the responses that the middleware makes itself.
        """
        if not callable(app) or isinstance(app, Guard):
            raise ConfigError("the first argument of the middleware must be the application")
        if priority is not None:
            Function("request").check("priority", priority)
        if problem_headers is not None:
            Function("request").check("problem_headers", problem_headers)
        self.app = app
        self._problem_headers = problem_headers
        self._priority = priority
        self._exempt = [
            PathPattern(each) for each in ([exempt] if isinstance(exempt, str) else exempt)
        ]
        self._proxies = Proxies(trusted_proxies, forwarded_header)
        self._limits: list[tuple[Limit, Guard]] = []
        # One for each set of limits that can match together, with the layers it was made from.
        self._plans: dict[
            tuple[tuple[int, bool], ...], tuple[list[Sequence[Guard]], RequestPlan]
        ] = {}
        for each in limits:
            limit = each if isinstance(each, Limit) else Limit(each)
            guard = limit._policies
            if isinstance(guard, str):
                guard = (registry or config).protect(guard)
            if isinstance(guard, NamedPipeline):
                # Or a retry that someone adds under this name would fail every request.
                guard.add_layer_check(partial(_checked_layers, limit))
            elif not (isinstance(guard, Pipeline) and guard.late_members):
                _checked_layers(limit, guard.layers())
            if limit._key == "client" and trusted_proxies is None:
                raise ConfigError(
                    'key="client" needs trusted_proxies, because behind a proxy all clients have '
                    "its address and would share one limit. Give the middleware your proxies, as "
                    'in trusted_proxies="10.0.0.0/8", or trusted_proxies=[] if there are none.'
                )
            self._limits.append((limit, guard))

    def _priority_of(self, request: Incoming) -> AbstractContextManager[None]:
        level = None if self._priority is None else self._priority(request)
        return nullcontext() if level is None else priorities.priority(level)

    def _problem(
        self, request: Incoming, permits: RequestPermits, error: Exception
    ) -> Problem | None:
        """The middleware's own response to `error`, if it has one."""
        if permits.upload_timed_out:
            problem = problem_of(HTTPStatus.REQUEST_TIMEOUT)
        elif (found := find_problem(error)) is not None:
            problem = found
        else:
            return None
        extra = self._problem_headers and self._problem_headers(request)
        return problem._replace(headers={**(extra or {}), **problem.headers})

    def _plan(self, request: Incoming) -> RequestPlan:
        segments = segments_of(request.path)
        # Each matching limit, and whether the request has to take its permits.
        matching: tuple[tuple[int, bool], ...] = ()
        if not any(pattern.matches(segments) for pattern in self._exempt):
            is_preflight = request._is_preflight()
            matching = tuple(
                (index, not is_preflight or limit._methods is not None)
                for index, (limit, _) in enumerate(self._limits)
                if limit._covers(request.method, segments)
            )
        # Reloading the configuration can change the layers that a name stands for.
        sources = [self._limits[index][1].layers() for index, _ in matching]
        known = self._plans.get(matching)
        if known is None or known[0] != sources:
            layers = [
                layer
                for (index, pays), source in zip(matching, sources, strict=True)
                for layer in _checked_layers(self._limits[index][0], source)
                if pays or isinstance(layer, TimeLimiter)
            ]
            known = self._plans[matching] = sources, _plan_of(layers)
        return known[1]


def _plan_of(layers: Sequence[Guard]) -> RequestPlan:
    timers = tuple(layer for layer in layers if isinstance(layer, TimeLimiter))
    # A request that waits holds one of the server's threads or connections.
    rest: Sequence[Guard] = [
        layer.without_default_wait() if isinstance(layer, Quota) else layer
        for layer in layers
        if isinstance(layer, Gate)
    ]
    gates = []
    while rest and isinstance(rest[0], Gate):
        gate, rest = rest[0].merge_adjacent(rest[1:])
        gates.append(gate)
    return RequestPlan(tuple(gates), timers)


def _checked_layers(limit: Limit, layers: Sequence[Guard]) -> list[Guard]:
    """The layers of a limit, with its key applied."""
    for layer in layers:
        if not isinstance(layer, Gate | TimeLimiter) or layer.repeats_calls or layer.offloads_calls:
            raise ConfigError(
                f"a {type(layer).__name__} cannot guard an incoming request, which the server runs "
                "once. Use time limiters and gates: rate limiters, bulkheads and circuit breakers."
            )
    if limit._key is None:
        return list(layers)
    if not any(isinstance(layer, Quota) for layer in layers):
        raise ConfigError("a limit with a key needs a rate limiter, since only those count by key")
    return [each.keyed_by(limit._key_of) if isinstance(each, Quota) else each for each in layers]
