"""Reading Resilience4j configuration, and the registry of policies built from it."""

from seawall.config.default import (
    adaptive_bulkhead,
    bulkhead,
    chaos,
    circuit_breaker,
    configure,
    default_registry,
    hedge,
    last_good,
    protect,
    rate_limiter,
    retry,
    thread_pool_bulkhead,
    time_limiter,
)
from seawall.config.registry import Registry
from seawall.config.server import ConfigServer

__all__ = [
    "ConfigServer",
    "Registry",
    "adaptive_bulkhead",
    "bulkhead",
    "chaos",
    "circuit_breaker",
    "configure",
    "default_registry",
    "hedge",
    "last_good",
    "protect",
    "rate_limiter",
    "retry",
    "thread_pool_bulkhead",
    "time_limiter",
]
