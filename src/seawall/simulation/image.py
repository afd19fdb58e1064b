"""Draws the results of simulations side by side, as an image, with matplotlib.

Users call `plot` to compare settings. Each `Report` is one run of the same scenario, and gets a
column of charts over time: the outcomes of calls, the load on the dependency, and the latency. The
periods of *incidents*, such as an outage, are shaded.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.wording import printable
from seawall.simulation.report import Outcome, Report
from seawall.simulation.series import columns, describe_scenario, label, time_text

_COLUMNS = 90
_FORMATS = (".png", ".svg", ".pdf")
# From Okabe and Ito's palette, whose colours stay apart for colour-blind readers.
_COLOURS = {
    Outcome.ANSWERED: "#009E73",
    Outcome.STALE: "#56B4E9",
    Outcome.FAILED: "#D55E00",
    Outcome.REFUSED: "#F0C442",
    Outcome.TIMED_OUT: "#CC79A7",
    Outcome.LATE: "#777777",
}
_BLUE, _GREY = "#0072B2", "#555555"


def check_can_plot(path: Path) -> None:
    """Raise the error that `plot` would raise, so that it comes before a long run."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"the name of the image must end in one of {', '.join(_FORMATS)}")
    with needs_extra("plot", "Drawing a simulation"):
        import matplotlib  # noqa: F401


def plot(reports: Mapping[str, Report], path: str | Path) -> None:
    """Save a PNG, SVG or PDF with a column of charts for each report, under its title."""
    check_can_plot(Path(path))

    from matplotlib.figure import Figure

    first = next(iter(reports.values()))
    has_limits = any(report.timeline[0].limit is not None for report in reports.values())
    heights = [3, 2, 2, *[1.4] * has_limits]
    figure = Figure(figsize=(4 + 4.5 * len(reports), 1.4 + sum(heights)), layout="constrained")
    grid: Any = figure.subplots(
        len(heights), len(reports), sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    normal, *incidents = describe_scenario(first.scenario)
    summary = "; ".join(incidents) if len(incidents) <= 2 else f"{len(incidents)} incidents, shaded"
    heading = f"{printable(first.scenario.name)}: {normal}\n{summary}"
    figure.suptitle(heading.strip(), x=0.01, ha="left", fontsize=10.5, parse_math=False)
    for axes, (title, report) in zip(grid.T, reports.items(), strict=True):
        _draw(axes, printable(title), report)
    names = (
        "calls a second",
        "dependency load,\ncalls a second",
        "latency of answers",
        "adaptive\nlimit",
    )
    for row, name in zip(grid, names, strict=False):
        row[0].set_ylabel(name)
        if row[0].get_yscale() == "linear":
            row[0].set_ylim(bottom=0)
        entries = {
            text: handle
            for axis in row
            for handle, text in zip(*axis.get_legend_handles_labels(), strict=True)
        }
        if entries:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
            texts = sorted(entries, key=[*map(label, Outcome), *entries].index)
            row[-1].legend([*map(entries.get, texts)], texts, frameon=False, fontsize=9, **place)
    figure.savefig(path, dpi=130)


def _draw(axes: Any, title: str, report: Report) -> None:
    """Draw one report's column of charts."""
    calls, load, latency, *limit = axes
    drawn, total = columns(report, _COLUMNS), report.total
    edges = [*(column.part.start for column in drawn), report.scenario.frame.duration]
    answered = total.outcomes[Outcome.ANSWERED] / max(total.offered, 1)
    calls.set_title(f"{title}: {answered:.1%} answered", loc="left", fontsize=11, parse_math=False)

    below = [0.0] * len(drawn)
    for outcome, colour in _COLOURS.items():
        if total.outcomes[outcome]:
            above = [low + column.rate(outcome) for low, column in zip(below, drawn, strict=True)]
            style = {"fill": True, "color": colour, "linewidth": 0, "label": label(outcome)}
            calls.stairs(above, edges, baseline=below, **style)
            below = above
    received = [column.part.load / column.seconds for column in drawn]
    load.stairs(received, edges, fill=True, color="#6FAED6", label="received")
    load.stairs(below, edges, baseline=None, color="black", linewidth=0.8, label="offered")
    opened = [(it.part.start, it.seconds) for it in drawn if it.part.open_share]
    load.margins(y=0.15)
    if opened:
        strip = {"transform": load.get_xaxis_transform(), "linewidth": 0, "label": "breaker open"}
        load.broken_barh(opened, (0.95, 0.05), color=_COLOURS[Outcome.FAILED], **strip)

    for percentile, colour in ((99, _BLUE), (50, _GREY)):
        seconds = [column.part.latency(percentile) or float("nan") for column in drawn]
        latency.stairs(seconds, edges, baseline=None, color=colour, label=f"p{percentile}")
    if total.latencies:
        _label_times(latency)
    for axis in limit:
        if report.timeline[0].limit is None:
            axis.text(0.98, 0.5, "none", transform=axis.transAxes, ha="right", color=_GREY)
        else:
            axis.stairs([column.part.limit for column in drawn], edges, baseline=None, color=_BLUE)

    for axis in axes:
        for incident in report.scenario.incidents:
            axis.axvspan(incident.start, incident.end, color="black", alpha=0.06, lw=0, zorder=0)
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_xlim(0, edges[-1])
    axes[-1].set_xlabel("seconds")


def _label_times(axis: Any) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_yscale("log")
    axis.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.yaxis.set_minor_locator(NullLocator())
    axis.yaxis.set_major_formatter(lambda seconds, _: time_text(seconds))
