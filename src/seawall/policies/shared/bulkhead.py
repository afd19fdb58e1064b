"""The backend of a bulkhead that has a store.

`Bulkhead(store=...)` uses it, so that `max_concurrent_calls` holds for all processes together. A
caller joins a local queue. The client's thread then sends the store one *claim*, with how many
permits this process holds and wants, and hands those that it gets to the callers in order.

See `client.py` for *client*, `local_share.py` for *share*, and `core/waits.py` for `Steps`.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.errors import BulkheadFull
from seawall.core.policy import Policy
from seawall.core.shared_state import MICROSECOND, PermitClaim
from seawall.core.waits import Park, Steps, block
from seawall.policies.bulkhead.backend import BulkheadBackend, PermitPool
from seawall.policies.bulkhead.events import BulkheadCallRejected
from seawall.policies.shared.client import NoAnswer, StoreClient
from seawall.policies.shared.settings import OnStoreError
from seawall.policies.wait_queue import Waiter, WaitQueue

# While calls wait, the store is polled. The interval doubles between these two.
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 2 * MILLISECOND, 25 * MILLISECOND


class KeySender(Protocol):
    """The bulkhead's keys, which use its client and its thread."""

    def send_batch(self, requests: Sequence[Any], timeout: int) -> tuple[set[Any], int | None]:
        """Serve the keys. Returns the requests to send again, and when to run next."""

    def on_outage_changed(self) -> None:
        """An outage has begun or ended."""


