"""Durable workflows (sagas): lists of steps that either all finish, or are undone.

Start reading at `definition.py`, which has `Workflow`. It and `steps` build a `plan` from the
user's declarations. A worker then runs the plan, in the Scheduler Agent Supervisor pattern:

- The *scheduler* decides which step is next (`decider`), and stores that (`scheduler`).
- An *agent* makes one attempt at a step (`agent`, `step_executor`).
- The *supervisor* takes runs back from workers that have died (`supervisor`, `commands`).

They share only a run's journal. `entries` is its format, `state` reads it, and `journal` stores it.
`run`, `queries`, `search` and `records` read runs without the workflow's code.

A run is *parked* while it waits and no worker holds it. A step is *in doubt* if an attempt failed,
but may have taken effect, as after a timeout.
"""

from seawall.work.workflow.queries import count_runs, find_run, list_runs, stranded_versions

# `seawall.work` exports the classes.
__all__ = ["count_runs", "find_run", "list_runs", "stranded_versions"]
