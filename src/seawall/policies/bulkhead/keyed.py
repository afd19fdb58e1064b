"""`KeyedBulkhead`: a bulkhead with a separate limit for each key, such as each tenant.

`Bulkhead.keyed_by` and `Bulkhead.for_key` return it. `keys.py` holds the permits of each key, in an
object that is called the key's *backend*.

`RUNNING` holds all abandoned work of the process, and is usually empty. A call keeps its permit
until the work that it abandoned has ended.

See `core/gate_hooks.py` for *gate* and *ticket*, and `core/abandoned.py` for *abandoned*.
"""

from collections.abc import Callable, Hashable
from typing import Any

from seawall.core import abandoned
from seawall.core.abandoned import RUNNING
from seawall.core.deadline import within_deadline
from seawall.core.durations import nanos
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.bulkhead.events import BulkheadCallPermitted
from seawall.policies.bulkhead.keys import KeyBackends
from seawall.policies.bulkhead.settings import BulkheadMetrics, BulkheadSettings
from seawall.policies.keyed import KeyedPolicy


class KeyedBulkhead(KeyedPolicy[BulkheadSettings]):
    """A bulkhead that lets `max_concurrent_calls` run at once for each key.

    The keys have no common limit. For that, put a second bulkhead after this one in a pipeline.

    A call's ticket is its key's backend. If abandoned work was running when the call started, the
    ticket is a pair of the backend and the call's scope.
    """

    __slots__ = ("_keys",)

    def __init__(
        self, keys: KeyBackends, key: Hashable, key_of: Callable[..., Hashable] | None
    ) -> None:
        super().__init__(keys.policy, key, key_of)
        self._keys = keys

    @property
    def metrics(self) -> BulkheadMetrics:
        """The free permits and waiting calls of the key. Only a guard from `for_key` has them."""
        return BulkheadMetrics(*self._keys.get(self.fixed_key()).read(), self._keys.count_in_use())

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        """Take a free permit of the call's key, or else return `Steps` that wait for one."""
        key_of = self.key_of
        key = self.key if key_of is None else key_of(*args, **kwargs) if kwargs else key_of(*args)
        backend = self._keys.local.get(key)
        if backend is None or backend.is_slow or RUNNING:
            return self._acquire(key)
        try:
            backend.pool.pop()
        except IndexError:
            return self._acquire(key)
        return backend

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        if RUNNING or type(ticket) is tuple:
            return self._release_when_idle(ticket, None)
        ticket.pool.append(None)
        return ticket.after_release(ticket.pool, may_wait=True) if ticket.is_slow else None

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        return self._release_when_idle(ticket, error)

    def _acquire(self, key: Hashable) -> Steps[Any]:
        seconds = self.settings.max_wait_duration
        max_wait = within_deadline(nanos(seconds)) if seconds else 0
        backend = yield from self._keys.acquire(key, max_wait)
        self.policy.emit(BulkheadCallPermitted)
        scope = abandoned.watch()
        return backend if scope is None else (backend, scope)

    def _release_when_idle(self, ticket: Any, error: BaseException | None) -> Steps[None] | None:
        backend, scope = ticket if type(ticket) is tuple else (ticket, None)
        steps: Steps[None] | None = backend.release_when_idle(backend.pool, scope, error)
        return steps
