"""What a check can say, and what the checks say together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from seawall.core.errors import SeawallError


class HealthStatus(StrEnum):
    """`DEGRADED` still serves: probes get 200 for it, and 503 only for `DOWN`."""

    UP = "UP"
    DEGRADED = "DEGRADED"
    DOWN = "DOWN"


class CheckFailed(SeawallError):
    """Raise this from a check to fail with `details` for the report."""

    def __init__(self, message: str = "", /, **details: Any) -> None:
        super().__init__(message)
        self.details = details


class Degraded(CheckFailed):
    """Raise this from a check whose subject works but needs attention."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    """One run of one check. It took `response_time` seconds and ended at the epoch `time`.

    `error_type` is the name of the error's class, which unlike `error` cannot quote a secret.
    """

    status: HealthStatus
    critical: bool
    response_time: float
    time: float
    error: str | None
    details: Mapping[str, Any]
    error_type: str | None = None


@dataclass(frozen=True, slots=True)
class HealthReport:
    """The results of the checks, by name. `draining` says that this report is `DOWN` on purpose."""

    status: HealthStatus
    checks: Mapping[str, CheckResult]
    draining: bool


def overall(results: Iterable[CheckResult]) -> HealthStatus:
    """Only a critical check can take the whole service down."""
    troubled = [result for result in results if result.status is not HealthStatus.UP]
    if any(result.critical and result.status is HealthStatus.DOWN for result in troubled):
        return HealthStatus.DOWN
    return HealthStatus.DEGRADED if troubled else HealthStatus.UP
