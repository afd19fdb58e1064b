"""Waiting for permits: by reservation, or in a line for the `semaphore` algorithm."""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from threading import RLock

from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.waits import Park, Signal, Sleep, Steps, Wait
from seawall.policies.limiter.permit_store import PermitStore, Reservation
from seawall.policies.limiter.settings import RateLimiterSettings
from seawall.policies.limiter.wait_queue import KeyedWaitQueues


class _RefundWaiter:
    """A caller that refunds can help. `wake_up` is set when it should look at the ledger again."""

    __slots__ = ("may_gain", "rank", "wake_up")

    def __init__(self, booking: Reservation) -> None:
        # Bookings that were made at the same moment are due in the order in which they were made.
        self.rank = booking.made_at, booking.at
        self.wake_up = Signal()
        self.may_gain = False


class _KeyWaiters:
    """The callers that wait for one key.

    Only the first of `waiters` looks for refunded permits, so that they are served in order and a
    refund costs one operation however many wait. `pauses` and `refunds` count those events.
    """

    __slots__ = ("pauses", "refunds", "size", "waiters")

    def __init__(self) -> None:
        self.size = self.pauses = self.refunds = 0
        self.waiters: deque[_RefundWaiter] = deque()

    def first(self) -> _RefundWaiter | None:
        return self.waiters[0] if self.waiters else None

    def add(self, waiter: _RefundWaiter) -> None:
        """Keep the order of the bookings, which is not always that in which threads arrive here."""
        place = len(self.waiters)
        for other in reversed(self.waiters):
            if other.rank <= waiter.rank:
                break
            place -= 1
        self.waiters.insert(place, waiter)

    def wake_first(self, *, may_gain: bool) -> None:
        while (first := self.first()) is not None:
            first.may_gain |= may_gain
            if first.wake_up.set():
                return
            self.waiters.popleft()  # Its event loop has closed.


