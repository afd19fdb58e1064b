"""Waiting for permits: by reservation, or in a line for the `semaphore` algorithm."""

from collections.abc import Hashable
from dataclasses import dataclass
from threading import RLock

from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.waiting import Park, Signal, Sleep, Steps, Wait
from seawall.policies.limiter.ledger import Booking, Ledger
from seawall.policies.limiter.lines import Lines
from seawall.policies.limiter.settings import RateLimiterSettings


@dataclass(slots=True)
class _Room:
    """How many wait for one key, and how often it has been paused while anyone did."""

    waiting: int = 0
    pauses: int = 0


class Desk:
    """Serves requests from a ledger. A granted booking that it returns may be used at once."""

    __slots__ = ("_clock", "_ledger", "_lock", "_rooms", "lines", "waiting")

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._ledger = ledger
        self._clock = clock
        self._lock = RLock()
        self._rooms: dict[Hashable, _Room] = {}
        self.lines = Lines()
        self.waiting = 0

    def by_reservation(self, key: Hashable, permits: int, patience: int) -> Steps[Booking]:
        give_up_at = self._clock.now() + patience
        while True:
            booking = yield from self._ledger.book(key, permits, patience)
            if not (booking.granted and booking.wait):
                return booking
            try:
                was_paused = yield from self.counted(key, Sleep(self._clock, booking.wait))
            except BaseException:
                yield from self._ledger.refund(booking)
                raise
            if not was_paused:
                return booking
            yield from self._ledger.refund(booking)
            patience = max(give_up_at - self._clock.now(), 0)

    def in_line(
        self, key: Hashable, permits: int, patience: int, settings: RateLimiterSettings
    ) -> Steps[Booking]:
        """Only the first in line asks the ledger, and only for permits that are there."""
        clock, turn = self._clock, Signal()
        give_up_at, top_up_at = clock.now() + patience, 0
        if key not in self.lines:
            booking = yield from self._ledger.book(key, permits, 0)
            if booking.granted or booking.wait > patience:
                return booking
            top_up_at = clock.now() + booking.wait
        line, (wanted,) = self.lines.join(key, turn, [permits])
        try:
            line.top_up_at = max(line.top_up_at, top_up_at)
            period = nanos(settings.limit_refresh_period)
            served_at = line.top_up_at + (wanted - 1) // settings.limit_for_period * period
            if not turn.is_set and served_at <= give_up_at:
                yield from self.counted(key, Park(clock, turn, give_up_at + 1))
            if not turn.is_set:
                wait = served_at - clock.now()
                return Booking(key, permits, False, wait if wait > 0 else period, 0)
            while True:
                booking = yield from self._ledger.book(key, permits, 0)
                top_up_at = clock.now() + booking.wait
                if booking.granted or top_up_at > give_up_at:
                    return booking
                line.top_up_at = top_up_at
                yield from self.counted(key, Sleep(clock, booking.wait))
        finally:
            self.lines.leave(key, line, turn)

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        """Pause the ledger, and make those who sleep on a reservation ask again when they wake."""
        yield from self._ledger.pause(key, duration)
        with self._lock:
            if key in self._rooms:
                self._rooms[key].pauses += 1

    def counted(self, key: Hashable, step: Wait) -> Steps[bool]:
        """Wait as one of `waiting`. Gives whether `key` was paused in the meantime."""
        with self._lock:
            room = self._rooms.setdefault(key, _Room())
            pauses = room.pauses
            room.waiting += 1
            self.waiting += 1
        try:
            yield step
        finally:
            with self._lock:
                self.waiting -= 1
                room.waiting -= 1
                if not room.waiting:
                    del self._rooms[key]
        return room.pauses != pauses
