"""The endpoints that show workflow runs, and let an operator approve, cancel or repair them."""

from contextlib import suppress
from typing import Any

from seawall.core.errors import ConfigError
from seawall.web.actuator.context import ActuatorContext, Route, actor
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.web.actuator.work import limit_of, record_json, store_of
from seawall.work import Run
from seawall.work.workflow.errors import RunConflict, RunNotFound
from seawall.work.workflow.queries import count_runs, find_run, list_runs
from seawall.work.workflow.records import HistoryEntry

_MAX_SLASHES = 8
_DECISIONS = ("approve", "reject")
_ACTIONS = (*_DECISIONS, "cancel", "compensate", "retry", "resolve")
_START_EVENTS = {"started": "running", "requested": "waiting"}
# Entries about an attempt that has ended already.
_FOLLOW_UP_EVENTS = ("retrying", "gave_up", "late")

# What a read-only caller sees. An entry's `text` is hidden, because it quotes results and errors.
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
    store, parameter = store_of(context), request.parameter
    found = list_runs(
        store, workflow=parameter("workflow"), status=parameter("status"), limit=limit_of(request)
    )
    return {"counts": count_runs(store), "runs": [record_json(run) for run in found]}


def _find(context: ActuatorContext, path: str) -> Run:
    """Return the run at `workflow/id`. Both parts may contain slashes, so every split is tried."""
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
    """Return the start, end and outcome of each attempt at a step or undo, and of each approval."""
    attempts: list[dict[str, Any]] = []
    unfinished: dict[tuple[str, str], dict[str, Any]] = {}
    # Decisions that were made before the run asked for them, by approval.
    early: dict[str, str] = {}
    for entry in history:
        subject, _, event = entry.kind.partition("_")
        time, name = iso_time(entry.time), entry.step
        if entry.kind in ("run_cancelled", "run_compensating"):
            for key in [key for key in unfinished if key[0] == "approval"]:
                unfinished.pop(key).update(end=time, outcome="withdrawn")
        elif subject == "approval" and name is None:
            early[entry.details["approval"]] = event
        elif name is None or event in _FOLLOW_UP_EVENTS:
            continue
        elif event in _START_EVENTS:
            begun = {"about": subject, "name": name, "start": time, "end": None}
            attempts.append({**begun, "outcome": _START_EVENTS[event]})
            if subject == "approval" and (decision := early.pop(entry.details["approval"], None)):
                attempts[-1].update(end=time, outcome=decision)
            else:
                unfinished[subject, name] = attempts[-1]
        elif (subject, name) in unfinished:
            unfinished.pop((subject, name)).update(end=time, outcome=event)
    return attempts


def _act(context: ActuatorContext, request: Request, path: str, verb: str) -> dict[str, Any]:
    extra_fields = {"approve": ["approval"], "reject": ["approval"], "resolve": ["result"]}.get(
        verb, []
    )
    request.allow_fields(*extra_fields, "reason", "by")
    by, reason = actor(request), request.text("reason")
    if verb in _DECISIONS and not request.text("approval"):
        raise HTTPError(400, "approval must name the approval")
    arguments = {name: request.fields[name] for name in extra_fields if name in request.fields}
    run = _find(context, path)
    try:
        getattr(run, verb)(**arguments, by=by, reason=reason or None)
    except (RunNotFound, RunConflict) as error:
        raise HTTPError(404 if isinstance(error, RunNotFound) else 409, str(error)) from None
    subject = f"{arguments['approval']} for run" if verb in _DECISIONS else "run"
    context.audit(verb.upper(), f"{subject} {run.id} of {run.workflow}", by, reason)
    return {"message": f"{verb} was recorded for run {run.id}"}


ROUTES = [
    Route("GET", "runs", _runs, fields(counts=each(each(scalar)), runs=each(RUN_VIEW))),
    Route("GET", "runs/(?P<path>.+)", _run, RUN_VIEW),
    Route("POST", f"runs/(?P<path>.+)/(?P<verb>{'|'.join(_ACTIONS)})", _act),
]
