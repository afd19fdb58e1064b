"""The arithmetic of three rate limiting algorithms: fixed window, token bucket and sliding log.

The local rate limiter and the SQLite store use these classes. The Lua and PL/pgSQL versions, for
Redis and PostgreSQL, must give the same answers. There is no lock, clock or waiting here: the
caller passes `now`, and all times are integers in one unit.

- A *reservation* takes permits for the time `at`, which may be in the future. The caller waits
  until then.
- *Debt* is the permits that were reserved or charged beyond those that are free now.
- A *refund* returns permits that were not used, as when a waiting caller is cancelled.
- A *pause* grants nothing until a given time, as after a 429 response.

An instance holds the state of one key, such as one customer. There may be a million keys, so an
instance does not store the rate: each method gets it as an argument.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from typing import NamedTuple


class Rate(NamedTuple):
    """`limit` permits in each `period`. Fixed windows are counted from the time `origin`."""

    limit: int
    period: int
    origin: int


class RateAlgorithm(ABC):
    """Reserves one key's permits, for now or for a later time, in order of request.

    A reservation cannot simply be undone while later ones exist. Suppose that the limit is one call
    a second, A waits for second 1, and B for second 2. If A's reservation were undone, the next
    caller would get second 2, like B, and they would exceed the limit. So A's time and permits are
    kept in `spare`, and the next caller gets second 1.
    """

    __slots__ = ("paused_until", "spare")

    def __init__(self, rate: Rate) -> None:
        self.paused_until = rate.origin
        self.spare: list[tuple[int, int]] | None = None

    def reserve(self, rate: Rate, now: int, permits: int, max_wait: int) -> tuple[int, bool]:
        """Reserve `permits` if they are due within `max_wait`.

        Returns the wait, and whether they were reserved.
        """
        start = self._catch_up(rate, now)
        for index, (at, held) in enumerate(self.spare or ()):
            if held >= permits:
                wait = max(at, start) - now
                if wait <= max_wait and self.spare:
                    self.spare[index : index + 1] = [(at, held - permits)] * (held > permits)
                return wait, wait <= max_wait
        at = start + self._wait_for(rate, start, permits)
        if at - now <= max_wait:
            self._take(rate, at, permits)
        return at - now, at - now <= max_wait

    def take_if_free(self, rate: Rate, now: int, permits: int) -> bool:
        """Take `permits` if they are free now, and no more than the limit.

        Subclasses have shortcuts for this and for `refund`, which each call of an LLM goes through.
        """
        return permits <= rate.limit and self.reserve(rate, now, permits, 0)[1]

    def take(self, rate: Rate, now: int, max_permits: int) -> tuple[int, int]:
        """Take the permits that are free now, up to `max_permits`.

        Returns their number and how long they stay valid, or 0 and the wait for the next permit.
        """
        taken = 0
        # With a `max_wait` of -1, `reserve` takes nothing and only reports the wait.
        while taken < max_permits and self.reserve(rate, now, 1, -1)[0] == 0:
            permits = min(max_permits - taken, self.spare[0][1] if self.spare else self._free(rate))
            self.reserve(rate, now, permits, 0)
            taken += permits
        return taken, self._valid_for(rate, now) if taken else self.reserve(rate, now, 1, -1)[0]

    def refund(self, rate: Rate, now: int, at: int, permits: int) -> None:
        """Give back permits that were reserved for the time `at` and not used."""
        now = self._catch_up(rate, now)
        spare = self.spare or []
        if self._overtaken(rate, now, at):
            insort(spare, (at, permits))
        else:
            self._undo(rate, at, permits)
            while spare and not self._overtaken(rate, now, spare[-1][0]):
                self._undo(rate, *spare.pop())
        self.spare = spare or None

    def mark(self, rate: Rate, now: int, at: int, permits: int) -> int:
        """Return what `advance` must know about the reservation just made for the time `at`."""
        return 0

    def advance(self, rate: Rate, now: int, at: int, permits: int, mark: int) -> tuple[int, bool]:
        """Move a reservation for the time `at` earlier, if refunds allow that.

        Returns its new wait and true, or the wait until the next try and false.
        """
        start = self._catch_up(rate, now)
        if start > now or at <= now:
            return max(min(start, at) - now, 0), False
        return self._advance(rate, now, at, permits, mark)

    def charge(self, rate: Rate, now: int, permits: int) -> None:
        """Count permits that were used without a reservation."""
        self._take(rate, self._catch_up(rate, now), permits)

    def available(self, rate: Rate, now: int) -> int:
        """Return the permits that are free now. A negative number is debt."""
        start = self._catch_up(rate, now)
        free = self._free(rate) + sum(held for _, held in self.spare or ())
        return free if start == now else min(free, 0)

    def drain(self, rate: Rate, now: int, keep: int = 0) -> int:
        """Discard the free permits beyond `keep`, and return their number. Debt stays."""
        start = self._catch_up(rate, now)
        # In a pause, none is free. The state already holds the permits for after the pause.
        free = max(self._free(rate) - keep, 0) if start == now else 0
        if free or not keep:
            self.spare = None
        if free:
            self._take(rate, start, free)
        return free

    def pause(self, until: int) -> None:
        """Grant no permit before the time `until`."""
        self.paused_until = max(self.paused_until, until)

    def idle_at(self, rate: Rate, now: int) -> int:
        """Return when this state, if nobody uses it, becomes the same as a new one."""
        return self._full_at(rate, self._catch_up(rate, now))

    def converted(
        self, kind: "type[RateAlgorithm]", old: Rate, new: Rate, now: int
    ) -> "RateAlgorithm":
        """Return a state of `kind` that has counted until now at the old rate, and uses the new."""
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
    def _advance(self, rate: Rate, now: int, at: int, permits: int, mark: int) -> tuple[int, bool]:
        """Do the work of `advance`, for a future reservation outside a pause."""

    @abstractmethod
    def _refill(self, rate: Rate, now: int) -> None:
        """Add the permits that have come back by `now`."""

    @abstractmethod
    def _free(self, rate: Rate) -> int:
        """Return the free permits, without the spare ones."""

    @abstractmethod
    def _wait_for(self, rate: Rate, now: int, permits: int) -> int:
        """Return the wait until `permits` are free."""

    @abstractmethod
    def _take(self, rate: Rate, at: int, permits: int) -> None:
        """Count `permits` as used at the time `at`."""

    @abstractmethod
    def _undo(self, rate: Rate, at: int, permits: int) -> None:
        """Reverse `_take`."""

    @abstractmethod
    def _overtaken(self, rate: Rate, now: int, at: int) -> bool:
        """Return whether a later reservation than the one for `at` is still waiting."""

    @abstractmethod
    def _full_at(self, rate: Rate, now: int) -> int:
        """Return when all permits are free again."""

    @abstractmethod
    def _rescale(self, old: Rate, new: Rate, now: int) -> None:
        """Convert the state from the old rate to the new."""


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class FixedWindow(RateAlgorithm):
    """Each window brings `limit` permits. They first pay off debt, and unused ones expire."""

    __slots__ = ("ends", "permits")

    def __init__(self, rate: Rate) -> None:
        super().__init__(rate)
        self.ends = rate.origin
        self.permits = rate.limit

    def take_if_free(self, rate: Rate, now: int, permits: int) -> bool:
        if self.spare or not self.paused_until <= now < self.ends:
            return super().take_if_free(rate, now, permits)
        if is_free := permits <= self.permits and permits <= rate.limit:
            self.permits -= permits
        return is_free

    def refund(self, rate: Rate, now: int, at: int, permits: int) -> None:
        is_current = self.paused_until <= now < self.ends <= at + rate.period
        if is_current and not self.spare and 0 <= self.permits <= rate.limit - permits:
            self.permits += permits  # Nobody waits, and the permits are of this window.
        else:
            super().refund(rate, now, at, permits)

    def mark(self, rate: Rate, now: int, at: int, permits: int) -> int:
        """Return how many of the permits were taken from the windows before that of `at`."""
        if self.permits >= 0 or self._overtaken(rate, now, at):
            return 0
        return max(permits - (-self.permits - 1) % rate.limit - 1, 0)

    def _advance(self, rate: Rate, now: int, at: int, permits: int, mark: int) -> tuple[int, bool]:
        """Exchange the reservation's permits of later windows for spare ones of this window."""
        held = mark if 0 < mark < permits and at < self.ends + rate.period else 0
        needed = missing = permits - held
        spare = self.spare or []
        if sum(count for time, count in spare if time <= now) < needed:
            return min(self.ends, at) - now, False
        while missing:
            time, count = spare[0]
            spare[:1] = [(time, count - missing)] * (count > missing)
            missing = max(missing - count, 0)
        self.refund(rate, now, at, needed)
        return 0, True

    def _refill(self, rate: Rate, now: int) -> None:
        if now >= self.ends:
            windows = (now - self.ends) // rate.period + 1
            self.ends += windows * rate.period
            self.permits = min(self.permits + windows * rate.limit, rate.limit)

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


