"""The results of health checks, and the errors that a check raises to report a problem.

`Health.run` returns a `HealthReport`, with one `CheckResult` for each of the user's checks. A check
is *critical* if its failure makes the whole service `DOWN`. A *probe* is the HTTP request with
which Kubernetes or a load balancer asks for the status.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from seawall.core.errors import SeawallError


class HealthStatus(StrEnum):
    """The status of a check or a service. A probe gets 503 for `DOWN`, and otherwise 200."""

    UP = "UP"
    DEGRADED = "DEGRADED"
    DOWN = "DOWN"


class CheckFailed(SeawallError):
    """Raise this in a check to fail it. The report shows the keywords as the check's details."""

    def __init__(self, message: str = "", /, **details: Any) -> None:
        super().__init__(message)
        self.details = details


class Degraded(CheckFailed):
    """Raise this in a check to report that a component works but needs attention."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The result of one run of a check.

    `response_time` is in seconds, and `time` is when the run ended, in seconds since the epoch.
    `error_type` is the error's class name. Unlike the message in `error`, it cannot hold a secret.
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
    """The overall status, and each check's result by name.

    `draining` is true if the status is `DOWN` because `Health.drain` was called.
    """

    status: HealthStatus
    checks: Mapping[str, CheckResult]
    draining: bool


def overall(results: Iterable[CheckResult]) -> HealthStatus:
    """Combine results into one status. Only a critical check can make it `DOWN`."""
    unhealthy = [result for result in results if result.status is not HealthStatus.UP]
    if any(result.critical and result.status is HealthStatus.DOWN for result in unhealthy):
        return HealthStatus.DOWN
    return HealthStatus.DEGRADED if unhealthy else HealthStatus.UP
