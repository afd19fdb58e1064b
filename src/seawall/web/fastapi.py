"""`rate_limit`: a rate limit on one route or router of a FastAPI application.

Users add it to a route's `dependencies`. `RouteLimiter` does the work.
"""

import json
from typing import Any, Unpack

from fastapi import Depends, HTTPException, Response
from fastapi.requests import HTTPConnection

from seawall.core.waits import wait
from seawall.policies.limiter.quota import Quota
from seawall.web.http import ASGIHead
from seawall.web.middleware.route import RouteKeywords, RouteLimiter

__all__ = ["rate_limit"]


def rate_limit(*limiters: Quota | str, **options: Unpack[RouteKeywords]) -> Any:
    """Return a dependency that answers 429 over the limit: `dependencies=[rate_limit(limiter)]`.

    A request takes a permit from all of `limiters`, or from none. WebSockets are not limited.
    """
    route = RouteLimiter(*limiters, **options)

    async def admit(connection: HTTPConnection, response: Response) -> None:
        if connection.scope["type"] != "http":
            return
        problem, headers = await wait(route.admit(ASGIHead(connection.scope)))
        if problem is not None:
            # The application's handler of `HTTPException` writes the body.
            headers = {k: v for k, v in problem.headers.items() if not k.startswith("Content-")}
            raise HTTPException(problem.status, json.loads(problem.body)["detail"], headers)
        for name, value in headers.items():
            response.headers.append(name, value)

    return Depends(admit)
