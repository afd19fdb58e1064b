"""Tells whether a policy can be dropped, and built again later, without changing any decision.

The HTTP clients have policies for each host, and call `is_idle` to evict those of hosts that they
no longer call. For example, a rate limiter is idle when all its permits are back.

`AUTOMATIC` is the breaker states that no operator has set: closed, open and half-open.

See `core/guard.py` for *layer*.
"""

from seawall.core.durations import nanos
from seawall.core.guard import Guard
from seawall.policies.adaptive.policy import AdaptiveBulkhead
from seawall.policies.breaker.policy import CircuitBreaker
from seawall.policies.breaker.state import AUTOMATIC, State
from seawall.policies.bulkhead.policy import Bulkhead
from seawall.policies.keyed import KeyedPolicy
from seawall.policies.limiter.quota import Quota
from seawall.policies.thread_pool.policy import ThreadPoolBulkhead


def is_idle(layer: Guard, unused_for: int) -> bool:
    """Whether `layer` can be dropped. Its last call ended `unused_for` nanoseconds ago.

    This never sends a request to a store.
    """
    if isinstance(layer, KeyedPolicy):
        layer = layer.policy
    if isinstance(layer, Quota):
        limiter = layer.limiter
        if limiter.store is not None:
            return True
        usage = limiter.metrics
        full = usage.available_permissions >= limiter.settings.limit_for_period
        return full and not (usage.seconds_to_wait or usage.keys)
    if getattr(layer, "store", None) is not None:
        return True
    if isinstance(layer, CircuitBreaker):
        return _breaker_is_idle(layer, unused_for)
    # Work that was abandoned keeps its permit after its call has ended.
    if isinstance(layer, Bulkhead):
        permits = layer.metrics
        is_free = permits.available_concurrent_calls >= permits.max_allowed_concurrent_calls
        return is_free and not permits.keys
    if isinstance(layer, AdaptiveBulkhead):
        return not layer.metrics.running_calls
    if isinstance(layer, ThreadPoolBulkhead):
        return not layer.metrics.active_thread_count
    return True


def _breaker_is_idle(breaker: CircuitBreaker, unused_for: int) -> bool:
    """Whether the breaker has no failures to remember, or has been unused for its open wait."""
    if not {breaker.state, *breaker.open_keys().values()}.issubset(AUTOMATIC):
        return False
    window = breaker.metrics
    # The metrics do not show the windows of keys, so any key may have failures.
    if breaker.state is State.CLOSED and not (
        window.failed_calls or window.slow_calls or window.keys
    ):
        return True
    # After this time the breaker would admit calls again. A host that is gone must be evicted.
    return unused_for > nanos(breaker.settings.wait_duration_in_open_state)
