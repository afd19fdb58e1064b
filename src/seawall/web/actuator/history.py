"""`EventHistory`: keeps the recent events of each policy in memory, for the actuator to show.

The event endpoints, the event streams and the dashboard read it with `find`. An event is *notable*
if the dashboard lists it as a change, as when a breaker opens.
"""

import dataclasses
import functools
import threading
import time
from collections import deque
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from seawall import events
from seawall.config.problems import camel
from seawall.core.events import Event
from seawall.core.fork import register_after_fork
from seawall.core.kinds import PolicyKind
from seawall.core.policy import Policy
from seawall.core.redaction import clean, error_text
from seawall.policies.breaker.state import State
from seawall.policies.kinds import KINDS, all_kinds
from seawall.telemetry.kinds import subscribe_to_policies
from seawall.telemetry.snapshots import Observer
from seawall.web.actuator.messages import iso_time
from seawall.web.actuator.visibility import error_type, fields

# Resilience4j sends these fields with every event of the kind, as null where they do not apply.
_REQUIRED_FIELDS: dict[str, dict[str, Any]] = {
    "circuit_breaker": {"errorMessage": None, "durationInMs": None, "stateTransition": None},
    "retry": {"errorMessage": None, "numberOfAttempts": 0},
}
# Resilience4j has no field for these. A result may also hold customers' data.
_NOT_SHOWN = {"key", "result", "permits", "wait", "rate", "to_state"}
_MAX_PER_RESPONSE = 10_000
_MAX_UNUSED_BUFFERS = 100
_MAX_NOTABLE = 100

# Two extra categories, for events that a flood of rejections must not push out of the buffers.
NOTABLE, LAST_FAILURE = "notable", "last failure"


def event_view(event: dict[str, Any]) -> Any:
    """Return what a read-only caller sees of `EventRecord.as_json()`."""
    names = fields(*(f"{kind.singular}Name" for kind in all_kinds()))
    return names(event) | _COMMON_FIELDS(event)


_COMMON_FIELDS = fields(
    *("type", "creationTime", "durationInMs", "stateTransition", "numberOfAttempts"),
    *("elapsed", "fromLimit", "toLimit", "limit", "priority", "number", "spender", "age"),
    errorMessage=error_type,
)


class EventQuery(NamedTuple):
    """Selects the latest `limit` events whose `sequence` is in the range (`after`, `until`].

    `category` is a kind of policy, `NOTABLE` or `LAST_FAILURE`.
    """

    category: str
    name: str | None = None
    type: str | None = None
    after: int = 0
    until: int | None = None
    limit: int = _MAX_PER_RESPONSE


class EventRecord(NamedTuple):
    """A stored event, with plain values only.

    `sequence` is the monotonic time at which it was stored. All processes on a host share that
    clock, so it orders the events of all server processes.
    """

    sequence: int
    kind: str
    name: str
    type: str
    time: float
    extras: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        """Return the event in the JSON shape of Resilience4j."""
        return {
            f"{KINDS[self.kind].singular}Name": self.name,
            "type": self.type,
            "creationTime": iso_time(self.time),
            **_REQUIRED_FIELDS.get(self.kind, {}),
            **clean(self.extras),
        }


