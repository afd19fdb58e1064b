"""Exports seawall's metrics to Prometheus, and its metrics and traces to OpenTelemetry.

Users import the two classes from here. Each is loaded on first use, with the library that it needs.
`snapshots` reads the numbers, and `samples` gives them their names and labels. `process_group`
collects them from all the processes of a server.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["OpenTelemetry", "PrometheusCollector"]

if TYPE_CHECKING:
    from seawall.telemetry.otel import OpenTelemetry
    from seawall.telemetry.prometheus import PrometheusCollector
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'seawall.telemetry' has no attribute {name!r}")
        module = "otel" if name == "OpenTelemetry" else "prometheus"
        return getattr(import_module(f"seawall.telemetry.{module}"), name)

    def __dir__():
        return __all__
