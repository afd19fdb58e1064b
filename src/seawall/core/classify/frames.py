"""Inspects an error's traceback, to learn whether a request may have been sent.

The rules in this package use it where the error's class does not say enough:
- The same `TimeoutError` is raised while connecting (nothing was sent) and while reading the reply
  (the server may have done the work).
- The same connection error is raised for a first request, and for the redirect that follows a
  successful payment.

The tables name library functions as (module, function).
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# No request has been written while one of these runs.
_CONNECTING = {
    ("socket", "create_connection"),
    ("ssl", "do_handshake"),
    ("http.client", "connect"),
    ("urllib3.connection", "connect"),
    ("asyncio.base_events", "create_connection"),
}
# These check a request, and raise a plain `ValueError`.
_CHECKING_A_REQUEST = {
    ("http.client", "putrequest"),
    ("http.client", "putheader"),
    ("http.client", "_encode"),
    ("urllib3.connection", "putrequest"),
    ("urllib3.util.timeout", "_validate_timeout"),
    ("aiohttp.http_writer", "write_headers"),
}
_DATABASE_PACKAGES = {"asyncpg", "kombu", "psycopg", "psycopg2", "redis", "sqlalchemy"}
_NETWORK_PACKAGES = {
    "aiohappyeyeballs",
    "aiohttp",
    "anyio",
    "botocore",
    "httpcore",
    "httpx",
    "requests",
    "urllib3",
}
# A module, a function, and the test of its variables that shows a redirect or the client's retry.
_LATER_REQUEST: dict[tuple[str, str], Callable[[Any], object]] = {
    ("urllib.request", "http_error_302"): lambda names: True,
    ("urllib3.util.retry", "increment"): lambda names: sent_any(names["self"].history),
    ("urllib3.connectionpool", "urlopen"): lambda names: sent_any(names["retries"].history),
    ("requests.sessions", "resolve_redirects"): lambda names: True,
    ("httpx._client", "_send_handling_redirects"): lambda names: names["history"],
    ("httpx2._client", "_send_handling_redirects"): lambda names: names["history"],
    ("aiohttp.client", "_request"): lambda names: names["history"],
    ("botocore.endpoint", "_send_request"): lambda names: names["attempts"] > 1,
    ("tenacity", "__call__"): lambda names: _tenacity_retried(names),
    ("tenacity.asyncio", "__call__"): lambda names: _tenacity_retried(names),
}


def package_of(module: object) -> str:
    """The top-level package of a module. httpx2 counts as httpx, and httpcore2 as httpcore."""
    package = str(module).partition(".")[0]
    return package[:-1] if package in ("httpx2", "httpcore2") else package


def raised_in(error: BaseException, module: str, function: str) -> bool:
    """Whether the traceback of `error` passes through this function of this module."""
    return _raised_in_any(error, {(module, function)})


def raised_while_connecting(error: BaseException) -> bool:
    """Whether `error` was raised before a connection was ready, so that nothing was sent."""
    return _raised_in_any(error, _CONNECTING)


def raised_while_checking_a_request(error: BaseException) -> bool:
    """Whether an HTTP client raised `error` because the request was not valid."""
    return _raised_in_any(error, _CHECKING_A_REQUEST)


def raised_after_another_request(error: BaseException) -> bool:
    """Whether a client was following a redirect or retrying by itself, or a database driver ran.

    A database error can follow any amount of work, and asyncpg raises plain `OSError`s too.
    """
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        test = _test_for_earlier_request(frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        if test is not None and test(frame.f_locals):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _test_for_earlier_request(module: str, function: str) -> Callable[[Any], object] | None:
    if package_of(module) in _DATABASE_PACKAGES:
        return lambda names: True
    return _LATER_REQUEST.get((module, function))


def caught_by_library(error: BaseException) -> bool:
    """Whether an HTTP client or the standard library caught `error`, and not the application."""
    for (module, _), _ in _frames(error):
        package = package_of(module)
        return package in _NETWORK_PACKAGES or package in sys.stdlib_module_names
    return False


def grpc_address(error: BaseException) -> str | None:
    """The host and port of the channel whose call raised `error`. grpc.aio does not show them."""
    for (module, _), frame in _frames(error):
        if module == "grpc._channel":
            target = getattr(frame.f_locals.get("self"), "_target", None)
            if isinstance(target, bytes):
                return target.decode().rpartition("/")[2].removeprefix("ipv4:")
    return None


def sent_any(history: Any) -> bool:
    """Whether any earlier attempt in urllib3's retry `history` may have reached the server."""
    never_left = ("ConnectTimeoutError", "NameResolutionError", "NewConnectionError")
    return any(type(attempt.error).__name__ not in never_left for attempt in history)


def _tenacity_retried(names: Any) -> bool:
    """Whether tenacity made an earlier attempt. It keeps only the last attempt's error."""
    return bool(getattr(names.get("retry_state"), "attempt_number", 1) > 1)


def _raised_in_any(error: BaseException, places: set[tuple[str, str]]) -> bool:
    # Not through `_frames`, which takes twice as long. In an outage, every failure comes here.
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        if (frame.f_globals.get("__name__", ""), frame.f_code.co_name) in places:
            return True
    return False


def _frames(error: BaseException) -> Iterator[tuple[tuple[str, str], FrameType]]:
    """Yield (module, function) and the frame, from where `error` was caught to where it began."""
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        yield (frame.f_globals.get("__name__", ""), frame.f_code.co_name), frame
