"""`Quota`: the public methods of a rate limiter, such as `acquire`, `pause` and `for_key`.

`RateLimiter` inherits them. So does a *view*, which `for_key`, `keyed_by` and `weighted` return. A
view has no permits of its own. It says which key's permits a call takes from the limiter, and how
many (its `permit_spec`).

To *settle* is to correct an estimate after the call: unused permits are *refunded*, and extra ones
are *charged*. To *drain* is to discard the permits that are free.

See `core/rate_algorithms.py` for *reservation*, `permit_store.py` for *permit store*, and
`core/gate_hooks.py` for *gate*.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from seawall.core.durations import SECOND, DurationLike, nanos
from seawall.core.errors import ConfigError, RequestNotPermitted
from seawall.core.events import Event, Listener, Unsubscribe
from seawall.core.gate import NO_RESULT, Gate, GateContext
from seawall.core.guard import Guard
from seawall.core.log import Throttle, log_failure
from seawall.core.settings import Duration, Function, Integer
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps, block, wait
from seawall.policies.limiter.base import PERMITS, BaseLimiter, PermitGate, PermitSpec
from seawall.policies.limiter.events import RateLimiterDrained
from seawall.policies.limiter.group import group_limiters, reaches_a_limiter
from seawall.policies.limiter.permit_store import NO_KEY, LocalPermitStore, Reservation
from seawall.policies.limiter.settings import Algorithm, RateLimiterMetrics, RateLimiterSettings

_USED = Integer(0)
_LOG_THROTTLE = Throttle(per_minute=1)


class Quota(PermitGate):
    """The methods of a rate limiter and of its views. A call's ticket is its `Reservation`."""

    __slots__ = ()

    @property
    def metrics(self) -> RateLimiterMetrics:
        """The permits that are left, and the number of callers that wait."""
        limiter = self.limiter
        available, wait, keys = block(limiter.permit_store.read(self.permit_spec.key))
        return RateLimiterMetrics(available, wait / SECOND, limiter.acquirer.waiting, keys)

    def acquire(self, permits: int | None = None) -> None:
        """Take `permits`, waiting up to the timeout, or raise `RequestNotPermitted`.

        The default is one permit, or the number that was given to `weighted`.
        """
        block(self._acquire(permits))

    async def acquire_async(self, permits: int | None = None) -> None:
        """Like `acquire`. A task that is cancelled while it waits gives its permits back."""
        await wait(self._acquire(permits))

    def reserve(self, permits: int | None = None) -> float:
        """Take `permits` without waiting, and return the seconds until they may be used."""
        return block(self._reserve(permits))

    async def reserve_async(self, permits: int | None = None) -> float:
        """Like `reserve`, without blocking the loop on a store."""
        return await wait(self._reserve(permits))

    def drain(self) -> None:
        """Discard the permits that are free now. Existing reservations stay valid."""
        block(self._drain(self._key()))

    async def drain_async(self) -> None:
        """Like `drain`, without blocking the loop on a store."""
        await wait(self._drain(self._key()))

    def pause(self, duration: DurationLike) -> None:
        """Grant nothing more until `duration` has passed, as a `Retry-After` header asks."""
        block(self.pause_steps(nanos(Duration().check("duration", duration))))

    async def pause_async(self, duration: DurationLike) -> None:
        """Like `pause`, without blocking the loop on a store."""
        await wait(self.pause_steps(nanos(Duration().check("duration", duration))))

    def guard(self, permits: int | None = None) -> "PermitBlock":
        """Guard a block with `permits`: `with limiter.guard():` or `async with`."""
        return PermitBlock(self.for_key(self._key()).weighted(self._weight(permits)), (), {})

    def for_key(self, key: Hashable) -> "LimiterView":
        """Return the limiter of `key`. It has the same settings, and its own permits."""
        return LimiterView(self.limiter, replace(self.permit_spec, key=key, key_of=None))

    def keyed_by(self, key: Callable[..., Hashable]) -> "LimiterView":
        """Return a guard that takes each call's permits from the key `key(*args, **kwargs)`."""
        if not callable(key):
            raise ConfigError("keyed_by takes a function; for a fixed key, use for_key")
        return LimiterView(self.limiter, replace(self.permit_spec, key_of=key))

    def weighted(
        self, permits: int | Callable[..., int], *, actual: Callable[[Any], int] | None = None
    ) -> "LimiterView":
        """Return a guard whose calls take `permits`, or `permits(*args, **kwargs)`.

        With `actual`, that number is an estimate. When the call returns, the difference from
        `actual(result)` is refunded or charged. For a stream, that happens at its end, and `result`
        is its return value or last item. If `actual` raises, the estimate is kept.
        """
        if not callable(permits):
            PERMITS.check("permits", permits)
        if actual is not None:
            Function("result").check("actual", actual)
        return LimiterView(self.limiter, replace(self.permit_spec, permits=permits, actual=actual))

    def without_default_wait(self) -> "LimiterView":
        """Return a view whose calls wait for permits only if `timeout_duration` was set."""
        return LimiterView(self.limiter, replace(self.permit_spec, waits_by_default=False))

    def _key(self) -> Hashable:
        if self.permit_spec.key_of is not None:
            raise ConfigError("a limiter from keyed_by has no key outside a call; use for_key(key)")
        return self.permit_spec.key

    def _weight(self, permits: int | None) -> int:
        wanted = self.permit_spec.permits if permits is None else permits
        weight: int = PERMITS.check("permits", wanted)
        return weight

    def _acquire(self, permits: int | None) -> Steps[Reservation]:
        return self.limiter._acquire_for(self._key(), self._weight(permits), self._max_wait())

    def _reserve(self, permits: int | None) -> Steps[float]:
        limiter = self.limiter
        if limiter.settings.algorithm is Algorithm.SEMAPHORE:
            raise ConfigError(f"{limiter.title} is a semaphore, which takes no reservations")
        limiter._check_request(permits := self._weight(permits))
        key, max_wait = self._key(), self._max_wait()
        reservation = yield from limiter.permit_store.reserve(key, permits, max_wait)
        return limiter.confirm(reservation).wait / SECOND

    def pause_steps(self, duration: int) -> Steps[None]:
        """Return the steps that grant no permits for `duration` nanoseconds."""
        return self.limiter.acquirer.pause(self._key(), duration)

    def _drain(self, key: Hashable) -> Steps[None]:
        drained = yield from self.limiter.permit_store.drain(key)
        self.limiter.emit(RateLimiterDrained, drained)

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        # Not in a generator, where a `StopIteration` from the user's functions would be changed.
        limiter = self.limiter
        key, permits = self.permit_spec.demand(args, kwargs, limiter.name)
        if (reservation := limiter._take_at_once(key, permits)) is None:
            max_wait = self._max_wait()
            if (reservation := limiter._refuse_at_once(key, permits, max_wait)) is None:
                return self._wait_for_ticket(key, permits, max_wait, args)
        try:
            return self.ticket_for(limiter.confirm(reservation), args)
        except RequestNotPermitted as error:
            self.note_rejection(error, args)
            raise

    def _wait_for_ticket(
        self, key: Hashable, permits: int, max_wait: int, args: Args
    ) -> Steps[Any]:
        try:
            reservation = yield from self.limiter._acquire_for(key, permits, max_wait)
        except RequestNotPermitted as error:
            self.note_rejection(error, args)
            raise
        return self.ticket_for(reservation, args)

    def on_success(self, ticket: Reservation, result: Any) -> Steps[None] | None:
        uses_result = self.permit_spec.actual is not None or self.limiter._needs_outcomes
        if result is NO_RESULT or not uses_result:
            return None
        return self._apply_result(ticket, result)

    def _apply_result(self, ticket: Reservation, result: Any) -> Steps[None]:
        yield from self._settle_by_result(ticket, result)
        yield from self._drain_on(ticket, result)

    def on_stream_end(self, ticket: Reservation, last: Any) -> Steps[None]:
        return self._settle_by_result(ticket, last)

    def on_error(self, ticket: Reservation, error: BaseException) -> Steps[None] | None:
        if self.limiter.settings.drain_permissions_on_result is None:
            return None
        return self._drain_on(ticket, error) if isinstance(error, Exception) else None

    def _drain_on(self, ticket: Reservation, outcome: Any) -> Steps[None]:
        """Drain the call's key if the user's `drain_permissions_on_result` accepts `outcome`."""
        should_drain = self.limiter.settings.drain_permissions_on_result
        try:
            drains = should_drain is not None and bool(should_drain(outcome))
        except Exception as error:
            self._log_failure(error, "drain_permissions_on_result of %s failed")
            return
        if drains:
            yield from self._drain(ticket.key)

    def _settle_by_result(self, ticket: Reservation, result: Any) -> Steps[None]:
        """Settle the call with the permits that the user's `actual(result)` reports."""
        if self.permit_spec.actual is None:
            return
        try:
            used = _USED.check("the permits actually used", self.permit_spec.actual(result))
        except Exception as error:
            self._log_failure(error, "actual= of %s returned no whole number; the estimate stays")
            return
        yield from self.settle_ticket(ticket, used) or ()

    def _log_failure(self, error: Exception, message: str) -> None:
        """Log instead of raising. An error would lose the result of the call, or repeat it."""
        log_failure(error, message, self.limiter.title, throttle=_LOG_THROTTLE)

    def settle_ticket(self, ticket: Reservation, used: int) -> Steps[None] | None:
        """Refund or charge the difference between `ticket` and `used`. Returns steps to run."""
        limiter, unused = self.limiter, ticket.permits - used
        if unused <= 0:
            return limiter.permit_store.charge(ticket.key, -unused) if unused else None
        if ticket.key is not NO_KEY or type(store := limiter.permit_store) is not LocalPermitStore:
            return limiter.acquirer.refund(ticket._replace(permits=unused))
        store.refund_unkeyed(ticket.at, unused)
        limiter.acquirer.offer_refund(NO_KEY)
        return None

    def merge_adjacent(self, rest: Sequence[Guard]) -> tuple[Gate, Sequence[Guard]]:
        return group_limiters([self, *rest]) if reaches_a_limiter(rest) else (self, rest)


