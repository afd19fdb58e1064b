"""`ConfigServer`: reads configuration from a Spring Cloud Config server, over HTTP.

Users pass one to a `Registry`, in place of a file or beside one. At each load, `sources.py` calls
`_fetch` with the active Spring profiles, such as `prod`. The reply becomes *documents*: flat lists
of keys and values, one for each of the server's files. No error message contains a credential.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from seawall.config.entries import MAX_BYTES, ConfigEntry, Document, flatten, too_large
from seawall.config.files import read_json
from seawall.config.problems import ConfigProblem, InvalidConfigError, Origin, invalid
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Boolean, Duration
from seawall.core.threads.start import start_timer

if TYPE_CHECKING:
    from ssl import SSLContext

# The second shape of reply also tells the line of each value.
_ACCEPT = "application/vnd.spring-cloud.config-server.v2+json, application/json;q=0.9"
_ADVICE = {
    401: "Check auth= and token=.",
    403: "Check auth= and token=.",
    404: "Check the URL, the application and the label.",
}


class _ServerAddress(NamedTuple):
    """One parsed URL of the server. `shown` is that URL without credentials, for messages."""

    secure: bool
    host: str
    port: int | None
    path: str
    shown: str
    headers: Mapping[str, str]


class ConfigServer:
    """The settings that a Spring Cloud Config server holds for `application`.

    `url` is one address or several, tried in order for up to `timeout` each. `label` is a branch,
    tag or commit, or several with commas. `auth` is a user and password for Basic authentication,
    and `token` is sent as `X-Config-Token`. If the server is `optional`, a program can start
    without it.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        application: str = "application",
        *,
        label: str | None = None,
        auth: tuple[str, str] | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: DurationLike = 10.0,
        optional: bool = False,
        ssl_context: "SSLContext | None" = None,
    ) -> None:
        sent = {"Accept": _ACCEPT, **(headers or {})}
        if token is not None:
            sent["X-Config-Token"] = token
        for name, value in sent.items():
            if not (isinstance(value, str) and value.isascii() and value.isprintable()):
                raise ConfigError(f"the value for the header {name!r} must be one line of ASCII")
        is_pair = isinstance(auth, tuple | list) and [type(each) for each in auth] == [str, str]
        if auth is not None and not is_pair:
            raise ConfigError("auth must be a pair of user and password. For a token, use token=.")
        urls = re.split(r",\s*(?=https?://)", url) if isinstance(url, str) else url
        if not urls or not isinstance(application, str) or not application:
            raise ConfigError("a ConfigServer needs a URL and the name of an application")
        self.application = application
        self.optional: bool = Boolean().check("optional", optional)
        self._addresses = [_address(each, auth, sent) for each in urls]
        self._labels = [each.strip() for each in (label or "").split(",")]
        self._timeout: float = Duration(MILLISECOND).check("timeout", timeout)
        self._ssl_context = ssl_context

    def __repr__(self) -> str:
        shown = ",".join(address.shown for address in self._addresses)
        return f"ConfigServer({shown!r}, {self.application!r})"

    def _fetch(self, profiles: Sequence[str]) -> list[Document]:
        """Returns the documents of the first address that has any, weakest first.

        An empty reply counts only if every address gives one: a server that has lost its
        repository gives it too.
        """
        problems: list[ConfigProblem] = []
        for address in self._addresses:
            try:
                if documents := self._fetch_from(address, profiles):
                    return documents
            except InvalidConfigError as error:
                problems += error.problems
        if problems:
            raise invalid(*problems)
        return []

    def _fetch_from(self, address: _ServerAddress, profiles: Sequence[str]) -> list[Document]:
        """Ask one address for each label in turn, and return the first documents found."""
        from urllib.parse import quote

        origin = Origin(f"config server {address.shown}", remote=True)
        give_up_at = SYSTEM_CLOCK.now() + nanos(self._timeout)
        is_known = False
        for label in self._labels:
            parts = [self.application, ",".join(profiles), label]
            route = [quote(part.replace("/", "(_)"), safe=",()") for part in parts if part]
            status, body = self._get(address, "/".join([address.path, *route]), give_up_at, origin)
            if status == 200:
                reply = read_json(body.decode("utf-8-sig", "replace"), origin)[0]
                if documents := [each for each in _documents(reply, origin) if each]:
                    return documents
                is_known = True
            elif status != 404:
                break
        if is_known and status in (200, 404):
            return []
        moved = "Redirects are not followed; give the final URL." if status // 100 == 3 else ""
        raise origin.invalid(f"it answered {status}", _ADVICE.get(status, moved))

    def _get(
        self, address: _ServerAddress, path: str, give_up_at: int, origin: Origin
    ) -> tuple[int, bytes]:
        """One request. It follows no redirect, which could carry credentials to another host."""
        import socket
        from http.client import HTTPConnection, HTTPException, HTTPSConnection, IncompleteRead

        def left() -> float:
            return max(give_up_at - SYSTEM_CLOCK.now(), 0) / SECOND

        def cut(sock: socket.socket) -> None:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

        host, port, time_left = address.host, address.port, max(left(), 0.001)
        connection = (
            HTTPSConnection(host, port or 443, timeout=time_left, context=self._ssl_context)
            if address.secure
            else HTTPConnection(host, port or 80, timeout=time_left)
        )
        late = f"it did not answer within {describe(nanos(self._timeout))}"
        try:
            with closing(connection):
                connection.connect()
                # A socket's timeout is for each read, so a very slow reply would never hit it.
                timer = start_timer("seawall-config", left(), partial(cut, connection.sock))
                try:
                    connection.request("GET", path, headers=dict(address.headers))
                    with connection.getresponse() as response:
                        body = response.read(MAX_BYTES + 1) if response.status == 200 else b""
                finally:
                    timer.cancel()
            if len(body) > MAX_BYTES:
                raise too_large(origin)
            if response.status == 200 and (response.length or not left()):
                raise IncompleteRead(b"")
        except InvalidConfigError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            # Show only the OS's message, because other errors quote what the server sent.
            cause = getattr(error, "strerror", None) or type(error).__name__
            message = f"the request failed: {cause}" if left() else late
            raise origin.invalid(message) from None
        return response.status, body


