"""Waiting for something to change in a store, by asking it again and again."""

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

T = TypeVar("T")

_MIN_INTERVAL = 2 * MILLISECOND
_MAX_INTERVAL = 100 * MILLISECOND


def max_wait(timeout: DurationLike | None) -> int:
    """A caller's `timeout` in nanoseconds, cut to the deadline that the caller runs under."""
    limit = MAX_DURATION if timeout is None else nanos(Duration().check("timeout", timeout))
    return within_deadline(limit)


def pauses(timeout: int) -> Iterator[Sleep]:
    """The pauses between queries of a store, for `timeout` nanoseconds from now.

    From one query to the next is an eighth of the time waited so far, so a change is noticed that
    much late at worst. The time that a query takes counts toward it.
    """
    began = SYSTEM_CLOCK.now()

    def generate() -> Iterator[Sleep]:
        asked_at = began
        while (now := SYSTEM_CLOCK.now()) < began + timeout:
            interval = min(max((now - began) // 8, _MIN_INTERVAL), _MAX_INTERVAL)
            asked_at = max(min(asked_at + interval, began + timeout), now)
            yield Sleep(SYSTEM_CLOCK, asked_at - now)

    return generate()


def poll(
    store: Store, query: Callable[[int], T], is_final: Callable[[T], bool], timeout: int
) -> Steps[T]:
    """Calls `query` until its answer is final or `timeout` has passed, and returns the last answer.

    `query` takes a timeout of its own. An outage is waited out, and raised if it lasts to the end.
    """
    ask, waits = partial(query, min(max(timeout, SECOND), TIMEOUT)), pauses(timeout)
    while True:
        try:
            answer: T = yield store.call(ask)
        except StoreUnavailable as error:
            if not classify.is_transient(error) or (pause := next(waits, None)) is None:
                raise
        else:
            if is_final(answer) or (pause := next(waits, None)) is None:
                return answer
        yield pause
