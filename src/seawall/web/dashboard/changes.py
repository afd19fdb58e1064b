"""The endpoint for the dashboard's recent changes: actions, transitions, checks and reloads."""

from collections.abc import Iterable
from typing import Any

from seawall.core.redaction import clean
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import NOTABLE, EventQuery, EventRecord
from seawall.web.actuator.messages import Request, iso_time
from seawall.web.actuator.visibility import each, error_type, fields
from seawall.web.actuator.work import limit_of

# Server processes see one change within this many seconds of each other.
_SAME_CHANGE = 2.0

_EXTRAS_VIEW = fields("stateTransition", "check", "fromStatus", "toStatus", errorMessage=error_type)
_CHANGE_VIEW = fields("key", "type", "time", "count", "name", extras=_EXTRAS_VIEW)


def _changes(context: ActuatorContext, request: Request) -> dict[str, Any]:
    request.allow_parameters("limit")
    records = context.history.find(EventQuery(NOTABLE))
    changes = _merged(it for it in records if it.kind != "actuator")
    changes.sort(key=lambda change: change["time"], reverse=True)
    return {"changes": changes[: limit_of(request)]}


def _merged(records: Iterable[EventRecord]) -> list[dict[str, Any]]:
    """Return one change for each event, newest first. `count` is how many processes had it."""
    changes: list[dict[str, Any]] = []
    latest: dict[tuple[Any, ...], tuple[EventRecord, dict[str, Any]]] = {}
    for record in records:
        subject = record.type, record.name, record.extras.get("check")
        first, change = latest.get(subject, (record, {}))
        if change and first.extras == record.extras and record.time - first.time < _SAME_CHANGE:
            change["count"] += 1
            continue
        change = {
            "key": f"event-{record.sequence}",
            "type": record.type,
            "time": iso_time(record.time),
            "count": 1,
            "name": record.name,
            "extras": clean(record.extras),
        }
        latest[subject] = record, change
        changes.append(change)
    return changes[::-1]


ROUTES = [Route("GET", "changes", _changes, fields(error=error_type, changes=each(_CHANGE_VIEW)))]
