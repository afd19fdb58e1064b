"""`Pipeline`: combines several policies, so that they can be applied as one.

`Pipeline(retry, breaker)` runs the retry around the breaker, and the breaker around the function.

- The *members* are the guards that the pipeline was given. The *layers* are the single policies
  that those members stand for at this moment.
- A *late-bound* member, such as `seawall.protect("pay")`, takes its layers from configuration. They
  can change at a reload, and the pipelines around it are then *relinked* (rebuilt).
"""

from collections.abc import Sequence

from seawall.core.guard import F, Guard
from seawall.core.shapes import Fn, Shape
from seawall.policies.fallback import Fallback, FallbackLike


class Pipeline(Guard):
    """Combines policies into one guard. The first is outermost, and `fallback` surrounds them all.

    A member that refers to a name in the configuration is resolved on first use, and follows
    reloads.
    """

    __slots__ = ("__weakref__", "chain_refs", "late_members", "members")

    def __init__(self, *policies: Guard, fallback: FallbackLike | None = None) -> None:
        for policy in policies:
            if not isinstance(policy, Guard):
                raise TypeError(f"a pipeline is made of policies, not of a {type(policy).__name__}")
        self.chain_refs = {}
        outer = () if fallback is None else (Fallback(fallback),)
        parts = (each._parts() if isinstance(each, Pipeline) else (each,) for each in policies)
        self.members: tuple[Guard, ...] = (*outer, *(it for each in parts for it in each))
        self.late_members = tuple(
            each for each in self.members if isinstance(each, LateBoundPipeline)
        )
        for each in self.late_members:
            each.add_outer_pipeline(self)

    def __call__(self, fn: F, /) -> F:
        """Decorate a function, method, coroutine function or generator."""
        guarded = super().__call__(fn)
        if not isinstance(guarded, staticmethod | classmethod):
            for each in self._late_parts():
                # A late-bound member has only a weak reference to this pipeline, so the function
                # keeps it alive.
                guarded.__dict__["_seawall_guard"] = self
                each.register_function(guarded)
        return guarded

    @property
    def policies(self) -> tuple[Guard, ...]:
        """The policies, outermost first, without the fallback."""
        return tuple(layer for layer in self.layers() if not isinstance(layer, Fallback))

    def _parts(self) -> Sequence[Guard]:
        """Return the members that an outer pipeline gets when it includes this one."""
        return self.members

    def _late_parts(self) -> list["LateBoundPipeline"]:
        return [each for each in self._parts() if isinstance(each, LateBoundPipeline)]

    def layers(self) -> Sequence[Guard]:
        if not self.late_members:
            return self.members
        return tuple(layer for member in self.members for layer in member.layers())

    def check_function(self, fn: Fn, shape: Shape) -> None:
        for member in self.members:
            member.check_function(fn, shape)

    def __repr__(self) -> str:
        shown = (each for each in self.members if not isinstance(each, Fallback))
        return f"Pipeline({', '.join(map(repr, shown))})"


class LateBoundPipeline(Pipeline):
    """A pipeline whose layers may not be known yet, and may change. The registry subclasses it."""

    __slots__ = ()

    def _parts(self) -> Sequence[Guard]:
        return (self,)

    def add_outer_pipeline(self, outer: Pipeline) -> None:
        """Relink `outer` whenever the layers change."""
        raise NotImplementedError

    def register_function(self, guarded: Fn) -> None:
        """Remember a decorated function, so that new layers are checked against it."""
        raise NotImplementedError
