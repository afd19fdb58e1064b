"""The actuator's endpoints that find and show jobs, their errors, their partitions and schedules.

The dashboard reads them. They change nothing, and they mask secrets in users' data.
"""

import json
from datetime import datetime
from typing import Any

from seawall.core.redaction import clean_text, mask
from seawall.core.wording import shortened
from seawall.stores import Store
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.searching import (
    MAX_SCANNED,
    PAGING,
    job_conditions,
    json_text,
    optional_time,
    page_json,
    page_view,
    require_full_token,
)
from seawall.web.actuator.visibility import each, fields, scalar
from seawall.web.actuator.work import limit_of, store_of
from seawall.work.jobs import records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.jobs.search import JobSearch
from seawall.work.jobs.summaries import group_dead_jobs, largest_partitions
from seawall.work.paging import Position
from seawall.work.schedules.records import ScheduleRecord, list_schedules
from seawall.work.stored_errors import error_type
from seawall.work.workflow import journal

_MAX_ERROR_PREVIEW, _MAX_PREVIEW = 300, 200
# The database counts a partition's jobs and sends no rows for them, so the limit can be higher.
_MAX_SCANNED_IN_PARTITIONS = 5 * MAX_SCANNED

# What a read-only caller sees. Keys and partitions are hidden: they are made from the job's data.
_JOB_VIEW = fields(
    *("id", "queue", "task", "state", "enqueuedAt", "runAt", "finishedAt", "scheduledFor"),
    *("priority", "attempts", "fence", "worker", "errorType", "revision"),
    error=error_type,
    actions=each(scalar),
    schedule=fields("queue", "name"),
)
_GROUP_VIEW = fields(
    *("queue", "task", "errorType", "count", "firstAt", "lastAt"),
    example=fields("id", error=error_type),
)
# The cursor holds a partition's name, so it is hidden too.
_PARTITIONS_VIEW = fields(
    *("omitted", "partial", "scanned"),
    partitions=each(fields("queue", "ready", "delayed", "running", "partial")),
)
_SCHEDULE_VIEW = fields(
    *("queue", "name", "task", "timing", "paused", "hasWorker", "lastTick", "nextTick"),
    *("overdue", "skipped", "revision", "lastJob"),
    lastRun=fields("workflow", "id"),
)


