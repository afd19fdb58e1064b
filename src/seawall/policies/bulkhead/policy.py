"""`Bulkhead`: limits how many calls run at the same time, like a semaphore.

Users put it around a dependency, so that a slow dependency cannot occupy all their threads. A call
takes a *permit* when it starts, and returns it when it ends. The *backend* counts the permits, in
this process or in a shared database (`backend.py`).

A call's *ticket* is what `admit` returns and `on_success` gets back. Here it is the deque of free
permits, so `ticket.append(None)` returns the permit.

A call keeps its permit until the work that it abandoned has ended. `RUNNING` holds all such work in
the process, and is usually empty.

See `core/gate_hooks.py` for *gate*, `core/abandoned.py` for *abandoned*, and `core/waits.py` for
`Steps`.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, Unpack

from seawall.core import abandoned
from seawall.core.abandoned import RUNNING, AbandonScope
from seawall.core.clock import Clock
from seawall.core.deadline import within_deadline
from seawall.core.durations import nanos
from seawall.core.errors import ConfigError
from seawall.core.gate import Gate
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.bulkhead.backend import BulkheadBackend, LocalBulkheadBackend, PermitPool
from seawall.policies.bulkhead.events import (
    BulkheadCallPermitted,
)
from seawall.policies.bulkhead.keyed import KeyedBulkhead
from seawall.policies.bulkhead.keys import KeyBackends
from seawall.policies.bulkhead.settings import BulkheadKeywords, BulkheadMetrics, BulkheadSettings

#: The pool that a call's permit came from. If abandoned work was running when the call started,
#: it is paired with the scope that collects the call's own abandoned work.
Ticket: TypeAlias = PermitPool | tuple[PermitPool, AbandonScope]


class Bulkhead(Policy[BulkheadSettings], Gate):
    """Lets `max_concurrent_calls` run at once, counting threads and tasks together.

    Other calls wait in order of arrival for up to `max_wait_duration`, and then get `BulkheadFull`.
    With a `store`, all the bulkheads of this name, in every process, share one limit.
    """

    __slots__ = ("_keys", "backend")

    kind = "bulkhead"
    settings_type = BulkheadSettings

    backend: BulkheadBackend

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[BulkheadKeywords],
    ) -> None:
        super().__init__(name, clock, settings)
        self._keys: KeyBackends | None = None
        if store is None:
            self.backend = LocalBulkheadBackend(self)
        else:
            # Imported here, so that a local bulkhead loads no store code.
            from seawall.policies.shared.bulkhead import SharedBulkheadBackend

            self.backend = SharedBulkheadBackend(self, store)

    @property
    def store(self) -> Any:
        """The store through which processes share this bulkhead, or `None`."""
        return self.backend.store

    @property
    def metrics(self) -> BulkheadMetrics:
        """The free permits (with a store, the fleet's), and the calls that wait in this process."""
        keys = 0 if self._keys is None else self._keys.count_in_use()
        return BulkheadMetrics(*self.backend.read(), keys)

    def keyed_by(self, key: Callable[..., Hashable]) -> KeyedBulkhead:
        """A guard with a limit for each `key(*args, **kwargs)`, such as a tenant or a host."""
        if not callable(key):
            raise ConfigError("keyed_by takes a function; for a fixed key, use for_key")
        return KeyedBulkhead(self._key_backends(), None, key)

    def for_key(self, key: Hashable) -> KeyedBulkhead:
        """The bulkhead of `key`: the same settings, and permits of its own."""
        return KeyedBulkhead(self._key_backends(), key, None)

    def try_admit(self) -> Ticket | None:
        backend = self.backend
        pool = backend.pool
        if backend.is_slow or RUNNING:
            return self._issue_ticket(pool) if backend.try_acquire() else None
        try:
            pool.pop()
        except IndexError:
            return None
        return pool

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        if not (seconds := self.current_settings.max_wait_duration):
            self.backend.reject_if_full()
        return self._wait_for_ticket(seconds)

    def _wait_for_ticket(self, seconds: float) -> Steps[Ticket]:
        pool = self.backend.pool
        yield from self.backend.acquire(within_deadline(nanos(seconds)) if seconds else 0)
        return self._issue_ticket(pool)

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        if RUNNING:
            return self._release_when_idle(ticket, None)
        try:
            ticket.append(None)
        except AttributeError:  # It is a pair. Testing for that would slow every call.
            return self._release_when_idle(ticket, None)
        if self.backend.is_slow:
            return self.backend.after_release(ticket, may_wait=True)
        return None

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        return self._release_when_idle(ticket, error)

    def on_settings_changed(self, before: BulkheadSettings) -> None:
        increase = self.backend.limit - before.max_concurrent_calls
        self.backend.on_limit_changed(increase)
        if self._keys is not None:
            self._keys.on_limit_changed(increase)

    def refresh_fast_path(self) -> None:
        self.backend.refresh_fast_path()
        if self._keys is not None:
            self._keys.refresh_fast_path()

    def after_fork(self) -> None:
        super().after_fork()
        self.backend.after_fork()
        if self._keys is not None:
            self._keys.after_fork()

    def _key_backends(self) -> KeyBackends:
        with self.lock:
            if self._keys is None and self.store is None:
                self._keys = KeyBackends(self)
            elif self._keys is None:
                from seawall.policies.shared.bulkhead_keys import SharedKeyBackends

                self._keys = SharedKeyBackends(self.backend)
            return self._keys

    def _issue_ticket(self, pool: PermitPool) -> Ticket:
        self.emit(BulkheadCallPermitted)
        scope = abandoned.watch()
        return pool if scope is None else (pool, scope)

    def _release_when_idle(self, ticket: Any, error: BaseException | None) -> Steps[None] | None:
        pool, scope = ticket if type(ticket) is tuple else (ticket, None)
        return self.backend.release_when_idle(pool, scope, error)
