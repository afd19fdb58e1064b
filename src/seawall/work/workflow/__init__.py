"""Workflows that finish or are undone, run by a scheduler, agents and a supervisor.

| Role | Decides, without I/O | Acts |
|---|---|---|
| scheduler | `decider` | `scheduler` |
| agent | `agent` | `step_executor` |
| supervisor, and people | `commands` | `supervisor`, `run` |

They share nothing but a run's journal: `entries` is its format, `state` reads it, and `journal`
stores it. `dispatcher` turns its entries into events.

`definition` and `steps` take the user's declarations, and build a `plan` from them. `run`,
`queries`, `search` and `records` read runs from a store, without the workflow's code.
"""

from seawall.work.workflow.queries import count_runs, find_run, list_runs, stranded_versions

# `seawall.work` exports the classes.
__all__ = ["count_runs", "find_run", "list_runs", "stranded_versions"]
