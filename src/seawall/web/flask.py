"""`rate_limit`: a rate limit on one view of a Flask application.

Users decorate a view with it. `RouteLimiter` does the work.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

from flask import after_this_request, current_app, request

from seawall.core.waits import block
from seawall.policies.limiter.quota import Quota
from seawall.web.http import WSGIHead
from seawall.web.middleware.route import RouteKeywords, RouteLimiter

__all__ = ["rate_limit"]

F = TypeVar("F", bound=Callable[..., Any])


def rate_limit(*limiters: Quota | str, **options: Unpack[RouteKeywords]) -> Callable[[F], F]:
    """Return a decorator for a view, which answers 429 over the limit. Put it below `@app.route`.

    A request takes a permit from all of `limiters`, or from none.
    """
    route = RouteLimiter(*limiters, **options)

    def decorate(view: F) -> F:
        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            problem, headers = block(route.admit(WSGIHead(request.environ)))
            if problem is not None:
                return problem

            @after_this_request
            def add_headers(response: Any) -> Any:
                response.headers.extend(headers)
                return response

            return current_app.ensure_sync(view)(*args, **kwargs)

        return cast(F, limited)

    return decorate
