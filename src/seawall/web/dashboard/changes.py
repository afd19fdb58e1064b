"""The endpoint for the dashboard's list of recent changes.

It merges two sources. Operators' actions come from the audit trail. Changes of a breaker's state,
of a health check and of the configuration come from the events of this server.
"""

from collections.abc import Iterable
from typing import Any

from seawall.core.redaction import clean
from seawall.core.waits import Steps
from seawall.web.actuator.audit import ENTRY_VIEW
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import NOTABLE, EventQuery, EventRecord
from seawall.web.actuator.messages import Request, iso_time
from seawall.web.actuator.visibility import each, error_type, fields
from seawall.web.actuator.work import limit_of
from seawall.web.dashboard.store_data import MAX_ACTIONS, StoreData

# Server processes see one change within this many seconds of each other.
_SAME_CHANGE = 2.0
_TO_HELD_STATE = ("_TO_FORCED_OPEN", "_TO_DISABLED", "_TO_METRICS_ONLY")

_EXTRAS_VIEW = fields("stateTransition", "check", "fromStatus", "toStatus", errorMessage=error_type)
_EVENT_VIEW = fields("key", "type", "time", "count", "name", extras=_EXTRAS_VIEW)
_VIEW = fields(error=error_type, changes=each(lambda it: ENTRY_VIEW(it) | _EVENT_VIEW(it)))


def _changes(context: ActuatorContext, request: Request) -> Steps[dict[str, Any]]:
    request.allow_parameters("limit")
    limit = min(limit_of(request), MAX_ACTIONS)
    _, error = yield from context.store_data.get()
    entries = (context.store_data.last or StoreData()).actions
    records = yield from context.run_blocking(lambda: context.history.find(EventQuery(NOTABLE)))
    overridden = {it["name"] for it in entries if it["kind"] == "breaker"}
    # Leave out the transitions that an override caused. The operator's action shows the same
    # change, and also who made it and why.
    events = _merged(it for it in records if not (it.name in overridden and _is_hold(it)))
    actions = [{**it, "type": "ACTION", "key": f"action-{it['number']}"} for it in entries]
    changes = sorted([*events, *actions], key=lambda change: change["time"], reverse=True)
    return {"changes": changes[:limit], "error": error}


def _is_hold(record: EventRecord) -> bool:
    """Whether the event is a breaker's change to a state that only an operator can set."""
    return str(record.extras.get("stateTransition")).endswith(_TO_HELD_STATE)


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


ROUTES = [Route("GET", "changes", _changes, _VIEW)]
