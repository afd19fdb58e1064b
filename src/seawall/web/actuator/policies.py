"""Resilience4j's lists of policies and of their events, for every kind of policy."""

from typing import Any

from seawall.telemetry.kinds import KINDS, event_types
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import EVENT_VIEW, EventQuery
from seawall.web.actuator.indicators import breaker_details
from seawall.web.actuator.messages import Request
from seawall.web.actuator.visibility import each, unfiltered

_PLURALS = {kind.plural.lower(): kind.plural for kind in KINDS.values()}
# Reversed, so that of the two bulkheads the one whose name their events carry wins.
_SHELVES = {kind.singular.lower(): name for name, kind in reversed(KINDS.items())}
_TYPES = {it.type for it in event_types(routine=True)}


def _list(context: ActuatorContext, request: Request, plural: str) -> dict[str, Any]:
    key = _PLURALS[plural]
    found = [it for it in context.observer.snapshot().readings if KINDS[it.kind].plural == key]
    if key == "circuitBreakers":
        return {key: {it.name: breaker_details(it) for it in found}}
    return {key: sorted({it.name for it in found})}


def _events(
    context: ActuatorContext, request: Request, singular: str, rest: str | None
) -> dict[str, Any]:
    shelf = _SHELVES[singular]
    records = context.history.find(event_query(shelf, rest))
    return {f"{KINDS[shelf].singular}Events": [record.as_json() for record in records]}


def event_query(shelf: str, path: str | None) -> EventQuery:
    """`path` is `name` or `name/type`. A name may have slashes of its own, as a route's does."""
    name, _, last = (path or "").rpartition("/")
    if name and last.upper() in _TYPES:
        return EventQuery(shelf, name, last.upper())
    return EventQuery(shelf, path)


ROUTES = [
    Route("GET", f"(?P<plural>{'|'.join(_PLURALS)})", _list, unfiltered),
    Route(
        "GET",
        f"(?P<singular>{'|'.join(_SHELVES)})events(?:/(?P<rest>.+))?",
        _events,
        each(each(EVENT_VIEW)),
    ),
]
