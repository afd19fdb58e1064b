"""What the policies that take a `store` have in common."""

from typing import Any, Self, TypeVar, cast

from seawall.core.clock import Clock
from seawall.core.errors import ConfigError
from seawall.core.policy import Policy
from seawall.policies.shared.settings import SharedSettings

S = TypeVar("S", bound=SharedSettings)


class Shareable(Policy[S]):
    """A policy that, given a store, is built as its shared subclass instead."""

    __slots__ = ()

    def __new__(cls, *_: Any, store: object = None, **__: Any) -> Self:
        if store is None or "_shared_type" not in vars(cls):
            return super().__new__(cls)
        return cast(Self, super().__new__(cls._shared_type()))

    def __init__(self, name: str, store: object, clock: Clock | None, settings: Any) -> None:
        # The shared subclass keeps the store to itself. Any other would ignore it.
        if store is not None:
            raise ConfigError(
                f"{type(self).__name__} is a subclass of a policy, so it takes no store"
            )
        super().__init__(name, clock, settings)

    @property
    def store(self) -> Any:
        """The store through which processes share this policy, or `None`."""
        return None

    @staticmethod
    def _shared_type() -> type[Any]:
        """Imports the shared subclass, which a local policy has no need of."""
        raise NotImplementedError
