"""Lets an exporter follow every kind of policy, including kinds that a user registers later.

The OpenTelemetry exporter and the HTTP API's event history use these functions. An event is
*routine* if every successful call emits it.
"""

from collections.abc import Callable

from seawall.config import Registry
from seawall.config.events import PolicyAdded
from seawall.core.events import Event, Listener, Unsubscribe
from seawall.core.kinds import PolicyKind
from seawall.policies.kinds import all_kinds


def event_types(*, routine: bool) -> list[type[Event]]:
    """Return the event classes of all kinds. Routine ones are included only if `routine`."""
    classes = dict.fromkeys(each for kind in all_kinds() for each in kind.events)
    return [each for each in classes if routine or not each.routine]


def for_each_kind(registry: Registry, callback: Callable[[PolicyKind], object]) -> Unsubscribe:
    """Call `callback` once for each kind: now, or when `registry` next gains a policy."""
    seen: dict[PolicyKind, object] = {}

    def visit_new_kinds(_: object = None) -> None:
        mark = object()
        for kind in all_kinds():
            if seen.setdefault(kind, mark) is mark:  # Only one of two threads stores its mark.
                callback(kind)

    unsubscribe = registry.subscribe(visit_new_kinds, PolicyAdded)
    visit_new_kinds()
    return unsubscribe


def subscribe_to_policies(registry: Registry, listener: Listener, *, routine: bool) -> Unsubscribe:
    """Subscribe `listener` to the events of the registry's policies, whatever their kinds."""
    # One subscription for all the kinds so far, because each one costs every policy some memory.
    known = event_types(routine=routine)
    undo = [registry.subscribe(listener, *known)]

    def add_events(kind: PolicyKind) -> None:
        new = [each for each in kind.events if each not in known and (routine or not each.routine)]
        if new:
            known.extend(new)
            undo.append(registry.subscribe(listener, *new))

    def unsubscribe() -> None:
        while undo:
            undo.pop()()

    undo.append(for_each_kind(registry, add_events))
    return unsubscribe
