"""The circuit breaker, which stops calls to a failing dependency and probes for its recovery.

This is the class that users create. It checks the settings, logs the transitions and has the public
methods. `backend.py` holds the state, and `gate.py` records how calls end. seawall admits a call
with `try_admit`, which takes no lock, and calls `admit` if that returns `None`.

See `core/gate_hooks.py` for *ticket*, and `state_machine.py` for *phase*.
"""

import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Unpack

from seawall.core.clock import Clock
from seawall.core.errors import ConfigError
from seawall.core.events import Event
from seawall.core.log import Throttle, log
from seawall.core.policy import Policy
from seawall.core.settings import Choice
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.breaker.backend import BreakerBackend, Ticket
from seawall.policies.breaker.events import (
    CircuitBreakerKeyStateTransition,
    CircuitBreakerReset,
    CircuitBreakerStateTransition,
)
from seawall.policies.breaker.gate import BreakerGate
from seawall.policies.breaker.keyed import KeyedBreaker
from seawall.policies.breaker.keys import KeyCircuits
from seawall.policies.breaker.metrics import CircuitBreakerMetrics
from seawall.policies.breaker.settings import CircuitBreakerKeywords, CircuitBreakerSettings
from seawall.policies.breaker.state import State

_KEY_LOG_THROTTLE = Throttle(per_minute=20)


class CircuitBreaker(Policy[CircuitBreakerSettings], BreakerGate):
    """Rejects calls with `CallNotPermitted` once too many recent calls failed or were slow.

    After a wait, it admits a few calls as probes. Their outcomes close it or open it again. With a
    `store`, all the breakers of this name, in every process, open and close together.
    """

    __slots__ = ("_is_local", "_keys", "_machine", "_now", "_successes", "backend")

    kind = "circuit_breaker"
    settings_type = CircuitBreakerSettings

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[CircuitBreakerKeywords],
    ) -> None:
        super().__init__(name, clock, settings)
        self._now, self._is_local = self.clock.now, store is None
        self._keys: KeyCircuits | None = None
        if store is None:
            self.backend = BreakerBackend(self)
        else:
            # Imported here, so that a local breaker loads no store code.
            from seawall.policies.overrides.standalone import follow_overrides
            from seawall.policies.shared.breaker import SharedBreakerBackend

            self.backend = shared = SharedBreakerBackend(self, store)
            follow_overrides(shared)
            shared.start()
        # The fast path reads these directly.
        self._machine, self._successes = self.backend.machine, self.backend.successes

    @property
    def store(self) -> Any:
        """The store through which processes share this breaker, or `None`."""
        return self.backend.store

    @property
    def state(self) -> State:
        """The current state. An open breaker stays open past its wait until a call arrives."""
        return self.backend.state

    @property
    def metrics(self) -> CircuitBreakerMetrics:
        """The current window, and totals since the breaker was built. The totals include keys."""
        own = self.backend.run(self.backend.snapshot)
        return own if self._keys is None else self._keys.add_to(own)

    def keyed_by(self, key: Callable[..., Hashable]) -> KeyedBreaker:
        """A guard with one circuit for each `key(*args, **kwargs)`, such as a tenant or a host."""
        if not callable(key):
            raise ConfigError("keyed_by takes a function; for a fixed key, use for_key")
        return KeyedBreaker(self._key_circuits(), None, key)

    def for_key(self, key: Hashable) -> KeyedBreaker:
        """The breaker of `key`: the same settings, and a state of its own."""
        return KeyedBreaker(self._key_circuits(), key, None)

    def open_keys(self) -> dict[Hashable, State]:
        """The keys that this process has used and that are not closed, with their states."""
        return {} if self._keys is None else self._keys.open_keys()

    def transition_to(
        self, state: State | str, *, by: str | None = None, reason: str | None = None
    ) -> None:
        """Move to `state` by hand. Entering any state but `OPEN` clears the window.

        With a store, the whole fleet moves, and `by` and `reason` go into the audit trail.
        """
        target = Choice(*State).check(f"{self.title}: state", state)
        with self.backend.audited("transition", by, reason, to=target):
            self.backend.transition_to(target)

    def reset(self, *, by: str | None = None, reason: str | None = None) -> None:
        """Close the breaker and its keys, and clear their windows.

        With a store, this happens everywhere, and `by` and `reason` go into the audit trail.
        """
        with self.backend.audited("reset", by, reason):
            # Other processes may have keys, even if this one has used none.
            if self._keys is not None or not self._is_local:
                self._key_circuits().reset()
            self.backend.transition_to(State.CLOSED, (CircuitBreakerReset,))

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r} {self._machine.phase.state}>"

    def try_admit(self) -> Ticket | None:
        phase, now = self._machine.phase, self._now
        if phase.admits_all and (self._is_local or self.backend.is_in_sync()):
            return phase, now()
        return None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        return self.backend.admit()

    def publish(self, event: Event) -> None:
        if isinstance(event, CircuitBreakerStateTransition):
            level = logging.WARNING if event.to_state is State.OPEN else logging.INFO
            log.log(level, "%s went from %s to %s", self.title, event.from_state, event.to_state)
        elif isinstance(event, CircuitBreakerKeyStateTransition):
            self._log_key_transition(event)
        super().publish(event)

    def _log_key_transition(self, event: CircuitBreakerKeyStateTransition) -> None:
        # One outage can open thousands of keys.
        if (suffix := _KEY_LOG_THROTTLE.admit((weakref.ref(self), event.to_state))) is not None:
            level = logging.WARNING if event.to_state is State.OPEN else logging.INFO
            key = f"the key {event.key!r:.200}" if self.settings.log_keys else "a key"
            states = event.from_state, event.to_state
            log.log(level, "%s of %s went from %s to %s%s", key, self.title, *states, suffix)

    def on_settings_changed(self, before: CircuitBreakerSettings) -> None:
        self._machine.apply_settings(self.settings.effective(), self._now())

    def refresh_fast_path(self) -> None:
        self.backend.refresh_fast_path()
        if self._keys is not None:
            self._keys.generation += 1

    def after_fork(self) -> None:
        was_locked = not self.lock.acquire(blocking=False)
        super().after_fork()
        self.backend.after_fork(was_locked)
        if self._keys is not None:
            self._keys.after_fork(was_locked)

    def _key_circuits(self) -> KeyCircuits:
        with self.lock:
            if self._keys is None and self._is_local:
                self._keys = KeyCircuits(self.backend)
            elif self._keys is None:
                from seawall.policies.shared.breaker_keys import SharedKeyCircuits

                self._keys = SharedKeyCircuits(self.backend)
            return self._keys
