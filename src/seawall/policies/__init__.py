"""The policies that guard a call."""

from seawall.core.states import State
from seawall.policies.breaker.policy import CircuitBreaker
from seawall.policies.breaker.settings import SlidingWindowType
from seawall.policies.bulkhead import Bulkhead
from seawall.policies.fallback import Fallback
from seawall.policies.limiter.policy import RateLimiter
from seawall.policies.limiter.settings import Algorithm
from seawall.policies.pipeline import Pipeline
from seawall.policies.retry.attempts import Attempt
from seawall.policies.retry.policy import Retry
from seawall.policies.thread_pool import ThreadPoolBulkhead
from seawall.policies.timelimiter.policy import TimeLimiter

__all__ = [
    "Algorithm",
    "Attempt",
    "Bulkhead",
    "CircuitBreaker",
    "Fallback",
    "Pipeline",
    "RateLimiter",
    "Retry",
    "SlidingWindowType",
    "State",
    "ThreadPoolBulkhead",
    "TimeLimiter",
]
