"""Health checks of TCP ports, URLs and TLS certificates.

Users reach them as `seawall.checks.tcp`, `.http` and `.certificate`. Each function builds a check.

See `__init__.py` for *check*, `mark_external` and `time_left`.
"""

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
from seawall.core.wording import counted
from seawall.health.builtin import mark_external, time_left
from seawall.health.check import CheckFunction
from seawall.health.results import CheckFailed, Degraded

_PORT = Integer(1, 65535)
_MAX_SEARCHED_BYTES = 8 * 2**20


def tcp(host: str, port: int) -> CheckFunction:
    """Return a check that fails unless `host` accepts a TCP connection on `port`."""
    _PORT.check("port", port)

    def check() -> dict[str, Any]:
        socket.create_connection((host, port), time_left()).close()
        return {"address": f"{host}:{port}"}

    return mark_external(check)


def http(
    url: str,
    *,
    status: int | Container[int] = range(200, 300),
    contains: str | bytes | None = None,
    slow: DurationLike | None = None,
    headers: Mapping[str, str] | None = None,
    context: ssl.SSLContext | None = None,
) -> CheckFunction:
    """Return a check that sends a GET to `url`.

    The check fails unless the response has this `status`, and its body `contains` this text. It is
    degraded if the response takes longer than `slow`. It does not follow redirects, because a
    redirect to a sign-in or error page would pass.
    """
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ConfigError("checks.http takes a URL that starts with http:// or https://")
    if parts.username is not None:
        raise ConfigError("checks.http takes credentials in headers=, not in the URL")
    accepted = (status,) if isinstance(status, int) else status
    expected = contains.encode() if isinstance(contains, str) else contains
    limit = None if slow is None else nanos(Duration(1).check("slow", slow))
    # Without the handlers for redirects and errors, every response is returned as it is.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=context))

    def check() -> dict[str, Any]:
        request = urllib.request.Request(url, headers={"User-Agent": "seawall", **(headers or {})})
        started = time.monotonic_ns()
        with opener.open(request, timeout=time_left()) as response:
            details = {"url": parts._replace(query="").geturl(), "statusCode": response.status}
            if response.status not in accepted:
                raise CheckFailed(f"the response has status {response.status}", **details)
            if expected and not _body_contains(response, expected):
                raise CheckFailed(f"the response does not contain {contains!r}", **details)
        took = time.monotonic_ns() - started
        if limit is not None and took > limit:
            raise Degraded(f"took {describe(took)}, over {describe(limit)}", **details)
        return details

    return mark_external(check)


def _body_contains(response: HTTPResponse, expected: bytes) -> bool:
    """Search the body in chunks, until the size limit or the timeout of the check."""
    tail, searched = b"", 0
    # A socket's timeout applies to each read, so a very slow response needs the deadline too.
    while searched < _MAX_SEARCHED_BYTES and remaining() != 0 and (chunk := response.read1(65536)):
        if expected in tail + chunk:
            return True
        tail, searched = (tail + chunk)[-len(expected) :], searched + len(chunk)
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
    """Return a check that fails unless a TLS certificate is trusted and valid for its host name.

    The check is degraded when fewer than `warn_days` are left, and fails when fewer than `min_days`
    are left. `server_name` is the name to expect, if it is not `host`. `context` sets the trusted
    authorities.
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
            error_class = CheckFailed if days < min_days else Degraded
            raise error_class(f"the certificate expires in {counted(days, 'day')}", **details)
        return details

    return mark_external(check)
