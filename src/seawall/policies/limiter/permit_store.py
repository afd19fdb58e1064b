"""Where a limiter's permits are counted."""

from collections.abc import Callable, Hashable
from threading import RLock
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.rate_algorithms import FixedWindow, Rate, RateAlgorithm, SlidingLog, TokenBucket
from seawall.core.waits import Steps, ready
from seawall.policies.limiter.keys import KeyTable
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings

T = TypeVar("T")

METERS: dict[Algorithm, type[RateAlgorithm]] = {
    Algorithm.ATOMIC: FixedWindow,
    Algorithm.SEMAPHORE: FixedWindow,
    Algorithm.TOKEN_BUCKET: TokenBucket,
    Algorithm.SLIDING_WINDOW: SlidingLog,
}

# The key of the limiter's own permits. It differs from every key that a user can pass.
NO_KEY = object()
# As a `max_wait`, asks for the wait without booking anything.
QUOTE = -1

# Permits of the current cycle that callers take without the lock, and when they expire.
Batch: TypeAlias = tuple[int, atomics.Tokens]
NO_BATCH: Batch = (-(2**62), iter(()))
# Taking a batch back costs time for each permit left in it.
_BATCH_SIZE = 512


class Reservation(NamedTuple):
    """The answer to a request: `permits` are, or would be, usable after `wait`, at time `at`.

    `mark` is from `RateAlgorithm.mark`.
    """

    key: Hashable
    permits: int
    granted: bool
    wait: int
    at: int
    mark: int = 0

    @property
    def made_at(self) -> int:
        return self.at - self.wait


class PermitStatus(NamedTuple):
    available: int
    wait: int
    keys: int


class PermitStore(Protocol):
    """Counts permits, in this process or in a store. No operation waits for permits."""

    batch: Batch
    #: How often a waiter looks for the refunds of other processes. 0 if there can be none.
    poll_interval: int

    def take_now(self) -> bool:
        """Take one of the limiter's own permits, if that needs no waiting of any kind."""

    def reserve(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]: ...
    def take(self, key: Hashable, most: int) -> Steps[tuple[Reservation, int]]:
        """Book as many permits as are free now, up to `most`. Also returns how long they are valid.

        If none is free, the booking is not granted, and its `wait` is that for one permit.
        """

    def advance(self, booking: Reservation) -> Steps[Reservation | None]:
        """Move a booking to an earlier time, if refunds have made room for it.

        If the answer is not granted, the booking stands, and it is worth trying again after `wait`.
        `None` means that the ledger cannot tell.
        """

    def refund(self, booking: Reservation) -> Steps[None]: ...
    def charge(self, key: Hashable, permits: int) -> Steps[None]: ...
    def drain(self, key: Hashable) -> Steps[int]: ...
    def pause(self, key: Hashable, duration: int) -> Steps[None]: ...
    def read(self, key: Hashable) -> Steps[PermitStatus]: ...
    def apply_settings(self, settings: RateLimiterSettings) -> None: ...
    def after_fork(self) -> None: ...


