"""Tells what an error of urllib, requests, httpx, httpx2 or aiohttp means, without importing them.

No one class will do: a requests 404 is an `OSError`, and an httpx connection failure is not.
"""

import functools

from seawall.core.errors import SeawallError

_STATUS = {
    "urllib.HTTPError",
    "requests.HTTPError",
    "httpx.HTTPStatusError",
    "aiohttp.ClientResponseError",
}
_TRANSPORT = {
    "urllib.URLError",
    "http.HTTPException",
    "urllib3.ProtocolError",
    "urllib3.SSLError",
    "urllib3.TimeoutError",
    "urllib3.MaxRetryError",
    "requests.ConnectionError",
    "requests.Timeout",
    "requests.ChunkedEncodingError",
    "httpx.TransportError",
    "aiohttp.ClientConnectionError",
    "aiohttp.ClientPayloadError",
    "socket.gaierror",
    "ssl.SSLError",
}
_CONNECT = {
    "urllib3.ConnectTimeoutError",
    "requests.ConnectionError",
    "httpx.ConnectError",
    "httpx.ConnectTimeout",
    "aiohttp.ClientConnectorError",
    "aiohttp.ConnectionTimeoutError",
}
_TIMEOUT = {"urllib3.ReadTimeoutError", "requests.Timeout", "httpx.TimeoutException"}
# These descend from the classes above, but are mistakes in the request.
_MISUSE = {"http.InvalidURL", "httpx.UnsupportedProtocol", "httpx.LocalProtocolError"}


def status_of(error: BaseException) -> int | None:
    """The HTTP status that `error` carries, itself or on its `response`."""
    for holder in (error, getattr(error, "response", None)):
        for attribute in ("status_code", "status"):
            status = getattr(holder, attribute, None)
            if isinstance(status, int) and 100 <= status <= 599:
                return status
    return None


def is_status_error(error: BaseException) -> bool:
    return _is(error, _STATUS) or (status_of(error) or 0) >= 400


def is_transport_error(error: BaseException) -> bool:
    """Whether the network failed, so that no answer came."""
    if isinstance(error, SeawallError) or is_status_error(error) or _is(error, _MISUSE):
        return False
    return isinstance(error, ConnectionError | TimeoutError) or _is(error, _TRANSPORT)


def is_io_error(error: BaseException) -> bool:
    # Every error of requests is an `OSError`, and so is `TimeLimitExceeded`.
    borrowed = isinstance(error, SeawallError) or _is(error, {"requests.RequestException"})
    plain = isinstance(error, OSError) and not borrowed and not is_status_error(error)
    return plain or is_transport_error(error)


def is_connect_error(error: BaseException) -> bool:
    return any(
        isinstance(each, ConnectionError) or _is(each, _CONNECT) for each in _with_reason(error)
    )


def is_socket_timeout(error: BaseException) -> bool:
    return not isinstance(error, SeawallError) and any(
        isinstance(each, TimeoutError) or _is(each, _TIMEOUT) for each in _with_reason(error)
    )


def is_unknown_host(error: BaseException) -> bool:
    return _is_caused_by(error, {"socket.gaierror", "aiohttp.ClientConnectorDNSError"})


def is_tls_error(error: BaseException) -> bool:
    return _is_caused_by(error, {"ssl.SSLError", "requests.SSLError"})


def _with_reason(error: BaseException) -> tuple[object, ...]:
    """urllib, urllib3 and requests each wrap some errors of the layer below."""
    if _is(error, {"urllib.URLError", "urllib3.MaxRetryError"}):
        return error, getattr(error, "reason", None)
    return (error, *error.args[:1]) if _is(error, {"requests.ConnectionError"}) else (error,)


def _is_caused_by(error: BaseException, names: set[str]) -> bool:
    chain = [error]
    while len(chain) < 10 and (cause := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(cause)
    return is_transport_error(error) and any(_is(each, names) for each in chain)


def _is(error: object, names: set[str]) -> bool:
    cls: type = type(error)
    return not names.isdisjoint(_ancestry(cls))


@functools.lru_cache(maxsize=256)
def _ancestry(cls: type) -> frozenset[str]:
    packages = [(str(each.__module__).partition(".")[0], each.__name__) for each in cls.__mro__]
    return frozenset(f"{'httpx' if it == 'httpx2' else it}.{name}" for it, name in packages)


def is_any_timeout(error: BaseException) -> bool:
    """Those of SDKs such as redis and botocore are no `TimeoutError` either, except in name."""
    return any("Timeout" in each.__name__ for each in type(error).__mro__)
