"""Groups the rate limiters of a pipeline, so that a call takes permits from all or from none.

Suppose that a call needs a permit of two limiters, and the second rejects it. The first must get
its permit back, because the call never ran. So when a pipeline is built, `group_limiters` replaces
adjacent limiters with one `LimiterGroup`. Each limiter is then a *member* of that group.

See `core/rate_algorithms.py` for *reservation*, `core/guard.py` for *layer*, and
`core/gate_hooks.py` for *gate*.
"""

from collections.abc import Hashable, Sequence
from itertools import dropwhile, takewhile
from typing import Any, TypeAlias
from weakref import WeakSet

from seawall.core.deadline import within_deadline
from seawall.core.durations import MAX_DURATION
from seawall.core.errors import RequestNotPermitted
from seawall.core.fork import register_after_fork
from seawall.core.gate import Gate
from seawall.core.guard import Guard
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Park, Steps
from seawall.policies.limiter.base import BaseLimiter, PermitGate, PermitSpec
from seawall.policies.limiter.permit_store import QUOTE, Reservation
from seawall.policies.limiter.turns import Turn, TurnQueues

# A member of a group, its limiter, and the key and the permits that one call wants of it.
_Demand: TypeAlias = tuple[PermitGate, BaseLimiter, Hashable, int]
#: A group's ticket: each member with its own.
Tickets: TypeAlias = list[tuple[PermitGate, Any]]


class _PermitRequest:
    """The permits that one call wants from one key of one limiter, and those that it has `held`."""

    def __init__(self, limiter: BaseLimiter, key: Hashable) -> None:
        self.limiter, self.key, self.permits = limiter, key, 0
        self.held: Reservation | None = None
        self._give_up_at = limiter.clock.now() + MAX_DURATION

    def add(self, permits: int, max_wait: int) -> None:
        self.permits += permits
        self._give_up_at = min(self._give_up_at, self.limiter.clock.now() + max_wait)

    def max_wait(self) -> int:
        return within_deadline(max(self._give_up_at - self.limiter.clock.now(), 0))

    def acquire(self, max_wait: int) -> Steps[Reservation]:
        reservation = yield from self.limiter._request(self.key, self.permits, max_wait)
        self.held = reservation if reservation.granted else None
        return reservation

    def refund(self) -> Steps[None]:
        reservation, self.held = self.held, None
        if reservation is not None:
            yield from self.limiter.acquirer.refund(reservation)

    def rejection(self, reservation: Reservation) -> RequestNotPermitted:
        return self.limiter._reject(reservation._replace(permits=self.permits))