class PermitAcquirer:
    """Serves requests from a ledger. A granted booking that it returns may be used at once."""

    __slots__ = ("_clock", "_ledger", "_lock", "_refunds", "_rooms", "lines", "waiting")

    def __init__(self, ledger: PermitStore, clock: Clock) -> None:
        self._ledger = ledger
        self._clock = clock
        self._lock = RLock()
        self._rooms: dict[Hashable, _KeyWaiters] = {}
        # Over all keys. It shows a refund that came between a booking and the wait for it.
        self._refunds = 0
        self.lines = KeyedWaitQueues()
        self.waiting = 0

    def by_reservation(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        give_up_at = self._clock.now() + max_wait
        while True:
            refunds = self._refunds
            booking = yield from self._ledger.reserve(key, permits, max_wait)
            if not (booking.granted and booking.wait):
                return booking
            with self._waiting_for(booking, refunds) as (room, waiter):
                pauses = room.pauses
                booking = yield from self._await_booking(room, waiter, booking)
            if room.pauses == pauses:
                return booking
            yield from self._ledger.refund(booking)
            max_wait = max(give_up_at - self._clock.now(), 0)

    def in_line(
        self, key: Hashable, permits: int, max_wait: int, settings: RateLimiterSettings
    ) -> Steps[Reservation]:
        """Only the first in line asks the ledger, and only for permits that are there."""
        clock, turn = self._clock, Signal()
        give_up_at, top_up_at = clock.now() + max_wait, 0
        if key not in self.lines:
            booking = yield from self._ledger.reserve(key, permits, 0)
            if booking.granted or booking.wait > max_wait:
                return booking
            top_up_at = clock.now() + booking.wait
        line, (wanted,) = self.lines.join(key, turn, [permits])
        try:
            line.top_up_at = max(line.top_up_at, top_up_at)
            period = nanos(settings.limit_refresh_period)
            served_at = line.top_up_at + (wanted - 1) // settings.limit_for_period * period
            if not turn.is_set and served_at <= give_up_at:
                yield from self.counted(Park(clock, turn, give_up_at + 1))
            if not turn.is_set:
                wait = served_at - clock.now()
                return Reservation(key, permits, False, wait if wait > 0 else period, 0)
            while True:
                refunds = self._refunds
                booking = yield from self._ledger.reserve(key, permits, 0)
                top_up_at = clock.now() + booking.wait
                if booking.granted or top_up_at > give_up_at:
                    return booking
                line.top_up_at = top_up_at
                with self._waiting_for(booking, refunds) as (room, waiter):
                    yield from self._sleep(room, waiter, top_up_at)
        finally:
            self.lines.leave(key, line, turn)

    def refund(self, booking: Reservation) -> Steps[None]:
        """Give permits back, and offer them to those who wait for their key."""
        yield from self._ledger.refund(booking)
        with self._lock:
            self._refunds += 1
            if (room := self._rooms.get(booking.key)) is not None:
                room.refunds += 1
                room.wake_first(may_gain=True)

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        """Pause the ledger, and make those who sleep on a reservation ask again when they wake."""
        yield from self._ledger.pause(key, duration)
        with self._lock:
            if key in self._rooms:
                self._rooms[key].pauses += 1

    def counted(self, step: Wait) -> Steps[None]:
        """Wait as one of `waiting`."""
        with self._lock:
            self.waiting += 1
        try:
            yield step
        finally:
            with self._lock:
                self.waiting -= 1

    def _await_booking(
        self, room: _KeyWaiters, waiter: _RefundWaiter, booking: Reservation
    ) -> Steps[Reservation]:
        """Wait until `booking` is due. Returns it, with an earlier time if refunds allowed one."""
        now = self._clock.now
        look_at = due = now() + booking.wait
        while True:
            try:
                should_look = yield from self._sleep(room, waiter, look_at)
            except BaseException:
                yield from self.refund(booking)
                raise
            if look_at == due and not should_look:
                return booking
            # If this is interrupted, it is unknown where the permits are, so they stay spent.
            answer = yield from self._ledger.advance(booking)
            if answer is None:
                look_at = due
            elif answer.granted:
                room.refunds += 1
                booking = answer
                look_at = due = min(now() + answer.wait, due)
            else:
                look_at = due if answer.at >= booking.at else min(now() + answer.wait, due)
            if now() >= due:
                return booking

    def _sleep(self, room: _KeyWaiters, waiter: _RefundWaiter, until: int) -> Steps[bool]:
        """Wait until that time. Returns true if it ends early, because permits may be back."""
        clock, poll = self._clock, self._ledger.poll_interval
        if _has_own_sleep(type(clock)):
            yield Sleep(clock, max(until - clock.now(), 0))
            return False
        while True:
            with self._lock:
                is_first = room.first() is waiter
                if is_first and waiter.may_gain:
                    waiter.may_gain = False
                    return True
                wake_up = waiter.wake_up = Signal()
            end = min(clock.now() + poll, until) if poll and is_first else until
            if not (yield Park(clock, wake_up, end)):
                return end < until

    @contextmanager
    def _waiting_for(
        self, booking: Reservation, refunds: int
    ) -> Iterator[tuple[_KeyWaiters, _RefundWaiter]]:
        """Join the room of its key. `refunds` is `_refunds` from before `booking` was asked for."""
        key, waiter = booking.key, _RefundWaiter(booking)
        with self._lock:
            room = self._rooms.get(key) or self._rooms.setdefault(key, _KeyWaiters())
            waiter.may_gain, refunds = self._refunds != refunds, room.refunds
            room.add(waiter)
            if room.refunds and room.size and room.first() is waiter:
                # It takes over from a waiter that may have been about to look.
                waiter.may_gain, refunds = True, -1
            room.size += 1
            self.waiting += 1
        try:
            yield room, waiter
        finally:
            with self._lock:
                was_first = room.first() is waiter
                with suppress(ValueError):
                    room.waiters.remove(waiter)
                room.size -= 1
                self.waiting -= 1
                may_gain = room.refunds != refunds
                if not room.size:
                    del self._rooms[key]
                elif was_first and (may_gain or self._ledger.poll_interval):
                    room.wake_first(may_gain=may_gain)


def _has_own_sleep(kind: type[Clock]) -> bool:
    """Whether a timed wait would bypass the clock's way to sleep, which moves a manual clock."""
    if kind.sleep is not Clock.sleep:
        return True
    return kind.sleep_async is not Clock.sleep_async and kind.call_at is Clock.call_at
