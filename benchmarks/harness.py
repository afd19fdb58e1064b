"""What the suites share: a figure with its target, and fair timing."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One measurement. `detail` gives the raw numbers behind a ratio."""

    name: str
    value: float
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def target(self) -> str:
        bounds = (("<=", self.at_most), (">=", self.at_least))
        return ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def holds(self) -> bool:
        low_enough = self.at_most is None or self.value <= self.at_most
        return low_enough and (self.at_least is None or self.value >= self.at_least)


def take_turns(rivals: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Run every rival once a round, in shuffled order, so that all meet the same machine."""
    shuffler, names = random.Random(0), list(rivals)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        shuffler.shuffle(names)
        for name in names:
            samples[name].append(rivals[name]())
    return samples
