"""What a breaker knows of the overrides that hold it."""

from contextvars import ContextVar

from seawall.policies.breaker.state import State

# True while a registry builds a breaker, which it then holds to the overrides itself.
built_by_registry = ContextVar("seawall_built_by_registry", default=False)

_RESTORED = (State.DISABLED, State.FORCED_OPEN, State.METRICS_ONLY)


class OverrideState:
    """The state that each holder asks for, and the one to go `back_to` when all have let go.

    A breaker has several holders if it is in two registries, or in one that lacks its store.
    """

    def __init__(self, before: State) -> None:
        self.back_to = before if before in _RESTORED else State.CLOSED
        self.states: dict[object, State] = {}

    @property
    def state(self) -> State:
        """The newest holder's, so that two who disagree do not take turns for ever."""
        return next(reversed(self.states.values()))