def _address(url: str, auth: Sequence[str] | None, headers: Mapping[str, str]) -> _ServerAddress:
    """Parse one URL. A user and password become an `Authorization` header."""
    from base64 import b64encode
    from urllib.parse import unquote, urlsplit

    try:
        parts = urlsplit(str(url).strip())
        host, port = parts.hostname, parts.port
        stray = parts.query or parts.fragment or "@" in parts.path
        if parts.scheme not in ("http", "https") or not host or stray or " " in host:
            raise ValueError
    except ValueError:
        raise ConfigError(
            "the URL of a ConfigServer must look like https://host:8888/path, with no query. "
            "Percent-encode a password in it, or pass auth=."
        ) from None
    if auth is None and parts.username is not None:
        auth = unquote(parts.username) or "user", unquote(parts.password or "")
    if auth is not None:
        basic = b64encode(":".join(auth).encode()).decode()
        headers = {**headers, "Authorization": f"Basic {basic}"}
    path = parts.path.rstrip("/")
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    return _ServerAddress(parts.scheme == "https", host, port, path, shown, headers)


def _documents(reply: Any, origin: Origin) -> list[Document]:
    """Convert the server's JSON reply into documents, lowest precedence first."""
    fix = "The URL should be the server's base, without the application and profile."
    malformed = origin.invalid("its reply is not a Spring environment", fix)
    if not isinstance(reply, dict) or not {"propertySources", "profiles"} & reply.keys():
        raise malformed
    sources = reply.get("propertySources") or []
    if not isinstance(sources, list):
        raise malformed
    documents = []
    for each in reversed(sources):
        if not isinstance(each, dict) or not isinstance(each.get("source"), dict):
            raise malformed
        # The name is often the URL of a Git repository, which may hold a token.
        name = str(each.get("name")).rpartition("@")[2].partition("?")[0][-200:]
        here = origin._replace(source=f"{origin.source} ({name})")
        table = each["source"]
        for key, value in table.items():
            if isinstance(value, dict) and "value" in value:
                line = re.search(r"(\d{1,9}):\d+$", str(value.get("origin"))[-40:])
                table[key], table.lines[key] = value["value"], line and int(line[1])
            if key.startswith("invalid.") and ConfigEntry((key[8:],), None, here).is_ours:
                raise here.invalid("the server could not decrypt it", key=key[8:])
        documents.append(flatten(table, here))
    return documents
