"""Health checks of seawall's own parts: breakers, rate limiters, queues, schedules and the store.

Users reach them as `seawall.checks.breakers(...)` and so on. Each public function builds a check.

See `__init__.py` for *check* and `mark_external`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from seawall.config import Registry
from seawall.core.durations import SECOND, DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.policy import Policy
from seawall.core.settings import Duration, Instance, Integer
from seawall.health.builtin import mark_external
from seawall.health.check import CheckFunction
from seawall.health.results import CheckFailed, Degraded
from seawall.policies import CircuitBreaker, RateLimiter
from seawall.policies.breaker.state import State
from seawall.stores import Store
from seawall.stores.sql import require_durable
from seawall.work import Queue
from seawall.work.jobs.records import stats_of
from seawall.work.schedules.records import list_schedules

P = TypeVar("P", bound=Policy[Any])


def breakers(*sources: CircuitBreaker | Registry) -> CheckFunction:
    """Return a check that is degraded while one of these breakers is open or half-open.

    A registry stands for all of its breakers. The check fails if an open breaker has
    `allow_health_indicator_to_fail`. It makes no call through a breaker.
    """
    find = _finder(CircuitBreaker, sources)

    def check() -> dict[str, Any]:
        states = {breaker: breaker.state for breaker in find()}
        details = {"states": {breaker.name: state for breaker, state in states.items()}}
        rejecting = (State.OPEN, State.HALF_OPEN, State.FORCED_OPEN)
        if unhealthy := [each for each in states if states[each] in rejecting]:
            error_class = _error_class([each for each in unhealthy if states[each] is State.OPEN])
            raise error_class(
                ", ".join(f"{each.name} is {states[each]}" for each in unhealthy), **details
            )
        return details

    return mark_external(check)


def limiters(*sources: RateLimiter | Registry) -> CheckFunction:
    """Return a check that is degraded while one of these rate limiters would reject a call.

    A registry stands for all of its limiters. The check fails if such a limiter has
    `allow_health_indicator_to_fail`. It takes no permit.
    """
    find = _finder(RateLimiter, sources)

    def check() -> dict[str, Any]:
        read = {limiter: limiter.metrics for limiter in find()}
        available = {each.name: metrics.available_permissions for each, metrics in read.items()}
        if full := [e for e in read if read[e].seconds_to_wait > e.settings.timeout_duration]:
            problem = ", ".join(f"{each.name} has no permits" for each in full)
            raise _error_class(full)(problem, availablePermissions=available)
        return {"availablePermissions": available}

    return mark_external(check)


def backlog(
    queue: Queue,
    *,
    max_depth: int | None = None,
    max_age: DurationLike | None = "5m",
    max_dead: int | None = None,
) -> CheckFunction:
    """Return a check that fails when a queue falls behind.

    `max_depth` limits the jobs that are ready, and `max_dead` the dead jobs. `max_age` limits how
    long the oldest ready job has been due. `None` turns a limit off.
    """
    Instance(Queue).check("queue", queue)
    for name, limit in (("max_depth", max_depth), ("max_dead", max_dead)):
        if limit is not None:
            Integer(0).check(name, limit)
    age_limit = None if max_age is None else Duration().check("max_age", max_age)

    def check() -> dict[str, Any]:
        stats = stats_of(queue.store, queue.name)
        age = stats.oldest_age or 0
        details = {"ready": stats.ready, "dead": stats.dead, "oldestAgeSeconds": round(age, 3)}
        if max_depth is not None and stats.ready > max_depth:
            raise CheckFailed(f"{stats.ready} jobs are ready, over {max_depth}", **details)
        if age_limit is not None and age > age_limit:
            waited = describe(nanos(age) // SECOND * SECOND or nanos(age))
            raise CheckFailed(f"the oldest job has been due for {waited}", **details)
        if max_dead is not None and stats.dead > max_dead:
            raise CheckFailed(f"{stats.dead} jobs are dead, over {max_dead}", **details)
        return details

    return mark_external(check)


def schedules(
    store: Store, *, max_delay: DurationLike = "1m", max_skipped: int | None = None
) -> CheckFunction:
    """Return a check that fails when a schedule in `store` is overdue by more than `max_delay`.

    It also fails when a schedule has skipped more than `max_skipped` ticks in a row, because its
    last job is unfinished. Paused schedules do not count.
    """
    durable = require_durable(store, "a schedule")
    delay_limit = Duration(1).check("max_delay", max_delay)
    skip_limit = math.inf if max_skipped is None else Integer(0).check("max_skipped", max_skipped)

    def check() -> dict[str, Any]:
        active = [each for each in list_schedules(durable) if not each.paused]
        overdue = [each for each in active if each.overdue > delay_limit]
        stuck = [each for each in active if each.skipped > skip_limit]
        details = {"schedules": len(active), "overdue": len(overdue), "stuck": len(stuck)}
        if worst := max(overdue, key=lambda each: each.overdue, default=None):
            late = describe(nanos(worst.overdue) // SECOND * SECOND or nanos(worst.overdue))
            raise CheckFailed(f"schedule {worst.name!r} is overdue by {late}", **details)
        if worst := max(stuck, key=lambda each: each.skipped, default=None):
            raise CheckFailed(
                f"schedule {worst.name!r} has skipped {worst.skipped} ticks", **details
            )
        return details

    return mark_external(check)


def store(store: Store) -> CheckFunction:
    """Return a check that fails unless the store is reachable and writable."""
    if not isinstance(store, Store):
        raise ConfigError("checks.store takes what seawall.connect returns")

    def check() -> dict[str, Any]:
        store.ping()
        return {"engine": store.engine, "namespace": store.namespace}

    return mark_external(check)


def _finder(kind: type[P], sources: tuple[P | Registry, ...]) -> Callable[[], list[P]]:
    """Return a function that lists the policies. A registry may gain more of them later."""
    if not sources or not all(isinstance(each, (kind, Registry)) for each in sources):
        raise ConfigError(f"this check takes one or more of {kind.__name__} and Registry")
    return lambda: [
        policy
        for source in sources
        for policy in (source.policies(kind) if isinstance(source, Registry) else [source])
    ]


def _error_class(policies: list[Any]) -> type[CheckFailed]:
    """Return `CheckFailed` if one of these policies may fail the report, or else `Degraded`."""
    fails = any(each.settings.allow_health_indicator_to_fail for each in policies)
    return CheckFailed if fails else Degraded