class TokenBucket(RateAlgorithm):
    """Refills steadily. `level` is permits times the period, so that no fraction is lost.

    `credit` is the total of refunded permits that were due, minus the charges. A reservation may
    move earlier by as much as `credit` has grown since it was made.
    """

    __slots__ = ("credit", "filled", "level")

    def __init__(self, rate: Rate) -> None:
        super().__init__(rate)
        self.filled = rate.origin
        self.level = rate.limit * rate.period
        self.credit = 0

    def take_if_free(self, rate: Rate, now: int, permits: int) -> bool:
        if self.spare or now < self.paused_until:
            return super().take_if_free(rate, now, permits)
        self._refill(rate, now)
        if is_free := (needed := permits * rate.period) <= self.level:
            self.level -= needed
        return is_free

    def refund(self, rate: Rate, now: int, at: int, permits: int) -> None:
        if self.spare or now < self.paused_until or now < at:
            super().refund(rate, now, at, permits)
        else:  # No later reservation can depend on one that was due.
            self._refill(rate, now)
            self._undo(rate, at, permits)
        if at <= now:
            self.credit += permits

    def charge(self, rate: Rate, now: int, permits: int) -> None:
        super().charge(rate, now, permits)
        self.credit -= permits

    def mark(self, rate: Rate, now: int, at: int, permits: int) -> int:
        return self.credit

    def _advance(self, rate: Rate, now: int, at: int, permits: int, mark: int) -> tuple[int, bool]:
        gain = max(self.credit - mark, 0) * rate.period // rate.limit
        return max(at - gain - now, 0), gain > 0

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


