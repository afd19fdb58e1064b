"""The actuator's endpoints that retry, cancel or delete many jobs or workflow runs at once.

The request lists each job or run with its revision, as `selections.py` returned them. So an action
changes only the jobs or runs that the user selected, and skips those that have changed since.

See `core/audit/conditions.py` for *revision*.
"""

from typing import Any

from seawall.core.audit import bulk_action
from seawall.core.wording import counted
from seawall.stores.sql import require_durable
from seawall.web.actuator.acting import Action, acting
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, is_storable
from seawall.web.actuator.selections import MAX_JOBS, MAX_RUNS
from seawall.web.actuator.work import store_of
from seawall.work.jobs.actions import DONE, apply_to_jobs
from seawall.work.workflow.bulk import apply_to_runs


def _jobs(context: ActuatorContext, request: Request, verb: str) -> dict[str, Any]:
    with acting(context, request, "items", "filter") as action:
        jobs = dict(_items(request, ("id", "revision"), MAX_JOBS))
        with bulk_action(_details(request)):
            changed = apply_to_jobs(
                store_of(context), verb, jobs.items(), by=action.by, reason=action.reason
            )
    return _reply(action, verb, "job", len(changed), len(jobs))


def _runs(context: ActuatorContext, request: Request, verb: str) -> dict[str, Any]:
    with acting(context, request, "items", "filter") as action:
        store = require_durable(store_of(context), "a workflow")
        runs = dict.fromkeys(_items(request, ("workflow", "id", "revision"), MAX_RUNS))
        with bulk_action(_details(request)):
            skipped = apply_to_runs(store, verb, list(runs), by=action.by, reason=action.reason)
    return _reply(action, verb, "run", len(runs) - len(skipped), len(runs))


def _items(request: Request, fields: tuple[str, ...], most: int) -> list[Any]:
    """Return the values of `fields` in each of the request's items."""
    items = request.fields.get("items")
    if isinstance(items, list) and len(items) <= most and all(type(it) is dict for it in items):
        found = [tuple(item.get(field) for field in fields) for item in items]
        if all(isinstance(it, str) and it and is_storable(it) for each in found for it in each):
            return found
    raise HTTPError(400, f"items must be at most {most:,} objects, each with {', '.join(fields)}")


def _details(request: Request) -> dict[str, str]:
    """Return the audit trail's note about the filter that selected the items."""
    text = request.fields.get("filter") or ""
    if not isinstance(text, str):
        raise HTTPError(400, "filter must be text")
    return {"filter": text} if text else {}


def _reply(action: Action, verb: str, noun: str, changed: int, total: int) -> dict[str, Any]:
    objects, skipped = counted(changed, noun), total - changed
    message = f"{DONE[verb].capitalize()} {objects}" if changed else "Nothing changed"
    if changed:
        action.announce(verb.upper(), objects)
    if skipped:
        message += f". Skipped {skipped:,} that had changed, or to which this does not apply"
    return {"changed": changed, "skipped": skipped, "message": message}


_VERB = f"(?P<verb>{'|'.join(DONE)})"
ROUTES = [Route("POST", f"jobs/{_VERB}", _jobs), Route("POST", f"runs/{_VERB}", _runs)]
