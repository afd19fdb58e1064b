"""Prints the results of simulations in the terminal. `seawall simulate` calls `show`.

Each `Report` is one run of the same scenario, with other settings. The output is one table that
compares them, and then bar charts over time for each. A `Column` is one bar's period of time, and
an *incident* is a period such as an outage.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from seawall.core.wording import printable
from seawall.simulation.report import Outcome, Report, Slice
from seawall.simulation.series import Column, columns, describe_scenario, label, time_text

_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " ..::||##"
_LABEL_WIDTH, _SCALE_WIDTH, _MAX_WIDTH = 18, 9, 120
_MAX_INCIDENTS_SHOWN = 8
_STYLES = {
    Outcome.ANSWERED: "green",
    Outcome.STALE: "cyan",
    Outcome.FAILED: "red",
    Outcome.REFUSED: "yellow",
    Outcome.TIMED_OUT: "magenta",
    Outcome.LATE: "bright_black",
}


class _Chart(NamedTuple):
    """One chart of the timeline. Charts with the same `scale` share a y-axis in all reports."""

    title: str
    read: Callable[[Column], float | None]
    style: str
    scale: str
    show: Callable[[float], str] = lambda rate: f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"
    height: int = 1


_CHARTS = [
    *(
        _Chart(
            label(outcome),
            lambda column, outcome=outcome: column.rate(outcome),  # type: ignore[misc]
            style,
            "answers" if outcome in (Outcome.ANSWERED, Outcome.STALE) else "losses",
            height=3 if outcome is Outcome.ANSWERED else 1,
        )
        for outcome, style in _STYLES.items()
    ),
    _Chart("dependency load", lambda it: it.part.load / it.seconds, "blue", "load", height=3),
    _Chart("breakers open", lambda it: it.part.open_share, "red", "open", "{:.0%}".format),
    _Chart("p99 latency", lambda it: it.part.latency(99), "default", "p99", time_text, 2),
    _Chart("adaptive limit", lambda it: it.part.limit, "cyan", "limit", "{:,.0f}".format, 2),
]


def show(console: Console, reports: Mapping[str, Report]) -> None:
    """Print reports of one scenario, each under its title."""
    first = next(iter(reports.values()))
    processes = f"{first.processes:,} process{'es' * (first.processes > 1)}"
    heading = (printable(first.scenario.name), "bold")
    console.print(Text.assemble(heading, (f"  {processes}, seed {first.seed}", "dim")))
    normal, *incidents = describe_scenario(first.scenario)
    if len(incidents) > _MAX_INCIDENTS_SHOWN:
        incidents[_MAX_INCIDENTS_SHOWN:] = [
            f"and {len(incidents) - _MAX_INCIDENTS_SHOWN} more incidents"
        ]
    console.print(Text("\n".join([normal, *incidents])), end="\n\n")
    console.print(_table(reports))

    width = max(min(console.width, _MAX_WIDTH) - _LABEL_WIDTH - _SCALE_WIDTH, 10)
    drawn = {title: columns(report, width) for title, report in reports.items()}
    tops: dict[str, float] = {}
    for chart in _CHARTS:
        values = [chart.read(column) or 0 for each in drawn.values() for column in each]
        tops[chart.scale] = max(tops.get(chart.scale, 0), *values)
    blocks = _ASCII_BLOCKS if console.options.ascii_only else _BLOCKS
    for title, report in reports.items():
        policies = " > ".join(report.policies).replace("_", " ")
        subtitle = (f"  {policies or 'no policies'}", "dim")
        console.print(Text.assemble("\n", (printable(title), "bold"), subtitle))
        for chart in _CHARTS:
            values = [chart.read(column) or 0 for column in drawn[title]]
            if any(values) or chart.title == label(Outcome.ANSWERED):
                for line in _bars(chart, values, tops[chart.scale] or 1, blocks):
                    console.print(line, no_wrap=True)
        for line in _axis(report, drawn[title], console.options.ascii_only):
            console.print(line, no_wrap=True)


def _table(reports: Mapping[str, Report]) -> Table:
    """Return the table of totals, with one column for each report."""
    table = Table("", box=None, pad_edge=False, padding=(0, 2))
    for title in reports:
        table.add_column(Text(printable(title)), justify="right", overflow="fold")
    totals = [report.total for report in reports.values()]
    table.add_row("calls", *(f"{total.offered:,}" for total in totals))
    for outcome, style in _STYLES.items():
        if outcome is Outcome.ANSWERED or any(total.outcomes[outcome] for total in totals):
            cells = (f"{t.outcomes[outcome]:,} {_share(t, outcome):>6}" for t in totals)
            table.add_row(Text(f"  {label(outcome)}", style), *cells)
    for percentile in (50, 95, 99):
        table.add_row(f"p{percentile} latency", *(time_text(t.latency(percentile)) for t in totals))
    table.add_row("load amplification", *map(_amplification, totals))
    if next(iter(reports.values())).scenario.incidents:
        parts = [report.during_incidents for report in reports.values()]
        table.add_row("  in incidents", *map(_amplification, parts))
        normal = [report.before_incidents for report in reports.values()]
        if any(part.outcomes[Outcome.REFUSED] for part in normal):
            table.add_row("refused in normal times", *(_share(p, Outcome.REFUSED) for p in normal))
        table.add_row("answered in incidents", *(_share(p, Outcome.ANSWERED) for p in parts))
        table.add_row("time to trip", *map(_trip, reports.values()))
        table.add_row("time to recover", *map(_recovery, reports.values()))
    return table


def _share(part: Slice, outcome: Outcome) -> str:
    return f"{part.outcomes[outcome] / part.offered:.1%}" if part.offered else "-"


def _amplification(part: Slice) -> str:
    return f"{part.load / part.offered:.2f}x" if part.offered else "-"


def _trip(report: Report) -> str:
    if "circuit_breaker" not in report.policies:
        return "no breaker"
    return "never" if report.time_to_trip is None else time_text(report.time_to_trip)


def _recovery(report: Report) -> str:
    seconds = report.time_to_recover
    return report.recovery.replace("_", " ") if seconds is None else time_text(seconds)


def _bars(chart: _Chart, values: Sequence[float], top: float, blocks: str) -> Iterator[Text]:
    """Yield the lines of one chart. The number on the right is its highest value."""
    # A gap is left at the top, so that a chart does not run into the one above it.
    full = chart.height * 8 - 2
    eighths = [max(round(value / top * full), 1) if value else 0 for value in values]
    if chart.height > 1:
        yield Text()
    for row in reversed(range(chart.height)):
        bars = "".join(blocks[min(max(each - row * 8, 0), 8)] for each in eighths)
        if row == 0:
            peak = (f" {chart.show(max(values))}", "dim")
            yield Text.assemble(f"  {chart.title}".ljust(_LABEL_WIDTH), (bars, chart.style), peak)
        elif bars.strip():
            yield Text.assemble(" " * _LABEL_WIDTH, (bars.rstrip(), chart.style))


def _axis(report: Report, drawn: Sequence[Column], ascii_only: bool) -> Iterator[Text]:
    """Yield two lines for below the charts: where the incidents are, and the times."""
    normal_mark, incident_mark = ("-", "=") if ascii_only else ("─", "━")
    incidents, line = report.scenario.incidents, Text("  incidents".ljust(_LABEL_WIDTH))
    for part, seconds in drawn:
        is_on = any(one.start < part.start + seconds and part.start < one.end for one in incidents)
        line.append(incident_mark if is_on else normal_mark, "bold red" if is_on else "dim")
    yield line
    duration, per_column = report.scenario.frame.duration, drawn[0].seconds
    rounds = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)
    tick = next((each for each in rounds if each >= 8 * per_column), rounds[-1])
    ticks = ""
    for number in range(math.floor(duration / tick) + 1):
        minutes, seconds = divmod(number * tick, 60)
        text = f"{minutes}:{seconds:02}" if tick < 600 else time_text(number * tick)
        ticks = ticks.ljust(round(number * tick / per_column)) + text
    yield Text(" " * _LABEL_WIDTH + ticks, "dim")
