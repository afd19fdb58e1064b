"""The table in which a local rate limiter keeps the state of each key.

`LocalPermitStore` owns one, and holds its lock around every method. A *key* is a value such as a
customer, which has a limit of its own. A key is *idle* when all its permits are back: it then
behaves like a new key, so dropping it changes nothing. Times are in nanoseconds.
"""

from collections.abc import Callable, Hashable

from seawall.core.rate_algorithms import Rate, RateAlgorithm


class KeyTable:
    """Holds a `RateAlgorithm` for each key, and drops a key once all its permits are back.

    There are two generations: the keys used since the last rotation, and those used before it. The
    table rotates at most once a period, when it is used, so it needs no thread. By then the old
    generation has usually refilled, and is dropped as a whole.
    """

    __slots__ = ("_old", "_old_idle_at", "_rotates_at", "_young", "_young_idle_at")

    def __init__(self, now: int) -> None:
        self._young: dict[Hashable, RateAlgorithm] = {}
        self._old: dict[Hashable, RateAlgorithm] = {}
        self._rotates_at = self._young_idle_at = self._old_idle_at = now

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: Hashable) -> RateAlgorithm | None:
        return self._young.get(key) or self._old.get(key)

    def keep(self, key: Hashable, state: RateAlgorithm, rate: Rate, now: int) -> None:
        """Store the state of a key that was just used, unless all its permits are free."""
        idle_at = state.idle_at(rate, now)
        self._old.pop(key, None)
        if idle_at <= now:
            self._young.pop(key, None)
        else:
            self._young[key] = state
            self._young_idle_at = max(self._young_idle_at, idle_at)

    def drop_idle(self, rate: Rate, now: int) -> None:
        """Drop the keys that have refilled, and rotate if that is due."""
        if now >= max(self._young_idle_at, self._old_idle_at):
            if self._young or self._old:
                self._young, self._old = {}, {}
        elif now >= self._rotates_at:
            self._rotates_at = now + rate.period
            leaving = self._old if now < self._old_idle_at else {}
            self._old, self._old_idle_at = self._young, self._young_idle_at
            self._young, self._young_idle_at = {}, now
            for key, state in leaving.items():
                self.keep(key, state, rate, now)

    def convert(
        self, change: Callable[[RateAlgorithm], RateAlgorithm], rate: Rate, now: int
    ) -> None:
        """Replace each key's state with `change(state)`."""
        states = self._old | self._young
        self._young, self._old = {}, {}
        self._rotates_at = self._young_idle_at = self._old_idle_at = now
        for key, state in states.items():
            self.keep(key, change(state), rate, now)
