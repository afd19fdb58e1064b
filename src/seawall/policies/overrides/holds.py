"""Holds a circuit breaker in the state that an operator has ordered, and restores it afterwards.

Controllers call `hold` and `release`. A *controller* applies operators' orders, called *overrides*,
to a set of breakers (`controller.py`). To *pin* a breaker is to keep it in one state, whatever its
calls do. A `BreakerBackend` is the object that has the breaker's state.

Several controllers can hold one breaker, for example if it is in two registries. The newest hold
wins, so the state does not alternate when two controllers disagree.
"""

from contextvars import ContextVar
from weakref import WeakKeyDictionary

from seawall.policies.breaker.backend import BreakerBackend
from seawall.policies.breaker.state import State

#: True while a registry builds a breaker. That registry then applies the overrides itself.
built_by_registry = ContextVar("seawall_built_by_registry", default=False)

# A breaker returns to one of these states when its overrides end. From any other, it closes.
_RESTORED = (State.DISABLED, State.FORCED_OPEN, State.METRICS_ONLY)

# For each held breaker: the state to restore, and the state that each holder wants, oldest first.
# A holder is a plain token, because a controller here would keep its own breakers alive.
_holds: WeakKeyDictionary[BreakerBackend, tuple[State, dict[object, State]]] = WeakKeyDictionary()


def hold(breaker: BreakerBackend, holder: object, state: State) -> bool:
    """Hold `breaker` in `state`. If this returns true, call `breaker.deliver_transitions()`."""
    with breaker.policy.lock:
        before = breaker.machine.phase.state
        restored = before if before in _RESTORED else State.CLOSED
        _, wanted = _holds.setdefault(breaker, (restored, {}))
        wanted[holder] = state
        return breaker.pin(next(reversed(wanted.values())))


def release(breaker: BreakerBackend, holder: object) -> bool:
    """End the hold of `holder`, if it has one. Returns the same as `hold`."""
    with breaker.policy.lock:
        restored, wanted = _holds.get(breaker, (State.CLOSED, {}))
        if wanted.pop(holder, None) is None:
            return False
        if wanted:
            return breaker.pin(next(reversed(wanted.values())))
        del _holds[breaker]
        breaker.unpin(restored)
        return True
