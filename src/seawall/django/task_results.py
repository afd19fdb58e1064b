"""Converts seawall's record of a job into the `TaskResult` of `django.tasks`.

`backend.py` stores each enqueued task as a *job*. Django's result has more details than the job's
record, such as the error and the worker of every attempt. `Attempts` keeps those as JSON in the
job's metadata.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from seawall.django.tasks_api import base, normalize_json
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import describe_error

METADATA_KEY = "django.tasks"
# Older errors are dropped, since a traceback can have 16 kB.
_MAX_ERRORS = 20
_STATUSES = {
    JobState.READY: "READY",
    JobState.DELAYED: "READY",
    JobState.RUNNING: "RUNNING",
    JobState.SUCCEEDED: "SUCCESSFUL",
}


@dataclass
class Attempts:
    """The details of a job's attempts that its record lacks. Times are seconds since the epoch."""

    started_at: float | None = None
    last_attempted_at: float | None = None
    worker_ids: list[str] = field(default_factory=list)
    #: The path of each error's class, and its traceback.
    errors: list[list[str]] = field(default_factory=list)
    #: Whether `errors` ends with the error of the last attempt.
    has_last_error: bool = False

    @classmethod
    def from_metadata(cls, metadata: Any) -> Self:
        """Return the attempts that `text` has put into a job's metadata."""
        return cls(**json.loads(metadata.get(METADATA_KEY, "{}")))

    def text(self) -> str:
        """Return the value for `METADATA_KEY`."""
        return json.dumps(asdict(self))

    def begin(self, worker: str, now: float) -> None:
        """Add an attempt."""
        self.started_at, self.last_attempted_at = self.started_at or now, now
        self.worker_ids.append(worker)
        self.has_last_error = False

    def fail(self, error: BaseException) -> None:
        """Add the error of the last attempt."""
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        self.errors = [*self.errors[1 - _MAX_ERRORS :], [path, describe_error(error)[1]]]
        self.has_last_error = True


def as_json(value: Any) -> Any:
    """Return `value` as a task gets it back. Raises Django's `TypeError` if it is not JSON."""
    return json.loads(json.dumps(normalize_json(value)))


def find_task(path: str) -> Any:
    """Import the task at `path`. A job cannot name any other object, and so cannot run it."""
    task = import_string(path)
    if not isinstance(task, base.Task):
        raise TypeError(f"{path} is not a task of django.tasks")
    return task


def result_of(alias: str, record: JobRecord, attempts: Attempts) -> Any:
    """Return the `TaskResult` of a job of the backend `alias`."""
    path, args, kwargs, run_after = record.args
    task = replace(
        find_task(path),
        backend=alias,
        queue_name=record.queue,
        priority=record.priority,
        run_after=run_after and datetime.fromisoformat(run_after),
    )
    status, errors = _STATUSES.get(record.state, "FAILED"), attempts.errors
    if status == "FAILED" and not (record.state is JobState.DEAD and attempts.has_last_error):
        errors = [*errors, _error_of(record)]
    result = base.TaskResult(
        task=task,
        id=record.id,
        status=base.TaskResultStatus(status),
        enqueued_at=as_datetime(record.enqueued_at),
        started_at=as_datetime(attempts.started_at),
        last_attempted_at=as_datetime(attempts.last_attempted_at),
        finished_at=as_datetime(record.finished_at),
        args=args,
        kwargs=kwargs,
        backend=alias,
        errors=[base.TaskError(exception_class_path=p, traceback=text) for p, text in errors],
        worker_ids=list(attempts.worker_ids),
    )
    object.__setattr__(result, "_return_value", record.result)
    return result


def _error_of(record: JobRecord) -> list[str]:
    """Return the error to show for a job that timed out, lost its worker, or was cancelled."""
    reason = record.state is JobState.DEAD and (record.traceback or record.error)
    is_timeout = (record.error or "").partition(":")[0].endswith(".TimeLimitExceeded")
    name = "TimeLimitExceeded" if reason and is_timeout else "JobFailed"
    return [f"seawall.{name}", reason or f"seawall.JobFailed: the job is {record.state}\n"]


def as_datetime(seconds: float | None) -> datetime | None:
    """Return the time as `timezone.now()` would: naive, unless `USE_TZ` is on."""
    if seconds is None:
        return None
    aware = datetime.fromtimestamp(seconds, UTC)
    return aware if settings.USE_TZ else timezone.make_naive(aware, timezone.get_default_timezone())
