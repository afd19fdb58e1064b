"""The endpoints that show workflow runs, and let an operator signal, cancel or repair them."""

from contextlib import suppress
from typing import Any

from seawall.core.errors import ConfigError
from seawall.web.actuator.context import ActuatorContext, Route, actor
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.run_timeline import attempts_json
from seawall.web.actuator.searching import tags_of
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.web.actuator.work import limit_of, record_json, store_of
from seawall.work import Run, RunStatus
from seawall.work.workflow.errors import RunConflict, RunEnded, RunNotFound
from seawall.work.workflow.queries import count_runs, find_run, list_runs

_MAX_SLASHES = 8
_DECISIONS = ("approve", "reject")
_ACTIONS = (*_DECISIONS, "cancel", "compensate", "retry", "resolve", "signal")
_FIELDS = {
    **dict.fromkeys(_DECISIONS, ("approval", "data")),
    "resolve": ("result",),
    "signal": ("signal", "data", "key"),
}
_MAX_CHILDREN = 20

# What a read-only caller sees. An entry's `text` is hidden, because it quotes results and errors.
# Tags and the keys of signals are hidden too, because they are made from the run's data.
RUN_VIEW = fields(
    *("workflow", "id", "version", "status", "startedAt", "updatedAt", "stranded", "sleepsUntil"),
    "revision",
    awaiting=each(scalar),
    awaitingSignals=each(scalar),
    children=each(each(scalar)),
    blockedChildren=each(fields("workflow", "id", "status")),
    parent=fields("workflow", "id", "step", "index"),
    errors=each(error_type),
    attempts=each(fields("about", "name", "start", "end", "outcome")),
    history=each(
        fields(
            *("number", "time", "kind", "step", "by"),
            details=fields(
                "attempt", "approval", "signal", "number", "status", "command", error=error_type
            ),
        )
    ),
)


def _runs(context: ActuatorContext, request: Request) -> dict[str, Any]:
    store, parameter, tags = store_of(context), request.parameter, tags_of(request)
    workflow, status, limit = parameter("workflow"), parameter("status"), limit_of(request)
    found = list_runs(store, workflow=workflow, status=status, tags=tags, limit=limit + 1)
    shown = [record_json(run) for run in found[:limit]]
    return {"counts": count_runs(store), "runs": shown, "truncated": len(found) > limit}


def _find(context: ActuatorContext, path: str) -> Run:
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
    try:
        run = _find(context, path)
        record = run.record()
        blocked = [
            {"workflow": child.workflow, "id": child.id, "status": status}
            for status in (RunStatus.NEEDS_ATTENTION, RunStatus.WAITING)
            if record.children
            for child in run.children(status=status)[:_MAX_CHILDREN]
        ]
    except RunNotFound as error:
        raise HTTPError(404, str(error)) from None
    return {
        **record_json(record, "history"),
        "parent": record.parent,
        "children": record.children,
        "sleepsUntil": record.sleeps_until and iso_time(record.sleeps_until),
        "blockedChildren": blocked,
        "history": [{**record_json(it), "time": iso_time(it.time)} for it in record.history],
        "attempts": attempts_json(record.history),
    }


def _act(context: ActuatorContext, request: Request, path: str, verb: str) -> dict[str, Any]:
    own_fields = _FIELDS.get(verb, ())
    request.allow_fields(*own_fields, "reason", "by")
    by, reason = actor(request), request.text("reason")
    arguments = {name: request.fields[name] for name in own_fields if name in request.fields}
    names = [request.text(name) for name in own_fields[:1] if name != "result"]
    if not all(names):
        raise HTTPError(400, f"{own_fields[0]} must name the {own_fields[0]}")
    if names:
        del arguments[own_fields[0]]
    if verb != "signal":
        arguments["reason"] = reason or None
    run = _find(context, path)
    try:
        getattr(run, verb)(*names, **arguments, by=by)
    except (RunNotFound, RunConflict, RunEnded) as error:
        raise HTTPError(404 if isinstance(error, RunNotFound) else 409, str(error)) from None
    subject = f"{names[0]} for run" if names else "run"
    context.audit(verb.upper(), f"{subject} {run.id} of {run.workflow}", by, reason)
    return {"message": f"{verb} was recorded for run {run.id}"}


ROUTES = [
    Route(
        "GET", "runs", _runs, fields("truncated", counts=each(each(scalar)), runs=each(RUN_VIEW))
    ),
    Route("GET", "runs/(?P<path>.+)", _run, RUN_VIEW),
    Route("POST", f"runs/(?P<path>.+)/(?P<verb>{'|'.join(_ACTIONS)})", _act),
]
