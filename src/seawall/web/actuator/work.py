"""The actuator's endpoints that list queues, a queue's jobs, and the leaders of elections.

The other endpoints for jobs and workflows also use the helpers here.
"""

import dataclasses
from typing import Any

from seawall.core.redaction import clean, clean_text
from seawall.election import leaders
from seawall.stores import Store
from seawall.web.actuator import visibility
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import camel_case
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.work.jobs import records

_MAX_TRACEBACK_LENGTH = 20_000

# What a read-only caller sees. A job's key is hidden, because it is made from the job's data.
JOB_VIEW = visibility.fields(
    *("id", "queue", "task", "state", "enqueuedAt", "runAt", "finishedAt"),
    *("priority", "attempts", "fence", "worker", "revision"),
    error=visibility.error_type,
)
QUEUE_VIEW = visibility.fields(
    *("name", "paused", "depth", "ready", "delayed", "running", "dead", "oldestAge"),
    *("arrivalRate", "successRate", "deathRate", "revision"),
    readyByTask=visibility.each(visibility.scalar),
)
LEADER_VIEW = visibility.fields("name", "holder", "fence", "electedAt", "expiresIn")


def store_of(context: ActuatorContext) -> Store:
    """Return the actuator's store, or raise a 404 if it has none."""
    if context.store is None:
        raise HTTPError(404, "this actuator has no store")
    return context.store


def limit_of(request: Request) -> int:
    """Return the query parameter `limit`, which is 50 by default."""
    text = request.parameter("limit") or "50"
    if not (text.isdecimal() and len(text) < 5 and 1 <= int(text) <= 1000):
        raise HTTPError(400, "limit must be a whole number from 1 to 1000")
    return int(text)


def record_json(record: Any, *excluded: str) -> dict[str, Any]:
    """Convert a stored record to JSON: camel-case names, ISO 8601 times, and secrets masked."""
    shown = {}
    for name in (each.name for each in dataclasses.fields(record) if each.name not in excluded):
        value = getattr(record, name)
        if name.endswith("_at") and value is not None:
            value = iso_time(value)
        elif name == "traceback" and value is not None:
            value = clean_text(value, _MAX_TRACEBACK_LENGTH)
        # Clients use these fields to address the record, so they are never masked.
        elif name not in ("id", "name", "queue", "workflow"):
            value = clean(value)
        shown[camel_case(name)] = value
    if hasattr(record, "revision"):
        shown["revision"] = record.revision
    return shown


def known_queue(context: ActuatorContext, name: str) -> Store:
    """Return the store, or raise a 404 if it has no queue of this name."""
    store = store_of(context)
    if name not in records.queue_names(store):
        raise HTTPError(404, "there is no queue of this name")
    return store


def _queues(context: ActuatorContext, request: Request) -> dict[str, Any]:
    stats = records.queue_stats(store_of(context))
    return {"queues": {each.name: record_json(each, "name") for each in stats}}


def _jobs(context: ActuatorContext, request: Request, name: str) -> dict[str, Any]:
    state = request.parameter("state") or "dead"
    limit = limit_of(request)
    jobs = records.list_jobs(known_queue(context, name), name, state, limit + 1)
    return {"jobs": [record_json(job) for job in jobs[:limit]], "truncated": len(jobs) > limit}


def _leaders(context: ActuatorContext, request: Request) -> dict[str, Any]:
    return {
        "leaders": {each.name: record_json(each, "name") for each in leaders(store_of(context))}
    }


ROUTES = [
    Route("GET", "queues", _queues, visibility.fields(queues=visibility.each(QUEUE_VIEW))),
    Route(
        "GET",
        "queues/(?P<name>.+)/jobs",
        _jobs,
        visibility.fields("truncated", jobs=visibility.each(JOB_VIEW)),
    ),
    Route("GET", "leaders", _leaders, visibility.fields(leaders=visibility.each(LEADER_VIEW))),
]
