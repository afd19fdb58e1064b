"""Several policies as one guard."""

from collections.abc import Sequence

from seawall.core.guard import Guard
from seawall.core.shapes import Fn, Shape
from seawall.policies.fallback import Fallback, FallbackLike


class Pipeline(Guard):
    """Nests policies as written, the first outermost, with `fallback` around them all."""

    __slots__ = ("_members", "_routes")

    def __init__(self, *policies: Guard, fallback: FallbackLike | None = None) -> None:
        for policy in policies:
            if not isinstance(policy, Guard):
                raise TypeError(f"a pipeline is made of policies, not of a {type(policy).__name__}")
        self._routes = {}
        outer = () if fallback is None else (Fallback(fallback),)
        self._members = (*outer, *(layer for policy in policies for layer in policy._layers()))

    @property
    def policies(self) -> tuple[Guard, ...]:
        """The policies, outermost first, without the fallback."""
        return tuple(layer for layer in self._layers() if not isinstance(layer, Fallback))

    def _layers(self) -> Sequence[Guard]:
        return self._members

    def _accept(self, fn: Fn, shape: Shape) -> None:
        for layer in self._layers():
            layer._accept(fn, shape)

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(map(repr, self.policies))})"
