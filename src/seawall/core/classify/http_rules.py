"""Rules for the errors of sockets, urllib, urllib3, requests, httpx, httpx2 and aiohttp.

`resolve.py` looks up `RULES` when a policy or a worker asks what an error means.

`wraps(find, otherwise)` is the rule for an error that holds another one. The inner error decides.
If it is unknown, `otherwise` applies.

The main distinction is between a failure to connect, when nothing was sent, and a lost connection,
when the server may have done the work.

See `classification.py` for *rule*.
"""

import errno
import re
from typing import Any

from seawall.core.classify import frames
from seawall.core.classify.classification import (
    CONNECT_FAILED,
    CONNECT_TIMED_OUT,
    CONNECTION_LOST,
    MALFORMED,
    NEITHER,
    READ_TIMED_OUT,
    TRANSIENT,
    Classification,
    Rules,
    Wrapper,
    argument,
    cause,
    for_status,
    wraps,
)

_NETWORK_ERRNOS = {
    errno.EADDRNOTAVAIL,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
}


def _connection_error(error: BaseException) -> Classification:
    return CONNECT_FAILED if frames.raised_while_connecting(error) else CONNECTION_LOST


def _timeout(error: BaseException) -> Classification:
    return CONNECT_TIMED_OUT if frames.raised_while_connecting(error) else READ_TIMED_OUT


def _os_error(error: OSError) -> Classification | None:
    if frames.raised_while_connecting(error):
        return CONNECT_FAILED
    return CONNECTION_LOST if error.errno in _NETWORK_ERRNOS else None


def _permission_error(error: OSError) -> Classification:
    """Classify a `PermissionError`. It is not transient even if a timeout caused it."""
    return _os_error(error) or NEITHER


def response_status(error: Any) -> Classification | None:
    """The meaning of the `response` that a client's error holds."""
    meaning = for_status(getattr(error.response, "status_code", None), remote=True)
    # requests leaves the retries of an `HTTPAdapter` in urllib3's response.
    retries = getattr(getattr(error.response, "raw", None), "retries", None)
    was_retried = frames.sent_any(getattr(retries, "history", ()))
    return _after_redirects(meaning, was_retried or getattr(error.response, "history", ()))


def _after_redirects(meaning: Classification | None, history: object) -> Classification | None:
    """Clear `no_effect` if an earlier request was sent. A redirected POST was carried out."""
    return meaning._replace(no_effect=False) if meaning and history else meaning


def _retried_status(error: BaseException) -> Classification:
    """urllib3 reports the status that it retried only in its message."""
    status = re.fullmatch(r"too many (\d{3}) error responses", str(error))
    return (status and for_status(int(status[1]), remote=True)) or NEITHER


def _http2_error(error: BaseException) -> Classification:
    """h2 raises the same classes for the server's frames as for the caller's."""
    from_server = frames.raised_in(error, "h2.connection", "receive_data")
    return CONNECTION_LOST if from_server else MALFORMED


def _aiohttp_response(error: Any) -> Classification | Wrapper:
    # aiohttp reports a reply that it cannot parse as a 400.
    if error.__cause__ is not None:
        return Wrapper(error.__cause__, NEITHER)
    return _after_redirects(for_status(error.status, remote=True), error.history) or NEITHER


RULES: Rules = {
    "builtins.OSError": _os_error,
    "builtins.PermissionError": _permission_error,
    "builtins.ConnectionError": _connection_error,
    "builtins.ConnectionRefusedError": CONNECT_FAILED,
    "builtins.TimeoutError": _timeout,
    "asyncio.IncompleteReadError": CONNECTION_LOST,
    "socket.gaierror": CONNECT_FAILED,
    "ssl.SSLError": _connection_error,
    "ssl.SSLCertVerificationError": CONNECT_FAILED,
    "http.HTTPException": _connection_error,
    "http.InvalidURL": MALFORMED,
    "urllib.URLError": wraps(lambda error: error.reason),
    "urllib.ContentTooShortError": CONNECTION_LOST,
    "urllib.HTTPError": lambda error: for_status(error.code, remote=True),
    # A refused connection and an unknown host are among urllib3's connect timeouts.
    "urllib3.ConnectTimeoutError": CONNECT_TIMED_OUT,
    "urllib3.NewConnectionError": CONNECT_FAILED,
    "urllib3.EmptyPoolError": CONNECT_TIMED_OUT,
    "urllib3.TimeoutError": wraps(cause, READ_TIMED_OUT),
    "urllib3.ProtocolError": wraps(argument, CONNECTION_LOST),
    "urllib3.SSLError": wraps(argument, CONNECTION_LOST),
    "urllib3.ProxyError": wraps(argument, CONNECTION_LOST),
    "urllib3.InvalidHeader": CONNECTION_LOST,
    "urllib3.MaxRetryError": wraps(lambda error: error.reason, CONNECTION_LOST),
    "urllib3.ResponseError": _retried_status,
    "urllib3.LocationValueError": MALFORMED,
    "requests.RequestException": wraps(argument),
    "requests.ConnectionError": wraps(argument, CONNECTION_LOST),
    "requests.ChunkedEncodingError": CONNECTION_LOST,
    "requests.Timeout": wraps(argument, READ_TIMED_OUT),
    "requests.ConnectTimeout": CONNECT_TIMED_OUT,
    "requests.HTTPError": response_status,
    "requests.InvalidHeader": wraps(argument, MALFORMED),
    "requests.InvalidSchema": MALFORMED,
    "requests.InvalidURL": MALFORMED,
    "requests.MissingSchema": MALFORMED,
    **{
        f"{package}.{name}": rule
        for package in ("httpx", "httpcore")
        for name, rule in {
            "ConnectError": CONNECT_FAILED,
            "ProxyError": CONNECT_FAILED,
            "ConnectTimeout": CONNECT_TIMED_OUT,
            "PoolTimeout": CONNECT_TIMED_OUT,
            "TimeoutException": READ_TIMED_OUT,
            "NetworkError": CONNECTION_LOST,
            "ProtocolError": CONNECTION_LOST,
            "UnsupportedProtocol": MALFORMED,
        }.items()
    },
    "httpx.TransportError": CONNECTION_LOST,
    "httpx.SSEError": NEITHER,
    "httpx.InvalidURL": MALFORMED,
    "httpx.LocalProtocolError": wraps(cause, MALFORMED),
    "httpcore.LocalProtocolError": wraps(argument, MALFORMED),
    "httpx.HTTPStatusError": response_status,
    "h2.ProtocolError": _http2_error,
    "aiohttp.ClientConnectionError": CONNECTION_LOST,
    "aiohttp.ClientPayloadError": CONNECTION_LOST,
    "aiohttp.HttpProcessingError": CONNECTION_LOST,
    "aiohttp.ClientConnectorError": CONNECT_FAILED,
    "aiohttp.ClientHttpProxyError": CONNECT_FAILED,
    "aiohttp.ServerFingerprintMismatch": CONNECT_FAILED,
    "aiohttp.ServerTimeoutError": READ_TIMED_OUT,
    "aiohttp.ConnectionTimeoutError": CONNECT_TIMED_OUT,
    "aiohttp.ClientResponseError": _aiohttp_response,
    "aiohttp.InvalidURL": MALFORMED,
    "aiohttp.NonHttpUrlClientError": MALFORMED,
    "aiohttp.UploadAbortedError": TRANSIENT,
}
