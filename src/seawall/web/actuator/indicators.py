"""Describes circuit breakers and rate limiters in Resilience4j's JSON, for the actuator.

The endpoint that lists breakers uses `breaker_details`. The health endpoint uses `components`. A
*health indicator* is Spring Boot's word for one part of a health report.
"""

from typing import Any

from seawall.policies import CircuitBreaker, RateLimiter
from seawall.policies.breaker.state import State
from seawall.telemetry.snapshots import Observer, PolicySnapshot

_STATUSES = {State.CLOSED: "UP", State.OPEN: "CIRCUIT_OPEN", State.HALF_OPEN: "CIRCUIT_HALF_OPEN"}


class Indicator(dict[str, Any]):
    """The states and counts of one kind of policy, by name. A read-only caller sees all of it."""


def breaker_details(snapshot: PolicySnapshot) -> dict[str, Any]:
    """Return a breaker's state, rates and counts, under Resilience4j's names."""
    values = snapshot.values
    return {
        "failureRate": _percent(values["failure_rate"]),
        "slowCallRate": _percent(values["slow_call_rate"]),
        "failureRateThreshold": _percent(values["settings.failure_rate_threshold"]),
        "slowCallRateThreshold": _percent(values["settings.slow_call_rate_threshold"]),
        "bufferedCalls": int(values["successful_calls"] + values["failed_calls"]),
        "failedCalls": int(values["failed_calls"]),
        "slowCalls": int(values["slow_successful_calls"] + values["slow_failed_calls"]),
        "slowFailedCalls": int(values["slow_failed_calls"]),
        "notPermittedCalls": int(values["not_permitted_calls"]),
        "state": snapshot.state,
    }


def components(observer: Observer) -> dict[str, Any]:
    """Return the health components of the local policies that set `register_health_indicator`."""
    registry = observer.registry
    found = {
        "circuitBreakers": {
            each.name: _of_breaker(each, observer.read(each))
            for each in registry.policies(CircuitBreaker)
            if each.settings.register_health_indicator
        },
        "rateLimiters": {
            each.name: _of_limiter(each)
            for each in registry.policies(RateLimiter)
            if each.settings.register_health_indicator
        },
    }
    return {
        name: {
            "status": _aggregate({each["status"] for each in details.values()}),
            "details": Indicator(details),
        }
        for name, details in found.items()
        if details
    }


def _of_breaker(breaker: CircuitBreaker, snapshot: PolicySnapshot) -> dict[str, Any]:
    fails = snapshot.state is State.OPEN and breaker.settings.allow_health_indicator_to_fail
    status = "DOWN" if fails else _STATUSES.get(snapshot.state or State.CLOSED, "UNKNOWN")
    return {"status": status, "details": breaker_details(snapshot)}


def _of_limiter(limiter: RateLimiter) -> dict[str, Any]:
    """Return a rate limiter's health, by Resilience4j's rules."""
    metrics, settings = limiter.metrics, limiter.settings
    if metrics.available_permissions > 0 or not metrics.number_of_waiting_threads:
        status = "UP"
    elif metrics.seconds_to_wait > settings.timeout_duration:
        status = "DOWN" if settings.allow_health_indicator_to_fail else "RATE_LIMITED"
    else:
        status = "UNKNOWN"
    details = {
        "availablePermissions": metrics.available_permissions,
        "numberOfWaitingThreads": metrics.number_of_waiting_threads,
    }
    return {"status": status, "details": details}


def _aggregate(statuses: set[str]) -> str:
    """Combine statuses as Spring Boot does. It ignores custom ones, such as `CIRCUIT_OPEN`."""
    return next((status for status in ("DOWN", "UP") if status in statuses), "UNKNOWN")


def _percent(rate: float) -> str:
    return f"{round(rate, 6)}%"
