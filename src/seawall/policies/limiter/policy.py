"""The rate limiter, which limits how many calls start in each period.

This is the class that users create. It inherits its public methods from `quota.py`. The *permit
store* counts the permits, in this process or in a database, and the *acquirer* makes callers wait
for them.

`try_admit` runs for almost every call. It takes one permit from a *batch* that the permit store has
set aside for the current period, which needs no lock. It returns `UNTRACKED`, because the limiter
need not hear how the call ends, or `None` to have the slower `admit` decide.

A *view* is a rate limiter for one key, or with a number of permits for each call. It has no permits
of its own.
"""

from typing import Any, Unpack

from seawall.core.clock import Clock
from seawall.core.gate import UNTRACKED
from seawall.core.waits import Steps
from seawall.policies.limiter.acquirer import PermitAcquirer
from seawall.policies.limiter.base import BaseLimiter, PermitSpec
from seawall.policies.limiter.events import RateLimiterSuccessfulAcquire
from seawall.policies.limiter.permit_store import NO_KEY, LocalPermitStore, Reservation
from seawall.policies.limiter.quota import Quota
from seawall.policies.limiter.settings import RateLimiterKeywords, RateLimiterSettings


class RateLimiter(Quota, BaseLimiter):
    """Admits `limit_for_period` calls in each `limit_refresh_period`.

    A caller waits for its permit, in order of arrival. If that would take longer than
    `timeout_duration`, it gets `RequestNotPermitted` at once. With a `store`, all the limiters of
    this name, in every process, share one limit.
    """

    __slots__ = ("_now",)

    kind = "rate_limiter"
    settings_type = RateLimiterSettings
    permit_spec = PermitSpec()

    def __init__(
        self,
        name: str,
        *,
        store: object = None,
        clock: Clock | None = None,
        **settings: Unpack[RateLimiterKeywords],
    ) -> None:
        super().__init__(name, clock, settings)
        self._now = self.clock.now
        if store is None:
            self.permit_store = LocalPermitStore(self.settings, self.clock)
        else:
            # Imported here, so that a local limiter loads no store code.
            from seawall.policies.shared.limiter import SharedPermitStore

            self.permit_store = SharedPermitStore(self, store)
        self.acquirer = PermitAcquirer(self.permit_store, self.clock)
        self.refresh_fast_path()

    @property
    def limiter(self) -> "RateLimiter":  # type: ignore[override]
        """The limiter that holds the permits. For a limiter, unlike for a view, that is itself."""
        return self

    def try_admit(self) -> Any:
        if self._needs_outcomes:
            return None
        expires, tokens = self.permit_store.batch
        now = self._now
        if not (now() < expires and next(tokens, False)) and (
            NO_KEY in self.acquirer.turns or not self.permit_store.take_now()
        ):
            return None
        if self.has_routine_listeners:
            self.emit(RateLimiterSuccessfulAcquire, 1)
        return UNTRACKED

    def on_success(self, ticket: Reservation, result: Any) -> Steps[None] | None:
        return super().on_success(ticket, result) if self._needs_outcomes else None

    def on_settings_changed(self, before: RateLimiterSettings) -> None:
        self.permit_store.apply_settings(self.settings)

    def after_fork(self) -> None:
        super().after_fork()
        self.permit_store.after_fork()
        self.acquirer = PermitAcquirer(self.permit_store, self.clock)
