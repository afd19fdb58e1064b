"""`@rate_limit`: a decorator with which users put a rate limit on one Django view.

`RouteLimiter` makes the decision, as it does for Flask and FastAPI. It returns either a 429
response (a `Problem`), or the `RateLimit` headers to add to the view's own response. A `Quota` is a
rate limiter, or its view for one key.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

from asgiref.sync import iscoroutinefunction

from seawall.core.waits import Steps, block, wait
from seawall.django.middleware import response_for
from seawall.policies.limiter.quota import Quota
from seawall.web.http import WSGIHead
from seawall.web.middleware.route import RouteKeywords, RouteLimiter

F = TypeVar("F", bound=Callable[..., Any])


def rate_limit(*limiters: Quota | str, **options: Unpack[RouteKeywords]) -> Callable[[F], F]:
    """Return a decorator for a plain or async view, which answers 429 over the limit.

    A request takes a permit from all of `limiters`, or from none. A `key` function finds Django's
    request in `request.raw["django.request"]`.
    """
    route = RouteLimiter(*limiters, **options)

    def admit(request: Any) -> Steps[Any]:
        return route.admit(WSGIHead({**request.META, "django.request": request}))

    def decorate(view: F) -> F:
        def limited(request: Any, *args: Any, **kwargs: Any) -> Any:
            problem, headers = block(admit(request))
            if problem is not None:
                return response_for(problem)
            return _with_headers(view(request, *args, **kwargs), headers)

        async def limited_async(request: Any, *args: Any, **kwargs: Any) -> Any:
            problem, headers = await wait(admit(request))
            if problem is not None:
                return response_for(problem)
            return _with_headers(await view(request, *args, **kwargs), headers)

        wrapper = limited_async if iscoroutinefunction(view) else limited
        return cast(F, functools.wraps(view)(wrapper))

    return decorate


def _with_headers(response: Any, headers: Any) -> Any:
    for name, value in dict(headers).items():
        # These fields are lists, and another limit on the same view may have added to them.
        response[name] = f"{response[name]}, {value}" if name in response else value
    return response
