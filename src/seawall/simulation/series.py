"""Prepares the figures of a simulation's `Report` for display.

Both `terminal.py` and `image.py` use it. A report's timeline has up to 1,200 *slices*, each a short
period with the outcomes of its calls. A chart needs fewer points, so slices are merged into
*columns*.
"""

from collections.abc import Callable
from typing import NamedTuple

from seawall.core.durations import describe, nanos
from seawall.simulation.report import Outcome, Report, Slice, merged
from seawall.simulation.scenario import Scenario


class Column(NamedTuple):
    """Neighbouring slices merged into one, which lasts `seconds`."""

    part: Slice
    seconds: float

    def rate(self, outcome: Outcome) -> float:
        return self.part.outcomes[outcome] / self.seconds


def columns(report: Report, max_columns: int) -> list[Column]:
    """Merge the timeline into at most `max_columns`. All but the last have the same length."""
    timeline, duration = report.timeline, report.scenario.frame.duration
    size = -(-len(timeline) // max_columns)
    parts = [merged(timeline[first : first + size]) for first in range(0, len(timeline), size)]
    return [Column(part, min(size * report.step, duration - part.start)) for part in parts]


def label(outcome: Outcome) -> str:
    return {Outcome.STALE: "answered, stale", Outcome.LATE: "too late"}.get(
        outcome, outcome.replace("_", " ")
    )


def time_text(seconds: float | None) -> str:
    """Format a duration with three significant digits."""
    return "-" if seconds is None else describe(nanos(float(f"{seconds:.3g}")))


def describe_scenario(scenario: Scenario) -> list[str]:
    """Return one line for the normal conditions, and then one for each incident."""
    normal = scenario.normal
    lines = [
        f"{normal.rate:,g} calls/s for {time_text(scenario.frame.duration)}, to a dependency that "
        f"works on {normal.capacity:,} at once and takes {time_text(normal.latency)}"
    ]
    for incident in scenario.incidents:
        changes = ", ".join(_CHANGES[name](value) for name, value in incident.changes.items())
        lines.append(f"{time_text(incident.start)} to {time_text(incident.end)}: {changes}")
    return lines


_CHANGES: dict[str, Callable[[float], str]] = {
    "rate": "{:,g} calls/s".format,
    "capacity": "{:,} at once".format,
    "backlog": "room for {:,} to wait".format,
    "latency": lambda seconds: f"a call takes {time_text(seconds)}",
    "latency_spread": "p99 is {:g} times the median".format,
    "error_rate": "{:g}% of calls fail".format,
}
