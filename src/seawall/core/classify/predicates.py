"""The questions that policies, clients and workers ask about an error, such as `is_transient`.

Each function reads the facts in a `Classification` (see `classification.py`). *Doubt* is a mark on
an error which says that an earlier attempt of the same call may have taken effect.

`findings(error)` returns a classification of each *leaf* of `error`, and `meaning_of(error)` one
for all of them. The leaves of an `ExceptionGroup` are the errors in it and in its subgroups. Any
other error is its own leaf.
"""

import time
from collections.abc import Iterator

from seawall.core.classify import frames
from seawall.core.classify.classification import Classification
from seawall.core.classify.resolve import (
    MAX_DEPTH,
    findings,
    leaves,
    meaning_of,
    registration_of,
)
from seawall.core.classify.retry_after import seconds_asked, wait_in_error
from seawall.core.classify.sdk_rules import was_retried_by_sdk
from seawall.core.errors import RequestNotPermitted, SeawallError

_STANDARD_ERRORS = ("builtins", "http", "socket", "ssl")
_DOUBT = "_seawall_doubt"
_dict_of = BaseException.__dict__["__dict__"].__get__


def is_transient(error: BaseException) -> bool:
    """Whether the call that raised `error` may succeed if it is made again later.

    True for connection failures, timeouts, HTTP 408, 425, 429 and 5xx, throttling, deadlocks, and
    a locked or restarting database, from any library that seawall knows. An `ExceptionGroup` is
    transient if every error in it is. `seawall.register_error` adds an application's own errors.
    """
    return meaning_of(error).transient


def is_definite(error: BaseException) -> bool:
    """Whether the dependency works and has refused the request, so a retry would not help."""
    return meaning_of(error).definite


def is_rejection(error: BaseException) -> bool:
    """Whether seawall's policies rejected the call."""
    return meaning_of(error).rejection


def is_limiter_rejection(error: BaseException) -> bool:
    """Whether a rate limiter rejected the call."""
    return all(isinstance(path[-1], RequestNotPermitted) for _, path in findings(error))


def is_control_flow(error: BaseException) -> bool:
    """Whether `error`, or a leaf of it, is a framework's control flow, like Celery's `Retry`."""
    return meaning_of(error).control_flow


def forbids_retry(error: BaseException) -> bool:
    """Whether `error`, or a leaf of it, is a `PermanentError` or control flow."""
    meaning = meaning_of(error)
    return meaning.permanent or meaning.control_flow


def is_permanent(error: BaseException) -> bool:
    """Whether the user has raised `PermanentError`, and the call certainly had no effect."""
    return meaning_of(error).permanent and not may_have_taken_effect(error)


def is_timeout(error: BaseException) -> bool:
    """Whether `error`, or a leaf of it, is a timeout of any library."""
    return meaning_of(error).timeout


def is_overload(error: BaseException) -> bool:
    """Whether `error` suggests that the dependency has too much to do."""
    meaning = meaning_of(error)
    return meaning.timeout or meaning.throttled


def is_network_error(error: BaseException) -> bool:
    """Whether a connection failed or timed out, so that no answer came."""
    return meaning_of(error).network


def is_connect_error(error: BaseException) -> bool:
    """Whether no connection could be made."""
    return meaning_of(error).connecting


def is_io_error(error: BaseException) -> bool:
    """Whether a connection or a file failed. A 404 is not that, though urllib's is an `OSError`."""
    return is_network_error(error) or all(
        isinstance(each, OSError)
        and not isinstance(each, SeawallError)
        and not any(frames.package_of(it.__module__) == "requests" for it in type(each).__mro__)
        and status_of(each) is None
        for each in leaves(error)
    )


def is_dns_error(error: BaseException) -> bool:
    """Whether a host name could not be resolved."""
    return _is_network_error_from(error, "gaierror", "ClientConnectorDNSError")


def is_tls_error(error: BaseException) -> bool:
    """Whether a connection failed in TLS."""
    return _is_network_error_from(error, "SSLError")


def is_malformed_request(error: BaseException) -> bool:
    """Whether an HTTP client refused to send a request, as with a line break in a header."""
    return meaning_of(error).malformed


def was_never_sent(error: BaseException) -> bool:
    """Whether the request that raised `error` failed before any of it was sent."""
    return all(
        meaning.connecting and meaning.no_effect and not _follows_a_request(meaning, path)
        for meaning, path in findings(error)
    )


