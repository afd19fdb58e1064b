"""Workflows that finish or are undone, run by a scheduler, agents and a supervisor.

| Role | Decides, without I/O | Acts |
|---|---|---|
| scheduler | `decider` | `scheduler` |
| agent | `agent` | `step_executor` |
| supervisor, and people | `commands` | `supervisor`, `run` |

They share nothing but a run's journal: `entries` is its format, `state` reads it, and `journal`
stores it. `dispatcher` turns its entries into events.

`definition` and `steps` take the user's declarations, and build a `plan` from them. `run`,
`queries` and `records` read runs from a store, without the workflow's code.
"""

from seawall.work.workflow.context import StepContext
from seawall.work.workflow.definition import Workflow
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.errors import RunConflict, RunNotFound, WorkflowChanged
from seawall.work.workflow.queries import (
    RunSummary,
    count_runs,
    find_run,
    list_runs,
    stranded_versions,
)
from seawall.work.workflow.records import HistoryEntry, RunRecord
from seawall.work.workflow.run import Run
from seawall.work.workflow.steps import Step

__all__ = [
    "HistoryEntry",
    "Run",
    "RunConflict",
    "RunNotFound",
    "RunRecord",
    "RunStatus",
    "RunSummary",
    "Step",
    "StepContext",
    "Workflow",
    "WorkflowChanged",
    "count_runs",
    "find_run",
    "list_runs",
    "stranded_versions",
]
