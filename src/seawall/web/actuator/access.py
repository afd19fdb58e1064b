"""Who may read, and who may act."""

import hmac
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from seawall.core.errors import ConfigError
from seawall.core.log import log
from seawall.core.waits import Steps
from seawall.web.actuator.messages import HTTPError, Request


@dataclass(frozen=True, slots=True)
class AccessRequest:
    """What `authorize` decides on. The names of `headers` are in lower case.

    `acting` is true when the request would change something, and when the actuator asks whether a
    reader may also see errors' text, arguments, inputs and results. `path` starts below the mount
    point, and `client` is the address that the server saw.
    """

    method: str
    path: str
    headers: Mapping[str, str] = field(repr=False)
    client: str | None
    acting: bool


AuthorizeResult: TypeAlias = str | bool | None
Authorize: TypeAlias = Callable[[AccessRequest], AuthorizeResult | Awaitable[AuthorizeResult]]

CHALLENGE = {"www-authenticate": 'Bearer realm="seawall"'}
UNAUTHORIZED = (401, "send the actuator's token in the header 'Authorization: Bearer'", CHALLENGE)


class _Awaited(NamedTuple):
    verdict: Awaitable[AuthorizeResult]

    def block(self) -> AuthorizeResult:
        import asyncio

        return asyncio.run(self.wait())

    async def wait(self) -> AuthorizeResult:
        return await self.verdict


class Access:
    def __init__(
        self, token: str | None, read_token: str | None, authorize: Authorize | None
    ) -> None:
        self._token, self._read_token = _secret("token", token), _secret("read_token", read_token)
        if self._token is not None and self._token == self._read_token:
            raise ConfigError("read_token must differ from token, or its holders could act")
        if authorize is not None and not callable(authorize):
            raise ConfigError("authorize must be a function that takes the request")
        self._authorize = authorize
        self.admits_anyone = any(each is not None for each in (token, read_token, authorize))

    def identify(self, request: Request, *, acting: bool) -> Steps[str | None]:
        """The name of whoever asks, if they may do this."""
        if _from_another_origin(request):
            return None
        if _presents(request, self._token):
            return "token"
        if not acting and _presents(request, self._read_token):
            return "read token"
        if self._authorize is None:
            return None
        # A function may go by the method alone, also when it is asked whether a reader could act.
        method = "POST" if acting and request.method in ("GET", "HEAD") else request.method
        asked = AccessRequest(method, request.path, request.headers, request.client, acting)
        try:
            verdict = self._authorize(asked)
            if inspect.isawaitable(verdict):
                verdict = yield _Awaited(verdict)
        except Exception as error:
            log.error("the actuator's authorize function raised %s", type(error).__name__)
            return None
        # Nothing else that is truthy admits: it could be a framework's own "403" response.
        if verdict is True:
            return "authorized"
        return verdict if isinstance(verdict, str) and verdict else None

    def admit(self, request: Request, *, acting: bool, anonymous: bool) -> Steps[None]:
        """Set the request's `who` and `may_act`. Refuses strangers, unless `anonymous`."""
        request.who = yield from (self.identify if anonymous else self._require)(
            request, acting=acting
        )
        request.may_act = request.who is not None and (
            acting or (yield from self.identify(request, acting=True)) is not None
        )

    def _require(self, request: Request, *, acting: bool) -> Steps[str]:
        who = yield from self.identify(request, acting=acting)
        if who is not None:
            return who
        if _from_another_origin(request):
            raise HTTPError(403, "a page of another origin may not use the actuator")
        if acting and (yield from self.identify(request, acting=False)):
            raise HTTPError(403, "these credentials may read, but not act")
        raise HTTPError(*UNAUTHORIZED)


def _secret(name: str, token: str | None) -> bytes | None:
    if token is None:
        return None
    # A secret that is read from a file usually ends in a line break, which no header can hold.
    if not isinstance(token, str) or not token.strip() or not token.isascii():
        raise ConfigError(f"{name} must be non-empty ASCII text")
    return token.strip().encode()


def _presents(request: Request, token: bytes | None) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if token is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), token)


def _from_another_origin(request: Request) -> bool:
    """A browser attaches cookies, and comes from a trusted address, whichever page tells it to."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    # Browsers leave that header out on plain HTTP.
    try:
        return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
    except ValueError:
        return True
