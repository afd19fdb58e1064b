"""The actuator's endpoints `/runs` and `/runs/WORKFLOW/ID`, which list and show workflow runs.

They are short to type, and return a run's whole journal. `run_details.py` has the endpoints that
search and page.
"""

from contextlib import suppress
from typing import Any

from seawall.core.errors import ConfigError
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.run_timeline import (
    RUN_VIEW,
    actions_json,
    attempts_json,
    blocked_children,
)
from seawall.web.actuator.searching import tags_of
from seawall.web.actuator.visibility import each, fields, scalar
from seawall.web.actuator.work import limit_of, record_json, store_of
from seawall.work import Run
from seawall.work.workflow.errors import RunNotFound
from seawall.work.workflow.queries import count_runs, find_run, list_runs

_MAX_SLASHES = 8


def _runs(context: ActuatorContext, request: Request) -> dict[str, Any]:
    store, parameter, tags = store_of(context), request.parameter, tags_of(request)
    workflow, status, limit = parameter("workflow"), parameter("status"), limit_of(request)
    found = list_runs(store, workflow=workflow, status=status, tags=tags, limit=limit + 1)
    shown = [record_json(run) for run in found[:limit]]
    return {"counts": count_runs(store), "runs": shown, "truncated": len(found) > limit}


def run_at_path(context: ActuatorContext, path: str) -> Run:
    """Return the run at `workflow/id`. Both parts may contain slashes, so every split is tried."""
    store, parts, found = store_of(context), path.split("/", _MAX_SLASHES), []
    for cut in range(1, len(parts)):
        with suppress(RunNotFound, ConfigError):
            found.append(find_run(store, "/".join(parts[cut:]), workflow="/".join(parts[:cut])))
    if len(found) > 1:
        raise HTTPError(
            409, "this path names runs of two workflows; name the workflow and the id separately"
        )
    if not found:
        raise HTTPError(404, "there is no such workflow, or it has no run with this id")
    return found[0]


def _run(context: ActuatorContext, request: Request, path: str) -> dict[str, Any]:
    run = run_at_path(context, path)
    record = run.record()
    return {
        **record_json(record, "history", "actions"),
        "actions": actions_json(record),
        "parent": record.parent,
        "children": record.children,
        "sleepsUntil": record.sleeps_until and iso_time(record.sleeps_until),
        "blockedChildren": blocked_children(run, record)[0],
        "history": [{**record_json(it), "time": iso_time(it.time)} for it in record.history],
        "attempts": attempts_json(record.history),
    }


ROUTES = [
    Route(
        "GET", "runs", _runs, fields("truncated", counts=each(each(scalar)), runs=each(RUN_VIEW))
    ),
    Route("GET", "runs/(?P<path>.+)", _run, RUN_VIEW, keeps_slashes=True),
]
