"""The actuator, the dashboard, and middleware for incoming requests. Each loads on first use."""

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
