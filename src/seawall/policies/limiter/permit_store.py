"""The *permit store* of a rate limiter: the object that counts its permits.

`PermitStore` is the interface that `RateLimiter` uses. `LocalPermitStore` counts in this process,
with the algorithms of `core/rate_algorithms.py`. `shared/limiter.py` counts in a *store*: a
database that processes share. Times are in nanoseconds.

- To *reserve* is to take permits for now or for a later time. The caller then waits until that
  time.
- A *batch* is some permits of the current period that are set aside, so that calls can take them
  without the lock.

See `core/waits.py` for `Steps`.
"""

from collections.abc import Callable, Hashable
from threading import RLock
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import nanos
from seawall.core.errors import RequestNotPermitted
from seawall.core.rate_algorithms import FixedWindow, Rate, RateAlgorithm, SlidingLog, TokenBucket
from seawall.core.waits import Steps, ready
from seawall.policies.limiter.keys import KeyTable
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings

T = TypeVar("T")

_ALGORITHMS: dict[Algorithm, type[RateAlgorithm]] = {
    Algorithm.ATOMIC: FixedWindow,
    Algorithm.SEMAPHORE: FixedWindow,
    Algorithm.TOKEN_BUCKET: TokenBucket,
    Algorithm.SLIDING_WINDOW: SlidingLog,
}

# The key of a limiter that is used without one. It differs from every key that a user can pass.
NO_KEY = object()
# As a `max_wait`, this asks for the wait and reserves nothing.
QUOTE = -1

# Permits of the current window that callers take without the lock, and when they expire.
Batch: TypeAlias = tuple[int, atomics.Tokens]
NO_BATCH: Batch = (-(2**62), iter(()))
# Taking a batch back costs time for each permit left in it.
_BATCH_SIZE = 512


class Reservation(NamedTuple):
    """The answer to a request for permits.

    The `permits` are usable after `wait`, at the time `at`. If they were not `granted`, these say
    when they would have been. `mark` is from `RateAlgorithm.mark`. `outage_error` is the error to
    raise if the request was rejected because a store did not answer.
    """

    key: Hashable
    permits: int
    granted: bool
    wait: int
    at: int
    mark: int = 0
    outage_error: RequestNotPermitted | None = None
    #: The permits that were left afterwards, if a store has reported that.
    available: int | None = None

    @property
    def made_at(self) -> int:
        return self.at - self.wait


class PermitStatus(NamedTuple):
    """A key's free permits, its wait for one permit, and the limiter's number of keys."""

    available: int
    wait: int
    keys: int


