"""The actuator's endpoints that list policies and their recent events, as Resilience4j does.

Each *kind* of policy gets two paths, such as `/retries` and `/retryevents`. That includes the kinds
that a user registers.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from seawall.core.kinds import PolicyKind
from seawall.policies.kinds import KINDS
from seawall.telemetry.kinds import event_types
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import EventQuery, event_view
from seawall.web.actuator.indicators import breaker_details
from seawall.web.actuator.messages import Request
from seawall.web.actuator.visibility import each, unfiltered


def _list(context: ActuatorContext, request: Request, key: str) -> dict[str, Any]:
    found = [it for it in context.observer.snapshot().policies if KINDS[it.kind].plural == key]
    if key == "circuitBreakers":
        return {key: {it.name: breaker_details(it) for it in found}}
    return {key: sorted({it.name for it in found})}


def _events(
    context: ActuatorContext, request: Request, kind: PolicyKind, rest: str | None
) -> dict[str, Any]:
    records = context.history.find(event_query(kind.name, rest))
    return {f"{kind.singular}Events": [record.as_json() for record in records]}


def event_query(category: str, path: str | None) -> EventQuery:
    """Parse `name` or `name/type` into a query. The name itself may contain slashes."""
    name, _, last = (path or "").rpartition("/")
    if name and last.upper() in {it.type for it in event_types(routine=True)}:
        return EventQuery(category, name, last.upper())
    return EventQuery(category, path)


def paths_of(kind: PolicyKind) -> tuple[str, str]:
    """Return the paths of a kind's policies and of its events: `retries` and `retryevents`."""
    return kind.plural.lower(), f"{kind.singular.lower()}events"


def routes(kinds: Sequence[PolicyKind]) -> Iterator[Route]:
    """Yield the two routes of each kind. The two bulkheads share theirs."""
    # Reversed, so that the first kind with a path wins. Thread pools emit the bulkhead's events.
    for kind in {it.plural: it for it in reversed(kinds)}.values():
        list_path, events_path = paths_of(kind)
        yield Route("GET", list_path, partial(_list, key=kind.plural), unfiltered)
        pattern = f"{events_path}(?:/(?P<rest>.+)?)?"
        yield Route(
            "GET", pattern, partial(_events, kind=kind), each(each(event_view)), keeps_slashes=True
        )
