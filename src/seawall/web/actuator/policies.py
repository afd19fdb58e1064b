"""Resilience4j's lists of policies and of their events, for every kind of policy."""

from typing import Any

from seawall.telemetry.kinds import KINDS, event_types
from seawall.web.actuator.context import Context, Route
from seawall.web.actuator.history import Query
from seawall.web.actuator.indicators import breaker_details
from seawall.web.actuator.messages import Request

_PLURALS = {kind.plural.lower(): kind.plural for kind in KINDS.values()}
# Reversed, so that of the two bulkheads the one whose name their events carry wins.
_SHELVES = {kind.singular.lower(): name for name, kind in reversed(KINDS.items())}
_TYPES = {each.type for each in event_types(routine=True)}


def _list(context: Context, request: Request, plural: str) -> dict[str, Any]:
    key = _PLURALS[plural]
    found = [each for each in context.observer.survey().readings if KINDS[each.kind].plural == key]
    if key == "circuitBreakers":
        return {key: {each.name: breaker_details(each) for each in found}}
    return {key: sorted({each.name for each in found})}


def _events(context: Context, request: Request, singular: str, rest: str | None) -> dict[str, Any]:
    shelf = _SHELVES[singular]
    records = context.history.find(event_query(shelf, rest))
    return {f"{KINDS[shelf].singular}Events": [record.as_json() for record in records]}


def event_query(shelf: str, path: str | None) -> Query:
    """`path` is `name` or `name/type`. A name may have slashes of its own, as a route's does."""
    name, _, last = (path or "").rpartition("/")
    if name and last.upper() in _TYPES:
        return Query(shelf, name, last.upper())
    return Query(shelf, path)


ROUTES = [
    Route("GET", f"(?P<plural>{'|'.join(_PLURALS)})", _list),
    Route("GET", f"(?P<singular>{'|'.join(_SHELVES)})events(?:/(?P<rest>.+))?", _events),
]
