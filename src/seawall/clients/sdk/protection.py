"""`Protection`: what `protect` (`clients/protection.py`) was given for one SDK client.

The SDKs are openai, anthropic, boto3 and grpc. Each call (`call.py`) reads its policies from here.
"""

from collections.abc import Sequence
from typing import cast

from seawall.clients.sdk.budgets import Budget
from seawall.clients.sdk.spares import Spare
from seawall.clients.sdk.tokens import TokenLimit
from seawall.core.guard import Guard
from seawall.policies.fallback import Fallback
from seawall.policies.last_good.policy import LastGood
from seawall.policies.limiter.quota import Quota
from seawall.policies.pipeline import LateBoundPipeline, Pipeline
from seawall.policies.timelimiter.policy import TimeLimiter


class Protection:
    """The policies of one SDK client, its rate limits on LLM tokens, and its spare.

    `tokens` has the limiter that matches the provider's own limit, and `budget` has the user's
    budgets. Calls count their tokens if `tokens` is not `None`, even if it has no layer.
    """

    __slots__ = (
        *("_for_spare", "_metered", "_split", "_spent_outside"),
        *("budget", "fixed_metered", "pause_up_to", "policies", "spare", "tokens"),
    )

    def __init__(
        self,
        policies: Guard,
        tokens: Guard | None,
        pause_up_to: float | None,
        budget: Guard | None = None,
        spare: Spare | None = None,
    ) -> None:
        self.policies, self.budget, self.spare = policies, budget, spare
        self.tokens = Pipeline() if tokens is None and budget is not None else tokens
        #: The most seconds that a `Retry-After` pauses the rate limiters for. `None`: no pause.
        self.pause_up_to = pause_up_to
        # For a spare: the names of the budgets that the clients before it charge.
        self._spent_outside: frozenset[str] = frozenset()
        # What three methods have built, each with the layers that it was built from. Reloading the
        # configuration can change the layers that a name stands for.
        self._metered: tuple[object, tuple[Guard, TokenLimit | None]] | None = None
        self._split: tuple[object, tuple[Protection, Protection]] | None = None
        self._for_spare: tuple[object, Protection] | None = None
        #: What `with_tokens` returns, once it has run, if no layer can change.
        self.fixed_metered: tuple[Guard, TokenLimit | None] | None = None

    def with_tokens(self, tokens: Guard) -> tuple[Guard, TokenLimit | None]:
        """Return the policies with the budgets and the provider's limit in them, and that limit."""
        budgets = () if self.budget is None else self.budget.layers()
        layers, limiters, _ = sources = self.policies.layers(), tokens.layers(), budgets
        cached = self._metered
        if cached is None or cached[0] != sources:
            limits = [TokenLimit(cast(Quota, each)) for each in limiters]
            outside, inside = _split_at_fallbacks(layers)
            at = _place_for_tokens(inside)
            budgets = [Budget(cast(Quota, each)) for each in budgets]
            guard = Pipeline(*outside, *budgets, *inside[:at], *limits, *inside[at:])
            cached = self._metered = sources, (guard, limits[0] if limits else None)
            if not any(map(_can_change, (self.policies, tokens, self.budget))):
                self.fixed_metered = cached[1]
        return cached[1]

    def split(self) -> tuple["Protection", "Protection"]:
        """Return the part that is around a fail-over, and the part for this client alone."""
        layers, cached = self.policies.layers(), self._split
        if cached is None or cached[0] != layers:
            outside, inside = _split_at_fallbacks(layers)
            around = Protection(Pipeline(*outside), None, None, self.budget)
            alone = Protection(Pipeline(*inside), self.tokens, self.pause_up_to)
            cached = self._split = layers, (around, alone)
        return cached[1]

    def for_spare(self, own: "Protection") -> "Protection":
        """Return the spare's `own` protection, changed for a call that fails over from here.

        It counts tokens for the budgets of this one, and does not charge them a second time.
        """
        sources, cached = (own, self._budgets(), own._budgets()), self._for_spare
        if cached is None or cached[0] != sources:
            spent = self._spent_outside.union(each.limiter.name for each in self._budgets())
            others = [each for each in own._budgets() if each.limiter.name not in spent]
            tokens = Pipeline() if own.tokens is None and spent else own.tokens
            budget = Pipeline(*others) if others else None
            changed = Protection(own.policies, tokens, own.pause_up_to, budget, own.spare)
            changed._spent_outside = spent
            cached = self._for_spare = sources, changed
        return cached[1]

    def _budgets(self) -> Sequence[Quota]:
        return () if self.budget is None else cast(Sequence[Quota], self.budget.layers())


def _can_change(guard: Guard | None) -> bool:
    """Whether any layer of `guard` comes from the configuration."""
    has_late_members = isinstance(guard, Pipeline) and bool(guard.late_members)
    return has_late_members or isinstance(guard, LateBoundPipeline)


def _split_at_fallbacks(layers: Sequence[Guard]) -> tuple[Sequence[Guard], Sequence[Guard]]:
    """Split `layers` after the innermost fallback. The budgets and the fail-over go there.

    So a fallback's answer costs no tokens, and is used only after the spare has failed too.
    """
    ends = (at + 1 for at, each in enumerate(layers) if isinstance(each, Fallback | LastGood))
    end = max(ends, default=0)
    return layers[:end], layers[end:]


def _place_for_tokens(layers: Sequence[Guard]) -> int:
    """Return the index in `layers` at which to insert the token limits.

    They go innermost, so that each attempt reserves tokens only after the other policies admit it.
    But they stay outside a time limiter that is inside the last retry or hedge. Otherwise a wait
    for tokens could time the attempt out, and the breaker would count that against the provider.
    """
    repeating = [index for index, layer in enumerate(layers) if layer.repeats_calls]
    inside = range(repeating[-1] + 1, len(layers)) if repeating else ()
    return next((index for index in inside if isinstance(layers[index], TimeLimiter)), len(layers))
