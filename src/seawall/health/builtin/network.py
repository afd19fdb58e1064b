"""Checks of ports, web addresses and certificates."""

import socket
import ssl
import time
import urllib.request
from collections.abc import Container, Mapping
from datetime import UTC, datetime
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from seawall.core.deadline import remaining
from seawall.core.durations import DAY, SECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration, Integer
from seawall.health.builtin import looks_outside, time_left
from seawall.health.check import CheckFunction
from seawall.health.results import CheckFailed, Degraded

_PORT = Integer(1, 65535)
_MAX_SEARCHED_BYTES = 8 * 2**20


def tcp(host: str, port: int) -> CheckFunction:
    """Fails when nothing accepts a connection at `host` and `port`."""
    _PORT.check("port", port)

    def check() -> dict[str, Any]:
        socket.create_connection((host, port), time_left()).close()
        return {"address": f"{host}:{port}"}

    return looks_outside(check)


def http(
    url: str,
    *,
    status: int | Container[int] = range(200, 300),
    contains: str | bytes | None = None,
    slow: DurationLike | None = None,
    headers: Mapping[str, str] | None = None,
    context: ssl.SSLContext | None = None,
) -> CheckFunction:
    """Gets `url`, and fails unless the reply has this `status` and `contains` this text.

    A reply that takes longer than `slow` is degraded. Redirects are not followed, since one to a
    sign-in or error page would pass.
    """
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError("checks.http takes a URL that starts with http:// or https://")
    if parts.username is not None:
        raise ConfigError("checks.http takes credentials in headers=, not in the URL")
    accepted = (status,) if isinstance(status, int) else status
    wanted = contains.encode() if isinstance(contains, str) else contains
    limit = None if slow is None else nanos(Duration(1).check("slow", slow))
    # Without the handlers for redirects and errors, every reply comes back as it is.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=context))

    def check() -> dict[str, Any]:
        request = urllib.request.Request(url, headers={"User-Agent": "seawall", **(headers or {})})
        started = time.monotonic_ns()
        with opener.open(request, timeout=time_left()) as reply:
            details = {"url": parts._replace(query="").geturl(), "statusCode": reply.status}
            if reply.status not in accepted:
                raise CheckFailed(f"the reply has status {reply.status}", **details)
            if wanted and not _search(reply, wanted):
                raise CheckFailed(f"the reply does not contain {contains!r}", **details)
        took = time.monotonic_ns() - started
        if limit is not None and took > limit:
            raise Degraded(f"took {describe(took)}, over {describe(limit)}", **details)
        return details

    return looks_outside(check)


def _search(reply: HTTPResponse, wanted: bytes) -> bool:
    tail, searched = b"", 0
    # A socket's timeout applies to each read, so a reply that trickles needs the deadline too.
    while searched < _MAX_SEARCHED_BYTES and remaining() != 0 and (chunk := reply.read1(65536)):
        if wanted in tail + chunk:
            return True
        tail, searched = (tail + chunk)[-len(wanted) :], searched + len(chunk)
    return False


def certificate(
    host: str,
    port: int = 443,
    *,
    warn_days: int = 14,
    min_days: int = 0,
    server_name: str | None = None,
    context: ssl.SSLContext | None = None,
) -> CheckFunction:
    """Fails unless the TLS server's chain is trusted, in date, and issued for its host name.

    With fewer than `warn_days` left it is degraded, and with fewer than `min_days` it fails.
    `server_name` is the name to expect when it is not `host`; `context` says whom to trust.
    """
    _PORT.check("port", port)
    Integer(0).check("warn_days", warn_days)
    Integer(0).check("min_days", min_days)
    trust = context or ssl.create_default_context()
    if not trust.check_hostname:
        raise ConfigError("checks.certificate needs a context that verifies host names")

    def check() -> dict[str, Any]:
        address = f"{host}:{port}"
        try:
            with (
                socket.create_connection((host, port), time_left()) as plain,
                trust.wrap_socket(plain, server_hostname=server_name or host) as secure,
            ):
                not_after = str((secure.getpeercert() or {})["notAfter"])
        except ssl.SSLCertVerificationError as error:
            raise CheckFailed(error.verify_message, address=address) from None
        expires = ssl.cert_time_to_seconds(not_after)
        days = int((expires - time.time()) * SECOND // DAY)
        details = {
            "address": address,
            "expires": datetime.fromtimestamp(expires, UTC).isoformat(),
            "daysLeft": days,
        }
        if days < max(warn_days, min_days):
            verdict = CheckFailed if days < min_days else Degraded
            raise verdict(f"the certificate expires in {days} day{'s' * (days != 1)}", **details)
        return details

    return looks_outside(check)
