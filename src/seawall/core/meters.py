"""The arithmetic of each algorithm, in integers. No locks, no clock, no waiting.

A meter holds the permits of one key. It is given the rate on every call instead of storing it,
because there may be a million meters.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from typing import NamedTuple


class Rate(NamedTuple):
    """`limit` permits in each `period`. Cycles are counted from the time `origin`."""

    limit: int
    period: int
    origin: int


class Meter(ABC):
    """Books permits for now or for a time to come, in the order asked.

    A booking that is given up while later ones stand cannot simply be undone: a newcomer would be
    put beside the last in line, and the two together would pass the limit. Its place is kept in
    `spare`, for the next caller to take.
    """

    __slots__ = ("paused_until", "spare")

    def __init__(self, rate: Rate) -> None:
        self.paused_until = rate.origin
        self.spare: list[tuple[int, int]] | None = None

    def book(self, rate: Rate, now: int, permits: int, patience: int) -> tuple[int, bool]:
        """The wait for `permits`, and whether it is within `patience`, which books them."""
        start = self._catch_up(rate, now)
        for index, (at, held) in enumerate(self.spare or ()):
            if held >= permits:
                wait = max(at, start) - now
                if wait <= patience and self.spare:
                    self.spare[index : index + 1] = [(at, held - permits)] * (held > permits)
                return wait, wait <= patience
        at = start + self._wait_for(rate, start, permits)
        if at - now <= patience:
            self._take(rate, at, permits)
        return at - now, at - now <= patience

    def take(self, rate: Rate, now: int, most: int) -> tuple[int, int]:
        """Book as many permits as are free now, up to `most`.

        Returns their number and for how long they stay valid, or 0 and the wait for the next one.
        """
        taken = 0
        while taken < most and self.book(rate, now, 1, -1)[0] == 0:
            permits = min(most - taken, self.spare[0][1] if self.spare else self._free(rate))
            self.book(rate, now, permits, 0)
            taken += permits
        return taken, self._valid_for(rate, now) if taken else self.book(rate, now, 1, -1)[0]

    def refund(self, rate: Rate, now: int, at: int, permits: int) -> None:
        """Give back permits that were booked for the time `at` and not used."""
        now = self._catch_up(rate, now)
        spare = self.spare or []
        if self._overtaken(rate, now, at):
            insort(spare, (at, permits))
        else:
            self._undo(rate, at, permits)
            while spare and not self._overtaken(rate, now, spare[-1][0]):
                self._undo(rate, *spare.pop())
        self.spare = spare or None

    def charge(self, rate: Rate, now: int, permits: int) -> None:
        """Count permits that were used without being booked."""
        self._take(rate, self._catch_up(rate, now), permits)

    def available(self, rate: Rate, now: int) -> int:
        start = self._catch_up(rate, now)
        free = self._free(rate) + sum(held for _, held in self.spare or ())
        return free if start == now else min(free, 0)

    def drain(self, rate: Rate, now: int) -> int:
        """Throw away the permits that are free, and tell how many. Debt stays."""
        start = self._catch_up(rate, now)
        self.spare = None
        # In a pause none is free: the meter has moved on to the permits that follow it.
        free = max(self._free(rate), 0) if start == now else 0
        if free:
            self._take(rate, start, free)
        return free

    def pause(self, until: int) -> None:
        self.paused_until = max(self.paused_until, until)

    def idle_at(self, rate: Rate, now: int) -> int:
        """From when this meter, left alone, is no different from a new one."""
        return self._full_at(rate, self._catch_up(rate, now))

    def converted(self, kind: "type[Meter]", old: Rate, new: Rate, now: int) -> "Meter":
        """A meter of `kind` that has counted up to now at the old rate, and goes on at the new."""
        if type(self) is kind:
            self._rescale(old, new, self._catch_up(old, now))
            self.spare = None
            return self
        fresh = kind(new)
        if (spent := new.limit - self.available(old, now)) > 0:
            fresh.charge(new, now, spent)
        fresh.pause(self.paused_until)
        return fresh

    def _catch_up(self, rate: Rate, now: int) -> int:
        """Refill up to now or, in a pause, up to its end, and return that time."""
        if now < self.paused_until:
            now = self.paused_until
        self._refill(rate, now)
        while self.spare and self._has_passed(rate, now, self.spare[0][0]):
            del self.spare[0]
        return now

    def _has_passed(self, rate: Rate, now: int, at: int) -> bool:
        return at < now

    def _valid_for(self, rate: Rate, now: int) -> int:
        return rate.period

    @abstractmethod
    def _refill(self, rate: Rate, now: int) -> None: ...
    @abstractmethod
    def _free(self, rate: Rate) -> int: ...
    @abstractmethod
    def _wait_for(self, rate: Rate, now: int, permits: int) -> int: ...
    @abstractmethod
    def _take(self, rate: Rate, at: int, permits: int) -> None: ...
    @abstractmethod
    def _undo(self, rate: Rate, at: int, permits: int) -> None: ...
    @abstractmethod
    def _overtaken(self, rate: Rate, now: int, at: int) -> bool: ...
    @abstractmethod
    def _full_at(self, rate: Rate, now: int) -> int: ...
    @abstractmethod
    def _rescale(self, old: Rate, new: Rate, now: int) -> None: ...


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Cycles(Meter):
    """Each cycle brings `limit` permits, which first pay off debt and do not pile up."""

    __slots__ = ("ends", "permits")

    def __init__(self, rate: Rate) -> None:
        super().__init__(rate)
        self.ends = rate.origin
        self.permits = rate.limit

    def _refill(self, rate: Rate, now: int) -> None:
        if now >= self.ends:
            cycles = (now - self.ends) // rate.period + 1
            self.ends += cycles * rate.period
            self.permits = min(self.permits + cycles * rate.limit, rate.limit)

    def _free(self, rate: Rate) -> int:
        return self.permits

    def _wait_for(self, rate: Rate, now: int, permits: int) -> int:
        if permits <= self.permits:
            return 0
        return self.ends - now + (_ceil_div(permits - self.permits, rate.limit) - 1) * rate.period

    def _take(self, rate: Rate, at: int, permits: int) -> None:
        self.permits -= permits

    def _undo(self, rate: Rate, at: int, permits: int) -> None:
        if at >= self.ends - rate.period:
            self.permits = min(self.permits + permits, max(self.permits, rate.limit))

    def _overtaken(self, rate: Rate, now: int, at: int) -> bool:
        return self.permits < 0 and at < now + self._wait_for(rate, now, 0)

    def _has_passed(self, rate: Rate, now: int, at: int) -> bool:
        return at < self.ends - rate.period

    def _valid_for(self, rate: Rate, now: int) -> int:
        return self.ends - now

    def _full_at(self, rate: Rate, now: int) -> int:
        return now + self._wait_for(rate, now, rate.limit)

    def _rescale(self, old: Rate, new: Rate, now: int) -> None:
        self.ends = min(self.ends, now + new.period)


class TokenBucket(Meter):
    """Refills smoothly. `level` counts permits times the period, so that no fraction is lost."""

    __slots__ = ("filled", "level")

    def __init__(self, rate: Rate) -> None:
        super().__init__(rate)
        self.filled = rate.origin
        self.level = rate.limit * rate.period

    def _refill(self, rate: Rate, now: int) -> None:
        if now > self.filled:
            gained = (now - self.filled) * rate.limit
            self.level = min(self.level + gained, rate.limit * rate.period)
            self.filled = now

    def _free(self, rate: Rate) -> int:
        return self.level // rate.period

    def _wait_for(self, rate: Rate, now: int, permits: int) -> int:
        return max(_ceil_div(permits * rate.period - self.level, rate.limit), 0)

    def _take(self, rate: Rate, at: int, permits: int) -> None:
        self.level -= permits * rate.period

    def _undo(self, rate: Rate, at: int, permits: int) -> None:
        self.level = min(self.level + permits * rate.period, rate.limit * rate.period)

    def _overtaken(self, rate: Rate, now: int, at: int) -> bool:
        return now < at < now + self._wait_for(rate, now, 0)

    def _full_at(self, rate: Rate, now: int) -> int:
        return now + self._wait_for(rate, now, rate.limit)

    def _rescale(self, old: Rate, new: Rate, now: int) -> None:
        self.level = min(self.level * new.period // old.period, new.limit * new.period)


class SlidingLog(Meter):
    """Remembers when each permit is used, so that no window of one period passes the limit.

    `log` is flat to stay small: time, running total, time, running total, in order of time. The
    entries before `head` have left the window, and `gone` is their total.
    """

    __slots__ = ("gone", "head", "log")

    def __init__(self, rate: Rate) -> None:
        super().__init__(rate)
        self.log: list[int] = []
        self.head = self.gone = 0

    def _refill(self, rate: Rate, now: int) -> None:
        log = self.log
        if self.head < len(log) and log[self.head] <= now - rate.period:
            self.head += 2 * bisect_right(self._times(), now - rate.period, key=log.__getitem__)
            self.gone = log[self.head - 1]
            if 2 * self.head >= len(log):
                del log[: self.head]
                self.head = 0

    def _times(self) -> range:
        return range(self.head, len(self.log), 2)

    def _total(self) -> int:
        return self.log[-1] if self.log else self.gone

    def _free(self, rate: Rate) -> int:
        return rate.limit - (self._total() - self.gone)

    def _wait_for(self, rate: Rate, now: int, permits: int) -> int:
        log = self.log
        at = max(now, log[-2]) if log else now
        must_leave = min(self._total() + permits - rate.limit, self._total())
        if must_leave > self.gone:
            totals = range(self.head + 1, len(log), 2)
            last_to_leave = totals[bisect_left(totals, must_leave, key=log.__getitem__)]
            at = max(at, log[last_to_leave - 1] + rate.period)
        return at - now

    def _take(self, rate: Rate, at: int, permits: int) -> None:
        log = self.log
        if log and log[-2] >= at:
            log[-1] += permits
        else:
            log += (at, self._total() + permits)

    def _undo(self, rate: Rate, at: int, permits: int) -> None:
        log = self.log
        index = self.head + 2 * bisect_right(self._times(), at, key=log.__getitem__) - 2
        if index < self.head:
            return
        held = log[index + 1] - (log[index - 1] if index else self.gone)
        for total in range(index + 1, len(log), 2):
            log[total] -= min(permits, held)
        if permits >= held:
            del log[index : index + 2]
            if self.head == len(log):
                self.log, self.head = [], 0

    def _overtaken(self, rate: Rate, now: int, at: int) -> bool:
        return bool(self.log) and now < at < self.log[-2]

    def _full_at(self, rate: Rate, now: int) -> int:
        return max(now, self.log[-2] + rate.period) if self.log else now

    def _rescale(self, old: Rate, new: Rate, now: int) -> None:
        """The log means the same at any rate."""
