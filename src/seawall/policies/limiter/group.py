"""Several limiters in one pipeline: a call takes a permit from all of them, or from none."""

from typing import TYPE_CHECKING, Any

from seawall.core.deadline import within_deadline
from seawall.core.errors import RequestNotPermitted
from seawall.core.gate import Gate
from seawall.core.shapes import Args, Kwargs
from seawall.core.waiting import Steps
from seawall.policies.limiter.ledger import Booking

if TYPE_CHECKING:
    from seawall.policies.limiter.quota import Quota


class Group(Gate):
    """Adjacent limiters as one gate. `deeper` names the limiters behind other policies.

    A permit that is held while waiting for another limiter would be used in a later period than it
    was counted in. So the group waits for one limiter at a time, holding nothing else, and then
    needs all the others to grant at once.
    """

    def __init__(self, members: list["Quota"], deeper: set[str]) -> None:
        self._members = members
        self._deeper = deeper

    def _admit(self, args: Args, kwargs: Kwargs) -> Steps[list[Booking]]:
        limiters = [member._limiter for member in self._members]
        demands = [member._terms.demand(args, kwargs) for member in self._members]
        give_up_at = [limiter.clock.now() + limiter._patience() for limiter in limiters]

        def patience(index: int) -> int:
            return within_deadline(max(give_up_at[index] - limiters[index].clock.now(), 0))

        held: dict[int, Booking] = {}
        try:
            while True:
                refused: dict[int, Booking] = {}
                for index, limiter in enumerate(limiters):
                    if index not in held:
                        booking = yield from limiter._request(*demands[index], 0)
                        (held if booking.granted else refused)[index] = booking
                if not refused:
                    return [each._conclude(held[index]) for index, each in enumerate(limiters)]
                yield from self._refund(held)
                hopeless = [index for index in refused if refused[index].wait > patience(index)]
                slowest = max(hopeless or refused, key=lambda index: refused[index].wait)
                booking = refused[slowest]
                if not hopeless:
                    booking = yield from limiters[slowest]._request(
                        *demands[slowest], patience(slowest)
                    )
                if not booking.granted:
                    limiters[slowest]._conclude(booking)
                held[slowest] = booking
        except BaseException:
            yield from self._refund(held)
            raise

    def _ok(self, ticket: list[Booking], result: Any) -> Steps[None]:
        for member, booking in zip(self._members, ticket, strict=True):
            yield from member._ok(booking, result)

    def _fail(self, ticket: list[Booking], error: BaseException) -> Steps[None]:
        if isinstance(error, RequestNotPermitted) and error.policy in self._deeper:
            yield from self._refund(dict(enumerate(ticket)))
            return
        for member, booking in zip(self._members, ticket, strict=True):
            yield from member._fail(booking, error) or ()

    def _refund(self, held: dict[int, Booking]) -> Steps[None]:
        while held:
            index, booking = held.popitem()
            yield from self._members[index]._limiter._ledger.refund(booking)
