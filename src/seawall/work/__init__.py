"""Durable work: job queues, workflows, and the worker that runs them.

This module exports the names that users import. `docs/reference/glossary.md` defines their terms.
All state is in a SQLite or PostgreSQL database, called the *store*, so work survives the end of a
process.

- `queues` and `workflow` have the classes that users declare work with.
- `worker` runs that work. It uses `poller` to claim jobs, and `execution` to call functions.
- `schedules` makes jobs at fixed times, and `jobs` reads and manages stored jobs.
- `storage` has all the SQL.
"""

from seawall.work.hooks import Execution
from seawall.work.jobs.actions import apply_to_jobs
from seawall.work.jobs.records import JobRecord, JobRunning, PartitionStats, QueueStats
from seawall.work.jobs.schema import JobState
from seawall.work.jobs.search import search_jobs, select_jobs
from seawall.work.jobs.summaries import ErrorGroup, group_dead_jobs
from seawall.work.paging import Page
from seawall.work.payloads import InvalidPayload, StoredValueMismatch
from seawall.work.queues.context import JobContext, current_job
from seawall.work.queues.job import Job, JobFailed, JobNotFound
from seawall.work.queues.queue import Queue
from seawall.work.queues.task import Task
from seawall.work.schedules.records import ScheduleRecord
from seawall.work.schedules.schedule import Schedule
from seawall.work.worker import Worker
from seawall.work.worker_records import RunningWork, WorkerRecord, WorkerState, list_workers
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.definition import Workflow
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.errors import RunConflict, RunEnded, RunNotFound, WorkflowChanged
from seawall.work.workflow.records import HistoryEntry, RunRecord
from seawall.work.workflow.run import Run, RunFailed
from seawall.work.workflow.search import RunSummary, search_runs, select_runs
from seawall.work.workflow.steps import Step

__all__ = [
    "ErrorGroup",
    "Execution",
    "HistoryEntry",
    "InvalidPayload",
    "Job",
    "JobContext",
    "JobFailed",
    "JobNotFound",
    "JobRecord",
    "JobRunning",
    "JobState",
    "Page",
    "PartitionStats",
    "Queue",
    "QueueStats",
    "Run",
    "RunConflict",
    "RunEnded",
    "RunFailed",
    "RunNotFound",
    "RunRecord",
    "RunStatus",
    "RunSummary",
    "RunningWork",
    "Schedule",
    "ScheduleRecord",
    "Step",
    "StepContext",
    "StoredValueMismatch",
    "Task",
    "Worker",
    "WorkerRecord",
    "WorkerState",
    "Workflow",
    "WorkflowChanged",
    "apply_to_jobs",
    "current_job",
    "group_dead_jobs",
    "list_workers",
    "search_jobs",
    "search_runs",
    "select_jobs",
    "select_runs",
]
