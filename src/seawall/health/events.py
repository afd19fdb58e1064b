"""The events of health checks, and of the actuator, which is seawall's HTTP API for operators.

Users receive them with `subscribe` on a `Health` or an `Actuator`. A status is `UP`, `DEGRADED` or
`DOWN`. `kind` and `type` name the event in the actuator's JSON.
"""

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
