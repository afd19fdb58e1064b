"""A bulkhead whose permits are leased from a store."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.deadline import within_deadline
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.errors import BulkheadFull, TimeLimitExceeded
from seawall.core.events.policies import (
    BulkheadCallFinished,
    BulkheadCallPermitted,
    BulkheadCallRejected,
)
from seawall.core.shapes import Args, Kwargs
from seawall.core.sharing import MICROSECOND, Claim
from seawall.core.waiting import Park, Steps, block
from seawall.policies.bulkhead import Bulkhead, BulkheadMetrics, BulkheadSettings, Waiter
from seawall.policies.shared.link import RETRY_AFTER, Link, NoAnswer
from seawall.policies.shared.settings import OnStoreError

# While calls wait, the store is asked again after a pause that doubles between these.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2 * MILLISECOND, 25 * MILLISECOND


class SharedBulkhead(Bulkhead):
    """What `Bulkhead(..., store=store)` builds.

    The process counts its own running calls and tells the store the total, which one lease covers.
    A call's ticket is the line that it came through, which a forked child does not share.
    """

    __slots__ = ("_fleet", "_others", "_pause", "_running")

    # The permits in use here and, when last heard of, elsewhere.
    _running: int
    _others: int
    _pause: int

    def __init__(self, name: str, *, store: object, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._fleet = Link(self, store, self._work, self._store_changed)
        self._fleet.pulse.add(self._fleet)

    @property
    def store(self) -> Any:
        """The store that holds the permits."""
        return self._fleet.store

    @property
    def metrics(self) -> BulkheadMetrics:
        """The permits that are free in the fleet, and the calls that wait in this process."""
        block(self._fleet.ask())
        with self._lock:
            limit = self._settings.max_concurrent_calls
            mine = min(self._local_limit(), limit) if self._fleet.down else limit - self._others
            return BulkheadMetrics(max(mine - self._running, 0), limit, len(self._line))

    def _enter(self) -> None:
        return None

    def _admit(self, args: Args, kwargs: Kwargs) -> Steps[Any]:
        line, waiter, link = self._line, Waiter(), self._fleet
        patience = within_deadline(nanos(self._settings.max_wait_duration))
        give_up_at = self.clock.now() + patience
        with self._lock:
            line[waiter] = None
        try:
            answer = yield from link.ask()
            if answer is NoAnswer.DOWN:
                self._store_changed()
            if patience and not waiter.is_set:
                yield Park(self.clock, waiter, give_up_at)
        except BaseException:
            if self._step_out(waiter):
                self._return(line)
                link.kick()
            raise
        if self._step_out(waiter):
            self._emit(BulkheadCallPermitted)
            return line
        self._emit(BulkheadCallRejected)
        if self._rejects() or (answer is NoAnswer.BUSY and not patience):
            raise BulkheadFull(link.excuse, policy=self.name, retry_after=RETRY_AFTER)
        limit = self._settings.max_concurrent_calls
        raise BulkheadFull(
            f"{self._title} is full: it allows {limit} at once, in all processes together",
            policy=self.name,
        )

    def _ok(self, ticket: Any, result: Any) -> Steps[None]:
        self._return(ticket)
        self._emit(BulkheadCallFinished)
        # Waiting means that once a call has returned, any process can have its permit.
        return self._fleet.ask()

    def _fail(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        if isinstance(error, TimeLimitExceeded) and error.abandoned is not None:
            error.abandoned.add_done_callback(lambda _: self._finish_unawaited(ticket))
        elif isinstance(error, Exception):
            return self._ok(ticket, None)
        else:
            self._finish_unawaited(ticket)
        return None

    def _finish_unawaited(self, ticket: Any) -> None:
        self._return(ticket)
        self._fleet.kick()
        self._emit(BulkheadCallFinished)

    def _return(self, ticket: Any) -> None:
        with self._lock:
            self._running -= ticket is self._line
            self._serve_locally()

    def _step_out(self, waiter: Waiter) -> bool:
        """Leave the line. Gives whether that is with a permit."""
        with self._lock:
            self._line.pop(waiter, None)
            return waiter.has_permit

    def _work(self, requests: Sequence[None], timeout: int) -> tuple[list[bool | None], int | None]:
        link, settings, started = self._fleet, self._settings, SYSTEM_CLOCK.now()
        limit, lease = settings.max_concurrent_calls, nanos(settings.lease)
        if self._line:
            link.join(timeout)
        with self._lock:
            held, wanted = self._running, min(len(self._line), limit)
        waits = settings.max_wait_duration > 0
        claim = Claim(self.name, link.member, held, wanted, waits, limit, lease // MICROSECOND)
        grant = link.state.hold(claim, timeout)
        # If this process was paused meanwhile, the permits may already be someone else's.
        if grant is None or SYSTEM_CLOCK.now() - started > lease // 2:
            return [None] * len(requests), 0
        with self._lock:
            self._others = grant.taken - held - grant.permits
            if not link.down:
                self._serve(grant.permits)
            self._pause = _SHORTEST_PAUSE if grant.permits else min(2 * self._pause, _LONGEST_PAUSE)
            delay: int | None = None
            if self._running < held + grant.permits:
                delay = 0
            elif waits and wanted > grant.permits:
                delay = self._pause
            elif self._running:
                # Often enough for a store that has restarted empty to learn of them soon.
                delay = min(lease // 3, SECOND)
        return [True] * len(requests), delay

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
        """The shares of all members add up to the limit, so some may be 0."""
        if self._fleet.on_error is not OnStoreError.LOCAL:
            return 2**62 if self._fleet.on_error is OnStoreError.ALLOW else 0
        members, rank, *_ = self._fleet.standing or (1, 0)
        share, remainder = divmod(self._settings.max_concurrent_calls, members)
        return share + (rank < remainder)

    def _rejects(self) -> bool:
        return self._fleet.down and self._fleet.on_error is OnStoreError.REJECT

    def _store_changed(self) -> None:
        with self._lock:
            self._serve_locally()
        if not self._fleet.down:
            self._fleet.kick()

    def _settings_changed(self, before: BulkheadSettings) -> None:
        self._store_changed()

    def _refresh(self) -> None:
        """There is no hot path."""

    def _start_afresh(self) -> None:
        self._line = OrderedDict()
        self._running = self._others = 0
        self._pause = _SHORTEST_PAUSE
