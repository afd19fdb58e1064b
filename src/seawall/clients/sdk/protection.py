"""`Protection`: what `protect` (`clients/protection.py`) was given for one SDK client.

The SDKs are openai, anthropic, boto3 and grpc. Each call (`call.py`) reads its policies from here.
"""

from collections.abc import Sequence
from typing import cast

from seawall.clients.sdk.tokens import TokenLimit
from seawall.core.guard import Guard
from seawall.policies.limiter.quota import Quota
from seawall.policies.pipeline import Pipeline
from seawall.policies.timelimiter.policy import TimeLimiter


class Protection:
    """The policies of one SDK client, and its rate limits on LLM tokens.

    The layers of `tokens` are rate limiters. The first one matches the provider's own limit.
    """

    __slots__ = ("_metered", "pause_up_to", "policies", "tokens")

    def __init__(self, policies: Guard, tokens: Guard | None, pause_up_to: float | None) -> None:
        self.policies, self.tokens = policies, tokens
        #: The most seconds that a `Retry-After` pauses the rate limiters for. `None`: no pause.
        self.pause_up_to = pause_up_to
        # The layers of the policies and of `tokens`, and what `with_tokens` has built from them.
        self._metered: tuple[object, tuple[Guard, TokenLimit]] | None = None

    def with_tokens(self, tokens: Guard) -> tuple[Guard, TokenLimit]:
        """Return the policies with the token limits among them, and the provider's limit."""
        # Reloading the configuration can change the layers that a name stands for.
        layers, limiters = sources = self.policies.layers(), tokens.layers()
        cached = self._metered
        if cached is None or cached[0] != sources:
            at = _place_for_tokens(layers)
            limits = [
                TokenLimit(cast(Quota, each), is_providers=index == 0)
                for index, each in enumerate(limiters)
            ]
            guard = Pipeline(*layers[:at], *limits, *layers[at:])
            cached = self._metered = sources, (guard, limits[0])
        return cached[1]


def _place_for_tokens(layers: Sequence[Guard]) -> int:
    """Return the index in `layers` at which to insert the token limits.

    They go innermost, so that each attempt reserves tokens only after the other policies admit it.
    But they stay outside a time limiter that is inside the last retry or hedge. Otherwise a wait
    for tokens could time the attempt out, and the breaker would count that against the provider.
    """
    repeating = [index for index, layer in enumerate(layers) if layer.repeats_calls]
    inside = range(repeating[-1] + 1, len(layers)) if repeating else ()
    return next((index for index in inside if isinstance(layers[index], TimeLimiter)), len(layers))
