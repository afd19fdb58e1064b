"""The actuator's health endpoints, in Spring Boot's format or as `application/health+json`.

Load balancers and Kubernetes probes call them. A caller with no credentials gets only the status. A
*component* is one health check's part of the report. A *group* is a named set of checks, such as
`readiness`.
"""

from collections.abc import Mapping
from typing import Any, Self

from seawall.core.waits import Steps
from seawall.health import CheckResult, HealthReport
from seawall.web.actuator.access import UNAUTHORIZED
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.indicators import Indicator
from seawall.web.actuator.messages import HTTPError, JsonResponse, Request, iso_time
from seawall.web.actuator.visibility import each, fields, scalar

_HEALTH_JSON = "application/health+json"
_FAILING = ("DOWN", "OUT_OF_SERVICE")


class _Details(dict[str, Any]):
    """A check's details. The check chooses the keys, so a view cannot filter them by key."""

    #: What a read-only caller sees instead.
    summary: Mapping[str, Any]


class _ErrorText(str):
    """A check's error message, with the error's type, which cannot be parsed from the message."""

    type: str | None

    @classmethod
    def of(cls, result: CheckResult) -> Self:
        text = cls(result.error)
        text.type = result.error_type
        return text


def _health(context: ActuatorContext, request: Request, part: str | None) -> Steps[JsonResponse]:
    """Report on everything, or on `part`: a group or, for an authenticated caller, a component."""
    group = part if part in context.health.groups else None
    if part != group and request.caller is None:
        raise HTTPError(*UNAUTHORIZED)
    # Started first, so that it runs at the same time as the checks.
    indicators = context.indicators.get() if group is None else None
    if part != group:
        report = yield from context.health.collect_report(None, request.loop, only=part)
    else:
        report = yield from context.health.collect_report(group, request.loop, is_probe=True)
    status, components = status_of(report), dict[str, Any]()
    if indicators is not None:
        found, error = yield from indicators
        unknown = {"policies": {"status": "UNKNOWN", "details": {"error": error}}}
        components = unknown if found is None else dict(found)
        if any(it["status"] == "DOWN" for it in components.values()):
            status = "DOWN"
    components |= {name: component_of(result) for name, result in report.checks.items()}
    content: dict[str, Any] = {"status": status}
    if part != group:
        if part not in components:
            raise HTTPError(404, "there is no health group or component of this name")
        content, components = components[part], {part: components[part]}
    elif request.caller is not None:
        content["components"] = components
        if group is None:
            content["groups"] = context.health.groups
    code = 503 if content["status"] in _FAILING else 200
    if _HEALTH_JSON not in request.headers.get("accept", ""):
        return JsonResponse(content, code)
    health_json: dict[str, Any] = {"status": _health_json_status(content["status"])}
    if request.caller is not None:
        health_json["checks"] = dict(
            _health_json_check(name, it, report.checks.get(name)) for name, it in components.items()
        )
    return JsonResponse(health_json, code, _HEALTH_JSON)


def status_of(report: HealthReport) -> str:
    """Return the report's status as Spring Boot names it."""
    return "OUT_OF_SERVICE" if report.draining else str(report.status)


def component_of(result: CheckResult) -> dict[str, Any]:
    """Return a check's result as a Spring Boot health component."""
    took = round(result.response_time * 1000, 1)
    summary: dict[str, Any] = {"critical": result.critical, "responseTimeMs": took}
    details = _Details({**result.details, **summary})
    if result.error is not None:
        details["error"], summary["error"] = result.error, result.error_type
    details.summary = summary
    return {"status": result.status, "details": details}


def _health_json_status(status: str) -> str:
    return "pass" if status == "UP" else "fail" if status in _FAILING else "warn"


def _health_json_check(
    name: str, component: dict[str, Any], result: CheckResult | None
) -> tuple[str, list[dict[str, Any]]]:
    """Return a component as an entry of `checks` in `application/health+json`."""
    entry = {"status": _health_json_status(component["status"])}
    # A colon separates a component from what was measured.
    name = name.replace(":", "_")
    if result is None:
        return name, [{**entry, "details": component["details"]}]
    measured = {
        **entry,
        "observedValue": component["details"]["responseTimeMs"],
        "observedUnit": "ms",
        "time": iso_time(result.time),
        **({} if result.error is None else {"output": _ErrorText.of(result)}),
        **({"details": result.details} if result.details else {}),
    }
    return f"{name}:responseTime", [measured]


def _details_view(details: Any) -> Any:
    if isinstance(details, Indicator):
        return details
    return details.summary if isinstance(details, _Details) else {}


_VIEW = fields(
    "status",
    details=_details_view,
    groups=each(scalar),
    components=each(fields("status", details=_details_view)),
    checks=each(
        each(
            fields(
                *("status", "observedValue", "observedUnit", "time"),
                output=lambda text: text.type,
                details=_details_view,
            )
        )
    ),
)
ROUTES = [Route("GET", r"health(?:/(?P<part>.+))?", _health, _VIEW, is_public=True)]
