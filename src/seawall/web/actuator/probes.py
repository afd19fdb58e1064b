"""The health endpoints, in Spring Boot's shape or as `application/health+json`."""

from typing import Any

from seawall.core.waiting import Steps
from seawall.health import CheckResult, HealthReport
from seawall.web.actuator.access import UNAUTHORIZED
from seawall.web.actuator.context import Context, Route
from seawall.web.actuator.messages import Refusal, Reply, Request, as_json, iso_time

_DRAFT_TYPE = "application/health+json"
_FAILING = ("DOWN", "OUT_OF_SERVICE")


def _health(context: Context, request: Request, part: str | None) -> Steps[Reply]:
    """`part` names a group or, for those who may read, one component."""
    group = part if part in context.health.groups else None
    if part != group and request.who is None:
        raise Refusal(*UNAUTHORIZED)
    report = yield from context.health._report(group, request.loop)
    status, components = status_of(report), {}
    if group is None:
        components = yield from _indicators(context)
        if any(each["status"] == "DOWN" for each in components.values()):
            status = "DOWN"
    components |= {name: component_of(result) for name, result in report.checks.items()}
    content: dict[str, Any] = {"status": status}
    if part != group:
        if part not in components:
            raise Refusal(404, "there is no health group or component of this name")
        content, components = components[part], {part: components[part]}
    elif request.who is not None:
        content["components"] = components
        if group is None:
            content["groups"] = context.health.groups
    code = 503 if content["status"] in _FAILING else 200
    if _DRAFT_TYPE not in request.headers.get("accept", ""):
        return as_json(content, code)
    draft: dict[str, Any] = {"status": _draft_status(content["status"])}
    if request.who is not None:
        draft["checks"] = dict(
            _draft_check(name, each, report.checks.get(name)) for name, each in components.items()
        )
    return as_json(draft, code, _DRAFT_TYPE)


def status_of(report: HealthReport) -> str:
    return "OUT_OF_SERVICE" if report.draining else str(report.status)


def component_of(result: CheckResult) -> dict[str, Any]:
    details = {
        **result.details,
        **({} if result.error is None else {"error": result.error}),
        "critical": result.critical,
        "responseTimeMs": round(result.response_time * 1000, 1),
    }
    return {"status": result.status, "details": details}


def _indicators(context: Context) -> Steps[dict[str, Any]]:
    components, error = yield from context.indicators.get()
    if components is None:
        return {"policies": {"status": "UNKNOWN", "details": {"error": error}}}
    return dict(components)


def _draft_status(status: str) -> str:
    return "pass" if status == "UP" else "fail" if status in _FAILING else "warn"


def _draft_check(
    name: str, component: dict[str, Any], result: CheckResult | None
) -> tuple[str, list[dict[str, Any]]]:
    entry = {"status": _draft_status(component["status"])}
    # A colon separates a component from what was measured.
    name = name.replace(":", "_")
    if result is None:
        return name, [{**entry, "details": component["details"]}]
    measured = {
        **entry,
        "observedValue": component["details"]["responseTimeMs"],
        "observedUnit": "ms",
        "time": iso_time(result.time),
        **({} if result.error is None else {"output": result.error}),
        **({"details": result.details} if result.details else {}),
    }
    return f"{name}:responseTime", [measured]


ROUTES = [Route("GET", r"health(?:/(?P<part>.+))?", _health, open=True)]
