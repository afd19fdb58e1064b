"""Waiting for permits: by reservation, or in a line for the `semaphore` algorithm."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import RLock

from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.waiting import Park, Signal, Sleep, Steps, Wait
from seawall.policies.limiter.ledger import Booking, Ledger
from seawall.policies.limiter.settings import RateLimiterSettings


class _Line(OrderedDict[Signal, int]):
    """Callers in order of arrival, each with the permits that it wants."""

    wanted = 0
    # When the top-up that the first in line waits for is due.
    top_up_at = 0


class Desk:
    """Serves requests from a ledger. A granted booking that it returns may be used at once."""

    __slots__ = ("_clock", "_ledger", "_lock", "lines", "waiting")

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._ledger = ledger
        self._clock = clock
        self._lock = RLock()
        self.lines: dict[Hashable, _Line] = {}
        self.waiting = 0

    def by_reservation(self, key: Hashable, permits: int, patience: int) -> Steps[Booking]:
        booking = yield from self._ledger.book(key, permits, patience)
        if booking.granted and booking.wait:
            try:
                yield from self._counted(Sleep(self._clock, booking.wait))
            except BaseException:
                yield from self._ledger.refund(booking)
                raise
        return booking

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
        period = nanos(settings.limit_refresh_period)
        with self._lock:
            line = self.lines.setdefault(key, _Line())
            line.top_up_at = max(line.top_up_at, top_up_at)
            line[turn] = permits
            line.wanted += permits
            is_first = len(line) == 1
            served_at = line.top_up_at + (line.wanted - 1) // settings.limit_for_period * period
        try:
            if not is_first:
                if served_at <= give_up_at:
                    yield from self._counted(Park(clock, turn, give_up_at + 1))
                if not turn.is_set:
                    wait = served_at - clock.now()
                    return Booking(key, permits, False, wait if wait > 0 else period, 0)
            while True:
                booking = yield from self._ledger.book(key, permits, 0)
                top_up_at = clock.now() + booking.wait
                if booking.granted or top_up_at > give_up_at:
                    return booking
                line.top_up_at = top_up_at
                yield from self._counted(Sleep(clock, booking.wait))
        finally:
            self._leave(key, line, turn)

    def _leave(self, key: Hashable, line: _Line, turn: Signal) -> None:
        with self._lock:
            line.wanted -= line.pop(turn, 0)
            # Wake the new first in line, passing over any whose event loop has closed.
            while line and not (first := next(iter(line))).is_set and not first.set():
                line.wanted -= line.pop(first)
            if not line and self.lines.get(key) is line:
                del self.lines[key]

    def _counted(self, step: Wait) -> Steps[None]:
        with self._lock:
            self.waiting += 1
        try:
            yield step
        finally:
            with self._lock:
                self.waiting -= 1
