"""The base classes of the rate limiter: `BaseLimiter`, `PermitSpec` and `PermitGate`.

`RateLimiter` extends both `BaseLimiter` and `PermitGate`. A *view* of a limiter, such as
`limiter.for_key("acme")`, is only a `PermitGate`, and takes its permits from the limiter. Views
(`quota.py`) and groups of limiters (`group.py`) import this file and not `policy.py`, which avoids
an import cycle.

See `core/rate_algorithms.py` for *reservation*, `permit_store.py` for *permit store*, and
`core/gate_hooks.py` for *gate*.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from seawall.core.deadline import within_deadline
from seawall.core.durations import SECOND, describe, nanos
from seawall.core.errors import ConfigError, RequestNotPermitted
from seawall.core.gate import Gate
from seawall.core.policy import Policy
from seawall.core.settings import Integer
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps
from seawall.policies.limiter.acquirer import PermitAcquirer
from seawall.policies.limiter.errors import InvalidRequest
from seawall.policies.limiter.events import RateLimiterFailedAcquire, RateLimiterSuccessfulAcquire
from seawall.policies.limiter.permit_store import NO_KEY, LocalPermitStore, PermitStore, Reservation
from seawall.policies.limiter.settings import Algorithm, RateLimiterSettings

PERMITS = Integer(1)
_SEMAPHORE = Algorithm.SEMAPHORE  # Reading an enum's member is slow.
# These algorithms never have more permits free than the limit, and allow no debt.
_CANNOT_BORROW = (Algorithm.SEMAPHORE, Algorithm.SLIDING_WINDOW)


class BaseLimiter(Policy[RateLimiterSettings]):
    """The part of `RateLimiter` that owns the permits of all keys, and emits the events."""

    __slots__ = ("_needs_outcomes", "acquirer", "permit_store")

    acquirer: PermitAcquirer
    permit_store: PermitStore

    @property
    def store(self) -> Any:
        """The store through which processes share this limiter, or `None`."""
        return self.permit_store.store

    def refresh_fast_path(self) -> None:
        self._needs_outcomes = self.settings.drain_permissions_on_result is not None

    def confirm(self, reservation: Reservation) -> Reservation:
        """Emit the event for `reservation`. Returns it if it was granted, and raises if not."""
        if reservation.granted:
            if self.has_routine_listeners:
                self.emit(RateLimiterSuccessfulAcquire, reservation.permits)
            return reservation
        try:
            raise self._reject(reservation)
        finally:
            del reservation  # The traceback holds this frame, which must not hold the error.

    def _take_at_once(self, key: Hashable, permits: int) -> Reservation | None:
        """Take permits that are free now, if that is quick and passes nobody who waits."""
        store = self.permit_store
        if key is not NO_KEY or type(store) is not LocalPermitStore or self.acquirer.turns:
            return None
        return store.reserve_unkeyed(permits)

    def _refuse_at_once(self, key: Hashable, permits: int, max_wait: int) -> Reservation | None:
        """Return a refusal if that is quick to decide. Under overload, most requests get one."""
        store, settings = self.permit_store, self.current_settings
        if key is not NO_KEY or type(store) is not LocalPermitStore:
            return None
        if settings.algorithm is _SEMAPHORE or permits > settings.limit_for_period:
            return None
        return store.refuse_unkeyed(permits, max_wait)

    def try_reserve(self, permits: int) -> Reservation | None:
        """Take unkeyed permits if that needs no wait, no store and no event."""
        store = self.permit_store
        if type(store) is not LocalPermitStore or self.has_routine_listeners or self.acquirer.turns:
            return None
        return store.reserve_unkeyed(permits)

    def _acquire_for(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        """Wait up to `max_wait` nanoseconds for permits, or raise `RequestNotPermitted`."""
        return self.confirm((yield from self._request(key, permits, max_wait)))

    def _request(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        """Wait for permits. This emits no event for the answer, and a rejection does not raise."""
        self._check_request(permits)
        settings = self.settings
        if settings.algorithm is _SEMAPHORE:
            return self.acquirer.in_turn(key, permits, max_wait, settings)
        return self.acquirer.by_reservation(key, permits, max_wait)

    def _check_request(self, permits: int) -> None:
        """Raise `InvalidRequest` if the algorithm could never grant this many permits at once."""
        settings = self.settings
        if permits > settings.limit_for_period and settings.algorithm in _CANNOT_BORROW:
            self.emit(RateLimiterFailedAcquire, permits)
            raise InvalidRequest(
                f"{self.title}: permits is {permits}, but must be from 1 to "
                f"{settings.limit_for_period}, the limit, with the {settings.algorithm} algorithm",
                policy=self.name,
            )

    def _reject(self, reservation: Reservation) -> RequestNotPermitted:
        """Emit the event for a rejected request, and return the error to raise."""
        self.emit(RateLimiterFailedAcquire, reservation.permits)
        return reservation.outage_error or RequestNotPermitted(
            f"{self.title} has no permit for another {describe(reservation.wait)}",
            policy=self.name,
            retry_after=reservation.wait / SECOND,
        )


@dataclass(frozen=True, slots=True)
class PermitSpec:
    """Which key's permits a call takes, and how many. The functions get the call's arguments."""

    key: Hashable = NO_KEY
    key_of: Callable[..., Hashable] | None = None
    permits: int | Callable[..., int] = 1
    #: Returns the permits that a call really used, given its result.
    actual: Callable[[Any], int] | None = None
    #: Whether a call waits for permits even if `timeout_duration` was not set.
    waits_by_default: bool = True

    def demand(self, args: Args, kwargs: Kwargs, limiter: str = "") -> tuple[Hashable, int]:
        """Return the key and the number of permits for a call with these arguments."""
        key = self.key if self.key_of is None else self.key_of(*args, **kwargs)
        if isinstance(self.permits, int):
            return key, self.permits
        permits = self.permits(*args, **kwargs)
        if type(permits) is int and 1 <= permits <= PERMITS.maximum:
            return key, permits
        try:
            return key, PERMITS.check("permits", permits)
        except ConfigError as error:
            raise InvalidRequest(str(error), policy=limiter) from None


class PermitGate(Gate):
    """A gate whose calls take permits from `limiter`, as `permit_spec` describes."""

    __slots__ = ()

    limiter: BaseLimiter
    permit_spec: PermitSpec

    def try_admit_call(self, args: Args) -> Any:
        """Like `try_admit`, for a gate that reads a call's arguments without a user's function."""
        return None

    def ticket_for(self, reservation: Reservation, args: Args) -> Any:
        """Return the ticket of a call whose permits a group of limiters has taken."""
        return reservation

    def note_rejection(self, error: RequestNotPermitted, args: Args) -> None:
        """Learn that this limiter, or another of its group, has no permits for a call."""

    def refund_ticket(self, ticket: Any) -> Steps[None]:
        """Give back the permits of a call that never ran."""
        return self.limiter.acquirer.refund(ticket)

    def _max_wait(self) -> int:
        """Return the nanoseconds that a call may wait for permits, within any time limit."""
        settings = self.limiter.current_settings
        if not self.permit_spec.waits_by_default and settings.has_default_timeout:
            return 0
        return within_deadline(nanos(settings.timeout_duration))
