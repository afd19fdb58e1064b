"""The policies: objects that guard a call, such as `Retry`, `CircuitBreaker` and `Bulkhead`.

Users import these names from `seawall`. Each policy has a folder, in which `policy.py` is the place
to start. `shared/` lets processes share a policy through a database.
"""

from seawall.core.orm.errors import OutsideTransaction
from seawall.policies.adaptive.policy import AdaptiveBulkhead
from seawall.policies.adaptive.priorities import Priority, priority
from seawall.policies.breaker.policy import CircuitBreaker
from seawall.policies.breaker.settings import SlidingWindowType
from seawall.policies.breaker.state import State
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.bulkhead.policy import Bulkhead
from seawall.policies.chaos.policy import Chaos, InjectedFault
from seawall.policies.fallback import Fallback
from seawall.policies.hedge.policy import Hedge
from seawall.policies.last_good.policy import LastGood
from seawall.policies.limiter.policy import RateLimiter
from seawall.policies.limiter.settings import Algorithm
from seawall.policies.pipeline import Pipeline
from seawall.policies.retry.attempts import Attempt
from seawall.policies.retry.policy import Retry
from seawall.policies.shared.settings import OnStoreError
from seawall.policies.standard import standard
from seawall.policies.thread_pool.policy import ThreadPoolBulkhead
from seawall.policies.timelimiter.policy import TimeLimiter

__all__ = [
    "AdaptiveBulkhead",
    "Algorithm",
    "Attempt",
    "Bulkhead",
    "Chaos",
    "CircuitBreaker",
    "Fallback",
    "Hedge",
    "InjectedFault",
    "LastGood",
    "OnStoreError",
    "OutsideTransaction",
    "Pipeline",
    "Priority",
    "RateLimiter",
    "Retry",
    "RetryBudget",
    "SlidingWindowType",
    "State",
    "ThreadPoolBulkhead",
    "TimeLimiter",
    "priority",
    "standard",
]
