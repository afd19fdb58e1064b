"""The bulkhead: so many calls at a time."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, Unpack

from seawall.core import abandoned
from seawall.core.abandoned import RUNNING, AbandonScope
from seawall.core.clock import Clock
from seawall.core.deadline import within_deadline
from seawall.core.durations import DurationLike, nanos
from seawall.core.errors import BulkheadFull
from seawall.core.gate import Gate
from seawall.core.settings import Duration, Integer, setting
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Park, Signal, Steps
from seawall.policies.bulkhead.events import (
    BulkheadCallFinished,
    BulkheadCallPermitted,
    BulkheadCallRejected,
)
from seawall.policies.keywords import PolicyKeywords
from seawall.policies.shared.settings import LEASE, SharedKeywords, SharedSettings
from seawall.policies.shared.shareable import Shareable


@dataclass(frozen=True, kw_only=True, slots=True)
class BulkheadSettings(SharedSettings):
    max_concurrent_calls: int = setting(25, Integer(0), "How many calls may run at once.")
    max_wait_duration: float = setting(0.0, Duration(), "How long a call waits for a permit.")
    lease: float = setting(10.0, LEASE, "With a store, how long a dead process keeps its permits.")


class BulkheadKeywords(PolicyKeywords, SharedKeywords, total=False):
    max_concurrent_calls: int
    max_wait_duration: DurationLike
    lease: DurationLike


@dataclass(frozen=True, slots=True)
class BulkheadMetrics:
    available_concurrent_calls: int
    max_allowed_concurrent_calls: int
    waiting_calls: int


# One item for each free permit. Popping and appending are atomic, with or without a GIL. It is also
# a call's ticket, so that a permit taken before a fork does not return to the child's new supply.
Permits: TypeAlias = deque[None]


class _WatchedPermit(NamedTuple):
    """The ticket of a call that started while abandoned work was running."""

    permits: Permits
    scope: AbandonScope

    def append(self, permit: None) -> None:
        self.scope.is_open = False
        self.permits.append(permit)


Ticket: TypeAlias = Permits | _WatchedPermit


class Waiter(Signal):
    has_permit = False


class Bulkhead(Shareable[BulkheadSettings], Gate):
    """Lets `max_concurrent_calls` run at once, counting threads and tasks together.

    Others wait in order of arrival for up to `max_wait_duration`, then get `BulkheadFull`.
    With a `store`, the limit is one for all the bulkheads of this name, in every process.
    """

    __slots__ = ("_free", "_line", "_needs_lock", "_slow", "_unissued")

    kind = "bulkhead"
    settings_type = BulkheadSettings

    @staticmethod
    def _shared_type() -> type[Any]:
        from seawall.policies.shared.bulkhead import SharedBulkhead

        return SharedBulkhead

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[BulkheadKeywords],
    ) -> None:
        super().__init__(name, store, clock, settings)
        self._start_afresh()

    @property
    def metrics(self) -> BulkheadMetrics:
        """The permits that are free, and the calls that wait for one."""
        with self.lock:
            return BulkheadMetrics(
                available_concurrent_calls=max(len(self._free) + self._unissued, 0),
                max_allowed_concurrent_calls=self._settings.max_concurrent_calls,
                waiting_calls=len(self._line),
            )

    def try_admit(self) -> Ticket | None:
        free = self._free
        if self._slow or RUNNING:
            return self._issue(free) if not self._needs_lock and self._take_free() else None
        try:
            free.pop()
        except IndexError:
            return None
        return free

    def _issue(self, free: Permits) -> Ticket:
        self.emit(BulkheadCallPermitted)
        scope = abandoned.watch()
        return free if scope is None else _WatchedPermit(free, scope)

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Ticket]:
        free, waiter = self._free, Waiter()
        most = self._settings.max_wait_duration
        max_wait = within_deadline(nanos(most)) if most else 0
        with self.lock:
            self._line[waiter] = None
            self._hand_out()
            if not max_wait and not waiter.has_permit:
                del self._line[waiter]
                self.refresh_fast_path()
        if max_wait and not waiter.has_permit:
            try:
                yield Park(self.clock, waiter, self.clock.now() + max_wait)
            except BaseException:
                self._leave_line(waiter, returning=free)
                raise
            self._leave_line(waiter)
        if not waiter.has_permit:
            self.emit(BulkheadCallRejected)
            limit = self._settings.max_concurrent_calls
            raise BulkheadFull(f"{self.title} is full: it allows {limit} at once", policy=self.name)
        return self._issue(free)

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        if RUNNING:
            self._release_when_idle(ticket, None)
        else:
            ticket.append(None)
            if self._slow:
                self._after_release()
        return None

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        self._release_when_idle(ticket, error)
        return None

    def _release_when_idle(self, ticket: Ticket, error: BaseException | None) -> None:
        """Return the permit of a call that has ended, once nothing that it started still runs."""
        scope = ticket.scope if isinstance(ticket, _WatchedPermit) else None
        if (work := abandoned.left_running(scope, error)) is None:
            self._release(ticket)
        else:
            work.add_done_callback(lambda _: self._release(ticket))

    def _release(self, ticket: Ticket) -> None:
        ticket.append(None)
        if self._slow:
            self._after_release()

    def _after_release(self) -> None:
        if self._needs_lock:
            with self.lock:
                self._hand_out()
        if self.has_routine_listeners:
            self.emit(BulkheadCallFinished)

    def _leave_line(self, waiter: Waiter, returning: Permits | None = None) -> None:
        with self.lock:
            self._line.pop(waiter, None)
            if returning is not None and waiter.has_permit:
                returning.append(None)
            self._hand_out()

    def _hand_out(self) -> None:
        """Retire permits above the limit, then serve the line. Runs under the lock."""
        # A caller that returns a permit appends it and then reads this flag. Raising the flag
        # before looking for permits means that one of the two always notices the other.
        self._slow = self._needs_lock = True
        while self._unissued < 0 and self._take_free():
            self._unissued += 1
        while self._line and self._unissued >= 0:
            if not self._take_free():
                if not self._unissued:
                    break
                self._unissued -= 1
            waiter, _ = self._line.popitem(last=False)
            waiter.has_permit = True
            if not waiter.set():
                waiter.has_permit = False
                self._free.append(None)
        self.refresh_fast_path()

    def _take_free(self) -> bool:
        try:
            self._free.pop()
        except IndexError:
            return False
        return True

    def on_settings_changed(self, before: BulkheadSettings) -> None:
        self._unissued += self._settings.max_concurrent_calls - before.max_concurrent_calls
        self._hand_out()

    def refresh_fast_path(self) -> None:
        self._needs_lock = bool(self._line) or self._unissued < 0
        # One flag, so that the usual call reads no more than that.
        self._slow = self._needs_lock or self.has_routine_listeners

    def _start_afresh(self) -> None:
        self._free: Permits = deque()
        # Permits are made as they are first needed, so a high limit costs no memory. After the
        # limit is lowered this is negative, until enough permits have come back.
        self._unissued = self._settings.max_concurrent_calls
        self._line: OrderedDict[Waiter, None] = OrderedDict()
        self.refresh_fast_path()

    def after_fork(self) -> None:
        super().after_fork()
        self._start_afresh()
