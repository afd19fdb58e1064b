"""One process's copy of the overrides, from which it restores any that the store has lost.

Redis may restart empty, and a database may be restored from a backup. A breaker that an operator
has forced open must stay open then. So the controller (`controller.py`) passes each read of the
store to `merge`, and writes back what `merge` returns.

A *decision* is an override or a release, with a *serial*. Of two decisions for one name, the one
with the higher serial is the newer.
"""

from collections.abc import Mapping
from dataclasses import replace

from seawall.core.durations import SECOND
from seawall.core.shared_state import MICROSECOND, RecordSnapshot, SharedRecord
from seawall.policies.overrides.storage import Override, OverrideDecision

# A smaller step of the store's clock is not worth a write.
_MIN_CLOCK_STEP = SECOND


class DecisionCache:
    """The newest decision for each name, releases included. It takes no lock and does no I/O."""

    def __init__(self) -> None:
        self._decisions: dict[str, OverrideDecision] = {}
        # A lower bound on how far the store's clock was ahead of the local one, at the last read.
        self._clock_offset: int | None = None

    def add(self, override: Override) -> None:
        """Remember a decision that this process has just stored."""
        known = self._decisions.get(override.name)
        if known is not None and known.override == override:
            # A poll has read it already. A higher serial would be stored, and change the revision.
            return
        serial = 0 if known is None else known.serial + 1
        serial = max(serial, round(override.since * SECOND / MICROSECOND))
        self._decisions[override.name] = OverrideDecision(override, serial)

    def merge(
        self, seen: RecordSnapshot, sent_at: int, answered_at: int
    ) -> Mapping[str, SharedRecord]:
        """Merge in what was read from the store. Returns the records that must be written back.

        `sent_at` and `answered_at` are the local times, in nanoseconds, before and after that read.
        """
        self._follow_clock(seen.now * MICROSECOND, sent_at, answered_at)
        stored = {
            name: OverrideDecision.read(name, record) for name, record in seen.records.items()
        }
        newer = {
            name: mine
            for name, mine in self._decisions.items()
            if mine.record().expires > seen.now
            and (name not in stored or stored[name].serial < mine.serial)
        }
        self._decisions = stored | newer
        return {name: each.record() for name, each in newer.items()}

    def overrides(self) -> set[Override]:
        """Return the newest decision for each name."""
        return {each.override for each in self._decisions.values()}

    def _follow_clock(self, store_time: int, sent_at: int, answered_at: int) -> None:
        """Move timed overrides back if the store's clock was set back.

        Otherwise they would last longer than the operator asked for.
        """
        before, self._clock_offset = self._clock_offset, store_time - answered_at
        if before is None or (step := store_time - sent_at - before) > -_MIN_CLOCK_STEP:
            return
        for name, (override, serial) in self._decisions.items():
            if override.until is not None and override.until > override.since:
                since, until = override.since + step / SECOND, override.until + step / SECOND
                moved = replace(override, since=since, until=until)
                self._decisions[name] = OverrideDecision(moved, serial + 1)
