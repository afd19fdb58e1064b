"""Reads Resilience4j configuration, and builds named policies from it.

Users call `seawall.configure("application.yml")` or create a `Registry`, and then decorate
functions with `@seawall.protect("name")`. A *registry* holds the policies by kind (such as retry)
and name. Files follow Spring Boot's rules, so Java and Python services can share one.

The steps, in order: `sources` reads files, mappings and servers into flat entries. `merge`
groups the entries by kind and name. `configuration` converts the values and applies inheritance.
`policy_set` builds the policies. `registry` holds the current set and replaces it on a reload.
"""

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
