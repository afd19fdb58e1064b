"""seawall's HTTP parts. Users import these names from here, and each is loaded on first use.

- `actuator` is an HTTP API for operators: health, metrics, circuit breakers, queues and workflows.
- `dashboard` is the web page that the actuator serves.
- `middleware` applies rate limits, bulkheads and timeouts to an application's incoming requests.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "ASGIMiddleware",
    "AccessRequest",
    "Actuator",
    "ActuatorServer",
    "Incoming",
    "Limit",
    "Problem",
    "WSGIMiddleware",
    "problem_for",
]

if TYPE_CHECKING:
    from seawall.web.actuator import AccessRequest, Actuator, ActuatorServer
    from seawall.web.middleware import (
        ASGIMiddleware,
        Incoming,
        Limit,
        Problem,
        WSGIMiddleware,
        problem_for,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'seawall.web' has no attribute {name!r}")
        package = "actuator" if name.startswith(("Access", "Actuator")) else "middleware"
        return getattr(import_module(f"seawall.web.{package}"), name)

    def __dir__():
        return __all__
