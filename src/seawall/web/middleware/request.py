"""A request as limits see it, the same under ASGI and WSGI."""

from abc import ABC, abstractmethod
from collections.abc import MutableMapping
from functools import cached_property
from ipaddress import IPv6Address, IPv6Network
from typing import Any

from seawall.web.middleware.proxies import Address, Proxies


class Incoming(ABC):
    """What `key` and `priority` functions receive.

    `path` is decoded, and relative to where the application is mounted. `raw` is the ASGI scope or
    the WSGI environ, with whatever the middleware further out has put there.
    """

    def __init__(
        self, method: str, path: str, raw: MutableMapping[str, Any], proxies: Proxies
    ) -> None:
        self.method = method.upper()
        self.path = path or "/"
        self.raw = raw
        self._proxies = proxies

    @abstractmethod
    def header(self, name: str) -> str | None:
        """A header's value, or `None`. A repeated header's values are joined with commas."""

    @property
    def client(self) -> str | None:
        """The sender's IP address, as seen past the trusted proxies, if it has one."""
        return None if self._sender is None else str(self._sender)

    @abstractmethod
    def _peer(self) -> str | None: ...

    @cached_property
    def _sender(self) -> Address | None:
        peer, forwarded = self._peer(), self.header(self._proxies.header)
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


class ASGIRequest(Incoming):
    def __init__(self, scope: MutableMapping[str, Any], proxies: Proxies) -> None:
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        if root and f"{path}/".startswith(f"{root}/"):
            path = path[len(root) :]
        super().__init__(scope["method"], path, scope, proxies)

    def header(self, name: str) -> str | None:
        wanted = name.lower().encode()
        values = [value for each, value in self.raw["headers"] if each.lower() == wanted]
        return b",".join(values).decode("latin-1") if values else None

    def _peer(self) -> str | None:
        client = self.raw.get("client")
        return client[0] if client else None


class WSGIRequest(Incoming):
    def __init__(self, environ: MutableMapping[str, Any], proxies: Proxies) -> None:
        path = environ.get("PATH_INFO", "").encode("latin-1").decode("utf-8", "replace")
        super().__init__(environ["REQUEST_METHOD"], path, environ, proxies)

    def header(self, name: str) -> str | None:
        key = name.upper().replace("-", "_")
        return self.raw.get(key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}")

    def _peer(self) -> str | None:
        return self.raw.get("REMOTE_ADDR")