class EventHistory:
    """Listens to a registry, and keeps a ring buffer of events for each policy.

    Events of successful calls are kept only with `successes`, because listening to them slows every
    call.
    """

    def __init__(self, observer: Observer, *, successes: bool) -> None:
        self._registry, self._process_group = observer.registry, observer.process_group
        self._policies: WeakValueDictionary[tuple[str, str], Policy[Any]] = WeakValueDictionary()
        self.after_fork()
        register_after_fork(self)
        self._process_group.handlers["events"] = lambda query: self._find_local(EventQuery(*query))
        self._subscriptions = [
            subscribe_to_policies(self._registry, self._on_policy_event, routine=successes),
            self._registry.subscribe(
                self.add_notable, events.ConfigReloaded, events.ConfigReloadFailed
            ),
            self._registry.subscribe(self._on_policy_removed, events.PolicyRemoved),
        ]

    def find(self, query: EventQuery, max_wait: float = 2.0) -> list[EventRecord]:
        """Return the latest matching events of all server processes, oldest first."""
        replies = self._process_group.request_all("events", query, max_wait).replies.values()
        remote = (EventRecord(*each) for reply in replies for each in reply)
        return _latest([*self._find_local(query), *remote], query.limit)

    def add_notable(self, event: Event) -> None:
        """Store an event that does not come from a policy, in the category `NOTABLE`."""
        self._store(event, {(NOTABLE, ""): _MAX_NOTABLE})

    def close(self) -> None:
        """Stop listening."""
        for unsubscribe in self._subscriptions:
            unsubscribe()

    def _find_local(self, query: EventQuery) -> list[EventRecord]:
        with self._lock:
            buffers = [
                list(buffer)
                for (category, name), buffer in self._buffers.items()
                if category == query.category and query.name in (None, name)
                if buffer[-1].sequence > query.after
            ]
        found = [
            record
            for buffer in buffers
            for record in buffer
            if query.after < record.sequence <= (query.until or record.sequence)
            if query.type in (None, record.type)
        ]
        return _latest(found, query.limit)

    def _on_policy_event(self, event: Event) -> None:
        kind, name = event.kind, event.policy
        policy = self._policies.get((kind, name)) or self._look_up(kind, name)
        if policy is None or not getattr(policy.settings, "subscribe_for_events", True):
            return
        sizes = {(kind, name): policy.settings.event_consumer_buffer_size}
        if isinstance(event, events.CircuitBreakerError):
            sizes[LAST_FAILURE, name] = 1
        elif isinstance(event, events.CircuitBreakerStateTransition) and not _is_probing(event):
            sizes[NOTABLE, ""] = _MAX_NOTABLE
        self._store(event, sizes)

    def _look_up(self, kind: str, name: str) -> Policy[Any] | None:
        """Find the policy that emits events of this kind and name, and remember it."""
        for each in all_kinds():
            if kind not in _event_kinds(each):
                continue
            registry = self._registry
            policy = registry.find(each.name, name) or registry.unlisted.find(each.name, name)
            if policy is not None:
                self._policies[kind, name] = policy
                self._drop_unused_buffers()
                return policy
        return None

    def _drop_unused_buffers(self) -> None:
        """Drop the events of policies that no longer exist, once there are many of those."""
        with self._lock:
            if len(self._buffers) > 2 * len(self._policies) + _MAX_UNUSED_BUFFERS:
                for category, name in list(self._buffers):
                    kind = "circuit_breaker" if category == LAST_FAILURE else category
                    if category != NOTABLE and (kind, name) not in self._policies:
                        del self._buffers[category, name]

    def _store(self, event: Event, sizes: dict[tuple[str, str], int]) -> None:
        """Append the event to each of these buffers. `sizes` gives each buffer's capacity."""
        fields = event.kind, event.policy, event.type, event.time, _extras(event)
        with self._lock:
            # Read the time under the lock, so that a query up to some time misses no earlier event.
            record = EventRecord(time.monotonic_ns(), *fields)
            for key, size in sizes.items():
                buffer = self._buffers.get(key)
                if buffer is None or buffer.maxlen != size:
                    buffer = deque(buffer or (), size)
                buffer.append(record)
                self._buffers[key] = buffer

    def _on_policy_removed(self, event: events.PolicyRemoved) -> None:
        kind = KINDS.get(event.entry.kind)
        with self._lock:
            for each in () if kind is None else _event_kinds(kind):
                self._policies.pop((each, event.policy), None)
                self._buffers.pop((each, event.policy), None)
            if event.entry.kind == "circuit_breaker":
                self._buffers.pop((LAST_FAILURE, event.policy), None)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._buffers: dict[tuple[str, str], deque[EventRecord]] = {}


def _event_kinds(kind: PolicyKind) -> set[str]:
    """Return the `kind` values of a policy's events. A thread pool emits a bulkhead's events."""
    return {each.kind for each in kind.events}


def _is_probing(event: events.CircuitBreakerStateTransition) -> bool:
    """Return whether this is one of the transitions that repeat throughout a long outage."""
    return {event.from_state, event.to_state} == {State.OPEN, State.HALF_OPEN}


def _latest(records: list[EventRecord], limit: int) -> list[EventRecord]:
    return sorted(records, key=lambda record: record.sequence)[-limit:]


def _extras(event: Any) -> dict[str, Any]:
    """Return the event's own fields as plain values. A stored error would keep its frames alive."""
    extras: dict[str, Any] = {}
    for field in dataclasses.fields(event)[2:]:
        name, value = field.name, getattr(event, field.name)
        if name == "error":
            is_text = value is None or isinstance(value, str)
            extras["errorMessage"] = value if is_text else error_text(value)
        elif name == "duration" and isinstance(value, int | float):
            extras["durationInMs"] = int(value * 1000)
        elif name == "attempts":
            extras["numberOfAttempts"] = value
        elif name == "from_state" and hasattr(event, "to_state"):
            extras["stateTransition"] = f"{value}_TO_{event.to_state}"
        elif name not in _NOT_SHOWN and isinstance(value, str | int | float):
            extras[camel_case(name)] = value
    return extras


#: Converts `max_attempts` to `maxAttempts`.
camel_case = functools.cache(camel)
