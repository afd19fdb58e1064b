"""The endpoint that the dashboard polls. Its JSON is private to the page, and may change."""

import math
import time
from collections import Counter
from functools import partial
from typing import Any

from seawall.config import Registry
from seawall.core.kinds import PolicyKind
from seawall.core.log import Throttle, log_failure
from seawall.core.measures import Values
from seawall.core.redaction import clean, clean_text
from seawall.core.waits import Steps
from seawall.health import HealthReport
from seawall.policies.breaker.state import State
from seawall.policies.kinds import KINDS
from seawall.policies.overrides import FleetStatus
from seawall.stores import Store
from seawall.telemetry import store_stats
from seawall.telemetry.snapshots import PolicySnapshot, worst_state
from seawall.web.actuator import visibility
from seawall.web.actuator.admin import OVERRIDE_VIEW, override_json, scope_of
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import LAST_FAILURE, NOTABLE, EventQuery, EventRecord
from seawall.web.actuator.messages import Request, iso_time
from seawall.web.actuator.probes import status_of
from seawall.web.actuator.runs import RUN_VIEW
from seawall.web.actuator.work import LEADER_VIEW, QUEUE_VIEW, record_json
from seawall.work.jobs.records import list_jobs
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.queries import list_runs

_MAX_POLICIES, _MAX_QUEUES, _MAX_LEADERS = 120, 30, 30
_MAX_DEAD_JOBS, _MAX_RUNS, _MAX_EVENTS = 2, 7, 9
# Seconds. This request has already waited once for the unresponsive process.
_UNRESPONSIVE_TIMEOUT = 0.2
_THROTTLE = Throttle(per_minute=1)


def read_store(registry: Registry, store: Store | None) -> dict[str, Any]:
    """Read the data that comes from the store. This blocks, so it runs in a `SharedRead`."""
    found: dict[str, Any] = {"fleet": registry.overrides.status()}
    if store is None:
        return found
    stats = store_stats.read(store)
    queues = sorted(stats.queues, key=lambda each: (not each.dead, not each.depth))
    found["queues"] = [
        {
            **record_json(queue),
            "deadJobs": [
                record_json(job, "traceback", "result")
                for job in (
                    list_jobs(store, queue.name, "dead", _MAX_DEAD_JOBS) if queue.dead else ()
                )
            ],
        }
        for queue in sorted(queues[:_MAX_QUEUES], key=lambda each: each.name)
    ]
    found["leaders"] = [record_json(leader) for leader in stats.leaders[:_MAX_LEADERS]]
    counts = found["runCounts"] = sum(map(Counter, stats.runs.values()), Counter[str]())
    # Runs that need a person come first, however old they are.
    runs = [
        run
        for status in (RunStatus.NEEDS_ATTENTION, RunStatus.WAITING, None)
        if counts.total() and (status is None or counts[status])
        for run in list_runs(store, status=status, limit=_MAX_RUNS)
    ]
    unique = {(run.workflow, run.id): record_json(run) for run in runs}
    found["runs"] = list(unique.values())[:_MAX_RUNS]
    return found


def _overview(context: ActuatorContext, request: Request) -> Steps[dict[str, Any]]:
    report = yield from context.health.collect_report(None, request.loop, max_wait=0)
    stored, error = yield from context.store_data.get()
    store_data = dict(stored or {"error": error})
    fleet = store_data.pop("fleet", FleetStatus(0, {}, ()))
    return {
        **(yield from context.run_blocking(lambda: _policies_and_events(context, fleet))),
        "title": context.tags.get("application"),
        "mayAct": request.may_act,
        "scope": scope_of(context.observer),
        "health": _health(report),
        "store": store_data,
    }


