"""Several limiters in one pipeline: a call takes a permit from all of them, or from none."""

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

from seawall.core.deadline import within_deadline
from seawall.core.durations import MAX_DURATION
from seawall.core.errors import RequestNotPermitted
from seawall.core.fork import register_after_fork
from seawall.core.gate import Gate
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Park, Signal, Steps
from seawall.policies.limiter.errors import InvalidRequest
from seawall.policies.limiter.permit_store import QUOTE, Reservation
from seawall.policies.limiter.wait_queue import KeyedWaitQueues

if TYPE_CHECKING:
    from seawall.policies.limiter.policy import RateLimiter
    from seawall.policies.limiter.quota import Quota


class _PermitRequest:
    """What one call wants of one key of one limiter, and the booking that it holds, if any."""

    def __init__(self, limiter: "RateLimiter", key: Hashable, permits: int, max_wait: int) -> None:
        self.limiter, self.key, self.permits = limiter, key, permits
        self.held: Reservation | None = None
        self._give_up_at = limiter.clock.now() + max_wait

    def max_wait(self) -> int:
        return within_deadline(max(self._give_up_at - self.limiter.clock.now(), 0))

    def ask(self, max_wait: int) -> Steps[Reservation]:
        booking = yield from self.limiter._request(self.key, self.permits, max_wait)
        self.held = booking if booking.granted else None
        return booking

    def give_back(self) -> Steps[None]:
        booking, self.held = self.held, None
        if booking is not None:
            yield from self.limiter._desk.refund(booking)


class LimiterGroup(Gate):
    """Adjacent limiters as one gate.

    A permit that is held while waiting for another limiter would be used in a later period than it
    was counted in. So a call waits for one limiter at a time, holding nothing else, and then needs
    all the others to grant at once. Calls do that one after another, in order of arrival.
    """

    def __init__(self, members: list["Quota"]) -> None:
        self._members = members
        # The group further out in the same pipeline, with other policies in between.
        self.outer: LimiterGroup | None = None
        # The errors with which groups further in have refused calls that this one admitted.
        self._refused_inside: WeakSet[BaseException] = WeakSet()
        self.after_fork()
        register_after_fork(self)

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[list[Reservation]]:
        try:
            demands = [(each.limiter, *each._demand(args, kwargs)) for each in self._members]
        except InvalidRequest as error:
            self._tell_outer_groups(error)
            raise
        # Two views of one limiter may name the same key, and must not compete for its permits.
        wanted: Counter[tuple[RateLimiter, Hashable]] = Counter()
        max_wait: dict[tuple[RateLimiter, Hashable], int] = {}
        for member, (limiter, key, permits) in zip(self._members, demands, strict=True):
            wanted[limiter, key] += permits
            max_wait[limiter, key] = min(
                member._max_wait(), max_wait.get((limiter, key), MAX_DURATION)
            )
        claims = {
            each: _PermitRequest(*each, permits, max_wait[each]) for each, permits in wanted.items()
        }
        try:
            yield from self._take_all(tuple(claims), list(claims.values()))
        except BaseException as error:
            if isinstance(error, InvalidRequest):
                self._tell_outer_groups(error)
            for claim in claims.values():
                yield from claim.give_back()
            raise
        return [
            limiter._conclude(held._replace(permits=permits))
            for limiter, key, permits in demands
            if (held := claims[limiter, key].held) is not None
        ]

    def on_success(self, ticket: list[Reservation], result: Any) -> Steps[None]:
        for member, booking in zip(self._members, ticket, strict=True):
            yield from member.on_success(booking, result) or ()

    def on_stream_end(self, ticket: list[Reservation], last: Any) -> Steps[None]:
        for member, booking in zip(self._members, ticket, strict=True):
            yield from member.on_stream_end(booking, last)

    def on_error(self, ticket: list[Reservation], error: BaseException) -> Steps[None]:
        never_ran = isinstance(error, RequestNotPermitted) and error in self._refused_inside
        if never_ran:
            self._refused_inside.discard(error)
        for member, booking in zip(self._members, ticket, strict=True):
            if never_ran:
                yield from member.limiter._desk.refund(booking)
            else:
                yield from member.on_error(booking, error) or ()

    def _take_all(self, accounts: Hashable, claims: list[_PermitRequest]) -> Steps[None]:
        if accounts not in self._lines and (yield from self._take_now(claims)) is None:
            return
        lines, turn = self._lines, Signal()
        line, wanted = lines.join(accounts, turn, [claim.permits for claim in claims])
        try:
            if not turn.is_set:
                # The first in line may have reserved already, so leave it out of the estimate.
                ahead = zip(wanted, lines.first_of(line), strict=True)
                yield from self._await_turn(turn, claims, [max(n - first, 1) for n, first in ahead])
            while (slowest := (yield from self._take_now(claims))) is not None:
                booking = yield from slowest.ask(slowest.max_wait())
                if not booking.granted:
                    self._refuse(slowest, booking)
        finally:
            lines.leave(accounts, line, turn)

    def _take_now(self, claims: list[_PermitRequest]) -> Steps[_PermitRequest | None]:
        """Hold every claim, or hold none and give the one that has longest to wait."""
        refused: dict[_PermitRequest, Reservation] = {}
        for claim in claims:
            if claim.held is None and not (booking := (yield from claim.ask(0))).granted:
                refused[claim] = booking
        if not refused:
            return None
        for claim in claims:
            yield from claim.give_back()
        return self._slowest(refused)

    def _await_turn(
        self, turn: Signal, claims: list[_PermitRequest], wanted: list[int]
    ) -> Steps[None]:
        quotes: dict[_PermitRequest, Reservation] = {}
        for claim, permits in zip(claims, wanted, strict=True):
            quotes[claim] = yield from claim.limiter.permit_store.reserve(claim.key, permits, QUOTE)
        slowest = self._slowest(quotes)
        clock, max_wait = slowest.limiter.clock, max(claim.max_wait() for claim in claims)
        park = Park(clock, turn, clock.now() + max_wait + 1)
        yield from slowest.limiter._desk.counted(park)
        if not turn.is_set:
            self._refuse(slowest, quotes[slowest])

    def _slowest(self, answers: dict[_PermitRequest, Reservation]) -> _PermitRequest:
        """The claim with the longest wait. Raises if any would wait longer than it may."""
        hopeless = [claim for claim, booking in answers.items() if booking.wait > claim.max_wait()]
        slowest = max(hopeless or answers, key=lambda claim: answers[claim].wait)
        if hopeless:
            self._refuse(slowest, answers[slowest])
        return slowest

    def _refuse(self, claim: _PermitRequest, booking: Reservation) -> NoReturn:
        error = claim.limiter._refusal(booking._replace(permits=claim.permits))
        self._tell_outer_groups(error)
        raise error

    def _tell_outer_groups(self, error: RequestNotPermitted) -> None:
        group = self.outer
        while group is not None:
            group._refused_inside.add(error)
            group = group.outer

    def after_fork(self) -> None:
        self._lines = KeyedWaitQueues()
