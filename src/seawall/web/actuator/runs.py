"""The endpoints for the runs of workflows."""

from contextlib import suppress
from typing import Any

from seawall.core.errors import ConfigError
from seawall.web.actuator.context import ActuatorContext, Route, actor
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.web.actuator.work import limit_of, record_json, store_of
from seawall.work.workflow import Run
from seawall.work.workflow.errors import RunConflict, RunNotFound
from seawall.work.workflow.queries import count_runs, find_run, list_runs
from seawall.work.workflow.records import HistoryEntry

_MAX_SLASHES = 8
_ANSWERS = ("approve", "reject")
_VERBS = (*_ANSWERS, "cancel", "compensate", "retry", "resolve")
_BEGINNINGS = {"started": "running", "requested": "waiting"}
# Entries about an attempt that has ended already.
_AFTERWORDS = ("retrying", "gave_up", "late")

# What a caller who may only read sees. An entry's `text` quotes results and errors.
RUN_VIEW = fields(
    *("workflow", "id", "version", "status", "startedAt", "updatedAt", "stranded"),
    awaiting=each(scalar),
    errors=each(error_type),
    attempts=each(fields("about", "name", "start", "end", "outcome")),
    history=each(
        fields(
            *("number", "time", "kind", "step", "by"),
            details=fields("attempt", "approval", error=error_type),
        )
    ),
)


def _runs(context: ActuatorContext, request: Request) -> dict[str, Any]:
    store, ask = store_of(context), request.parameter
    found = list_runs(
        store, workflow=ask("workflow"), status=ask("status"), limit=limit_of(request)
    )
    return {"counts": count_runs(store), "runs": [record_json(run) for run in found]}


def _find(context: ActuatorContext, path: str) -> Run:
    """`path` is `workflow/id`, and either may have slashes of its own."""
    store, parts, found = store_of(context), path.split("/", _MAX_SLASHES), []
    for cut in range(1, len(parts)):
        with suppress(RunNotFound, ConfigError):
            found.append(find_run(store, "/".join(parts[cut:]), workflow="/".join(parts[:cut])))
    if len(found) > 1:
        raise HTTPError(
            409, "this path names runs of two workflows; use the command `seawall runs`"
        )
    if not found:
        raise HTTPError(404, "there is no such workflow, or it has no run with this id")
    return found[0]


def _run(context: ActuatorContext, request: Request, path: str) -> dict[str, Any]:
    try:
        record = _find(context, path).record()
    except RunNotFound as error:
        raise HTTPError(404, str(error)) from None
    return {
        **record_json(record, "history"),
        "history": [{**record_json(it), "time": iso_time(it.time)} for it in record.history],
        "attempts": _attempts(record.history),
    }


def _attempts(history: list[HistoryEntry]) -> list[dict[str, Any]]:
    """Each attempt at a step or an undo, and each wait for an approval, from start to end."""
    attempts: list[dict[str, Any]] = []
    unfinished: dict[tuple[str, str], dict[str, Any]] = {}
    # Answers that were given in advance, by approval.
    early: dict[str, str] = {}
    for entry in history:
        about, _, what = entry.kind.partition("_")
        time, name = iso_time(entry.time), entry.step
        if entry.kind in ("run_cancelled", "run_compensating"):
            for key in [key for key in unfinished if key[0] == "approval"]:
                unfinished.pop(key).update(end=time, outcome="withdrawn")
        elif about == "approval" and name is None:
            early[entry.details["approval"]] = what
        elif name is None or what in _AFTERWORDS:
            continue
        elif what in _BEGINNINGS:
            begun = {"about": about, "name": name, "start": time, "end": None}
            attempts.append({**begun, "outcome": _BEGINNINGS[what]})
            if about == "approval" and (answer := early.pop(entry.details["approval"], None)):
                attempts[-1].update(end=time, outcome=answer)
            else:
                unfinished[about, name] = attempts[-1]
        elif (about, name) in unfinished:
            unfinished.pop((about, name)).update(end=time, outcome=what)
    return attempts


def _act(context: ActuatorContext, request: Request, path: str, verb: str) -> dict[str, Any]:
    own = {"approve": ["approval"], "reject": ["approval"], "resolve": ["result"]}.get(verb, [])
    request.allow_fields(*own, "reason", "by")
    by, reason = actor(request), request.text("reason")
    if verb in _ANSWERS and not request.text("approval"):
        raise HTTPError(400, "approval must name the approval")
    given = {name: request.fields[name] for name in own if name in request.fields}
    run = _find(context, path)
    try:
        getattr(run, verb)(**given, by=by, reason=reason or None)
    except (RunNotFound, RunConflict) as error:
        raise HTTPError(404 if isinstance(error, RunNotFound) else 409, str(error)) from None
    subject = f"{given['approval']} for run" if verb in _ANSWERS else "run"
    context.audit(verb.upper(), f"{subject} {run.id} of {run.workflow}", by, reason)
    return {"message": f"{verb} was recorded for run {run.id}"}


ROUTES = [
    Route("GET", "runs", _runs, fields(counts=each(each(scalar)), runs=each(RUN_VIEW))),
    Route("GET", "runs/(?P<path>.+)", _run, RUN_VIEW),
    Route("POST", f"runs/(?P<path>.+)/(?P<verb>{'|'.join(_VERBS)})", _act),
]