class SharedBulkheadBackend(BulkheadBackend):
    """Leases a bulkhead's permits from a store, so that one limit holds for the whole fleet.

    The process counts its own running calls and sends the store their total. One lease covers them
    all. During an outage, the backend grants permits itself, as `on_store_error` allows.
    """

    def __init__(self, policy: Policy[Any], store: object) -> None:
        super().__init__(policy)
        self.store, self.name = store, policy.name
        self.keys: KeySender | None = None
        self.client = StoreClient(policy, store, self._send_all, self._on_outage_changed_for_all)
        self.client.on_refresh = self._count_others
        self.client.monitor.add(self.client)

    def after_fork(self) -> None:
        # There is no fast path, so the pool stays empty. It only identifies this process's tickets.
        self.is_slow, self.pool, self.waiters = True, deque(maxlen=0), WaitQueue()
        # The permits in use here, and those that the store had recorded at `_synced_at`: for this
        # process, and for all the others.
        self._running = self._reported = self._others = self._synced_at = 0
        self._poll_interval = _MIN_POLL_INTERVAL

    def acquire(self, max_wait: int) -> Steps[None]:
        """Join the local queue, ask the store for permits, and wait up to `max_wait`."""
        policy, client, pool, waiter = self.policy, self.client, self.pool, Waiter()
        give_up_at = policy.clock.now() + max_wait
        with policy.lock:
            self.waiters.join(waiter)
        try:
            answer = yield from self._request()
            if answer is NoAnswer.DOWN:
                self._on_outage_changed()
            if max_wait and not waiter.is_set:
                yield Park(policy.clock, waiter, give_up_at)
        except BaseException:
            if self._stop_waiting(waiter):
                self.on_release(pool, may_wait=False)
            raise
        if self._stop_waiting(waiter):
            return
        policy.emit(BulkheadCallRejected)
        is_busy = answer is NoAnswer.BUSY and not max_wait
        if is_busy or (client.is_down and not self._outage_limit()):
            raise client.rejection(BulkheadFull)
        raise BulkheadFull(
            f"{self.title} is full: it allows {self.limit} at once, in all processes together",
            policy=policy.name,
        )

    def on_release(self, pool: PermitPool, may_wait: bool) -> Steps[None] | None:
        with self.policy.lock:
            self._running -= pool is self.pool
            self._serve_in_outage()
        if may_wait:
            # The caller waits, so that any process can have the permit once the call has returned.
            return self._request()
        self._wake()
        return None

    def read(self) -> tuple[int, int, int]:
        block(self._request())
        with self.policy.lock:
            limit = self.limit
            mine = min(self._outage_limit(), limit) if self.client.is_down else limit - self._others
            return max(mine - self._running, 0), limit, len(self.waiters)

    def on_limit_changed(self, increase: int) -> None:
        self._on_outage_changed()

    def _stop_waiting(self, waiter: Waiter) -> bool:
        """Leave the queue. Returns whether the waiter has a permit."""
        with self.policy.lock:
            return bool(self.waiters.leave(waiter))

    def _request(self) -> Steps[Any]:
        """Sync with the store, and wait for that. A key sends itself as the payload."""
        return self.client.request()

    def _wake(self) -> None:
        self.client.wake()

    def _send_all(
        self, requests: Sequence[Any], timeout: int
    ) -> tuple[list[bool | None], int | None]:
        """The client's `SendBatch`. A `None` request is the bulkhead's, any other a key's."""
        to_resend, delay = self.keys.send_batch(requests, timeout) if self.keys else (set(), None)
        if not self.keys or None in requests or self.waiters or self._running or self._reported:
            is_synced, own_delay = self.sync(timeout)
            to_resend |= set() if is_synced else {None}
            delay = min((each for each in (delay, own_delay) if each is not None), default=None)
        return [None if each in to_resend else True for each in requests], delay

    def sync(self, timeout: int) -> tuple[bool, int | None]:
        """Report the running calls, renew their lease, and ask for permits for the waiters.

        Returns whether that succeeded, and the nanoseconds until the next sync, if one is needed.
        """
        client, settings, started = self.client, self.policy.settings, SYSTEM_CLOCK.now()
        limit, lease = settings.max_concurrent_calls, nanos(settings.lease)
        if self.waiters:
            client.join(timeout)
        with self.policy.lock:
            held, wanted = self._running, min(len(self.waiters), limit)
        waits = settings.max_wait_duration > 0
        claim = PermitClaim(
            self.name, client.member_id, held, wanted, waits, limit, lease // MICROSECOND
        )
        grant = client.state.lease_permits(claim, timeout)
        # If this process was paused meanwhile, another process may already have the permits.
        if grant is None or SYSTEM_CLOCK.now() - started > lease // 2:
            return False, 0
        with self.policy.lock:
            self._reported = held + grant.permits
            self._others = grant.taken - self._reported
            self._synced_at = started
            if not client.is_down:
                self._grant(grant.permits)
            doubled = min(2 * self._poll_interval, _MAX_POLL_INTERVAL)
            self._poll_interval = _MIN_POLL_INTERVAL if grant.permits else doubled
            delay: int | None = None
            if self._running < held + grant.permits:
                delay = 0
            elif waits and wanted > grant.permits:
                delay = self._poll_interval
            elif self._running:
                # Renew at least every second, so that a store which restarts empty soon knows.
                delay = min(lease // 3, SECOND)
        return True, delay

    def _count_others(self, timeout: int) -> None:
        """Read how many permits other processes hold. An outage must not grant those again."""
        started = SYSTEM_CLOCK.now()
        if started - self._synced_at < SECOND // 2 or self._reported:
            return
        # A claim that holds nothing and wants nothing only reads.
        claim = PermitClaim(self.name, "", 0, 0, False, self.limit, 0)
        grant = self.client.state.lease_permits(claim, timeout)
        with self.policy.lock:
            if grant is not None and self._synced_at < started:
                self._others = grant.taken

    def _grant(self, permits: int) -> None:
        """Grant up to `permits` to the first waiters. Runs under the lock."""
        while permits > 0 and self.waiters.grant(True):
            self._running += 1
            permits -= 1

    def _serve_in_outage(self) -> None:
        """While the store is down, grant or reject the waiters locally. Runs under the lock."""
        if self.client.is_down:
            self._grant(self._outage_limit() - self._running)
            while self.waiters and self.client.on_store_error is OnStoreError.REJECT:
                self.waiters.grant(None)

    def _outage_limit(self) -> int:
        """Return how many calls this process may run while the store is down.

        That is its share of the limit, but at most what it held plus its share of what was free.
        """
        if self.client.on_store_error is OnStoreError.ALLOW:
            return 2**62
        membership, limit = self.client.confirmed_membership, self.limit
        if membership is None or self.client.on_store_error is OnStoreError.REJECT:
            return 0
        free = max(limit - self._others - self._reported, 0)
        return min(membership.share_of(limit), self._reported + membership.share_of(free))

    def _on_outage_changed(self) -> None:
        with self.policy.lock:
            self._serve_in_outage()
        if not self.client.is_down:
            self._wake()

    def _on_outage_changed_for_all(self) -> None:
        self._on_outage_changed()
        if self.keys is not None:
            self.keys.on_outage_changed()