class LimiterGroup(Gate):
    """Adjacent limiters as one gate.

    A call waits for one limiter at a time, and holds no other permit meanwhile. Such a permit would
    be used in a later period than the one that counted it. After that wait, all the other limiters
    must grant at once, or the call tries again. Calls take turns at this, in order of arrival.
    """

    def __init__(self, members: list[PermitGate]) -> None:
        self._members = members
        # The group further out in the same pipeline, with other policies in between.
        self.outer: LimiterGroup | None = None
        # The errors with which groups further in have rejected calls that this one admitted.
        self._rejected_inside: WeakSet[BaseException] = WeakSet()
        self.after_fork()
        register_after_fork(self)

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        """Take every member's permits. Returns the ticket, or `Steps` if the call must wait."""
        demands: list[_Demand] = []
        taken: list[Reservation] = []
        try:
            for member in self._members:
                limiter = member.limiter
                key, permits = member.permit_spec.demand(args, kwargs, limiter.name)
                demands.append((member, limiter, key, permits))
        except RequestNotPermitted as error:
            self._tell_outer_groups(error)
            raise
        if not self._turns:
            # The common case: every limiter is local, and has the permits.
            for _, limiter, key, permits in demands:
                if (reservation := limiter._take_at_once(key, permits)) is None:
                    break
                taken.append(reservation)
            else:
                return self._tickets(taken, args)
        return self._wait_for_all(demands, taken, args)

    def split(self, ticket: Any) -> Tickets:
        """Return each member with its own part of a ticket of this group."""
        tickets: Tickets = ticket
        return tickets

    def _tickets(self, reservations: list[Reservation], args: Args) -> Tickets:
        tickets: Tickets = []
        for member in self._members:
            reservation = member.limiter.confirm(reservations[len(tickets)])
            tickets.append((member, member.ticket_for(reservation, args)))
        return tickets

    def _wait_for_all(
        self, demands: list[_Demand], taken: list[Reservation], args: Args
    ) -> Steps[Tickets]:
        """Give back what the first members have `taken`, and wait until all have their permits."""
        # Two views of one limiter may name the same key, and must not compete for its permits.
        requests: dict[tuple[BaseLimiter, Hashable], _PermitRequest] = {}
        try:
            for member, reservation in zip(self._members, taken, strict=False):
                yield from member.limiter.acquirer.refund(reservation)
            for member, limiter, key, permits in demands:
                request = requests.setdefault((limiter, key), _PermitRequest(limiter, key))
                request.add(permits, member._max_wait())
            yield from self._take_all(tuple(requests), list(requests.values()))
        except BaseException as error:
            if isinstance(error, RequestNotPermitted):
                self._tell_outer_groups(error)
                for member in self._members:
                    member.note_rejection(error, args)
            for request in requests.values():
                yield from request.refund()
            raise
        reservations = [
            held._replace(permits=permits)
            for _, limiter, key, permits in demands
            if (held := requests[limiter, key].held) is not None
        ]
        return self._tickets(reservations, args)

    def _tell_outer_groups(self, error: RequestNotPermitted) -> None:
        """Mark `error` as a rejection, so that the groups further out refund the call."""
        group = self.outer
        while group is not None:
            group._rejected_inside.add(error)
            group = group.outer

    def on_success(self, ticket: Tickets, result: Any) -> Steps[None] | None:
        # Not a generator, because most calls have nothing to wait for.
        for member, own_ticket in (rest := iter(ticket)):
            if (steps := member.on_success(own_ticket, result)) is not None:
                return self._finish_success(steps, list(rest), result)
        return None

    def _finish_success(self, steps: Steps[None], rest: Tickets, result: Any) -> Steps[None]:
        yield from steps
        yield from self.on_success(rest, result) or ()

    def on_stream_end(self, ticket: Tickets, last: Any) -> Steps[None]:
        for member, own_ticket in self.split(ticket):
            yield from member.on_stream_end(own_ticket, last) or ()

    def on_error(self, ticket: Tickets, error: BaseException) -> Steps[None]:
        never_ran = isinstance(error, RequestNotPermitted) and error in self._rejected_inside
        if never_ran:
            self._rejected_inside.discard(error)
        for member, own_ticket in self.split(ticket):
            if never_ran:
                yield from member.refund_ticket(own_ticket)
            else:
                yield from member.on_error(own_ticket, error) or ()

    def _take_all(self, queue_key: Hashable, requests: list[_PermitRequest]) -> Steps[None]:
        """Wait for a turn, and then until all limiters grant together. Raises on a timeout."""
        if queue_key not in self._turns and (yield from self._take_now(requests)) is None:
            return
        turns, turn = self._turns, Turn([request.permits for request in requests])
        queue, wanted = turns.join(queue_key, turn)
        try:
            if not turn.is_set:
                # The first caller may have reserved already, so leave it out of the estimate.
                ahead = zip(wanted, turns.wanted_by_first(queue), strict=True)
                estimate = [max(total - first, 1) for total, first in ahead]
                yield from self._await_turn(turn, requests, estimate)
            while (slowest := (yield from self._take_now(requests))) is not None:
                reservation = yield from slowest.acquire(slowest.max_wait())
                if not reservation.granted:
                    raise slowest.rejection(reservation)
        finally:
            turns.leave(queue_key, queue, turn)

    def _take_now(self, requests: list[_PermitRequest]) -> Steps[_PermitRequest | None]:
        """Take the permits of every request. Or take none, and return the slowest request."""
        rejected: dict[_PermitRequest, Reservation] = {}
        for request in requests:
            if request.held is None and not (answer := (yield from request.acquire(0))).granted:
                rejected[request] = answer
        if not rejected:
            return None
        for request in requests:
            yield from request.refund()
        return self._slowest(rejected)

    def _await_turn(
        self, turn: Turn, requests: list[_PermitRequest], wanted: list[int]
    ) -> Steps[None]:
        """Wait to be first in the queue. Raises at once if `wanted` could not come in time."""
        quotes: dict[_PermitRequest, Reservation] = {}
        for request, permits in zip(requests, wanted, strict=True):
            permit_store = request.limiter.permit_store
            quotes[request] = yield from permit_store.reserve(request.key, permits, QUOTE)
        slowest = self._slowest(quotes)
        clock, max_wait = slowest.limiter.clock, max(request.max_wait() for request in requests)
        park = Park(clock, turn, clock.now() + max_wait + 1)
        yield from slowest.limiter.acquirer.counted(park)
        if not turn.is_set:
            raise slowest.rejection(quotes[slowest])

    def _slowest(self, answers: dict[_PermitRequest, Reservation]) -> _PermitRequest:
        """Return the request with the longest wait. Raises if any would exceed its `max_wait`."""
        too_slow = [each for each, answer in answers.items() if answer.wait > each.max_wait()]
        slowest = max(too_slow or answers, key=lambda request: answers[request].wait)
        if too_slow:
            raise slowest.rejection(answers[slowest])
        return slowest

    def after_fork(self) -> None:
        self._turns = TurnQueues()


