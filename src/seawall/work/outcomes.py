"""Counts the runs that ended and the jobs that died in this process, for its metrics.

A store cannot give these totals, because it deletes old runs and retries dead jobs.
"""

import threading
from collections import Counter

from seawall.core.fork import call_after_fork

_counts: Counter[tuple[str, str, str]] = Counter()
_lock = threading.Lock()


@call_after_fork
def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


def count(kind: str, name: str, outcome: str) -> None:
    """Count one committed `outcome` of the queue or workflow `name`, as `kind` says."""
    with _lock:
        _counts[kind, name, outcome] += 1


def totals() -> dict[tuple[str, str, str], int]:
    """Return the counts by kind, name and outcome."""
    with _lock:
        return dict(_counts)
