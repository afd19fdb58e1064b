"""A guard that stands for whatever a registry holds under a name."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from seawall.config.policy_set import PolicySet
from seawall.core.errors import ConfigError
from seawall.core.guard import Guard
from seawall.core.kinds import PolicyKind
from seawall.core.policy import Policy
from seawall.core.shapes import Fn, Shape, shape_of
from seawall.policies import Pipeline
from seawall.policies.fallback import FallbackLike
from seawall.policies.kinds import kind_of
from seawall.policies.pipeline import LateBoundPipeline

if TYPE_CHECKING:
    from seawall.config.registry import Registry

KindsLike = Iterable[str | type[Policy[Any]]] | str


class NamedPipeline(LateBoundPipeline):
    """The policies of one name. It follows reloads, and costs a call no more than a `Pipeline`.

    The functions that it decorates and the pipelines around it keep it alive, not the registry.
    """

    __slots__ = ("_bound", "_checks", "_decorated", "_enclosing", "_kinds", "_name", "_registry")

    def __init__(
        self,
        registry: "Registry",
        name: str,
        kinds: KindsLike | None,
        fallback: FallbackLike | None,
    ) -> None:
        super().__init__(fallback=fallback)
        self._name = checked_name(name)
        self._kinds = None if kinds is None else _checked_kinds(kinds)
        self._registry = registry
        self._decorated: WeakSet[Any] = WeakSet()
        self._enclosing: WeakSet[Pipeline] = WeakSet()
        self._checks: list[Callable[[Sequence[Guard]], object]] = []
        self._bound: tuple[Guard, ...] | None = None

    def __repr__(self) -> str:
        if self._bound is None:
            return f"<policies named {self._name!r}>"
        return repr(Pipeline(*self._bound))

    def add_outer_pipeline(self, outer: Pipeline) -> None:
        with self._registry.lock:
            self._enclosing.add(outer)

    def register_function(self, guarded: Fn) -> None:
        with self._registry.lock:
            self._decorated.add(guarded)

    def add_layer_check(self, check: Callable[[Sequence[Guard]], object]) -> None:
        """Take no layers, now or from a reload, for which `check` raises `ConfigError`."""
        with self._registry.lock:
            if self._bound is not None:
                check(self._bound)
            self._checks.append(check)

    def layers(self) -> Sequence[Guard]:
        while (bound := self._bound) is None:
            self._registry._bind(self)
        return bound

    def check_function(self, fn: Fn, shape: Shape) -> None:
        # Until the policies are known, only the fallback can be checked. `_resolve` does the rest.
        for layer in self._bound or self.members:
            layer.check_function(fn, shape)

    def _resolve(self, contents: PolicySet) -> tuple[Guard, ...]:
        """The layers under `contents`. Raises unless they can guard all that is decorated."""
        policies = contents.chain(self._name, self._kinds)
        for guarded in self._decorated:
            for policy in policies:
                policy.check_function(guarded.__wrapped__, shape_of(guarded.__wrapped__))
        layers = (*self.members, *policies)
        for check in self._checks:
            check(layers)
        return layers

    def _rebind(self, layers: tuple[Guard, ...] | None) -> None:
        if layers != self._bound:
            self._bound = layers
            for pipeline in (self, *self._enclosing):
                pipeline.relink()


def checked_name(name: object) -> str:
    if callable(name):
        raise TypeError('the decorator needs a name, as in @seawall.retry("payments")')
    if not isinstance(name, str) or not name:
        raise ConfigError(f"the name of a policy must be non-empty text, not {name!r}")
    return name


def _checked_kinds(kinds: KindsLike) -> list[PolicyKind]:
    given = [kinds] if isinstance(kinds, str | type) else list(kinds)
    if not given:
        raise ConfigError("kinds is empty, so nothing would guard the function")
    return list(dict.fromkeys(map(kind_of, given)))
