"""Health checks, and the overall status of a service."""

from seawall.health.monitor import Health
from seawall.health.results import CheckFailed, CheckResult, Degraded, HealthReport, HealthStatus

__all__ = ["CheckFailed", "CheckResult", "Degraded", "Health", "HealthReport", "HealthStatus"]
