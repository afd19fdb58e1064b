"""What-if runs of real policies on a virtual clock."""

from seawall.simulation.report import Outcome, Report, Slice
from seawall.simulation.running import simulate
from seawall.simulation.scenario import Incident, Scenario, built_in

__all__ = ["Incident", "Outcome", "Report", "Scenario", "Slice", "built_in", "simulate"]
