"""The rate limiter: so many calls in each period."""

from collections.abc import Hashable
from typing import Any, Unpack

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe
from seawall.core.errors import RequestNotPermitted
from seawall.core.events.policies import RateLimiterFailedAcquire, RateLimiterSuccessfulAcquire
from seawall.core.gate import UNTRACKED
from seawall.core.waiting import Steps
from seawall.policies.limiter.desk import Desk
from seawall.policies.limiter.errors import InvalidRequest
from seawall.policies.limiter.ledger import WHOLE, Booking, Ledger, LocalLedger
from seawall.policies.limiter.quota import Quota, Terms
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

    __slots__ = ("_desk", "_hears_outcomes", "_ledger", "_now")

    kind = "rate_limiter"
    settings_type = RateLimiterSettings
    _terms = Terms()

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
        self._use(LocalLedger(self._settings, self.clock))
        self._refresh()

    @property
    def _limiter(self) -> "RateLimiter":  # type: ignore[override]
        return self

    def _use(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._desk = Desk(ledger, self.clock)

    def _enter(self) -> Any:
        if self._hears_outcomes:
            return None
        expires, tokens = self._ledger.batch
        now = self._now
        if not (now() < expires and next(tokens, False)) and (
            WHOLE in self._desk.lines or not self._ledger.take_now()
        ):
            return None
        if self._observed:
            self._emit(RateLimiterSuccessfulAcquire, 1)
        return UNTRACKED

    def _acquire_for(self, key: Hashable, permits: int, patience: int) -> Steps[Booking]:
        return self._conclude((yield from self._request(key, permits, patience)))

    def _request(self, key: Hashable, permits: int, patience: int) -> Steps[Booking]:
        """Wait for permits, without announcing the answer or raising on a refusal."""
        self._check_request(permits)
        if self._settings.algorithm is Algorithm.SEMAPHORE:
            return self._desk.in_line(key, permits, patience, self._settings)
        return self._desk.by_reservation(key, permits, patience)

    def _check_request(self, permits: int) -> None:
        settings = self._settings
        if permits > settings.limit_for_period and settings.algorithm in _CANNOT_BORROW:
            self._emit(RateLimiterFailedAcquire, permits)
            raise InvalidRequest(
                f"{self._title}: permits is {permits}, but must be from 1 to "
                f"{settings.limit_for_period}, the limit, with the {settings.algorithm} algorithm",
                policy=self.name,
            )

    def _conclude(self, booking: Booking) -> Booking:
        if booking.granted:
            self._emit(RateLimiterSuccessfulAcquire, booking.permits)
            return booking
        raise self._refusal(booking)

    def _refusal(self, booking: Booking) -> RequestNotPermitted:
        self._emit(RateLimiterFailedAcquire, booking.permits)
        return RequestNotPermitted(
            f"{self._title} has no permit for another {describe(booking.wait)}",
            policy=self.name,
            retry_after=booking.wait / SECOND,
        )

    def _settings_changed(self, before: RateLimiterSettings) -> None:
        self._ledger.retune(self._settings)

    def _refresh(self) -> None:
        self._hears_outcomes = self._settings.drain_permissions_on_result is not None

    def _after_fork(self) -> None:
        super()._after_fork()
        self._ledger.after_fork()
        self._use(self._ledger)
