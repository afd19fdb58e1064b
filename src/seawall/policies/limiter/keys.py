"""The meters of a limiter's keys, of which only idle, refilled ones are dropped."""

from collections.abc import Callable, Hashable

from seawall.core.rate_algorithms import Rate, RateAlgorithm


class KeyTable:
    """Two generations of meters: those used since the last turn, and those used before it.

    A turn comes at most once a period, as the table is used, so no thread is needed. Usually every
    meter of the older generation has refilled by then, and all are dropped without a look at any.
    """

    __slots__ = ("_old", "_old_idle_at", "_turns_at", "_young", "_young_idle_at")

    def __init__(self, now: int) -> None:
        self._young: dict[Hashable, RateAlgorithm] = {}
        self._old: dict[Hashable, RateAlgorithm] = {}
        self._turns_at = self._young_idle_at = self._old_idle_at = now

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: Hashable) -> RateAlgorithm | None:
        return self._young.get(key) or self._old.get(key)

    def keep(self, key: Hashable, meter: RateAlgorithm, rate: Rate, now: int) -> None:
        """Note that `meter` was used. One that holds nothing is not kept."""
        idle_at = meter.idle_at(rate, now)
        self._old.pop(key, None)
        if idle_at <= now:
            self._young.pop(key, None)
        else:
            self._young[key] = meter
            self._young_idle_at = max(self._young_idle_at, idle_at)

    def drop_idle(self, rate: Rate, now: int) -> None:
        if now >= max(self._young_idle_at, self._old_idle_at):
            if self._young or self._old:
                self._young, self._old = {}, {}
        elif now >= self._turns_at:
            self._turns_at = now + rate.period
            leaving = self._old if now < self._old_idle_at else {}
            self._old, self._old_idle_at = self._young, self._young_idle_at
            self._young, self._young_idle_at = {}, now
            for key, meter in leaving.items():
                self.keep(key, meter, rate, now)

    def convert(
        self, change: Callable[[RateAlgorithm], RateAlgorithm], rate: Rate, now: int
    ) -> None:
        """Replace every meter with `change(meter)`."""
        meters = self._old | self._young
        self._young, self._old = {}, {}
        self._turns_at = self._young_idle_at = self._old_idle_at = now
        for key, meter in meters.items():
            self.keep(key, change(meter), rate, now)
