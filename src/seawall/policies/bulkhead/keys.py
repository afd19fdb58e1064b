"""The table behind a bulkhead that has a separate limit for each key, such as each tenant.

`KeyedBulkhead` looks up a key here to get its *backend*: the object that counts the key's permits
and queues its waiting calls. Keys come from users' data, so the table drops idle keys to stay
small. A key that has a running or waiting call is never dropped.

See `core/waits.py` for `Steps`.
"""

from collections import OrderedDict
from collections.abc import Hashable

from seawall.core.policy import Policy
from seawall.core.waits import Steps
from seawall.policies.bulkhead.backend import BulkheadBackend, LocalBulkheadBackend
from seawall.policies.bulkhead.settings import BulkheadSettings

# Past this many keys, idle ones are dropped. The running and waiting calls bound the others.
MAX_IDLE_KEYS = 1024
# How many old keys are examined for each new one. It is more than one, so the table shrinks.
_EXAMINED = 4


class _LocalKeyBackend(LocalBulkheadBackend):
    """The permits of one key. `arriving` counts the calls that are inside `KeyBackends.acquire`."""

    __slots__ = ("arriving",)

    def after_fork(self) -> None:
        super().after_fork()
        self.arriving = 0

    @property
    def title(self) -> str:
        return f"this key of {self.policy.title}"

    @property
    def is_in_use(self) -> bool:
        return bool(self.arriving) or len(self.pool) + self._unissued != self.limit

    def try_retire(self) -> bool:
        """Take all permits out of the pool, if no call has one. Runs under the lock.

        A call on the fast path then finds the pool empty, and looks the key up again.
        """
        if self.is_in_use:
            return False
        while self._take_free():
            self._unissued += 1
        return self._unissued == self.limit


class KeyBackends:
    """The keys of one bulkhead, under the policy's lock. `shared/` extends it for a store."""

    def __init__(self, policy: Policy[BulkheadSettings]) -> None:
        self.policy = policy
        self.after_fork()

    def after_fork(self) -> None:
        """Start again. A permit from before the fork returns to a backend that nobody uses."""
        #: Oldest first. The fast path reads it without the lock.
        self.local: OrderedDict[Hashable, _LocalKeyBackend] = OrderedDict()

    def get(self, key: Hashable) -> BulkheadBackend:
        """Return a backend that can be read for `key`."""
        return self.local.get(key) or _LocalKeyBackend(self.policy)

    def acquire(self, key: Hashable, max_wait: int) -> Steps[BulkheadBackend]:
        """Take a permit of `key` as `BulkheadBackend.acquire` does, and return its backend."""
        with self.policy.lock:
            if (backend := self.local.get(key)) is None:
                self._drop_idle()
                backend = self.local[key] = _LocalKeyBackend(self.policy)
            backend.arriving += 1
        try:
            yield from backend.acquire(max_wait)
        finally:
            with self.policy.lock:
                backend.arriving -= 1
        return backend

    def count_in_use(self) -> int:
        """Return how many keys have a call that runs or waits."""
        with self.policy.lock:
            return sum(each.is_in_use for each in self.local.values())

    def on_limit_changed(self, increase: int) -> None:
        """Apply new settings to every key. Runs under the lock."""
        for backend in self.local.values():
            backend.on_limit_changed(increase)

    def refresh_fast_path(self) -> None:
        """Recompute for each key whether a call can skip the lock. Runs under the lock."""
        for backend in self.local.values():
            backend.refresh_fast_path()

    def _drop_idle(self) -> None:
        for _ in range(_EXAMINED):
            if len(self.local) < MAX_IDLE_KEYS:
                return
            key, backend = next(iter(self.local.items()))
            if backend.try_retire():
                del self.local[key]
            else:
                self.local.move_to_end(key)
