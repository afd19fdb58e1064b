"""The actuator's endpoint for the audit trail.

The dashboard also gets its recent actions here, from `recent_entries`.
"""

import heapq
from collections.abc import Callable
from functools import partial
from typing import Any

from seawall.core.audit import AuditEntry, AuditQuery
from seawall.core.audit.entries import MAX_NUMBER
from seawall.core.redaction import mask
from seawall.stores import audit
from seawall.web.actuator.admin import scope_of
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.visibility import each, fields
from seawall.web.actuator.work import limit_of

_FILTERS = ("kind", "name", "id", "action", "source")

#: What a read-only caller sees. A reason or a filter is hidden: it may quote an error or a key.
ENTRY_VIEW = fields("number", "time", "by", "text", "count", *_FILTERS)


def recent_entries(context: ActuatorContext, limit: int) -> list[dict[str, Any]]:
    """Return the latest actions as JSON, without the application's routine ones. This blocks."""
    entries, _ = _page(context, AuditQuery(limit=limit, only_notable=True), None)
    return [_entry_json(entry) for entry in entries]


def _audit(context: ActuatorContext, request: Request) -> dict[str, Any]:
    request.allow_parameters(*_FILTERS, "limit", "before")
    kind, name, id, action, source = map(request.parameter, _FILTERS)
    query = AuditQuery(kind, name, id, action, source, limit=limit_of(request)).checked()
    entries, cursor = _page(context, query, request.parameter("before"))
    return {
        "scope": scope_of(context.observer),
        "entries": [_entry_json(entry) for entry in entries],
        "next": cursor,
    }


def _page(
    context: ActuatorContext, query: AuditQuery, cursor: str | None
) -> tuple[list[AuditEntry], str | None]:
    """Return a page of entries, and the cursor of the next page.

    The breakers may have another store than the jobs, and each store has its own trail. So the
    cursor has one `before` for each.
    """
    trails: list[Callable[[AuditQuery], list[AuditEntry]]] = [context.registry.overrides.read_audit]
    if context.store is not None and context.registry.store not in (None, context.store):
        trails.append(partial(audit.read, context.store))
    parts = [str(MAX_NUMBER)] * len(trails) if cursor is None else cursor.split("-")
    if len(parts) != len(trails) or not all(it.isdecimal() and len(it) < 20 for it in parts):
        raise HTTPError(400, "before must be the `next` of the previous page")
    befores = [query._replace(before=int(part)).checked().before for part in parts]
    found = [
        [(entry, index) for entry in read(query._replace(before=before, limit=query.limit + 1))]
        for index, (read, before) in enumerate(zip(trails, befores, strict=True))
    ]
    entries: list[AuditEntry] = []
    for entry, index in heapq.merge(*found, key=lambda it: -it[0].time):
        # Two stores may be connections to one database.
        if len(trails) == 1 or entry not in entries:
            if len(entries) == query.limit:
                return entries, "-".join(map(str, befores))
            entries.append(entry)
        befores[index] = entry.number
    return entries, None


def _entry_json(entry: AuditEntry) -> dict[str, Any]:
    return {
        **{name: getattr(entry, name) for name in ("number", "by", "text", "count", *_FILTERS)},
        "time": iso_time(entry.time),
        "reason": mask(entry.reason),
        "details": mask(dict(entry.details)),
    }


ROUTES = [Route("GET", "audit", _audit, fields("scope", "next", entries=each(ENTRY_VIEW)))]
