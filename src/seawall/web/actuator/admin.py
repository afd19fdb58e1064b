"""The actuator's endpoints that override circuit breakers, and that reload the configuration.

An override's *scope* is the processes that it reaches. With a store, that is the fleet. Without
one, it is the processes of this server, or only this process.
"""

import time
from functools import partial
from typing import Any

from seawall.config import Registry
from seawall.core.audit import Actor
from seawall.core.durations import describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.redaction import clean_text
from seawall.core.settings import Duration
from seawall.policies import CircuitBreaker
from seawall.policies.breaker.state import State
from seawall.policies.overrides import FleetStatus, Override
from seawall.policies.overrides.storage import OverrideRequest
from seawall.telemetry.snapshots import Observer
from seawall.web.actuator import visibility
from seawall.web.actuator.acting import Action, acting
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.server_trail import ServerTrail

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

# The reason is hidden, as in the audit trail: it may quote an error or a key.
OVERRIDE_VIEW = visibility.fields("state", "by", "since", "until")


def follow_commands(observer: Observer) -> None:
    """Make this process apply the refreshes and overrides that other server processes receive."""
    registry, group = observer.registry, observer.process_group
    registry.overrides.local_trail = ServerTrail(group, registry.overrides.local_trail)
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
    """Handle Resilience4j's request, which names the breaker in its path."""
    with acting(context, request, "updateState", "for", "ifRevision", needs_reason=False) as action:
        update = request.text("updateState").upper()
        if update not in _UPDATES:
            raise HTTPError(400, f"updateState must be one of {', '.join(_UPDATES)}")
        return _override(action, name, update, request.text("for"))


def _act_on_breaker(context: ActuatorContext, request: Request, verb: str) -> dict[str, Any]:
    with acting(context, request, "name", "for", "ifRevision") as action:
        update = verb.upper().replace("-", "_")
        return _override(action, request.name("name"), update, request.text("for"))


def _override(action: Action, name: str, update: str, period: str) -> dict[str, Any]:
    """Set or clear a breaker's override, in every process that can be reached."""
    context, state = action.context, _UPDATES[update]
    if period and state in (None, State.CLOSED):
        raise HTTPError(400, f"{update} happens once, so it takes no 'for'")
    duration = Duration(nanos(1)).check("for", period) if period else None
    registry, scope = context.registry, scope_of(context.observer)
    local = registry.find(CircuitBreaker, name) or registry.unlisted.find(CircuitBreaker.kind, name)
    if local is None and not _is_known(context, name, action.if_revision):
        raise HTTPError(404, "there is no circuit breaker of this name")
    request = _request(name, state, duration, action.by, action.reason, action.if_revision)
    group = context.observer.process_group
    if scope == "server":
        # Both locks are held until the command is published, so that the next action sees it.
        with group.commands.lock, registry.overrides.local_trail.locked():
            group.apply_commands()
            if changed := registry.overrides.submit(request).changed:
                until = None if duration is None else time.time() + duration
                group.publish("override", name, [name, state, until, action.by, action.reason])
    else:
        changed = registry.overrides.submit(request).changed
    if changed:
        period = "" if duration is None else f" for {describe(nanos(duration))}"
        action.announce(update + period, f"circuit breaker {name}")
        message = f"{name} state has been changed successfully; {_SCOPE_MESSAGES[scope]}"
    else:
        why = "has no override" if state is None else f"was already held {state}"
        message = f"Nothing changed: circuit breaker {name} {why}"
    if changed and scope == "server":
        replies, unconfirmed = group.confirm("override", name, _OVERRIDE_TIMEOUT)
        unconfirmed += sum("error" in reply for reply in replies.values())
        if unconfirmed:
            raise HTTPError(504, f"{unconfirmed} workers have not confirmed it, and apply it later")
    return {
        "circuitBreakerName": name,
        "currentState": state if local is None else local.state,
        "changed": changed,
        "message": message,
        "scope": scope,
    }


def _is_known(context: ActuatorContext, name: str, revision: str | None) -> bool:
    """Return whether another process has this breaker. Each builds its breakers on first use.

    With a revision, an earlier override is enough: its user must learn who has released it.
    """
    found = _overrides(context, None)
    return (
        name in found["overrides"]
        or any(name in each["circuitBreakers"] for each in found["processes"])
        or (revision is not None and name in context.registry.overrides.status().serials)
    )


def _request(
    name: str,
    state: State | None,
    duration: float | None,
    by: str,
    reason: str,
    revision: str | None = None,
) -> OverrideRequest:
    """Return the request that holds a breaker in `state`, or releases it if that is `None`."""
    if state is None:
        return OverrideRequest.to_release(name, by, reason, revision)
    return OverrideRequest.checked(name, state, duration, by, reason, revision)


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
        registry.overrides.repeat(
            _request(name, None if has_ended else state, duration, by, reason)
        )
    return {}


def _overrides(context: ActuatorContext, request: Request | None) -> dict[str, Any]:
    """Return the current overrides, and the state of each breaker in each process."""
    group, scope = context.observer.process_group, scope_of(context.observer)
    group.apply_commands()
    status = context.registry.overrides.status()
    processes = _processes_json(status)
    if scope == "server":
        others = [each for reply in group.request_all("process").replies.values() for each in reply]
        # The server's parent process makes no calls itself, so it is left out.
        processes = sorted([*processes * group.is_member, *others], key=lambda each: each["pid"])
    names = {*status.overrides, *(name for each in processes for name in each["circuitBreakers"])}
    return {
        "scope": scope,
        "overrides": {name: override_json(each) for name, each in status.overrides.items()},
        "processes": processes,
        "revisions": {name: status.revision_of(name) for name in sorted(names)},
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
        return {"changed": registry.reload_unaudited()}
    except ConfigError as error:
        return {"error": clean_text(str(error))}


def _refresh(context: ActuatorContext, request: Request) -> list[str]:
    """Reload the configuration in all server processes. Returns the keys that changed."""
    with acting(context, request, needs_reason=False) as action:
        actor, group = Actor.checked(action.by, action.reason), context.observer.process_group
    outcomes, unresponsive = [_reload(context.registry)], 0
    if "error" not in outcomes[0]:
        group.publish("refresh", "", None)
        replies, unresponsive = group.confirm("refresh", "", _RELOAD_TIMEOUT)
        outcomes += replies.values()
    if keys := sorted({key for outcome in outcomes for key in outcome.get("changed", ())}):
        action.announce("REFRESH", "configuration")
        context.registry.overrides.audit_reload(actor, keys)
    for outcome in outcomes:
        if "error" in outcome:
            raise HTTPError(422, f"the last good configuration stays in force: {outcome['error']}")
    if unresponsive:
        raise HTTPError(504, f"{len(outcomes)} workers reloaded, but {unresponsive} did not answer")
    return keys


_OVERRIDES_VIEW = visibility.fields(
    "scope",
    overrides=visibility.each(OVERRIDE_VIEW),
    revisions=visibility.each(visibility.scalar),
    processes=visibility.each(
        visibility.fields("host", "pid", circuitBreakers=visibility.each(visibility.scalar))
    ),
)
ROUTES = [
    Route("POST", r"circuitbreakers/(?P<name>.+)", _update_state, keeps_slashes=True),
    Route("POST", "actions/breaker/(?P<verb>force-open|release|close|disable)", _act_on_breaker),
    Route("GET", "overrides", _overrides, _OVERRIDES_VIEW),
    Route("POST", "refresh", _refresh),
]
