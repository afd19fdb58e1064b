"""The endpoint that the dashboard polls every second. Its JSON is private to the page.

It returns the problems for the page's headline, the policies, the health checks, and the counts of
jobs and runs. If the store is down, it returns the last data that it read.
"""

import dataclasses
import time
from typing import Any

from seawall.core.waits import Steps
from seawall.health import HealthReport
from seawall.policies.breaker.state import State
from seawall.web.actuator.admin import scope_of
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import Request
from seawall.web.actuator.probes import status_of
from seawall.web.actuator.visibility import each, fields, scalar
from seawall.web.actuator.work import record_json
from seawall.web.dashboard import problems
from seawall.web.dashboard.policies import POLICY_VIEW, policies_json, sum_of_breakers
from seawall.web.dashboard.store_data import STORE_VIEW, StoreData, store_json

_MAX_POLICIES, _MAX_PROBLEMS = 120, 50

_CHECK_VIEW = fields("name", "status", "critical", "responseTime", "time", "errorType")
_VIEW = fields(
    *("time", "workers", "title", "mayAct", "scope"),
    *("omitted", "breakersOmitted", "problemsOmitted"),
    problems=each(fields("tone", "text", link=each(scalar))),
    policies=each(POLICY_VIEW),
    allBreakers=POLICY_VIEW,
    health=fields("status", checks=each(_CHECK_VIEW)),
    store=STORE_VIEW,
)


def _overview(context: ActuatorContext, request: Request) -> Steps[dict[str, Any]]:
    report = yield from context.health.collect_report(None, request.loop, max_wait=0)
    data, error = yield from context.store_data.get()
    shown = yield from context.run_blocking(
        lambda: _overview_json(context, report, data or _last_known(context), error, request)
    )
    return {**shown, "mayAct": request.may_act}


def _last_known(context: ActuatorContext) -> StoreData:
    """Return the last data from the store, with the overrides that this process knows of."""
    data: StoreData = context.store_data.last or StoreData()
    overrides = context.registry.overrides.last_seen()
    return data._replace(fleet=dataclasses.replace(data.fleet, overrides=overrides))


def _overview_json(
    context: ActuatorContext,
    report: HealthReport,
    data: StoreData,
    error: str | None,
    request: Request,
) -> dict[str, Any]:
    now, snapshot = time.time(), context.observer.snapshot()
    policies = policies_json(context, snapshot, data)
    store = store_json(data, context.store, error, request.parameter("queue"))
    missing = problems.of_missing_data(
        is_store_down=error is not None,
        lacks_store=bool(snapshot.statuses) and not store["durable"],
        silent_processes=snapshot.unresponsive,
        unread=data.load.unread,
    )
    found = problems.most_severe_first(
        [
            *missing,
            *problems.of_health(report),
            *(it for policy in policies if "state" in policy for it in problems.of_breaker(policy)),
            *problems.of_load(data.load),
            *(
                it
                for schedule in data.schedules
                for it in problems.of_schedule(schedule, data.load.workers)
            ),
        ]
    )
    name = request.parameter("breaker")
    ranked = _breakers_named(policies, name) if name else sorted(policies, key=_urgency)
    shown, omitted = ranked[:_MAX_POLICIES], ranked[_MAX_POLICIES:]
    return {
        "time": now,
        "title": context.tags.get("application"),
        "scope": scope_of(context.observer),
        "workers": snapshot.processes,
        "problems": [problem.as_json() for problem in found[:_MAX_PROBLEMS]],
        "problemsOmitted": max(len(found) - _MAX_PROBLEMS, 0),
        "policies": sorted(shown, key=lambda policy: (policy["kind"], policy["name"])),
        "omitted": len(omitted),
        "breakersOmitted": sum("state" in policy for policy in omitted),
        "allBreakers": sum_of_breakers(policies),
        "health": _health(report),
        "store": store,
    }


def _breakers_named(policies: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Return the breakers whose names contain `text`.

    The shortest name is first, so that an exact match stays in a list that must be cut.
    """
    found = [it for it in policies if "state" in it and text.lower() in it["name"].lower()]
    return sorted(found, key=lambda it: len(it["name"]))


def _urgency(policy: dict[str, Any]) -> tuple[bool, ...]:
    """Return a sort key that puts breakers that are not closed first, if the list must be cut."""
    state = policy.get("state")
    return state in (None, State.CLOSED), not policy.get("openKeyCount"), state is None


def _health(report: HealthReport) -> dict[str, Any]:
    checks = [
        {"name": name, **record_json(result, "details")} for name, result in report.checks.items()
    ]
    return {"status": status_of(report), "checks": checks}


ROUTES = [Route("GET", "dashboard/data", _overview, _VIEW)]
