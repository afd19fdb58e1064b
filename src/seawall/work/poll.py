"""Waits for a change in the database, by repeating a query with growing pauses.

`Job.result` and `Run.wait` use `poll_until`. Code that only has to try again uses `pauses`. Times
are in nanoseconds. In a test, the wait can move the database's clock forward (`time_skipping.py`).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from seawall.core import classify
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.deadline import within_deadline
from seawall.core.durations import MAX_DURATION, MILLISECOND, SECOND, DurationLike, nanos
from seawall.core.errors import StoreUnavailable
from seawall.core.settings import Duration
from seawall.core.waits import Sleep, Steps
from seawall.stores.base import TIMEOUT, Store
from seawall.work.execution.attempt import CURRENT
from seawall.work.time_skipping import skipper_of

T = TypeVar("T")

_MIN_INTERVAL = 2 * MILLISECOND
_MAX_INTERVAL = 100 * MILLISECOND


def max_wait(timeout: DurationLike | None) -> int:
    """Return a caller's `timeout` in nanoseconds, cut to the caller's current deadline."""
    limit = MAX_DURATION if timeout is None else nanos(Duration().check("timeout", timeout))
    return within_deadline(limit)


def interval_after(waited: int) -> int:
    """Return the time between two queries, for a wait that has lasted `waited` nanoseconds."""
    return min(max(waited // 8, _MIN_INTERVAL), _MAX_INTERVAL)


def pauses(timeout: int) -> Iterator[Sleep]:
    """Return the pauses between queries of a store, for `timeout` nanoseconds from now.

    The interval is an eighth of the time waited so far, within bounds. So a wait that has lasted
    400 ms notices a change at most 50 ms late. The time that a query takes counts toward it.
    """
    began = SYSTEM_CLOCK.now()

    def generate() -> Iterator[Sleep]:
        queried_at = began
        while (now := SYSTEM_CLOCK.now()) < began + timeout:
            interval = interval_after(now - began)
            queried_at = max(min(queried_at + interval, began + timeout), now)
            yield Sleep(SYSTEM_CLOCK, queried_at - now)

    return generate()


def poll_until(
    store: Store, query: Callable[[int], T], is_final: Callable[[T], bool], timeout: int
) -> Steps[T]:
    """Call `query` until its answer is final or `timeout` has passed. Return the last answer.

    The argument of `query` is the timeout of that one query. If the database is unavailable, the
    polling goes on. The error is raised only if it lasts until `timeout`.
    """
    if (skipper := skipper_of(store)) is not None:
        query = skipper.skipping(query, is_final, timeout, CURRENT.get() is not None)
    run_query, waits = partial(query, min(max(timeout, SECOND), TIMEOUT)), pauses(timeout)
    while True:
        try:
            answer: T = yield store.call(run_query)
        except StoreUnavailable as error:
            if not classify.is_transient(error) or (pause := next(waits, None)) is None:
                raise
        else:
            if is_final(answer) or (pause := next(waits, None)) is None:
                return answer
        yield pause
