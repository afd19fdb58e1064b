"""The endpoints that change how policies behave: breaker overrides, and `refresh`."""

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

# The first three are Resilience4j's. `RELEASE` ends an override, but does not close a breaker that
# opened by itself.
_UPDATES = {
    "CLOSE": State.CLOSED,
    "FORCE_OPEN": State.FORCED_OPEN,
    "DISABLE": State.DISABLED,
    "RELEASE": None,
}
_SCOPE_MESSAGES = {
    "fleet": "every process that shares the store follows within 2 s",
    "server": "there is no store, so this reached the workers of one server only",
    "process": "there is no store, so this reached one process only",
}
# Seconds.
_RELOAD_TIMEOUT, _OVERRIDE_TIMEOUT = 20.0, 2.0

OVERRIDE_VIEW = visibility.fields("state", "by", "reason", "since", "until")


def follow_commands(observer: Observer) -> None:
    """Make this process apply the refreshes and overrides that other server processes receive."""
    registry, group = observer.registry, observer.process_group
    group.handlers["process"] = lambda _: _processes_json(registry.overrides.status())
    group.commands.handle("refresh", lambda _, is_replay: _reload(registry))
    group.commands.handle("override", partial(_apply_override_command, registry))
    group.apply_commands(is_replay=True)


def scope_of(observer: Observer) -> str:
    """Return which processes an override applies to: `fleet`, `server` or `process`."""
    if observer.registry.overrides.reaches_fleet:
        return "fleet"
    return "server" if observer.process_group.has_group else "process"


def _update_state(context: ActuatorContext, request: Request, name: str) -> dict[str, Any]:
    """Set or clear a breaker's override, in every process that can be reached."""
    request.allow_fields("updateState", "for", "reason", "by")
    update = request.text("updateState").upper()
    if update not in _UPDATES:
        raise HTTPError(400, f"updateState must be one of {', '.join(_UPDATES)}")
    state, duration, by, reason = _UPDATES[update], None, actor(request), request.text("reason")
    if text := request.text("for"):
        if state in (None, State.CLOSED):
            raise HTTPError(400, f"{update} happens once, so it takes no 'for'")
        duration = Duration(nanos(1)).check("for", text)
    registry, scope = context.registry, scope_of(context.observer)
    local = registry.find(CircuitBreaker, name) or registry.unlisted.find(CircuitBreaker.kind, name)
    if local is None and not _is_known(context, name):
        raise HTTPError(404, "there is no circuit breaker of this name")
    group = context.observer.process_group
    with group.commands.lock if scope == "server" else nullcontext():
        _override(context.registry, name, state, duration, by, reason)
        if scope == "server":
            until = None if duration is None else time.time() + duration
            group.publish("override", name, [name, state, until, by, reason])
    period = "" if duration is None else f" for {describe(nanos(duration))}"
    context.audit(update + period, f"circuit breaker {name}", by, reason)
    if scope == "server":
        replies, unconfirmed = group.confirm("override", name, _OVERRIDE_TIMEOUT)
        unconfirmed += sum("error" in reply for reply in replies.values())
        if unconfirmed:
            raise HTTPError(504, f"{unconfirmed} workers have not confirmed it, and apply it later")
    return {
        "circuitBreakerName": name,
        "currentState": state if local is None else local.state,
        "message": f"{name} state has been changed successfully; {_SCOPE_MESSAGES[scope]}",
        "scope": scope,
    }


def _is_known(context: ActuatorContext, name: str) -> bool:
    """Return whether another process has this breaker. Each builds its breakers on first use."""
    found = _overrides(context, None)
    return name in found["overrides"] or any(
        name in each["circuitBreakers"] for each in found["processes"]
    )


def _override(
    registry: Registry, name: str, state: State | None, duration: float | None, by: str, reason: str
) -> None:
    if state is None:
        registry.overrides.release(name, by=by, reason=reason)
    else:
        registry.overrides.force(name, state, duration=duration, by=by, reason=reason)


def _apply_override_command(
    registry: Registry, command: list[Any], is_replay: bool
) -> dict[str, Any]:
    """Apply an override that another server process has published."""
    name, state, until, by, reason = command
    # This process may share the group's name but belong to a later deploy, which has a store.
    if not registry.overrides.reaches_fleet:
        remaining = None if until is None else until - time.time()
        has_expired = remaining is not None and remaining <= 0
        # `CLOSE` is a one-time action, so it does not apply to a process that starts later.
        has_ended = has_expired or (is_replay and state == State.CLOSED)
        # An override lasts at least a second.
        duration = None if remaining is None else max(remaining, 1.0)
        _override(registry, name, None if has_ended else state, duration, by, reason)
    return {}


def _overrides(context: ActuatorContext, request: Request | None) -> dict[str, Any]:
    group, scope = context.observer.process_group, scope_of(context.observer)
    group.apply_commands()
    status = context.registry.overrides.status()
    processes = _processes_json(status)
    if scope == "server":
        others = [each for reply in group.request_all("process").replies.values() for each in reply]
        # The server's parent process makes no calls itself, so it is left out.
        processes = sorted([*processes * group.is_member, *others], key=lambda each: each["pid"])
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
    """Return an override as JSON."""
    return {
        "state": override.state,
        "by": override.by,
        "reason": override.reason,
        "since": iso_time(override.since),
        "until": None if override.until is None else iso_time(override.until),
    }


def _reload(registry: Registry) -> dict[str, Any]:
    try:
        return {"changed": registry.reload()}
    except ConfigError as error:
        return {"error": clean_text(str(error))}


def _refresh(context: ActuatorContext, request: Request) -> list[str]:
    """Reload the configuration in all server processes. Returns the keys that changed."""
    request.allow_fields("reason", "by")
    context.audit("REFRESH", "configuration", actor(request), request.text("reason"))
    group = context.observer.process_group
    outcomes, unresponsive = [_reload(context.registry)], 0
    if "error" not in outcomes[0]:
        group.publish("refresh", "", None)
        replies, unresponsive = group.confirm("refresh", "", _RELOAD_TIMEOUT)
        outcomes += replies.values()
    for outcome in outcomes:
        if "error" in outcome:
            raise HTTPError(422, f"the last good configuration stays in force: {outcome['error']}")
    if unresponsive:
        raise HTTPError(504, f"{len(outcomes)} workers reloaded, but {unresponsive} did not answer")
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