def _policies_and_events(context: ActuatorContext, fleet: FleetStatus) -> dict[str, Any]:
    """Return the policies and recent events of all server processes, within the page's limits."""
    now, snapshot = time.time(), context.observer.snapshot()
    policies = {(each.kind, each.name): _policy(each) for each in snapshot.policies}
    find_events = partial(
        context.history.find, max_wait=_UNRESPONSIVE_TIMEOUT if snapshot.unresponsive else 2.0
    )
    failures = {each.name: each for each in find_events(EventQuery(LAST_FAILURE))}
    fleet_states: dict[str, Counter[str]] = {name: Counter() for name in fleet.overrides}
    for process in fleet.processes if context.registry.overrides.reaches_fleet else ():
        for name, state in process.breakers.items():
            fleet_states.setdefault(name, Counter())[state] += 1
    for name in fleet_states:
        # Other hosts report their breakers' states, but not their calls. The most severe state is
        # shown.
        states = fleet_states[name] or {fleet.overrides[name].state: 0}
        policy = policies.setdefault(
            ("circuit_breaker", name),
            {"kind": "circuit_breaker", "name": name, "series": [], "states": {}},
        )
        if worst_state([*states, *policy["states"]]) not in policy["states"]:
            policy["states"] = states
    for (kind, name), policy in policies.items():
        if kind == "circuit_breaker":
            policy["state"] = worst_state(policy["states"])
            if name in fleet.overrides:
                policy["override"] = override_json(fleet.overrides[name])
            if name in failures:
                policy["lastError"] = clean_text(failures[name].extras["errorMessage"] or "")

    def urgency(key: tuple[str, str]) -> tuple[bool, bool]:
        state = policies[key].get("state")
        return state in (None, State.CLOSED), state is None

    shown = sorted(sorted(policies, key=urgency)[:_MAX_POLICIES])
    return {
        "time": now,
        "workers": snapshot.processes,
        "silent": snapshot.unresponsive,
        "policies": [policies[key] for key in shown],
        "omitted": len(policies) - len(shown),
        "events": [_event(each) for each in find_events(EventQuery(NOTABLE, limit=_MAX_EVENTS))],
    }


def _policy(policy: PolicySnapshot) -> dict[str, Any]:
    kind, values = KINDS[policy.kind], policy.values
    shown: dict[str, Any] = {
        "kind": policy.kind,
        "name": policy.name,
        "series": [
            {"label": each.label, "tone": each.tone, "total": values[each.key]}
            for each in kind.series
        ],
        "usage": _usage(kind, values),
    }
    if policy.states:
        shown["states"] = policy.states
        shown["seconds"] = values["total_successful.seconds"] + values["total_failed.seconds"]
        shown["rates"] = [
            {"label": label, "rate": values[key], "threshold": values[f"settings.{key}_threshold"]}
            for label, key in (("failed", "failure_rate"), ("slow", "slow_call_rate"))
        ]
    return shown


def _usage(kind: PolicyKind, values: Values) -> dict[str, Any] | None:
    """Call the kind's `usage` function. It may be a user's, so it must not break the page."""
    try:
        usage = kind.usage and kind.usage(values)
        # JSON has no infinity.
        return usage._asdict() if usage and math.isfinite(usage.used + usage.limit) else None
    except Exception as error:
        log_failure(
            error, "the usage function of the kind %r raised", kind.name, throttle=_THROTTLE
        )
        return None


def _health(report: HealthReport) -> dict[str, Any]:
    checks = [
        {"name": name, **record_json(result, "details")} for name, result in report.checks.items()
    ]
    return {"status": status_of(report), "checks": checks}


def _event(record: EventRecord) -> dict[str, Any]:
    return {
        "id": str(record.sequence),
        "time": iso_time(record.time),
        "type": record.type,
        "name": record.name,
        "extras": clean(record.extras),
    }


def _view() -> visibility.View:
    """Return the view that selects what a read-only caller sees."""
    fields, each, scalar = visibility.fields, visibility.each, visibility.scalar
    policy = fields(
        *("kind", "name", "state", "seconds"),
        series=each(fields("label", "tone", "total")),
        usage=fields("used", "limit", "unit"),
        states=each(scalar),
        rates=each(fields("label", "rate", "threshold")),
        override=OVERRIDE_VIEW,
        lastError=visibility.error_type,
    )
    extras = fields(
        *("stateTransition", "check", "fromStatus", "toStatus", "action", "target", "by", "reason")
    )
    check = fields("name", "status", "critical", "responseTime", "time", "errorType")
    return fields(
        *("time", "workers", "silent", "omitted", "title", "mayAct", "scope"),
        policies=each(policy),
        events=each(fields("id", "time", "type", "name", extras=extras)),
        health=fields("status", checks=each(check)),
        store=fields(
            error=visibility.error_type,
            queues=each(QUEUE_VIEW),
            leaders=each(LEADER_VIEW),
            runCounts=each(scalar),
            runs=each(RUN_VIEW),
        ),
    )


ROUTES = [Route("GET", "dashboard/data", _overview, _view())]
