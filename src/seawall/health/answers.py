"""Turns what a check returned or raised into a status."""

import inspect
from collections.abc import Mapping
from subprocess import CompletedProcess
from types import MappingProxyType
from typing import Any, NamedTuple

from seawall.core import classify
from seawall.health.display import error_text, type_name
from seawall.health.results import CheckFailed, Degraded, HealthStatus

UP, DEGRADED, DOWN = HealthStatus.UP, HealthStatus.DEGRADED, HealthStatus.DOWN

# The words of Spring Boot, application/health+json, gRPC, Consul, Elasticsearch and ASP.NET.
_STATUS_WORDS = {
    **dict.fromkeys(("degraded", "warn", "warning", "yellow"), DEGRADED),
    **dict.fromkeys(("down", "out_of_service", "not_serving", "unhealthy", "unavailable"), DOWN),
    **dict.fromkeys(("fail", "failed", "failure", "error", "critical", "red"), DOWN),
}
_VERDICT_KEYS = ("status", "ok", "healthy")


class Answer(NamedTuple):
    """`error` says what is wrong, and `error_type` names its class without quoting anything."""

    status: HealthStatus
    error: str | None = None
    error_type: str | None = None
    details: Mapping[Any, Any] = MappingProxyType({})


def of_error(error: BaseException) -> Answer:
    """A group is only degraded if every leaf is."""
    found = list(classify.leaves(error))
    failed = [each for each in found if not isinstance(each, Degraded)]
    texts = (str(each) if isinstance(each, CheckFailed) else error_text(each) for each in found)
    details = [each.details for each in found if isinstance(each, CheckFailed)]
    return Answer(
        DOWN if failed else DEGRADED,
        "; ".join(texts),
        type_name((failed or found)[0]),
        {key: value for each in details for key, value in each.items()},
    )


def of_value(value: object) -> Answer:
    """`None` passes, since a check may simply return. Any other way to say no fails."""
    if isinstance(value, BaseException):
        return of_error(value)
    status, what = _read(value)
    details = value if isinstance(value, Mapping) else {}
    if status is UP:
        return Answer(UP, details=details)
    verdict = Degraded if status is DEGRADED else CheckFailed
    return Answer(status, f"the check returned {what}", verdict.__name__, details)


def _read(value: object) -> tuple[HealthStatus, str]:
    """The status that `value` stands for, and a description that quotes no data."""
    name = type(value).__name__
    if value is None:
        return UP, ""
    if isinstance(value, str | bytes) and value:
        return _read_word(value)
    if isinstance(value, Mapping):
        for key in (key for key in _VERDICT_KEYS if key in value):
            # A `status` of 0 is success in many APIs, so of the numbers only HTTP's count.
            is_code = key == "status" and type(value[key]) is int
            status, what = _read_code(value[key]) if is_code else _read(value[key])
            if status is not UP:
                return status, f"{key}: {what}"
        return UP, ""
    if isinstance(value, tuple) and value and value[0] is False:
        return DOWN, "False"
    if isinstance(value, CompletedProcess) and value.returncode:
        return DOWN, f"exit status {value.returncode}"
    if inspect.isroutine(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        return DOWN, f"a {name} that it has not run"
    # The responses of HTTP clients and frameworks, and seawall's own reports.
    code = getattr(value, "status_code", None) or getattr(value, "status", None)
    if isinstance(code, int | str):
        status, what = _read_code(code) if isinstance(code, int) else _read_word(code)
        if status is not UP:
            return status, f"a {name} with status {what}"
    try:
        passes = bool(value)
    except Exception:
        return DOWN, f"a {name}, which is neither true nor false"
    if passes:
        return UP, ""
    return DOWN, repr(value) if isinstance(value, int | float) else f"an empty or false {name}"


def _read_word(text: str | bytes) -> tuple[HealthStatus, str]:
    word = (text.decode("latin-1") if isinstance(text, bytes) else str(text)).strip()
    return _STATUS_WORDS.get(word.lower(), UP), word


def _read_code(code: int) -> tuple[HealthStatus, str]:
    return DOWN if 400 <= code <= 599 else UP, str(int(code))
