"""The events that `Health` and the actuator emit."""

from dataclasses import dataclass

from seawall.core.events import Event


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
    """The overall status of the checks changed."""

    kind, type = "health", "STATUS_CHANGED"
    from_status: str
    to_status: str


@dataclass(frozen=True)
class OperatorAction(Event):
    """An operator used the actuator: `by` did `action` to `target`, and gave this `reason`."""

    kind, type = "actuator", "OPERATOR_ACTION"
    action: str
    target: str
    by: str
    reason: str
