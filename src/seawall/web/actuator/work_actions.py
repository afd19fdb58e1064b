"""The actuator's endpoints that act on one queue, job, schedule or workflow run.

Those under `actions/` name their object in the body, where any name is exact, and need a reason.
The others name it in the path, which is shorter to type.
"""

from typing import Any

from seawall.stores.sql import require_durable
from seawall.web.actuator.acting import Action, acting
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request
from seawall.web.actuator.runs import run_at_path
from seawall.web.actuator.work import known_queue, store_of
from seawall.work import JobState, Run
from seawall.work.jobs import actions as job_actions
from seawall.work.jobs.records import find_job
from seawall.work.schedules import actions as schedule_actions
from seawall.work.workflow.queries import find_run

# For each action on a run: the end of its reply's message, and the fields that only it takes.
_RUN_ACTIONS = {
    "approve": ("has the approval", ("approval", "data")),
    "reject": ("has the rejection", ("approval", "data")),
    "signal": ("has the signal", ("signal", "data", "key")),
    "cancel": ("is being undone", ()),
    "compensate": ("is being undone", ()),
    "retry": ("is retried", ()),
    "resolve": ("is resolved", ("result",)),
    "delete": ("is deleted", ()),
}


def _queue(
    context: ActuatorContext, request: Request, verb: str, name: str | None = None
) -> dict[str, Any]:
    """Pause or resume a queue. `name` is from the path, if the path has it."""
    fields = ("ifRevision",) if name else ("ifRevision", "queue")
    with acting(context, request, *fields, needs_reason=name is None) as action:
        name, paused = name or request.name("queue"), verb == "pause"
        changed = job_actions.set_paused(
            known_queue(context, name), name, paused, **action.keywords
        )
    why_not = "was already paused" if paused else "was not paused"
    return {
        "paused": paused,
        **action.reply(changed, verb, f"queue {name}", f"is {verb}d", why_not),
    }


def _retry_dead(context: ActuatorContext, request: Request, name: str) -> dict[str, Any]:
    """Run one of a queue's dead jobs again or, with no `job` in the body, all of them."""
    # An empty id must not mean "every job".
    job = request.text("job") if "job" in request.fields else None
    fields = ("job",) if job is None else ("job", "ifRevision")
    with acting(context, request, *fields, needs_reason=False) as action:
        store = known_queue(context, name)
        if job is None:
            count = job_actions.retry_dead(store, name, by=action.by, reason=action.reason)
        elif job_actions.apply_to_job(
            store, "retry", name, job, only=JobState.DEAD, **action.keywords
        ):
            count = 1
        else:
            raise HTTPError(404, "this queue has no dead job with this id")
    jobs = f"{count} dead job{'s' * (count != 1)}"
    if count:
        action.announce("REDRIVE", f"{jobs if job is None else f'job {job}'} in queue {name}")
    return {"changed": count > 0, "retried": count, "message": f"{jobs} will run again"}


def _job(context: ActuatorContext, request: Request, verb: str) -> dict[str, Any]:
    """Retry, cancel or delete one job."""
    with acting(context, request, "queue", "id", "ifRevision") as action:
        store, queue, id = store_of(context), request.name("queue"), request.name("id")
        state = job_actions.apply_to_job(store, verb, queue, id, **action.keywords)
    if state is None:
        job = find_job(store, id)
        if job is None or job.queue != queue:
            raise HTTPError(404, "there is no such job. It may have passed its retention")
        if verb != "cancel" or job.state not in (JobState.RUNNING, JobState.CANCELLED):
            raise HTTPError(409, f"cannot {verb} job {id}: it is {job.state}")
    done = "is asked to stop" if state is JobState.RUNNING else f"is {job_actions.DONE[verb]}"
    target = f"job {id} in queue {queue}"
    return action.reply(state is not None, verb, target, done, "was already cancelled")


def _schedule(context: ActuatorContext, request: Request, verb: str) -> dict[str, Any]:
    """Pause, resume, fire or remove one schedule."""
    with acting(context, request, "queue", "name", "ifRevision") as action:
        store = require_durable(store_of(context), "a schedule")
        queue, name = request.name("queue"), request.name("name")
        changed = schedule_actions.apply_to_schedule(store, verb, queue, name, **action.keywords)
    done = (
        "fires as soon as a worker can" if verb == "fire" else f"is {schedule_actions.DONE[verb]}"
    )
    why_not = schedule_actions.WHY_UNCHANGED.get(verb, "")
    return action.reply(changed, verb, f"schedule {name} of {queue}", done, why_not)


def _run(
    context: ActuatorContext, request: Request, verb: str, path: str | None = None
) -> dict[str, Any]:
    """Act on one run. `path` is `WORKFLOW/ID`, if the request names the run in its path."""
    fields = (*_RUN_ACTIONS[verb][1], "ifRevision", *(() if path else ("workflow", "id")))
    with acting(context, request, *fields, needs_reason=path is None) as action:
        if path is None:
            run = find_run(store_of(context), request.name("id"), workflow=request.name("workflow"))
        else:
            run = run_at_path(context, path)
        return _apply_to_run(action, request, run, verb)


def _apply_to_run(action: Action, request: Request, run: Run, verb: str) -> dict[str, Any]:
    """Call the method `verb` of `run` with the request's fields, and return the reply."""
    done, fields = _RUN_ACTIONS[verb]
    arguments = {name: request.fields[name] for name in fields if name in request.fields}
    names = [request.name(each) for each in fields if each in ("approval", "signal")]
    if names:
        del arguments[fields[0]]
    # `delete` returns nothing, because it either deletes the run or raises.
    changed = getattr(run, verb)(*names, **arguments, **action.keywords) is not False
    title, done = f"run {run.id} of {run.workflow}", " ".join([done, *names])
    if changed:
        action.announce(verb.upper(), " for ".join([*names, title]))
    message = f"{title} {done}" if changed else f"Nothing changed: {title} {done} already"
    return {"changed": changed, "message": message}


_RUN_VERB = f"(?P<verb>{'|'.join(_RUN_ACTIONS)})"
ROUTES = [
    Route("POST", "actions/queue/(?P<verb>pause|resume)", _queue),
    Route("POST", f"actions/job/(?P<verb>{'|'.join(job_actions.DONE)})", _job),
    Route("POST", f"actions/schedule/(?P<verb>{'|'.join(schedule_actions.DONE)})", _schedule),
    Route("POST", f"actions/run/{_RUN_VERB}", _run),
    Route("POST", "queues/(?P<name>.+)/retry", _retry_dead),
    Route("POST", "queues/(?P<name>.+)/(?P<verb>pause|resume)", _queue),
    Route("POST", f"runs/(?P<path>.+)/{_RUN_VERB}", _run),
]
