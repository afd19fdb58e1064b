"""The actuator's endpoint that lists the *workers*: the processes that run jobs and workflows.

It reads their heartbeats from the database, so it covers the workers on every host.
"""

from typing import Any

from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.visibility import each, fields, scalar
from seawall.web.actuator.work import limit_of, store_of
from seawall.work.worker_records import RunningWork, WorkerRecord, count_by_status, list_workers

_MAX_RUNNING = 20

_VIEW = fields(
    *("total", "next"),
    counts=each(scalar),
    workers=each(
        fields(
            *("id", "status", "host", "pid", "seawallVersion", "release", "startedAt", "seenAt"),
            *("silentFor", "concurrency", "stalled", "runningCount"),
            queues=each(fields("name", tasks=each(scalar))),
            workflows=each(fields("name", "version")),
            running=each(fields("kind", "id", "queue", "task", "attempt", "workflow", "since")),
        )
    ),
)


def _workers(context: ActuatorContext, request: Request) -> dict[str, Any]:
    request.allow_parameters("id", "limit", "cursor")
    store, limit, cursor = store_of(context), limit_of(request), request.parameter("cursor") or "0"
    if not store.is_durable:
        raise HTTPError(404, "this actuator's store holds no queues, so it has no workers")
    if not (cursor.isdecimal() and len(cursor) < 10):
        raise HTTPError(400, "cursor must be the `next` of an earlier response")
    records, start = list_workers(store), int(cursor)
    wanted = request.parameter("id")
    matching = [it for it in records if it.id == wanted] if wanted else records
    return {
        "workers": [_worker_json(it) for it in matching[start : start + limit]],
        "counts": count_by_status(records),
        "total": len(matching),
        "next": str(start + limit) if start + limit < len(matching) else None,
    }


def _worker_json(worker: WorkerRecord) -> dict[str, Any]:
    return {
        "id": worker.id,
        "status": worker.status,
        "host": worker.host,
        "pid": worker.pid,
        "seawallVersion": worker.seawall_version,
        "release": worker.release,
        "startedAt": iso_time(worker.started_at),
        "seenAt": iso_time(worker.seen_at),
        "silentFor": worker.silent_for,
        "concurrency": worker.concurrency,
        "stalled": worker.stalled,
        "queues": [{"name": name, "tasks": tasks} for name, tasks in worker.queues.items()],
        "workflows": [
            {"name": name, "version": version}
            for name, versions in worker.workflows.items()
            for version in versions
        ],
        "running": [_running_json(it) for it in worker.running[:_MAX_RUNNING]],
        "runningCount": len(worker.running),
    }


def _running_json(work: RunningWork) -> dict[str, Any]:
    common = {"id": work.id, "since": None if work.since is None else iso_time(work.since)}
    if work.workflow is not None:
        return {"kind": "run", "workflow": work.workflow, **common}
    return {"kind": "job", "queue": work.queue, "task": work.task, "attempt": work.attempt} | common


ROUTES = [Route("GET", "workers", _workers, _VIEW)]
