"""A request as limits see it, the same under ASGI and WSGI."""

from functools import cached_property
from ipaddress import IPv6Address, IPv6Network

from seawall.web.http import RequestHead
from seawall.web.middleware.proxies import Address, Proxies


class Incoming:
    """What `key` and `priority` functions receive.

    `path` is decoded, and relative to where the application is mounted. `raw` is the ASGI scope or
    the WSGI environ, with whatever the middleware further out has put there.
    """

    def __init__(self, head: RequestHead, proxies: Proxies) -> None:
        self.method, self.path, self.raw = head.method, head.path, head.raw
        self._head, self._proxies = head, proxies

    def header(self, name: str) -> str | None:
        """Return a header's value, or `None`. A repeated header's values are joined with commas."""
        return self._head.header(name)

    @property
    def client(self) -> str | None:
        """The sender's IP address, as seen past the trusted proxies, if it has one."""
        return None if self._sender is None else str(self._sender)

    @cached_property
    def _sender(self) -> Address | None:
        peer, forwarded = self._head.peer, self.header(self._proxies.header)
        self._proxies.warn_if_unlisted(peer, forwarded)
        return self._proxies.client(peer, forwarded)

    def _has_body(self) -> bool:
        length = self.header("Content-Length") or ""
        return bool(length.strip("0") or self.header("Transfer-Encoding"))

    def _is_preflight(self) -> bool:
        """Whether a browser asks, by CORS, if it may send the real request.

        Some views run for any method, so a request that brings a body or credentials, which a
        preflight never does, must not pass for one.
        """
        return (
            self.method == "OPTIONS"
            and bool(self.header("Origin") and self.header("Access-Control-Request-Method"))
            and not (self._has_body() or self.header("Cookie") or self.header("Authorization"))
        )

    def _subscriber(self) -> str:
        """The sender's address, or for IPv6 its /64, in which one line can pick any address."""
        if isinstance(self._sender, IPv6Address):
            return str(IPv6Network((int(self._sender), 64), strict=False))
        return self.client or "unknown"
