"""The actuator's endpoints that stream circuit breaker events, as server-sent events.

They have Resilience4j's paths and JSON, and include the events of all server processes.
"""

import time
from collections.abc import Callable
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.waits import Sleep, Steps
from seawall.telemetry.snapshots import PolicySnapshot
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.history import EventQuery, EventRecord, event_view
from seawall.web.actuator.indicators import breaker_details
from seawall.web.actuator.messages import EventSource, HTTPError, Request
from seawall.web.actuator.policies import event_query
from seawall.web.actuator.visibility import fields, unfiltered

MAX_STREAMS = 16
_POLL = 250 * MILLISECOND
# After this time without events, `next` returns an empty list, and the client gets a heartbeat.
_HEARTBEAT = SECOND
# A stream ends after this time, so that credentials are checked again, the server can shut down,
# and gunicorn does not kill a sync worker as hung. The client reconnects, and resumes from the id
# of its last event.
_LIFETIME = 20 * SECOND


class _BreakerEvents(EventSource):
    """One client's stream. It polls the event history for records newer than the last poll."""

    def __init__(
        self,
        context: ActuatorContext,
        query: EventQuery,
        to_json: Callable[[list[EventRecord]], list[Any]],
    ) -> None:
        self._context, self._query, self._to_json = context, query, to_json
        self._ends_at = time.monotonic_ns() + _LIFETIME
        self.first_id = query.after

    def next(self) -> Steps[list[tuple[int, str, Any]] | None]:
        if (started := time.monotonic_ns()) >= self._ends_at:
            return None
        while time.monotonic_ns() < started + _HEARTBEAT:
            yield Sleep(SYSTEM_CLOCK, _POLL)
            if found := (yield from self._context.run_blocking(self._new_events)):
                return found
        return []

    def close(self) -> None:
        self._context.open_streams.discard(self)

    def _new_events(self) -> list[tuple[int, str, Any]]:
        now = time.monotonic_ns()
        records = self._context.history.find(self._query._replace(until=now))
        self._query = self._query._replace(after=now)
        return [
            (record.sequence, record.type, data)
            for record, data in zip(records, self._to_json(records) if records else (), strict=True)
        ]


def _stream(
    context: ActuatorContext, request: Request, rest: str | None, hystrix: str = ""
) -> EventSource:
    """Open a stream. `rest` and `hystrix` are groups of the route's pattern.

    `rest` is a breaker's `name` or `name/type`. If `hystrix` is not empty, each event also has its
    breaker's metrics.
    """

    def to_json(records: list[EventRecord]) -> list[Any]:
        if not hystrix:
            return [record.as_json() for record in records]
        policies = context.observer.snapshot().policies
        breakers = {each.name: _hystrix(each) for each in policies if each.states}
        return [
            {"circuitBreakerRecentEvent": record.as_json(), **breakers.get(record.name, {})}
            for record in records
        ]

    if len(context.open_streams) >= MAX_STREAMS:
        raise HTTPError(503, f"{MAX_STREAMS} streams are open already", {"retry-after": "5"})
    # An event's id is the monotonic time at which it was stored.
    now, resumed = time.monotonic_ns(), request.headers.get("last-event-id", "")[:20]
    after = min(int(resumed), now) if resumed.isdecimal() else now
    query = event_query("circuit_breaker", rest)._replace(after=after)
    stream = _BreakerEvents(context, query, to_json)
    context.open_streams.add(stream)
    return stream


def _hystrix(breaker: PolicySnapshot) -> dict[str, Any]:
    """Return a breaker's metrics in the shape of Resilience4j's Hystrix stream."""
    values, details = breaker.values, breaker_details(breaker)
    return {
        "metrics": {
            "failureRate": values["failure_rate"],
            "slowCallRate": values["slow_call_rate"],
            "numberOfSuccessfulCalls": int(values["successful_calls"]),
            "numberOfSlowSuccessfulCalls": int(values["slow_successful_calls"]),
            **{
                f"numberOf{key[0].upper()}{key[1:]}": count
                for key, count in details.items()
                if key.endswith("Calls")
            },
        },
        "currentState": breaker.state,
        "failureRateThreshold": values["settings.failure_rate_threshold"],
        "slowCallRateThreshold": values["settings.slow_call_rate_threshold"],
    }


_PATH = r"streamcircuitbreakerevents(?:/(?P<rest>.+)?)?"
# The fields that a caller with read-only credentials may see.
_HYSTRIX_VIEW = fields(
    *("currentState", "failureRateThreshold", "slowCallRateThreshold"),
    metrics=unfiltered,
    circuitBreakerRecentEvent=event_view,
)
ROUTES = [
    Route("GET", _PATH, _stream, event_view, keeps_slashes=True),
    Route("GET", f"(?P<hystrix>hystrix){_PATH}", _stream, _HYSTRIX_VIEW, keeps_slashes=True),
]
