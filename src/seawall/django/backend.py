"""`Backend`: runs the tasks of `django.tasks` on seawall's durable queues.

Users name it as the `BACKEND` in their `TASKS` setting. A *job* is seawall's stored record of one
enqueued task, and the *store* is the project's database, where jobs are kept.

Each of Django's queues is a seawall queue with one task, which imports and calls Django's task. So
a worker can run a task of any module, as Django requires, without having imported it before.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from threading import Lock
from typing import Any

from django.apps import apps
from django.core.checks import Error, Warning
from django.core.signals import setting_changed
from django.utils import timezone

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError, StoreUnavailable
from seawall.core.orm import django_db
from seawall.core.waits import block
from seawall.django import conf, database, under_test
from seawall.django.task_results import (
    METADATA_KEY,
    Attempts,
    as_datetime,
    as_json,
    find_task,
    result_of,
)
from seawall.django.tasks_api import BaseTaskBackend, base, exceptions, signals, task_backends
from seawall.policies import Retry
from seawall.stores.borrowed import BorrowedStore
from seawall.stores.caller_transaction import connection_to_join
from seawall.stores.sql import SqlStore
from seawall.work import JobFailed, JobState, Queue, current_job
from seawall.work.jobs import records
from seawall.work.queues.events import JobDead
from seawall.work.storage import job_metadata

# Django's tasks do not expect a retry after an error. These attempts are for workers that die.
_AFTER_A_CRASH_ONLY = Retry(
    "django.tasks", max_attempts=5, retry_exception_predicate=lambda _: False
)
# Django builds a backend for each thread, and they share these. By backend alias and queue name.
_queues: dict[tuple[str, str], Queue] = {}
_queues_lock = Lock()


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """Stores tasks in the project's database, in the caller's `atomic()` block if there is one.

    `OPTIONS` takes `DATABASE`, and the settings of `seawall.Queue` for all of its queues.
    """

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._settings = {name.lower(): value for name, value in self.options.items()}
        self._store = database.store(self._settings.pop("database", None))
        self._task_name = "django.tasks" if alias == "default" else f"django.tasks.{alias}"

    def queue(self, name: str = "default") -> Queue:
        """Return the seawall queue for one of Django's, to inspect it or to give it to a worker."""
        with _queues_lock:
            if (self.alias, name) not in _queues:
                _queues[self.alias, name] = self._build_queue(name)
            return _queues[self.alias, name]

    def _build_queue(self, name: str) -> Queue:
        settings = dict(self._settings)
        for key in settings.keys() & {"retry", "rate_limiter"}:
            settings[key] = conf.imported(settings[key])
        settings.setdefault("retry", _AFTER_A_CRASH_ONLY)
        queue = Queue(name, self._store, **settings)
        queue.task(name=self._task_name)(self._run)
        queue.subscribe(self._on_dead, JobDead)
        return queue

    def validate_task(self, task: Any) -> None:
        super().validate_task(task)
        if not self.queues:  # Any name is allowed, and a worker serves those that it has seen.
            self.queue(task.queue_name)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Store the task as a job, send Django's signal, and return the `TaskResult`."""
        self.validate_task(task)
        args, kwargs = as_json(args), as_json(kwargs)
        now, run_after = self._store.clock.wall() / SECOND, task.run_after
        at = run_after
        if at is not None and timezone.is_naive(at):
            at = timezone.make_aware(at, timezone.get_default_timezone())
        runner = self.queue(task.queue_name).tasks[self._task_name]
        job = runner.options(priority=int(task.priority), at=at).enqueue(
            task.module_path, args, kwargs, run_after and run_after.isoformat()
        )
        result = base.TaskResult(
            task=task,
            id=job.id,
            status=base.TaskResultStatus.READY,
            enqueued_at=as_datetime(now),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        for store in self._stores_to_read():
            record = records.find_job(store, str(result_id))
            if record is not None and record.task == self._task_name:
                attempts = Attempts.from_metadata(job_metadata.read(store, record.id))
                return result_of(self.alias, record, attempts)
        raise exceptions.TaskResultDoesNotExist(result_id)

    def _stores_to_read(self) -> Iterator[SqlStore]:
        yield (store := self._store)
        # A task that this transaction has enqueued is visible only on its connection.
        if not store.ignores_conn and (conn := block(connection_to_join(store, None))) is not None:
            conn.ensure_connection()
            borrow = nullcontext(conn.connection)
            yield BorrowedStore(store.engine, store.description, store.namespace, lambda _: borrow)

    def check(self, **kwargs: Any) -> list[Any]:
        """Return this backend's problems, for `manage.py check`."""
        title, problems = f"TASKS[{self.alias!r}]", []
        if not apps.is_installed("seawall.django"):
            message = f"{title} needs 'seawall.django' in INSTALLED_APPS."
            problems.append(Error(message, id="seawall.E003"))
        try:
            for name in self.queues or ["default"]:
                self.queue(name)
        except (ConfigError, ImportError) as error:
            problems.append(Error(f"{title}: {error}", id="seawall.E004"))
        if not self.queues:
            message = f"{title} allows any queue, but a worker serves only those in @task(...)."
            problems.append(Warning(message, hint="List the QUEUES.", id="seawall.W003"))
        return problems

    def _run(self, path: str, args: Any, kwargs: Any, run_after: Any) -> Any:
        """One attempt at a task."""
        job, store = current_job(), self._store
        attempts = Attempts.from_metadata(job.metadata)

        def save() -> None:
            metadata = {**job.metadata, METADATA_KEY: attempts.text()}
            job_metadata.write(store, job.id, job.fence, metadata)

        record = self.queue(job.queue).get(job.id).record()
        attempts.begin(record.worker or "", store.clock.wall() / SECOND)
        save()
        try:
            task, result = find_task(path), result_of(self.alias, record, attempts)
            signals.task_started.send_robust(type(self), task_result=result)
            context = [base.TaskContext(task_result=result)] if task.takes_context else []
            value = as_json(task.call(*context, *args, **kwargs))
        except BaseException as error:
            attempts.fail(error)
            with suppress(StoreUnavailable):  # The job's own record still gets this error.
                save()
            raise
        finished_at = store.clock.wall() / SECOND
        record = replace(record, state=JobState.SUCCEEDED, result=value, finished_at=finished_at)
        result = result_of(self.alias, record, attempts)
        signals.task_finished.send_robust(type(self), task_result=result)
        return value

    def _on_dead(self, event: JobDead) -> None:
        """Send `task_finished` for a failed task. An attempt cannot know that it is the last."""
        try:
            result = self.get_result(event.job)
        except (ImportError, TypeError):  # The job failed because it names no task.
            return

        def send() -> None:
            with under_test.lend_connections():
                try:
                    # Django logs the exception that is being handled.
                    raise event.error or JobFailed(f"job {event.job} lost its worker")
                except BaseException:
                    signals.task_finished.send_robust(type(self), task_result=result)

        django_db.run(send, (), strict=False)  # It cleans up the receivers' connections.


def all_queues() -> list[Queue]:
    """Return the queues of every backend of this class."""
    for backend in task_backends.all():
        if isinstance(backend, Backend):
            for name in backend.queues or ["default"]:
                backend.queue(name)
    return list(_queues.values())


def _forget_queues(setting: str, **_: Any) -> None:
    if setting == "TASKS":
        _queues.clear()


setting_changed.connect(_forget_queues)
