"""Runs real policies against a modelled dependency on a virtual clock, to compare settings.

Users call `simulate`, or run `seawall simulate`, to see what a retry or a breaker would do in an
outage before they deploy it. `scenario.py` has the input, `runner.py` runs it, and `report.py` has
the result.
"""

from seawall.simulation.configured import Configured
from seawall.simulation.files import load_scenario
from seawall.simulation.image import plot
from seawall.simulation.recovery import Recovery
from seawall.simulation.report import Outcome, Report, Slice
from seawall.simulation.runner import simulate
from seawall.simulation.scenario import Incident, Scenario, built_in

__all__ = [
    "Configured",
    "Incident",
    "Outcome",
    "Recovery",
    "Report",
    "Scenario",
    "Slice",
    "built_in",
    "load_scenario",
    "plot",
    "simulate",
]