class PermitStore(Protocol):
    """Counts permits for each key. An operation may wait for a store, but never for permits."""

    batch: Batch
    #: How often a waiter looks for the refunds of other processes. 0 if there can be none.
    poll_interval: int
    #: The store that holds the permits, or `None`.
    store: Any

    def take_now(self) -> bool:
        """Take one permit of `NO_KEY`, if that needs no waiting of any kind."""

    def reserve(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        """Reserve `permits`, if they are due within `max_wait`."""

    def take(self, key: Hashable, max_permits: int) -> Steps[tuple[Reservation, int]]:
        """Take the permits that are free now, up to `max_permits`, and say how long they are valid.

        If none is free, the reservation is not granted, and its `wait` is that for one permit.
        """

    def advance(self, reservation: Reservation) -> Steps[Reservation | None]:
        """Move a reservation to an earlier time, if refunds allow that.

        If the answer is not granted, the reservation is unchanged, and the caller can try again
        after `wait`. `None` means that the permit store cannot tell.
        """

    def refund(self, reservation: Reservation) -> Steps[None]:
        """Give back permits that were not used."""

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        """Count permits that were used without a reservation."""

    def drain(self, key: Hashable, keep: int = 0) -> Steps[int]:
        """Discard the free permits beyond `keep`, and return their number."""

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        """Grant no permits for `duration`."""

    def read(self, key: Hashable) -> Steps[PermitStatus]:
        """Return the status of `key`."""

    def apply_settings(self, settings: RateLimiterSettings) -> None:
        """Use new settings, and keep the counts."""

    def after_fork(self) -> None:
        """Reset this process's state in a forked child."""


class LocalPermitStore:
    """Counts permits in this process, under one lock. `PermitStore` describes the methods."""

    __slots__ = ("_algorithm", "_keys", "_lock", "_max_keys", "_now", "_rate", "_unkeyed", "batch")

    poll_interval = 0
    store: Any = None

    def __init__(self, settings: RateLimiterSettings, clock: Clock) -> None:
        self._now = clock.now
        self._set_rate(settings, origin=self._now())
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = RLock()
        self._unkeyed = self._algorithm(self._rate)
        self._keys: KeyTable | None = None
        self.batch = NO_BATCH

    def _set_rate(self, settings: RateLimiterSettings, origin: int) -> None:
        self._rate = Rate(settings.limit_for_period, nanos(settings.limit_refresh_period), origin)
        self._algorithm = _ALGORITHMS[settings.algorithm]
        self._max_keys = settings.max_keys

    def take_now(self) -> bool:
        with self._lock:
            if self.batch is not NO_BATCH:
                self._return_batch()
            state, rate, now = self._unkeyed, self._rate, self._now()
            if not state.take_if_free(rate, now, 1):
                return False
            # Only a fixed window can batch, because only there the exact time does not matter.
            if isinstance(state, FixedWindow) and state.permits > 0:
                size = min(state.permits, _BATCH_SIZE)
                state.permits -= size
                self.batch = (state.ends, atomics.tokens(size))
            return True

    def reserve(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        def reserve(state: RateAlgorithm, rate: Rate, now: int) -> Reservation:
            if self._exceeds_max_keys(key):
                return Reservation(key, permits, False, max(rate.period, max_wait + 1), now)
            wait, granted = state.reserve(rate, now, permits, max_wait)
            mark = state.mark(rate, now, now + wait, permits) if granted and wait else 0
            return Reservation(key, permits, granted, wait, now + wait, mark)

        return self._with_state(key, reserve)

    def reserve_unkeyed(self, permits: int) -> Reservation | None:
        """Reserve permits of `NO_KEY` if they are free now. It is faster than `reserve`."""
        with self._lock:
            if self.batch is not NO_BATCH:
                self._return_batch()
            now = self._now()
            if self._unkeyed.take_if_free(self._rate, now, permits):
                # A named tuple's own constructor would take as long as the rest.
                return tuple.__new__(Reservation, (NO_KEY, permits, True, 0, now, 0, None, None))
            return None

    def refuse_unkeyed(self, permits: int, max_wait: int) -> Reservation | None:
        """Return the answer of `reserve` for `NO_KEY`, if that is a refusal. It is faster."""
        with self._lock:
            if self.batch is not NO_BATCH:
                self._return_batch()
            now = self._now()
            wait, _ = self._unkeyed.reserve(self._rate, now, permits, QUOTE)
        return Reservation(NO_KEY, permits, False, wait, now + wait) if wait > max_wait else None

    def refund_unkeyed(self, at: int, permits: int) -> None:
        """Give back permits of `NO_KEY` that were reserved for `at`. It is faster than `refund`."""
        with self._lock:
            if self.batch is not NO_BATCH:
                self._return_batch()
            self._unkeyed.refund(self._rate, self._now(), at, permits)

    def take(self, key: Hashable, max_permits: int) -> Steps[tuple[Reservation, int]]:
        def take(state: RateAlgorithm, rate: Rate, now: int) -> tuple[Reservation, int]:
            is_full = self._exceeds_max_keys(key)
            taken, time = (0, rate.period) if is_full else state.take(rate, now, max_permits)
            if taken:
                return Reservation(key, taken, True, 0, now), time
            return Reservation(key, 0, False, time, now + time), 0

        return self._with_state(key, take)

    def advance(self, reservation: Reservation) -> Steps[Reservation | None]:
        key, permits = reservation.key, reservation.permits

        def advance(state: RateAlgorithm, rate: Rate, now: int) -> Reservation | None:
            wait, moved = state.advance(rate, now, reservation.at, permits, reservation.mark)
            mark = state.mark(rate, now, now + wait, permits) if moved and wait else 0
            return Reservation(key, permits, moved, wait, now + wait, mark)

        return self._with_state(key, advance)

    def refund(self, reservation: Reservation) -> Steps[None]:
        key, permits, at = reservation.key, reservation.permits, reservation.at
        return self._with_state(key, lambda state, rate, now: state.refund(rate, now, at, permits))

    def charge(self, key: Hashable, permits: int) -> Steps[None]:
        return self._with_state(key, lambda state, rate, now: state.charge(rate, now, permits))

    def drain(self, key: Hashable, keep: int = 0) -> Steps[int]:
        return self._with_state(key, lambda state, rate, now: state.drain(rate, now, keep))

    def pause(self, key: Hashable, duration: int) -> Steps[None]:
        return self._with_state(key, lambda state, rate, now: state.pause(now + duration))

    def read(self, key: Hashable) -> Steps[PermitStatus]:
        def read(state: RateAlgorithm, rate: Rate, now: int) -> PermitStatus:
            wait, _ = state.reserve(rate, now, 1, QUOTE)
            return PermitStatus(state.available(rate, now), wait, len(self._keys or ()))

        return self._with_state(key, read)

    def apply_settings(self, settings: RateLimiterSettings) -> None:
        with self._lock:
            self._return_batch()
            old, now = self._rate, self._now()
            self._set_rate(settings, old.origin)
            if self._rate == old and type(self._unkeyed) is self._algorithm:
                return

            def convert(state: RateAlgorithm) -> RateAlgorithm:
                return state.converted(self._algorithm, old, self._rate, now)

            self._unkeyed = convert(self._unkeyed)
            if self._keys is not None:
                self._keys.convert(convert, self._rate, now)

    def _return_batch(self) -> None:
        """Put the unused permits of the batch back, before the next window can start."""
        if self.batch is not NO_BATCH and isinstance(self._unkeyed, FixedWindow):
            (_, tokens), self.batch = self.batch, NO_BATCH
            self._unkeyed.permits += sum(tokens)

    def _exceeds_max_keys(self, key: Hashable) -> bool:
        """Whether `key` is new, and the table of keys is full."""
        keys = self._keys
        if key is NO_KEY or keys is None or len(keys) < self._max_keys:
            return False
        return keys.get(key) is None

    def _with_state(self, key: Hashable, use: Callable[[RateAlgorithm, Rate, int], T]) -> Steps[T]:
        """Call `use(state, rate, now)` with the key's algorithm state, under the lock."""
        with self._lock:
            rate, now = self._rate, self._now()
            if self._keys is not None:
                self._keys.drop_idle(rate, now)
            if key is NO_KEY:
                self._return_batch()
                return ready(use(self._unkeyed, rate, now))
            if self._keys is None:
                self._keys = KeyTable(now)
            state = self._keys.get(key) or self._algorithm(rate)
            result = use(state, rate, now)
            self._keys.keep(key, state, rate, now)
            return ready(result)
