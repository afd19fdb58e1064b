"""A bulkhead whose permits are leased from a store."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from seawall.core import abandoned
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.deadline import within_deadline
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.errors import BulkheadFull
from seawall.core.shapes import Args, Kwargs
from seawall.core.shared_state import MICROSECOND, PermitClaim
from seawall.core.waits import Park, Steps, block
from seawall.policies.bulkhead.events import (
    BulkheadCallFinished,
    BulkheadCallPermitted,
    BulkheadCallRejected,
)
from seawall.policies.bulkhead.policy import Bulkhead, BulkheadMetrics, BulkheadSettings, Waiter
from seawall.policies.shared.client import RETRY_AFTER, NoAnswer, StoreClient
from seawall.policies.shared.settings import OnStoreError

# While calls wait, the store is asked again after a pause that doubles between these.
_MIN_PAUSE, _MAX_PAUSE = 2 * MILLISECOND, 25 * MILLISECOND


class _LeasedPermit(NamedTuple):
    """The `line` that a call came through, which a forked child does not share."""

    line: object
    scope: abandoned.AbandonScope | None


class SharedBulkhead(Bulkhead):
    """What `Bulkhead(..., store=store)` builds.

    The process counts its own running calls and tells the store the total, which one lease covers.
    """

    __slots__ = ("_fleet", "_heard_at", "_others", "_pause", "_reported", "_running")

    # The permits in use here, those that the store has down for this process, and the others'.
    _running: int
    _reported: int
    _others: int
    _heard_at: int
    _pause: int

    def __init__(self, name: str, *, store: object, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._fleet = StoreClient(self, store, self._work, self._store_changed)
        self._fleet.refresher = self._count_others
        self._fleet.pulse.add(self._fleet)

    @property
    def store(self) -> Any:
        """The store that holds the permits."""
        return self._fleet.store

    @property
    def metrics(self) -> BulkheadMetrics:
        """The permits that are free in the fleet, and the calls that wait in this process."""
        block(self._fleet.ask())
        with self.lock:
            limit = self._settings.max_concurrent_calls
            mine = min(self._local_limit(), limit) if self._fleet.down else limit - self._others
            return BulkheadMetrics(max(mine - self._running, 0), limit, len(self._line))

    def try_admit(self) -> None:
        return None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Any]:
        line, waiter, link = self._line, Waiter(), self._fleet
        max_wait = within_deadline(nanos(self._settings.max_wait_duration))
        give_up_at = self.clock.now() + max_wait
        with self.lock:
            line[waiter] = None
        try:
            answer = yield from link.ask()
            if answer is NoAnswer.DOWN:
                self._store_changed()
            if max_wait and not waiter.is_set:
                yield Park(self.clock, waiter, give_up_at)
        except BaseException:
            if self._step_out(waiter):
                self._return(line)
                link.wake()
            raise
        if self._step_out(waiter):
            self.emit(BulkheadCallPermitted)
            return _LeasedPermit(line, abandoned.watch())
        self.emit(BulkheadCallRejected)
        if (link.down and not self._local_limit()) or (answer is NoAnswer.BUSY and not max_wait):
            raise BulkheadFull(link.excuse, policy=self.name, retry_after=RETRY_AFTER)
        limit = self._settings.max_concurrent_calls
        raise BulkheadFull(
            f"{self.title} is full: it allows {limit} at once, in all processes together",
            policy=self.name,
        )

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        return self._finish(ticket, None)

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        return self._finish(ticket, error)

    def _finish(self, permit: _LeasedPermit, error: BaseException | None) -> Steps[None] | None:
        if (work := abandoned.left_running(permit.scope, error)) is not None:
            work.add_done_callback(lambda _: self._finish_unawaited(permit.line))
        elif error is None or isinstance(error, Exception):
            self._return(permit.line)
            self.emit(BulkheadCallFinished)
            # Waiting means that once a call has returned, any process can have its permit.
            return self._fleet.ask()
        else:
            self._finish_unawaited(permit.line)
        return None

    def _finish_unawaited(self, line: object) -> None:
        self._return(line)
        self._fleet.wake()
        self.emit(BulkheadCallFinished)

    def _return(self, line: object) -> None:
        with self.lock:
            self._running -= line is self._line
            self._serve_locally()

    def _step_out(self, waiter: Waiter) -> bool:
        """Leave the line. Gives whether that is with a permit."""
        with self.lock:
            self._line.pop(waiter, None)
            return waiter.has_permit

    def _work(self, requests: Sequence[None], timeout: int) -> tuple[list[bool | None], int | None]:
        link, settings, started = self._fleet, self._settings, SYSTEM_CLOCK.now()
        limit, lease = settings.max_concurrent_calls, nanos(settings.lease)
        if self._line:
            link.join(timeout)
        with self.lock:
            held, wanted = self._running, min(len(self._line), limit)
        waits = settings.max_wait_duration > 0
        claim = PermitClaim(
            self.name, link.member, held, wanted, waits, limit, lease // MICROSECOND
        )
        grant = link.state.lease_permits(claim, timeout)
        # If this process was paused meanwhile, the permits may already be someone else's.
        if grant is None or SYSTEM_CLOCK.now() - started > lease // 2:
            return [None] * len(requests), 0
        with self.lock:
            self._reported = held + grant.permits
            self._others = grant.taken - self._reported
            self._heard_at = started
            if not link.down:
                self._serve(grant.permits)
            self._pause = _MIN_PAUSE if grant.permits else min(2 * self._pause, _MAX_PAUSE)
            delay: int | None = None
            if self._running < held + grant.permits:
                delay = 0
            elif waits and wanted > grant.permits:
                delay = self._pause
            elif self._running:
                # Often enough for a store that has restarted empty to learn of them soon.
                delay = min(lease // 3, SECOND)
        return [True] * len(requests), delay

    def _count_others(self, timeout: int) -> None:
        """Keep up with what the others hold, which an outage must not hand out a second time."""
        started = SYSTEM_CLOCK.now()
        if started - self._heard_at < SECOND // 2 or self._reported:
            return
        # A holder that has and wants nothing changes nothing.
        limit = self._settings.max_concurrent_calls
        grant = self._fleet.state.lease_permits(
            PermitClaim(self.name, "", 0, 0, False, limit, 0), timeout
        )
        with self.lock:
            if grant is not None and self._heard_at < started:
                self._others = grant.taken

    def _serve(self, permits: int) -> None:
        """Hand `permits` to the first in line. Runs under the lock."""
        while permits > 0 and self._line:
            waiter, _ = self._line.popitem(last=False)
            waiter.has_permit = True
            if waiter.set():
                self._running += 1
                permits -= 1
            else:
                waiter.has_permit = False

    def _serve_locally(self) -> None:
        """While the store is down, stand in for it. Runs under the lock."""
        if self._fleet.down:
            self._serve(self._local_limit() - self._running)
            while self._rejects() and self._line:
                self._line.popitem(last=False)[0].set()

    def _local_limit(self) -> int:
        """A share of the limit, but no more than it held plus a share of what was free."""
        if self._fleet.on_error is OnStoreError.ALLOW:
            return 2**62
        standing, limit = self._fleet.share, self._settings.max_concurrent_calls
        if standing is None or self._fleet.on_error is OnStoreError.REJECT:
            return 0
        free = max(limit - self._others - self._reported, 0)
        return min(standing.share_of(limit), self._reported + standing.share_of(free))

    def _rejects(self) -> bool:
        return self._fleet.down and self._fleet.on_error is OnStoreError.REJECT

    def _store_changed(self) -> None:
        with self.lock:
            self._serve_locally()
        if not self._fleet.down:
            self._fleet.wake()

    def on_settings_changed(self, before: BulkheadSettings) -> None:
        self._store_changed()

    def refresh_fast_path(self) -> None:
        """There is no hot path."""

    def _start_afresh(self) -> None:
        self._line = OrderedDict()
        self._running = self._reported = self._others = self._heard_at = 0
        self._pause = _MIN_PAUSE
