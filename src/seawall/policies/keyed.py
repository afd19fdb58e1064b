"""`KeyedPolicy`: the base of a breaker or a bulkhead that has separate state for each key.

A key is, for example, a tenant or a host. `policy.for_key("acme")` returns a view for one fixed
key. `policy.keyed_by(function)` returns a view that computes the key from each call's arguments.
Both views can decorate functions, as the policy itself can.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from seawall.core.clock import Clock
from seawall.core.errors import ConfigError
from seawall.core.events import Event, Listener, Unsubscribe
from seawall.core.gate import Gate
from seawall.core.guard import Guard
from seawall.core.policy import Policy, PolicySettings
from seawall.core.shapes import Shape
from seawall.core.wrappers import CompiledChain

S = TypeVar("S", bound=PolicySettings)


class KeyedPolicy(Gate, Generic[S]):
    """A view of `policy` for a fixed `key`, or for the key that `key_of` gives for each call.

    The view has no state of its own, so it is cheap to make one for each call.
    """

    __slots__ = ("chain_refs", "key", "key_of", "policy")

    # Only `admit` sees a call's arguments. This returns `None`, without the cost of a frame.
    try_admit: Any = staticmethod(type(None))

    def __init__(
        self, policy: Policy[S], key: Hashable, key_of: Callable[..., Hashable] | None
    ) -> None:
        self.policy, self.key, self.key_of = policy, key, key_of
        self.chain_refs = {}

    @property
    def name(self) -> str:
        """The policy's name. The key is left out, because keys are often secrets."""
        return self.policy.name

    @property
    def settings(self) -> S:
        """The policy's settings, which all of its keys follow."""
        return self.policy.settings

    @property
    def clock(self) -> Clock:
        """The policy's clock."""
        return self.policy.clock

    def subscribe(self, listener: Listener, /, *types: type[Event]) -> Unsubscribe:
        """Listen to the events of the whole policy."""
        return self.policy.subscribe(listener, *types)

    def fixed_key(self) -> Hashable:
        """Return the key of a view from `for_key`, or raise `ConfigError`."""
        if self.key_of is not None:
            raise ConfigError(f"this needs one key of {self.policy.title}: use for_key(key)")
        return self.key

    def compile_chain(self, shape: Shape, rest: Sequence[Guard]) -> CompiledChain:
        """Skip the shortcut that `Gate` sets up, because `try_admit` never admits a call here."""
        return Guard.compile_chain(self, shape, rest)

    def __repr__(self) -> str:
        return f"<view of {self.policy!r}>"
