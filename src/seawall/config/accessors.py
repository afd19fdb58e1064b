"""The typed shortcuts of `Registry`, such as `registry.retry("payments")`.

A `Registry` holds the policies that configuration files describe. Each method here calls
`Registry.get` for one class of policy, so that editors know the type of the result.
"""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

from seawall.core.policy import Policy
from seawall.policies import (
    AdaptiveBulkhead,
    Bulkhead,
    Chaos,
    CircuitBreaker,
    Hedge,
    LastGood,
    RateLimiter,
    Retry,
    RetryBudget,
    ThreadPoolBulkhead,
    TimeLimiter,
)

P = TypeVar("P", bound=Policy[Any])


class Accessors(ABC):
    """The base class of `Registry` that adds a typed shortcut to `get` for each built-in kind."""

    @abstractmethod
    def get(self, kind: type[P], name: str) -> P:
        """The policy of this kind and name."""

    def retry(self, name: str) -> Retry:
        """The retry of this name."""
        return self.get(Retry, name)

    def circuit_breaker(self, name: str) -> CircuitBreaker:
        """The circuit breaker of this name."""
        return self.get(CircuitBreaker, name)

    def rate_limiter(self, name: str) -> RateLimiter:
        """The rate limiter of this name."""
        return self.get(RateLimiter, name)

    def bulkhead(self, name: str) -> Bulkhead:
        """The bulkhead of this name."""
        return self.get(Bulkhead, name)

    def thread_pool_bulkhead(self, name: str) -> ThreadPoolBulkhead:
        """The thread-pool bulkhead of this name."""
        return self.get(ThreadPoolBulkhead, name)

    def time_limiter(self, name: str) -> TimeLimiter:
        """The time limiter of this name."""
        return self.get(TimeLimiter, name)

    def retry_budget(self, name: str) -> RetryBudget:
        """The retry budget of this name."""
        return self.get(RetryBudget, name)

    def hedge(self, name: str) -> Hedge:
        """The hedge of this name."""
        return self.get(Hedge, name)

    def adaptive_bulkhead(self, name: str) -> AdaptiveBulkhead:
        """The adaptive bulkhead of this name."""
        return self.get(AdaptiveBulkhead, name)

    def last_good(self, name: str) -> LastGood:
        """The last-good fallback of this name."""
        return self.get(LastGood, name)

    def chaos(self, name: str) -> Chaos:
        """The chaos policy of this name."""
        return self.get(Chaos, name)