class _GroupOfOne(LimiterGroup):
    """The usual group. For speed, its ticket is that of its only member."""

    def __init__(self, members: list[PermitGate]) -> None:
        super().__init__(members)
        self._member, self._limiter = members[0], members[0].limiter
        self._takes_one = self._member.permit_spec == PermitSpec()
        self.on_success = self._member.on_success  # type: ignore[method-assign]

    def try_admit(self) -> Any:
        return self._limiter.try_reserve(1) if self._takes_one and not self._turns else None

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        member, limiter = self._member, self._limiter
        if not self._turns and (ticket := member.try_admit_call(args)) is not None:
            return ticket
        try:
            key, permits = member.permit_spec.demand(args, kwargs, limiter.name)
        except RequestNotPermitted as error:
            self._tell_outer_groups(error)
            raise
        if not self._turns and (taken := limiter._take_at_once(key, permits)) is not None:
            return member.ticket_for(limiter.confirm(taken), args)
        return self._wait_for_all([(member, limiter, key, permits)], [], args)

    def _tickets(self, reservations: list[Reservation], args: Args) -> Any:
        return super()._tickets(reservations, args)[0][1]

    def split(self, ticket: Any) -> Tickets:
        return [(self._member, ticket)]


def reaches_a_limiter(layers: Sequence[Guard]) -> bool:
    """Return whether `layers` has a limiter that is not inside a retry or a hedge.

    Inside one, a limiter's rejection does not mean that the function never ran.
    """
    return any(map(_is_limiter, takewhile(lambda layer: not layer.repeats_calls, layers)))


def group_limiters(layers: Sequence[Guard]) -> tuple[LimiterGroup, Sequence[Guard]]:
    """Return the group of the limiters that `layers` starts with, and the layers inside it.

    Limiters further in are grouped too. When they reject a call, the outer groups refund it.
    """
    leading = takewhile(_is_limiter, layers)
    members = [layer for layer in leading if isinstance(layer, PermitGate)]
    group = LimiterGroup(members) if members[1:] else _GroupOfOne(members)
    rest = list(dropwhile(_is_limiter, layers))
    if not reaches_a_limiter(rest):
        return group, rest
    between = list(takewhile(lambda layer: not _is_limiter(layer), rest))
    inner, innermost = group_limiters(rest[len(between) :])
    inner.outer = group
    return group, [*between, inner, *innermost]


def _is_limiter(layer: Guard) -> bool:
    return isinstance(layer, PermitGate)
