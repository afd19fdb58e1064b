"""Runs attempts. Jobs, steps, undos and conditions all go through one executor."""

from seawall.work.execution.attempt import Attempt
from seawall.work.execution.executor import Executor
from seawall.work.execution.group import Group
from seawall.work.execution.monitor import SourceStatus, WorkerStatus, worker_statuses
from seawall.work.execution.waiting import without_place

__all__ = [
    "Attempt",
    "Executor",
    "Group",
    "SourceStatus",
    "WorkerStatus",
    "without_place",
    "worker_statuses",
]
