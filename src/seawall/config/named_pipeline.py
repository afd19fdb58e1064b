"""`NamedPipeline`: the decorator that `protect(name)` returns.

It stands for all the policies that a registry's configuration lists under one name. Those are its
*layers*, outermost first. They may not be known yet when a function is decorated, and a reload can
change them. The registry *binds* the pipeline, which gives it its layers, and binds it again after
each reload. Functions that are already decorated then use the new layers.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet

from seawall.config.policy_set import PolicySet
from seawall.core.errors import ConfigError
from seawall.core.events import Emitter
from seawall.core.guard import Guard
from seawall.core.kinds import PolicyKind
from seawall.core.policy import Policy
from seawall.core.shapes import Fn, Shape, shape_of
from seawall.policies import Pipeline
from seawall.policies.fallback import FallbackLike
from seawall.policies.kinds import kind_of
from seawall.policies.pipeline import LateBoundPipeline

KindsLike = Iterable[str | type[Policy[Any]]] | str


class PipelineOwner(Emitter):
    """The base of `Registry` that a `NamedPipeline` uses. Its lock guards the pipelines' state."""

    _pipelines: "WeakSet[NamedPipeline]"

    def _bind(self, pipeline: "NamedPipeline") -> None:
        """Give `pipeline` its layers, or raise `ConfigError`."""
        raise NotImplementedError


class NamedPipeline(LateBoundPipeline):
    """A registry's policies of one name. It follows reloads, and is as fast as a `Pipeline`.

    The registry refers to it only weakly. The functions that it decorates, and the pipelines around
    it, keep it alive.
    """

    __slots__ = (
        "_checks",
        "_functions",
        "_kinds",
        "_layers",
        "_name",
        "_outer_pipelines",
        "_registry",
    )

    def __init__(
        self,
        registry: PipelineOwner,
        name: str,
        kinds: KindsLike | None,
        fallback: FallbackLike | None,
    ) -> None:
        super().__init__(fallback=fallback)
        self._name = checked_name(name)
        self._kinds = None if kinds is None else _checked_kinds(kinds)
        self._registry = registry
        self._functions: WeakSet[Any] = WeakSet()
        self._outer_pipelines: WeakSet[Pipeline] = WeakSet()
        self._checks: list[Callable[[Sequence[Guard]], object]] = []
        self._layers: tuple[Guard, ...] | None = None

    def __repr__(self) -> str:
        if self._layers is None:
            return f"<policies named {self._name!r}>"
        return repr(Pipeline(*self._layers))

    def add_outer_pipeline(self, outer: Pipeline) -> None:
        with self._registry.lock:
            self._outer_pipelines.add(outer)

    def register_function(self, guarded: Fn) -> None:
        with self._registry.lock:
            self._functions.add(guarded)

    def add_layer_check(self, check: Callable[[Sequence[Guard]], object]) -> None:
        """Reject any layers, now or from a reload, for which `check` raises `ConfigError`."""
        with self._registry.lock:
            if self._layers is not None:
                check(self._layers)
            self._checks.append(check)

    def layers(self) -> Sequence[Guard]:
        while (bound := self._layers) is None:
            self._registry._bind(self)
        return bound

    def check_function(self, fn: Fn, shape: Shape) -> None:
        # Until the policies are known, only the fallback can be checked. `_resolve` does the rest.
        for layer in self._layers or self.members:
            layer.check_function(fn, shape)

    def _resolve(self, policy_set: PolicySet) -> tuple[Guard, ...]:
        """Return the layers in `policy_set`. Raises if they cannot guard a decorated function."""
        policies = policy_set.chain(self._name, self._kinds)
        for guarded in self._functions:
            for policy in policies:
                policy.check_function(guarded.__wrapped__, shape_of(guarded.__wrapped__))
        layers = (*self.members, *policies)
        for check in self._checks:
            check(layers)
        return layers

    def _rebind(self, layers: tuple[Guard, ...] | None) -> None:
        if layers != self._layers:
            self._layers = layers
            for pipeline in (self, *self._outer_pipelines):
                pipeline.relink()


def checked_name(name: object) -> str:
    """Return `name` if it is a valid name for a policy. Otherwise raise."""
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
