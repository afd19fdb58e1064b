"""Counts the runs that ended and the jobs that died in this process, for its metrics.

A store cannot give these totals, because it deletes old runs and retries dead jobs.
"""

import threading
from collections import Counter

from seawall.core.fork import register_after_fork


class _Totals:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str, str]] = Counter()
        self.after_fork()
        register_after_fork(self)

    def after_fork(self) -> None:
        self.lock = threading.Lock()


_totals = _Totals()


def count(kind: str, name: str, outcome: str) -> None:
    """Count one committed `outcome` of the queue or workflow `name`, as `kind` says."""
    with _totals.lock:
        _totals.counts[kind, name, outcome] += 1


def totals() -> dict[tuple[str, str, str], int]:
    """Return the counts by kind, name and outcome."""
    with _totals.lock:
        return dict(_totals.counts)
