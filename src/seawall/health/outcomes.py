"""Turns what a health check returned or raised into a status: `UP`, `DEGRADED` or `DOWN`.

`check.py` calls `of_value` or `of_error` after each run of a user's check. Users often return a
client's answer as it is, such as an HTTP response or `{"status": "DOWN"}`. So this file knows the
common ways in which a value reports a failure.

The *leaves* of an `ExceptionGroup` are the errors in it and in its subgroups.
"""

import inspect
from collections.abc import Mapping
from enum import Enum
from subprocess import CompletedProcess
from types import MappingProxyType
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.core.redaction import error_text, type_name
from seawall.health.results import CheckFailed, Degraded, HealthStatus

UP, DEGRADED, DOWN = HealthStatus.UP, HealthStatus.DEGRADED, HealthStatus.DOWN

# The words of Spring Boot, application/health+json, gRPC, Consul, Elasticsearch and ASP.NET.
_HEALTH_WORDS = {
    "degraded": DEGRADED,
    **dict.fromkeys(("down", "out_of_service", "not_serving", "unhealthy"), DOWN),
}
# These words also describe orders and payments, so they are ignored in an object's `status`
# attribute.
_STATUS_WORDS = {
    **_HEALTH_WORDS,
    **dict.fromkeys(("warn", "warning", "yellow"), DEGRADED),
    **dict.fromkeys(("fail", "failed", "failure", "error", "critical", "red", "unavailable"), DOWN),
}
_STATUS_KEYS = ("status", "ok", "healthy")
_MAX_WORD = 32


class CheckOutcome(NamedTuple):
    """What a check reported. `error` is the message, and `error_type` is only a class name."""

    status: HealthStatus
    error: str | None = None
    error_type: str | None = None
    details: Mapping[Any, Any] = MappingProxyType({})


def of_error(error: BaseException) -> CheckOutcome:
    """Return the outcome of a check that raised. A group is `DEGRADED` only if every leaf is."""
    found = list(classify.leaves(error))
    failed = [each for each in found if not isinstance(each, Degraded)]
    texts = (str(each) if isinstance(each, CheckFailed) else error_text(each) for each in found)
    details = [each.details for each in found if isinstance(each, CheckFailed)]
    return CheckOutcome(
        DOWN if failed else DEGRADED,
        "; ".join(texts),
        type_name((failed or found)[0]),
        {key: value for each in details for key, value in each.items()},
    )


def of_value(value: object) -> CheckOutcome:
    """Return the outcome of a check that returned. `None` passes, and other false values fail."""
    if isinstance(value, BaseException):
        return of_error(value)
    status, description = _interpret(value)
    details = value if isinstance(value, Mapping) else {}
    if status is UP:
        return CheckOutcome(UP, details=details)
    error_class = Degraded if status is DEGRADED else CheckFailed
    return CheckOutcome(status, f"the check returned {description}", error_class.__name__, details)


def _interpret(value: object) -> tuple[HealthStatus, str]:
    """Return the status that `value` means, and a description that quotes none of its data."""
    name = type(value).__name__
    if value is None:
        return UP, ""
    if (word := _word_of(value)) in _STATUS_WORDS:
        return _STATUS_WORDS[word], word.upper()
    if isinstance(value, Mapping):
        return _interpret_mapping(value)
    if isinstance(value, tuple) and value and value[0] is False:
        return DOWN, "False"
    if isinstance(value, CompletedProcess) and value.returncode:
        return DOWN, f"exit status {value.returncode}"
    if inspect.isroutine(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        return DOWN, f"a {name} that it has not run"
    # The classifier knows clients' responses, but not those of servers, such as Django's.
    code = classify.response_status(value) or getattr(value, "status_code", None)
    if _is_error_code(code):
        return DOWN, f"a {name} with status {code}"
    if (word := _word_of(_status_field(value))) in _HEALTH_WORDS:
        return _HEALTH_WORDS[word], f"a {name} with status {word.upper()}"
    try:
        passes = bool(value)
    except Exception:
        return DOWN, f"a {name}, which is neither true nor false"
    if passes:
        return UP, ""
    return DOWN, repr(value) if isinstance(value, int | float) else f"an empty or false {name}"


def _interpret_mapping(mapping: Mapping[Any, Any]) -> tuple[HealthStatus, str]:
    """Like `_interpret`, for a dict. Only its keys `status`, `ok` and `healthy` count."""
    for key, item in mapping.items():
        if not isinstance(key, str) or key.lower() not in _STATUS_KEYS:
            continue
        # A `status` of 0 means success in many APIs, so only HTTP error codes count as failures.
        if key.lower() == "status" and type(item) is int:
            status, description = DOWN if _is_error_code(item) else UP, str(item)
        else:
            status, description = _interpret(item)
        if status is not UP:
            return status, f"{key}: {description}"
    return UP, ""


def _status_field(value: Any) -> object:
    """Return the `status` attribute of an object, such as gRPC's health response."""
    status = getattr(value, "status", None)
    # Protocol buffers give an enum as its number.
    if type(value).__name__ == "HealthCheckResponse" and hasattr(value, "SERVING"):
        return None if status == value.SERVING else "NOT_SERVING"
    return status


def _word_of(value: object) -> str:
    """Return a string or an enum member's name, shortened and in lower case. Otherwise `""`."""
    if isinstance(value, Enum) and not isinstance(value, str):
        value = value.name
    if isinstance(value, bytes):
        value = value[:_MAX_WORD].decode("latin-1")
    return value[:_MAX_WORD].strip().lower() if isinstance(value, str) else ""


def _is_error_code(code: object) -> bool:
    return isinstance(code, int) and 400 <= code <= 599
