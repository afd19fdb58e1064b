"""Who holds a bulkhead's permits, and who is next.

`redis/semaphore.lua` and `plpgsql/semaphore.sql` do the same inside their servers.
"""

from collections.abc import Mapping
from typing import NamedTuple

from seawall.core.shared_state import PermitClaim, PermitGrant

# A holder that waits asks again every few milliseconds. One that has not for this long has died.
PLACE_IS_KEPT = 500_000
# A claim that changes nothing is written no more often than this.
REWRITE_AFTER = 100_000


class Holder(NamedTuple):
    """One holder: its permits, the calls that have been `waiting` `since`, and its lease."""

    held: int
    waiting: int
    since: int
    written: int
    expires: int


def seat(
    claim: PermitClaim, seats: Mapping[str, Holder], now: int
) -> tuple[dict[str, Holder] | None, PermitGrant]:
    """The seats to write, if any, and the answer. `now` must have been read after `seats` were."""
    live = {holder: _in_time(each, now) for holder, each in seats.items() if each.expires > now}
    # What to write if the claim itself changes nothing.
    tidied = live if live != seats else None
    others = dict(live)
    mine = others.pop(claim.holder, None)
    since = mine.since if mine is not None and _is_waiting(mine, now) else now
    taken = claim.held + sum(each.held for each in others.values())
    ahead = sum(
        each.waiting for each in others.values() if _is_waiting(each, now) and each.since < since
    )
    permits = max(min(claim.wanted, claim.limit - taken - ahead), 0)
    grant = PermitGrant(permits, taken + permits)
    held, waiting = claim.held + permits, (claim.wanted - permits) * claim.waits
    if not held and not waiting:
        return tidied if mine is None else others, grant
    if mine is not None and mine[:2] == (held, waiting) and now < mine.written + REWRITE_AFTER:
        return tidied, grant
    # Whoever was just served goes to the back of the line.
    others[claim.holder] = Holder(held, waiting, now if permits else since, now, now + claim.lease)
    return others, grant


def _in_time(each: Holder, now: int) -> Holder:
    """After the store's clock was set back, a dead holder keeps its permits for one more lease."""
    step = min(now - each.written, 0)
    return Holder(*each[:2], each.since + step, each.written + step, each.expires + step)


def _is_waiting(each: Holder, now: int) -> bool:
    return each.waiting > 0 and now < each.written + PLACE_IS_KEPT