def was_declined(error: BaseException) -> bool:
    """Whether the request never arrived, or the service answered it with an error of its own.

    A provider does not charge for such a request. A gateway's 502 or 504 is not the service's.
    """
    return all(
        meaning.no_effect or (bool(meaning.status or meaning.throttled) and not meaning.lost_reply)
        for meaning, _ in findings(error)
    )


def may_still_be_running(error: BaseException) -> bool:
    """Whether the client or a gateway has stopped waiting for a request that may have arrived."""
    return any(
        meaning.timeout and meaning.lost_reply and meaning.status in (None, 504)
        for meaning, _ in findings(error)
    )


def status_of(error: BaseException) -> int | None:
    """The HTTP status that `error` reports. A group has one if all its leaves agree."""
    return meaning_of(error).status


def requested_wait(error: BaseException, now: float | None = None) -> float | None:
    """The seconds that `error` asks the caller to wait, or `None`. `now` is Unix time.

    For a group it is the longest wait. It is infinite if the server has said not to retry.
    """
    now = time.time() if now is None else now
    longest = None
    for _, path in findings(error):
        if (wait := _wait_on_path(path, now)) is not None and (longest is None or wait > longest):
            longest = wait
    return longest


def may_have_taken_effect(error: BaseException) -> bool:
    """Whether the call that raised `error` may have changed something. True if unknown."""
    found = findings(error)
    for meaning, path in found:
        if not meaning.no_effect or _follows_a_request(meaning, path):
            return True
    if not has_history(error):
        return False
    # Earlier errors in the chain matter too: after a 5xx or a lost reply, the call may have taken
    # effect. A user who raises `PermanentError` has seen the 5xx, so then only a lost reply counts.
    counts_5xx = not all(meaning.permanent for meaning, _ in found)
    deciding = {id(each) for _, path in found for each in path}
    for earlier in _history(error):
        if counts_5xx and _DOUBT in _attributes(earlier):
            return True
        if id(earlier) in deciding or _is_internal_to_library(earlier):
            continue
        for meaning, _ in findings(earlier):
            if meaning.lost_reply or (counts_5xx and (meaning.status or 0) >= 500):
                return True
    return False


def has_history(error: BaseException) -> bool:
    """Whether another error led to `error` or is inside it, or `error` is marked with doubt."""
    if error.__cause__ is not None or error.__context__ is not None:
        return True
    return isinstance(error, BaseExceptionGroup) or _DOUBT in _attributes(error)


def add_doubt(error: BaseException) -> None:
    """Record on `error` that an earlier attempt of the same call may have taken effect."""
    for leaf in leaves(error):
        _attributes(leaf)[_DOUBT] = True


def _attributes(error: BaseException) -> dict[str, object]:
    """Return the error's `__dict__`, even if it is frozen or overrides `__getattribute__`."""
    attributes: dict[str, object] = _dict_of(error)
    return attributes


def _follows_a_request(meaning: Classification, path: tuple[BaseException, ...]) -> bool:
    """Whether the call may have sent another request before the one that failed."""
    if meaning.permanent:
        return False
    try:
        for each in path:
            if frames.raised_after_another_request(each) or was_retried_by_sdk(each):
                return True
    except Exception:
        return True
    return False


def _is_internal_to_library(error: BaseException) -> bool:
    """Whether `error` is a standard-library error that a client library caught itself.

    For example, a client turns a plain `TimeoutError` into its own connect timeout. That
    `TimeoutError` must not count as a lost reply.
    """
    return type(error).__module__.partition(".")[0] in _STANDARD_ERRORS and (
        frames.caught_by_library(error)
    )


def _history(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and every error that led to it, once each. For a group, yield its leaves."""
    pending, seen = [error], {id(error)}
    while pending:
        each = pending.pop()
        earlier = [each.__cause__, each.__context__]
        if isinstance(each, BaseExceptionGroup):
            earlier.extend(each.exceptions)
        else:
            yield each
        for it in earlier:
            if it is not None and id(it) not in seen:
                seen.add(id(it))
                pending.append(it)


def _is_network_error_from(error: BaseException, *class_names: str) -> bool:
    return is_network_error(error) and any(
        ancestor.__name__ in class_names
        for each, _ in zip(_history(error), range(MAX_DEPTH), strict=False)
        for ancestor in type(each).__mro__
    )


def _wait_on_path(path: tuple[BaseException, ...], now: float) -> float | None:
    """Return the first wait that an error asks for, from the outermost wrapper inwards."""
    for error in path:
        try:
            registration = registration_of(error)
            if registration is not None and registration.retry_after is not None:
                return seconds_asked(registration.retry_after(error), now)
            if (wait := wait_in_error(error, now)) is not None:
                return wait
        except Exception:
            continue
    return None