class SlidingLog(RateAlgorithm):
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

    def slot_bounds(self, rate: Rate, at: int) -> tuple[int, int]:
        """Return the first and last of the times that share an entry with `at`."""
        return at, at

    def _entry_by(self, time: int) -> int:
        """Return the index of the last entry up to `time`, or one below `head` if there is none."""
        return self.head + 2 * bisect_right(self._times(), time, key=self.log.__getitem__) - 2

    def _total_before(self, index: int) -> int:
        return self.log[index - 1] if index else self.gone

    def _leaves_at(self, rate: Rate, total: int) -> int:
        """Return when the permits up to the running total `total` have left the window."""
        totals = range(self.head + 1, len(self.log), 2)
        index = totals[bisect_left(totals, total, key=self.log.__getitem__)]
        return self.log[index - 1] + rate.period

    def _wait_for(self, rate: Rate, now: int, permits: int) -> int:
        if not self.log:
            return 0
        last, total = self.log[-2:]
        at = max(now, last)
        if (must_leave := min(total + permits - rate.limit, total)) > self.gone:
            at = max(at, self._leaves_at(rate, must_leave))
            # `_advance` relies on the time of a future entry, so such an entry is never moved.
            if now < last < at:
                at = max(at, self.slot_bounds(rate, last)[1] + 1)
        return at - now

    def _advance(self, rate: Rate, now: int, at: int, permits: int, mark: int) -> tuple[int, bool]:
        """Move the reservation to now, if it fits beside all the permits that come before it."""
        log, index = self.log, self._entry_by(at)
        if index < self.head or log[index] != at or at <= self.slot_bounds(rate, now)[1]:
            return at - now, False
        before = self._total_before(index)
        if log[index + 1] - before < permits or permits > rate.limit:
            return at - now, False
        if (must_leave := before + permits - rate.limit) > self.gone:
            return min(self._leaves_at(rate, must_leave), at) - now, False
        self._undo(rate, at, permits)
        self._take(rate, now, permits)
        return 0, True

    def _take(self, rate: Rate, at: int, permits: int) -> None:
        log = self.log
        first, last = self.slot_bounds(rate, at)
        if not log or log[-2] < first:
            log += (at, self._total() + permits)
            return
        index = self._entry_by(last)
        if index >= self.head and log[index] >= first:
            log[index] = max(log[index], at)
        else:
            index += 2
            log[index:index] = (at, self._total_before(index))
        for total in range(index + 1, len(log), 2):
            log[total] += permits

    def _undo(self, rate: Rate, at: int, permits: int) -> None:
        log, index = self.log, self._entry_by(self.slot_bounds(rate, at)[1])
        if index < self.head:
            return
        held = log[index + 1] - self._total_before(index)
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
