"""The events of health checks and operators' actions."""

from dataclasses import dataclass

from seawall.core.events import Event

__all__ = ["HealthChanged", "HealthCheckChanged", "OperatorAction"]


@dataclass(frozen=True)
class HealthCheckChanged(Event):
    """The check named `check` changed status. `error` says what is wrong with it now."""

    kind, type = "health", "CHECK_CHANGED"
    check: str
    from_status: str
    to_status: str
    error: str | None


@dataclass(frozen=True)
class HealthChanged(Event):
    """The status of all checks together changed."""

    kind, type = "health", "STATUS_CHANGED"
    from_status: str
    to_status: str


@dataclass(frozen=True)
class OperatorAction(Event):
    """The person `by` did `action` to `target` through the actuator, and gave this `reason`."""

    kind, type = "actuator", "OPERATOR_ACTION"
    action: str
    target: str
    by: str
    reason: str
