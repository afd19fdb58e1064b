"""The health check of this process's workers, which run queued jobs and workflow steps.

`Health` adds it by itself in a process that has a worker. Users can also add
`seawall.checks.workers()`.

- A *source* is a queue or a workflow that a worker serves.
- A worker is *stalled* if none of its slots becomes free, or its event loop is blocked.

See `__init__.py` for *check*.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from seawall.core.durations import DurationLike, describe, nanos
from seawall.core.settings import Duration
from seawall.core.wording import counted
from seawall.health.check import CheckFunction
from seawall.health.results import CheckFailed, Degraded
from seawall.work.execution import WorkerStatus, worker_statuses


def workers(*, max_age: DurationLike | None = None) -> CheckFunction:
    """Return a check of this process's workers. It is degraded by a hung attempt or a stall.

    It fails when hung attempts stop a worker from taking work, or when an attempt has run for
    longer than `max_age`. A restart fixes both, so the check may be part of liveness.
    """
    limit = None if max_age is None else Duration(1).check("max_age", max_age)
    return lambda: evaluate_workers(worker_statuses(), limit)


def evaluate_workers(
    statuses: Sequence[WorkerStatus], max_age: float | None = None
) -> dict[str, Any]:
    """Return the check's details, or raise `Degraded` or `CheckFailed`."""
    sources = [
        (f"{source.kind} {source.name!r}", source) for each in statuses for source in each.sources
    ]
    hung: Counter[str] = Counter()
    for title, source in sources:
        hung[title] += source.hung
    stalled = sum(each.stalled for each in statuses)
    details = {
        "workers": len(statuses),
        "stalled": stalled,
        "running": sum(each.running for each in statuses),
        "hung": hung.total(),
    }
    for title, source in sources:
        if not source.accepting:
            raise CheckFailed(f"so many attempts of {title} hang that no more start", **details)
        if max_age is not None and source.oldest_seconds > max_age:
            age = describe(nanos(max_age))
            raise CheckFailed(f"an attempt of {title} has run for over {age}", **details)
    problems = [f"{title} has {counted(it, 'hung attempt')}" for title, it in hung.items() if it]
    if stalled:
        problems.append(counted(stalled, "stalled worker"))
    if problems:
        raise Degraded(", ".join(problems), **details)
    return details
