"""The endpoints that change how policies behave: overrides of breakers, and `refresh`."""

import time
from contextlib import nullcontext
from functools import partial
from typing import Any

from seawall.config import Registry
from seawall.core.durations import describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.redaction import clean_text
from seawall.core.settings import Duration
from seawall.policies import CircuitBreaker
from seawall.policies.breaker.state import State
from seawall.policies.overrides import FleetStatus, Override
from seawall.telemetry.snapshots import Observer
from seawall.web.actuator import visibility
from seawall.web.actuator.context import ActuatorContext, Route, actor
from seawall.web.actuator.messages import HTTPError, Request, iso_time

# Resilience4j's three, and the end of an override without closing a breaker that opened by itself.
_UPDATES = {
    "CLOSE": State.CLOSED,
    "FORCE_OPEN": State.FORCED_OPEN,
    "DISABLE": State.DISABLED,
    "RELEASE": None,
}
_REACH = {
    "fleet": "every process that shares the store follows within 2 s",
    "server": "there is no store, so this reached the workers of one server only",
    "process": "there is no store, so this reached one process only",
}
# Seconds.
_RELOAD_TIMEOUT, _OVERRIDE_TIMEOUT = 20.0, 2.0

OVERRIDE_VIEW = visibility.fields("state", "by", "reason", "since", "until")


def follow_commands(observer: Observer) -> None:
    """Make this process apply the refreshes and overrides that other workers receive."""
    registry, workers = observer.registry, observer.workers
    workers.topics["process"] = lambda _: _processes_json(registry.overrides.status())
    workers.commands.handle("refresh", lambda _, is_late: _reload_here(registry))
    workers.commands.handle("override", partial(_override_here, registry))
    workers.catch_up(is_late=True)


def scope_of(observer: Observer) -> str:
    """How far an override reaches."""
    if observer.registry.overrides.reaches_fleet:
        return "fleet"
    return "server" if observer.workers.has_group else "process"


def _update_state(context: ActuatorContext, request: Request, name: str) -> dict[str, Any]:
    request.allow_fields("updateState", "for", "reason", "by")
    update = request.text("updateState").upper()
    if update not in _UPDATES:
        raise HTTPError(400, f"updateState must be one of {', '.join(_UPDATES)}")
    state, lasts, by, reason = _UPDATES[update], None, actor(request), request.text("reason")
    if text := request.text("for"):
        if state in (None, State.CLOSED):
            raise HTTPError(400, f"{update} happens once, so it takes no 'for'")
        lasts = Duration(nanos(1)).check("for", text)
    here, scope = context.registry.find(CircuitBreaker, name), scope_of(context.observer)
    if here is None and not _is_known(context, name):
        raise HTTPError(404, "there is no circuit breaker of this name")
    workers = context.observer.workers
    with workers.commands.lock if scope == "server" else nullcontext():
        _override(context.registry, name, state, lasts, by, reason)
        if scope == "server":
            until = None if lasts is None else time.time() + lasts
            workers.publish("override", name, [name, state, until, by, reason])
    period = "" if lasts is None else f" for {describe(nanos(lasts))}"
    context.audit(update + period, f"circuit breaker {name}", by, reason)
    if scope == "server":
        replies, behind = workers.confirm("override", name, _OVERRIDE_TIMEOUT)
        behind += sum("error" in reply for reply in replies.values())
        if behind:
            raise HTTPError(
                504, f"{behind} workers have not confirmed it, and follow when they can"
            )
    return {
        "circuitBreakerName": name,
        "currentState": state if here is None else here.state,
        "message": f"{name} state has been changed successfully; {_REACH[scope]}",
        "scope": scope,
    }


def _is_known(context: ActuatorContext, name: str) -> bool:
    """A breaker is built at its first use, so perhaps only another process has it yet."""
    found = _overrides(context, None)
    return name in found["overrides"] or any(
        name in each["circuitBreakers"] for each in found["processes"]
    )


def _override(
    registry: Registry, name: str, state: State | None, lasts: float | None, by: str, reason: str
) -> None:
    if state is None:
        registry.overrides.release(name, by=by, reason=reason)
    else:
        registry.overrides.force(name, state, duration=lasts, by=by, reason=reason)


def _override_here(registry: Registry, command: list[Any], is_late: bool) -> dict[str, Any]:
    name, state, until, by, reason = command
    # A worker that names the same group can belong to a later deploy, which has a store.
    if not registry.overrides.reaches_fleet:
        left = None if until is None else until - time.time()
        # Closing happens once, so it is not meant for a worker that starts later.
        has_ended = (left is not None and left <= 0) or (is_late and state == State.CLOSED)
        # An override lasts at least a second.
        lasts = None if left is None else max(left, 1.0)
        _override(registry, name, None if has_ended else state, lasts, by, reason)
    return {}


def _overrides(context: ActuatorContext, request: Request | None) -> dict[str, Any]:
    workers, scope = context.observer.workers, scope_of(context.observer)
    workers.catch_up()
    status = context.registry.overrides.status()
    processes = _processes_json(status)
    if scope == "server":
        others = [each for reply in workers.ask("process").replies.values() for each in reply]
        # A parent that has workers makes no calls itself.
        processes = sorted([*processes * workers.is_worker, *others], key=lambda each: each["pid"])
    return {
        "scope": scope,
        "overrides": {name: override_json(each) for name, each in status.overrides.items()},
        "processes": processes,
    }


def _processes_json(status: FleetStatus) -> list[dict[str, Any]]:
    return [
        {"host": each.host, "pid": each.pid, "circuitBreakers": each.breakers}
        for each in status.processes
    ]


def override_json(override: Override) -> dict[str, Any]:
    return {
        "state": override.state,
        "by": override.by,
        "reason": override.reason,
        "since": iso_time(override.since),
        "until": None if override.until is None else iso_time(override.until),
    }


def _reload_here(registry: Registry) -> dict[str, Any]:
    try:
        return {"changed": registry.reload()}
    except ConfigError as error:
        return {"error": clean_text(str(error))}


def _refresh(context: ActuatorContext, request: Request) -> list[str]:
    """Replies as Spring Cloud does, with the keys that changed."""
    request.allow_fields("reason", "by")
    context.audit("REFRESH", "configuration", actor(request), request.text("reason"))
    workers = context.observer.workers
    outcomes, silent = [_reload_here(context.registry)], 0
    if "error" not in outcomes[0]:
        workers.publish("refresh", "", None)
        replies, silent = workers.confirm("refresh", "", _RELOAD_TIMEOUT)
        outcomes += replies.values()
    for outcome in outcomes:
        if "error" in outcome:
            raise HTTPError(422, f"the last good configuration stays in force: {outcome['error']}")
    if silent:
        raise HTTPError(504, f"{len(outcomes)} workers reloaded, but {silent} did not answer")
    return sorted({key for outcome in outcomes for key in outcome.get("changed", ())})


_OVERRIDES_VIEW = visibility.fields(
    "scope",
    overrides=visibility.each(OVERRIDE_VIEW),
    processes=visibility.each(
        visibility.fields("host", "pid", circuitBreakers=visibility.each(visibility.scalar))
    ),
)
ROUTES = [
    Route("POST", r"circuitbreakers/(?P<name>.+)", _update_state),
    Route("GET", "overrides", _overrides, _OVERRIDES_VIEW),
    Route("POST", "refresh", _refresh),
]