class LimiterView(Quota):
    """A rate limiter for one key, or with a weight. The limiter itself holds the permits."""

    __slots__ = ("chain_refs", "limiter", "permit_spec")

    def __init__(self, limiter: BaseLimiter, permit_spec: PermitSpec) -> None:
        self.limiter = limiter
        self.permit_spec = permit_spec
        self.chain_refs = {}

    @property
    def name(self) -> str:
        """The limiter's name. The key is left out, because keys are often secrets."""
        return self.limiter.name

    @property
    def settings(self) -> RateLimiterSettings:
        """The limiter's settings, which all of its keys follow."""
        return self.limiter.settings

    def subscribe(self, listener: Listener, /, *types: type[Event]) -> Unsubscribe:
        """Listen to the events of the whole limiter."""
        return self.limiter.subscribe(listener, *types)

    def update(self, **settings: Any) -> None:
        """Raise `ConfigError`. An idle key is dropped, so it cannot have its own settings."""
        raise ConfigError(
            f"the keys of {self.limiter.title} share its settings. Update the limiter itself, "
            "or build another one for the keys that need a different limit."
        )

    def __repr__(self) -> str:
        return f"<view of {self.limiter!r}>"


class PermitBlock(GateContext):
    """A block under a rate limiter, which can report how many permits it really used."""

    __slots__ = ("_actual",)

    def __init__(self, quota: Quota, args: Args, kwargs: Kwargs) -> None:
        super().__init__(quota, args, kwargs)
        self._actual: int | None = None

    def settle(self, permits: int) -> None:
        """Report the permits that were really used.

        The difference is refunded or charged when the block ends.
        """
        self._actual = _USED.check("the permits actually used", permits)

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        if self._actual is not None and isinstance(self.gate, Quota):
            yield from self.gate.settle_ticket(self.ticket, self._actual) or ()
        return (yield from super().on_exit(error))
