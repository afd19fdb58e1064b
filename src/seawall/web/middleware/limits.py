"""`Limit`: says which policies the middleware applies to which requests.

Users pass limits to `ASGIMiddleware` or `WSGIMiddleware`. For example, `Limit(limiter,
path="/login", methods="POST", key="client")` gives each client its own rate of login attempts. The
private methods are for the middleware.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Literal

from seawall.core.errors import ConfigError
from seawall.core.guard import Guard
from seawall.core.settings import Function
from seawall.web.middleware.paths import PathPattern
from seawall.web.middleware.request import Incoming


class Limit:
    """Applies `policies` to the requests that match `path` and `methods`. By default, all match.

    `policies` is a policy, a pipeline, or a name in the configuration.

    With `key`, each rate limiter counts every key separately. `"client"` uses the client's IP
    address. A function takes the request and returns any other key, or `None` to use the address.
    """

    def __init__(
        self,
        policies: Guard | str,
        /,
        *,
        path: str = "/*",
        methods: str | Iterable[str] | None = None,
        key: Callable[[Incoming], object] | Literal["client"] | None = None,
    ) -> None:
        if not isinstance(policies, Guard | str):
            raise ConfigError(
                f"expected a policy, a pipeline or a name, not a {type(policies).__name__}"
            )
        if isinstance(key, str) and key != "client":
            raise ConfigError(f"key is {key!r}, but must be 'client' or a function of the request")
        if key not in (None, "client"):
            Function("request").check("key", key)
        self._policies = policies
        self._path = PathPattern(path)
        self._methods = None if methods is None else _method_set(methods)
        self._key = key

    def _matches(self, method: str, segments: list[str]) -> bool:
        return (self._methods is None or method in self._methods) and self._path.matches(segments)

    def _key_of(self, request: Incoming) -> str:
        key = self._key(request) if callable(self._key) else None
        if key is None or key == "":
            return f"client:{request._client_key()}"
        if key is request:
            raise TypeError(
                "the key function returned the request itself. If it is a FastAPI dependency, "
                "write rate_limit(limiter, key=Depends(function))"
            )
        if type(key).__str__ is object.__str__ and type(key).__repr__ is object.__repr__:
            # The default text is the object's address, so each request would get a new key.
            raise TypeError(f"a key must be text or a number, not a {type(key).__name__}")
        # Keys come from the client. They can be long, and are often credentials, so only a hash is
        # kept.
        digest = hashlib.blake2b(str(key).encode(errors="backslashreplace"), digest_size=16)
        return f"key:{digest.hexdigest()}"


def _method_set(methods: str | Iterable[str]) -> frozenset[str]:
    listed = [methods] if isinstance(methods, str) else list(methods)
    if not listed or not all(isinstance(each, str) and each.isalpha() for each in listed):
        raise ConfigError(f"methods is {methods!r}, but must be like 'POST' or ['GET', 'PUT']")
    names = frozenset(each.upper() for each in listed)
    # Frameworks answer HEAD by running the handler for GET.
    return names | {"HEAD"} if "GET" in names else names
