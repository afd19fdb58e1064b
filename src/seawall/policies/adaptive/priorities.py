"""The priority of a call, which decides which calls an `AdaptiveBulkhead` rejects first.

Users write `with seawall.priority("low"):` around work that can wait. The bulkhead reads the level
from the context variable `CURRENT`, and lets lower levels fill less of its limit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum

from seawall.core.context import using
from seawall.core.settings import Choice


class Priority(StrEnum):
    """The importance of a call to an `AdaptiveBulkhead`, most important first."""

    CRITICAL = "critical"
    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


CURRENT: ContextVar[Priority] = ContextVar("seawall.priority", default=Priority.NORMAL)


@contextmanager
def priority(level: Priority | str) -> Iterator[None]:
    """Give this priority to the calls made in a `with` block, and in the tasks that it starts."""
    with using(CURRENT, Choice(*Priority).check("priority", level)):
        yield
