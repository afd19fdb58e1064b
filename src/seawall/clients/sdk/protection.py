"""The arguments of `protect` for one SDK client."""

from collections.abc import Sequence

from seawall.clients.sdk.tokens import TokenLimit
from seawall.core.guard import Guard
from seawall.policies.pipeline import Pipeline
from seawall.policies.timelimiter.policy import TimeLimiter


class Protection:
    """The policies of one SDK client, and its token limit."""

    __slots__ = ("_metered", "pause_up_to", "policies", "tokens")

    def __init__(self, policies: Guard, tokens: object, pause_up_to: float | None) -> None:
        self.policies, self.pause_up_to = policies, pause_up_to
        self.tokens = None if tokens is None else TokenLimit(tokens)
        # The layers of the policies, and the guard that was built from them and the token limit.
        self._metered: tuple[Sequence[Guard], Guard] | None = None

    def with_tokens(self, tokens: TokenLimit) -> Guard:
        """Return the policies with the token limit among them, for a request that uses tokens."""
        # Reloading the configuration can change the layers that a name stands for.
        layers, cached = self.policies.layers(), self._metered
        if cached is None or (cached[0] is not layers and cached[0] != layers):
            at = _place_for_tokens(layers)
            cached = self._metered = layers, Pipeline(*layers[:at], tokens, *layers[at:])
        return cached[1]


def _place_for_tokens(layers: Sequence[Guard]) -> int:
    """Innermost, so that each attempt reserves, and only after the other policies admit it.

    But it is outside the time limit of an attempt. Otherwise a wait for tokens would make the
    attempt time out, and the breaker would blame the provider.
    """
    repeating = [index for index, layer in enumerate(layers) if layer.repeats_calls]
    inside = range(repeating[-1] + 1, len(layers)) if repeating else ()
    return next((index for index in inside if isinstance(layers[index], TimeLimiter)), len(layers))
