"""What the `flights` scene shows: the calls as they end, and the closing comparison."""

import statistics
from collections.abc import Callable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from seawall.demo.flights.service import ServiceHealth
from seawall.demo.flights.shop import FareCall, FareOutcome, Shop
from seawall.policies.breaker.state import State

_MARKS = {
    FareOutcome.FRESH: ("+", "green"),
    FareOutcome.FALLBACK: ("~", "yellow"),
    FareOutcome.FAILED: ("x", "red"),
}
_STATE_STYLES = {State.CLOSED: "green", State.HALF_OPEN: "yellow", State.OPEN: "red"}
_LATE_SECONDS = 1.0


def live(shops: Sequence[Shop], state: State, width: int) -> Table:
    view = Table.grid(padding=(0, 2))
    view.add_row()
    view.add_row("flight service", Text(shops[0].service.condition.value, "bold"))
    view.add_row("circuit breaker", Text(state, f"bold {_STATE_STYLES.get(state, '')}"))
    for shop in shops:
        view.add_row(shop.title, Text.assemble(*map(_mark, shop.calls[-max(width - 20, 10) :])))
    legend = [(f"{sign} {answer.value}   ", style) for answer, (sign, style) in _MARKS.items()]
    view.add_row("", Text.assemble(*legend, ("# fresh, after over 1 s", "magenta")))
    return view


def comparison(shops: Sequence[Shop]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for shop in shops:
        table.add_column(shop.title, justify="right")

    def row(label: str, cell: Callable[[Shop], str]) -> None:
        table.add_row(label, *map(cell, shops))

    def count(answer: FareOutcome) -> Callable[[Shop], str]:
        return lambda shop: f"{sum(call.answer is answer for call in shop.calls):,}"

    def share_in_time(condition: ServiceHealth) -> Callable[[Shop], str]:
        return lambda shop: _share_in_time(
            [call for call in shop.calls if call.during is condition]
        )

    row("customers", lambda shop: f"{len(shop.calls):,}")
    row("answers, fresh", count(FareOutcome.FRESH))
    row("answers, from fallback", count(FareOutcome.FALLBACK))
    row("failed", count(FareOutcome.FAILED))
    row("p99 latency", lambda shop: f"{1000 * _p99(shop.calls):,.0f} ms")
    row("load on the flight service", lambda shop: f"{shop.service.requests:,} requests")
    table.add_row()
    table.add_row("answered within 1 s, while")
    for condition in ServiceHealth:
        row(f"  {condition.name.lower().replace('_', ' ')}", share_in_time(condition))
    return table


def _mark(call: FareCall) -> tuple[str, str]:
    is_late = call.answer is FareOutcome.FRESH and call.seconds > _LATE_SECONDS
    return ("#", "magenta") if is_late else _MARKS[call.answer]


def _p99(calls: Sequence[FareCall]) -> float:
    return statistics.quantiles((call.seconds for call in calls), n=100, method="inclusive")[-1]


def _share_in_time(calls: Sequence[FareCall]) -> str:
    served = [
        call.answer is not FareOutcome.FAILED and call.seconds <= _LATE_SECONDS for call in calls
    ]
    return f"{statistics.mean(served):.0%}" if served else "-"
