"""The recent events of each policy, kept in Resilience4j's JSON shape."""

import dataclasses
import functools
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from seawall import events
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
_ALWAYS: dict[str, dict[str, Any]] = {
    "circuit_breaker": {"errorMessage": None, "durationInMs": None, "stateTransition": None},
    "retry": {"errorMessage": None, "numberOfAttempts": 0},
}
# Resilience4j has no field for these, and a result may be anything, customers' data included.
_NOT_SHOWN = {"result", "permits", "wait", "rate", "to_state"}
_MAX_PER_RESPONSE = 10_000
_MAX_NOTABLE = 100

# Two shelves beside each kind's, for what a flood of refusals must not push out of sight.
NOTABLE, LAST_FAILURE = "notable", "last failure"


def event_view(event: dict[str, Any]) -> Any:
    """Return what a caller who may only read sees of `EventRecord.as_json()`."""
    names = fields(*(f"{kind.singular}Name" for kind in all_kinds()))
    return names(event) | _COMMON_FIELDS(event)


_COMMON_FIELDS = fields(
    *("type", "creationTime", "durationInMs", "stateTransition", "numberOfAttempts"),
    *("elapsed", "fromLimit", "toLimit", "limit", "priority", "number", "spender", "age"),
    errorMessage=error_type,
)


class EventQuery(NamedTuple):
    """The events of one kind, or other `shelf`, after one `stamp` and up to another."""

    shelf: str
    name: str | None = None
    type: str | None = None
    after: int = 0
    until: int | None = None
    most: int = _MAX_PER_RESPONSE


class EventRecord(NamedTuple):
    """`stamp` is when it was kept, on a clock that all of the host's processes share."""

    stamp: int
    kind: str
    name: str
    type: str
    time: float
    extras: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        return {
            f"{KINDS[self.kind].singular}Name": self.name,
            "type": self.type,
            "creationTime": iso_time(self.time),
            **_ALWAYS.get(self.kind, {}),
            **clean(self.extras),
        }


class EventHistory:
    """Listens to a registry. A successful call is heard only if `successes` asks for it."""

    def __init__(self, observer: Observer, *, successes: bool) -> None:
        self._registry, self._workers = observer.registry, observer.workers
        self._policies: dict[tuple[str, str], Policy[Any]] = {}
        self.after_fork()
        register_after_fork(self)
        self._workers.topics["events"] = lambda query: self._here(EventQuery(*query))
        self._subscriptions = [
            subscribe_to_policies(self._registry, self._keep, routine=successes),
            self._registry.subscribe(self.note, events.ConfigReloaded, events.ConfigReloadFailed),
            self._registry.subscribe(self._forget, events.PolicyRemoved),
        ]

    def find(self, query: EventQuery, max_wait: float = 2.0) -> list[EventRecord]:
        """The latest events that match, from all workers, oldest first."""
        replies = self._workers.ask("events", query, max_wait).replies.values()
        theirs = (EventRecord(*each) for reply in replies for each in reply)
        return _latest([*self._here(query), *theirs], query.most)

    def note(self, event: Event) -> None:
        """Keep an event that is not a policy's among the notable ones."""
        self._shelve(event, {(NOTABLE, ""): _MAX_NOTABLE})

    def close(self) -> None:
        for unsubscribe in self._subscriptions:
            unsubscribe()

    def _here(self, query: EventQuery) -> list[EventRecord]:
        with self._lock:
            buffers = [
                list(buffer)
                for (shelf, name), buffer in self._buffers.items()
                if shelf == query.shelf and query.name in (None, name)
                if buffer[-1].stamp > query.after
            ]
        found = [
            record
            for buffer in buffers
            for record in buffer
            if query.after < record.stamp <= (query.until or record.stamp)
            if query.type in (None, record.type)
        ]
        return _latest(found, query.most)

    def _keep(self, event: Event) -> None:
        kind, name = event.kind, event.policy
        policy = self._policies.get((kind, name)) or self._look_up(kind, name)
        if policy is None or not getattr(policy.settings, "subscribe_for_events", True):
            return
        sizes = {(kind, name): policy.settings.event_consumer_buffer_size}
        if isinstance(event, events.CircuitBreakerError):
            sizes[LAST_FAILURE, name] = 1
        elif isinstance(event, events.CircuitBreakerStateTransition) and not _is_probing(event):
            sizes[NOTABLE, ""] = _MAX_NOTABLE
        self._shelve(event, sizes)

    def _look_up(self, kind: str, name: str) -> Policy[Any] | None:
        """Find the policy that emits events of this kind and name, and remember it."""
        for each in all_kinds():
            policy = self._registry.find(each.name, name) if kind in _event_kinds(each) else None
            if policy is not None:
                self._policies[kind, name] = policy
                return policy
        return None

    def _shelve(self, event: Event, sizes: dict[tuple[str, str], int]) -> None:
        fields = event.kind, event.policy, event.type, event.time, _extras(event)
        with self._lock:
            # Stamped under the lock, so that a query up to some moment misses nothing before it.
            record = EventRecord(time.monotonic_ns(), *fields)
            for key, size in sizes.items():
                buffer = self._buffers.get(key)
                if buffer is None or buffer.maxlen != size:
                    buffer = deque(buffer or (), size)
                buffer.append(record)
                self._buffers[key] = buffer

    def _forget(self, event: events.PolicyRemoved) -> None:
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
    """Through a long outage, a breaker goes back and forth between these two."""
    return {event.from_state, event.to_state} == {State.OPEN, State.HALF_OPEN}


def _latest(records: list[EventRecord], most: int) -> list[EventRecord]:
    return sorted(records, key=lambda record: record.stamp)[-most:]


def _extras(event: Any) -> dict[str, Any]:
    """Plain values only: an error that was kept would keep its frames, and their variables."""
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


@functools.cache
def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)
