"""Builds the JSON for the policies on the dashboard's overview. `overview.py` calls it.

A `BreakerReport` is one process's account of a breaker: why it opened, and which of its *keys*,
such as tenants, are open.

A breaker's JSON combines what this server's processes know with what other hosts have reported.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from seawall.config import Registry
from seawall.core.kinds import PolicyKind
from seawall.core.log import Throttle, log_failure
from seawall.core.measures import Values
from seawall.core.redaction import clean_text
from seawall.policies import CircuitBreaker
from seawall.policies.breaker.cause import OpenCause
from seawall.policies.breaker.state import State
from seawall.policies.kinds import KINDS
from seawall.policies.overrides.reports import MAX_KEYS, BreakerReport, Reports, reports_of
from seawall.telemetry.snapshots import MetricsSnapshot, PolicySnapshot, worst_state
from seawall.web.actuator.admin import OVERRIDE_VIEW, override_json
from seawall.web.actuator.context import ActuatorContext
from seawall.web.actuator.history import LAST_FAILURE, EventQuery, EventRecord
from seawall.web.actuator.messages import iso_time
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.web.dashboard.store_data import StoreData

#: The request that asks another server process for its `local_reports`.
REPORTS_REQUEST = "breaker reports"
_BREAKER = CircuitBreaker.kind
# In seconds. The second applies if a server process is unresponsive, because this request has then
# waited for that process once already.
_TIMEOUT, _UNRESPONSIVE_TIMEOUT = 2.0, 0.2
# A failure that is this many seconds older than the opening of a breaker did not open it.
_MAX_FAILURE_AGE = 60
_THROTTLE = Throttle(per_minute=1)

# `openKeys` is not listed, because a key is made from a call's arguments.
POLICY_VIEW = fields(
    *("kind", "name", "state", "seconds", "revision", "openKeyCount"),
    series=each(fields("label", "tone", "total")),
    usage=fields("used", "limit", "unit"),
    states=each(scalar),
    rates=each(fields("label", "rate", "threshold")),
    override=OVERRIDE_VIEW,
    cause=fields("text", "time", "host", "pid"),
    lastError=error_type,
)


def local_reports(registry: Registry) -> Reports:
    """Return the reports of this process's breakers, with their keys."""
    policies = registry.unlisted.beside(registry.policies())
    breakers = (it.backend for it in policies if isinstance(it, CircuitBreaker))
    return reports_of(breakers, with_secret_keys=True)


def policies_json(
    context: ActuatorContext, snapshot: MetricsSnapshot, data: StoreData
) -> list[dict[str, Any]]:
    """Return every policy of this server, and the breakers of other hosts. This blocks."""
    fleet, timeout = data.fleet, _UNRESPONSIVE_TIMEOUT if snapshot.unresponsive else _TIMEOUT
    policies = {(it.kind, it.name): _policy(it) for it in snapshot.policies}
    failures = {it.name: it for it in context.history.find(EventQuery(LAST_FAILURE), timeout)}
    reports = _reports(context, data, timeout)
    fleet_states: dict[str, Counter[str]] = {name: Counter() for name in fleet.overrides}
    for process in fleet.processes if context.registry.overrides.reaches_fleet else ():
        for name, state in process.breakers.items():
            fleet_states.setdefault(name, Counter())[state] += 1
    for name in fleet_states:
        # Other hosts report their breakers' states, but not their calls. The most severe state is
        # shown.
        states = fleet_states[name] or {fleet.overrides[name].state: 0}
        policy = policies.setdefault(
            (_BREAKER, name), {"kind": _BREAKER, "name": name, "series": [], "states": {}}
        )
        if worst_state([*states, *policy["states"]]) not in policy["states"]:
            policy["states"] = states
    for (kind, name), policy in policies.items():
        if kind == _BREAKER:
            policy["state"] = worst_state(policy["states"])
            policy["revision"] = fleet.revision_of(name)
            if name in fleet.overrides:
                policy["override"] = override_json(fleet.overrides[name])
            _add_cause(policy, reports[name], failures.get(name))
            _add_keys(policy, reports[name])
    return [policies[key] for key in sorted(policies)]


def sum_of_breakers(policies: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the calls of all breakers as those of one, with no name. The list may be cut later."""
    breakers = [it for it in policies if it["kind"] == _BREAKER and it["series"]]
    if not breakers:
        return None
    series = [
        {**same[0], "total": sum(it["total"] for it in same)}
        for same in zip(*(it["series"] for it in breakers), strict=True)
    ]
    seconds = sum(it.get("seconds", 0) for it in breakers)
    return {"kind": _BREAKER, "name": "", "series": series, "seconds": seconds}


def _reports(context: ActuatorContext, data: StoreData, timeout: float) -> dict[str, Reports]:
    """Return the reports of all processes, by the name of the breaker."""
    replies = context.observer.process_group.request_all(REPORTS_REQUEST, timeout=timeout).replies
    of_server = (BreakerReport.read(it) for reply in replies.values() for it in reply)
    by_name = defaultdict(list)
    for report in (*local_reports(context.registry), *of_server, *data.reports):
        by_name[report.name].append(report)
    return by_name


def _add_cause(
    breaker: dict[str, Any], reports: Sequence[BreakerReport], failure: EventRecord | None
) -> None:
    """Add why the breaker is in its state. Leave out a rate or an error that would mislead."""
    causes = [it.cause for it in reports if it.cause and it.state is breaker["state"]]
    cause = max(causes, key=lambda it: it.time or 0, default=None)
    if cause is not None:
        time = None if cause.time is None else iso_time(cause.time)
        breaker["cause"] = {"text": cause.text, "time": time, "host": cause.host, "pid": cause.pid}
    if failure is not None and (cause is None or _explains(failure, cause)):
        breaker["lastError"] = clean_text(failure.extras["errorMessage"] or "")
    rates = breaker.get("rates", ())
    if breaker["state"] is State.OPEN and all(it["rate"] < it["threshold"] for it in rates):
        breaker.pop("rates", None)


def _explains(failure: EventRecord, cause: OpenCause) -> bool:
    """Whether `failure` may be one of the failures that opened the breaker."""
    return cause.is_failures and failure.time > (cause.time or 0) - _MAX_FAILURE_AGE


def _add_keys(breaker: dict[str, Any], reports: Sequence[BreakerReport]) -> None:
    """Add the keys that are not closed. Processes share many, so their counts are not added up."""
    keys = {key: state for report in reports for key, state in report.keys.items()}
    breaker["openKeyCount"] = max([len(keys), *(report.open_keys for report in reports)])
    breaker["openKeys"] = [{"key": key, "state": keys[key]} for key in sorted(keys)[:MAX_KEYS]]


def _policy(policy: PolicySnapshot) -> dict[str, Any]:
    kind, values = KINDS[policy.kind], policy.values
    shown: dict[str, Any] = {
        "kind": policy.kind,
        "name": policy.name,
        "series": [
            {"label": it.label, "tone": it.tone, "total": values[it.key]} for it in kind.series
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
