"""The rate limiter: so many calls in each period."""

from collections.abc import Hashable
from typing import Any, Unpack

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe
from seawall.core.errors import RequestNotPermitted
from seawall.core.gate import UNTRACKED
from seawall.core.waits import Steps
from seawall.policies.limiter.acquirer import PermitAcquirer
from seawall.policies.limiter.errors import InvalidRequest
from seawall.policies.limiter.events import RateLimiterFailedAcquire, RateLimiterSuccessfulAcquire
from seawall.policies.limiter.permit_store import NO_KEY, LocalPermitStore, PermitStore, Reservation
from seawall.policies.limiter.quota import PermitSpec, Quota
from seawall.policies.limiter.settings import Algorithm, RateLimiterKeywords, RateLimiterSettings
from seawall.policies.shared.shareable import Shareable

# Under these, no moment ever has more permits free than the limit.
_CANNOT_BORROW = (Algorithm.SEMAPHORE, Algorithm.SLIDING_WINDOW)


class RateLimiter(Quota, Shareable[RateLimiterSettings]):
    """Admits `limit_for_period` calls in each `limit_refresh_period`.

    A caller waits for its permit, in order of arrival. If that would take longer than
    `timeout_duration`, it gets `RequestNotPermitted` at once. With a `store`, the limit is one for
    all the limiters of this name, in every process.
    """

    __slots__ = ("_desk", "_hears_outcomes", "_now", "permit_store")

    kind = "rate_limiter"
    settings_type = RateLimiterSettings
    permit_spec = PermitSpec()

    @staticmethod
    def _shared_type() -> type[Any]:
        from seawall.policies.shared.limiter import SharedRateLimiter

        return SharedRateLimiter

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[RateLimiterKeywords],
    ) -> None:
        super().__init__(name, store, clock, settings)
        self._now = self.clock.now
        self._use(LocalPermitStore(self._settings, self.clock))
        self.refresh_fast_path()

    @property
    def limiter(self) -> "RateLimiter":  # type: ignore[override]
        """The limiter that holds the permits: this one, as opposed to a view of it."""
        return self

    def _use(self, ledger: PermitStore) -> None:
        self.permit_store = ledger
        self._desk = PermitAcquirer(ledger, self.clock)

    def try_admit(self) -> Any:
        if self._hears_outcomes:
            return None
        expires, tokens = self.permit_store.batch
        now = self._now
        if not (now() < expires and next(tokens, False)) and (
            NO_KEY in self._desk.lines or not self.permit_store.take_now()
        ):
            return None
        if self.has_routine_listeners:
            self.emit(RateLimiterSuccessfulAcquire, 1)
        return UNTRACKED

    def _acquire_for(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        return self._conclude((yield from self._request(key, permits, max_wait)))

    def _request(self, key: Hashable, permits: int, max_wait: int) -> Steps[Reservation]:
        """Wait for permits, without announcing the answer or raising on a refusal."""
        self._check_request(permits)
        if self._settings.algorithm is Algorithm.SEMAPHORE:
            return self._desk.in_line(key, permits, max_wait, self._settings)
        return self._desk.by_reservation(key, permits, max_wait)

    def _check_request(self, permits: int) -> None:
        settings = self._settings
        if permits > settings.limit_for_period and settings.algorithm in _CANNOT_BORROW:
            self.emit(RateLimiterFailedAcquire, permits)
            raise InvalidRequest(
                f"{self.title}: permits is {permits}, but must be from 1 to "
                f"{settings.limit_for_period}, the limit, with the {settings.algorithm} algorithm",
                policy=self.name,
            )

    def _conclude(self, booking: Reservation) -> Reservation:
        if booking.granted:
            self.emit(RateLimiterSuccessfulAcquire, booking.permits)
            return booking
        raise self._refusal(booking)

    def _refusal(self, booking: Reservation) -> RequestNotPermitted:
        self.emit(RateLimiterFailedAcquire, booking.permits)
        return RequestNotPermitted(
            f"{self.title} has no permit for another {describe(booking.wait)}",
            policy=self.name,
            retry_after=booking.wait / SECOND,
        )

    def on_settings_changed(self, before: RateLimiterSettings) -> None:
        self.permit_store.apply_settings(self._settings)

    def refresh_fast_path(self) -> None:
        self._hears_outcomes = self._settings.drain_permissions_on_result is not None

    def after_fork(self) -> None:
        super().after_fork()
        self.permit_store.after_fork()
        self._use(self.permit_store)
