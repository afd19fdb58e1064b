"""The logic of a bulkhead that processes share: who holds permits, and who gets the next ones.

A *permit* is the right to run one call. Each process is a *holder*. It sends a `PermitClaim` with
the permits that it has and wants, and gets a `PermitGrant`. A holder's entry is a *lease*: it
expires unless a later claim renews it, so a crashed process loses its permits. Holders that wait
are served in order of arrival.

SQLite stores call `apply_claim`, which does no I/O. `redis/semaphore.lua` and
`plpgsql/semaphore.sql` do the same inside their servers. Times are the store's, in microseconds.
"""

from collections.abc import Mapping
from typing import NamedTuple

from seawall.core.shared_state import PermitClaim, PermitGrant

# In microseconds. A waiting holder asks every few milliseconds, so after this long it has died.
WAITER_TIMEOUT = 500_000
# A claim that changes nothing is written no more often than this.
REWRITE_AFTER = 100_000


class Holder(NamedTuple):
    """A process with `held` permits, and `waiting` calls that have waited `since` that time.

    The entry was `written` at that time, and its lease ends at `expires`.
    """

    held: int
    waiting: int
    since: int
    written: int
    expires: int


def apply_claim(
    claim: PermitClaim, holders: Mapping[str, Holder], now: int
) -> tuple[dict[str, Holder] | None, PermitGrant]:
    """Return the holders to write, if any, and the grant. Read `now` after `holders`."""
    live = {
        holder: _adjusted_for_clock(each, now)
        for holder, each in holders.items()
        if each.expires > now
    }
    # What to write if the claim itself changes nothing.
    cleaned = live if live != holders else None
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
        return cleaned if mine is None else others, grant
    if mine is not None and mine[:2] == (held, waiting) and now < mine.written + REWRITE_AFTER:
        return cleaned, grant
    # A holder that just got permits goes to the back of the queue.
    others[claim.holder] = Holder(held, waiting, now if permits else since, now, now + claim.lease)
    return others, grant


def _adjusted_for_clock(each: Holder, now: int) -> Holder:
    """After the store's clock was set back, a dead holder keeps its permits for one more lease."""
    step = min(now - each.written, 0)
    return Holder(*each[:2], each.since + step, each.written + step, each.expires + step)


def _is_waiting(each: Holder, now: int) -> bool:
    return each.waiting > 0 and now < each.written + WAITER_TIMEOUT