class LocalPermitStore:
    """Counts permits in this process."""

    __slots__ = ("_keys", "_kind", "_lock", "_max_keys", "_now", "_rate", "_whole", "batch")

    poll_interval = 0

    _whole: RateAlgorithm
    _keys: KeyTable | None

    def __init__(self, settings: RateLimiterSettings, clock: Clock) -> None:
        self._now = clock.now
        self._adopt(settings, origin=self._now())
        self.after_fork()

    def take_now(self) -> bool:
        with self._lock:
            self._recall()
            meter, rate, now = self._whole, self._rate, self._now()
            if not meter.reserve(rate, now, 1, 0)[1]:
                return False
            # Only in a cycle does it not matter when, exactly, a permit is used.
            if isinstance(meter, FixedWindow) and meter.permits > 0:
                size = min(meter.permits, _BATCH_SIZE)
                meter.permits -= size
                self.batch = (meter.ends, atomics.tokens(size))
            return True

    def reserve(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        def book(meter: RateAlgorithm, rate: Rate, now: int) -> Reservation:
            if self._is_crowded_out(key):
                return Reservation(key, permits, False, max(rate.period, max_wait + 1), now)
            wait, granted = meter.reserve(rate, now, permits, max_wait)
            mark = meter.mark(rate, now, now + wait, permits) if granted and wait else 0
            return Reservation(key, permits, granted, wait, now + wait, mark)

        return self._with_meter(key, book)

    def take(self, key: Hashable, most: int) -> Steps[tuple[Reservation, int]]:
        def take(meter: RateAlgorithm, rate: Rate, now: int) -> tuple[Reservation, int]:
            crowded = self._is_crowded_out(key)
            taken, time = (0, rate.period) if crowded else meter.take(rate, now, most)
            if taken:
                return Reservation(key, taken, True, 0, now), time
            return Reservation(key, 0, False, time, now + time), 0

        return self._with_meter(key, take)

    def advance(self, booking: Reservation) -> Steps[Reservation | None]:
        key, permits = booking.key, booking.permits

        def advance(meter: RateAlgorithm, rate: Rate, now: int) -> Reservation | None:
            wait, moved = meter.advance(rate, now, booking.at, permits, booking.mark)
            mark = meter.mark(rate, now, now + wait, permits) if moved and wait else 0
            return Reservation(key, permits, moved, wait, now + wait, mark)

        return self._with_meter(key, advance)

    def refund(self, booking: Reservation) -> Steps[None]:
        key, permits, at = booking.key, booking.permits, booking.at
        return self._with_meter(key, lambda meter, rate, now: meter.refund(rate, now, at, permits))

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        return self._with_meter(key, lambda meter, rate, now: meter.charge(rate, now, permits))

    def drain(self, key: Hashable) -> Steps[int]:
        return self._with_meter(key, RateAlgorithm.drain)

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        return self._with_meter(key, lambda meter, rate, now: meter.pause(now + duration))

    def read(self, key: Hashable) -> Steps[PermitStatus]:
        def read(meter: RateAlgorithm, rate: Rate, now: int) -> PermitStatus:
            wait, _ = meter.reserve(rate, now, 1, QUOTE)
            return PermitStatus(meter.available(rate, now), wait, len(self._keys or ()))

        return self._with_meter(key, read)

    def apply_settings(self, settings: RateLimiterSettings) -> None:
        with self._lock:
            self._recall()
            old, now = self._rate, self._now()
            self._adopt(settings, old.origin)
            if self._rate == old and type(self._whole) is self._kind:
                return

            def convert(meter: RateAlgorithm) -> RateAlgorithm:
                return meter.converted(self._kind, old, self._rate, now)

            self._whole = convert(self._whole)
            if self._keys is not None:
                self._keys.convert(convert, self._rate, now)

    def after_fork(self) -> None:
        self._lock = RLock()
        self._whole = self._kind(self._rate)
        self._keys = None
        self.batch = NO_BATCH

    def _adopt(self, settings: RateLimiterSettings, origin: int) -> None:
        self._rate = Rate(settings.limit_for_period, nanos(settings.limit_refresh_period), origin)
        self._kind = METERS[settings.algorithm]
        self._max_keys = settings.max_keys

    def _recall(self) -> None:
        """Put what is left of the batch back, before the meter moves on to another cycle."""
        if self.batch is not NO_BATCH and isinstance(self._whole, FixedWindow):
            (_, tokens), self.batch = self.batch, NO_BATCH
            self._whole.permits += sum(tokens)

    def _is_crowded_out(self, key: Hashable) -> bool:
        keys = self._keys
        if key is NO_KEY or keys is None or len(keys) < self._max_keys:
            return False
        return keys.get(key) is None

    def _with_meter(self, key: Hashable, use: Callable[[RateAlgorithm, Rate, int], T]) -> Steps[T]:
        with self._lock:
            rate, now = self._rate, self._now()
            if self._keys is not None:
                self._keys.drop_idle(rate, now)
            if key is NO_KEY:
                self._recall()
                return ready(use(self._whole, rate, now))
            if self._keys is None:
                self._keys = KeyTable(now)
            meter = self._keys.get(key) or self._kind(rate)
            result = use(meter, rate, now)
            self._keys.keep(key, meter, rate, now)
            return ready(result)
