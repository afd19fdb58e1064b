"""Work that outlives a process: queues, workflows, and the worker that runs them."""

from seawall.work.jobs.records import JobRecord, QueueStats
from seawall.work.jobs.schema import JobState
from seawall.work.payloads import InvalidPayload
from seawall.work.queues.context import JobContext, current_job
from seawall.work.queues.job import Job, JobFailed, JobNotFound
from seawall.work.queues.queue import Queue
from seawall.work.queues.task import Task
from seawall.work.worker import Worker
from seawall.work.workflow import (
    HistoryEntry,
    Run,
    RunConflict,
    RunNotFound,
    RunRecord,
    RunStatus,
    RunSummary,
    Step,
    StepContext,
    Workflow,
    WorkflowChanged,
)

__all__ = [
    "HistoryEntry",
    "InvalidPayload",
    "Job",
    "JobContext",
    "JobFailed",
    "JobNotFound",
    "JobRecord",
    "JobState",
    "Queue",
    "QueueStats",
    "Run",
    "RunConflict",
    "RunNotFound",
    "RunRecord",
    "RunStatus",
    "RunSummary",
    "Step",
    "StepContext",
    "Task",
    "Worker",
    "Workflow",
    "WorkflowChanged",
    "current_job",
]
