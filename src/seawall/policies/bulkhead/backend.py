"""The backend of a bulkhead, which counts its permits and queues the callers that wait for one.

`Bulkhead` owns the settings and the events. `LocalBulkheadBackend` counts in this process, and
`shared/bulkhead.py` leases permits from a store. One backend is one limit.

A *permit* is the right to run one call. The methods that wait return `Steps`: a generator that
yields what it waits for, so that it can run on a thread or in a task (`core/waits.py`). The *fast
path* is the usual case, in which a permit is free and nobody waits or listens to events.
"""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, TypeAlias

from seawall.core.abandoned import AbandonScope, find_abandoned
from seawall.core.errors import BulkheadFull
from seawall.core.policy import Policy
from seawall.core.waits import Park, Steps
from seawall.policies.bulkhead.events import BulkheadCallFinished, BulkheadCallRejected
from seawall.policies.wait_queue import Waiter, WaitQueue

#: One item for each free permit. Popping and appending are atomic, with or without a GIL. The pool
#: is also what a call holds while it runs, so a permit from before a fork does not return to the
#: child's new pool.
PermitPool: TypeAlias = deque[None]


class BulkheadBackend(ABC):
    """What a bulkhead needs from the place where its permits are counted.

    On the fast path, the bulkhead pops a permit from `pool` and appends it again, with no lock and
    no call to the backend. While `is_slow` is set, it calls the methods below. The policy's lock
    protects all other state.
    """

    __slots__ = ("is_slow", "policy", "pool", "waiters")

    #: The store that holds the permits, or `None`.
    store: Any = None

    is_slow: bool
    pool: PermitPool
    waiters: WaitQueue[Waiter]

    def __init__(self, policy: Policy[Any]) -> None:
        self.policy = policy
        self.after_fork()

    @property
    def limit(self) -> int:
        """How many calls may run at once."""
        limit: int = self.policy.settings.max_concurrent_calls
        return limit

    @property
    def title(self) -> str:
        """The name that a rejection uses for this limit."""
        return self.policy.title

    def release_when_idle(
        self, pool: PermitPool, scope: AbandonScope | None, error: BaseException | None
    ) -> Steps[None] | None:
        """Release the permit of a call that has ended, once nothing that it started still runs.

        `scope` is from `abandoned.watch`, and `error` is what the call raised.
        """

        def release(may_wait: bool) -> Steps[None] | None:
            pool.append(None)
            return self.after_release(pool, may_wait) if self.is_slow else None

        if (work := find_abandoned(scope, error)) is None:
            # A cancelled or interrupted caller does not wait for a store.
            return release(may_wait=error is None or isinstance(error, Exception))
        work.add_done_callback(lambda _: release(may_wait=False))
        return None

    def after_release(self, pool: PermitPool, may_wait: bool) -> Steps[None] | None:
        """Pass on a permit that was just appended to `pool`, and tell the listeners."""
        steps = self.on_release(pool, may_wait)
        self.policy.emit(BulkheadCallFinished)
        return steps

    def try_acquire(self) -> bool:
        """Take a permit if that needs no lock and no waiting. Returns whether it did."""
        return False

    def reject_if_full(self) -> None:  # noqa: B027
        """Reject a call that may not wait, if that is quicker to decide than through `acquire`."""

    @abstractmethod
    def acquire(self, max_wait: int) -> Steps[None]:
        """Wait up to `max_wait` for a permit, or emit the rejection and raise `BulkheadFull`."""

    @abstractmethod
    def on_release(self, pool: PermitPool, may_wait: bool) -> Steps[None] | None:
        """Handle a permit that was just appended to `pool`. Returns steps only if `may_wait`."""

    @abstractmethod
    def read(self) -> tuple[int, int, int]:
        """Return the number of free permits, the limit and the number of waiting calls."""

    @abstractmethod
    def on_limit_changed(self, increase: int) -> None:
        """Apply new settings, whose limit is higher by `increase`. Runs under the lock."""

    def refresh_fast_path(self) -> None:  # noqa: B027
        """Recompute `is_slow`. Runs under the lock."""

    @abstractmethod
    def after_fork(self) -> None:
        """Start again, with no running or waiting call."""


class LocalBulkheadBackend(BulkheadBackend):
    """Counts a bulkhead's permits in this process."""

    __slots__ = ("_needs_lock", "_unissued")

    def after_fork(self) -> None:
        self.pool, self.waiters = deque(), WaitQueue()
        # Permits are created when they are first needed, so a high limit costs no memory. After the
        # limit is lowered, this is negative until enough permits have come back.
        self._unissued, self._needs_lock = self.limit, False
        self.refresh_fast_path()

    def try_acquire(self) -> bool:
        return not self._needs_lock and self._take_free()

    def reject_if_full(self) -> None:
        with self.policy.lock:
            if self.pool or self._unissued > 0:
                return
        raise self._reject()

    def acquire(self, max_wait: int) -> Steps[None]:
        policy, pool, waiter = self.policy, self.pool, Waiter()
        with policy.lock:
            self.waiters.join(waiter)
            self._serve_waiters()
            if not max_wait and not self.waiters.leave(waiter):
                self.refresh_fast_path()
        if max_wait and not waiter.ticket:
            try:
                yield Park(policy.clock, waiter, policy.clock.now() + max_wait)
            except BaseException:
                self._stop_waiting(waiter, release_to=pool)
                raise
            self._stop_waiting(waiter)
        if not waiter.ticket:
            raise self._reject()

    def on_release(self, pool: PermitPool, may_wait: bool) -> None:
        if self._needs_lock:
            with self.policy.lock:
                self._serve_waiters()

    def read(self) -> tuple[int, int, int]:
        with self.policy.lock:
            return max(len(self.pool) + self._unissued, 0), self.limit, len(self.waiters)

    def on_limit_changed(self, increase: int) -> None:
        self._unissued += increase
        self._serve_waiters()

    def refresh_fast_path(self) -> None:
        self._needs_lock = bool(self.waiters) or self._unissued < 0
        # One flag for both reasons, so that the usual call reads only one.
        self.is_slow = self._needs_lock or self.policy.has_routine_listeners

    def _reject(self) -> BulkheadFull:
        """Emit the event for a rejected call, and return the error to raise."""
        self.policy.emit(BulkheadCallRejected)
        message = f"{self.title} is full: it allows {self.limit} at once"
        return BulkheadFull(message, policy=self.policy.name)

    def _stop_waiting(self, waiter: Waiter, release_to: PermitPool | None = None) -> None:
        with self.policy.lock:
            if self.waiters.leave(waiter) and release_to is not None:
                release_to.append(None)
            self._serve_waiters()

    def _serve_waiters(self) -> None:
        """Drop the permits above the limit, then grant the rest. Runs under the lock."""
        # A caller that releases a permit appends it and then reads these flags. We set the flags
        # and then look for permits. So at least one of the two notices the other.
        self.is_slow = self._needs_lock = True
        while self._unissued < 0 and self._take_free():
            self._unissued += 1
        while self.waiters and self._unissued >= 0:
            if not self._take_free():
                if not self._unissued:
                    break
                self._unissued -= 1
            if not self.waiters.grant(True):
                self.pool.append(None)
        self.refresh_fast_path()

    def _take_free(self) -> bool:
        try:
            self.pool.pop()
        except IndexError:
            return False
        return True
