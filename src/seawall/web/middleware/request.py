"""`Incoming`: the request that `key` and `priority` functions receive, under ASGI and WSGI.

The middleware creates one for each request. Users pass those functions to choose a request's rate
limit key, such as its API token, and its priority under overload.
"""

from functools import cached_property
from ipaddress import IPv6Address, IPv6Network
from typing import TYPE_CHECKING

from seawall.web.http import RequestHead
from seawall.web.middleware.proxies import Address, Proxies


class Incoming:
    """An incoming request, without its body.

    `method` is in upper case. `path` is decoded, and relative to where the application is mounted.
    `raw` is the ASGI scope or the WSGI environ, including what outer middleware has added to it.
    """

    def __init__(self, head: RequestHead, proxies: Proxies) -> None:
        self.method, self.path, self.raw = head.method, head.path, head.raw
        self._head, self._proxies = head, proxies

    def header(self, name: str) -> str | None:
        """Return a header's value, or `None`. A repeated header's values are joined with commas."""
        return self._head.header(name)

    @property
    def client(self) -> str | None:
        """The client's IP address, looking past trusted proxies. `None` if it is not known."""
        return None if self._sender is None else str(self._sender)

    if not TYPE_CHECKING:  # A type checker must still report an unknown attribute.

        def __getattr__(self, name: str) -> object:
            raise AttributeError(
                f"seawall's request has no {name!r}, because it is not the framework's request. It "
                "has header(name), method, path, client, and raw (the ASGI scope or WSGI environ)"
            )

    @cached_property
    def _sender(self) -> Address | None:
        peer, forwarded = self._head.peer, self.header(self._proxies.header)
        self._proxies.warn_if_unlisted(peer, forwarded)
        return self._proxies.client(peer, forwarded)

    def _has_body(self) -> bool:
        length = self._head.header("Content-Length") or ""
        return bool(length.strip("0") or self._head.header("Transfer-Encoding"))

    def _is_preflight(self) -> bool:
        """Return whether this is a browser's CORS preflight request.

        A real preflight has no body and no credentials. A request that has either does not count as
        one, because some views run for any method.
        """
        return (
            self.method == "OPTIONS"
            and bool(self.header("Origin") and self.header("Access-Control-Request-Method"))
            and not (self._has_body() or self.header("Cookie") or self.header("Authorization"))
        )

    def _client_key(self) -> str:
        """Return the client's address, or its /64 for IPv6, where one client has that block."""
        if isinstance(self._sender, IPv6Address):
            return str(IPv6Network((int(self._sender), 64), strict=False))
        return self.client or "unknown"
