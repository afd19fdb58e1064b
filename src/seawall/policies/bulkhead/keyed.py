"""`KeyedBulkhead`: the guard that `Bulkhead.keyed_by` and `for_key` return, and its permits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from seawall.core import abandoned
from seawall.core.abandoned import RUNNING
from seawall.core.deadline import within_deadline
from seawall.core.durations import nanos
from seawall.core.errors import BulkheadFull
from seawall.core.policy import Policy
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Park, Steps
from seawall.policies.bulkhead.events import (
    BulkheadCallFinished,
    BulkheadCallPermitted,
    BulkheadCallRejected,
)
from seawall.policies.bulkhead.settings import BulkheadMetrics, BulkheadSettings
from seawall.policies.keyed import KeyedPolicy
from seawall.policies.wait_queue import Waiter, WaitQueue


class KeyPermits(ABC):
    """Counts the running calls of each key of one bulkhead.

    A key is held only while one of its calls runs or waits, so the calls themselves are the bound.
    """

    def __init__(self, policy: Policy[BulkheadSettings]) -> None:
        self.policy = policy
        self.after_fork()

    def try_acquire(self, key: Hashable) -> Any:
        """Return a permit if that needs no waiting, or else `None`."""
        return None

    @abstractmethod
    def acquire(self, key: Hashable, max_wait: int) -> Steps[Any]:
        """Return a permit within `max_wait`, or emit the rejection and raise `BulkheadFull`."""

    @abstractmethod
    def release(self, permit: Any, may_wait: bool) -> Steps[None] | None:
        """Free a permit. Returns steps only if `may_wait`."""

    @abstractmethod
    def read(self, key: Hashable) -> tuple[int, int, int]:
        """Return the key's free permits, its limit and its waiting calls."""

    @abstractmethod
    def __len__(self) -> int:
        """Return how many keys are in use."""

    @abstractmethod
    def on_limit_changed(self) -> None:
        """Apply new settings. Runs under the lock."""

    @abstractmethod
    def after_fork(self) -> None:
        """Start again, with no running or waiting call."""


class LocalKeyPermits(KeyPermits):
    """Counts in this process, under the policy's lock.

    A permit is its key and the table that counted it, so one from before a fork changes nothing.
    """

    def after_fork(self) -> None:
        self._running: dict[Hashable, int] = {}
        self._waiters: dict[Hashable, WaitQueue[Waiter]] = {}

    def __len__(self) -> int:
        return len(self._running)

    def try_acquire(self, key: Hashable) -> Any:
        policy, running = self.policy, self._running
        with policy.lock:
            count = running.get(key, 0)
            if count >= policy.current_settings.max_concurrent_calls or key in self._waiters:
                return None
            running[key] = count + 1
        return key, running

    def acquire(self, key: Hashable, max_wait: int) -> Steps[Any]:
        policy, waiter, permit = self.policy, Waiter(), (key, self._running)
        with policy.lock:
            self._waiters.setdefault(key, WaitQueue()).join(waiter)
            self._serve_waiters(key)
        try:
            if max_wait and not waiter.ticket:
                yield Park(policy.clock, waiter, policy.clock.now() + max_wait)
        except BaseException:
            if self._stop_waiting(key, waiter):
                self.release(permit, may_wait=False)
            raise
        if self._stop_waiting(key, waiter):
            return permit
        policy.emit(BulkheadCallRejected)
        limit = policy.settings.max_concurrent_calls
        message = f"this key of {policy.title} is full: it allows {limit} at once"
        raise BulkheadFull(message, policy=policy.name)

    def release(self, permit: Any, may_wait: bool) -> None:
        key, running = permit
        with self.policy.lock:
            if count := running.pop(key) - 1:
                running[key] = count
            if self._waiters:
                self._serve_waiters(key)

    def read(self, key: Hashable) -> tuple[int, int, int]:
        with self.policy.lock:
            limit = self.policy.settings.max_concurrent_calls
            return max(limit - self._running.get(key, 0), 0), limit, len(self._waiters.get(key, ()))

    def on_limit_changed(self) -> None:
        for key in list(self._waiters):
            self._serve_waiters(key)

    def _stop_waiting(self, key: Hashable, waiter: Waiter) -> bool:
        """Leave the key's queue. Returns whether the waiter has a permit."""
        with self.policy.lock:
            if (waiters := self._waiters.get(key)) is not None:
                waiters.leave(waiter)
                self._serve_waiters(key)
            return bool(waiter.ticket)

    def _serve_waiters(self, key: Hashable) -> None:
        if (waiters := self._waiters.get(key)) is None:
            return
        limit, running = self.policy.settings.max_concurrent_calls, self._running
        while running.get(key, 0) < limit and waiters.grant(True):
            running[key] = running.get(key, 0) + 1
        if not waiters:
            self._waiters.pop(key, None)


class KeyedBulkhead(KeyedPolicy[BulkheadSettings]):
    """A bulkhead that lets `max_concurrent_calls` run at once for each key.

    The keys have no common limit. For that, put a second bulkhead after this one in a pipeline.
    """

    __slots__ = ("_permits",)

    def __init__(
        self, permits: KeyPermits, key: Hashable, key_of: Callable[..., Hashable] | None
    ) -> None:
        super().__init__(permits.policy, key, key_of)
        self._permits = permits

    @property
    def metrics(self) -> BulkheadMetrics:
        """The free permits and waiting calls of the key. Only a guard from `for_key` has them."""
        return BulkheadMetrics(*self._permits.read(self.fixed_key()), len(self._permits))

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        key = self.key if self.key_of is None else self.key_of(*args, **kwargs)
        permit = self._permits.try_acquire(key)
        return self._wait(key) if permit is None else self._issue_ticket(permit)

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        if RUNNING or ticket[1] is not None:
            return self._release_when_idle(ticket, None)
        return self._release(ticket[0], True)

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        return self._release_when_idle(ticket, error)

    def _wait(self, key: Hashable) -> Steps[Any]:
        seconds = self.settings.max_wait_duration
        max_wait = within_deadline(nanos(seconds)) if seconds else 0
        return self._issue_ticket((yield from self._permits.acquire(key, max_wait)))

    def _issue_ticket(self, permit: Any) -> Any:
        if self.policy.has_routine_listeners:
            self.policy.emit(BulkheadCallPermitted)
        return permit, abandoned.watch() if RUNNING else None

    def _release_when_idle(self, ticket: Any, error: BaseException | None) -> Steps[None] | None:
        """Release the permit of a call that has ended, once nothing that it started still runs."""
        permit, scope = ticket
        if (work := abandoned.find_abandoned(scope, error)) is None:
            # A cancelled or interrupted caller does not wait for a store.
            return self._release(permit, error is None or isinstance(error, Exception))
        work.add_done_callback(lambda _: self._release(permit, False))
        return None

    def _release(self, permit: Any, may_wait: bool) -> Steps[None] | None:
        steps = self._permits.release(permit, may_wait)
        if self.policy.has_routine_listeners:
            self.policy.emit(BulkheadCallFinished)
        return steps
