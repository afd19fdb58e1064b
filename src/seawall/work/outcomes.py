"""Counts the workflow runs that ended, and the jobs that failed for good, in this process.

Workers call `count`, and `telemetry/attempts.py` exports the totals as metrics. The database cannot
give these totals, because old runs are deleted and failed jobs can be retried.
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
    """Add one to the total of `outcome`, for the `queue` or `workflow` (`kind`) called `name`."""
    with _lock:
        _counts[kind, name, outcome] += 1


def totals() -> dict[tuple[str, str, str], int]:
    """Return the counts by kind, name and outcome."""
    with _lock:
        return dict(_counts)
