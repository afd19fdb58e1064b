"""Leases the permits of a bulkhead's keys from its store.

Each key in use has a `SharedBulkheadBackend` of its own, under a name with the key's hash. They all
use the bulkhead's client, so keys add no thread. Each key still takes its own round trips.

`Bulkhead` uses `SharedKeyBackends` in place of its local table of keys if it has a store.

See `__init__.py` for *backend*, and `client.py` for *client*.
"""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.waits import Steps
from seawall.policies.bulkhead.backend import BulkheadBackend, PermitPool
from seawall.policies.bulkhead.keys import KeyBackends
from seawall.policies.shared.bulkhead import SharedBulkheadBackend
from seawall.policies.shared.keys import digest


class _SharedKeyBackend(SharedBulkheadBackend):
    """The permits of one key. It lives while a call or the table's schedule refers to it."""

    def __init__(self, table: "SharedKeyBackends", name: str) -> None:
        parent = table.parent
        self.policy, self.store, self.client = parent.policy, parent.store, parent.client
        self.name, self._table = name, table
        self.after_fork()

    @property
    def title(self) -> str:
        return f"this key of {self.policy.title}"

    def on_release(self, pool: PermitPool, may_wait: bool) -> Steps[None] | None:
        is_from_before_fork = self._table._backends.get(self.name) is not self
        return None if is_from_before_fork else super().on_release(pool, may_wait)

    def _request(self) -> Steps[Any]:
        self._table.schedule(self)
        return self.client.request(self)

    def _wake(self) -> None:
        self._table.schedule(self)
        self.client.wake()


class SharedKeyBackends(KeyBackends):
    """The keys of a bulkhead that has a store. `parent` is the bulkhead's own backend."""

    def __init__(self, parent: BulkheadBackend) -> None:
        assert isinstance(parent, SharedBulkheadBackend)
        self.parent = parent
        super().__init__(parent.policy)
        parent.keys = self

    def after_fork(self) -> None:
        super().after_fork()
        self._backends: WeakValueDictionary[str, _SharedKeyBackend] = WeakValueDictionary()
        # When each backend must next talk to the store, for example to renew its lease.
        self._due: dict[_SharedKeyBackend, int] = {}

    def get(self, key: Hashable) -> _SharedKeyBackend:
        name = f"{self.parent.name}:{digest(key)}"
        with self.policy.lock:
            if (backend := self._backends.get(name)) is None:
                backend = self._backends[name] = _SharedKeyBackend(self, name)
            return backend

    def acquire(self, key: Hashable, max_wait: int) -> Steps[BulkheadBackend]:
        backend = self.get(key)
        yield from backend.acquire(max_wait)
        return backend

    def count_in_use(self) -> int:
        with self.policy.lock:
            return sum(bool(each._running or each.waiters) for each in self._backends.values())

    def on_limit_changed(self, increase: int) -> None:
        self.on_outage_changed()

    def on_outage_changed(self) -> None:
        """Let every key serve its waiters by the new rules."""
        with self.policy.lock:
            backends = list(self._backends.values())
        for backend in backends:
            backend.on_limit_changed(0)

    def schedule(self, backend: _SharedKeyBackend) -> None:
        """Make `backend` due at once.

        In an outage nothing is sent, so only the keys that the store has counted stay scheduled.
        """
        with self.policy.lock:
            if backend in self._due or not self.parent.client.is_down:
                self._due[backend] = 0

    def send_batch(self, requests: Sequence[Any], timeout: int) -> tuple[set[Any], int | None]:
        """Sync the keys that are due. Returns those that must try again, and the next delay."""
        now, unanswered = SYSTEM_CLOCK.now(), set()
        with self.policy.lock:
            due = {each for each, time in self._due.items() if time <= now}
            due.update(each for each in requests if each is not None)
            # A call that ends from here on makes its key due again.
            self._due.update(dict.fromkeys(due, now + SECOND))
        for backend in due:
            self.parent.client.mark_sent()
            is_synced, delay = backend.sync(timeout)
            if not is_synced:
                unanswered.add(backend)
            with self.policy.lock:
                if self._due[backend] and delay is None:
                    del self._due[backend]
                elif self._due[backend] and delay is not None:
                    self._due[backend] = SYSTEM_CLOCK.now() + delay
        with self.policy.lock:
            next_time = min(self._due.values(), default=None)
        return unanswered, None if next_time is None else max(next_time - SYSTEM_CLOCK.now(), 0)
