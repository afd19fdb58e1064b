"""`rate_limit`: a rate limit on one route or router of a FastAPI application.

Users add it to a route's `dependencies`. `RouteLimiter` does the work.
"""

import json
from typing import Any, Unpack

from fastapi import Depends, HTTPException, Response, params
from fastapi.requests import HTTPConnection

from seawall.core.waits import wait
from seawall.policies.limiter.quota import Quota
from seawall.web.http import ASGIHead, Message
from seawall.web.middleware.route import RouteKeywords, RouteLimiter

__all__ = ["rate_limit"]

# Where the result of `key=Depends(...)` is put, in a copy of the scope.
_KEY = "seawall.key"


def rate_limit(*limiters: Quota | str, **options: Unpack[RouteKeywords]) -> Any:
    """Return a dependency that answers 429 over the limit: `dependencies=[rate_limit(limiter)]`.

    A request takes a permit from all of `limiters`, or from none. WebSockets are not limited.

    `key` may also be `Depends(function)`. The key is then the result of that dependency, such as
    the id of the tenant that has signed in.
    """
    dependency: Any = options.get("key")
    if has_dependency := isinstance(dependency, params.Depends):
        options["key"] = lambda request: request.raw[_KEY]
    route = RouteLimiter(*limiters, **options)

    async def admit(connection: HTTPConnection, response: Response) -> None:
        await take_permits(connection.scope, response)

    async def admit_by_key(
        connection: HTTPConnection, response: Response, key: Any = dependency
    ) -> None:
        await take_permits({**connection.scope, _KEY: key}, response)

    async def take_permits(scope: Message, response: Response) -> None:
        if scope["type"] != "http":
            return
        problem, headers = await wait(route.admit(ASGIHead(scope)))
        if problem is not None:
            # The application's handler of `HTTPException` writes the body.
            headers = {k: v for k, v in problem.headers.items() if not k.startswith("Content-")}
            raise HTTPException(problem.status, json.loads(problem.body)["detail"], headers)
        for name, value in headers.items():
            response.headers.append(name, value)

    return Depends(admit_by_key if has_dependency else admit)