def _search(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /jobs`: return a page of the jobs that fit the query string."""
    search = JobSearch(store_of(context), *job_conditions(request, *PAGING))
    page = search.records(limit_of(request), request.parameter("cursor"), MAX_SCANNED, brief=True)
    return page_json(page, jobs=[_row_json(job) for job in page])


def _row_json(job: JobRecord) -> dict[str, Any]:
    arguments = [_one_line(it) for it in mask(job.args)]
    arguments += [f"{name}={_one_line(it)}" for name, it in mask(job.kwargs).items()]
    progress = (
        None if job.progress is None else shortened(_one_line(mask(job.progress)), _MAX_PREVIEW)
    )
    return {
        **_common_json(job),
        "error": job.error and clean_text(job.error, _MAX_ERROR_PREVIEW),
        "argsPreview": shortened(", ".join(arguments), _MAX_PREVIEW),
        "progressPreview": progress,
    }


def _one_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _common_json(job: JobRecord) -> dict[str, Any]:
    return {
        "id": job.id,
        "queue": job.queue,
        "task": job.task,
        "state": job.state,
        "enqueuedAt": iso_time(job.enqueued_at),
        "runAt": iso_time(job.run_at),
        "finishedAt": optional_time(job.finished_at),
        "scheduledFor": optional_time(job.scheduled_for),
        "priority": job.priority,
        "attempts": job.attempts,
        "fence": job.fence,
        "worker": job.worker,
        "errorType": error_type(job.error),
        "key": mask(job.key),
        "partition": mask(job.partition),
        "revision": job.revision,
        "actions": list(job.actions),
    }


def _job(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /job`: return one job, with its arguments, result and traceback."""
    request.allow_parameters("id", "queue")
    store, id = store_of(context), request.parameter("id")
    if id is None:
        raise HTTPError(400, "id must name the job")
    job = records.find_job(store, id)
    if job is None or request.parameter("queue") not in (None, job.queue):
        raise HTTPError(404, "there is no such job. It may have passed its retention")
    return {
        **_common_json(job),
        "error": mask(job.error),
        "traceback": mask(job.traceback),
        "argsJson": json_text(job.args),
        "kwargsJson": json_text(job.kwargs),
        "resultJson": json_text(job.result) if job.state is JobState.SUCCEEDED else None,
        "progressJson": None if job.progress is None else json_text(job.progress),
        "schedule": None if job.scheduled_for is None else _schedule_of(store, job),
    }


def _schedule_of(store: Store, job: JobRecord) -> dict[str, str] | None:
    """Return the schedule that made `job`, if that can be known.

    A job does not store it. It is known if the task has only one schedule, or from a schedule's
    last job.
    """
    found = [it for it in list_schedules(store) if (it.queue, it.task) == (job.queue, job.task)]
    if len(found) > 1:
        found = [it for it in found if it.last_job == job.id]
    return {"queue": job.queue, "name": found[0].name} if found else None


def _errors(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /jobs/errors`: return the dead jobs, grouped by task and class of error."""
    queue, conditions = job_conditions(request, *PAGING)
    limit, cursor = limit_of(request), request.parameter("cursor")
    page = group_dead_jobs(
        store_of(context), queue=queue, cursor=cursor, max_scanned=MAX_SCANNED, **conditions
    )
    groups = [
        {
            "queue": group.queue,
            "task": group.task,
            "errorType": group.error_type,
            "count": group.count,
            "firstAt": iso_time(group.first_at),
            "lastAt": iso_time(group.last_at),
            "example": {"id": group.example_id, "error": mask(group.example_error)},
            "messages": [{"start": it, "count": count} for it, count in group.messages.items()],
        }
        for group in page.items[:limit]
    ]
    return page_json(page, groups=groups, omitted=len(page) - len(groups))


def _partitions(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /partitions`: return the partitions that have the most unfinished jobs."""
    request.allow_parameters("queue", *PAGING)
    require_full_token(request, "cursor")
    queue, cursor = request.parameter("queue"), request.parameter("cursor")
    page, omitted = largest_partitions(
        store_of(context), queue, limit_of(request), cursor, _MAX_SCANNED_IN_PARTITIONS
    )
    shown = [{**it._asdict(), "name": mask(it.name)} for it in page]
    return page_json(page, partitions=shown, omitted=omitted)


def _schedules(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /schedules`: return a page of the schedules, by queue and name."""
    request.allow_parameters("queue", *PAGING)
    queue, cursor = request.parameter("queue"), request.parameter("cursor")
    limit = limit_of(request)
    after = Position.decode(cursor).key_like("", "") if cursor else ()
    stored = list_schedules(store_of(context))
    found = {(it.queue, it.name): it for it in stored if queue in (None, it.queue)}
    keys = sorted(key for key in found if key > after)
    return {
        "schedules": [_schedule_json(found[key]) for key in keys[:limit]],
        "total": len(found),
        "next": Position((), keys[limit - 1]).encode() if len(keys) > limit else None,
    }


def _schedule_json(schedule: ScheduleRecord) -> dict[str, Any]:
    job, run = schedule.last_job, None
    if job is not None and job.startswith(WORKFLOW_PREFIX):
        workflow, id = journal.run_of(job)
        job, run = None, {"workflow": workflow, "id": id}
    return {
        "queue": schedule.queue,
        "name": schedule.name,
        "task": schedule.task,
        "timing": schedule.timing,
        "paused": schedule.paused,
        "hasWorker": schedule.has_worker,
        "lastTick": _tick(schedule.last_tick),
        "nextTick": _tick(schedule.next_tick),
        "overdue": schedule.overdue,
        "skipped": schedule.skipped,
        "revision": schedule.revision,
        "lastJob": job,
        "lastRun": run,
    }


def _tick(time: datetime | None) -> str | None:
    return None if time is None else iso_time(time.timestamp())


ROUTES = [
    Route("GET", "jobs", _search, page_view(jobs=each(_JOB_VIEW))),
    Route("GET", "job", _job, _JOB_VIEW),
    Route("GET", "jobs/errors", _errors, page_view("omitted", groups=each(_GROUP_VIEW))),
    Route("GET", "partitions", _partitions, _PARTITIONS_VIEW),
    Route("GET", "schedules", _schedules, fields("total", "next", schedules=each(_SCHEDULE_VIEW))),
]
