"""The actuator's authentication and authorization: who may read, and who may change things.

`Actuator` calls `Access.admit` for every request. To *act* is to change something, with a POST. A
caller with `token` may read and act. A caller with `read_token` may only read, and sees less.
"""

import hmac
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from seawall.core.errors import ConfigError
from seawall.core.log import log
from seawall.core.redaction import Secret, revealed
from seawall.core.waits import Steps
from seawall.web.actuator.messages import Awaited, HTTPError, Request


@dataclass(frozen=True, slots=True)
class AccessRequest:
    """The request that an `authorize` function receives.

    `acting` is true if the request would change something. It is also true when the actuator asks
    whether a reader may see error messages, arguments, inputs and results.

    `path` is relative to the mount point. The names in `headers` are in lower case. `client` is the
    address that the server saw.
    """

    method: str
    path: str
    headers: Mapping[str, str] = field(repr=False)
    client: str | None
    acting: bool
    #: The ASGI scope or the WSGI environ. Under `seawall.django.urls`, it has `"django.request"`.
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


AuthorizeResult: TypeAlias = str | bool | None
Authorize: TypeAlias = Callable[[AccessRequest], AuthorizeResult | Awaitable[AuthorizeResult]]

CHALLENGE = {"www-authenticate": 'Bearer realm="seawall"'}
UNAUTHORIZED = (
    401,
    "sign in, or send the actuator's token in the header 'Authorization: Bearer'",
    CHALLENGE,
)


class Access:
    """Checks a request against the two tokens, and then against the `authorize` function."""

    def __init__(
        self,
        token: str | Secret | None,
        read_token: str | Secret | None,
        authorize: Authorize | None,
    ) -> None:
        self._token, self._read_token = (
            _checked_token("token", token),
            _checked_token("read_token", read_token),
        )
        if self._token is not None and self._token == self._read_token:
            raise ConfigError("read_token must differ from token, or its holders could act")
        if authorize is not None and not callable(authorize):
            raise ConfigError("authorize must be a function that takes the request")
        self._authorize = authorize
        self.has_credentials = any(each is not None for each in (token, read_token, authorize))

    def identify(self, request: Request, *, acting: bool) -> Steps[str | None]:
        """Return the caller's name if the caller may read or, with `acting`, act. Else `None`."""
        if _from_another_origin(request):
            return None
        if _has_token(request, self._token):
            return "token"
        if not acting and _has_token(request, self._read_token):
            return "read token"
        if self._authorize is None:
            return None
        # `authorize` may look only at the method, so ask about a POST to learn whether a reader may
        # act.
        method = "POST" if acting and request.method in ("GET", "HEAD") else request.method
        access_request = AccessRequest(
            method, request.path, request.headers, request.client, acting, request.raw
        )
        try:
            decision = self._authorize(access_request)
            if inspect.isawaitable(decision):
                decision = yield Awaited(decision)
        except Exception as error:
            log.error("the actuator's authorize function raised %s", type(error).__name__)
            return None
        # Other truthy values do not count: one could be a framework's 403 response.
        if decision is True:
            return "authorized"
        return decision if isinstance(decision, str) and decision else None

    def admit(self, request: Request, *, acting: bool, anonymous: bool) -> Steps[None]:
        """Set the request's `caller` and `may_act`.

        Raises `HTTPError` for a caller without permission, unless the route is `anonymous`.
        """
        identify = self.identify if anonymous else self._require
        request.caller = yield from identify(request, acting=acting)
        request.may_act = request.caller is not None and (
            acting or (yield from self.identify(request, acting=True)) is not None
        )

    def _require(self, request: Request, *, acting: bool) -> Steps[str]:
        """Like `identify`, but raise a 401 or a 403 for a caller without permission."""
        caller = yield from self.identify(request, acting=acting)
        if caller is not None:
            return caller
        if _from_another_origin(request):
            raise HTTPError(403, "a page of another origin may not use the actuator")
        if acting and (yield from self.identify(request, acting=False)):
            raise HTTPError(403, "these credentials may read, but not act")
        raise HTTPError(*UNAUTHORIZED)


def _checked_token(name: str, token: object) -> bytes | None:
    if token is None:
        return None
    if not isinstance(token := revealed(token), str):
        raise ConfigError(f"{name} must be text, not {type(token).__name__}")
    # A secret that is read from a file usually ends in a line break, which no header can hold.
    if not token.strip() or not token.isascii():
        raise ConfigError(f"{name} must be non-empty ASCII text")
    return token.strip().encode()


def _has_token(request: Request, token: bytes | None) -> bool:
    """Return whether the request has this bearer token. The comparison takes constant time."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if token is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), token)


def _from_another_origin(request: Request) -> bool:
    """Return whether a web page of another origin made the browser send this request.

    Such a request has the user's cookies and address, so `authorize` might accept it.
    """
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    # Browsers leave `Sec-Fetch-Site` out on plain HTTP, so compare `Origin` with `Host`.
    try:
        return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
    except ValueError:
        return True
