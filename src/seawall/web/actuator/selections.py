"""The actuator's endpoints that list the jobs or workflow runs that a bulk action would change.

They change nothing. The client shows the count, and then posts the items, each with its revision,
to an endpoint in `bulk_actions.py`. So an action changes only what was counted.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from seawall.core.redaction import clean_text
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import MAX_BODY_BYTES, Request
from seawall.web.actuator.searching import MAX_SCANNED, job_conditions, page_json, run_conditions
from seawall.web.actuator.work import store_of
from seawall.work.jobs.search import select_jobs
from seawall.work.paging import Page
from seawall.work.workflow.search import select_runs

#: The most jobs and runs that one request may act on.
MAX_JOBS, MAX_RUNS = 5000, 500
# The rest of the body is for the action's other fields.
_MAX_ITEMS_BYTES = MAX_BODY_BYTES - 32 * 1024
_MAX_FILTER_LENGTH = 400
_NOT_CONDITIONS = ("action", "cursor")


def _jobs(context: ActuatorContext, request: Request) -> dict[str, Any]:
    queue, conditions = job_conditions(request, *_NOT_CONDITIONS)
    select = partial(select_jobs, store_of(context), queue=queue, **conditions)
    return _selection(request, select, MAX_JOBS, ("id", "revision"))


def _runs(context: ActuatorContext, request: Request) -> dict[str, Any]:
    workflow, conditions = run_conditions(request, *_NOT_CONDITIONS)
    select = partial(select_runs, store_of(context), workflow=workflow, **conditions)
    return _selection(request, select, MAX_RUNS, ("workflow", "id", "revision"))


def _selection(
    request: Request, select: Callable[..., Page[Any]], limit: int, fields: tuple[str, ...]
) -> dict[str, Any]:
    """Return as many of the selected items as fit in the body of the action's request."""
    action, cursor = map(request.parameter, _NOT_CONDITIONS)
    while True:
        page = select(action, limit=limit, cursor=cursor, max_scanned=MAX_SCANNED)
        items = [{name: getattr(each, name) for name in fields} for each in page]
        if len(json.dumps(items)) <= _MAX_ITEMS_BYTES:
            break
        limit = len(items) // 2
    given = (f"{name}={value}" for name, value in request.pairs if name not in _NOT_CONDITIONS)
    text = clean_text(", ".join(given), _MAX_FILTER_LENGTH)
    return page_json(page, count=len(items), items=items, filter=text)


# They have no view, because only a caller who may act needs them.
ROUTES = [Route("GET", "jobs/selection", _jobs), Route("GET", "runs/selection", _runs)]
