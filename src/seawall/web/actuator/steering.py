"""The endpoints that change how policies behave: overrides of breakers, and `refresh`."""

from typing import Any

from seawall.config import Registry
from seawall.core.durations import describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration
from seawall.core.states import State
from seawall.health.display import clean_text
from seawall.policies import CircuitBreaker
from seawall.policies.overrides import FleetStatus, Override
from seawall.web.actuator.context import Context, Route, actor
from seawall.web.actuator.messages import Refusal, Request, iso_time

# Resilience4j's three, and the end of an override without closing a breaker that opened by itself.
_UPDATES = {
    "CLOSE": State.CLOSED,
    "FORCE_OPEN": State.FORCED_OPEN,
    "DISABLE": State.DISABLED,
    "RELEASE": None,
}
_RELOAD_PATIENCE = 20.0


def _update_state(context: Context, request: Request, name: str) -> dict[str, Any]:
    request.allow_fields("updateState", "for", "reason", "by")
    update = request.text("updateState").upper()
    if update not in _UPDATES:
        raise Refusal(400, f"updateState must be one of {', '.join(_UPDATES)}")
    state, lasts, by, reason = _UPDATES[update], None, actor(request), request.text("reason")
    if text := request.text("for"):
        if state in (None, State.CLOSED):
            raise Refusal(400, f"{update} happens once, so it takes no 'for'")
        lasts = Duration(nanos(1)).check("for", text)
    overrides, here = context.registry.overrides, context.registry.find(CircuitBreaker, name)
    if here is None and name not in overrides.status().names:
        raise Refusal(404, "there is no circuit breaker of this name")
    if state is None:
        overrides.release(name, by=by, reason=reason)
    else:
        overrides.force(name, state, duration=lasts, by=by, reason=reason)
    period = "" if lasts is None else f" for {describe(nanos(lasts))}"
    context.audit(update + period, f"circuit breaker {name}", by, reason)
    reach = (
        "every process that shares the store follows within 2 s"
        if overrides.reaches_fleet
        else "there is no store, so this reached one process only"
    )
    return {
        "circuitBreakerName": name,
        "currentState": state if here is None else here.state,
        "message": f"{name} state has been changed successfully; {reach}",
        "scope": "fleet" if overrides.reaches_fleet else "process",
    }


def _overrides(context: Context, request: Request) -> dict[str, Any]:
    status: FleetStatus = context.registry.overrides.status()
    return {
        "scope": "fleet" if context.registry.overrides.reaches_fleet else "process",
        "overrides": {name: override_json(each) for name, each in status.overrides.items()},
        "processes": [
            {"host": each.host, "pid": each.pid, "circuitBreakers": each.breakers}
            for each in status.processes
        ],
    }


def override_json(override: Override) -> dict[str, Any]:
    return {
        "state": override.state,
        "by": override.by,
        "reason": override.reason,
        "since": iso_time(override.since),
        "until": None if override.until is None else iso_time(override.until),
    }


def reload_here(registry: Registry) -> dict[str, Any]:
    """What a worker does, and replies, when it or another is asked to refresh."""
    try:
        return {"changed": registry.reload()}
    except ConfigError as error:
        return {"error": clean_text(str(error))}


def _refresh(context: Context, request: Request) -> list[str]:
    """Replies as Spring Cloud does, with the keys that changed."""
    request.allow_fields("reason", "by")
    context.audit("REFRESH", "configuration", actor(request), request.text("reason"))
    outcomes, silent = [reload_here(context.registry)], 0
    if "error" not in outcomes[0]:
        replies, silent = context.observer.workers.ask("refresh", None, _RELOAD_PATIENCE)
        outcomes += replies.values()
    for outcome in outcomes:
        if "error" in outcome:
            raise Refusal(422, f"the last good configuration stays in force: {outcome['error']}")
    if silent:
        raise Refusal(504, f"{len(outcomes)} workers reloaded, but {silent} did not answer")
    return sorted({key for outcome in outcomes for key in outcome["changed"]})


ROUTES = [
    Route("POST", r"circuitbreakers/(?P<name>.+)", _update_state),
    Route("GET", "overrides", _overrides),
    Route("POST", "refresh", _refresh),
]
