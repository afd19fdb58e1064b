"""Health checks, and the overall status of a service.

Users add checks to a `Health` object, which answers Kubernetes' liveness and readiness probes.
Start reading at `monitor.py`. The ready-made checks of `seawall.checks` are in `builtin/`.
"""

from seawall.health.monitor import Health
from seawall.health.results import CheckFailed, CheckResult, Degraded, HealthReport, HealthStatus

__all__ = ["CheckFailed", "CheckResult", "Degraded", "Health", "HealthReport", "HealthStatus"]
